//! Takes blocks from an earlier version of a layer. Unpacking one, to compare it, is far quicker than compressing.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

use flate2::{Decompress, FlushDecompress};
use serde::{Deserialize, Serialize};

use super::HEADER;

/// A blob's blocks in their order: each one's checksum, and its size when compressed.
#[derive(Default, Serialize, Deserialize)]
pub struct Blocks(Vec<(u32, usize)>);

impl Blocks {
    pub(super) fn push(&mut self, crc: u32, size: usize) {
        self.0.push((crc, size));
    }
}

/// A blob that this same encoder wrote.
pub struct Earlier {
    blob: File,
    /// Offsets and sizes, by checksum.
    places: HashMap<u32, (u64, usize)>,
}

impl Earlier {
    pub fn new(blob: File, blocks: &Blocks) -> Self {
        let place = |end: &mut u64, &(crc, size): &(u32, usize)| {
            *end += size as u64;
            Some((crc, (*end - size as u64, size)))
        };
        Self { blob, places: blocks.0.iter().scan(HEADER.len() as u64, place).collect() }
    }

    /// The checksum only says where to look: every byte is compared.
    pub(super) fn find(&self, block: &[u8], crc: u32) -> Option<Vec<u8>> {
        let &(offset, size) = self.places.get(&crc)?;
        let (mut compressed, mut plain) = (vec![0; size], Vec::with_capacity(block.len() + 1));
        self.blob.read_exact_at(&mut compressed, offset).ok()?;
        let mut decoder = Decompress::new(false);
        decoder.decompress_vec(&compressed, &mut plain, FlushDecompress::Sync).ok()?;
        (decoder.total_in() == size as u64 && plain == block).then_some(compressed)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::gzip::tests::text;
    use crate::gzip::{Gzip, deflate};

    #[test]
    fn only_an_equal_block_is_found_whatever_its_checksum() {
        let (first, second) = (text(5000), text(7000));
        let mut gzip = Gzip::new(tempfile::tempfile().unwrap(), None).unwrap();
        [&first, &second].iter().try_for_each(|block| gzip.write_all(block).and_then(|()| gzip.cut())).unwrap();
        let (blob, blocks) = gzip.finish().unwrap();
        let (earlier, crc) = (Earlier::new(blob, &blocks), crc32fast::hash(&second));

        assert_eq!(earlier.find(&second, crc), Some(deflate(&second).unwrap()));
        let altered = [b"L", &second[1..]].concat();
        assert_eq!([first, altered, text(7001)].map(|block| earlier.find(&block, crc)), [None, None, None]);
    }
}
