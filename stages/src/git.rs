//! Asks git about a folder. Git itself is run, so that the answers are those that the user gets by hand.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use podwright_engine::{Failure, PathList};

/// Git sets these for its hooks. They would override the repository that a folder belongs to.
const REPOSITORY_VARIABLES: [&str; 5] = ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX"];
const SUBMODULE_MODE: &[u8] = b"160000";

#[derive(Clone, Copy)]
pub(crate) struct Git<'a> {
    pub folder: &'a Path,
    pub environment: &'a BTreeMap<String, String>,
}

/// What git sees in a folder. Paths are relative to it.
#[derive(Default)]
pub(crate) struct GitFiles {
    /// Tracked, or new and not ignored. A tracked file may have been deleted.
    pub paths: PathList,
    /// Fetched submodules, and other repositories inside the folder.
    pub inner_repositories: Vec<PathBuf>,
    pub unfetched_submodules: Vec<PathBuf>,
    /// Tracked files that a sparse checkout has left out.
    pub not_checked_out: Vec<PathBuf>,
}

impl Git<'_> {
    /// The top of the repository that holds the folder. This runs no program.
    pub(crate) fn top(&self) -> Option<&Path> {
        self.folder.ancestors().find(|folder| folder.join(".git").exists())
    }

    /// Runs git, and returns its standard output.
    pub(crate) fn run(&self, arguments: &[&str]) -> Result<Vec<u8>, Failure> {
        let mut command = Command::new("git");
        command.env_clear().envs(self.environment).current_dir(self.folder).stdin(Stdio::null());
        for name in REPOSITORY_VARIABLES {
            command.env_remove(name);
        }
        // A question must not rewrite the index or start a file watcher.
        command.env("GIT_OPTIONAL_LOCKS", "0").args(["-c", "core.fsmonitor="]).args(arguments);
        let output =
            command.output().map_err(|error| Failure::new(format!("cannot run git: {error}"), "install git"))?;
        if !output.status.success() {
            let said = String::from_utf8_lossy(&output.stderr);
            let message = format!("git fails in {}: {}", self.folder.display(), said.trim_end());
            return Err(Failure::new(message, "make `git status` work there"));
        }
        Ok(output.stdout)
    }

    /// Also lists the files of submodules, which git cannot do together with new files.
    pub(crate) fn files(&self) -> Result<GitFiles, Failure> {
        let mut files = GitFiles::default();
        self.add_files(Path::new(""), &mut files)?;
        Ok(files)
    }

    fn add_files(&self, prefix: &Path, files: &mut GitFiles) -> Result<(), Failure> {
        let listing = self.run(&["ls-files", "-z", "-t", "--stage", "--others", "--exclude-standard"])?;
        for row in listing.split(|byte| *byte == 0).filter_map(Row::parse) {
            let path = prefix.join(row.path);
            let absolute = || self.folder.join(row.path);
            // A file with a merge conflict is listed once for each side.
            if row.kind == RowKind::Repository && files.paths.contains(&path) {
                continue;
            }
            files.paths.insert(&path);
            match row.kind {
                RowKind::Repository if absolute().join(".git").exists() => {
                    Git { folder: &absolute(), ..*self }.add_files(&path, files)?;
                    files.inner_repositories.push(path);
                }
                RowKind::Repository => files.unfetched_submodules.push(path),
                RowKind::Sparse if absolute().symlink_metadata().is_err() => files.not_checked_out.push(path),
                RowKind::Sparse | RowKind::File => {}
            }
        }
        Ok(())
    }

    /// The absolute paths of the folders that are neither tracked nor ignored, with all folders in them.
    pub(crate) fn untracked_folders(&self) -> Vec<PathBuf> {
        let listing =
            self.run(&["ls-files", "-z", "--others", "--directory", "--exclude-standard"]).unwrap_or_default();
        let names = listing.split(|byte| *byte == 0).filter_map(|row| row.strip_suffix(b"/"));
        let mut folders: Vec<PathBuf> =
            names.map(|name| self.folder.join(OsStr::from_bytes(name)).components().collect()).collect();
        let mut position = 0;
        while let Some(folder) = folders.get(position) {
            for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) && entry.file_name() != ".git" {
                    folders.push(entry.path());
                }
            }
            position += 1;
        }
        folders
    }

    /// The files outside the work tree that decide what `files` returns. Some may not exist.
    pub(crate) fn settings_files(&self) -> Result<Vec<PathBuf>, Failure> {
        let mut printed =
            self.run(&["rev-parse", "--git-path", "index", "--git-path", "info/exclude", "--git-path", "config"])?;
        printed.extend(self.run(&["config", "--path", "--default=", "core.excludesFile"])?);
        let lines = printed.split(|byte| *byte == b'\n').filter(|line| !line.is_empty());
        let mut paths: Vec<PathBuf> = lines.map(|line| self.folder.join(OsStr::from_bytes(line))).collect();

        let variable = |name: &str| self.environment.get(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let home = variable("HOME").unwrap_or_default();
        let config = variable("XDG_CONFIG_HOME").unwrap_or_else(|| home.join(".config"));
        paths.extend([home.join(".gitconfig"), config.join("git/config"), config.join("git/ignore")]);
        Ok(paths)
    }
}

/// One row of `git ls-files -t --stage --others`: `? PATH`, or `TAG MODE OBJECT STAGE<tab>PATH`.
#[derive(Debug, PartialEq)]
struct Row<'a> {
    kind: RowKind,
    path: &'a Path,
}

#[derive(Debug, PartialEq)]
enum RowKind {
    File,
    /// Marked as not needed in the work tree.
    Sparse,
    Repository,
}

impl<'a> Row<'a> {
    fn parse(row: &'a [u8]) -> Option<Self> {
        let (tag, rest) = row.split_at_checked(2)?;
        let is_new = tag == b"? ";
        let name = if is_new { rest } else { &rest[memchr::memchr(b'\t', rest)? + 1..] };
        let kind = if name.ends_with(b"/") || (!is_new && rest.starts_with(SUBMODULE_MODE)) {
            RowKind::Repository
        } else if tag == b"S " {
            RowKind::Sparse
        } else {
            RowKind::File
        };
        Some(Self { kind, path: Path::new(OsStr::from_bytes(name.strip_suffix(b"/").unwrap_or(name))) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_gives_its_kind_and_its_whole_name() {
        for (row, kind, path) in [
            ("H 100644 20fb 0\tpkg/a b.py", RowKind::File, "pkg/a b.py"),
            ("H 100644 20fb 0\twith\ttab", RowKind::File, "with\ttab"),
            ("? 160000 new\tfile", RowKind::File, "160000 new\tfile"),
            ("S 100644 20fb 0\tfar/away", RowKind::Sparse, "far/away"),
            ("H 160000 692e 0\tthird_party/x", RowKind::Repository, "third_party/x"),
            ("? cloned/", RowKind::Repository, "cloned"),
        ] {
            assert_eq!(Row::parse(row.as_bytes()), Some(Row { kind, path: Path::new(path) }));
        }
        assert_eq!(Row::parse(b""), None);
    }
}
