//! The cache on disk, shared between processes.
//!
//! Nothing in it is trusted: records carry a checksum, and blobs and trees are checked against their names. Whatever
//! is missing or damaged is a miss, so any part may be deleted at any time, and no write waits for the disk.

mod lock;
mod trim;

use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::{NamedTempFile, TempDir};

pub use self::lock::Lock;
pub use self::trim::Trimmed;
use crate::digest::{Digest, Hasher};
use crate::failure::{At, Failure, blocking};
use crate::snapshot::{Scan, Selection, Tree};

const VERSION: &str = "v1";
const AREAS: [&str; 6] = ["records", "blobs", "trees", "work", "locks", "tmp"];
/// How closely the time of an item's last use is kept. A write on every hit would cost more than the hit.
const USE_GRAIN: Duration = Duration::from_secs(600);

#[derive(Clone, Debug)]
pub struct Store {
    root: Arc<Path>,
    read_only: bool,
}

/// A folder in the store that `trim` leaves alone for as long as this is held.
pub struct Folder {
    path: PathBuf,
    lock: Lock,
    temporary: Option<TempDir>,
}

impl Folder {
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn lock(&self) -> &Lock {
        &self.lock
    }
}

impl Store {
    pub fn open(cache: &Path) -> Result<Self, Failure> {
        let root = cache.join(VERSION);
        for area in AREAS.map(|area| root.join(area)).iter().filter(|area| !area.is_dir()) {
            _ = fs::remove_file(area);
            fs::create_dir_all(area).at("create the cache folder", area)?;
        }
        Ok(Self { root: root.canonicalize().at("open", &root)?.into(), read_only: false })
    }

    /// A view whose writes go nowhere.
    pub fn read_only(cache: &Path) -> Self {
        let root = cache.join(VERSION);
        Self { root: root.canonicalize().unwrap_or(root).into(), read_only: true }
    }

    pub fn is_read_only(&self) -> bool {
        self.read_only
    }

    fn path(&self, area: &str, name: Digest) -> PathBuf {
        self.root.join(format!("{area}/{name}"))
    }

    fn temporaries(&self) -> PathBuf {
        if self.read_only { std::env::temp_dir() } else { self.root.join("tmp") }
    }

    /// Notes the use for `trim`, and gives the size.
    fn mark_used(&self, file: &File) -> Option<u64> {
        let metadata = file.metadata().ok()?;
        if !self.read_only && metadata.modified().ok()?.elapsed().is_ok_and(|age| age > USE_GRAIN) {
            _ = file.set_modified(SystemTime::now());
        }
        Some(metadata.len())
    }

    pub fn get<T: DeserializeOwned>(&self, name: Digest) -> Option<T> {
        serde_json::from_slice(&self.get_bytes(name)?).ok()
    }

    pub fn put(&self, name: Digest, record: &impl Serialize) -> Result<(), Failure> {
        self.put_bytes(name, &serde_json::to_vec(record).map_err(Failure::internal)?)
    }

    pub fn has(&self, name: Digest) -> bool {
        self.get_bytes(name).is_some()
    }

    /// Whether the record's file exists. It may be damaged.
    pub(crate) fn has_unchecked(&self, name: Digest) -> bool {
        self.path("records", name).exists()
    }

    pub(crate) fn get_bytes(&self, name: Digest) -> Option<Vec<u8>> {
        let mut file = File::open(self.path("records", name)).ok()?;
        let mut bytes = vec![0; usize::try_from(self.mark_used(&file)?).ok().filter(|size| *size < 1 << 30)?];
        file.read_exact(&mut bytes).ok()?;
        let sum = bytes.split_off(bytes.len().checked_sub(32)?);
        (sum == checksum(name, &bytes).0).then_some(bytes)
    }

    pub(crate) fn put_bytes(&self, name: Digest, bytes: &[u8]) -> Result<(), Failure> {
        if self.read_only {
            return Ok(());
        }
        let mut file = self.new_file()?;
        file.write_all(bytes).and_then(|()| file.write_all(&checksum(name, bytes).0)).at("write to", &self.root)?;
        self.persist(file, &self.path("records", name))
    }

    pub(crate) fn forget(&self, name: Digest) {
        if !self.read_only {
            _ = fs::remove_file(self.path("records", name));
        }
    }

