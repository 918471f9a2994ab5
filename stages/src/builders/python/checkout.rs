//! Gives a build backend the git history of its project, from which many take the version.
//!
//! The copy of the sources gets a repository of its own, so that no backend can write to the user's.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use podwright_engine::{Digest, Failure};

use super::uv::Uv;
use crate::builders::cached::WorkspaceBuild;
use crate::builders::sources::join_lexically;
use crate::builders::tool::{Stdout, Tool};
use crate::context::GitHead;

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
    /// A pass asks for `state` once, and the user may have committed since.
    state_when_copied: OnceLock<Option<Digest>>,
}

async fn ask_git(build: &WorkspaceBuild, folder: &Path, arguments: &[&str]) -> Option<String> {
    let finished = Tool::new(build, "git", folder, "").args(arguments).run(Stdout::Captured).await.ok()?;
    Some(finished.stdout).filter(|_| finished.status.success())
}

async fn read_state(build: &WorkspaceBuild, folder: &Path) -> Option<Digest> {
    ask_git(build, folder, &["log", "-1", "--no-show-signature", "--format=%H %D %(describe:tags=true)"])
        .await
        .map(Digest::of)
}

impl Checkout {
    /// `None` with no git, repository or commit. The backend then falls back on its own, or fails and says why.
    pub(super) async fn holding(build: &WorkspaceBuild, folder: &Path) -> Option<Self> {
        let nearest = folder.ancestors().find(|above| above.join(".git").exists())?;
        // A repository's projects share one answer, unless a link may lead into another repository.
        let start = if folder.canonicalize().is_ok_and(|real| real == folder) { nearest } else { folder };
        let ask = async {
            let (way_up, state) =
                tokio::join!(ask_git(build, start, &["rev-parse", "--show-cdup"]), read_state(build, start));
            let top = way_up.map(|way_up| join_lexically(start, Path::new(way_up.trim())));
            Ok(top.zip(state).map(|(top, state)| GitHead { top, state }))
        };
        // The workspace's variables are git's too.
        let key = (build.workspace.name.clone(), start.to_owned());
        let GitHead { top, state } = build.context.git_heads.get(key, ask).await.ok()??;
        Some(Self { top, state, state_when_copied: OnceLock::new() })
    }

    /// What a backend has seen in the copy.
    pub(super) fn copied_state(&self) -> Option<Digest> {
        self.state_when_copied.get().copied().unwrap_or(Some(self.state))
    }

    pub(super) fn git_folder(&self) -> PathBuf {
        self.top.join(".git")
    }

    pub(super) async fn add_to_copy(&self, uv: &Uv<'_>) -> Result<(), Failure> {
        _ = self.state_when_copied.set(read_state(uv.build, &self.top).await);
        if uv.in_copy(&self.git_folder()).exists() {
            return Ok(());
        }
        let shell = Tool::new(uv.build, "sh", &uv.in_copy(&self.top), "").args(["-c", CLONE, "sh"]).args([&self.top]);
        let finished = shell.run(Stdout::Captured).await?;
        finished.or_fail("a project's build may need its git history; check that `git clone` can read it")?;
        Ok(())
    }
}
