//! Reads a map whose entries are merged by key into an earlier one.

use super::reader::Reader;
use crate::values::Fault;
use crate::yaml::{Entry, Node};

/// A `None` removes the key.
pub(super) type Merge<T> = Vec<(String, Option<T>)>;

pub(super) fn merge<T>(
    reader: &mut Reader,
    node: Option<&Node>,
    key: fn(&str) -> Result<String, Fault>,
    value: impl Fn(&mut Reader, &str, &Node) -> Option<T>,
) -> Merge<T> {
    let mut changes = Vec::new();
    for entry in reader.entries(node) {
        if let Some(key) = reader.check(entry.key_span, check_has_value(entry).and_then(|()| key(&entry.key))) {
            let value = if entry.node.is_null() { None } else { value(reader, &key, &entry.node) };
            changes.push((key, value));
        }
    }
    changes
}

/// YAML reads `{lr:0.1}` and `{lr=0.1}` as one key.
pub(super) fn check_has_value(entry: &Entry) -> Result<(), Fault> {
    if entry.node.is_null() && entry.key.contains([':', '=']) {
        let message = format!("`{}` is a key with no value", entry.key);
        return Err(Fault::new(message, "write `key: value`, with a space after the colon"));
    }
    Ok(())
}
