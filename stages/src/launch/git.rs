//! Asks git where the workflow stands, for the run's record. The answer is in no key and no image.

use std::process::Stdio;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use podwright_launch::Git;

use crate::context::Context;

const PATIENCE: Duration = Duration::from_secs(10);

pub(crate) type GitAnswer = Shared<BoxFuture<'static, Option<Git>>>;

/// Starts at once, so that the answer is there by the time the images are.
pub(crate) fn ask_git(context: &Context) -> GitAnswer {
    let root = &context.request.workflow.root;
    if context.request.only_plan || !root.ancestors().any(|folder| folder.join(".git").exists()) {
        return std::future::ready(None).boxed().shared();
    }
    let mut command = tokio::process::Command::new("git");
    command.args(["--no-optional-locks", "status", "--porcelain=v2", "--branch", "--no-ahead-behind"]);
    command.current_dir(root).stdin(Stdio::null()).kill_on_drop(true);
    let asked = tokio::spawn(async move {
        let output = tokio::time::timeout(PATIENCE, command.output()).await.ok()?.ok()?;
        let text = String::from_utf8_lossy(&output.stdout);
        let commit =
            text.lines().find_map(|line| line.strip_prefix("# branch.oid ")).filter(|commit| *commit != "(initial)")?;
        Some(Git { commit: commit.to_owned(), dirty: text.lines().any(|line| !line.starts_with('#')) })
    });
    asked.map(|answer| answer.ok().flatten()).boxed().shared()
}
