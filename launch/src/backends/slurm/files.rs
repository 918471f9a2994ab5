//! Reads and writes files that other nodes use at the same time. What is written appears whole or not at all.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use tempfile::NamedTempFile;

use crate::backends::machine::remove_all;
use crate::error::Error;

pub(super) fn io_error<'a>(action: &'a str, path: &'a Path) -> impl Fn(io::Error) -> Error + 'a {
    move |error| {
        let hint = match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                "free some of your quota, as `podwright gc` does, or set `slurm.root` to a larger file system"
            }
            _ => "check its permissions, and `slurm.root`",
        };
        Error::new(format!("cannot {action} {} on the cluster: {error}", path.display()), hint)
    }
}

/// A private folder, which is removed with all that is left in it.
pub(super) struct Draft(pub PathBuf);

impl Drop for Draft {
    fn drop(&mut self) {
        _ = remove_all(&self.0);
    }
}

/// Moves a finished folder to its place. False if someone else has put one there first.
pub(super) fn publish(folder: &Path, place: &Path) -> Result<bool, Error> {
    create_parent(place)?;
    match fs::rename(folder, place) {
        Ok(()) => Ok(true),
        Err(_) if place.exists() => Ok(false),
        Err(error) => Err(io_error("create", place)(error)),
    }
}

pub(super) fn create_parent(path: &Path) -> Result<(), Error> {
    let parent = path.parent().unwrap_or(path);
    fs::create_dir_all(parent).map_err(io_error("create", parent))
}

/// `None` if there is no such file.
pub(super) fn read_file(path: &Path) -> Result<Option<Vec<u8>>, Error> {
    match fs::read(path) {
        Ok(bytes) => Ok(Some(bytes)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        // On NFS, another node has replaced the file since this one looked it up.
        Err(error) if error.kind() == io::ErrorKind::StaleNetworkFileHandle => {
            Err(Error::transient(format!("cannot read {}: {error}", path.display()), "run the command again"))
        }
        Err(error) => Err(io_error("read", path)(error)),
    }
}

/// A file in that folder that only the user can read.
pub(super) fn draft_file(folder: &Path, bytes: &[u8]) -> io::Result<NamedTempFile> {
    let mut file = NamedTempFile::new_in(folder)?;
    file.write_all(bytes)?;
    file.as_file().sync_data()?;
    Ok(file)
}

pub(super) fn replace_file(path: &Path, bytes: &[u8]) -> Result<(), Error> {
    let write = || -> io::Result<()> {
        draft_file(path.parent().unwrap_or(path), bytes)?.persist(path)?;
        Ok(())
    };
    write().map_err(io_error("write", path))
}

/// Keeps `gc` away for a while. False if there is nothing at the path.
pub(super) fn touch(path: &Path) -> bool {
    fs::File::open(path).map(|file| _ = file.set_modified(SystemTime::now())).is_ok()
}
