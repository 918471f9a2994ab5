//! A folder that takes files with names from elsewhere. Nothing is written outside it: each path is walked one name at
//! a time from an open folder, and no link is followed on the way.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path};

use rustix::fs::{AtFlags, Mode, OFlags, linkat, mkdirat, openat, renameat, symlinkat, unlinkat};
use rustix::io::Errno;
use sha2::{Digest, Sha256};

const PARTIAL_PREFIX: &str = ".podwright-partial-";

pub struct Destination {
    root: OwnedFd,
}

/// A name in an open folder. A file is written under another name beside it, and gets this one when it is whole.
pub(super) struct Place {
    folder: OwnedFd,
    name: OsString,
    partial_name: String,
}

fn names(path: &Path) -> io::Result<Vec<&OsStr>> {
    let mut names = Vec::new();
    for part in path.components() {
        match part {
            Component::CurDir => {}
            Component::Normal(name) if name.as_bytes().starts_with(PARTIAL_PREFIX.as_bytes()) => {
                return Err(io::Error::other("such names are kept for unfinished copies"));
            }
            Component::Normal(name) => names.push(name),
            _ => return Err(io::Error::other("its name leads out of the folder")),
        }
    }
    Ok(names)
}

impl Destination {
    pub fn create(root: &Path) -> io::Result<Self> {
        fs::create_dir_all(root)?;
        Ok(Self { root: File::open(root)?.into() })
    }

    fn open_folder(&self, names: &[&OsStr]) -> io::Result<OwnedFd> {
        let mut folder = self.root.try_clone()?;
        for &name in names {
            match mkdirat(&folder, name, Mode::from_raw_mode(0o777)) {
                Ok(()) | Err(Errno::EXIST) => {}
                Err(error) => return Err(error.into()),
            }
            let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            folder = openat(&folder, name, flags, Mode::empty()).map_err(|error| match error {
                Errno::LOOP | Errno::NOTDIR => io::Error::other(format!("the copy has a link or a file at {name:?}")),
                other => other.into(),
            })?;
        }
        Ok(folder)
    }

    /// Makes the folders above the path.
    pub(super) fn place(&self, path: &Path) -> io::Result<Place> {
        let names = names(path)?;
        let (name, above) = names.split_last().ok_or_else(|| io::Error::other("it has no name"))?;
        let partial_name = format!("{PARTIAL_PREFIX}{}", &hex::encode(Sha256::digest(name.as_bytes()))[..16]);
        Ok(Place { folder: self.open_folder(above)?, name: name.into(), partial_name })
    }

    pub fn add_folder(&self, path: &Path) -> io::Result<()> {
        self.open_folder(&names(path)?).map(drop)
    }

    pub fn add_file(&self, path: &Path, mode: u32, contents: &mut impl Read) -> io::Result<()> {
        let place = self.place(path)?;
        let mut file = place.open_partial()?;
        file.set_len(0)?;
        io::copy(contents, &mut file)?;
        set_mode(&file, mode)?;
        place.finish()
    }

    /// The link may lead anywhere, since nothing here follows it.
    pub fn add_link(&self, path: &Path, target: &Path) -> io::Result<()> {
        let place = self.place(path)?;
        place.remove_partial();
        symlinkat(target, &place.folder, &place.partial_name)?;
        place.finish()
    }

    pub fn add_hard_link(&self, path: &Path, earlier: &Path) -> io::Result<()> {
        let (place, earlier) = (self.place(path)?, self.place(earlier)?);
        place.remove_partial();
        linkat(&earlier.folder, &earlier.name, &place.folder, &place.partial_name, AtFlags::empty())?;
        place.finish()
    }
}

/// The owner can always read a copy, and no one else can change it.
pub(super) fn set_mode(file: &File, mode: u32) -> io::Result<()> {
    file.set_permissions(Permissions::from_mode(mode & 0o755 | 0o400))
}

impl Place {
    fn open(&self, name: &OsStr, flags: OFlags) -> io::Result<File> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(openat(&self.folder, name, flags, Mode::from_raw_mode(0o600))?);
        if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("it is not a file")) }
    }

    pub(super) fn existing(&self) -> Option<File> {
        self.open(&self.name, OFlags::RDONLY).ok()
    }

    pub(super) fn existing_partial(&self) -> Option<File> {
        self.open(self.partial_name.as_ref(), OFlags::RDONLY).ok()
    }

    /// Locked, so that two downloads never write one file.
    pub(super) fn open_partial(&self) -> io::Result<File> {
        let file = self.open(self.partial_name.as_ref(), OFlags::RDWR | OFlags::CREATE)?;
        match file.try_lock() {
            Err(fs::TryLockError::WouldBlock) => Err(io::Error::other("another download is writing it")),
            _ => Ok(file),
        }
    }

    pub(super) fn remove_partial(&self) {
        _ = unlinkat(&self.folder, &self.partial_name, AtFlags::empty());
    }

    pub(super) fn finish(&self) -> io::Result<()> {
        let renamed = renameat(&self.folder, &self.partial_name, &self.folder, &self.name);
        if renamed.is_err() {
            self.remove_partial();
        }
        Ok(renamed?)
    }
}
