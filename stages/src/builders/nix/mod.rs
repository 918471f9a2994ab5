//! Builds with Nix. The derivation names every input, so it is the key.

mod evaluate;
mod flake_config;

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use podwright_engine::{At, Failure, Key, Selection, Store, Tree};
use podwright_spec::{Nix, Workspace};

use super::cached::{Builder, Cacheability, Product, WorkspaceBuild};
use super::tool::{Stdout, Tool};
use super::{NIX_STORE, OutputKind, Target};

const INSTALL: &str = "install Nix: see nixos.org/download, or on Debian `apt-get install nix-bin`";
const FLAKE_FEATURES: [&str; 2] = ["--extra-experimental-features", "nix-command flakes"];

impl Builder for Nix {
    /// The outputs to build, each as `DERIVATION!NAME`.
    type Facts = Vec<String>;
    const NAME: &'static str = "nix";

    async fn observe(&self, build: &WorkspaceBuild, key: &mut Key) -> Result<Vec<String>, Failure> {
        let outputs = evaluate::evaluate(build, self).await?;
        key.add_list("the derivation", &outputs);
        // A local rank needs the closure in this machine's store, and a shared build does not put it there.
        key.add("where it runs", [u8::from(runs_locally(build))]);
        Ok(outputs)
    }

    fn is_pinned(&self, _: &Vec<String>) -> bool {
        true
    }

    async fn build(&self, build: &WorkspaceBuild, wanted: &Vec<String>) -> Result<Product, Failure> {
        let options = match self {
            Nix::Flake { folder, .. } => flake_config::build_options(build, &build.workspace.path.join(folder)).await?,
            Nix::File { .. } => Vec::new(),
        };
        let hint = if build.target.platform()? == Target::ThisMachine.platform()? {
            ""
        } else {
            "for another platform than this machine's, Nix needs a remote builder or `extra-platforms`"
        };
        let nix_store = || Tool::new(build, "nix-store", &build.workspace.path, INSTALL);
        let built = nix_store().args(options).args(["--realise"]).args(wanted).run(Stdout::Captured).await?;
        let outputs: Vec<PathBuf> = built.or_fail(hint)?.stdout.lines().map(PathBuf::from).collect();
        let closure = nix_store().args(["--query", "--requisites"]).args(&outputs).ask().await?;

        let parts = build.blocking(move |_, store| {
            let (own, dependencies): (Vec<PathBuf>, Vec<PathBuf>) =
                closure.lines().map(PathBuf::from).partition(|path| outputs.contains(path));
            let mut parts = Vec::new();
            if !dependencies.is_empty() {
                parts.push((OutputKind::NixDependencies, scan_store_paths(store, &dependencies)?));
            }
            if !own.is_empty() {
                parts.push((OutputKind::NixPackage, scan_store_paths(store, &own)?));
            }
            parts.push((OutputKind::Result, link_outputs(store, &outputs)?));
            Ok(parts)
        });
        Ok(Product::new(
            parts.await?,
            if runs_locally(build) { Cacheability::ThisMachine } else { Cacheability::Shared },
        ))
    }

    fn search_paths(&self, Workspace { dest, .. }: &Workspace) -> Vec<(&'static str, String)> {
        vec![("PATH", format!("{dest}/bin"))]
    }
}

fn runs_locally(build: &WorkspaceBuild) -> bool {
    matches!(build.target, Target::ThisMachine)
}

fn scan_store_paths(store: &Store, paths: &[PathBuf]) -> Result<Tree, Failure> {
    Tree::scan(store, &Selection::only(Path::new(NIX_STORE), paths.iter().filter_map(|path| path.file_name())))
}

/// A folder with a link to each thing at the top of the outputs.
fn link_outputs(store: &Store, outputs: &[PathBuf]) -> Result<Tree, Failure> {
    let folder = store.new_folder()?;
    let bin = folder.path().join("bin");
    for output in outputs {
        if output.is_file() {
            // A store path's name is `HASH-NAME`.
            let name = output.file_name().unwrap_or_default().to_string_lossy();
            link(output, &bin.join(name.split_once('-').map_or(&*name, |(_, name)| name)))?;
        }
        for child in children(output) {
            if child.ends_with("bin") {
                // Programs are linked one by one, so that several outputs, or a `dest` of /usr/local, can share `bin`.
                for program in children(&child) {
                    link(&program, &bin.join(program.file_name().unwrap_or_default()))?;
                }
            } else {
                link(&child, &folder.path().join(child.file_name().unwrap_or_default()))?;
            }
        }
    }
    store.put_tree(folder)
}

/// Nothing for a file.
fn children(path: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// If two outputs hold the same name, the first keeps it.
fn link(target: &Path, path: &Path) -> Result<(), Failure> {
    if path.is_symlink() {
        return Ok(());
    }
    fs::create_dir_all(path.parent().unwrap_or(path)).at("create", path)?;
    symlink(target, path).at("create", path)
}
