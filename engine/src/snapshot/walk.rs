//! Lists a selection's entries, folders side by side. Links are never followed.
//!
//! Every folder is listed each time. Trusting a folder's mtime would save two fifths of a walk, but some file systems,
//! such as mounted buckets, do not move it when a file is added.

use std::ffi::OsStr;
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use rustix::fs::{AtFlags, CWD, Dir, DirEntry, FileType, Mode, OFlags};

use super::ignore_rules::{IGNORE_FILES, Patterns};
use super::stat_cache::Stat;
use super::{Entry, EntryKind, Selection};
use crate::failure::{At, Failure};

const ALWAYS_LEFT_OUT: [&str; 2] = [".git", "__pycache__"];
/// No longer path could be opened. It also bounds the depth, and with that the open folders and the stack.
const LONGEST_PATH: usize = 4096;

struct Walk<'a> {
    root: &'a Path,
    /// `None` where no rules apply.
    exclude: Option<Patterns<'a>>,
    /// Relative to the root.
    leave_out: Vec<&'a Path>,
}

/// A folder's entries, and a listing for each of them that is a folder.
struct Listing {
    entries: Vec<Entry>,
    inner: Vec<Listing>,
}

impl Listing {
    fn count(&self) -> usize {
        self.entries.len() + self.inner.iter().map(Self::count).sum::<usize>()
    }

    fn flatten_into(self, all: &mut Vec<Entry>) {
        let mut inner = self.inner.into_iter();
        for entry in self.entries {
            let held = if entry.kind == EntryKind::Folder { inner.next() } else { None };
            all.push(entry);
            held.into_iter().for_each(|listing| listing.flatten_into(all));
        }
    }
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
    let mut entries = Vec::new();
    if selection.only.is_empty() || selection.only.iter().any(|path| path.as_os_str().is_empty()) {
        let listing = walk.folder(CWD, root.as_os_str(), Path::new(""), None)?;
        entries.reserve_exact(listing.count());
        listing.flatten_into(&mut entries);
        return Ok(entries);
    }
    for path in &selection.only {
        entries.extend(
            path.ancestors().skip(1).filter(|parent| *parent != Path::new("")).map(|parent| folder(parent.to_owned())),
        );
        let absolute = root.join(path);
        let entry = walk.entry(path.clone(), stat_at(CWD, absolute.as_os_str()).at("read", &absolute)?)?;
        if entry.kind == EntryKind::Folder {
            walk.folder(CWD, absolute.as_os_str(), path, None)?.flatten_into(&mut entries);
        }
        entries.push(entry);
    }
    entries.sort_by(|a, b| (&a.path, a.kind != EntryKind::Folder).cmp(&(&b.path, b.kind != EntryKind::Folder)));
    entries.dedup_by(|a, b| a.path == b.path);
    Ok(entries)
}

fn folder(path: PathBuf) -> Entry {
    Entry { path, kind: EntryKind::Folder, stat: Stat::default(), digest: Default::default() }
}

fn name_of(item: &DirEntry) -> &OsStr {
    OsStr::from_bytes(item.file_name().to_bytes())
}

fn stat_at(folder: BorrowedFd, name: &OsStr) -> io::Result<Stat> {
    Ok(Stat::of(&rustix::fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)?))
}

/// The open folder, and what it holds by name.
fn list(parent: BorrowedFd, name: &OsStr) -> io::Result<(Dir, Vec<DirEntry>)> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let mut open = Dir::new(rustix::fs::openat(parent, name, flags, Mode::empty())?)?;
    let is_own = |item: &DirEntry| matches!(item.file_name().to_bytes(), b"." | b"..");
    let mut items: Vec<DirEntry> =
        open.by_ref().filter(|item| !item.as_ref().is_ok_and(is_own)).collect::<Result<_, _>>()?;
    items.sort_unstable_by(|a, b| name_of(a).cmp(name_of(b)));
    Ok((open, items))
}

