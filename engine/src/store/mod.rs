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

const VERSION: &str = "v1";
/// Anything larger is damage.
const LARGEST_RECORD: u64 = 1 << 30;
/// How often an item's mtime, which is its last use, is updated. A write on every hit would cost more than the hit.
const TOUCH_INTERVAL: Duration = Duration::from_secs(600);

/// A folder of the store.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Area {
    Records,
    Blobs,
    Trees,
    /// The builders' work folders.
    Work,
    Locks,
    Temporary,
}

impl Area {
    const ALL: [Self; 6] = [Self::Records, Self::Blobs, Self::Trees, Self::Work, Self::Locks, Self::Temporary];

    fn name(self) -> &'static str {
        match self {
            Self::Records => "records",
            Self::Blobs => "blobs",
            Self::Trees => "trees",
            Self::Work => "work",
            Self::Locks => "locks",
            Self::Temporary => "tmp",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Store {
    root: Arc<Path>,
    read_only: bool,
}

/// A folder in the store that `trim` leaves alone for as long as this is held.
#[derive(Debug)]
pub struct Folder {
    path: PathBuf,
    lock: Lock,
    /// Deletes the folder when it is dropped.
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
        for area in Area::ALL.map(|area| root.join(area.name())).iter().filter(|area| !area.is_dir()) {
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

    fn path(&self, area: Area, name: Digest) -> PathBuf {
        self.root.join(format!("{}/{name}", area.name()))
    }

    fn temporaries(&self) -> PathBuf {
        if self.read_only { std::env::temp_dir() } else { self.root.join(Area::Temporary.name()) }
    }

    /// Records the use for `trim`, and returns the file's size.
    fn mark_used(&self, file: &File) -> Option<u64> {
        let metadata = file.metadata().ok()?;
        if !self.read_only && metadata.modified().ok()?.elapsed().is_ok_and(|age| age > TOUCH_INTERVAL) {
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
        self.path(Area::Records, name).exists()
    }

    pub fn get_bytes(&self, name: Digest) -> Option<Vec<u8>> {
        let mut file = File::open(self.path(Area::Records, name)).ok()?;
        let size = self.mark_used(&file).filter(|size| *size < LARGEST_RECORD)?;
        let mut bytes = vec![0; size as usize];
        file.read_exact(&mut bytes).ok()?;
        let stored_checksum = bytes.split_off(bytes.len().checked_sub(size_of::<Digest>())?);
        if stored_checksum == checksum(name, &bytes).0 { Some(bytes) } else { None }
    }

    pub fn put_bytes(&self, name: Digest, bytes: &[u8]) -> Result<(), Failure> {
        if self.read_only {
            return Ok(());
        }
        let mut file = self.new_file()?;
        file.write_all(bytes).at("write to", &self.root)?;
        file.write_all(&checksum(name, bytes).0).at("write to", &self.root)?;
        self.persist(file, &self.path(Area::Records, name))
    }

    pub(crate) fn forget(&self, name: Digest) {
        if !self.read_only {
            _ = fs::remove_file(self.path(Area::Records, name));
        }
    }

    /// A file that is deleted unless it is given to `put_blob`.
    pub fn new_file(&self) -> Result<NamedTempFile, Failure> {
        let folder = self.temporaries();
        loop {
            let file = NamedTempFile::new_in(&folder).at("write to", &folder)?;
            // `trim` deletes unlocked temporary files, and may have deleted this one before it was locked.
            if lock::hold(file.as_file(), file.path()).at("lock", file.path())? {
                return Ok(file);
            }
        }
    }

    fn persist(&self, file: NamedTempFile, path: &Path) -> Result<(), Failure> {
        let Err(failed) = file.persist(path) else { return Ok(()) };
        // A damaged store may have a folder where the file belongs.
        _ = fs::remove_dir_all(path);
        failed.file.persist(path).map(drop).map_err(|failed| failed.error).at("write", path)
    }

    pub fn put_blob(&self, file: NamedTempFile, digest: Digest) -> Result<(), Failure> {
        if self.read_only {
            return Ok(());
        }
        self.persist(file, &self.path(Area::Blobs, digest))
    }

    /// Reads the whole blob, to check it.
    pub fn get_blob(&self, digest: Digest) -> Option<File> {
        let mut file = File::open(self.path(Area::Blobs, digest)).ok()?;
        self.mark_used(&file);
        let actual = Digest::of_reader(&mut file).ok()?;
        file.rewind().ok()?;
        if actual == digest { Some(file) } else { None }
    }

    /// A folder that is deleted unless it is given to `put_tree`.
    pub fn new_folder(&self) -> Result<Folder, Failure> {
        let parent = self.temporaries();
        loop {
            let folder = TempDir::new_in(&parent).at("write to", &parent)?;
            if let Some(lock) = Lock::shared(folder.path()) {
                return Ok(Folder { path: folder.path().to_owned(), lock, temporary: Some(folder) });
            }
            // Either `trim` deleted the folder first, or locks do not work here. Only the first is worth another try.
            let parent_folder = File::open(&parent).at("lock", &parent)?;
            parent_folder.try_lock_shared().map_err(std::io::Error::from).at("lock", &parent)?;
        }
    }

    /// Moves a folder from `new_folder` to this name. It fails if the name is taken.
    pub(crate) fn keep_folder(&self, folder: &mut Folder, name: Digest) -> Result<(), Failure> {
        let target = self.path(Area::Trees, name);
        fs::rename(&folder.path, &target).at("write", &target)?;
        folder.path = target;
        if let Some(temporary) = folder.temporary.take() {
            _ = temporary.keep();
        }
        Ok(())
    }

    /// Its contents are not checked.
    pub(crate) fn kept_folder(&self, name: Digest) -> Option<Folder> {
        let path = self.path(Area::Trees, name);
        let lock = Lock::shared(&path)?;
        self.mark_used(lock.file());
        Some(Folder { path, lock, temporary: None })
    }

    pub(crate) fn discard_kept_folder(&self, name: Digest) {
        self.discard(&self.path(Area::Trees, name));
    }

    /// A folder that is kept between runs, and that one process uses at a time.
    pub async fn work_folder(&self, name: Digest) -> Result<Folder, Failure> {
        if self.read_only {
            return self.new_folder();
        }
        let lock = self.lock(name).await?;
        let path = self.path(Area::Work, name);
        _ = fs::remove_file(&path);
        fs::create_dir_all(&path).at("create", &path)?;
        self.mark_used(&File::open(&path).at("create", &path)?);
        Ok(Folder { path, lock, temporary: None })
    }

    /// Waits until no other process or task holds the lock of this name.
    pub async fn lock(&self, name: Digest) -> Result<Lock, Failure> {
        let path = self.path(Area::Locks, name);
        match Lock::try_exclusive(&path).at("lock", &path)? {
            Some(lock) => Ok(lock),
            None => blocking(move || Lock::exclusive(&path).at("lock", &path)).await,
        }
    }
}

/// Covers the name too, so that a record under the wrong name is a miss.
fn checksum(name: Digest, bytes: &[u8]) -> Digest {
    Hasher::default().field(name.0).field(bytes).finish()
}
