//! Remembers file digests between runs. Forgetting one is always safe.

use std::collections::HashMap;
use std::path::Path;
use std::time::{Duration, SystemTime};

use rayon::prelude::*;
use rustix::fs::FileType;

use super::{Entry, Selection};
use crate::digest::{Digest, Hasher};
use crate::store::Store;

/// The age from which a file is remembered. Longer than the coarsest clock of a file system in use, FAT's two seconds.
const SETTLING: Duration = Duration::from_millis(2500);

/// What shows that a file has changed, without reading it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stat {
    device: u64,
    inode: u64,
    pub(super) size: u64,
    mode: rustix::fs::RawMode,
    modified_nanos: i64,
    changed_nanos: i64,
}

impl Stat {
    #[allow(clippy::unnecessary_cast, reason = "the fields' types differ between systems")]
    pub(super) fn of(stat: &rustix::fs::Stat) -> Self {
        let nanos = |seconds: i64, nanos: i64| seconds.saturating_mul(1_000_000_000).saturating_add(nanos);
        Self {
            device: stat.st_dev as u64,
            inode: stat.st_ino as u64,
            size: stat.st_size as u64,
            mode: stat.st_mode as _,
            modified_nanos: nanos(stat.st_mtime as i64, stat.st_mtime_nsec as i64),
            changed_nanos: nanos(stat.st_ctime as i64, stat.st_ctime_nsec as i64),
        }
    }

    /// `None` if nothing can be found there. A link is not followed.
    pub fn of_path(path: &Path) -> Option<Self> {
        rustix::fs::lstat(path).ok().map(|stat| Self::of(&stat))
    }

    pub fn is_folder(&self) -> bool {
        self.file_type() == FileType::Directory
    }

    pub fn modified(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_nanos(self.modified_nanos.max(0).unsigned_abs())
    }

    pub(super) fn file_type(&self) -> FileType {
        FileType::from_raw_mode(self.mode)
    }

    pub(super) fn is_executable(&self) -> bool {
        self.mode & 0o100 != 0
    }

    /// `None` for a file that was young at this time: a write in the same clock tick would leave its stat unchanged.
    pub fn if_settled_at(self, time: SystemTime) -> Option<Self> {
        let limit = (time - SETTLING).duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        (i128::from(self.modified_nanos.max(self.changed_nanos)) < limit.as_nanos() as i128).then_some(self)
    }
}

/// A hash of a file's path and its whole stat.
type Identity = [u8; 16];
/// The stored form is rows of an identity and a digest.
const ROW: usize = size_of::<Identity>() + size_of::<Digest>();

fn identity(entry: &Entry) -> Identity {
    let Stat { device, inode, size, mode, modified_nanos, changed_nanos } = entry.stat;
    let fields = [device, inode, size, mode.into(), modified_nanos as u64, changed_nanos as u64].map(u64::to_le_bytes);
    let digest =
        Hasher::default().field(fields.as_flattened()).field(entry.path.as_os_str().as_encoded_bytes()).finish();
    digest.0.first_chunk().copied().unwrap_or_default()
}

pub(super) struct StatCache {
    store: Store,
    name: Digest,
    /// `None` if nothing was stored.
    digests: Option<HashMap<Identity, Digest>>,
    /// One for each entry given to `fill`; `None` for what is not a file.
    identities: Vec<Option<Identity>>,
    hits: usize,
}

impl StatCache {
    pub(super) fn load(store: &Store, selection: &Selection) -> Self {
        let name = record_name(selection);
        let digests = store.get_bytes(name).map(|bytes| {
            let rows = bytes.as_chunks::<ROW>().0;
            let mut digests = HashMap::with_capacity(rows.len());
            digests.extend(rows.iter().filter_map(|row| Some((*row.first_chunk()?, Digest(*row.last_chunk()?)))));
            digests
        });
        Self { store: store.clone(), name, digests, identities: Vec::new(), hits: 0 }
    }

    pub(super) fn exists(store: &Store, selection: &Selection) -> bool {
        store.has_unchecked(record_name(selection))
    }

    /// Gives each entry its remembered digest, if it has one.
    pub(super) fn fill(&mut self, entries: &[Entry]) {
        let fill_one = |entry: &Entry| {
            if !entry.is_file() {
                return None;
            }
            let identity = identity(entry);
            if let Some(digest) = self.digests.as_ref().and_then(|digests| digests.get(&identity)) {
                _ = entry.digest.set(*digest);
            }
            Some(identity)
        };
        self.identities = entries.par_iter().with_min_len(1024).map(fill_one).collect();
        self.hits = entries.iter().filter(|entry| entry.digest().is_some()).count();
    }

    /// `entries` are those that were given to `fill`.
    pub(super) fn save(&self, entries: &[Entry], scan_start: SystemTime) {
        let is_settled = |entry: &Entry| entry.stat.if_settled_at(scan_start).is_some();
        let settled = || {
            let files = entries.iter().zip(&self.identities).filter(|(entry, _)| is_settled(entry));
            files.filter_map(|(entry, identity)| identity.zip(entry.digest()))
        };
        let count = settled().count();
        // Rows of files that have changed can never match again, so only a new row is worth a write.
        if count == self.hits && self.digests.is_some() {
            return;
        }
        let mut bytes = Vec::with_capacity(count * ROW);
        for (identity, digest) in settled() {
            bytes.extend_from_slice(&identity);
            bytes.extend_from_slice(&digest.0);
        }
        _ = self.store.put_bytes(self.name, &bytes);
    }
}

fn record_name(selection: &Selection) -> Digest {
    Hasher::default().field("stat cache").field(selection.digest().0).finish()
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
        fs::write(root.join("a"), "one").unwrap();
        fs::write(root.join("b"), "one").unwrap();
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
            let stat = || Stat::of(&rustix::fs::stat(root.join("b")).unwrap());
            let (before, modified) = (stat(), fs::metadata(root.join("b")).unwrap().modified().unwrap());
            // The injected clock does not move the file system's, which must tick.
            while stat() == before {
                fs::write(root.join("b"), "two").unwrap();
                fs::File::open(root.join("b")).unwrap().set_modified(modified).unwrap();
            }
        });
        assert_eq!(unknown, ["b"]);
    }
}
