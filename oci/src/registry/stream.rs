//! A blob's bytes as a stream.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use futures::stream::{BoxStream, try_unfold};
use futures::{StreamExt, TryStreamExt};
use sha2::{Digest as _, Sha256};

use crate::digest::Digest;
use crate::error::Error;
use crate::manifest::Descriptor;

const FILE_CHUNK_BYTES: usize = 1 << 18;

pub type BlobStream = BoxStream<'static, Result<Bytes, Error>>;

/// Reads by position, so that any number of streams can share the file.
pub fn file_stream(file: Arc<File>) -> BlobStream {
    let chunks = try_unfold((file, 0), async |(file, offset)| {
        let mut chunk = vec![0; FILE_CHUNK_BYTES];
        let count = file
            .read_at(&mut chunk, offset)
            .map_err(|error| Error::new(format!("cannot read a layer: {error}"), "run again"))?;
        if count == 0 {
            return Ok(None);
        }
        chunk.truncate(count);
        Ok(Some((Bytes::from(chunk), (file, offset + count as u64))))
    });
    chunks.boxed()
}

/// Passes on the stream, but gives `damaged` in place of the last bytes unless it is exactly this blob.
pub fn checked_stream(stream: BlobStream, blob: &Descriptor, damaged: Error) -> BlobStream {
    let start = (stream, BlobCheck::new(blob), damaged);
    let chunks = try_unfold(start, async |(mut stream, mut check, damaged)| match stream.try_next().await? {
        Some(chunk) if check.accepts(&chunk) => Ok(Some((chunk, (stream, check, damaged)))),
        None if check.is_complete() => Ok(None),
        _ => Err(damaged),
    });
    chunks.boxed()
}

/// Compares bytes with a blob's size and digest as they arrive.
pub(super) struct BlobCheck {
    pub digest: Digest,
    size: u64,
    pub received: u64,
    hasher: Sha256,
}

impl BlobCheck {
    pub(super) fn new(blob: &Descriptor) -> Self {
        Self { digest: blob.digest, size: blob.size, received: 0, hasher: Sha256::new() }
    }

    /// False if the chunk makes the blob too long, or completes it with another digest.
    pub(super) fn accepts(&mut self, chunk: &[u8]) -> bool {
        self.hasher.update(chunk);
        self.received += chunk.len() as u64;
        self.received < self.size || (self.is_complete() && self.hasher.clone().finalize()[..] == self.digest.0)
    }

    pub(super) fn is_complete(&self) -> bool {
        self.received == self.size
    }
}
