//! Gzip on all cores, in bounded memory.
//!
//! Blocks of a fixed size are compressed apart and joined into one stream, so the bytes depend neither on the number of
//! cores nor on how the input was written.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::mpsc::{Receiver, sync_channel};

use flate2::{Compress, Compression, FlushCompress, Status};

const BLOCK: usize = 1 << 20;
/// On source code this is nearly twice as fast as level 6 and a fifth larger. Level 1 is far larger.
const LEVEL: u32 = 2;
const HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0xff];
const MOST_PENDING: usize = 8;

pub(crate) struct Gzip<W> {
    out: W,
    block: Vec<u8>,
    pending: VecDeque<Receiver<io::Result<Vec<u8>>>>,
    crc: crc32fast::Hasher,
    size: u64,
}

impl<W: Write> Gzip<W> {
    /// Must not be used on one of rayon's threads, which it waits for.
    pub(crate) fn new(mut out: W) -> io::Result<Self> {
        out.write_all(&HEADER)?;
        Ok(Self {
            out,
            block: Vec::with_capacity(BLOCK),
            pending: VecDeque::new(),
            crc: crc32fast::Hasher::new(),
            size: 0,
        })
    }

    fn submit(&mut self, flush: FlushCompress) {
        let block = std::mem::replace(&mut self.block, Vec::with_capacity(BLOCK));
        let (sender, receiver) = sync_channel(1);
        rayon::spawn_fifo(move || _ = sender.send(deflate(&block, flush)));
        self.pending.push_back(receiver);
    }

    fn drain_to(&mut self, keep: usize) -> io::Result<()> {
        while self.pending.len() > keep
            && let Some(receiver) = self.pending.pop_front()
        {
            self.out.write_all(&receiver.recv().map_err(io::Error::other)??)?;
        }
        Ok(())
    }

    pub(crate) fn finish(mut self) -> io::Result<W> {
        self.submit(FlushCompress::Finish);
        self.drain_to(0)?;
        self.out.write_all([self.crc.finalize(), self.size as u32].map(u32::to_le_bytes).as_flattened())?;
        Ok(self.out)
    }
}

impl<W: Write> Write for Gzip<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let taken = &bytes[..bytes.len().min(BLOCK - self.block.len())];
        self.block.extend_from_slice(taken);
        self.crc.update(taken);
        self.size += taken.len() as u64;
        if self.block.len() == BLOCK {
            self.submit(FlushCompress::Sync);
            self.drain_to(rayon::current_num_threads().min(MOST_PENDING))?;
        }
        Ok(taken.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Takes a fresh encoder each time, since one that was reset has given other bytes.
fn deflate(block: &[u8], flush: FlushCompress) -> io::Result<Vec<u8>> {
    let mut encoder = Compress::new(Compression::new(LEVEL), false);
    let mut out = Vec::with_capacity(block.len() + block.len() / 8 + 1024);
    let status = encoder.compress_vec(block, &mut out, flush)?;
    let is_done = status == Status::StreamEnd || (flush == FlushCompress::Sync && out.len() < out.capacity());
    if is_done && encoder.total_in() == block.len() as u64 {
        Ok(out)
    } else {
        Err(io::Error::other("a block grew past its bound"))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;
    use crate::Digest;

    fn compress(bytes: &[u8], piece: usize) -> Vec<u8> {
        let mut gzip = Gzip::new(Vec::new()).unwrap();
        bytes.chunks(piece).for_each(|piece| gzip.write_all(piece).unwrap());
        gzip.finish().unwrap()
    }

    #[test]
    fn any_length_comes_back_whole() {
        let mut noise = vec![0; 2 * BLOCK + 1];
        fastrand::Rng::with_seed(1).fill(&mut noise);
        for length in [0, 1, BLOCK - 1, BLOCK, 2 * BLOCK + 1] {
            let mut back = Vec::new();
            flate2::read::GzDecoder::new(&compress(&noise[..length], 70_001)[..]).read_to_end(&mut back).unwrap();
            assert!(back == noise[..length], "{length}");
        }
    }

    /// If this changes, so does every image's digest: raise the revision of the layers with it.
    #[test]
    fn the_bytes_are_the_same_everywhere() {
        let text: String = (0..300_000u64).map(|line| format!("line {}\n", line * line % 9973)).collect();
        for piece in [511, BLOCK, usize::MAX] {
            assert_eq!(
                Digest::of(compress(text.as_bytes(), piece)).hex(),
                "9d1453191c7d8ecf32840cfdbb8070d2d81e8dab487590057c93ce2ece005843"
            );
        }
    }
}
