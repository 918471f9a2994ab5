//! Reads a tar archive's entries in bounded memory. The tar crate alone would hold a name of any length.

use std::cell::Cell;
use std::io::{self, Read};

use crate::layer::decompress;

/// What may stand between two files: headers, long names and extended attributes.
const HEADER_LIMIT: u64 = 1 << 20;

struct Fenced<'a> {
    inner: &'a mut dyn Read,
    position: u64,
    fence: &'a Cell<u64>,
}

impl Read for Fenced<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.position > self.fence.get() {
            return Err(io::Error::other("an entry's header passes the limit of 1 MiB"));
        }
        self.inner.read(buffer).inspect(|count| self.position += *count as u64)
    }
}

pub(crate) type Entry<'a, 'b> = tar::Entry<'a, Box<dyn Read + 'b>>;

/// Reads to the very end, where a checksum may be.
pub(crate) fn each_entry(archive: impl Read, mut visit: impl FnMut(&mut Entry) -> io::Result<()>) -> io::Result<()> {
    let (mut plain, fence) = (decompress(archive)?, Cell::new(HEADER_LIMIT));
    let fenced: Box<dyn Read> = Box::new(Fenced { inner: &mut plain, position: 0, fence: &fence });
    for entry in tar::Archive::new(fenced).entries()? {
        let mut entry = entry?;
        let stored =
            if entry.header().entry_type().is_gnu_sparse() { entry.header().entry_size()? } else { entry.size() };
        fence.set(entry.raw_file_position().saturating_add(stored).saturating_add(HEADER_LIMIT));
        visit(&mut entry)?;
    }
    io::copy(&mut plain, &mut io::sink()).map(drop)
}
