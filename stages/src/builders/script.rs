//! Builds with any command that declares its outputs.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use podwright_engine::{At, Digest, Failure, Key, Layout, Selection, Store, Tree};
use podwright_spec::{Script, Workspace};

use super::cached::{Builder, Cacheability, Product, WorkspaceBuild};
use super::sources::Sources;
use super::tool::{self, Stdout, Tool};
use super::{OutputKind, Piece, files};
use crate::explain::{path_text, some_of};

const REVISION: &str = "2";
const INSTALL: &str = "install it, for example with the system's package manager, and put it on PATH";
const FAILURE_HINT: &str = "it runs in a copy of the workspace; `inputs` adds files, `env` and `passEnv` variables";

const OUTPUTS_HINT: &str = "the script's copy lacks what is in `outputs`, so name only what it makes";

pub(super) struct Facts {
    sources: Sources,
    /// The workspace's files that the copy lacks, since they are in `outputs`.
    left_out: Vec<PathBuf>,
    work_folder: Digest,
    platform: String,
}

impl Builder for Script {
    type Facts = Facts;
    const NAME: &'static str = "script";

    async fn observe(&self, build: &WorkspaceBuild, key: &mut Key) -> Result<Facts, Failure> {
        let platform = build.target.platform()?.to_string();
        key.add_list("the command", &self.command);
        key.add_list("the outputs", &self.outputs);
        key.add("the platform", &platform);
        if build.workspace.share != Some(true) {
            // Not in a shared key, so that what release 0.1.0 has shared is still found.
            key.add_version("Podwright's script builder", REVISION);
            // What else the command runs cannot be known, but another PATH may well mean other tools.
            key.add("PATH", tool::environment(build).remove("PATH").unwrap_or_default());
        }
        let script = self.clone();
        let observed = build.blocking(move |build, _| {
            // Outputs that were built by hand are left out, since make would take them to be up to date.
            let outputs: Vec<&str> = script.outputs.iter().map(String::as_str).collect();
            Ok((program_digests(build, &script)?, Sources::of_workspace(build, &outputs)?))
        });
        let (programs, sources) = observed.await?;
        let outputs = self.outputs.clone();
        let left_out = build.blocking(move |build, _| {
            // An empty one is the whole workspace, which is never left out.
            let outputs: Vec<&str> = outputs.iter().map(String::as_str).filter(|path| !path.is_empty()).collect();
            files::paths_in(&build.context, &build.workspace, &outputs)
        });
        let left_out = left_out.await?;
        for (name, digest) in programs {
            key.add(format!("the program {name}"), digest.0);
        }
        Ok(Facts { work_folder: sources.add_to(key), sources, left_out, platform })
    }

    fn is_pinned(&self, _: &Facts) -> bool {
        false
    }

    async fn build(&self, build: &WorkspaceBuild, facts: &Facts) -> Result<Product, Failure> {
        let work = build.context.store.work_folder(facts.work_folder).await?;
        let folder = facts.sources.copied(build, &work).await?;
        facts.sources.copy_mtimes(build, &work).await?;
        let program = self.command.first().map_or("", String::as_str);
        let mut tool = Tool::new(build, program, &folder, INSTALL)
            .args(self.command.iter().skip(1))
            .working_in(&work, facts.sources.copy_root(work.path()))?;
        tool.command.env("PODWRIGHT_PLATFORM", &facts.platform);
        let hint =
            |usual: &str| if facts.left_out.is_empty() { usual.to_owned() } else { format!("{usual}; {OUTPUTS_HINT}") };
        let finished = tool.run(Stdout::Shown).await?.or_fail(&hint(FAILURE_HINT))?;
        if let Some(missing) = self.outputs.iter().find(|output| folder.join(output).symlink_metadata().is_err()) {
            let message = format!(
                "the script of workspace {:?} did not make its output {missing}\n{}",
                build.workspace.name, finished.messages
            );
            return Err(Failure::new(message.trim_end(), hint("`outputs` are relative to the workspace's `path`")));
        }
        let outputs = Selection::only(&folder, &self.outputs);
        let tree = build.blocking(move |_, store| store_outputs(store, &outputs)).await?;
        Ok(Product::new(vec![(OutputKind::Result, tree)], Cacheability::ThisMachine))
    }

    fn warnings(&self, build: &WorkspaceBuild, facts: &Facts, pieces: &[Piece]) -> Vec<String> {
        let is_made = |path: &&PathBuf| pieces.iter().any(|piece| piece.tree.find(path).is_some());
        let lost: Vec<String> = facts.left_out.iter().filter(|path| !is_made(path)).map(|it| path_text(it)).collect();
        if lost.is_empty() {
            return Vec::new();
        }
        vec![format!(
            "workspace {:?} has files in its `outputs` that the script did not make, and they do not ship: {}; \
             move them out of `outputs`, or `exclude` them",
            build.workspace.name,
            some_of(&lost)
        )]
    }

    fn search_paths(&self, _: &Workspace) -> Vec<(&'static str, String)> {
        Vec::new()
    }
}

/// The programs that the script names, each with a digest that stands for its version.
fn program_digests(build: &WorkspaceBuild, script: &Script) -> Result<BTreeMap<String, Digest>, Failure> {
    let mut names = shell_words(&script.command);
    names.extend(script.tools.iter().map(String::as_str));
    let mut digests = BTreeMap::new();
    for name in names {
        if let Some(digest) = program_digest(build, name)? {
            digests.insert(name.to_owned(), digest);
        } else if script.tools.iter().any(|tool| tool == name) {
            let message = format!("workspace {:?} needs `{name}`, which is not installed", build.workspace.name);
            return Err(Failure::new(message, INSTALL));
        }
    }
    Ok(digests)
}

/// Every word that could be a program. One that is not only costs a look along PATH.
fn shell_words(command: &[String]) -> BTreeSet<&str> {
    let is_separator = |c: char| c.is_whitespace() || ";&|()`<>\"'".contains(c);
    command.iter().flat_map(|argument| argument.split(is_separator)).filter(|word| !word.is_empty()).collect()
}

/// `None` if the builder's PATH has no such program.
fn program_digest(build: &WorkspaceBuild, program: &str) -> Result<Option<Digest>, Failure> {
    let Some(path) = tool::which(build, program) else { return Ok(None) };
    let path = path.canonicalize().at("read", &path)?;
    let tree = Tree::scan(&build.context.store, &Selection::file(&path))?;
    Ok(tree.entries().first().and_then(|entry| entry.digest()))
}

fn store_outputs(store: &Store, outputs: &Selection) -> Result<Tree, Failure> {
    let outputs = Tree::scan(store, outputs)?;
    let mut layout = Layout::default();
    // Python checks a .pyc against its source's mtime, which an image does not keep.
    layout.add_some(Path::new(""), &outputs, |entry| entry.path.iter().all(|name| name != "__pycache__"));
    let folder = store.new_folder()?;
    layout.write(store, folder.path())?;
    store.put_tree(folder)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn programs_are_found_inside_a_shell_command() {
        let command = ["sh", "-c", "make&&echo \"$(date)\"|gzip>out"].map(str::to_owned);
        assert_eq!(Vec::from_iter(shell_words(&command)), ["$", "-c", "date", "echo", "gzip", "make", "out", "sh"]);
    }
}
