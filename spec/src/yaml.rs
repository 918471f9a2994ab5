//! YAML as a tree that keeps each value's place and each scalar's text as typed.
//!
//! Repeated keys stay in the tree, so that the reader can explain them along with every other fault.

use std::collections::{HashMap, HashSet};

use granit_parser::{ErrorKind, Event, Parser, ScalarStyle, ScanError};

use crate::limits;
use crate::problem::{Problem, Span};

#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub span: Span,
    pub value: Value,
}

#[derive(Clone, Debug)]
pub(crate) enum Value {
    /// `plain` is false for quoted text, which is never a number, a boolean or null.
    Scalar {
        text: String,
        plain: bool,
    },
    List(Vec<Node>),
    Map(Vec<Entry>),
}

#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub key: String,
    pub key_span: Span,
    pub node: Node,
}

impl Node {
    pub(crate) fn is_null(&self) -> bool {
        matches!(&self.value, Value::Scalar { text, plain: true } if matches!(&**text, "" | "~" | "null" | "Null" | "NULL"))
    }

    pub(crate) fn is_quoted(&self) -> bool {
        matches!(self.value, Value::Scalar { plain: false, .. })
    }

    pub(crate) fn text(&self) -> Option<&str> {
        match &self.value {
            Value::Scalar { text, .. } if !self.is_null() => Some(text),
            _ => None,
        }
    }

    pub(crate) fn items(&self) -> &[Node] {
        if let Value::List(items) = &self.value { items } else { &[] }
    }

    pub(crate) fn entries(&self) -> &[Entry] {
        if let Value::Map(entries) = &self.value { entries } else { &[] }
    }

    pub(crate) fn get(&self, key: &str) -> Option<&Node> {
        self.entries().iter().find(|entry| entry.key == key).map(|entry| &entry.node).filter(|node| !node.is_null())
    }

    /// About how many bytes it takes when written out.
    pub(crate) fn size(&self) -> usize {
        let items: usize = self.items().iter().map(Self::size).sum();
        let entries: usize = self.entries().iter().map(|entry| entry.key.len() + entry.node.size()).sum();
        1 + self.text().map_or(0, str::len) + items + entries
    }

    pub(crate) fn kind(&self) -> &'static str {
        match self.value {
            _ if self.is_null() => "nothing",
            Value::Scalar { .. } => "a single value",
            Value::List(_) => "a list",
            Value::Map(_) => "a map",
        }
    }
}

/// The documents of `text`, without the empty ones.
pub(crate) fn parse(text: &str) -> Result<Vec<Node>, Problem> {
    let mut builder = Builder { text, anchors: HashMap::new(), nodes: 0, bytes: 0 };
    let mut events = Parser::new_from_str(text);
    let mut documents = Vec::new();
    while let Some(node) = builder.node(&mut events, 0).map_err(|problem| pasted_space(text).unwrap_or(problem))? {
        if !node.is_null() {
            documents.push(node);
        }
    }
    Ok(documents)
}

/// Text copied from a web page may have no-break spaces before or after a key, which YAML takes as part of it.
pub(crate) fn pasted_space(text: &str) -> Option<Problem> {
    let is_by_key = |start: &usize| text[..*start].trim_end_matches(' ').ends_with(['\n', ':']);
    let start = text.match_indices('\u{a0}').map(|(start, _)| start).find(is_by_key)?;
    let span = Span { start, end: start + '\u{a0}'.len_utf8() };
    Some(Problem::at(span, "this is a no-break space", "use plain spaces"))
}

struct Builder<'a> {
    text: &'a str,
    anchors: HashMap<usize, Node>,
    nodes: usize,
    bytes: usize,
}

type Parsed<'a> = Result<(Event<'a>, granit_parser::Span), ScanError>;

impl<'a> Builder<'a> {
    /// The next node, or `None` at the end of the enclosing collection.
    fn node(&mut self, events: &mut dyn Iterator<Item = Parsed<'a>>, depth: usize) -> Result<Option<Node>, Problem> {
        while let Some(next) = events.next() {
            let (event, marks) = next.map_err(|error| self.syntax_problem(&error))?;
            let start = marks.start.byte_offset().unwrap_or(0);
            let span = Span { start, end: marks.end.byte_offset().unwrap_or(start).max(start) };
            if let Some(tag) = event.tag().filter(|tag| tag.is_custom()) {
                let message = format!("the tag {} has no meaning here", tag.original());
                return Err(Problem::at(span, message, "put text that begins with `!` in quotes"));
            }
            let (value, anchor) = match event {
                Event::Scalar { value, style, anchor_id, tag, .. } => {
                    let plain = matches!(style, ScalarStyle::Plain { .. })
                        && !tag.is_some_and(|tag| tag.is_yaml_core_schema_tag("str"));
                    (Value::Scalar { text: value.into_owned(), plain }, anchor_id)
                }
                Event::SequenceStart { anchor_id, .. } => (Value::List(self.children(events, depth, span)?), anchor_id),
                Event::MappingStart { anchor_id, .. } => (map(self.children(events, depth, span)?)?, anchor_id),
                Event::Alias { anchor_id, .. } => return self.alias(anchor_id, depth, span).map(Some),
                Event::SequenceEnd { .. } | Event::MappingEnd { .. } | Event::StreamEnd { .. } => break,
                _ => continue,
            };
            let node = Node { span, value };
            self.count_size(1, node.text().map_or(0, str::len), depth, span)?;
            if anchor != 0 {
                self.count_copy(&node, depth, span)?;
                self.anchors.insert(anchor, node.clone());
            }
            return Ok(Some(node));
        }
        Ok(None)
    }

