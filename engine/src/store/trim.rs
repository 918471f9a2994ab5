//! Trims the store, least recently used first. What a running process holds is left alone.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::{AREAS, Lock, Store};
use crate::disk::{disk_usage, remove_all};

#[derive(Debug, Default)]
pub struct Trimmed {
    pub bytes: u64,
    pub kept_bytes: u64,
}

impl Store {
    /// Removes what was last used longer ago than `age`, then more until at most `size` bytes are left.
    /// A read-only store only counts.
    pub fn trim(&self, age: Duration, size: u64) -> Trimmed {
        let mut items: Vec<(SystemTime, &str, PathBuf, u64)> = Vec::new();
        for area in AREAS {
            for entry in fs::read_dir(self.root.join(area)).into_iter().flatten().flatten() {
                let used = entry.metadata().and_then(|metadata| metadata.modified()).unwrap_or(SystemTime::UNIX_EPOCH);
                items.push((used, area, entry.path(), disk_usage(&entry.path())));
            }
        }
        items.sort_by_key(|(used, area, ..)| (*area != "tmp", *used));
        let mut trimmed = Trimmed { kept_bytes: items.iter().map(|item| item.3).sum(), ..Trimmed::default() };
        for (used, area, path, bytes) in items {
            let is_leftover = matches!(area, "tmp" | "locks");
            if !is_leftover && trimmed.kept_bytes <= size && used.elapsed().unwrap_or_default() < age {
                continue;
            }
            if self.read_only || self.remove_unused(area, &path) {
                trimmed.bytes += bytes;
                trimmed.kept_bytes -= bytes;
            }
        }
        trimmed
    }

    fn remove_unused(&self, area: &str, path: &Path) -> bool {
        let lock = match (area, path.file_name()) {
            ("work", Some(name)) => Lock::exclusive(&self.root.join("locks").join(name), false).ok().flatten(),
            _ => Lock::unused(path),
        };
        lock.is_some_and(|_held| discard(self, path))
    }
}

/// Moves a folder away before deleting it, so that a crash cannot leave half of it under its name.
pub(super) fn discard(store: &Store, path: &Path) -> bool {
    if fs::remove_file(path).is_ok() {
        return true;
    }
    // With a full disk there is no room to move it to, and room is what is wanted.
    let bin = store.new_folder().ok();
    let moved = bin.as_ref().map(|bin| bin.path().join("discarded")).filter(|moved| fs::rename(path, moved).is_ok());
    remove_all(moved.as_deref().unwrap_or(path)).is_ok()
}
