//! Reads a tar archive's entries in bounded memory. The tar crate alone would hold a name of any length.

use std::cell::Cell;
use std::io::{self, Read};

use crate::layer::decompress;

/// What may stand between two files: headers, long names and extended attributes.
const HEADER_LIMIT: u64 = 1 << 20;

/// Fails once it has read past `limit`, which moves on with each entry.
struct LimitedReader<'a> {
    inner: &'a mut dyn Read,
    position: u64,
    limit: &'a Cell<u64>,
}

impl Read for LimitedReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.position > self.limit.get() {
            return Err(io::Error::other("an entry's header exceeds the limit of 1 MiB"));
        }
        let count = self.inner.read(buffer)?;
        self.position += count as u64;
        Ok(count)
    }
}

pub(crate) type Entry<'a, 'b> = tar::Entry<'a, Box<dyn Read + 'b>>;

pub(crate) fn each_entry(archive: impl Read, mut visit: impl FnMut(&mut Entry) -> io::Result<()>) -> io::Result<()> {
    let mut uncompressed = decompress(archive)?;
    let limit = Cell::new(HEADER_LIMIT);
    let reader: Box<dyn Read> = Box::new(LimitedReader { inner: &mut uncompressed, position: 0, limit: &limit });
    for entry in tar::Archive::new(reader).entries()? {
        let mut entry = entry?;
        let is_sparse = entry.header().entry_type().is_gnu_sparse();
        let stored_size = if is_sparse { entry.header().entry_size()? } else { entry.size() };
        limit.set(entry.raw_file_position().saturating_add(stored_size).saturating_add(HEADER_LIMIT));
        visit(&mut entry)?;
    }
    // The checksums of the compression and of the blob are tested only at the very end.
    io::copy(&mut uncompressed, &mut io::sink())?;
    Ok(())
}
