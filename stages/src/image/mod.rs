//! From a base and built workspaces to an image, in a registry or a folder.

mod checks;
mod duplicates;
mod export;
mod file_warnings;
mod grouping;
mod layer;
mod links;
mod pack;
mod packer;
mod patch;
mod placement;
mod progress;
mod push;
mod secrets;
mod upload;

pub(crate) use export::Exporter;
pub(crate) use file_warnings::runs_as_root;
pub(crate) use pack::{Recipe, pack_scan};
pub(crate) use packer::Packer;
pub(crate) use patch::{HISTORY_MARK, Patch, Patched, Placed, place};
pub(crate) use placement::{Placement, refuse_conflicts};
pub(crate) use progress::with_progress;
pub(crate) use push::Push;
pub(crate) use upload::{Blobs, Uploader, content_tag};
