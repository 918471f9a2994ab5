//! Finds large files with equal contents, which a layer stores once and then hard-links.
//!
//! Contents decide, and not inodes: a copy of the folder must give the same image, whether or not it kept the links.

use std::collections::HashMap;
use std::path::Path;

use podwright_engine::{Digest, Entry, Failure};
use rayon::prelude::*;

/// Smaller files save little, and a job may expect to change one of them without changing its copies.
const SMALLEST_LINKED: u64 = 1 << 20;

/// All that hard links share.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Content {
    digest: Digest,
    is_executable: bool,
    /// Python files get another mtime than other files.
    is_python: bool,
}

impl Content {
    /// `None` for what is never linked, and for a file that is not hashed yet.
    pub(super) fn of(entry: &Entry) -> Option<Self> {
        if entry.size() < SMALLEST_LINKED {
            return None;
        }
        Some(Self { digest: entry.digest()?, is_executable: entry.is_executable(), is_python: is_python(entry) })
    }
}

pub(super) fn is_python(entry: &Entry) -> bool {
    entry.path.extension().is_some_and(|extension| extension == "py")
}

/// Maps the position of each repeated file to that of the first with its contents.
pub(super) fn find(entries: &[Entry]) -> HashMap<usize, usize> {
    let mut first_positions = HashMap::new();
    let mut duplicates = HashMap::new();
    for (position, entry) in entries.iter().enumerate() {
        let Some(content) = Content::of(entry) else { continue };
        let first = *first_positions.entry(content).or_insert(position);
        if first != position {
            duplicates.insert(position, first);
        }
    }
    duplicates
}

/// Hashes the files that may be duplicates, so that `find` works before the others are read.
pub(super) fn hash_candidates(entries: &[Entry], root: &Path) -> Result<(), Failure> {
    let mut by_size: HashMap<u64, Vec<&Entry>> = HashMap::new();
    for entry in entries.iter().filter(|entry| entry.size() >= SMALLEST_LINKED) {
        by_size.entry(entry.size()).or_default().push(entry);
    }
    let candidates: Vec<&Entry> = by_size.into_values().filter(|same_size| same_size.len() > 1).flatten().collect();
    candidates.par_iter().try_for_each(|entry| entry.compute_digest(root))
}
