//! Decides which files a snapshot takes.
//!
//! In falling order of strength: what is always left out, `exclude`, `include`, and last the ignore files or the list.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Entry;
use super::patterns::{Patterns, can_match_below};
use crate::digest::Hasher;
use crate::failure::Failure;

const ALWAYS_LEFT_OUT: [&str; 2] = [".git", "__pycache__"];
/// In one folder, the later file wins.
pub const IGNORE_FILES: [&str; 2] = [".gitignore", ".podwrightignore"];

#[derive(Clone, Debug, Default)]
pub struct Rules {
    /// Patterns in gitignore syntax, for files to leave out.
    pub exclude: Vec<String>,
    /// Patterns in gitignore syntax, for files to take although they are ignored.
    pub include: Vec<String>,
    /// Absolute paths.
    pub leave_out: Vec<PathBuf>,
    /// Takes the place of the `.gitignore` files: whatever is not in the list counts as ignored.
    pub listed: Option<Arc<PathList>>,
}

/// Paths relative to a snapshot's root, with the folders above them.
#[derive(Debug, Default)]
pub struct PathList(HashSet<OsString>);

impl PathList {
    pub fn insert(&mut self, path: &Path) {
        for path in path.ancestors() {
            if self.contains(path) {
                break;
            }
            self.0.insert(path.into());
        }
    }

    pub fn contains(&self, path: &Path) -> bool {
        self.0.contains(path.as_os_str())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Rules {
    /// The `include` patterns that match none of these entries.
    pub fn unmatched_includes(&self, entries: &[Entry]) -> Result<Vec<&str>, Failure> {
        let mut unmatched = Vec::new();
        for pattern in self.include.iter().filter(|pattern| !pattern.starts_with('!')) {
            let matcher = Patterns::from_setting("include", std::slice::from_ref(pattern))?;
            if !entries.iter().any(|entry| matcher.matches(&entry.path, entry.is_folder()).is_some()) {
                unmatched.push(pattern.as_str());
            }
        }
        Ok(unmatched)
    }

    /// Covers the settings, and not the paths in the list, which change as files come and go.
    pub(super) fn hash_settings_into(&self, hasher: &mut Hasher) {
        hasher.field(if self.listed.is_some() { "listed" } else { "not listed" });
        for pattern in &self.exclude {
            hasher.field("exclude").field(pattern);
        }
        for pattern in &self.include {
            hasher.field("include").field(pattern);
        }
        for path in &self.leave_out {
            hasher.field("leave out").field(path.as_os_str().as_encoded_bytes());
        }
    }
}

/// What the rules say of one path. The paths in a folder inherit it.
#[derive(Clone, Copy, Default)]
pub(super) struct Status {
    pub is_ignored: bool,
    is_included: bool,
}

impl Status {
    pub(super) fn is_taken(self) -> bool {
        self.is_included || !self.is_ignored
    }
}

/// Rules that are ready for matching.
pub(super) struct Filter<'a> {
    root: &'a Path,
    rules: &'a Rules,
    exclude: Patterns<'a>,
    include: Patterns<'a>,
    /// Relative to the root.
    leave_out: Vec<&'a OsStr>,
}

impl<'a> Filter<'a> {
    pub(super) fn new(root: &'a Path, rules: &'a Rules) -> Result<Self, Failure> {
        let leave_out = rules.leave_out.iter().filter_map(|path| path.strip_prefix(root).ok());
        Ok(Self {
            root,
            rules,
            exclude: Patterns::from_setting("exclude", &rules.exclude)?,
            include: Patterns::from_setting("include", &rules.include)?,
            leave_out: leave_out.map(Path::as_os_str).collect(),
        })
    }

    /// The names of the ignore files to obey.
    pub(super) fn ignore_files(&self) -> &'static [&'static str] {
        if self.rules.listed.is_some() { &IGNORE_FILES[1..] } else { &IGNORE_FILES }
    }

    /// `None` if the walk can pass over the path and everything in it. An ignored folder has a status only if
    /// `include` may match something inside.
    pub(super) fn status(
        &self,
        name: &OsStr,
        path: &Path,
        is_folder: bool,
        parent: Status,
        ignore_files: Option<&Patterns>,
    ) -> Option<Status> {
        if ALWAYS_LEFT_OUT.iter().any(|always| name == *always) || self.leave_out.contains(&path.as_os_str()) {
            return None;
        }
        let is_in_ignore_file = match (self.exclude.matches(path, is_folder), ignore_files) {
            (Some(true), _) => return None,
            // A negated pattern in `exclude` overrides the ignore files.
            (Some(false), _) | (None, None) => false,
            (None, Some(patterns)) => patterns.matches(&self.root.join(path), is_folder) == Some(true),
        };
        let is_unlisted = self.rules.listed.as_ref().is_some_and(|listed| !listed.contains(path));
        let status = Status {
            is_ignored: parent.is_ignored || is_in_ignore_file || is_unlisted,
            is_included: self.include.matches(path, is_folder).unwrap_or(parent.is_included),
        };
        let may_hold_included = || is_folder && self.rules.include.iter().any(|pattern| can_match_below(pattern, path));
        if status.is_taken() || may_hold_included() { Some(status) } else { None }
    }
}
