//! From a base and built workspaces to an image, in a registry or a folder.

mod checks;
mod export;
mod grouping;
mod layer;
mod pack;
mod patch;
mod placement;
mod progress;
mod push;
mod secrets;
mod upload;

pub(crate) use export::Exporter;
pub(crate) use layer::REVISION as LAYER_REVISION;
pub(crate) use pack::{Packer, Recipe, pack_scan};
pub(crate) use patch::{Patch, Patched};
pub(crate) use placement::{Placement, refuse_conflicts};
pub(crate) use progress::with_progress;
pub(crate) use push::Push;
pub(crate) use upload::{Blobs, Uploader, content_tag};

pub(crate) use crate::blobs::{blob_name, blocking_reader};
