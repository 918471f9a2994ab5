//! Reads a map whose entries are merged by key into an earlier one.

use super::reader::Reader;
use crate::values::Fault;
use crate::yaml::Node;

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
        if entry.node.is_null() && entry.key.contains([':', '=']) {
            let message = format!("`{}` is a key with no value", entry.key);
            reader.fault(entry.key_span, message, "write `key: value`, with a space after the colon");
        } else if let Some(key) = reader.check(entry.key_span, key(&entry.key)) {
            let value = if entry.node.is_null() { None } else { value(reader, &key, &entry.node) };
            changes.push((key, value));
        }
    }
    changes
}
