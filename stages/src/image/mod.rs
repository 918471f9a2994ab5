//! From a base and built workspaces to an image, in a registry or a folder.

mod answer;
mod checks;
mod export;
mod grouping;
mod layer;
mod pack;
mod patch;
mod placement;
mod push;
mod secrets;
mod upload;

pub(crate) use export::Exporter;
pub(crate) use layer::REVISION as LAYER_REVISION;
pub(crate) use pack::{Packer, Recipe, pack_scan};
pub(crate) use patch::{Patch, Patched};
pub(crate) use placement::{Placement, refuse_conflicts};
pub(crate) use push::{Push, content_tag};
pub(crate) use upload::{Blobs, Uploader};

pub(crate) use crate::blobs::{blob_name, blocking_reader};
