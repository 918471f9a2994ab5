//! Changes a manifest's nodes as Kubernetes' strategic merge does. Each node keeps its place in the file.

use crate::problem::Span;
use crate::yaml::{Entry, Node, Value};

/// Maps merge by key, and the lists of a pod that have a merge key by that. Anything else is replaced.
pub(super) fn merge(target: &mut Node, key: &str, patch: &Node) {
    if patch.is_null() {
        return;
    }
    let old = child(target, key);
    match (&mut old.value, &patch.value, merge_key(key)) {
        (Value::Map(_), Value::Map(entries), _) => merge_entries(old, entries),
        (Value::List(items), Value::List(patches), Some(merge_key)) => {
            for patch in patches {
                let name = patch.get(merge_key).and_then(Node::text);
                match items.iter_mut().find(|item| item.get(merge_key).and_then(Node::text) == name) {
                    // A variable or a volume has one source, so two cannot be mixed.
                    Some(item) if matches!(key, "env" | "volumes") => *item = patch.clone(),
                    Some(item) => merge_entries(item, patch.entries()),
                    None => items.push(patch.clone()),
                }
            }
        }
        _ => *old = patch.clone(),
    }
}

pub(super) fn merge_entries<'a>(target: &mut Node, entries: impl IntoIterator<Item = &'a Entry>) {
    for entry in entries {
        merge(target, &entry.key, &entry.node);
    }
}

fn merge_key(list: &str) -> Option<&'static str> {
    match list {
        "containers" | "initContainers" | "env" | "volumes" | "imagePullSecrets" => Some("name"),
        "volumeMounts" => Some("mountPath"),
        _ => None,
    }
}

/// The node under `key`, which is null if it was not there.
pub(super) fn child<'a>(parent: &'a mut Node, key: &str) -> &'a mut Node {
    if !matches!(parent.value, Value::Map(_)) {
        parent.value = Value::Map(Vec::new());
    }
    let Value::Map(entries) = &mut parent.value else { unreachable!("it has just been made a map") };
    let position = entries.iter().position(|entry| entry.key == key).unwrap_or(entries.len());
    if position == entries.len() {
        let node = Node { span: parent.span, value: Value::Scalar { text: String::new(), plain: true } };
        entries.push(Entry { key: key.to_owned(), key_span: parent.span, node });
    }
    &mut entries[position].node
}

pub(super) fn append(target: &mut Node, key: &str, item: Node) {
    let list = child(target, key);
    match &mut list.value {
        Value::List(items) => items.push(item),
        _ => *list = list_of(item),
    }
}

pub(super) fn text(span: Span, text: &str) -> Node {
    Node { span, value: Value::Scalar { text: text.to_owned(), plain: false } }
}

pub(super) fn list_of(item: Node) -> Node {
    Node { span: item.span, value: Value::List(vec![item]) }
}

pub(super) fn map_of(span: Span, pairs: Vec<(&str, Node)>) -> Node {
    let entries = pairs.into_iter().map(|(key, node)| Entry { key: key.to_owned(), key_span: node.span, node });
    Node { span, value: Value::Map(entries.collect()) }
}
