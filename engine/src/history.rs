//! Remembers each stage's last key, to say what has changed since. No cache hit depends on it, so losing it is safe.

use std::collections::HashMap;

use parking_lot::Mutex;
use tokio::task::JoinSet;

use crate::digest::{Digest, Hasher};
use crate::key::{Key, ROW_DIGITS, StageKey};
use crate::store::Store;

/// How many changes a reason names.
const MOST_NAMED: usize = 3;

pub(crate) struct History {
    store: Store,
    scope: String,
    /// By stage id.
    last_keys: HashMap<String, Digest>,
    /// Each stores one key's rows, and on success returns its stage's id and the key's digest.
    writes: Mutex<JoinSet<Option<(String, Digest)>>>,
}

/// The name of the record that holds the rows of a stage's last key.
fn rows_record(scope: &str, id: &str) -> Digest {
    Hasher::default().field("history").field(scope).field(id).finish()
}

/// The name of the record that holds `last_keys`. No stage has an empty id.
fn keys_record(scope: &str) -> Digest {
    rows_record(scope, "")
}

impl History {
    pub(crate) fn open(store: &Store, scope: &str) -> Self {
        let last_keys = store.get(keys_record(scope)).unwrap_or_default();
        Self { store: store.clone(), scope: scope.to_owned(), last_keys, writes: Mutex::default() }
    }

    /// Why a stage with no usable result must run.
    pub(crate) fn explain(&self, id: &str, key: &Key, digest: StageKey) -> String {
        if self.last_keys.get(id) == Some(&digest.0) {
            return "its last result is no longer in the cache".to_owned();
        }
        match self.store.get_bytes(rows_record(&self.scope, id)) {
            Some(before) => difference(&before, key.rows()),
            None => "first run".to_owned(),
        }
    }

    /// Writes in the background, so that later stages do not wait.
    pub(crate) fn remember(&self, id: String, key: Key, digest: StageKey) {
        if self.last_keys.get(&id) == Some(&digest.0) {
            return;
        }
        let (store, name) = (self.store.clone(), rows_record(&self.scope, &id));
        self.writes.lock().spawn(async move {
            store.put_bytes(name, key.rows()).ok()?;
            Some((id, digest.0))
        });
    }

    pub(crate) async fn save(&self) {
        let writes = std::mem::take(&mut *self.writes.lock());
        let changed: Vec<(String, Digest)> = writes.join_all().await.into_iter().flatten().collect();
        if !changed.is_empty() {
            let mut keys = self.last_keys.clone();
            keys.extend(changed);
            _ = self.store.put(keys_record(&self.scope), &keys);
        }
    }
}

/// One part of a key. `Key::rows` describes the stored form.
struct Row<'a> {
    label: &'a [u8],
    digest: &'a [u8],
}

/// How many bytes two keys' rows have in common at each end. After an edit that is nearly all of them, and comparing
/// bytes is much faster than parsing rows.
#[derive(Clone, Copy)]
struct CommonEnds {
    start: usize,
    end: usize,
}

impl CommonEnds {
    fn of(before: &[u8], now: &[u8]) -> Self {
        const CHUNK: usize = 64;
        let forward = before.chunks_exact(CHUNK).zip(now.chunks_exact(CHUNK));
        let start = forward.take_while(|(a, b)| a == b).count() * CHUNK;
        let backward = before[start..].rchunks_exact(CHUNK).zip(now[start..].rchunks_exact(CHUNK));
        Self { start, end: backward.take_while(|(a, b)| a == b).count() * CHUNK }
    }

    /// The rows that do not lie wholly in a common end.
    fn rows_between(self, rows: &[u8]) -> Vec<Row<'_>> {
        let is_separator = |byte: &u8| *byte == 0;
        let first = rows[..self.start].iter().rposition(is_separator).map_or(0, |separator| separator + 1);
        let common_from = rows.len() - self.end;
        let last = rows[common_from..].iter().position(is_separator).map_or(rows.len(), |rest| common_from + rest);
        let parts = rows[first..last].split(is_separator).filter_map(|row| row.split_at_checked(ROW_DIGITS));
        parts.map(|(digest, label)| Row { label, digest }).collect()
    }
}

struct Change<'a> {
    label: &'a [u8],
    verb: &'static str,
}

/// Says how two keys' rows differ.
fn difference(before: &[u8], now: &[u8]) -> String {
    let common = CommonEnds::of(before, now);
    let (before, now) = (common.rows_between(before), common.rows_between(now));
    let mut unmatched: HashMap<&[u8], &[u8]> = before.iter().map(|row| (row.label, row.digest)).collect();
    let mut changes = Vec::new();
    for Row { label, digest } in now {
        match unmatched.remove(label) {
            Some(old_digest) if old_digest == digest => {}
            Some(_) => changes.push(Change { label, verb: "changed" }),
            None => changes.push(Change { label, verb: "added" }),
        }
    }
    for row in before.iter().filter(|row| unmatched.contains_key(row.label)) {
        changes.push(Change { label: row.label, verb: "removed" });
    }
    // Folders are named only if nothing else has changed.
    let is_folder = |change: &Change| change.label.ends_with(b"/");
    if !changes.iter().all(is_folder) {
        changes.retain(|change| !is_folder(change));
    }
    let describe = |change: &Change| format!("{} {}", String::from_utf8_lossy(change.label), change.verb);
    let named = changes.iter().take(MOST_NAMED).map(describe).collect::<Vec<_>>().join(", ");
    match changes.len() {
        0 => "its inputs changed".to_owned(),
        1..=MOST_NAMED => named,
        count => format!("{named} and {} more", count - MOST_NAMED),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rows(files: impl Iterator<Item = (usize, u64)>) -> Vec<u8> {
        files.flat_map(|(number, digest)| format!("{digest:016x}file{number}\0").into_bytes()).collect()
    }

    #[test]
    fn a_change_at_any_place_is_the_only_one_named() {
        let all = || (0..100).map(|number| (number, 7));
        for place in 0..100 {
            let edited = rows(all().map(|(number, digest)| (number, digest + u64::from(number == place))));
            let fewer = rows(all().filter(|(number, _)| *number != place));
            assert_eq!(difference(&rows(all()), &edited), format!("file{place} changed"));
            assert_eq!(difference(&rows(all()), &fewer), format!("file{place} removed"));
            assert_eq!(difference(&fewer, &rows(all())), format!("file{place} added"));
        }
    }
}
