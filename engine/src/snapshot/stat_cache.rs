//! Remembers file digests between runs. Forgetting one is always safe.

use std::collections::HashMap;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime};

use super::{Entry, Kind, Selection};
use crate::digest::{Digest, Hasher};
use crate::store::Store;

/// Longer than the coarsest clock of a file system in use, FAT's two seconds.
const SETTLING: Duration = Duration::from_millis(2500);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Stat {
    device: u64,
    inode: u64,
    size: u64,
    mode: u64,
    modified_nanos: i64,
    changed_nanos: i64,
}

impl Stat {
    pub(super) fn of(metadata: &Metadata) -> Self {
        let nanos = |seconds: i64, nanos: i64| seconds.saturating_mul(1_000_000_000).saturating_add(nanos);
        Self {
            device: metadata.dev(),
            inode: metadata.ino(),
            size: metadata.size(),
            mode: metadata.mode().into(),
            modified_nanos: nanos(metadata.mtime(), metadata.mtime_nsec()),
            changed_nanos: nanos(metadata.ctime(), metadata.ctime_nsec()),
        }
    }

    /// A write in the same clock tick as the read would leave the stat unchanged, so young files are not remembered.
    fn is_settled(&self, scan_start: SystemTime) -> bool {
        let limit = (scan_start - SETTLING).duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        i128::from(self.modified_nanos.max(self.changed_nanos)) < limit.as_nanos() as i128
    }
}

/// Stands for a file's path and its whole stat.
type Identity = [u8; 16];
const ROW: usize = size_of::<Identity>() + size_of::<Digest>();

fn identity(entry: &Entry) -> Identity {
    let Stat { device, inode, size, mode, modified_nanos, changed_nanos } = entry.stat;
    let fields = [device, inode, size, mode, modified_nanos as u64, changed_nanos as u64].map(u64::to_le_bytes);
    let digest =
        Hasher::default().field(fields.as_flattened()).field(entry.path.as_os_str().as_encoded_bytes()).finish();
    digest.0.first_chunk().copied().unwrap_or_default()
}

pub(super) struct StatCache {
    store: Store,
    name: Digest,
    digests: Option<HashMap<Identity, Digest>>,
    hits: std::sync::OnceLock<usize>,
}

impl StatCache {
    pub(super) fn load(store: &Store, selection: &Selection) -> Self {
        let name = Hasher::default().field("stat cache").field(format!("{selection:?}")).finish();
        let digests = store.get_bytes(name).map(|bytes| {
            let rows = bytes.as_chunks::<ROW>().0.iter();
            rows.filter_map(|row| Some((*row.first_chunk()?, Digest(*row.last_chunk()?)))).collect()
        });
        Self { store: store.clone(), name, digests, hits: std::sync::OnceLock::new() }
    }

    pub(super) fn is_new(&self) -> bool {
        self.digests.is_none()
    }

    pub(super) fn fill(&self, entries: &[Entry]) {
        let Some(digests) = &self.digests else { return };
        let known = files(entries).filter_map(|entry| entry.digest.set(*digests.get(&identity(entry))?).ok());
        _ = self.hits.set(known.count());
    }

    pub(super) fn save(&self, entries: &[Entry], scan_start: SystemTime) {
        let settled = || files(entries).filter(|entry| entry.stat.is_settled(scan_start));
        // Rows of files that have changed since can never match again, so only something new is worth a write.
        if self.hits.get() == Some(&settled().count()) {
            return;
        }
        let mut bytes = Vec::new();
        for (entry, digest) in settled().filter_map(|entry| Some((entry, entry.digest()?))) {
            bytes.extend(identity(entry));
            bytes.extend(digest.0);
        }
        _ = self.store.put_bytes(self.name, bytes);
    }
}

fn files(entries: &[Entry]) -> impl Iterator<Item = &Entry> {
    entries.iter().filter(|entry| matches!(entry.kind, Kind::File { .. }))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::snapshot::Scan;

    /// The files that a scan would have to open, after an earlier scan that began `later` from now.
    fn unknown_after(later: Duration, between: impl FnOnce(&std::path::Path)) -> Vec<String> {
        let folder = tempfile::tempdir().unwrap();
        let (store, root) = (Store::open(&folder.path().join("cache")).unwrap(), folder.path().join("code"));
        fs::create_dir(&root).unwrap();
        ["a", "b"].iter().for_each(|name| fs::write(root.join(name), "one").unwrap());
        let mut scan = Scan::new(&store, &Selection::all(&root)).unwrap();
        scan.started += later;
        scan.finish().unwrap();
        between(&root);
        let scan = Scan::new(&store, &Selection::all(&root)).unwrap();
        scan.entries
            .iter()
            .filter(|entry| entry.digest().is_none())
            .map(|entry| entry.path.display().to_string())
            .collect()
    }

    #[test]
    fn settled_files_are_not_opened_again() {
        assert_eq!(unknown_after(SETTLING * 2, |_| {}), [""; 0]);
    }

    #[test]
    fn young_files_are_not_remembered() {
        assert_eq!(unknown_after(Duration::ZERO, |_| {}), ["a", "b"]);
    }

    #[test]
    fn an_edit_that_keeps_size_and_mtime_is_noticed() {
        let unknown = unknown_after(SETTLING * 2, |root| {
            let before = fs::metadata(root.join("b")).unwrap();
            // The injected clock does not move the file system's, which must tick.
            while Stat::of(&fs::metadata(root.join("b")).unwrap()) == Stat::of(&before) {
                fs::write(root.join("b"), "two").unwrap();
                fs::File::open(root.join("b")).unwrap().set_modified(before.modified().unwrap()).unwrap();
            }
        });
        assert_eq!(unknown, ["b"]);
    }
}
