//! The three ways to install, each ending in a program that works away from its sources.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::harness::{Project, REPOSITORY, Running, shell};

const LIBRARIES: [&str; 5] = ["spec", "engine", "oci", "launch", "stages"];

/// Keeps the caller's variables, which say how Cargo reaches its registry.
fn cargo(line: &str, target: &Path) -> Command {
    let mut command = Command::new(env!("CARGO"));
    command.args(line.split(' ')).env("CARGO_TARGET_DIR", target).env("CARGO_PROFILE_DEV_DEBUG", "false");
    command
}

fn install_and_run(source: &[String]) {
    let (project, target) = (Project::empty(), Path::new(env!("CARGO_TARGET_TMPDIR")).join("install"));
    let root = project.outside("installed");
    shell(cargo("install --locked --debug --root", &target).arg(&root).args(source).current_dir(project.root()));
    let run =
        |word: &str| Running::start(project.tool(root.join("bin/podwright").to_str().unwrap()).arg(word)).finish();
    run("init").ok();
    run("run").ok().says("rank 0 of 1");
}

/// A new repository of the working tree, so that edits not yet committed are tested too.
fn commit_working_tree(copy: &Project) {
    let script = "tar -C \"$0\" --exclude=target --exclude=.git -cf - . | tar -xf - --no-same-owner && git init -q && git add . \
        && git -c user.name=a -c user.email=a@example.com commit -qm sources";
    shell(copy.tool("sh").args(["-c", script, REPOSITORY]));
}

/// Unpacks what `cargo package` makes. The libraries are in no registry, so each is patched in from its own package.
fn packaged(copy: &Project) -> Vec<String> {
    let (target, version) = (copy.outside("packages"), env!("CARGO_PKG_VERSION"));
    shell(cargo("package --workspace --exclude podwright-registry-mock --no-verify", &target).current_dir(copy.root()));
    let unpack = |name: &str| -> PathBuf {
        let archive = format!("package/{name}-{version}.crate");
        shell(copy.tool("tar").args(["-xzf", &archive]).current_dir(&target));
        target.join(format!("{name}-{version}"))
    };
    let program = unpack("podwright");
    let lock = fs::read_to_string(program.join("Cargo.lock")).unwrap();
    let mut is_own = false;
    let kept = lock.split_inclusive('\n').filter(|line| {
        is_own = line.strip_prefix("name = ").map_or(is_own, |name| name.starts_with("\"podwright"));
        !(is_own && (line.starts_with("source = ") || line.starts_with("checksum = ")))
    });
    fs::write(program.join("Cargo.lock"), kept.collect::<String>()).unwrap();
    let patch = |name: &str| format!("--config=patch.crates-io.{name}.path={:?}", unpack(name));
    let patches = LIBRARIES.map(|library| patch(&format!("podwright-{library}")));
    patches.into_iter().chain([format!("--path={}", program.display())]).collect()
}

#[test]
#[ignore = "slow; needs git, tar and Cargo's registry"]
fn slow_it_installs_from_a_path_from_git_and_from_its_packages() {
    let copy = Project::empty();
    commit_working_tree(&copy);
    install_and_run(&[format!("--path={}", copy.root().display())]);
    install_and_run(&[format!("--git=file://{}", copy.root().display()), "podwright".to_owned()]);
    install_and_run(&packaged(&copy));
}
