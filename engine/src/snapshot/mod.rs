//! Snapshots of folders: names, kinds and digests. Contents stay where they are, and are checked whenever they are read.

mod contents;
mod layout;
mod patterns;
mod rules;
mod stat_cache;
mod stored;
mod walk;

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::SystemTime;

use rayon::prelude::*;

pub use self::layout::Layout;
pub use self::rules::{IGNORE_FILES, PathList, Rules};
pub use self::stat_cache::Stat;
use self::stat_cache::StatCache;
use crate::digest::{Digest, Hasher};
use crate::failure::Failure;
use crate::store::{Folder, Store};

#[derive(Clone, Debug)]
pub struct Selection {
    pub root: PathBuf,
    /// The paths below the root to take. With none, everything is taken.
    pub only: Vec<PathBuf>,
    /// Without rules nothing is left out, and ignore files are not read.
    pub rules: Option<Rules>,
}

impl Selection {
    pub fn all(root: &Path) -> Self {
        Self { root: root.to_owned(), only: Vec::new(), rules: None }
    }

    /// One file, which is the tree's only entry.
    pub fn file(path: &Path) -> Self {
        Self::only(path.parent().unwrap_or(path), path.file_name())
    }

    pub fn only(root: &Path, paths: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        Self { only: paths.into_iter().map(Into::into).collect(), ..Self::all(root) }
    }

    /// Identifies the selection from one run to the next, whatever happens to its files.
    pub fn digest(&self) -> Digest {
        let mut hasher = Hasher::default();
        hasher.field("selection").field(self.root.as_os_str().as_encoded_bytes());
        for path in &self.only {
            hasher.field("only").field(path.as_os_str().as_encoded_bytes());
        }
        if let Some(rules) = &self.rules {
            rules.hash_settings_into(&mut hasher);
        }
        hasher.finish()
    }

    /// Whether the store holds file digests from an earlier scan.
    pub fn was_scanned(&self, store: &Store) -> bool {
        StatCache::exists(store, self)
    }

    /// The entries, without their digests. No file is read.
    pub fn list(&self) -> Result<Vec<Entry>, Failure> {
        Ok(walk::walk(self)?.entries)
    }
}

/// Of a file's metadata only the executable bit is kept: the rest differs between checkouts of the same sources.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EntryKind {
    Folder,
    File { executable: bool, size: u64 },
    Link(PathBuf),
}

#[derive(Clone, Debug)]
pub struct Entry {
    /// Relative to the root.
    pub path: PathBuf,
    pub kind: EntryKind,
    stat: Stat,
    digest: OnceLock<Digest>,
}

impl Entry {
    /// What is at this absolute path now, with its digest. `None` if nothing is.
    pub fn of_path(path: &Path) -> Result<Option<Self>, Failure> {
        let Some(stat) = Stat::of_path(path) else { return Ok(None) };
        let entry = walk::entry(path.to_owned(), stat, Path::to_owned)?;
        if entry.is_file() {
            entry.compute_digest(Path::new("/"))?;
        }
        Ok(Some(entry))
    }

    /// As the walk found it. A folder's is empty.
    pub fn stat(&self) -> Stat {
        self.stat
    }

    /// A file's digest. In a [`Tree`] every file has one.
    pub fn digest(&self) -> Option<Digest> {
        self.digest.get().copied()
    }

    pub fn is_folder(&self) -> bool {
        self.kind == EntryKind::Folder
    }

    pub fn is_executable(&self) -> bool {
        matches!(self.kind, EntryKind::File { executable: true, .. })
    }

    pub fn is_file(&self) -> bool {
        matches!(self.kind, EntryKind::File { .. })
    }

    pub fn size(&self) -> u64 {
        if let EntryKind::File { size, .. } = self.kind { size } else { 0 }
    }

    pub fn is_same_as(&self, other: &Entry) -> bool {
        self.kind == other.kind && self.digest() == other.digest()
    }

    pub fn hash_into(&self, hasher: &mut Hasher) {
        hasher.field(self.path.as_os_str().as_encoded_bytes());
        match &self.kind {
            EntryKind::Folder => hasher.field("folder"),
            EntryKind::Link(target) => hasher.field("link").field(target.as_os_str().as_encoded_bytes()),
            EntryKind::File { executable, .. } => hasher
                .field(if *executable { "program" } else { "file" })
                .field(self.digest().map_or([0; 32], |digest| digest.0)),
        };
    }
}

/// A folder that has been walked. Files that the stat cache does not know are not read yet.
pub struct Scan {
    root: PathBuf,
    entries: Vec<Entry>,
    searched_folders: Vec<PathBuf>,
    cache: StatCache,
    started: SystemTime,
}

impl Scan {
    pub fn new(store: &Store, selection: &Selection) -> Result<Self, Failure> {
        let started = SystemTime::now();
        let (walked, mut cache) = rayon::join(|| walk::walk(selection), || StatCache::load(store, selection));
        let walk::Walked { entries, searched_folders } = walked?;
        cache.fill(&entries);
        Ok(Self { root: selection.root.clone(), entries, searched_folders, cache, started })
    }

    /// The ignored folders in which `include` found nothing, relative to the root.
    pub fn searched_folders(&self) -> &[PathBuf] {
        &self.searched_folders
    }

    /// Sorted by path, a folder before what it holds.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// Reads the files whose digests are still unknown.
    pub fn finish(self) -> Result<Tree, Failure> {
        self.hash_unknown()?;
        let (digest, ()) = rayon::join(|| digest_of(&self.entries), || self.cache.save(&self.entries, self.started));
        Ok(Tree { root: self.root, entries: self.entries, digest, _folder: None })
    }

    /// As `finish`, for a temporary folder, whose digests are not worth remembering.
    fn finish_uncached(self) -> Result<Tree, Failure> {
        self.hash_unknown()?;
        Ok(Tree { digest: digest_of(&self.entries), root: self.root, entries: self.entries, _folder: None })
    }

    fn hash_unknown(&self) -> Result<(), Failure> {
        let is_unknown = |entry: &&Entry| entry.is_file() && entry.digest().is_none();
        let unknown: Vec<&Entry> = self.entries.iter().filter(is_unknown).collect();
        unknown.par_iter().try_for_each(|entry| entry.compute_digest(&self.root))
    }
}

fn digest_of(entries: &[Entry]) -> Digest {
    let mut hasher = Hasher::default();
    for entry in entries {
        entry.hash_into(&mut hasher);
    }
    hasher.finish()
}

#[derive(Debug)]
pub struct Tree {
    root: PathBuf,
    entries: Vec<Entry>,
    digest: Digest,
    /// Keeps a tree in the store from being trimmed.
    _folder: Option<Folder>,
}

impl Tree {
    pub fn scan(store: &Store, selection: &Selection) -> Result<Self, Failure> {
        Scan::new(store, selection)?.finish()
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Sorted by path, a folder before what it holds.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    pub fn find(&self, path: &Path) -> Option<&Entry> {
        let position = self.entries.binary_search_by(|entry| entry.path.as_path().cmp(path)).ok()?;
        Some(&self.entries[position])
    }

    pub fn digest(&self) -> Digest {
        self.digest
    }
}
