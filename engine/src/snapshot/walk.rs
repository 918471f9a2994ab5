//! Lists a selection's entries, several folders at a time. Links are never followed.
//!
//! Every folder is listed each time. Trusting a folder's mtime would save two fifths of a walk, but some file systems,
//! such as mounted buckets, do not change it when a file is added.

use std::ffi::OsStr;
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use rustix::fs::{AtFlags, CWD, Dir, DirEntry, FileType, Mode, OFlags};

use super::patterns::Patterns;
use super::rules::{Filter, Status};
use super::stat_cache::Stat;
use super::{Entry, EntryKind, Selection};
use crate::failure::Failure;

/// A longer path could not be opened. The limit also bounds the depth, and with it the open folders and the stack.
const LONGEST_PATH: usize = 4096;

struct Walk<'a> {
    root: &'a Path,
    /// `None` takes everything.
    filter: Option<Filter<'a>>,
}

#[derive(Default)]
pub(super) struct Walked {
    pub entries: Vec<Entry>,
    /// Ignored folders that were listed in vain, to look for included files.
    pub searched_folders: Vec<PathBuf>,
}

/// What one folder holds.
struct Listing {
    entries: Vec<Entry>,
    /// A listing for each entry that is a folder, in the same order.
    subfolders: Vec<Listing>,
    /// The folder is ignored, and was listed only to look for included files.
    is_only_searched: bool,
}

impl Listing {
    fn count(&self) -> usize {
        self.entries.len() + self.subfolders.iter().map(Self::count).sum::<usize>()
    }

    fn flatten_into(self, all: &mut Walked) {
        let mut subfolders = self.subfolders.into_iter();
        for entry in self.entries {
            let is_folder = entry.is_folder();
            all.entries.push(entry);
            if is_folder && let Some(listing) = subfolders.next() {
                let is_only_searched = listing.is_only_searched;
                let length_before = all.entries.len();
                listing.flatten_into(all);
                if is_only_searched && all.entries.len() == length_before {
                    all.searched_folders.extend(all.entries.pop().map(|folder| folder.path));
                }
            }
        }
    }
}

/// A folder that is still to be listed.
struct Subfolder<'a> {
    name: &'a OsStr,
    /// Among its parent's entries.
    position: usize,
    status: Status,
}

pub(super) fn walk(selection: &Selection) -> Result<Walked, Failure> {
    let root = &selection.root;
    let filter = selection.rules.as_ref().map(|rules| Filter::new(root, rules)).transpose()?;
    let walk = Walk { root, filter };
    let mut all = Walked::default();
    if selection.only.is_empty() || selection.only.iter().any(|path| path.as_os_str().is_empty()) {
        let listing = walk.list(CWD, root.as_os_str(), Path::new(""), Status::default(), None)?;
        all.entries.reserve_exact(listing.count());
        listing.flatten_into(&mut all);
        return Ok(all);
    }
    for path in &selection.only {
        for parent in path.ancestors().skip(1).filter(|parent| *parent != Path::new("")) {
            all.entries.push(folder_entry(parent.to_owned()));
        }
        let absolute = root.join(path);
        let stat = stat_at(CWD, absolute.as_os_str()).map_err(|error| Failure::unreadable(&absolute, error))?;
        let entry = entry(path.clone(), stat, |path| walk.absolute(path))?;
        if entry.is_folder() {
            walk.list(CWD, absolute.as_os_str(), path, Status::default(), None)?.flatten_into(&mut all);
        }
        all.entries.push(entry);
    }
    // Where a path is both a link and the folder above another path, the folder is kept.
    all.entries.sort_by(|a, b| a.path.cmp(&b.path).then(b.is_folder().cmp(&a.is_folder())));
    all.entries.dedup_by(|a, b| a.path == b.path);
    Ok(all)
}

pub(super) fn entry(path: PathBuf, stat: Stat, absolute: impl FnOnce(&Path) -> PathBuf) -> Result<Entry, Failure> {
    let kind = match stat.file_type() {
        FileType::RegularFile => EntryKind::File { executable: stat.is_executable(), size: stat.size },
        FileType::Directory => EntryKind::Folder,
        FileType::Symlink => {
            let absolute = absolute(&path);
            EntryKind::Link(absolute.read_link().map_err(|error| Failure::unreadable(&absolute, error))?)
        }
        _ => {
            let what = "is a socket, a pipe or a device, which cannot be shipped";
            let message = format!("{} {what}", absolute(&path).display());
            return Err(Failure::new(message, "remove it, or leave it out with `exclude`"));
        }
    };
    Ok(Entry { path, kind, stat, digest: Default::default() })
}

