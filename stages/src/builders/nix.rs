//! Builds with Nix. The derivation names every input, so it is the key.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use podwright_engine::{At, Failure, Hasher, Key, Selection, Store, Tree};
use podwright_oci::Platform;
use podwright_spec::{Nix, Workspace};

use super::cached::{Builder, Certainty, Product, WorkspaceBuild};
use super::sources::Sources;
use super::tool::{Stdout, Tool};
use super::{NIX_STORE, Part, Target};

const INSTALL: &str = "install Nix: see nixos.org/download, or on Debian `apt-get install nix-bin`";

fn system(platform: &Platform) -> String {
    let processor = match platform.architecture.as_str() {
        "amd64" => "x86_64",
        "arm64" => "aarch64",
        "arm" => "armv7l",
        "386" => "i686",
        "ppc64le" => "powerpc64le",
        other => other,
    };
    format!("{processor}-{}", if platform.os == "macos" { "darwin" } else { &platform.os })
}

impl Builder for Nix {
    /// The derivations to build, each as `PATH!OUTPUT`.
    type Facts = Vec<String>;
    const NAME: &'static str = "nix";

    async fn observe(&self, build: &WorkspaceBuild, key: &mut Key) -> Result<Vec<String>, Failure> {
        let sources = build.blocking(|build, _| Sources::of_workspace(build, &["result"])).await?;
        let name = Hasher::default().field("nix").field(build.workspace.path.as_os_str().as_encoded_bytes()).finish();
        let work = build.context.store.work_folder(name).await?;
        let folder = sources.copied(build, &work).await?;
        let mut tool = match self {
            Nix::File { file, attr } => Tool::new(build, "nix-instantiate", &folder, INSTALL)
                .args([folder.join(file)])
                .args(attr.iter().flat_map(|attr| ["--attr", attr])),
            // As a path, since a git repository around the copy knows nothing of it.
            Nix::Flake { folder: inner, attr } => Tool::new(build, "nix", &folder.join(inner), INSTALL)
                .args(["--extra-experimental-features", "nix-command flakes", "eval", "--raw", "--no-update-lock-file"])
                .args(["--apply", r#"d: d.drvPath + "!" + (d.outputName or "out")"#, &format!("path:.#{attr}")]),
        };
        tool.command.args(["--option", "system", &system(&build.target.platform()?)]);
        // Whatever `<nixpkgs>` stands for ends up in the derivation.
        tool.command.envs(
            build
                .context
                .variable("NIX_PATH")
                .filter(|_| !build.variables().contains_key("NIX_PATH"))
                .map(|path| ("NIX_PATH", path)),
        );
        let printed = tool.working_in(&work, sources.copy_root(work.path()))?.ask().await?;
        let derivations: Vec<String> = printed
            .lines()
            .map(|line| if line.contains('!') { line.to_owned() } else { format!("{line}!out") })
            .collect();
        if derivations.is_empty() || derivations.iter().any(|derivation| !derivation.starts_with(NIX_STORE)) {
            let message = format!("workspace {:?} gives no derivation in {NIX_STORE}", build.workspace.name);
            return Err(Failure::new(message, "name one with `attr`"));
        }
        key.add_list("the derivation", &derivations);
        // A local rank needs the closure in this machine's store, which a shared build does not put there.
        key.add("where it runs", [u8::from(matches!(build.target, Target::ThisMachine))]);
        Ok(derivations)
    }

    fn is_pinned(&self, _: &Vec<String>) -> bool {
        true
    }

    async fn build(&self, build: &WorkspaceBuild, derivations: &Vec<String>) -> Result<Product, Failure> {
        let nix_store = || Tool::new(build, "nix-store", &build.workspace.path, INSTALL);
        let hint = "for another platform than this machine's, Nix needs a remote builder or `extra-platforms`";
        let is_foreign = build.target.platform()? != Target::ThisMachine.platform()?;
        let realise = nix_store().args(["--realise"]).args(derivations);
        let built = realise.run(Stdout::Captured).await?.or_fail(if is_foreign { hint } else { "" })?.stdout;
        let outputs: Vec<PathBuf> = built.lines().map(PathBuf::from).collect();
        let closure = nix_store().args(["--query", "--requisites"]).args(&outputs).ask().await?;
        let (own, dependencies): (Vec<PathBuf>, Vec<PathBuf>) =
            closure.lines().map(PathBuf::from).partition(|path| outputs.contains(path));
        let is_local = matches!(build.target, Target::ThisMachine);
        let parts = build.blocking(move |_, store| {
            let mut parts = Vec::new();
            for (part, paths) in [(Part::NixDependencies, dependencies), (Part::NixPackage, own)] {
                let selection = Selection::only(Path::new(NIX_STORE), paths.iter().filter_map(|path| path.file_name()));
                parts.extend(
                    (!paths.is_empty()).then(|| Tree::scan(store, &selection).map(|tree| (part, tree))).transpose()?,
                );
            }
            parts.push((Part::Result, links(store, &outputs)?));
            Ok(parts)
        });
        Ok(Product::new(parts.await?, if is_local { Certainty::Local } else { Certainty::Determined }))
    }

    fn search_paths(&self, Workspace { dest, .. }: &Workspace) -> Vec<(&'static str, String)> {
        vec![("PATH", format!("{dest}/bin"))]
    }
}

/// A link to each thing that the outputs hold.
fn links(store: &Store, outputs: &[PathBuf]) -> Result<Tree, Failure> {
    let folder = store.new_folder()?;
    let children = |path: &Path| fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path());
    let link = |target: &Path, inner: &Path| {
        let path = folder.path().join(inner);
        let made = fs::create_dir_all(path.parent().unwrap_or(&path)).and_then(|()| symlink(target, &path));
        // Of two outputs with one name, the first stands.
        if path.is_symlink() { Ok(()) } else { made.at("create", &path) }
    };
    for output in outputs {
        if output.is_file() {
            let name = output.file_name().unwrap_or_default().to_string_lossy();
            link(output, &Path::new("bin").join(name.split_once('-').map_or(&*name, |(_, name)| name)))?;
        }
        for child in children(output) {
            // Programs are linked one by one, so that several outputs, or a `dest` of /usr/local, can share `bin`.
            let targets: Vec<PathBuf> = if child.ends_with("bin") { children(&child).collect() } else { vec![child] };
            targets.iter().try_for_each(|target| link(target, target.strip_prefix(output).unwrap_or(target)))?;
        }
    }
    store.put_tree(folder)
}
