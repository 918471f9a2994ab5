//! Slips in a matrix that are valid YAML, and that would sweep something else than was meant.

use std::collections::{BTreeSet, HashSet};

use crate::cell::Matrix;
use crate::problem::{Problem, Span};
use crate::schema;
use crate::suggestions::normalise;
use crate::values::Fault;
use crate::yaml::Node;

/// The commas of Chinese and Japanese keyboards, at which YAML does not split a list.
const WIDE_COMMAS: [char; 2] = ['，', '、'];
pub(super) const CURLY_QUOTES: [char; 5] = ['“', '”', '„', '‘', '’'];

fn is_separator(c: char) -> bool {
    c.is_whitespace() || matches!(c, ',' | ';' | '|') || WIDE_COMMAS.contains(&c)
}

/// As `0.1 0.01`, which has lost its comma.
pub(super) fn is_several_numbers(text: &str) -> bool {
    let words: Vec<&str> = text.split(is_separator).filter(|word| !word.is_empty()).collect();
    words.len() > 1 && words.iter().all(|word| word.parse::<f64>().is_ok())
}

/// As `1-5`, `1..5` or `range(5)`.
pub(super) fn is_range(text: &str) -> bool {
    // A month, as `2024-01`, does not rise.
    let rises = |(from, to): (&str, &str)| matches!((from.parse::<u64>(), to.parse()), (Ok(from), Ok(to)) if from < to);
    let has_bounds = |sign: &&str| text.split_once(sign).is_some_and(rises);
    text.starts_with("range(") || ["-", "..", "..."].iter().any(has_bounds)
}

/// As `(0.9` or `0.99)`, the halves of a tuple that its comma has split.
pub(super) fn has_lone_parenthesis(text: &str) -> bool {
    text.matches('(').count() != text.matches(')').count()
}

pub(super) fn is_ellipsis(text: &str) -> bool {
    matches!(text, "..." | "…")
}

/// For a value that is not in quotes. `is_only` says that its key has no other.
pub(super) fn unquoted_value(text: &str, is_only: bool) -> Result<String, Fault> {
    let or_quote = format!("if it is meant as one value, write [{text:?}]");
    let (what, hint) = if text.trim() != text {
        ("has a no-break space at one end", "use plain spaces".to_owned())
    } else if text.starts_with(CURLY_QUOTES) {
        ("is in curly quotes, which would be part of the value", "use straight quotes".to_owned())
    } else if has_lone_parenthesis(text) {
        ("is only a part of a value, since a comma ends it", "put each whole value in quotes".to_owned())
    } else if text.ends_with(',') {
        ("ends in a comma, which would be part of the value", "remove it, or put the value in quotes".to_owned())
    } else if is_ellipsis(text) || (is_only && is_range(text)) {
        ("looks like a range, and a matrix has none", format!("list each value, as [1, 2, 3]; {or_quote}"))
    } else if is_several_numbers(text)
        || text.contains(WIDE_COMMAS)
        || text.contains(" - ")
        || (is_only && text.contains(is_separator))
    {
        ("looks like several values, and would be taken as one", format!("list them as [0.1, 0.01]; {or_quote}"))
    } else {
        return Ok(text.to_owned());
    };
    Err(Fault::new(format!("{text:?} {what}"), hint))
}

/// In `[0,5, 1,5]`, some commas have a space after them, and others stand between digits.
pub(super) fn comma_inside_number(items: &[Node]) -> Option<Problem> {
    let touch = |pair: &&[Node]| pair[0].span.end + 1 == pair[1].span.start;
    if items.windows(2).all(|pair| touch(&pair)) {
        return None;
    }
    let is_digits = |node: &Node| node.text().is_some_and(|text| text.bytes().all(|byte| byte.is_ascii_digit()));
    let pair = items.windows(2).filter(touch).find(|pair| pair.iter().all(is_digits))?;
    Some(Problem::at(
        Span { start: pair[0].span.start, end: pair[1].span.end },
        "these are two values, since the comma ends the first",
        "write one number as 0.5 or 1000, or put a space after the comma",
    ))
}

/// The job's own key that this key of a matrix is, as when it was indented too far.
pub(super) fn key_of_job(name: &str) -> Option<&'static str> {
    schema::keys(schema::JOB).map(|key| key.name).find(|key| normalise(key) == normalise(name))
}

/// A key in which two cells differ that agree in all the keys that have an effect.
pub(super) fn key_without_effect<'a>(cells: &[&'a Matrix], effective: &BTreeSet<&str>) -> Option<&'a String> {
    let mut seen = HashSet::new();
    let effect = |cell: &'a Matrix| -> Vec<&'a String> { effective.iter().filter_map(|key| cell.get(*key)).collect() };
    let repeat = cells.iter().find(|cell| !seen.insert(effect(cell)))?;
    let first = cells.iter().find(|cell| effect(cell) == effect(repeat))?;
    repeat.iter().find(|(key, value)| first.get(*key) != Some(value)).map(|(key, _)| key)
}
