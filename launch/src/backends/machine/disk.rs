//! Changes to the state folder. What is written appears whole or not at all.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::error::Error;

pub(crate) struct Child {
    pub name: String,
    pub path: PathBuf,
}

/// Empty for a folder that cannot be read.
pub(crate) fn children(folder: &Path) -> Vec<Child> {
    let Ok(listing) = fs::read_dir(folder) else { return Vec::new() };
    let mut children = Vec::new();
    for entry in listing.flatten() {
        children.push(Child { name: entry.file_name().to_string_lossy().into_owned(), path: entry.path() });
    }
    children
}

pub(crate) fn set_mode(path: &Path, mode: u32) -> Result<(), Error> {
    fs::set_permissions(path, Permissions::from_mode(mode)).map_err(Error::io("set the permissions of", path))
}

/// The folder itself is changed last, so a folder that is read-only has been done.
pub fn make_read_only(path: &Path) -> Result<(), Error> {
    let metadata = path.symlink_metadata().map_err(Error::io("read", path))?;
    if metadata.is_symlink() || metadata.permissions().readonly() {
        return Ok(());
    }
    if metadata.is_dir() {
        for child in children(path) {
            make_read_only(&child.path)?;
        }
    }
    set_mode(path, metadata.permissions().mode() & !0o222)
}

/// Also removes folders that are read-only.
pub(crate) fn remove_all(folder: &Path) -> io::Result<()> {
    fs::remove_dir_all(folder).or_else(|_| {
        make_folders_writable(folder);
        fs::remove_dir_all(folder)
    })
}

fn make_folders_writable(path: &Path) {
    if path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir()) {
        _ = set_mode(path, 0o700);
        for child in children(path) {
            make_folders_writable(&child.path);
        }
    }
}

pub(super) fn open_lock_file(path: &Path) -> Result<File, Error> {
    File::options().create(true).append(true).open(path).map_err(Error::io("open", path))
}

pub(super) fn write_atomically(path: &Path, bytes: &[u8]) -> Result<(), Error> {
    let write = || -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
        file.write_all(bytes)?;
        file.as_file().sync_data()?;
        file.persist(path)?;
        Ok(())
    };
    write().map_err(Error::io("write", path))
}

/// Makes a folder appear with all that `fill` puts in it, or not at all. `None` if it is there already.
pub(super) fn create_atomically<T>(
    path: &Path,
    fill: impl FnOnce(&Path) -> Result<T, Error>,
) -> Result<Option<T>, Error> {
    if path.exists() {
        return Ok(None);
    }
    let parent = path.parent().unwrap_or(path);
    fs::create_dir_all(parent).map_err(Error::io("create", parent))?;
    let mut draft = tempfile::TempDir::new_in(parent).map_err(Error::io("write to", parent))?;
    let value = fill(draft.path())?;
    match fs::rename(draft.path(), path) {
        Ok(()) => {
            draft.disable_cleanup(true);
            Ok(Some(value))
        }
        Err(_) if path.exists() => Ok(None),
        Err(error) => Err(Error::io("create", path)(error)),
    }
}

/// Makes a folder of files that any user can read, since a container may run as anyone.
pub(crate) fn write_public_folder(
    folder: &Path,
    files: impl IntoIterator<Item = (impl AsRef<Path>, String)>,
) -> Result<(), Error> {
    fs::create_dir(folder).map_err(Error::io("create", folder))?;
    set_mode(folder, 0o755)?;
    for (name, text) in files {
        let path = folder.join(name);
        fs::write(&path, text).map_err(Error::io("write", &path))?;
        set_mode(&path, 0o644)?;
    }
    Ok(())
}
