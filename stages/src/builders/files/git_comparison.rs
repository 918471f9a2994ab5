//! Compares a workspace's files with those that git sees. The result only feeds warnings.
//!
//! Asking git takes as long as a build with no change, so the result is remembered until a file is added or removed,
//! or one of git's own inputs changes.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use podwright_engine::{Digest, Entry, Failure, Hasher, IGNORE_FILES, Rules, Selection, Store};
use serde::{Deserialize, Serialize};

use crate::explain::{path_text, some_of};
use crate::git::{Git, GitFiles};

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Comparison {
    /// A folder stands for all that it holds.
    only_in_git: Vec<String>,
    only_in_workspace: Vec<String>,
    pub absent: Absent,
}

/// What git tracks, but has not put on the disk.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Absent {
    submodules: Vec<String>,
    sparse_files: usize,
}

#[derive(Serialize, Deserialize)]
struct Remembered {
    comparison: Comparison,
    /// The files whose change would outdate the comparison.
    watched: Vec<PathBuf>,
    watched_stats: Digest,
    workspace_paths: Digest,
}

/// `None` if the workspace is in no repository. `entries` are those of `selection`.
pub(super) fn compare(store: &Store, git: Git, selection: &Selection, entries: &[Entry]) -> Option<Comparison> {
    let top = git.top()?;
    let name = Hasher::default().field("git comparison 1").field(selection.digest().0).finish();
    let workspace_paths = digest_of_paths(entries);
    if let Some(known) = store.get::<Remembered>(name)
        && known.workspace_paths == workspace_paths
        && known.watched_stats == digest_of_stats(&known.watched)
    {
        return Some(known.comparison);
    }
    // These workspaces do not need git, so its failure is no error.
    let (comparison, watched) = ask_git(git, top, selection, entries).ok()?;
    let remembered = Remembered { comparison, watched_stats: digest_of_stats(&watched), watched, workspace_paths };
    _ = store.put(name, &remembered);
    Some(remembered.comparison)
}

/// Returns the comparison, and the files that it depends on.
fn ask_git(
    git: Git,
    top: &Path,
    selection: &Selection,
    entries: &[Entry],
) -> Result<(Comparison, Vec<PathBuf>), Failure> {
    let root = git.folder;
    let files = git.files()?;

    let mut watched = git.settings_files()?;
    for inner in &files.inner_repositories {
        watched.extend(Git { folder: &root.join(inner), ..git }.settings_files()?);
    }
    watched.extend(files.unfetched_submodules.iter().map(|submodule| root.join(submodule).join(".git")));
    watched.extend(root.ancestors().filter(|folder| folder.starts_with(top)).map(|folder| folder.join(".gitignore")));
    for entry in entries.iter().filter(|entry| IGNORE_FILES.iter().any(|name| entry.path.ends_with(name))) {
        watched.push(root.join(&entry.path));
    }

    let mut comparison = Comparison { absent: Absent::among(&files, entries), ..Comparison::default() };
    // A folder that git ignores as a whole, such as a build's output, was chosen on purpose.
    if !files.paths.is_empty() {
        let rules = Rules { listed: Some(Arc::new(files.paths)), ..selection.rules.clone().unwrap_or_default() };
        let git_entries = Selection { rules: Some(rules), ..selection.clone() }.list()?;
        comparison.only_in_git = only_in(&git_entries, entries);
        comparison.only_in_workspace = only_in(entries, &git_entries);
    }
    Ok((comparison, watched))
}

fn contains(entries: &[Entry], path: &Path) -> bool {
    entries.binary_search_by(|entry| entry.path.as_path().cmp(path)).is_ok()
}

/// The files that `others` lacks. A folder that it lacks is named once, unless that holds a single file.
fn only_in(entries: &[Entry], others: &[Entry]) -> Vec<String> {
    let mut names = Vec::new();
    let mut rest = entries;
    while let Some(first) = rest.first() {
        if contains(others, &first.path) {
            rest = &rest[1..];
            continue;
        }
        let (subtree, after) = rest.split_at(rest.partition_point(|entry| entry.path.starts_with(&first.path)));
        let mut files = subtree.iter().filter(|entry| !entry.is_folder());
        match (files.next(), files.next()) {
            // Git does not see empty folders.
            (None, _) => {}
            (Some(file), None) => names.push(path_text(&file.path)),
            _ => names.push(format!("{}/", path_text(&first.path))),
        }
        rest = after;
    }
    names
}

fn digest_of_paths(entries: &[Entry]) -> Digest {
    let mut hasher = Hasher::default();
    for entry in entries {
        hasher.field(entry.path.as_os_str().as_encoded_bytes());
    }
    hasher.finish()
}

fn digest_of_stats(paths: &[PathBuf]) -> Digest {
    let mut hasher = Hasher::default();
    for path in paths {
        match fs::metadata(path) {
            Ok(stat) => hasher.field(format!("{} {} {} {}", stat.ino(), stat.size(), stat.ctime(), stat.ctime_nsec())),
            Err(_) => hasher.field("missing"),
        };
    }
    hasher.finish()
}

impl Comparison {
    /// Completes the sentence "workspace NAME ...".
    pub(super) fn difference_warning(&self) -> Option<String> {
        let mut differences = Vec::new();
        if !self.only_in_git.is_empty() {
            differences.push(format!("leaves out files that git sees ({})", some_of(&self.only_in_git)));
        }
        if !self.only_in_workspace.is_empty() {
            differences.push(format!("takes files that git ignores ({})", some_of(&self.only_in_workspace)));
        }
        if differences.is_empty() {
            return None;
        }
        Some(format!("{}; set `files: git` to follow git, or `files: folder` to keep this", differences.join(" and ")))
    }
}

impl Absent {
    /// Only what would have been among the workspace's `entries`.
    pub(super) fn among(files: &GitFiles, entries: &[Entry]) -> Self {
        // Git calls the folder itself `.`, if that is the submodule.
        let is_wanted = |path: &&PathBuf| *path == Path::new(".") || contains(entries, path);
        Self {
            submodules: files.unfetched_submodules.iter().filter(is_wanted).map(|path| path_text(path)).collect(),
            sparse_files: files.not_checked_out.len(),
        }
    }

    /// Each completes the sentence "workspace NAME ...".
    pub(super) fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        if !self.submodules.is_empty() {
            warnings.push(format!(
                "has submodules that are not fetched: {}; run `git submodule update --init --recursive`",
                some_of(&self.submodules)
            ));
        }
        if self.sparse_files > 0 {
            warnings.push(format!(
                "lacks {} of git's files, because the checkout is sparse; `git sparse-checkout add` fetches them",
                self.sparse_files
            ));
        }
        warnings
    }
}
