//! Gzip on all cores, in bounded memory.
//!
//! Blocks are compressed apart and joined into one stream. They end where the caller cuts, or at a fixed size, so the
//! bytes depend neither on the number of cores nor on how the input was written.

mod deflate;
mod earlier;

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, sync_channel};

use self::deflate::deflate;
use self::earlier::Fingerprint;
pub use self::earlier::{Blocks, Earlier};

const LARGEST_BLOCK: usize = 1 << 20;
const HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0xff];
/// An empty block that is marked as the last. So the others have the same bytes wherever they are.
const LAST_BLOCK: [u8; 2] = [3, 0];
const MOST_PENDING: usize = 8;

struct Compressed {
    fingerprint: Fingerprint,
    crc: crc32fast::Hasher,
    bytes: Vec<u8>,
}

fn compress(block: &[u8], earlier: Option<&Earlier>) -> io::Result<Compressed> {
    let fingerprint = Fingerprint::of(block);
    let mut crc = crc32fast::Hasher::new();
    crc.update(block);
    let bytes = match earlier.and_then(|earlier| earlier.find(fingerprint)) {
        Some(bytes) => bytes,
        None => deflate(block)?,
    };
    Ok(Compressed { fingerprint, crc, bytes })
}

pub(crate) struct Gzip<W> {
    out: W,
    earlier: Option<Arc<Earlier>>,
    block: Vec<u8>,
    pending: VecDeque<Receiver<io::Result<Compressed>>>,
    written: Blocks,
    crc: crc32fast::Hasher,
    size: u64,
}

impl<W: Write> Gzip<W> {
    /// Must not be used on one of rayon's threads, which it waits for. `earlier` saves time and changes no byte.
    pub(crate) fn new(mut out: W, earlier: Option<Earlier>) -> io::Result<Self> {
        out.write_all(&HEADER)?;
        Ok(Self {
            out,
            earlier: earlier.map(Arc::new),
            block: Vec::with_capacity(LARGEST_BLOCK),
            pending: VecDeque::new(),
            written: Blocks::default(),
            crc: crc32fast::Hasher::new(),
            size: 0,
        })
    }

    /// Ends the block here.
    pub(crate) fn cut(&mut self) -> io::Result<()> {
        if self.block.is_empty() {
            return Ok(());
        }
        let block = std::mem::replace(&mut self.block, Vec::with_capacity(LARGEST_BLOCK));
        let (sender, receiver) = sync_channel(1);
        let earlier = self.earlier.clone();
        rayon::spawn_fifo(move || _ = sender.send(compress(&block, earlier.as_deref())));
        self.pending.push_back(receiver);
        self.drain_to((2 * rayon::current_num_threads()).min(MOST_PENDING))
    }

    fn drain_to(&mut self, keep: usize) -> io::Result<()> {
        while self.pending.len() > keep
            && let Some(receiver) = self.pending.pop_front()
        {
            let Compressed { fingerprint, crc, bytes } = receiver.recv().map_err(io::Error::other)??;
            self.out.write_all(&bytes)?;
            self.crc.combine(&crc);
            self.written.0.push((fingerprint, bytes.len()));
        }
        Ok(())
    }

    pub(crate) fn finish(mut self) -> io::Result<(W, Blocks)> {
        self.cut()?;
        self.drain_to(0)?;
        self.out.write_all(&LAST_BLOCK)?;
        self.out.write_all([self.crc.finalize(), self.size as u32].map(u32::to_le_bytes).as_flattened())?;
        Ok((self.out, self.written))
    }
}

impl<W: Write> Write for Gzip<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let taken = &bytes[..bytes.len().min(LARGEST_BLOCK - self.block.len())];
        self.block.extend_from_slice(taken);
        self.size += taken.len() as u64;
        if self.block.len() == LARGEST_BLOCK {
            self.cut()?;
        }
        Ok(taken.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;
    use crate::Digest;

    pub(super) fn noise(size: usize) -> Vec<u8> {
        let mut bytes = vec![0; size];
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        bytes
    }

    pub(super) fn text(lines: u64) -> Vec<u8> {
        (0..lines).flat_map(|line| format!("line {}\n", line * line % 9973).into_bytes()).collect()
    }

    fn gzip(bytes: &[u8], piece: usize) -> Vec<u8> {
        let mut gzip = Gzip::new(Vec::new(), None).unwrap();
        for piece in bytes.chunks(piece) {
            gzip.write_all(piece).unwrap();
        }
        gzip.finish().unwrap().0
    }

    #[test]
    fn any_length_comes_back_whole() {
        let noise = noise(2 * LARGEST_BLOCK + 1);
        for length in [0, 1, LARGEST_BLOCK - 1, LARGEST_BLOCK, noise.len()] {
            let mut back = Vec::new();
            flate2::read::GzDecoder::new(&gzip(&noise[..length], 70_001)[..]).read_to_end(&mut back).unwrap();
            assert!(back == noise[..length], "{length}");
        }
    }

    /// If this changes, so does every image's digest: raise the revision of the layers with it.
    #[test]
    fn the_bytes_are_the_same_everywhere() {
        let mixture = [text(300_000), noise(2 * LARGEST_BLOCK)].concat();
        for piece in [511, LARGEST_BLOCK, usize::MAX] {
            assert_eq!(
                Digest::of(gzip(&mixture, piece)).hex(),
                "76067caa6cc8bcbceba48421baa0ccefbe8ac93c9e1c36603edf4b117fe62a9d"
            );
        }
    }
}
