//! The wheel and the archive that `release/package` makes, on a machine with no Rust and for a user who is not root.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use podwright_registry_mock::Registry;

use crate::harness::manual::Page;
use crate::harness::{Project, REPOSITORY, shell, suite_setting};
use crate::programs::{IN_IMAGE, VERSION, project_on, supervisor_image};
use crate::stand_in_program::stand_in_program;

const ARCHITECTURES: [&str; 2] = ["amd64", "arm64"];
const USER: u32 = 12345;
const FROM_DIST: &str = "--no-index --find-links ../dist podwright";

/// The folder of wheels and archives. The static programs take too long to build, so stand-ins take their place.
fn dist() -> PathBuf {
    if let Some(real) = std::env::var_os("PODWRIGHT_TEST_DIST") {
        return real.into();
    }
    let (programs, target) = (Project::empty(), Path::new(env!("CARGO_TARGET_TMPDIR")).join("package"));
    for architecture in ARCHITECTURES {
        programs.write(format!("podwright-linux-{architecture}"), stand_in_program(architecture, VERSION));
    }
    let host = shell(Command::new("rustc").args(["--print", "host-tuple"]));
    let mut package = Command::new(Path::new(REPOSITORY).join("release/package"));
    shell(package.args(["--debug", "--programs"]).arg(programs.root()).arg(host).env("CARGO_TARGET_DIR", &target));
    target.join("dist")
}

fn bash(project: &Project, line: &str) -> Command {
    let mut command = project.tool("bash");
    command.args(["-c", &format!("{line} \"$@\""), "bash"]);
    command
}

/// Leaves the project with uv, the system's programs, a Python that has PyTorch, and a copy of `dist`.
fn give_to_new_user(project: &mut Project, dist: &Path) {
    let layer = format!("{}/torch.tar.gz", suite_setting("BASE_LAYERS"));
    shell(&mut bash(project, &format!("tar -xf {layer} -C .. && cp -R {} ../dist", dist.display())));
    shell(&mut bash(project, "mkdir circle ../tools && cp $(command -v uv uvx) ../tools"));
    let own_folders =
        ["home/.local/bin", "tools", "opt/conda/bin"].map(|folder| project.outside(folder).display().to_string());
    project.set("PATH", format!("{}:/usr/bin:/bin", own_folders.join(":")));
    project.env.retain(|name, _| !["CARGO", "RUSTUP", "PYENV"].iter().any(|tool| name.starts_with(tool)));
    project.hand_to(USER);
    assert_eq!(shell(&mut bash(project, "command -v cargo rustc podwright; id -u")), USER.to_string());
}

#[test]
#[ignore = "slow; needs root, uv, the package indexes and the tests' PyTorch"]
fn slow_each_way_to_install_finds_both_linux_programs_and_the_wheel_runs_the_tutorial() {
    let registry = Registry::start();
    let mut project = project_on(&registry, "amd64");
    give_to_new_user(&mut project, &dist());

    let archive = format!("../dist/podwright-{}-unknown-linux-*.tar.gz", std::env::consts::ARCH);
    shell(&mut bash(&project, &format!("mkdir ../unpacked && tar -C ../unpacked -xzf {archive}")));
    shell(&mut bash(&project, &format!("/usr/bin/python3 -m venv ../venv && ../venv/bin/pip install {FROM_DIST}")));
    shell(&mut bash(&project, &format!("uv tool install {FROM_DIST}")));
    // Only the link to `podwright` is left, so it must be followed.
    shell(&mut bash(&project, "test -L ~/.local/bin/podwright && rm ~/.local/bin/podwright-linux-*"));

    let workflow = project.read("podwright.yaml");
    for architecture in ARCHITECTURES {
        project.write("podwright.yaml", workflow.replace("linux/amd64", &format!("linux/{architecture}")));
        let carried = fs::read(project.outside(&format!("unpacked/podwright-linux-{architecture}"))).unwrap();
        let uvx = format!("uvx --isolated {FROM_DIST}");
        for (index, podwright) in
            ["podwright", &uvx, "../venv/bin/podwright", "../unpacked/podwright"].iter().enumerate()
        {
            // In a repository that has the image already, nothing would be pushed.
            project.set("PODWRIGHT_REGISTRY", format!("{}/{architecture}-{index}", registry.host()));
            let image = supervisor_image(&registry, &mut bash(&project, podwright));
            assert_eq!(image.config["architecture"], architecture, "{podwright}");
            assert!(
                image.files.len() == 1 && image.files[IN_IMAGE] == carried,
                "{podwright}: {:?}",
                image.files.keys()
            );
        }
    }

    project.env.retain(|name, _| !name.starts_with("PODWRIGHT_"));
    fs::remove_file(project.path("podwright.yaml")).unwrap();
    let local_part = Page::read("docs/tutorial.md").before("## Run it on the cluster");
    local_part.installed_in(project.outside("home/.local/bin")).follow(&project, "circle");
}
