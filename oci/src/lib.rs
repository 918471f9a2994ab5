//! Container images without a daemon: deterministic layers, patching, and a registry client.
//!
//! This crate serves the `podwright` program. Its items are not a stable interface.

mod archive;
mod built;
mod contents;
mod digest;
mod elf;
mod entries;
mod error;
mod gzip;
mod image;
mod index;
mod layer;
mod layout;
mod manifest;
mod patch;
mod platform;
mod reference;
mod registry;

pub use archive::{read_archive, write_archive};
pub use built::EngineImage;
pub use contents::{Contents, Item, LayerContents};
pub use digest::{DiffId, Digest};
pub use elf::{Executable, GlibcVersion};
pub use error::Error;
pub use gzip::{Blocks, Earlier};
pub use image::Image;
pub use index::{Documents, select_image};
pub use layer::{Attributes, Layer, LayerWriter, decompress};
pub use layout::ImageLayout;
pub use manifest::Descriptor;
pub use patch::{Additions, MOST_LAYERS};
pub use platform::Platform;
pub use reference::{BaseName, Reference, Repository};
pub use registry::{BlobStream, Client, Remote, Settings, Uploaded, checked_stream, file_stream};
