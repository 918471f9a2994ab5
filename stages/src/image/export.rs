//! Writes images to the folder that `--oci-layout` names.

use std::path::PathBuf;

use parking_lot::Mutex;
use podwright_engine::{Failure, blocking};
use podwright_oci::{Digest, Image, ImageLayout};

use super::upload::{Blobs, content_tag};
use crate::blobs::blocking_reader;
use crate::explain::Explain;
use crate::once::Once;

pub(crate) struct Exporter {
    layout: ImageLayout,
    written_blobs: Once<Digest, ()>,
    /// The images of this execution. They replace those that the workflow wrote last time.
    images: Mutex<Vec<Digest>>,
}

impl Exporter {
    pub(crate) fn new(folder: PathBuf) -> Self {
        Self { layout: ImageLayout(folder), written_blobs: Once::default(), images: Mutex::default() }
    }

    pub(super) async fn export(&self, workflow: &str, image: &Image, blobs: &impl Blobs) -> Result<(), Failure> {
        for (position, layer) in image.layers().iter().enumerate() {
            if layer.is_foreign() || self.layout.has_blob(layer) {
                continue;
            }
            let write = async {
                let (_, stream) = blobs.stream(position, layer).await?;
                let (layout, digest, reader) = (self.layout.clone(), layer.digest, blocking_reader(stream));
                blocking(move || layout.write_blob(digest, reader).explained()).await
            };
            self.written_blobs.get(layer.digest, write).await?;
        }
        let mut images = self.images.lock();
        images.push(image.digest());
        self.layout.add(image, &content_tag(image), workflow, &images).explained()
    }
}