    fn children(
        &mut self,
        events: &mut dyn Iterator<Item = Parsed<'a>>,
        depth: usize,
        span: Span,
    ) -> Result<Vec<Node>, Problem> {
        self.count_size(0, 0, depth, span)?;
        let mut children = Vec::new();
        while let Some(child) = self.node(events, depth + 1)? {
            children.push(child);
        }
        Ok(children)
    }

    fn alias(&mut self, anchor: usize, depth: usize, span: Span) -> Result<Node, Problem> {
        let hint = "an alias must come after the end of its anchor";
        let node =
            self.anchors.get(&anchor).cloned().ok_or_else(|| Problem::at(span, "this alias holds itself", hint))?;
        self.count_copy(&node, depth, span)?;
        Ok(node)
    }

    fn count_copy(&mut self, node: &Node, depth: usize, span: Span) -> Result<(), Problem> {
        let keys: usize = node.entries().iter().map(|entry| entry.key.len()).sum();
        self.count_size(1, keys + node.text().map_or(0, str::len), depth, span)?;
        for child in node.items().iter().chain(node.entries().iter().map(|entry| &entry.node)) {
            self.count_copy(child, depth + 1, span)?;
        }
        Ok(())
    }

    /// Adds to the totals, and fails once the file passes a limit.
    fn count_size(&mut self, nodes: usize, bytes: usize, depth: usize, span: Span) -> Result<(), Problem> {
        self.nodes += nodes;
        self.bytes += bytes;
        if depth > limits::DEPTH {
            let message = format!("values are nested deeper than the limit of {}", limits::DEPTH);
            return Err(Problem::at(span, message, "look for a missing closing bracket"));
        }
        if self.nodes > limits::NODES || self.bytes > limits::EXPANDED_BYTES {
            let message =
                format!("with its aliases expanded, the file exceeds the limit of {} values or 16 MiB", limits::NODES);
            return Err(Problem::at(span, message, "use fewer aliases inside anchors"));
        }
        Ok(())
    }

    fn syntax_problem(&self, error: &ScanError) -> Problem {
        let start = self.text.floor_char_boundary(error.marker().byte_offset().unwrap_or(0));
        let line = self.text.lines().nth(error.marker().line().saturating_sub(1)).unwrap_or("");
        let message = format!("this is not valid YAML: {}", error.info());
        let is_about_a_tab = matches!(
            error.kind(),
            ErrorKind::TabNotAllowed
                | ErrorKind::TabInBlockIndentation
                | ErrorKind::TabAtBlockScalarStart
                | ErrorKind::TabInIndentation
                | ErrorKind::TabInPlainScalar
        );
        let hint = if is_about_a_tab || line.trim_start_matches(' ').starts_with('\t') {
            "indent with spaces, not tabs"
        } else if self.text.lines().any(|line| line.starts_with("```")) {
            "remove the ``` lines, which are Markdown's"
        } else if matches!(error.kind(), ErrorKind::RecursionLimitExceeded) {
            "look for a missing closing bracket"
        } else if line.contains("${{") {
            "inside [ ] or { }, a value with ${{ }} needs quotes"
        } else {
            "check the indentation, and put text that holds `: ` or ` #` in quotes"
        };
        Problem::at(Span { start, end: start }, message, hint)
    }
}

/// Pairs keys with values and expands `<<`: a map's own keys win, then those of earlier merged maps.
fn map(children: Vec<Node>) -> Result<Value, Problem> {
    let (mut entries, mut merged) = (Vec::new(), Vec::new());
    let mut children = children.into_iter();
    while let (Some(key), Some(node)) = (children.next(), children.next()) {
        match key.value {
            Value::Scalar { text, plain: true } if text == "<<" => match node.value {
                Value::List(maps) => merged.extend(maps),
                _ => merged.push(node),
            },
            Value::Scalar { text, .. } => entries.push(Entry { key: text, key_span: key.span, node }),
            _ => {
                return Err(Problem::at(
                    key.span,
                    "a key must be text",
                    "an expression is written ${{ name }}, in quotes",
                ));
            }
        }
    }
    let mut taken: HashSet<String> = entries.iter().map(|entry| entry.key.clone()).collect();
    for node in merged {
        let Value::Map(more) = node.value else {
            return Err(Problem::at(
                node.span,
                "`<<` merges only maps",
                "give it an alias of a map, or a list of them",
            ));
        };
        let more: Vec<Entry> = more.into_iter().filter(|entry| !taken.contains(&entry.key)).collect();
        taken.extend(more.iter().map(|entry| entry.key.clone()));
        entries.extend(more);
    }
    Ok(Value::Map(entries))
}