    /// A file that vanishes unless it is given to `put_blob`.
    pub fn new_file(&self) -> Result<NamedTempFile, Failure> {
        let folder = self.temporaries();
        loop {
            let file = NamedTempFile::new_in(&folder).at("write to", &folder)?;
            // `trim` takes unlocked temporaries for the remains of a crash, and may have come between these two steps.
            if lock::hold(file.as_file(), file.path()).at("lock", file.path())? {
                return Ok(file);
            }
        }
    }

    fn persist(&self, file: NamedTempFile, path: &Path) -> Result<(), Failure> {
        // Only damage puts a folder where a file belongs.
        let again = |failed: tempfile::PersistError| {
            _ = fs::remove_dir_all(path);
            failed.file.persist(path)
        };
        file.persist(path).or_else(again).map(drop).map_err(|failed| failed.error).at("write", path)
    }

    pub fn put_blob(&self, file: NamedTempFile, digest: Digest) -> Result<(), Failure> {
        if self.read_only {
            return Ok(());
        }
        self.persist(file, &self.path("blobs", digest))
    }

    /// Reads the whole blob, to check it.
    pub fn get_blob(&self, digest: Digest) -> Option<File> {
        let mut file = File::open(self.path("blobs", digest)).ok()?;
        self.mark_used(&file);
        (Digest::of_reader(&mut file).ok()? == digest && file.rewind().is_ok()).then_some(file)
    }

    /// A folder that vanishes unless it is given to `put_tree`.
    pub fn new_folder(&self) -> Result<Folder, Failure> {
        let parent = self.temporaries();
        loop {
            let folder = TempDir::new_in(&parent).at("write to", &parent)?;
            if let Some(lock) = Lock::shared(folder.path()) {
                return Ok(Folder { path: folder.path().to_owned(), lock, temporary: Some(folder) });
            }
            File::open(&parent).and_then(|parent| parent.try_lock_shared().map_err(Into::into)).at("lock", &parent)?;
        }
    }

    pub fn put_tree(&self, folder: Folder) -> Result<Tree, Failure> {
        let Folder { path, lock, temporary } = folder;
        let tree = Scan::new(self, &Selection::all(&path))?.finish_uncached()?;
        let target = self.path("trees", tree.digest());
        if fs::rename(&path, &target).is_err() {
            if let Some(known) = self.get_tree(tree.digest()) {
                return Ok(known);
            }
            trim::discard(self, &target);
            fs::rename(&path, &target).at("write", &target)?;
        }
        temporary.map(TempDir::keep);
        Ok(tree.moved_to(target, lock))
    }

    pub fn get_tree(&self, digest: Digest) -> Option<Tree> {
        let path = self.path("trees", digest);
        let lock = Lock::shared(&path)?;
        self.mark_used(lock.file());
        let tree = Scan::new(self, &Selection::all(&path)).ok()?.finish().ok()?;
        (tree.digest() == digest).then(|| tree.moved_to(path, lock))
    }

    /// A folder that is kept between runs, and that one process has at a time.
    pub async fn work_folder(&self, name: Digest) -> Result<Folder, Failure> {
        if self.read_only {
            return self.new_folder();
        }
        let lock = self.lock(name).await?;
        let path = self.path("work", name);
        _ = fs::remove_file(&path);
        fs::create_dir_all(&path)
            .and_then(|()| File::open(&path))
            .map(|folder| self.mark_used(&folder))
            .at("create", &path)?;
        Ok(Folder { path, lock, temporary: None })
    }

    /// Waits until no other process or task holds the lock of this name.
    pub async fn lock(&self, name: Digest) -> Result<Lock, Failure> {
        let path = self.path("locks", name);
        match Lock::exclusive(&path, false).at("lock", &path)? {
            Some(lock) => Ok(lock),
            None => {
                blocking(move || {
                    Lock::exclusive(&path, true).at("lock", &path)?.ok_or_else(|| Failure::internal("no lock"))
                })
                .await
            }
        }
    }
}

/// Covers the name too, so that a record under the wrong name is a miss.
fn checksum(name: Digest, bytes: &[u8]) -> Digest {
    Hasher::default().field(name.0).field(bytes).finish()
}
