//! Splits a piece's files into layers, so that an edit costs in proportion to the edit.
//!
//! The split depends only on the files as they are now, never on their history, so equal content gives equal layers.

use std::collections::{BTreeMap, HashMap};
use std::os::unix::ffi::OsStrExt;

use podwright_engine::{Digest, Entry, Kind};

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
pub(super) fn group(entries: &[Entry], are_packages: bool, coarseness: u32) -> Vec<(Tier, Vec<usize>)> {
    let is_leaf = |(position, entry): &(usize, &Entry)| {
        entry.kind != Kind::Folder || entries.get(position + 1).is_none_or(|next| folder(next) != path(entry))
    };
    let leaves: Vec<(usize, &Entry)> = entries.iter().enumerate().filter(is_leaf).collect();
    let is_large = |entry: &Entry| !are_packages && coarseness < COARSEST && entry.size() >= LARGE_FILE;
    // What changes together stays together: a package's files, or those of one folder.
    let unit = |entry| {
        if are_packages {
            path(entry).split(|byte| *byte == b'/' || *byte == b'-').next().unwrap_or_default()
        } else {
            folder(entry)
        }
    };

    let mut weights: HashMap<&[u8], u64> = HashMap::new();
    for (_, entry) in leaves.iter().filter(|(_, entry)| !is_large(entry)) {
        *weights.entry(unit(entry)).or_default() += entry.size() + ENTRY_WEIGHT;
    }
    let total: u64 = weights.values().sum();
    let buckets = (bucket_count(total) >> (coarseness + u32::from(are_packages))).max(1);
    // A heavy folder is spread over twice as many buckets each time it doubles, so growing moves few layers at once.
    let spread =
        |weight: u64| if are_packages { 1 } else { weight.div_ceil((total / buckets / 4).max(1)).next_power_of_two() };
    let units: HashMap<&[u8], (u64, u64)> =
        weights.into_iter().map(|(unit, weight)| (unit, (Digest::of(unit).prefix(), spread(weight)))).collect();

    let mut groups: BTreeMap<(Tier, u64), Vec<usize>> = BTreeMap::new();
    for (position, entry) in leaves {
        let own_hash = || Digest::of(path(entry)).prefix();
        let place = match units.get(unit(entry)).copied().unwrap_or((0, 1)) {
            _ if is_large(entry) => (Tier::LargeFiles, own_hash() % (LARGE_FILE_LAYERS >> coarseness).max(1)),
            (hash, _) if are_packages => (Tier::Packages, hash % buckets),
            _ if buckets == 1 => (Tier::Top, 0),
            (_, 1) if unit(entry).is_empty() => (Tier::Top, 0),
            (hash, 1) => (Tier::Source, hash % buckets),
            (hash, spread) => (Tier::Source, hash.wrapping_add(own_hash() % spread) % buckets),
        };
        groups.entry(place).or_default().push(position);
    }
    if groups.is_empty() {
        return vec![(Tier::Top, Vec::new())];
    }
    groups.into_iter().map(|((tier, _), members)| (tier, members)).collect()
}
