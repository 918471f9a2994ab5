//! Compresses one block, so that it ends on a byte and needs nothing from the blocks before it.

use std::io;

use flate2::{Compress, Compression, FlushCompress};

/// On source code this is nearly twice as fast as level 6 and a fifth larger. Level 1 is far larger.
const LEVEL: u32 = 2;
const STORED: u32 = 0;
/// The part of a block that is tried before the block is taken for noise.
const PROBE: usize = 32 << 10;

pub(super) fn deflate(block: &[u8]) -> io::Result<Vec<u8>> {
    at_level(block, level_for(block)?)
}

/// Archives, pictures and the like are stored as they are: on those the encoder is slowest, and gains nothing.
fn level_for(block: &[u8]) -> io::Result<u32> {
    let Some(probe) = block.get(..PROBE) else { return Ok(LEVEL) };
    let mut counts = [0u64; 256];
    for byte in block.iter().step_by(251) {
        counts[usize::from(*byte)] += 1;
    }
    let samples: u64 = counts.iter().sum();
    let pairs: u64 = counts.iter().map(|count| count * count).sum();
    // In noise, two samples are equal one time in 256. A little more often is allowed for chance.
    let is_even = (pairs - samples) * 240 < samples * samples;
    Ok(if is_even && at_level(probe, LEVEL)?.len() >= PROBE { STORED } else { LEVEL })
}

/// Takes a fresh encoder each time, since one that was reset has given other bytes.
fn at_level(block: &[u8], level: u32) -> io::Result<Vec<u8>> {
    let mut encoder = Compress::new(Compression::new(level), false);
    let mut out = Vec::with_capacity(block.len() + block.len() / 8 + 1024);
    encoder.compress_vec(block, &mut out, FlushCompress::Sync)?;
    if out.len() < out.capacity() && encoder.total_in() == block.len() as u64 {
        Ok(out)
    } else {
        Err(io::Error::other("a block grew past its bound"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gzip::tests::noise;

    #[test]
    fn only_noise_is_left_uncompressed() {
        let (noise, ramp) = (noise(1 << 20), (0..1 << 20).map(|position| position as u8).collect());
        let padded = [&noise[..900_000], &[0; 100_000]].concat();
        assert_eq!([&noise, &ramp, &padded].map(|block| level_for(block).unwrap()), [STORED, LEVEL, LEVEL]);
    }
}
