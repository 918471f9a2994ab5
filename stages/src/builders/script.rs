//! Builds with any command that declares its outputs.

use std::collections::BTreeSet;
use std::path::Path;

use podwright_engine::{At, Digest, Failure, Key, Layout, Selection, Tree};
use podwright_spec::{Script, Workspace};

use super::Part;
use super::cached::{Builder, Certainty, Product, WorkspaceBuild};
use super::sources::Sources;
use super::tool::{self, Stdout, Tool};

const INSTALL: &str = "install it, for example with the system's package manager, and put it on PATH";

pub(super) struct Facts {
    sources: Sources,
    work: Digest,
    platform: String,
}

/// The digest of a program on the builder's path, which stands for its version.
fn program_digest(build: &WorkspaceBuild, program: &str) -> Result<Option<Digest>, Failure> {
    let Some(path) = tool::which(build, program) else { return Ok(None) };
    let path = path.canonicalize().at("read", &path)?;
    let tree = Tree::scan(&build.context.store, &Selection::file(&path))?;
    Ok(tree.entries().first().and_then(|entry| entry.digest()))
}

impl Builder for Script {
    type Facts = Facts;
    const NAME: &'static str = "script";

    async fn observe(&self, build: &WorkspaceBuild, key: &mut Key) -> Result<Facts, Failure> {
        let platform = build.target.platform()?.to_string();
        key.add_list("the command", &self.command);
        key.add_list("the outputs", &self.outputs);
        key.add("the platform", &platform);
        // What else the command runs cannot be known, but another PATH may well mean other tools.
        if build.workspace.share != Some(true) {
            key.add("PATH", tool::environment(build).remove("PATH").unwrap_or_default());
        }
        let script = self.clone();
        let observed = build.blocking(move |build, _| {
            let words = script
                .command
                .iter()
                .flat_map(|word| word.split(|c: char| c.is_whitespace() || ";&|()`<>\"'".contains(c)));
            let mut tools = Vec::new();
            for name in words.chain(script.tools.iter().map(String::as_str)).collect::<BTreeSet<_>>() {
                match program_digest(build, name)? {
                    Some(digest) => tools.push((name.to_owned(), digest)),
                    None if script.tools.iter().any(|tool| tool == name) => {
                        return Err(Failure::new(
                            format!("workspace {:?} needs `{name}`, which is not installed", build.workspace.name),
                            INSTALL,
                        ));
                    }
                    None => {}
                }
            }
            // Outputs of a build by hand are no inputs: make would take them for up to date.
            let outputs: Vec<&str> = script.outputs.iter().map(String::as_str).collect();
            Ok((tools, Sources::of_workspace(build, &outputs)?))
        });
        let (tools, sources) = observed.await?;
        tools.into_iter().for_each(|(name, digest)| key.add(format!("the program {name}"), digest.0));
        Ok(Facts { work: sources.add_to(key), sources, platform })
    }

    fn is_pinned(&self, _: &Facts) -> bool {
        false
    }

    async fn build(
        &self,
        build: &WorkspaceBuild,
        Facts { sources, work, platform }: &Facts,
    ) -> Result<Product, Failure> {
        let work = build.context.store.work_folder(*work).await?;
        let folder = sources.copied(build, &work).await?;
        let program = self.command.first().map_or("", String::as_str);
        let mut tool = Tool::new(build, program, &folder, INSTALL)
            .args(self.command.iter().skip(1))
            .working_in(&work, sources.copy_root(work.path()))?;
        tool.command.env("PODWRIGHT_PLATFORM", platform);
        let printed = tool
            .run(Stdout::Shown)
            .await?
            .or_fail("it runs in a copy of the workspace; `inputs` adds files, `env` and `passEnv` variables")?
            .messages;
        if let Some(missing) = self.outputs.iter().find(|output| folder.join(output).symlink_metadata().is_err()) {
            let message = format!(
                "the script of workspace {:?} did not make its output {missing}\n{printed}",
                build.workspace.name
            );
            return Err(Failure::new(message.trim_end(), "`outputs` are relative to the workspace's `path`"));
        }
        let selection = Selection::only(&folder, &self.outputs);
        let tree = build.blocking(move |_, store| {
            let (outputs, result, mut layout) =
                (Tree::scan(store, &selection)?, store.new_folder()?, Layout::default());
            // Compiled Python is judged by mtimes, which an image does not keep.
            layout.add_some(Path::new(""), &outputs, |entry| entry.path.iter().all(|name| name != "__pycache__"));
            layout.write(store, result.path())?;
            store.put_tree(result)
        });
        Ok(Product::new(vec![(Part::Result, tree.await?)], Certainty::Local))
    }

    fn search_paths(&self, _: &Workspace) -> Vec<(&'static str, String)> {
        Vec::new()
    }
}
