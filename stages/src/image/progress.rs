//! Shows how far a download or an upload is.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures::{StreamExt, TryStreamExt};
use podwright_oci::BlobStream;

use crate::request::{Reporter, Transfer};

pub(crate) fn with_progress(reporter: &dyn Reporter, label: String, size: u64, stream: BlobStream) -> BlobStream {
    let transfer = Arc::new(Transfer { label, size, done: 0.into() });
    reporter.transferring(&transfer);
    stream.inspect_ok(move |chunk| _ = transfer.done.fetch_add(chunk.len() as u64, Ordering::Relaxed)).boxed()
}
