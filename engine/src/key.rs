//! A stage's key: a list of labelled parts. They give its digest, and also the reason why the stage runs.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use crate::digest::{Digest, Hasher};
use crate::snapshot::{Entry, EntryKind, Tree};

/// How many hex digits of a part's digest its row has.
pub(crate) const ROW_DIGITS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StageKey(pub Digest);

impl fmt::Display for StageKey {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}

/// Only digests are kept, so no value reaches the disk through a key.
pub struct Key {
    values: Vec<(String, Digest)>,
    /// The positions in `values` of those that `fingerprint` leaves out.
    not_in_fingerprint: Vec<usize>,
    trees: Vec<(PathBuf, Arc<Tree>)>,
    rows: OnceLock<Vec<u8>>,
}

impl Key {
    pub(crate) fn new(kind: &str, revision: u32) -> Self {
        let identity = Hasher::default().field(kind).field(revision.to_le_bytes()).finish();
        Self {
            values: vec![("Podwright's version".to_owned(), identity)],
            not_in_fingerprint: vec![0],
            trees: Vec::new(),
            rows: OnceLock::new(),
        }
    }

    /// `label` is the subject of a sentence such as "the toolchain changed".
    pub fn add(&mut self, label: impl Into<String>, value: impl AsRef<[u8]>) {
        self.values.push((label.into(), Digest::of(value)));
    }

    /// Adds a part that changes with an upgrade, and not with anything that the user asked for.
    pub fn add_version(&mut self, label: impl Into<String>, value: impl AsRef<[u8]>) {
        self.not_in_fingerprint.push(self.values.len());
        self.add(label, value);
    }

    pub fn add_list(&mut self, label: impl Into<String>, values: impl IntoIterator<Item = impl AsRef<[u8]>>) {
        let mut hasher = Hasher::default();
        let mut values = values.into_iter().peekable();
        if values.peek().is_none() {
            self.not_in_fingerprint.push(self.values.len());
        }
        for value in values {
            hasher.field(value);
        }
        self.values.push((label.into(), hasher.finish()));
    }

    /// Adds every file, labelled with its path below `prefix`.
    pub fn add_tree(&mut self, prefix: &Path, tree: &Arc<Tree>) {
        self.trees.push((prefix.to_owned(), Arc::clone(tree)));
    }

    /// A digest of the parts so far that are not files.
    pub fn settings_digest(&self) -> Digest {
        let mut hasher = Hasher::default();
        for (label, digest) in &self.values {
            hasher.field(label).field(digest.0);
        }
        hasher.finish()
    }

    /// A digest of all parts but the versions. It leaves out empty lists too, so a new setting that is unset keeps it.
    /// Runs record it, so rewording the label of a builder's part makes a live run unrecognisable after an upgrade.
    pub fn fingerprint(&self) -> Digest {
        let mut hasher = Hasher::default();
        for (position, (label, digest)) in self.values.iter().enumerate() {
            if !self.not_in_fingerprint.contains(&position) {
                hasher.field(label).field(digest.0);
            }
        }
        for (prefix, tree) in &self.trees {
            hasher.field(prefix.as_os_str().as_encoded_bytes()).field(tree.digest().0);
        }
        hasher.finish()
    }

    pub(crate) fn digest(&self) -> StageKey {
        let mut hasher = Hasher::default();
        hasher.field(self.settings_digest().0);
        for (prefix, tree) in &self.trees {
            hasher.field(prefix.as_os_str().as_encoded_bytes()).field(tree.digest().0);
        }
        StageKey(hasher.finish())
    }

    /// A row for each part: 16 hex digits of its digest, its label, and a NUL.
    pub(crate) fn rows(&self) -> &[u8] {
        self.rows.get_or_init(|| self.write_rows())
    }

    fn write_rows(&self) -> Vec<u8> {
        const USUAL_ROW_SIZE: usize = 96;
        let entry_count: usize = self.trees.iter().map(|(_, tree)| tree.entries().len()).sum();
        let mut rows = Vec::with_capacity(entry_count * USUAL_ROW_SIZE);
        for (label, digest) in &self.values {
            push_row(&mut rows, digest.prefix(), &[label.as_bytes()]);
        }
        for (prefix, tree) in &self.trees {
            // This adds a slash, unless the prefix is empty.
            let prefix = prefix.join("");
            for entry in tree.entries() {
                let slash: &[u8] = if entry.is_folder() { b"/" } else { b"" };
                let label = [prefix.as_os_str().as_encoded_bytes(), entry.path.as_os_str().as_encoded_bytes(), slash];
                push_row(&mut rows, short_digest(entry), &label);
            }
        }
        rows
    }
}

fn push_row(rows: &mut Vec<u8>, digest: u64, label_parts: &[&[u8]]) {
    let mut digits = [0; ROW_DIGITS];
    _ = hex::encode_to_slice(digest.to_be_bytes(), &mut digits);
    rows.extend_from_slice(&digits);
    for part in label_parts {
        rows.extend_from_slice(part);
    }
    rows.push(0);
}

/// Enough to tell that an entry has changed.
fn short_digest(entry: &Entry) -> u64 {
    match &entry.kind {
        EntryKind::Folder => 0,
        EntryKind::Link(target) => Digest::of(target.as_os_str().as_encoded_bytes()).prefix(),
        EntryKind::File { executable, .. } => entry.digest().map_or(0, Digest::prefix) ^ u64::from(*executable),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_upgrade_changes_the_key_and_not_its_fingerprint() {
        let key = |revision: u32, tool: &str, command: &str| {
            let mut key = Key::new("build", revision);
            key.add_version("the tool's version", tool);
            key.add("the command", command);
            key
        };
        let (released, mut upgraded) = (key(1, "1.0", "make"), key(2, "2.0", "make"));
        upgraded.add_list("a new setting", [""; 0]);
        assert_ne!(upgraded.digest(), released.digest());
        assert_eq!(upgraded.fingerprint(), released.fingerprint());
        upgraded.add("a variable that is set to nothing", "");
        assert_ne!(upgraded.fingerprint(), released.fingerprint());
        assert_ne!(key(1, "1.0", "make all").fingerprint(), released.fingerprint());
    }
}
