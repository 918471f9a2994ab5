//! Splits a piece's files into layers, so that an edit costs in proportion to the edit.
//!
//! The split depends only on the files as they are now, never on their history, so equal content gives equal layers.

use std::collections::{BTreeMap, HashMap};
use std::os::unix::ffi::OsStrExt;

use podwright_engine::{Digest, Entry, EntryKind};

const LARGE_FILE: u64 = 4 << 20;
const LARGE_FILE_LAYERS: u64 = 8;
/// What an entry weighs besides its contents: its header, and the work of creating it.
const ENTRY_WEIGHT: u64 = 512;
/// At this coarseness a piece is one layer.
pub(super) const COARSEST: u32 = 6;

/// Lower layers first: a node unpacks again every layer above one that changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Tier {
    Packages,
    LargeFiles,
    Source,
    /// The files at a workspace's top, such as `train.py`, which are edited most.
    Top,
}

/// A layer's tier, and its number within that.
pub(super) type Bucket = (Tier, u64);

/// A file, a link or an empty folder.
struct Leaf<'a> {
    position: usize,
    entry: &'a Entry,
    /// What changes together stays together: a package's files, or those of one folder.
    unit: &'a [u8],
}

/// More buckets make an edit smaller, and each costs the registry a request in every build.
fn bucket_count(weight: u64) -> u64 {
    match weight >> 10 {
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

/// Positions in `entries`, layer by layer. Of the folders only the empty ones are listed; files bring theirs along.
/// Each step of `coarseness` halves the number of layers.
pub(super) fn group(entries: &[Entry], are_packages: bool, coarseness: u32) -> BTreeMap<Bucket, Vec<usize>> {
    let is_leaf = |(position, entry): &(usize, &Entry)| {
        entry.kind != EntryKind::Folder || entries.get(position + 1).is_none_or(|next| folder(next) != path(entry))
    };
    let is_large = |entry: &Entry| !are_packages && coarseness < COARSEST && entry.size() >= LARGE_FILE;
    let unit = |entry| {
        if are_packages {
            path(entry).split(|byte| *byte == b'/' || *byte == b'-').next().unwrap_or_default()
        } else {
            folder(entry)
        }
    };
    let leaf = |(position, entry)| Leaf { position, entry, unit: unit(entry) };
    let leaves: Vec<Leaf> = entries.iter().enumerate().filter(is_leaf).map(leaf).collect();

    // Neighbours mostly share their unit, so the work is done once for each run of them.
    let runs = || leaves.chunk_by(|a, b| a.unit == b.unit).map(|run| (run[0].unit, run));
    let mut weights: HashMap<&[u8], u64> = HashMap::with_capacity(leaves.len() / 4);
    for (unit, run) in runs() {
        let small = run.iter().filter(|leaf| !is_large(leaf.entry));
        *weights.entry(unit).or_default() += small.map(|leaf| leaf.entry.size() + ENTRY_WEIGHT).sum::<u64>();
    }
    let total: u64 = weights.values().sum();
    let buckets = (bucket_count(total) >> (coarseness + u32::from(are_packages))).max(1);

    let mut groups: BTreeMap<Bucket, Vec<usize>> = BTreeMap::new();
    for (unit, run) in runs() {
        let hash = Digest::of(unit).prefix();
        // A heavy folder is spread over twice as many buckets each time it doubles, so growing moves few layers at once.
        let spread = weights[unit].div_ceil((total / buckets / 4).max(1)).next_power_of_two();
        for Leaf { position, entry, .. } in run {
            let own_hash = || Digest::of(path(entry)).prefix();
            let place = match spread {
                _ if is_large(entry) => (Tier::LargeFiles, own_hash() % (LARGE_FILE_LAYERS >> coarseness).max(1)),
                _ if are_packages => (Tier::Packages, hash % buckets),
                _ if buckets == 1 => (Tier::Top, 0),
                1 if unit.is_empty() => (Tier::Top, 0),
                1 => (Tier::Source, hash % buckets),
                _ => (Tier::Source, hash.wrapping_add(own_hash() % spread) % buckets),
            };
            groups.entry(place).or_default().push(*position);
        }
    }
    if groups.is_empty() {
        groups.insert((Tier::Top, 0), Vec::new());
    }
    groups
}
