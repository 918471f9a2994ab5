//! The image that workspaces are added to: which one it is, where its layers are, and what it holds.

mod build;
mod inspect;
mod program_base;
mod python;
mod resolve;
mod shared_listings;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use podwright_engine::{At, Failure, Store, Tree, blocking};
use podwright_oci::{
    BlobStream, Contents, Descriptor, Image, ImageLayout, Remote, Repository, checked_stream, file_stream,
};
use tokio::sync::OnceCell;

pub(crate) use self::build::{BuildBase, Instructions};
pub(crate) use self::inspect::System;
pub(crate) use self::program_base::{Architecture, ProgramBase};
pub(crate) use self::resolve::{Resolve, look_up, platform_of};
use crate::blobs::{blob_name, blocking_reader};
use crate::context::Context;
use crate::explain::Explain;

pub(crate) struct Base {
    /// As the user wrote it.
    pub name: String,
    pub image: Image,
    source: Source,
    contents: OnceCell<Arc<Contents>>,
}

/// Where a base's layers are read from when the store does not have them.
enum Source {
    Scratch,
    Registry(Remote),
    Layout(ImageLayout),
    Archive(PathBuf),
    /// A tree in the store, laid out as an OCI layout's blobs.
    Stored(Tree),
    Built {
        parent: Arc<Base>,
        added_layers: Box<Source>,
    },
}

impl Base {
    fn new(name: String, image: Image, source: Source) -> Self {
        Self { name, image, source, contents: OnceCell::new() }
    }

    /// The repository that has this very image.
    pub(crate) fn published_in(&self) -> Option<&Repository> {
        match &self.source {
            Source::Registry(remote) => Some(remote.repository()),
            _ => None,
        }
    }

    /// The repository that has the layer at this position, if the base has that many.
    pub(crate) fn repository_of_layer(&self, position: usize) -> Option<&Repository> {
        match self.source_of(self.image.layers().get(position)?) {
            Source::Registry(remote) => Some(remote.repository()),
            _ => None,
        }
    }

    fn is_scratch(&self) -> bool {
        matches!(self.source, Source::Scratch)
    }

    /// Whether it was built here, so that the store has the layers that the build added.
    fn has_stored_layers(&self) -> bool {
        matches!(&self.source, Source::Built { added_layers, .. } if matches!(**added_layers, Source::Stored(_)))
    }

    fn source_of(&self, layer: &Descriptor) -> &Source {
        let Source::Built { parent, added_layers } = &self.source else { return &self.source };
        let is_parents = parent.image.layers().iter().any(|own| own.digest == layer.digest);
        if is_parents { parent.source_of(layer) } else { added_layers }
    }

    pub(crate) async fn stream(&self, context: &Context, layer: &Descriptor) -> Result<BlobStream, Failure> {
        if let Some(file) = stored_layer(&context.store, layer).await? {
            return Ok(file_stream(Arc::new(file)));
        }
        match self.source_of(layer) {
            Source::Registry(remote) => {
                Ok(context.with_progress(format!("pull {}", self.name), layer.size, remote.blob(layer)))
            }
            Source::Layout(layout) => self.stream_from_layout(layout, layer),
            Source::Archive(path) => {
                import_archive(&context.store, path).await?;
                let file = stored_layer(&context.store, layer).await?;
                Ok(file_stream(Arc::new(file.ok_or_else(|| self.lost_layer(layer))?)))
            }
            Source::Stored(tree) => self.stream_from_layout(&ImageLayout(tree.root().to_owned()), layer),
            Source::Scratch | Source::Built { .. } => Err(self.lost_layer(layer)),
        }
    }

    fn stream_from_layout(&self, layout: &ImageLayout, layer: &Descriptor) -> Result<BlobStream, Failure> {
        let path = layout.blob_path(layer.digest);
        let error = |problem: &str| {
            let message = format!("base {}: {} {problem}", self.name, path.display());
            podwright_oci::Error::new(message, "write the image to that folder again")
        };
        let file = File::open(&path).map_err(|cause| error(&format!("cannot be read: {cause}"))).explained()?;
        Ok(checked_stream(file_stream(Arc::new(file)), layer, error("does not match its digest")))
    }

    /// The layer as a file, which is kept in the store.
    pub(crate) async fn download(&self, context: &Context, layer: &Descriptor) -> Result<File, Failure> {
        if let Some(file) = stored_layer(&context.store, layer).await? {
            return Ok(file);
        }
        let store = context.store.clone();
        let name = blob_name(layer.digest);
        let mut reader = blocking_reader(self.stream(context, layer).await?);
        blocking(move || {
            let mut file = store.new_file()?;
            io::copy(&mut reader, &mut file).at("write", file.path())?;
            store.put_blob(file, name)
        })
        .await?;
        stored_layer(&context.store, layer).await?.ok_or_else(|| self.lost_layer(layer))
    }

    fn lost_layer(&self, layer: &Descriptor) -> Failure {
        Failure::new(format!("base {} no longer has the layer {}", self.name, layer.digest), "run the command again")
    }
}

/// Puts the archive's layers in the store.
async fn import_archive(store: &Store, path: &Path) -> Result<Image, Failure> {
    let (store, path) = (store.clone(), path.to_owned());
    blocking(move || {
        let new_file = || store.new_file().map_err(io::Error::other);
        let (image, blobs) = podwright_oci::read_archive(&path, new_file).explained()?;
        for (digest, file) in blobs {
            store.put_blob(file, blob_name(digest))?;
        }
        Ok(image)
    })
    .await
}

async fn stored_layer(store: &Store, layer: &Descriptor) -> Result<Option<File>, Failure> {
    let (store, name) = (store.clone(), blob_name(layer.digest));
    blocking(move || Ok(store.get_blob(name))).await
}
