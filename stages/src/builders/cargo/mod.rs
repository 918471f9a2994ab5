//! Builds programs with Cargo.
//!
//! Cargo runs in the user's folder, so that it finds the configuration and toolchain that it would by hand, and is
//! pointed at the manifest in the copy.

mod config;
mod packages;
mod reuse;
mod toolchain;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use podwright_engine::{At, Digest, Failure, Key, Store, Tree};
use podwright_spec::{Cargo, Workspace};
use serde_json::Value;

use self::config::Config;
use self::packages::LocalPackages;
use self::reuse::LastBuildMarker;
use self::toolchain::{INSTALL, Toolchain};
use super::OutputKind;
use super::cached::{Builder, Cacheability, Product, WorkspaceBuild};
use super::sources::Sources;
use super::tool::{Stdout, Tool};
use crate::explain::some_of;

/// Cargo runs rustc through this script.
const WRAPPER: &str = include_str!("rustc.sh");

pub(super) struct Facts {
    sources: Sources,
    work_folder: Digest,
    has_lock: bool,
    config: Config,
    toolchain: Toolchain,
}

impl Builder for Cargo {
    type Facts = Facts;
    const NAME: &'static str = "cargo";

    async fn observe(&self, build: &WorkspaceBuild, key: &mut Key) -> Result<Facts, Failure> {
        let (config, package) = (Config::read(build)?, self.package.clone());
        let files = build.blocking(move |build, _| packages::find(build, package.as_deref()));
        let (toolchain, LocalPackages { sources, has_lock }) =
            tokio::try_join!(Toolchain::find(build, self, &config), files)?;
        warn_of_dropped_flags(build);
        key.add_list("`bins`", &self.bins);
        key.add_list("`package`", &self.package);
        key.add_list("`features`", &self.features);
        key.add("`defaultFeatures`", [u8::from(self.default_features)]);
        key.add("`profile`", &self.profile);
        key.add("`static`", [u8::from(self.link_statically)]);
        key.add_version("Podwright's flags for rustc", WRAPPER);
        key.add_list("Cargo's configuration", config.key_parts());
        toolchain.add_to(key);
        Ok(Facts { work_folder: sources.add_to(key), sources, has_lock, config, toolchain })
    }

    fn is_pinned(&self, facts: &Facts) -> bool {
        facts.has_lock && !facts.config.is_tuned_to_machine()
    }

    async fn build(&self, build: &WorkspaceBuild, facts: &Facts) -> Result<Product, Failure> {
        let work = build.context.store.work_folder(facts.work_folder).await?;
        let target_dir = work.path().join("built");
        if build.context.request.rebuild {
            _ = fs::remove_dir_all(&target_dir);
        }
        let wrapper = work.path().join("rustc.sh");
        fs::write(&wrapper, WRAPPER).at("write", &wrapper)?;
        fs::set_permissions(&wrapper, fs::Permissions::from_mode(0o755)).at("write", &wrapper)?;
        let marker = LastBuildMarker::begin_build(work.path(), &facts.sources)?;
        let folder = facts.sources.copied(build, &work).await?;

        let mut cargo = Tool::new(build, "cargo", &build.workspace.path, INSTALL)
            .args(build_arguments(self, facts))
            .args([Path::new("--manifest-path"), &folder.join("Cargo.toml")])
            .working_in(&work, facts.sources.copy_root(work.path()))?;
        cargo.command.env("CARGO_TARGET_DIR", &target_dir);
        cargo.command.env("CARGO_BUILD_BUILD_DIR", &target_dir);
        cargo.command.env("CARGO_INCREMENTAL", "0");
        cargo.command.env("RUSTC_WRAPPER", &wrapper);
        // The wrapper reads these.
        cargo.command.env("PODWRIGHT_NEXT_WRAPPER", build.variables().remove("RUSTC_WRAPPER").unwrap_or_default());
        cargo.command.env("PODWRIGHT_SOURCE", facts.sources.copy_root(work.path()).0);
        cargo.command.env("PODWRIGHT_CARGO_HOME", &facts.config.home);
        cargo.command.env("PODWRIGHT_STATIC", if self.link_statically { "yes" } else { "" });
        let finished = cargo.run(Stdout::Captured).await?;
        marker.end_build()?;

        // Cargo reports on its standard output once it has resolved the dependencies and begins to compile.
        let lock_may_be_old = facts.has_lock && finished.stdout.is_empty();
        let hint = if lock_may_be_old { "if Cargo.lock is out of date, `cargo check` updates it" } else { "" };
        let programs = built_programs(&finished.or_fail(hint)?.stdout);
        if programs.is_empty() {
            let message = format!("Cargo built no program for workspace {:?}", build.workspace.name);
            return Err(Failure::misuse(message, "name one with `bins`, or its `package`"));
        }
        let mut outside_files: Vec<String> = programs.iter().flat_map(|program| files_read(program)).collect();
        outside_files.retain(|file| !Path::new(file).starts_with(work.path()));
        let tree = build.blocking(move |_, store| store_programs(store, &programs)).await?;

        let cacheability = if !outside_files.is_empty() {
            build.context.warn(format!(
                "workspace {:?} reads files by absolute paths, so it is rebuilt each time: {}",
                build.workspace.name,
                some_of(&outside_files)
            ));
            _ = fs::remove_dir_all(&target_dir);
            Cacheability::Never
        } else if self.is_pinned(facts) {
            Cacheability::Shared
        } else {
            Cacheability::ThisMachine
        };
        Ok(Product::new(vec![(OutputKind::Result, tree)], cacheability))
    }

