//! Writes images to the folder that `--oci-layout` names.

use std::path::PathBuf;

use parking_lot::Mutex;
use podwright_engine::{Failure, blocking};
use podwright_oci::{Digest, ImageLayout};

use super::patch::Patched;
use super::{Blobs, blocking_reader, content_tag};
use crate::context::Context;
use crate::explain::Explain;
use crate::once::Once;

pub(crate) struct Exporter {
    layout: ImageLayout,
    blobs: Once<Digest, ()>,
    /// The images of this execution, which replace those of the workflow's last.
    images: Mutex<Vec<Digest>>,
}

impl Exporter {
    pub(crate) fn new(folder: PathBuf) -> Self {
        Self { layout: ImageLayout(folder), blobs: Once::default(), images: Mutex::default() }
    }

    pub(super) async fn export(&self, context: &Context, patched: &Patched) -> Result<(), Failure> {
        for (position, layer) in patched.image.layers().iter().enumerate() {
            if !layer.is_foreign() && !self.layout.has_blob(layer) {
                let write = async {
                    let (layout, digest, reader) =
                        (self.layout.clone(), layer.digest, blocking_reader(patched.stream(position, layer).await?.1));
                    blocking(move || layout.write_blob(digest, reader).explained()).await
                };
                self.blobs.get(layer.digest, write).await?;
            }
        }
        let mut images = self.images.lock();
        images.push(patched.image.digest());
        self.layout
            .add(&patched.image, &content_tag(&patched.image), &context.request.workflow.name, &images)
            .explained()
    }
}
