//! Remembers each stage's last key, to say what has changed since. It explains and never decides, so losing it is safe.

use std::collections::HashMap;
use std::sync::Mutex;

use crate::digest::{Digest, Hasher};
use crate::key::{Key, ROW_DIGITS, StageKey};
use crate::store::Store;

pub(crate) struct History {
    store: Store,
    scope: String,
    last: HashMap<String, Digest>,
    changed: Mutex<Vec<(String, Digest)>>,
}

impl History {
    pub(crate) fn open(store: &Store, scope: &str) -> Self {
        let last = store.get(Self::name(scope, "")).unwrap_or_default();
        Self { store: store.clone(), scope: scope.to_owned(), last, changed: Mutex::default() }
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
            Some(before) => difference(&before, &key.rows()),
            None => "first run".to_owned(),
        }
    }

    pub(crate) fn note(&self, id: &str, key: &Key, digest: StageKey) {
        if self.last.get(id) != Some(&digest.0) && self.store.put_bytes(Self::name(&self.scope, id), key.rows()).is_ok()
        {
            self.changed.lock().unwrap_or_else(|poison| poison.into_inner()).push((id.to_owned(), digest.0));
        }
    }

    pub(crate) fn save(&self) {
        let changed = std::mem::take(&mut *self.changed.lock().unwrap_or_else(|poison| poison.into_inner()));
        if !changed.is_empty() {
            let mut last = self.last.clone();
            last.extend(changed);
            _ = self.store.put(Self::name(&self.scope, ""), &last);
        }
    }
}

/// The labels and digits of the rows between those that both lists begin and end with, which are most.
fn differing<'a>(own: &'a [u8], other: &[u8]) -> Vec<(String, &'a [u8])> {
    let start = own.iter().zip(other).take_while(|(a, b)| a == b).count();
    let same_end = own[start..].iter().rev().zip(other[start..].iter().rev()).take_while(|(a, b)| a == b).count();
    let row_start = own[..start].iter().rposition(|byte| *byte == 0).map_or(0, |end| end + 1);
    let end = own.len() - same_end;
    let row_end = own[end..].iter().position(|byte| *byte == 0).map_or(own.len(), |rest| end + rest);
    let rows = own[row_start..row_end].split(|byte| *byte == 0).filter_map(|row| row.split_at_checked(ROW_DIGITS));
    rows.map(|(digits, label)| (String::from_utf8_lossy(label).into_owned(), digits)).collect()
}

fn difference(before: &[u8], now: &[u8]) -> String {
    const SHOWN: usize = 3;
    let (before, now) = (&differing(before, now), &differing(now, before));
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
