//! Evaluates a Nix file or flake to the outputs that are to be built.

use std::path::Path;

use podwright_engine::{Failure, Folder, Hasher};
use podwright_oci::Platform;
use podwright_spec::Nix;

use super::{FLAKE_FEATURES, INSTALL};
use crate::builders::NIX_STORE;
use crate::builders::cached::WorkspaceBuild;
use crate::builders::sources::Sources;
use crate::builders::tool::{Stdout, Tool};
use crate::git::Git;

const OUTPUTS: &str = include_str!("outputs.nix");
const SELECT: &str = include_str!("select.nix");

/// A copy of the workspace, in which Nix evaluates.
struct Evaluator<'a> {
    build: &'a WorkspaceBuild,
    sources: Sources,
    work: Folder,
}

/// The git commit that a flake sees as `self`.
struct Commit {
    /// As the query of a flake reference.
    query: String,
    has_changes: bool,
}

/// Each output as `DERIVATION!NAME`.
pub(super) async fn evaluate(build: &WorkspaceBuild, nix: &Nix) -> Result<Vec<String>, Failure> {
    // `result` is the link that a build by hand leaves.
    let sources = build.blocking(|build, _| Sources::of_workspace(build, &["result"])).await?;
    let name = Hasher::default().field("nix").field(build.workspace.path.as_os_str().as_encoded_bytes()).finish();
    let work = build.context.store.work_folder(name).await?;
    let copy = sources.copied(build, &work).await?;
    let evaluator = Evaluator { build, sources, work };
    let printed = match nix {
        Nix::File { file, attr } => evaluator.file(&copy, file, attr.as_deref().unwrap_or_default()).await?,
        Nix::Flake { folder, attr } => evaluator.flake(&copy.join(folder), attr).await?,
    };

    let mut outputs = Vec::new();
    for line in printed.lines() {
        let output = if line.contains('!') { line.to_owned() } else { format!("{line}!out") };
        if !outputs.contains(&output) {
            outputs.push(output);
        }
    }
    if outputs.is_empty() || outputs.iter().any(|output| !output.starts_with(NIX_STORE)) {
        let message = format!("workspace {:?} gives no derivation in {NIX_STORE}", build.workspace.name);
        return Err(Failure::new(message, "name one with `attr`"));
    }
    Ok(outputs)
}

impl Evaluator<'_> {
    fn tool(&self, program: &str, folder: &Path) -> Result<Tool<'_>, Failure> {
        let build = self.build;
        let mut tool = Tool::new(build, program, folder, INSTALL);
        tool.command.args(["--option", "system", &system(&build.target.platform()?)]);
        // It need not be in the key: whatever `<nixpkgs>` stands for ends up in the derivation.
        if let Some(path) = build.context.variable("NIX_PATH")
            && !build.variables().contains_key("NIX_PATH")
        {
            tool.command.env("NIX_PATH", path);
        }
        tool.working_in(&self.work, self.sources.copy_root(self.work.path()))
    }

    async fn file(&self, folder: &Path, file: &str, attr: &str) -> Result<String, Failure> {
        let attr_path = serde_json::Value::from(split_attr_path(attr)).to_string();
        let tool = self.tool("nix-instantiate", folder)?.args(["--expr", &format!("({SELECT}) ({OUTPUTS})")]);
        tool.args(["--argstr", "attrPath", &attr_path, "--argstr", "file"]).args([folder.join(file)]).ask().await
    }

    /// A flake that can do without its commit gets none, so that a commit rebuilds nothing.
    async fn flake(&self, folder: &Path, attr: &str) -> Result<String, Failure> {
        let without_commit = self.flake_tool(folder, attr, "")?.run(Stdout::Captured).await?;
        if without_commit.status.success() {
            return Ok(without_commit.stdout);
        }
        let Some(commit) = self.build.blocking(|build, _| Ok(head_commit(build))).await? else {
            return Err(without_commit.failure("if the flake reads `self.rev`, its folder needs a git commit"));
        };
        let printed = self.flake_tool(folder, attr, &commit.query)?.ask().await?;
        if commit.has_changes {
            self.build.context.warn(format!(
                "workspace {:?} has uncommitted changes, and its flake gets the last commit as `self.rev`",
                self.build.workspace.name
            ));
        }
        Ok(printed)
    }

    fn flake_tool(&self, folder: &Path, attr: &str, query: &str) -> Result<Tool<'_>, Failure> {
        let lines =
            format!(r#"drv: builtins.concatStringsSep "\n" (map (name: drv.drvPath + "!" + name) (({OUTPUTS}) drv))"#);
        let tool = self.tool("nix", folder)?.args(FLAKE_FEATURES).args(["eval", "--raw", "--no-update-lock-file"]);
        // With `path:`, Nix does not look for a git repository around the copy.
        Ok(tool.args(["--apply", &lines, &format!("path:.{query}#{attr}")]))
    }
}

fn head_commit(build: &WorkspaceBuild) -> Option<Commit> {
    let git = Git { folder: &build.workspace.path, environment: &build.context.request.environment };
    let ask = |arguments: &[&str]| String::from_utf8(git.run(arguments).ok()?).ok();
    let id = ask(&["rev-parse", "HEAD"])?;
    let count = ask(&["rev-list", "--count", "HEAD"])?;
    Some(Commit {
        query: format!("?rev={}&revCount={}", id.trim(), count.trim()),
        has_changes: !ask(&["status", "--porcelain", "--untracked-files=no", "."])?.is_empty(),
    })
}

/// Splits at dots, but not at those inside double quotes.
fn split_attr_path(path: &str) -> Vec<String> {
    let mut names = Vec::new();
    let mut name = String::new();
    let mut is_quoted = false;
    for character in path.chars() {
        match character {
            '"' => is_quoted = !is_quoted,
            '.' if !is_quoted => names.push(std::mem::take(&mut name)),
            _ => name.push(character),
        }
    }
    if !name.is_empty() {
        names.push(name);
    }
    names
}

/// Nix's name for a platform.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_attribute_path_is_split_as_nix_splits_it() {
        assert_eq!(split_attr_path(""), [""; 0]);
        assert_eq!(split_attr_path(r#"tools."v1.2".0"#), ["tools", "v1.2", "0"]);
    }
}
