//! Reads a snapshot's file. What is read either matches the snapshot or is an error.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use sha2::{Digest as _, Sha256};

use super::Entry;
use super::stat_cache::Stat;
use crate::digest::Digest;
use crate::failure::{At, Failure};

struct CheckedReader<'a> {
    entry: &'a Entry,
    path: PathBuf,
    file: File,
    /// The bytes that are still to be read.
    remaining: u64,
    hasher: Sha256,
}

impl Entry {
    /// Yields exactly `size` bytes. The read that reaches the end checks them, or learns the digest if it was unknown.
    pub fn open(&self, root: &Path) -> Result<impl Read, Failure> {
        self.reader(root)
    }

    fn reader(&self, root: &Path) -> Result<CheckedReader<'_>, Failure> {
        let path = root.join(&self.path);
        // If a pipe has taken the file's place, a plain open would wait forever.
        let file = match File::options().read(true).custom_flags(OFlags::NONBLOCK.bits() as i32).open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(changed(&path)),
            opened => opened.map_err(|error| Failure::unreadable(&path, error))?,
        };
        let mut contents = CheckedReader { entry: self, path, file, remaining: self.size(), hasher: Sha256::new() };
        if contents.remaining == 0 {
            contents.check()?;
        }
        Ok(contents)
    }

    pub fn read(&self, root: &Path) -> Result<Vec<u8>, Failure> {
        let mut contents = self.reader(root)?;
        let mut bytes = Vec::with_capacity(self.size() as usize);
        if contents.remaining > 0 {
            // Straight from the file, which needs no zeroed buffer.
            let read = (&contents.file).take(contents.remaining).read_to_end(&mut bytes);
            contents.hash_read(read, &bytes)?;
        }
        if contents.remaining > 0 {
            return Err(changed(&contents.path));
        }
        Ok(bytes)
    }

    /// Reads the file if its digest is not known yet.
    pub fn compute_digest(&self, root: &Path) -> Result<(), Failure> {
        if self.digest().is_some() { Ok(()) } else { self.copy(root, &mut io::sink(), root) }
    }

    /// `target` names the writer in errors.
    pub(super) fn copy(&self, root: &Path, to: &mut impl Write, target: &Path) -> Result<(), Failure> {
        let mut contents = self.open(root)?;
        let mut buffer = vec![0; self.size().min(1 << 17) as usize];
        loop {
            match contents.read(&mut buffer).at("read", &self.path)? {
                0 => return Ok(()),
                count => to.write_all(&buffer[..count]).at("write", target)?,
            }
        }
    }
}

impl CheckedReader<'_> {
    fn check(&mut self) -> Result<(), Failure> {
        let digest = Digest(self.hasher.finalize_reset().into());
        if self.entry.digest().is_none() {
            // With no digest to compare, an unchanged stat shows that no one wrote to the file during the read.
            let stat = rustix::fs::fstat(&self.file).map_err(io::Error::from).at("read", &self.path)?;
            if Stat::of(&stat) != self.entry.stat {
                return Err(changed(&self.path));
            }
        }
        if *self.entry.digest.get_or_init(|| digest) == digest { Ok(()) } else { Err(changed(&self.path)) }
    }

    fn read_some(&mut self, buffer: &mut [u8]) -> Result<usize, Failure> {
        let wanted = buffer.len().min(usize::try_from(self.remaining).unwrap_or(usize::MAX));
        if wanted == 0 {
            return Ok(0);
        }
        let read = self.file.read(&mut buffer[..wanted]);
        self.hash_read(read, buffer)
    }

    /// Hashes the bytes that one read put at the start of `buffer`.
    fn hash_read(&mut self, read: io::Result<usize>, buffer: &[u8]) -> Result<usize, Failure> {
        let count = match read {
            Err(error) if error.kind() == io::ErrorKind::IsADirectory => 0,
            read => read.map_err(|error| Failure::unreadable(&self.path, error))?,
        };
        self.hasher.update(&buffer[..count]);
        self.remaining -= count as u64;
        match (count, self.remaining) {
            (0, _) => Err(changed(&self.path)),
            (_, 0) => self.check().map(|()| count),
            _ => Ok(count),
        }
    }
}

impl Read for CheckedReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.read_some(buffer).map_err(io::Error::other)
    }
}

fn changed(path: &Path) -> Failure {
    let hint = "run again; if a program keeps writing it, leave it out with `exclude`";
    let message = format!("{} changed while it was being read", path.display());
    Failure { may_be_from_edit: true, ..Failure::new(message, hint) }
}
