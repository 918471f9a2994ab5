//! A value that several nodes change by compare-and-swap, with no lock.
//!
//! Each version is a file, `STEM.SERIAL`, and the highest counts. Creating a name is atomic on every file system, so
//! of two writers of one serial only one succeeds.

use std::fs;
use std::io;
use std::path::PathBuf;

use super::files::{draft_file, io_error, read_file};
use crate::error::Error;

pub(super) struct Register {
    folder: PathBuf,
    stem: String,
}

pub(super) struct Version {
    pub serial: u64,
    pub bytes: Vec<u8>,
}

impl Register {
    pub(super) fn new(folder: PathBuf, stem: &str) -> Self {
        Self { folder, stem: stem.to_owned() }
    }

    pub(super) fn path(&self, serial: u64) -> PathBuf {
        self.folder.join(format!("{}.{serial}", self.stem))
    }

    fn serials(&self) -> Result<Vec<u64>, Error> {
        let listing = match fs::read_dir(&self.folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            listing => listing.map_err(io_error("read", &self.folder))?,
        };
        let mut serials = Vec::new();
        for entry in listing {
            let name = entry.map_err(io_error("read", &self.folder))?.file_name();
            if let Some((stem, serial)) = name.to_string_lossy().rsplit_once('.')
                && stem == self.stem
                && let Ok(serial) = serial.parse()
            {
                serials.push(serial);
            }
        }
        Ok(serials)
    }

    fn latest(&self) -> Result<Option<u64>, Error> {
        Ok(self.serials()?.into_iter().max())
    }

    /// `None` before the first write.
    pub(super) fn read(&self) -> Result<Option<Version>, Error> {
        let mut missing = None;
        while let Some(serial) = self.latest()? {
            match read_file(&self.path(serial))? {
                Some(bytes) => return Ok(Some(Version { serial, bytes })),
                None if missing == Some(serial) => {
                    return Err(Error::transient(format!("{} cannot be read", self.path(serial).display()), ""));
                }
                // Later versions have replaced it since the folder was listed.
                None => missing = Some(serial),
            }
        }
        Ok(None)
    }

    /// The first serial is 0. False unless the latest was the one before this. It may also be false for a version that
    /// was stored, if two more have followed at once.
    pub(super) fn write(&self, serial: u64, bytes: &[u8]) -> Result<bool, Error> {
        if self.latest()? != serial.checked_sub(1) {
            return Ok(false);
        }
        let path = self.path(serial);
        let file = draft_file(&self.folder, bytes).map_err(io_error("write", &path))?;
        match file.persist_noclobber(&path) {
            Ok(_) => {}
            Err(refusal) if refusal.error.kind() == io::ErrorKind::AlreadyExists => return Ok(false),
            Err(refusal) => return Err(io_error("write", &path)(refusal.error)),
        }
        // A version is removed only once two have followed it. So only then can a slow writer have reused its name.
        let serials = self.serials()?;
        let latest = serials.iter().copied().max().unwrap_or(serial);
        for old in serials.into_iter().filter(|old| old + 2 <= latest) {
            _ = fs::remove_file(self.path(old));
        }
        Ok(latest < serial + 2)
    }

    pub(super) fn remove(&self) {
        for serial in self.serials().unwrap_or_default() {
            _ = fs::remove_file(self.path(serial));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn racing_writers_lose_no_update_and_leave_two_files() {
        let folder = tempfile::tempdir().unwrap();
        let register = Register::new(folder.path().to_owned(), "status");
        assert!(!register.write(1, b"").unwrap());
        assert!(register.write(0, b"").unwrap());
        let append = |writer: u8| {
            for step in 0..10 {
                let mark = writer * 10 + step;
                while let Some(Version { serial, bytes }) = register.read().unwrap()
                    && !bytes.contains(&mark)
                    && !register.write(serial + 1, &[&bytes[..], &[mark]].concat()).unwrap()
                {}
            }
        };
        std::thread::scope(|scope| {
            for writer in 0..4 {
                scope.spawn(move || append(writer));
            }
        });
        let mut marks = register.read().unwrap().unwrap().bytes;
        marks.sort_unstable();
        assert_eq!(marks, (0..40).collect::<Vec<u8>>());
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
    }
}
