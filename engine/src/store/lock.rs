//! Locks on files and folders that others may delete. They end with their process, so a crash leaves none behind.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

#[derive(Debug)]
pub struct Lock(File);

impl Lock {
    /// Creates the file, and waits until no one else holds it.
    pub(super) fn exclusive(path: &Path) -> io::Result<Self> {
        loop {
            let file = create(path)?;
            file.lock()?;
            if is_at(&file, path) {
                return Ok(Self(file));
            }
        }
    }

    /// Creates the file. `None` if someone else holds it.
    pub(super) fn try_exclusive(path: &Path) -> io::Result<Option<Self>> {
        loop {
            let file = create(path)?;
            match file.try_lock() {
                Ok(()) if is_at(&file, path) => return Ok(Some(Self(file))),
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => return Ok(None),
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
    }

    pub(super) fn shared(path: &Path) -> Option<Self> {
        let file = File::open(path).ok()?;
        hold(&file, path).ok()?.then_some(Self(file))
    }

    /// An exclusive lock on a file or folder, if it exists and no one holds it.
    pub(super) fn unused(path: &Path) -> Option<Self> {
        let file = File::open(path).ok()?;
        (file.try_lock().is_ok() && is_at(&file, path)).then_some(Self(file))
    }

    /// A child process that inherits this file keeps the lock even if its parent is killed.
    pub fn file(&self) -> &File {
        &self.0
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        _ = self.0.unlock();
    }
}

/// Takes a shared lock, and says whether the file is still the one at `path`.
pub(super) fn hold(file: &File, path: &Path) -> io::Result<bool> {
    file.lock_shared().map(|()| is_at(file, path))
}

fn create(path: &Path) -> io::Result<File> {
    // A damaged store may have a folder here. This leaves a file alone.
    _ = fs::remove_dir_all(path);
    File::options().read(true).append(true).create(true).open(path)
}

/// False if the file was deleted or replaced between its opening and its locking.
fn is_at(file: &File, path: &Path) -> bool {
    let identity = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
    matches!((file.metadata().map(identity), fs::metadata(path).map(identity)), (Ok(held), Ok(named)) if held == named)
}
