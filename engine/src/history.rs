//! Remembers each stage's last key, to say what has changed since. It explains and never decides, so losing it is safe.

use std::collections::HashMap;

use parking_lot::Mutex;
use tokio::task::JoinSet;

use crate::digest::{Digest, Hasher};
use crate::key::{Key, ROW_DIGITS, StageKey};
use crate::store::Store;

pub(crate) struct History {
    store: Store,
    scope: String,
    last: HashMap<String, Digest>,
    /// Each gives its stage's id and key, once the key's rows are stored.
    writes: Mutex<JoinSet<Option<(String, Digest)>>>,
}

impl History {
    pub(crate) fn open(store: &Store, scope: &str) -> Self {
        let last = store.get(Self::name(scope, "")).unwrap_or_default();
        Self { store: store.clone(), scope: scope.to_owned(), last, writes: Mutex::default() }
    }

    fn name(scope: &str, id: &str) -> Digest {
        Hasher::default().field("history").field(scope).field(id).finish()
    }

    /// Why a stage with no usable result must run.
    pub(crate) fn explain(&self, id: &str, key: &Key, digest: StageKey) -> String {
        if self.last.get(id) == Some(&digest.0) {
            return "its last result is no longer in the cache".to_owned();
        }
        match self.store.get_bytes(Self::name(&self.scope, id)) {
            Some(before) => difference(&before, key.rows()),
            None => "first run".to_owned(),
        }
    }

    /// Later stages do not wait for the write.
    pub(crate) fn note(&self, id: String, key: Key, digest: StageKey) {
        if self.last.get(&id) != Some(&digest.0) {
            let (store, name) = (self.store.clone(), Self::name(&self.scope, &id));
            self.writes.lock().spawn(async move { store.put_bytes(name, key.rows()).ok().map(|()| (id, digest.0)) });
        }
    }

    pub(crate) async fn save(&self) {
        let writes = std::mem::take(&mut *self.writes.lock());
        let changed: Vec<(String, Digest)> = writes.join_all().await.into_iter().flatten().collect();
        if !changed.is_empty() {
            let mut last = self.last.clone();
            last.extend(changed);
            _ = self.store.put(Self::name(&self.scope, ""), &last);
        }
    }
}

/// How many bytes two lists have alike at their start, and then at their end, to within a chunk.
fn alike(before: &[u8], now: &[u8]) -> (usize, usize) {
    const CHUNK: usize = 64;
    let count = |pairs: &mut dyn Iterator<Item = (&[u8], &[u8])>| pairs.take_while(|(a, b)| a == b).count() * CHUNK;
    let start = count(&mut before.chunks_exact(CHUNK).zip(now.chunks_exact(CHUNK)));
    (start, count(&mut before[start..].rchunks_exact(CHUNK).zip(now[start..].rchunks_exact(CHUNK))))
}

/// The labels and digits of the rows between those that both lists begin and end with, which are most.
fn differing(own: &[u8], (start, same_end): (usize, usize)) -> Vec<(String, &[u8])> {
    let row_start = own[..start].iter().rposition(|byte| *byte == 0).map_or(0, |end| end + 1);
    let end = own.len() - same_end;
    let row_end = own[end..].iter().position(|byte| *byte == 0).map_or(own.len(), |rest| end + rest);
    let rows = own[row_start..row_end].split(|byte| *byte == 0).filter_map(|row| row.split_at_checked(ROW_DIGITS));
    rows.map(|(digits, label)| (String::from_utf8_lossy(label).into_owned(), digits)).collect()
}

fn difference(before: &[u8], now: &[u8]) -> String {
    const SHOWN: usize = 3;
    let alike = alike(before, now);
    let (before, now) = (&differing(before, alike), &differing(now, alike));
    let mut old: HashMap<&str, &[u8]> = before.iter().map(|(label, digest)| (label.as_str(), *digest)).collect();
    let mut changes = Vec::new();
    for (label, digest) in now {
        match old.remove(label.as_str()) {
            Some(known) if known == *digest => {}
            Some(_) => changes.push((label, "changed")),
            None => changes.push((label, "added")),
        }
    }
    changes.extend(
        before.iter().filter(|(label, _)| old.contains_key(label.as_str())).map(|(label, _)| (label, "removed")),
    );
    // A folder is worth naming only where no file says more.
    if changes.iter().any(|(label, _)| !label.ends_with('/')) {
        changes.retain(|(label, _)| !label.ends_with('/'));
    }
    let shown: Vec<String> = changes.iter().take(SHOWN).map(|(label, verb)| format!("{label} {verb}")).collect();
    match changes.len() {
        0 => "its inputs changed".to_owned(),
        1..=SHOWN => shown.join(", "),
        all => format!("{} and {} more", shown.join(", "), all - SHOWN),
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
