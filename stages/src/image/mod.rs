//! From a base and built workspaces to an image, in a registry or a folder.

mod answer;
mod base;
mod checks;
mod export;
mod grouping;
mod layer;
mod pack;
mod patch;
mod placement;
mod push;
mod resolve;
mod secrets;
mod upload;

pub(crate) use base::{Base, System};
pub(crate) use export::Exporter;
pub(crate) use pack::{Packer, Recipe, pack_scan};
pub(crate) use patch::{Patch, Patched};
pub(crate) use placement::{Placement, refuse_conflicts};
pub(crate) use push::{Push, content_tag};
pub(crate) use resolve::{Resolve, look_up};
pub(crate) use upload::{Blobs, Uploader};

use podwright_oci::BlobStream;

/// The store and images both name blobs by their SHA-256.
fn blob_name(digest: podwright_oci::Digest) -> podwright_engine::Digest {
    podwright_engine::Digest(digest.0)
}

/// Must be made on the runtime, and read on a thread that may block.
pub(crate) fn blocking_reader(stream: BlobStream) -> impl std::io::Read + Send {
    use futures::TryStreamExt;
    let failure =
        |error: podwright_oci::Error| std::io::Error::other(podwright_engine::Failure::new(error.message, error.hint));
    tokio_util::io::SyncIoBridge::new(tokio_util::io::StreamReader::new(stream.map_err(failure)))
}