fn folder_entry(path: PathBuf) -> Entry {
    Entry { path, kind: EntryKind::Folder, stat: Stat::default(), digest: Default::default() }
}

fn name_of(item: &DirEntry) -> &OsStr {
    OsStr::from_bytes(item.file_name().to_bytes())
}

fn stat_at(folder: BorrowedFd, name: &OsStr) -> io::Result<Stat> {
    Ok(Stat::of(&rustix::fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)?))
}

fn open_folder(parent: BorrowedFd, name: &OsStr) -> io::Result<Dir> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    Ok(Dir::new(rustix::fs::openat(parent, name, flags, Mode::empty())?)?)
}

fn read_sorted(folder: &mut Dir) -> io::Result<Vec<DirEntry>> {
    let mut items = Vec::new();
    for item in folder {
        let item = item?;
        if !matches!(item.file_name().to_bytes(), b"." | b"..") {
            items.push(item);
        }
    }
    items.sort_unstable_by(|a, b| name_of(a).cmp(name_of(b)));
    Ok(items)
}

impl Walk<'_> {
    /// Lists the folder `name` of `parent`. Names are looked up in an open folder, which is faster than by full path.
    fn list(
        &self,
        parent: BorrowedFd,
        name: &OsStr,
        relative: &Path,
        status: Status,
        outer_patterns: Option<&Patterns>,
    ) -> Result<Listing, Failure> {
        let unreadable = |path: &Path, error| Failure::unreadable(&self.absolute(path), error);
        if relative.as_os_str().len() > LONGEST_PATH {
            return Err(unreadable(relative, rustix::io::Errno::NAMETOOLONG.into()));
        }
        let mut folder = open_folder(parent, name).map_err(|error| unreadable(relative, error))?;
        let items = read_sorted(&mut folder).map_err(|error| unreadable(relative, error))?;
        let folder = folder.fd().map_err(|error| unreadable(relative, error.into()))?;

        let own_patterns = if status.is_ignored { None } else { self.read_patterns(relative, &items, outer_patterns)? };
        let patterns = own_patterns.as_ref().or(outer_patterns);

        let mut entries = Vec::with_capacity(items.len());
        let mut to_list = Vec::new();
        for item in &items {
            let name = name_of(item);
            let mut path = PathBuf::with_capacity(relative.as_os_str().len() + 1 + name.len());
            path.extend([relative.as_os_str(), name]);
            let is_folder = match item.file_type() {
                FileType::Unknown => stat_at(folder, name).is_ok_and(|stat| stat.file_type() == FileType::Directory),
                known => known == FileType::Directory,
            };
            let item_status = match &self.filter {
                Some(filter) => filter.status(name, &path, is_folder, status, patterns),
                None => Some(status),
            };
            let Some(item_status) = item_status else { continue };
            let entry = if is_folder {
                folder_entry(path)
            } else {
                match stat_at(folder, name) {
                    Ok(stat) => entry(path, stat, |path| self.absolute(path))?,
                    // Deleted since the listing, as an editor's temporary files often are.
                    Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                    Err(error) => return Err(unreadable(&path, error)),
                }
            };
            if entry.is_folder() {
                to_list.push(Subfolder { name, position: entries.len(), status: item_status });
            }
            entries.push(entry);
        }

        let list =
            |inner: &Subfolder| self.list(folder, inner.name, &entries[inner.position].path, inner.status, patterns);
        let subfolders = match to_list.len() {
            0 | 1 => to_list.iter().map(list).collect::<Result<_, _>>()?,
            _ => to_list.par_iter().map(list).collect::<Result<_, _>>()?,
        };
        Ok(Listing { entries, subfolders, is_only_searched: !status.is_taken() })
    }

    /// The patterns of the ignore files among `items`, if there are any.
    fn read_patterns<'p>(
        &self,
        folder: &Path,
        items: &[DirEntry],
        outer: Option<&'p Patterns<'p>>,
    ) -> Result<Option<Patterns<'p>>, Failure> {
        let Some(filter) = &self.filter else { return Ok(None) };
        let is_present = |file: &&str| items.iter().any(|item| name_of(item) == *file);
        let files: Vec<&str> = filter.ignore_files().iter().copied().filter(is_present).collect();
        if files.is_empty() {
            return Ok(None);
        }
        Patterns::from_files(&self.root.join(folder), &files, outer).map(Some)
    }

    fn absolute(&self, relative: &Path) -> PathBuf {
        self.root.join(relative).components().collect()
    }
}
