//! Builds programs with Cargo.
//!
//! Cargo runs in the user's folder, so that it finds the configuration and toolchain that it would by hand, and is
//! pointed at the manifest in the copy.

mod config;
mod packages;
mod toolchain;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use podwright_engine::{At, Digest, Failure, Folder, Hasher, Key};
use podwright_spec::{Cargo, Workspace};
use serde_json::Value;

use self::config::Config;
use self::toolchain::{INSTALL, Toolchain};
use super::Part;
use super::cached::{Builder, Certainty, Product, WorkspaceBuild};
use super::sources::Sources;
use super::tool::Tool;
use crate::explain::some_of;

const WRAPPER: &str = include_str!("rustc.sh");

pub(super) struct Facts {
    sources: Sources,
    work: Digest,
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
        let (toolchain, (sources, has_lock)) = tokio::try_join!(Toolchain::find(build, self, &config), files)?;
        warn_of_unseen_flags(build);
        key.add_list("`bins`", &self.bins);
        key.add_list("`package`", &self.package);
        key.add_list("`features`", &self.features);
        key.add("`defaultFeatures`", [u8::from(self.default_features)]);
        key.add("`profile`", &self.profile);
        key.add("`static`", [u8::from(self.link_statically)]);
        key.add_version("Podwright's flags for rustc", WRAPPER);
        key.add_list("Cargo's configuration", config.keyed());
        toolchain.add_to(key);
        Ok(Facts { work: sources.add_to(key), sources, has_lock, config, toolchain })
    }

    fn is_pinned(&self, facts: &Facts) -> bool {
        facts.has_lock && !facts.config.is_tuned_to_machine()
    }

    async fn build(&self, build: &WorkspaceBuild, facts: &Facts) -> Result<Product, Failure> {
        let certainty = if self.is_pinned(facts) { Certainty::Determined } else { Certainty::Local };
        let work = build.context.store.work_folder(facts.work).await?;
        let (built, wrapper) = (work.path().join("built"), work.path().join("rustc.sh"));
        let attempt = Attempt::begin(build, &work, &facts.sources, &built)?;
        fs::write(&wrapper, WRAPPER)
            .and_then(|()| fs::set_permissions(&wrapper, fs::Permissions::from_mode(0o755)))
            .at("write", &wrapper)?;
        let sources = &facts.sources;
        let folder = sources.copied(build, &work).await?;

        let mut cargo = Tool::new(build, "cargo", &build.workspace.path, INSTALL)
            .args(["build", "--message-format=json-render-diagnostics", &format!("--profile={}", self.profile)])
            .args(facts.toolchain.arguments())
            .args(self.package.iter().map(|package| format!("--package={package}")))
            .args(self.bins.iter().map(|bin| format!("--bin={bin}")))
            .args(self.features.iter().map(|feature| format!("--features={feature}")))
            .args(
                [
                    (self.bins.is_empty(), "--bins"),
                    (!self.default_features, "--no-default-features"),
                    (facts.has_lock, "--locked"),
                ]
                .into_iter()
                .filter_map(|(wanted, flag)| wanted.then_some(flag)),
            )
            .args([Path::new("--manifest-path"), &folder.join("Cargo.toml")])
            .working_in(&work, sources.copy_root(work.path()))?;
        (cargo
            .command
            .env("CARGO_TARGET_DIR", &built)
            .env("CARGO_BUILD_BUILD_DIR", &built)
            .env("CARGO_INCREMENTAL", "0"))
        .env("RUSTC_WRAPPER", &wrapper)
        .env("PODWRIGHT_NEXT_WRAPPER", build.variables().remove("RUSTC_WRAPPER").unwrap_or_default())
        .env("PODWRIGHT_SOURCE", sources.copy_root(work.path()).0)
        .env("PODWRIGHT_CARGO_HOME", &facts.config.home)
        .env("PODWRIGHT_STATIC", if self.link_statically { "yes" } else { "" });
        let messages = cargo.ask().await.map_err(|failure| match failure.message.contains("--locked was passed") {
            true => Failure::new(failure.message, "`cargo check` brings Cargo.lock up to date"),
            false => failure,
        });
        attempt.end()?;
        let programs = programs(&messages?);
        if programs.is_empty() {
            return Err(Failure::misuse(
                format!("Cargo built no program for workspace {:?}", build.workspace.name),
                "name one with `bins`, or its `package`",
            ));
        }
        let unkeyed: Vec<String> = programs
            .iter()
            .flat_map(|program| files_read(program))
            .filter(|file| !Path::new(file).starts_with(work.path()))
            .collect();
        let tree = build.blocking(move |_, store| {
            let result = store.new_folder()?;
            let bin = result.path().join("bin");
            fs::create_dir(&bin).at("create", &bin)?;
            programs
                .iter()
                .try_for_each(|program| fs::copy(program, bin.join(program.file_name().unwrap_or_default())).map(drop))
                .at("write to", &bin)?;
            store.put_tree(result)
        });
        let parts = vec![(Part::Result, tree.await?)];
        if unkeyed.is_empty() {
            return Ok(Product::new(parts, certainty));
        }
        build.context.warn(format!(
            "workspace {:?} reads files by absolute paths, so it is rebuilt each time: {}",
            build.workspace.name,
            some_of(&unkeyed)
        ));
        _ = fs::remove_dir_all(&built);
        Ok(Product::new(parts, Certainty::Unkeyed))
    }

    fn search_paths(&self, Workspace { dest, .. }: &Workspace) -> Vec<(&'static str, String)> {
        vec![("PATH", format!("{dest}/bin"))]
    }
}

