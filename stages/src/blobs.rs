//! Connects an image's blobs to the store, and to code that reads them with blocking calls.

use std::io::{self, Read};

use futures::TryStreamExt;
use podwright_engine::Failure;
use podwright_oci::BlobStream;
use tokio_util::io::{StreamReader, SyncIoBridge};

/// Raised whenever the same files would give a layer with other bytes.
pub(crate) const LAYER_REVISION: u32 = 3;

/// The store and images both name blobs by their SHA-256.
pub(crate) fn blob_name(digest: podwright_oci::Digest) -> podwright_engine::Digest {
    podwright_engine::Digest(digest.0)
}

/// Must be made on the runtime, and read on a thread that may block. A read error holds the stream's [`Failure`].
pub(crate) fn blocking_reader(stream: BlobStream) -> impl Read + Send {
    let stream = stream.map_err(|error| io::Error::other(Failure::new(error.message, error.hint)));
    SyncIoBridge::new(StreamReader::new(stream))
}
