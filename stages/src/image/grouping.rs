//! Splits a piece's files into layers, so that an edit costs in proportion to the edit.
//!
//! The split depends only on the files as they are now, never on their history, so equal content gives equal layers.
//! Any change to it changes image digests.

use std::collections::{BTreeMap, HashMap};
use std::os::unix::ffi::OsStrExt;

use podwright_engine::{Digest, Entry};

use super::duplicates;

const LARGE_FILE: u64 = 4 << 20;
const LARGE_FILE_LAYERS: u64 = 8;
/// What an entry weighs besides its contents: its header, and the work of creating it.
const ENTRY_WEIGHT: u64 = 512;
/// At this coarseness a piece is one layer.
pub(super) const COARSEST: u32 = 6;

/// Lower layers first: a node unpacks again every layer above one that changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Tier {
    Packages,
    LargeFiles,
    Source,
    /// The files at a workspace's top, such as `train.py`, which are edited most.
    Top,
}

/// One of a piece's layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Bucket {
    pub tier: Tier,
    pub number: u64,
}

const TOP: Bucket = Bucket { tier: Tier::Top, number: 0 };

/// A file, a link or an empty folder.
struct Leaf<'a> {
    position: usize,
    entry: &'a Entry,
    /// The leaf's package, or its folder. Files that change together stay together.
    unit: &'a [u8],
    /// The position of an earlier file with the same contents.
    duplicate_of: Option<usize>,
}

/// More buckets make an edit smaller, and each costs the registry a request in every build.
fn bucket_count(weight: u64) -> u64 {
    let kibibytes = weight >> 10;
    match kibibytes {
        0..256 => 1,
        256..4096 => 4,
        4096..262_144 => 16,
        _ => 32,
    }
}

fn path(entry: &Entry) -> &[u8] {
    entry.path.as_os_str().as_bytes()
}

fn folder(entry: &Entry) -> &[u8] {
    let path = path(entry);
    &path[..memchr::memrchr(b'/', path).unwrap_or(0)]
}

/// The same for `torch/` and `torch-2.5.1.dist-info/`.
fn package(entry: &Entry) -> &[u8] {
    path(entry).split(|byte| matches!(byte, b'/' | b'-')).next().unwrap_or_default()
}

fn leaves(entries: &[Entry], are_packages: bool) -> Vec<Leaf<'_>> {
    // Each package's layer must stay the same whatever other packages hold, so packages are not linked.
    let duplicates = if are_packages { HashMap::new() } else { duplicates::find(entries) };
    let mut leaves = Vec::with_capacity(entries.len());
    for (position, entry) in entries.iter().enumerate() {
        if entry.is_folder() && entries.get(position + 1).is_some_and(|next| folder(next) == path(entry)) {
            continue;
        }
        let unit = if are_packages { package(entry) } else { folder(entry) };
        leaves.push(Leaf { position, entry, unit, duplicate_of: duplicates.get(&position).copied() });
    }
    leaves
}

/// Positions in `entries`, layer by layer. Of the folders only the empty ones are listed; files bring theirs along.
/// Each step of `coarseness` halves the number of layers.
pub(super) fn group(entries: &[Entry], are_packages: bool, coarseness: u32) -> BTreeMap<Bucket, Vec<usize>> {
    let leaves = leaves(entries, are_packages);
    let is_large = |leaf: &Leaf| !are_packages && coarseness < COARSEST && leaf.entry.size() >= LARGE_FILE;
    // Consecutive files mostly belong to one unit, so it is looked up and hashed once for all of them.
    let runs = || leaves.chunk_by(|a, b| a.unit == b.unit);

    let mut unit_weights: HashMap<&[u8], u64> = HashMap::with_capacity(leaves.len() / 4);
    for run in runs() {
        let weight = unit_weights.entry(run[0].unit).or_default();
        for leaf in run.iter().filter(|leaf| !is_large(leaf) && leaf.duplicate_of.is_none()) {
            *weight += leaf.entry.size() + ENTRY_WEIGHT;
        }
    }
    let total_weight: u64 = unit_weights.values().sum();
    let buckets = (bucket_count(total_weight) >> (coarseness + u32::from(are_packages))).max(1);
    let large_file_buckets = (LARGE_FILE_LAYERS >> coarseness).max(1);
    let quarter_bucket = (total_weight / buckets / 4).max(1);

    let mut groups: BTreeMap<Bucket, Vec<usize>> = BTreeMap::new();
    let mut bucket_at = vec![TOP; entries.len()];
    for run in runs() {
        let unit = run[0].unit;
        let unit_hash = Digest::of(unit).prefix();
        // A heavy folder is spread over twice as many buckets each time it doubles, so growing moves few layers at once.
        let spread = unit_weights[unit].div_ceil(quarter_bucket).next_power_of_two();
        for leaf in run {
            let file_hash = || Digest::of(path(leaf.entry)).prefix();
            let bucket = if let Some(first) = leaf.duplicate_of {
                // A hard link cannot point into another layer.
                bucket_at[first]
            } else if is_large(leaf) {
                Bucket { tier: Tier::LargeFiles, number: file_hash() % large_file_buckets }
            } else if are_packages {
                Bucket { tier: Tier::Packages, number: unit_hash % buckets }
            } else if buckets == 1 || (spread == 1 && unit.is_empty()) {
                TOP
            } else {
                let offset = if spread == 1 { 0 } else { file_hash() % spread };
                Bucket { tier: Tier::Source, number: unit_hash.wrapping_add(offset) % buckets }
            };
            bucket_at[leaf.position] = bucket;
            groups.entry(bucket).or_default().push(leaf.position);
        }
    }
    // An empty piece still makes its folder.
    if groups.is_empty() {
        groups.insert(TOP, Vec::new());
    }
    groups
}