    fn search_paths(&self, Workspace { dest, .. }: &Workspace) -> Vec<(&'static str, String)> {
        vec![("PATH", format!("{dest}/bin"))]
    }
}

/// A builder does not get the shell's variables, which would surprise someone whose flags work by hand.
fn warn_of_dropped_flags(build: &WorkspaceBuild) {
    for name in ["RUSTFLAGS", "CARGO_ENCODED_RUSTFLAGS", "CARGO_BUILD_RUSTFLAGS"] {
        if build.context.variable(name).is_some() && !build.variables().contains_key(name) {
            let workspace = &build.workspace.name;
            build
                .context
                .warn(format!("workspace {workspace:?} is built without your {name}; `passEnv: [{name}]` passes it"));
        }
    }
}

fn build_arguments(cargo: &Cargo, facts: &Facts) -> Vec<String> {
    let mut arguments = vec!["build".to_owned(), "--message-format=json-render-diagnostics".to_owned()];
    arguments.push(format!("--profile={}", cargo.profile));
    arguments.extend(facts.toolchain.arguments());
    if let Some(package) = &cargo.package {
        arguments.push(format!("--package={package}"));
    }
    if cargo.bins.is_empty() {
        arguments.push("--bins".to_owned());
    }
    arguments.extend(cargo.bins.iter().map(|bin| format!("--bin={bin}")));
    arguments.extend(cargo.features.iter().map(|feature| format!("--features={feature}")));
    if !cargo.default_features {
        arguments.push("--no-default-features".to_owned());
    }
    if facts.has_lock {
        arguments.push("--locked".to_owned());
    }
    arguments
}

/// `messages` is Cargo's output, a JSON object on each line.
fn built_programs(messages: &str) -> Vec<PathBuf> {
    let messages = messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    messages
        .filter(|message| message["target"]["kind"][0] == "bin")
        .filter_map(|message| message["executable"].as_str().map(PathBuf::from))
        .collect()
}

fn store_programs(store: &Store, programs: &[PathBuf]) -> Result<Tree, Failure> {
    let folder = store.new_folder()?;
    let bin = folder.path().join("bin");
    fs::create_dir(&bin).at("create", &bin)?;
    for program in programs {
        fs::copy(program, bin.join(program.file_name().unwrap_or_default())).at("write to", &bin)?;
    }
    store.put_tree(folder)
}

/// The local files that went into a program, from the makefile rule that Cargo writes beside it.
fn files_read(program: &Path) -> Vec<String> {
    absolute_prerequisites(&fs::read_to_string(program.with_extension("d")).unwrap_or_default())
}

fn absolute_prerequisites(rule: &str) -> Vec<String> {
    // An escaped space is part of a name, so a NUL stands in for it while the names are split.
    let rule = rule.replace("\\ ", "\0");
    let files = rule.split_once(": ").map_or("", |(_target, files)| files);
    files.split_whitespace().filter(|file| file.starts_with('/')).map(|file| file.replace('\0', " ")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_with_spaces_survive_a_makefile_rule() {
        let rule = "/out/my\\ app: /my\\ code/main.rs relative.rs /etc/data\n";
        assert_eq!(absolute_prerequisites(rule), ["/my code/main.rs", "/etc/data"]);
    }
}
