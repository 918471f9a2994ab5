//! Asks git for the workflow's commit, for the run's record. The answer is in no key and no image.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use podwright_launch::Git;

const TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) type GitAnswer = Shared<BoxFuture<'static, Option<Git>>>;

pub(crate) fn no_git() -> GitAnswer {
    std::future::ready(None).boxed().shared()
}

/// Starts at once, so that the answer is there by the time the images are.
pub(crate) fn ask_git(folder: &Path) -> GitAnswer {
    if !folder.ancestors().any(|above| above.join(".git").exists()) {
        return no_git();
    }
    let mut command = tokio::process::Command::new("git");
    command.args(["--no-optional-locks", "status", "--porcelain=v2", "--branch", "--no-ahead-behind"]);
    command.current_dir(folder).stdin(Stdio::null()).kill_on_drop(true);
    let asked = tokio::spawn(async move {
        let output = tokio::time::timeout(TIMEOUT, command.output()).await.ok()?.ok()?;
        parse_status(&String::from_utf8_lossy(&output.stdout))
    });
    asked.map(|answer| answer.ok().flatten()).boxed().shared()
}

fn parse_status(text: &str) -> Option<Git> {
    let commit = text.lines().find_map(|line| line.strip_prefix("# branch.oid "))?;
    let dirty = text.lines().any(|line| !line.starts_with('#'));
    (commit != "(initial)").then(|| Git { commit: commit.to_owned(), dirty })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_listed_file_makes_a_commit_dirty() {
        let dirty = |text| parse_status(text).map(|git| git.dirty);
        assert_eq!(dirty("# branch.oid 9f2c\n# branch.head main\n"), Some(false));
        assert_eq!(dirty("# branch.oid 9f2c\n? notes.txt\n"), Some(true));
        assert_eq!(dirty("# branch.oid (initial)\n? notes.txt\n"), None);
    }
}
