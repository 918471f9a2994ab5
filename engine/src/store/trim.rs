//! Trims the store, least recently used first. What a running process holds is left alone.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::{Area, Lock, Store};
use crate::disk::{disk_usage, remove_all};

#[derive(Debug, Default)]
pub struct Trimmed {
    /// What was removed.
    pub bytes: u64,
    pub kept_bytes: u64,
}

struct Item {
    area: Area,
    path: PathBuf,
    last_used: SystemTime,
    bytes: u64,
}

impl Store {
    /// Removes what was last used longer ago than `age`, then more until at most `size` bytes are left.
    /// A read-only store only counts.
    pub fn trim(&self, age: Duration, size: u64) -> Trimmed {
        let mut items = self.items();
        items.sort_by_key(|item| (item.area != Area::Temporary, item.last_used));
        let mut trimmed = Trimmed { bytes: 0, kept_bytes: items.iter().map(|item| item.bytes).sum() };
        for item in items {
            let is_useless_unless_held = matches!(item.area, Area::Temporary | Area::Locks);
            let is_old = item.last_used.elapsed().unwrap_or_default() >= age;
            let should_go = is_useless_unless_held || is_old || trimmed.kept_bytes > size;
            if should_go && (self.read_only || self.remove_unless_held(&item)) {
                trimmed.bytes += item.bytes;
                trimmed.kept_bytes -= item.bytes;
            }
        }
        trimmed
    }

    fn items(&self) -> Vec<Item> {
        let mut items = Vec::new();
        for area in Area::ALL {
            let Ok(listing) = fs::read_dir(self.root.join(area.name())) else { continue };
            for entry in listing.flatten() {
                let path = entry.path();
                let modified = entry.metadata().and_then(|metadata| metadata.modified());
                let last_used = modified.unwrap_or(SystemTime::UNIX_EPOCH);
                items.push(Item { area, bytes: disk_usage(&path), path, last_used });
            }
        }
        items
    }

    fn remove_unless_held(&self, item: &Item) -> bool {
        let lock = match item.path.file_name() {
            // A work folder is held through the lock of the same name.
            Some(name) if item.area == Area::Work => {
                Lock::try_exclusive(&self.root.join(Area::Locks.name()).join(name)).ok().flatten()
            }
            _ => Lock::unused(&item.path),
        };
        lock.is_some_and(|_held| self.discard(&item.path))
    }

    /// Moves a folder away before deleting it, so that a crash cannot leave half of it under its name.
    pub(super) fn discard(&self, path: &Path) -> bool {
        if fs::remove_file(path).is_ok() {
            return true;
        }
        if let Ok(temporary) = self.new_folder() {
            let moved = temporary.path().join("discarded");
            if fs::rename(path, &moved).is_ok() {
                return remove_all(&moved).is_ok();
            }
        }
        // The move fails on a full disk, which is when trimming matters most.
        remove_all(path).is_ok()
    }
}
