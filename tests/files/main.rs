//! The files that ship: git's view, `include`, files that cannot work in an image, and hard links.

#[path = "../harness/mod.rs"]
mod harness;

mod duplicates;
mod git;
mod include;
mod site;
mod unusable;
