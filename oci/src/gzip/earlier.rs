//! Takes blocks from an earlier version of a layer, which is far quicker than compressing them again.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

use serde::{Deserialize, Serialize};

use super::HEADER;

/// A fast hash of a block's uncompressed bytes. It need not be cryptographic: a layer's checksum and diff ID come from the
/// true bytes, so a layer with a wrong block would be refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Fingerprint(u128);

impl Fingerprint {
    pub(super) fn of(block: &[u8]) -> Self {
        Self(twox_hash::XxHash3_128::oneshot(block))
    }
}

/// A blob's blocks in their order, each with its size when compressed.
#[derive(Default, Serialize, Deserialize)]
pub struct Blocks(pub(super) Vec<(Fingerprint, usize)>);

/// A blob that this same encoder wrote.
pub struct Earlier {
    blob: File,
    places: HashMap<Fingerprint, Place>,
}

/// Where a compressed block is in the blob.
struct Place {
    offset: u64,
    size: usize,
}

impl Earlier {
    pub fn new(blob: File, blocks: &Blocks) -> Self {
        let mut places = HashMap::new();
        let mut offset = HEADER.len() as u64;
        for &(fingerprint, size) in &blocks.0 {
            places.insert(fingerprint, Place { offset, size });
            offset += size as u64;
        }
        Self { blob, places }
    }

    pub(super) fn find(&self, fingerprint: Fingerprint) -> Option<Vec<u8>> {
        let &Place { offset, size } = self.places.get(&fingerprint)?;
        let mut compressed = vec![0; size];
        self.blob.read_exact_at(&mut compressed, offset).ok()?;
        Some(compressed)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::gzip::tests::text;
    use crate::gzip::{Gzip, deflate};

    #[test]
    fn only_an_equal_block_is_found() {
        let (first, second) = (text(5000), text(7000));
        let mut gzip = Gzip::new(tempfile::tempfile().unwrap(), None).unwrap();
        for block in [&first, &second] {
            gzip.write_all(block).unwrap();
            gzip.cut().unwrap();
        }
        let (blob, blocks) = gzip.finish().unwrap();
        let stored = serde_json::to_vec(&blocks).unwrap();
        let earlier = Earlier::new(blob, &serde_json::from_slice(&stored).unwrap());

        assert_eq!(earlier.find(Fingerprint::of(&second)), Some(deflate(&second).unwrap()));
        assert_eq!(earlier.find(Fingerprint::of(&[b"L", &second[1..]].concat())), None);
    }
}
