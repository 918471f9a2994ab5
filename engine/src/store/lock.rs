//! Locks on files and folders that others may delete. They end with their process, so a crash leaves none behind.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

#[derive(Debug)]
pub struct Lock(File);

impl Lock {
    /// Creates the file. Without `wait`, gives `None` if someone else holds it.
    pub(super) fn exclusive(path: &Path, wait: bool) -> io::Result<Option<Self>> {
        loop {
            // Only damage puts a folder here; a file is left alone.
            _ = fs::remove_dir_all(path);
            let file = File::options().read(true).append(true).create(true).open(path)?;
            match file.try_lock() {
                Ok(()) => {}
                Err(TryLockError::WouldBlock) if wait => file.lock()?,
                Err(TryLockError::WouldBlock) => return Ok(None),
                Err(TryLockError::Error(error)) => return Err(error),
            }
            if is_at(&file, path) {
                return Ok(Some(Self(file)));
            }
        }
    }

    pub(super) fn shared(path: &Path) -> Option<Self> {
        let file = File::open(path).ok()?;
        hold(&file, path).ok()?.then_some(Self(file))
    }

    /// The lock on something that exists and that no one is using.
    pub(super) fn unused(path: &Path) -> Option<Self> {
        let file = File::open(path).ok()?;
        (file.try_lock().is_ok() && is_at(&file, path)).then_some(Self(file))
    }

    /// A child that inherits this file keeps the lock if its parent is killed, so no one works beside the orphan.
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

fn is_at(file: &File, path: &Path) -> bool {
    let identity = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
    matches!((file.metadata().map(identity), fs::metadata(path).map(identity)), (Ok(held), Ok(named)) if held == named)
}
