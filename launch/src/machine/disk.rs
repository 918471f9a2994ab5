//! Changes to the state folder. What is written appears whole or not at all.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use crate::error::Error;

pub(super) fn children(folder: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path()))
}

/// Also removes folders that a rank made read-only.
pub(super) fn remove_all(folder: &Path) -> std::io::Result<()> {
    fn open_up(folder: &Path) {
        if folder.symlink_metadata().is_ok_and(|metadata| metadata.is_dir()) {
            _ = fs::set_permissions(folder, std::os::unix::fs::PermissionsExt::from_mode(0o700));
            children(folder).for_each(|(_, child)| open_up(&child));
        }
    }
    fs::remove_dir_all(folder).or_else(|_| {
        open_up(folder);
        fs::remove_dir_all(folder)
    })
}

pub(super) fn write_atomically(path: &Path, bytes: &[u8]) -> Result<(), Error> {
    let write = || {
        let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
        file.write_all(bytes)?;
        file.as_file().sync_data()?;
        file.persist(path).map(drop).map_err(|failed| failed.error)
    };
    write().map_err(Error::io("write", path))
}

/// Makes a folder appear with all that `fill` puts in it, or not at all. `None` if it is there already.
pub(super) fn create_atomically<T>(
    path: &Path,
    fill: impl FnOnce(&Path) -> Result<T, Error>,
) -> Result<Option<T>, Error> {
    let parent = path.parent().unwrap_or(path);
    let draft = fs::create_dir_all(parent)
        .and_then(|()| tempfile::TempDir::new_in(parent))
        .map_err(Error::io("write to", parent))?;
    let value = fill(draft.path())?;
    match fs::rename(draft.path(), path) {
        Ok(()) => Ok(Some((draft.keep(), value).1)),
        Err(_) if path.exists() => Ok(None),
        Err(error) => Err(Error::io("create", path)(error)),
    }
}
