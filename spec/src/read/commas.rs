//! Inside `{ }` and `[ ]`, YAML ends a value at any comma. This finds values that were cut short by one.

use crate::limits;
use crate::problem::{Problem, Span};
use crate::yaml::{Entry, Node, Value};

/// Each is at what follows the comma.
pub(super) fn cut_values(document: &Node, text: &str) -> Vec<Problem> {
    let mut found = Vec::new();
    search(document, "", text, &mut found);
    found
}

/// `key` is the one whose value the node is.
fn search(node: &Node, key: &str, text: &str, found: &mut Vec<Problem>) {
    if key == "command" {
        found.extend(cut_word(node.items()));
    }
    for item in node.items() {
        search(item, "", text, found);
    }
    let mut last_value: Option<&Entry> = None;
    let mut last_end = 0;
    for entry in node.entries() {
        if found.len() >= limits::PROBLEMS {
            return;
        }
        if has_colon(entry, text) {
            last_value = Some(entry).filter(|entry| is_unquoted_text(&entry.node));
            last_end = entry.node.span.end;
            search(&entry.node, &entry.key, text, found);
            continue;
        }
        // After a space, this may be a param with no default, or a mistyped `key=value`.
        let has_other_reading = key == "params" || entry.key.contains('=');
        let touches = last_end + 1 == entry.key_span.start;
        if let Some(cut) = last_value.filter(|_| !entry.key.contains(':') && (touches || !has_other_reading)) {
            let message = format!("the comma ends the value of `{}`, so `{}` is not part of it", cut.key, entry.key);
            found.push(Problem::at(entry.key_span, message, "put the whole value in quotes"));
        }
        last_end = entry.key_span.end;
    }
}

fn has_colon(entry: &Entry, text: &str) -> bool {
    !entry.node.is_null() || text.get(entry.key_span.end..).is_none_or(|rest| rest.trim_start().starts_with(':'))
}

fn is_unquoted_text(node: &Node) -> bool {
    matches!(node.value, Value::Scalar { plain: true, .. }) && !node.is_null()
}

/// As in `[train, --gpus=0,1]`, where the other commas have a space after them.
fn cut_word(words: &[Node]) -> Option<Problem> {
    let touch = |pair: &&[Node]| pair[0].span.end + 1 == pair[1].span.start;
    if words.windows(2).all(|pair| touch(&pair)) {
        return None;
    }
    for pair in words.windows(2).filter(touch).filter(|pair| pair.iter().all(is_unquoted_text)) {
        let (first, second) = (pair[0].text()?, pair[1].text()?);
        let is_between_digits =
            first.ends_with(|c: char| c.is_ascii_digit()) && second.starts_with(|c: char| c.is_ascii_digit());
        if is_between_digits || (first.contains('=') && !second.starts_with('-')) {
            return Some(Problem::at(
                Span { start: pair[0].span.start, end: pair[1].span.end },
                "these are two words, since the comma ends the first",
                "put one word in quotes, or put a space after the comma",
            ));
        }
    }
    None
}
