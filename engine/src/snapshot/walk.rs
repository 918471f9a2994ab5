//! Lists a selection's entries, folders side by side. Links are never followed.

use std::ffi::OsString;
use std::fs::{self, DirEntry, Metadata};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::ignore_rules::{IGNORE_FILES, Patterns};
use super::stat_cache::Stat;
use super::{Entry, Kind, Selection};
use crate::failure::{At, Failure};

const ALWAYS_LEFT_OUT: [&str; 2] = [".git", "__pycache__"];

struct Walk<'a> {
    root: &'a Path,
    /// `None` where no rules apply.
    exclude: Option<Patterns<'a>>,
    /// Relative to the root.
    leave_out: Vec<&'a Path>,
}

pub(super) fn walk(selection: &Selection) -> Result<Vec<Entry>, Failure> {
    let (root, rules) = (&selection.root, selection.rules.as_ref());
    let walk = Walk {
        root,
        exclude: rules.map(|rules| Patterns::from_list(root, &rules.exclude)).transpose()?,
        leave_out: rules
            .iter()
            .flat_map(|rules| &rules.leave_out)
            .filter_map(|path| path.strip_prefix(root).ok())
            .collect(),
    };
    if selection.only.is_empty() || selection.only.iter().any(|path| path.as_os_str().is_empty()) {
        return walk.folder(Path::new(""), None);
    }
    let mut entries = Vec::new();
    for path in &selection.only {
        entries.extend(
            path.ancestors().skip(1).filter(|parent| *parent != Path::new("")).map(|parent| folder(parent.to_owned())),
        );
        let absolute = root.join(path);
        let entry = walk.entry(path.clone(), &fs::symlink_metadata(&absolute).at("read", &absolute)?)?;
        if entry.kind == Kind::Folder {
            entries.extend(walk.folder(path, None)?);
        }
        entries.push(entry);
    }
    entries.sort_by(|a, b| (&a.path, a.kind != Kind::Folder).cmp(&(&b.path, b.kind != Kind::Folder)));
    entries.dedup_by(|a, b| a.path == b.path);
    Ok(entries)
}

fn folder(path: PathBuf) -> Entry {
    Entry { path, kind: Kind::Folder, stat: Stat::default(), digest: Default::default() }
}

impl Walk<'_> {
    fn folder(&self, relative: &Path, outer: Option<&Patterns>) -> Result<Vec<Entry>, Failure> {
        let absolute = self.root.join(relative);
        let listing = fs::read_dir(&absolute)
            .and_then(|listing| listing.map(|item| item.map(|item| (item.file_name(), item))).collect());
        let mut listing: Vec<(OsString, DirEntry)> = listing.at("read", &absolute)?;
        listing.sort_unstable_by(|a, b| a.0.cmp(&b.0));

        let is_listed = |file: &&str| self.exclude.is_some() && listing.iter().any(|(name, _)| name == file);
        let ignore_files: Vec<&str> = IGNORE_FILES.into_iter().filter(is_listed).collect();
        let own =
            (!ignore_files.is_empty()).then(|| Patterns::from_files(&absolute, &ignore_files, outer)).transpose()?;
        let patterns = own.as_ref().or(outer);

        let mut children = Vec::with_capacity(listing.len());
        for (name, item) in listing {
            let is_folder = item.file_type().at("read", &absolute)?.is_dir();
            let path = relative.join(&name);
            if self.is_left_out(&name, &path, is_folder, patterns) {
                continue;
            }
            if is_folder {
                children.push(folder(path));
                continue;
            }
            match item.metadata() {
                // Gone since the listing, as an editor's temporary files soon are.
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
                Err(error) => return Err(error).at("read", &item.path()),
                Ok(metadata) => children.push(self.entry(path, &metadata)?),
            }
        }
        let folders: Vec<&Entry> = children.iter().filter(|child| child.kind == Kind::Folder).collect();
        if folders.is_empty() {
            return Ok(children);
        }
        let inner: Vec<Vec<Entry>> =
            folders.par_iter().map(|child| self.folder(&child.path, patterns)).collect::<Result<_, _>>()?;
        let mut entries = Vec::with_capacity(children.len() + inner.iter().map(Vec::len).sum::<usize>());
        let mut inner = inner.into_iter();
        for child in children {
            let held = if child.kind == Kind::Folder { inner.next() } else { None };
            entries.push(child);
            entries.append(&mut held.unwrap_or_default());
        }
        Ok(entries)
    }

    fn is_left_out(&self, name: &OsString, path: &Path, is_folder: bool, patterns: Option<&Patterns>) -> bool {
        let Some(exclude) = &self.exclude else { return false };
        ALWAYS_LEFT_OUT.iter().any(|always| name == always)
            || self.leave_out.iter().any(|left_out| left_out.as_os_str() == path.as_os_str())
            || (exclude.ignores(path, is_folder))
                .or_else(|| patterns?.ignores(&self.root.join(path), is_folder))
                .unwrap_or(false)
    }

    fn entry(&self, path: PathBuf, metadata: &Metadata) -> Result<Entry, Failure> {
        let kind = if metadata.is_file() {
            Kind::File { executable: metadata.permissions().mode() & 0o100 != 0, size: metadata.len() }
        } else if metadata.is_dir() {
            Kind::Folder
        } else if metadata.is_symlink() {
            let absolute = self.root.join(&path);
            Kind::Link(fs::read_link(&absolute).at("read", &absolute)?)
        } else {
            let message =
                format!("{} is a socket, a pipe or a device, which cannot be shipped", self.root.join(path).display());
            return Err(Failure::new(message, "remove it, or leave it out with `exclude`"));
        };
        Ok(Entry { path, kind, stat: Stat::of(metadata), digest: Default::default() })
    }
}
