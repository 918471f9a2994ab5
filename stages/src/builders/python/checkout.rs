//! Gives a build backend the git history of its project, from which many take the version.
//!
//! The copy of the sources gets a repository of its own, so that no backend can write to the user's.

use std::path::{Path, PathBuf};

use podwright_engine::{Digest, Failure};

use super::uv::Uv;
use crate::builders::cached::WorkspaceBuild;
use crate::builders::sources::join_lexically;
use crate::builders::tool::{Stdout, Tool};

/// The copy lacks most of the repository's files, so git is told to take all as unchanged. `$1` is the user's folder.
const CLONE: &str = r#"set -e
git clone --quiet --shared --no-checkout --template= -c status.showUntrackedFiles=no "$1" .podwright-clone
mv .podwright-clone/.git .git
rmdir .podwright-clone
git read-tree HEAD
git ls-files -z | git update-index -z --skip-worktree --stdin"#;

pub(super) struct Checkout {
    /// The folder that holds `.git`.
    pub top: PathBuf,
    /// Changes with the commit, the branch and the nearest tag.
    pub state: Digest,
}

impl Checkout {
    /// `None` with no git, repository or commit. The backend then falls back on its own, or fails and says why.
    pub(super) async fn holding(build: &WorkspaceBuild, folder: &Path) -> Option<Self> {
        let ask = async |arguments: &[&str]| {
            let finished = Tool::new(build, "git", folder, "").args(arguments).run(Stdout::Captured).await.ok()?;
            Some(finished.stdout).filter(|_| finished.status.success())
        };
        if !folder.ancestors().any(|above| above.join(".git").exists()) {
            return None;
        }
        let way_up = ask(&["rev-parse", "--show-cdup"]).await?;
        let state = ask(&["log", "-1", "--no-show-signature", "--format=%H %D %(describe:tags=true)"]).await?;
        Some(Self { top: join_lexically(folder, Path::new(way_up.trim())), state: Digest::of(state) })
    }

    pub(super) fn git_folder(&self) -> PathBuf {
        self.top.join(".git")
    }

    pub(super) async fn add_to_copy(&self, uv: &Uv<'_>) -> Result<(), Failure> {
        if uv.in_copy(&self.git_folder()).exists() {
            return Ok(());
        }
        let shell = Tool::new(uv.build, "sh", &uv.in_copy(&self.top), "").args(["-c", CLONE, "sh"]).args([&self.top]);
        let finished = shell.run(Stdout::Captured).await?;
        finished.or_fail("a project's build may need its git history; check that `git clone` can read it")?;
        Ok(())
    }
}