impl Walk<'_> {
    /// Names are looked up in the open `parent`, which spares the kernel the rest of each path.
    fn folder(
        &self,
        parent: BorrowedFd,
        name: &OsStr,
        relative: &Path,
        outer: Option<&Patterns>,
    ) -> Result<Listing, Failure> {
        let unreadable = |path: &Path, error| Failure::io("read", &self.absolute(path), error);
        if relative.as_os_str().len() > LONGEST_PATH {
            return Err(unreadable(relative, rustix::io::Errno::NAMETOOLONG.into()));
        }
        let (open, items) = list(parent, name).map_err(|error| unreadable(relative, error))?;
        let here = open.fd().map_err(|error| unreadable(relative, error.into()))?;

        let is_listed = |file: &&str| self.exclude.is_some() && items.iter().any(|item| name_of(item) == *file);
        let ignore_files: Vec<&str> = IGNORE_FILES.into_iter().filter(is_listed).collect();
        let own = (!ignore_files.is_empty())
            .then(|| Patterns::from_files(&self.root.join(relative), &ignore_files, outer))
            .transpose()?;
        let patterns = own.as_ref().or(outer);

        let (mut entries, mut folders) = (Vec::with_capacity(items.len()), Vec::new());
        for item in &items {
            let name = name_of(item);
            let mut path = PathBuf::with_capacity(relative.as_os_str().len() + 1 + name.len());
            path.extend([relative.as_os_str(), name]);
            let is_folder = match item.file_type() {
                FileType::Unknown => stat_at(here, name).is_ok_and(|stat| stat.file_type() == FileType::Directory),
                known => known == FileType::Directory,
            };
            if self.is_left_out(name, &path, is_folder, patterns) {
                continue;
            }
            let entry = match (!is_folder).then(|| stat_at(here, name)) {
                None => folder(path),
                Some(Ok(stat)) => self.entry(path, stat)?,
                // Gone since the listing, as an editor's temporary files soon are.
                Some(Err(error)) if error.kind() == io::ErrorKind::NotFound => continue,
                Some(Err(error)) => return Err(unreadable(&path, error)),
            };
            folders.extend((entry.kind == EntryKind::Folder).then_some((name, entries.len())));
            entries.push(entry);
        }
        let descend = |&(name, position): &(&OsStr, usize)| self.folder(here, name, &entries[position].path, patterns);
        let inner = match folders.len() {
            0 | 1 => folders.iter().map(descend).collect::<Result<_, _>>()?,
            _ => folders.par_iter().map(descend).collect::<Result<_, _>>()?,
        };
        Ok(Listing { entries, inner })
    }

    fn absolute(&self, relative: &Path) -> PathBuf {
        self.root.join(relative).components().collect()
    }

    fn is_left_out(&self, name: &OsStr, path: &Path, is_folder: bool, patterns: Option<&Patterns>) -> bool {
        let Some(exclude) = &self.exclude else { return false };
        ALWAYS_LEFT_OUT.iter().any(|always| name == *always)
            || self.leave_out.iter().any(|left_out| left_out.as_os_str() == path.as_os_str())
            || (exclude.ignores(path, is_folder))
                .or_else(|| patterns?.ignores(&self.root.join(path), is_folder))
                .unwrap_or(false)
    }

    fn entry(&self, path: PathBuf, stat: Stat) -> Result<Entry, Failure> {
        let kind = match stat.file_type() {
            FileType::RegularFile => EntryKind::File { executable: stat.is_executable(), size: stat.size },
            FileType::Directory => EntryKind::Folder,
            FileType::Symlink => {
                let absolute = self.absolute(&path);
                EntryKind::Link(absolute.read_link().at("read", &absolute)?)
            }
            _ => {
                let what = "is a socket, a pipe or a device, which cannot be shipped";
                let message = format!("{} {what}", self.absolute(&path).display());
                return Err(Failure::new(message, "remove it, or leave it out with `exclude`"));
            }
        };
        Ok(Entry { path, kind, stat, digest: Default::default() })
    }
}