/// The caller's shell has no say in a build, which would surprise someone whose flags work by hand.
fn warn_of_unseen_flags(build: &WorkspaceBuild) {
    for name in ["RUSTFLAGS", "CARGO_ENCODED_RUSTFLAGS", "CARGO_BUILD_RUSTFLAGS"] {
        if build.context.variable(name).is_some() && !build.variables().contains_key(name) {
            let workspace = &build.workspace.name;
            build
                .context
                .warn(format!("workspace {workspace:?} is built without your {name}; `passEnv: [{name}]` passes it"));
        }
    }
}

/// Decides how much of the last build in a work folder Cargo may trust.
struct Attempt {
    marker: PathBuf,
    others: String,
}

impl Attempt {
    fn begin(build: &WorkspaceBuild, work: &Folder, sources: &Sources, built: &Path) -> Result<Self, Failure> {
        // Build scripts and macros read files that Cargo is not told of. So when anything but the contents of Rust files
        // changes, every file is copied afresh and the local packages are all compiled again.
        let mut hasher = Hasher::default();
        for entry in sources.entries() {
            match entry.path.extension() {
                Some(extension) if extension == "rs" => _ = hasher.field(entry.path.as_os_str().as_encoded_bytes()),
                _ => entry.hash_into(&mut hasher),
            }
        }
        let attempt = Self { marker: work.path().join("other-files"), others: hasher.finish().to_string() };
        if build.context.request.rebuild {
            _ = fs::remove_dir_all(built);
        }
        // The marker is absent while Cargo runs, so a build that was killed is not trusted either.
        if fs::read_to_string(&attempt.marker).ok().as_ref() != Some(&attempt.others) {
            let copy = sources.copy_root(work.path()).0;
            fs::remove_dir_all(&copy)
                .or_else(|error| if copy.exists() { Err(error) } else { Ok(()) })
                .at("remove", &copy)?;
        }
        _ = fs::remove_file(&attempt.marker);
        Ok(attempt)
    }

    fn end(self) -> Result<(), Failure> {
        fs::write(&self.marker, self.others).at("write", &self.marker)
    }
}

fn programs(messages: &str) -> Vec<PathBuf> {
    let messages = messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    messages
        .filter(|message| message["target"]["kind"][0] == "bin")
        .filter_map(|message| message["executable"].as_str().map(PathBuf::from))
        .collect()
}

/// The local files that went into a program, from the makefile rule that Cargo writes beside it.
fn files_read(program: &Path) -> Vec<String> {
    let rule = fs::read_to_string(program.with_extension("d")).unwrap_or_default().replace("\\ ", "\0");
    let files = rule.split_once(": ").map_or("", |(_, files)| files);
    files.split_whitespace().filter(|file| file.starts_with('/')).map(|file| file.replace('\0', " ")).collect()
}
