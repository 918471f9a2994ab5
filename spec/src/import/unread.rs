//! Reads a manifest's maps so that every key is either taken or reported.

use crate::problem::{Problem, Span};
use crate::yaml::{Entry, Node};

#[derive(Default)]
pub(super) struct Notes(pub Vec<Problem>);

impl Notes {
    pub(super) fn add(&mut self, span: Span, message: impl Into<String>, hint: &str) {
        self.0.push(Problem::at(span, message, hint));
    }
}

/// The entries of one map that have not been taken yet.
pub(super) struct UnreadKeys<'a>(Vec<&'a Entry>);

impl<'a> UnreadKeys<'a> {
    pub(super) fn new(node: &'a Node) -> Self {
        Self(node.entries().iter().filter(|entry| !entry.node.is_null()).collect())
    }

    pub(super) fn take(&mut self, key: &str) -> Option<&'a Node> {
        let position = self.0.iter().position(|entry| entry.key == key)?;
        Some(&self.0.remove(position).node)
    }

    pub(super) fn text(&mut self, key: &str) -> Option<&'a str> {
        self.take(key)?.text()
    }

    pub(super) fn count(&mut self, key: &str) -> Result<Option<u32>, Problem> {
        let Some(node) = self.take(key) else { return Ok(None) };
        match node.text().map(str::parse) {
            Some(Ok(count)) => Ok(Some(count)),
            _ => Err(Problem::at(node.span, format!("`{key}` is not a whole number"), "write one, such as 2")),
        }
    }

    pub(super) fn items(&mut self, key: &str) -> &'a [Node] {
        self.take(key).map_or(&[], Node::items)
    }

    /// For keys whose meaning is kept without them.
    pub(super) fn skip(&mut self, keys: &[&str]) {
        self.0.retain(|entry| !keys.contains(&entry.key.as_str()));
    }

    pub(super) fn rest(self) -> Vec<&'a Entry> {
        self.0
    }

    pub(super) fn report_rest(self, notes: &mut Notes) {
        for entry in self.0 {
            let hint = "if the ranks need it, add it to a role's `labels`, `annotations` or `pod`";
            notes.add(entry.key_span, format!("`{}` does not carry over", entry.key), hint);
        }
    }
}
