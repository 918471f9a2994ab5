//! What the stages of one execution share while they make layers.

use std::collections::HashMap;
use std::fs::File;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use podwright_oci::Digest;

#[derive(Default)]
pub(crate) struct Packer {
    turn: Mutex<()>,
    /// The blobs that this process wrote, which need no checking.
    written: Mutex<HashMap<Digest, Arc<File>>>,
}

impl Packer {
    /// One image is packed at a time, so that layers which images share are made once.
    pub(super) fn wait_for_turn(&self) -> MutexGuard<'_, ()> {
        self.turn.lock()
    }

    pub(super) fn add_written(&self, digest: Digest, file: Arc<File>) {
        self.written.lock().insert(digest, file);
    }

    pub(super) fn written(&self, digest: Digest) -> Option<Arc<File>> {
        self.written.lock().get(&digest).cloned()
    }
}
