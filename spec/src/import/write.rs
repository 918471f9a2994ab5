//! The converted workflow, written as a person would: keys in a telling order, short things on one line.

use crate::yaml::{Node, Value};

const WIDTH: usize = 100;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Out {
    /// Already quoted, where it needs to be.
    Scalar(String),
    List(Vec<Out>),
    Map(Map),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Map(Vec<(String, Out)>);

impl Out {
    pub(super) fn of(node: &Node) -> Self {
        match &node.value {
            _ if node.is_null() => Self::plain("null"),
            Value::Scalar { text, plain: true } if is_bare(text) => Self::plain(text),
            Value::Scalar { text, .. } => Self::text(text),
            Value::List(items) => Self::List(items.iter().map(Self::of).collect()),
            Value::Map(entries) => {
                let mut map = Map::default();
                entries.iter().for_each(|entry| map.set(&entry.key, Self::of(&entry.node)));
                Self::Map(map)
            }
        }
    }

    pub(super) fn plain(text: &str) -> Self {
        Self::Scalar(text.to_owned())
    }

    pub(super) fn text(text: &str) -> Self {
        Self::Scalar(quote(&text.replace("${{", "$${{")))
    }

    pub(super) fn expression(name: &str) -> Self {
        Self::Scalar(quote(&format!("${{{{ {name} }}}}")))
    }

    pub(super) fn get(&self, key: &str) -> Option<&Out> {
        if let Self::Map(map) = self { map.get(key) } else { None }
    }

    pub(super) fn mentions(&self, words: &[&str]) -> bool {
        words.iter().any(|word| self.inline().contains(word))
    }

    fn is_empty(&self) -> bool {
        matches!(self, Self::List(items) if items.is_empty()) || matches!(self, Self::Map(map) if map.is_empty())
    }

    fn inline(&self) -> String {
        match self {
            Self::Scalar(text) => text.clone(),
            Self::List(items) => format!("[{}]", items.iter().map(Self::inline).collect::<Vec<_>>().join(", ")),
            Self::Map(map) => {
                let pairs: Vec<_> =
                    map.0.iter().map(|(key, value)| format!("{}: {}", quote(key), value.inline())).collect();
                format!("{{{}}}", pairs.join(", "))
            }
        }
    }

    /// A script of several lines as a literal block, its header first, where that reads back the same.
    fn block(&self) -> Option<Vec<String>> {
        let Self::Scalar(quoted) = self else { return None };
        let text: String = serde_json::from_str(quoted).ok()?;
        let (body, header) = text.strip_suffix('\n').map_or((text.as_str(), "|-"), |body| (body, "|"));
        let is_safe = |line: &str| line.trim_end() == line && line.chars().all(|c| c == '\t' || !c.is_control());
        (text.contains('\n') && !body.is_empty() && body.trim() == body && body.split('\n').all(is_safe))
            .then(|| std::iter::once(header).chain(body.split('\n')).map(str::to_owned).collect())
    }

    fn fits(&self, column: usize) -> bool {
        let is_simple = |value: &Out| matches!(value, Self::Scalar(_)) && value.block().is_none();
        let is_short = || self.is_empty() || column + self.inline().len() <= WIDTH;
        match self {
            Self::Scalar(_) => is_simple(self),
            Self::List(items) => items.iter().all(is_simple) && is_short(),
            Self::Map(map) => map.0.iter().all(|(_, value)| is_simple(value)) && is_short(),
        }
    }

    fn lines(&self, indent: usize) -> Vec<String> {
        let mut lines = Vec::new();
        match self {
            Self::Scalar(text) => lines = self.block().unwrap_or_else(|| vec![text.clone()]),
            Self::List(items) => {
                for item in items {
                    // Roles and containers are where a person adds keys next.
                    let is_inline = item.fits(indent + 2) && item.get("name").is_none();
                    let inner = if is_inline { vec![item.inline()] } else { item.lines(indent + 2) };
                    lines.extend(
                        inner
                            .iter()
                            .enumerate()
                            .map(|(row, line)| format!("{} {line}", if row == 0 { '-' } else { ' ' })),
                    );
                }
            }
            Self::Map(map) => {
                for (key, value) in &map.0 {
                    if value.fits(indent + key.len() + 2) {
                        lines.push(format!("{}: {}", quote(key), value.inline()));
                    } else {
                        let mut inner = value.lines(indent + 2).into_iter();
                        let header = if matches!(value, Self::Scalar(_)) { inner.next() } else { None };
                        lines.push(format!("{}: {}", quote(key), header.unwrap_or_default()));
                        lines.extend(inner.map(|line| format!("  {line}")));
                    }
                }
            }
        }
        lines
    }
}

fn is_bare(text: &str) -> bool {
    !matches!(text, "" | "-" | "---" | "...")
        && !text.ends_with(':')
        && !text.starts_with([':', '@'])
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./=:@+".contains(c))
}

/// Quotes what would otherwise be read as another type, or not at all. A JSON string is a YAML string.
fn quote(text: &str) -> String {
    let is_typed = text.parse::<f64>().is_ok() || ["true", "false", "null"].contains(&text.to_lowercase().as_str());
    if is_bare(text) && !is_typed { text.to_owned() } else { serde_json::Value::from(text).to_string() }
}

impl Map {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn get(&self, key: &str) -> Option<&Out> {
        self.0.iter().find(|(known, _)| known == key).map(|(_, value)| value)
    }

    fn slot(&mut self, key: &str) -> &mut Out {
        let position = self.0.iter().position(|(known, _)| known == key).unwrap_or_else(|| {
            self.0.push((key.to_owned(), Out::Map(Map::default())));
            self.0.len() - 1
        });
        &mut self.0[position].1
    }

    pub(super) fn set(&mut self, key: &str, value: Out) {
        *self.slot(key) = value;
    }

    pub(super) fn set_filled(&mut self, key: &str, value: Out) {
        if !value.is_empty() {
            self.set(key, value);
        }
    }

    /// The map under `key`, made if it is not there.
    pub(super) fn child(&mut self, key: &str) -> &mut Map {
        let mut slot = self.slot(key);
        loop {
            match slot {
                Out::Map(map) => return map,
                other => {
                    *other = Out::Map(Map::default());
                    slot = other;
                }
            }
        }
    }

    /// `name`, or the first of `name-2`, `name-3` and so on that is not a key.
    pub(super) fn unused(&self, name: &str) -> String {
        let mut candidates = std::iter::once(name.to_owned()).chain((2..).map(|number| format!("{name}-{number}")));
        candidates.find(|candidate| self.get(candidate).is_none()).unwrap_or_default()
    }

    pub(super) fn named(mut self, name: &str) -> Self {
        self.0.insert(0, ("name".to_owned(), Out::text(name)));
        self
    }

    pub(super) fn to_yaml(&self) -> String {
        Out::Map(self.clone()).lines(0).iter().map(|line| line.trim_end().to_owned() + "\n").collect()
    }
}

/// Moves what all roles have alike into `defaults`.
pub(super) fn share_defaults(roles: Map) -> (Map, Vec<Out>) {
    let mut defaults = Map::default();
    if let [(_, Out::Map(first)), _, ..] = &roles.0[..] {
        let is_shared = |(key, value): &&(String, Out)| {
            !["replicas", "helper", "overrides"].contains(&key.as_str())
                && roles.0.iter().all(|(_, role)| role.get(key) == Some(value))
        };
        defaults.0.extend(first.0.iter().filter(is_shared).cloned());
    }
    let roles = roles.0.into_iter().filter_map(|(name, role)| {
        let Out::Map(mut role) = role else { return None };
        role.0.retain(|(key, _)| defaults.get(key).is_none());
        Some(Out::Map(role.named(&name)))
    });
    let roles = roles.collect();
    (defaults, roles)
}

/// `first`, grown by the replicas of `second`. Each group gets its own settings from an override.
pub(super) fn with_override(mut first: Map, second: &Map) -> Map {
    let count = |role: &Map| role.get("replicas").and_then(|count| count.inline().parse::<u32>().ok()).unwrap_or(1);
    let (before, total) = (count(&first), count(&first).saturating_add(count(second)));
    let group = |role: &Map, start: u32, end: u32| {
        let settings = role.0.iter().filter(|(key, _)| !["replicas", "helper"].contains(&key.as_str())).cloned();
        let index = ("index".to_owned(), Out::plain(&format!("{start}-{}", end.saturating_sub(1))));
        (start < end).then(|| Out::Map(Map(std::iter::once(index).chain(settings).collect())))
    };
    let mut overrides = match first.get("overrides") {
        Some(Out::List(overrides)) => overrides.clone(),
        _ => group(&first, 0, before).into_iter().collect(),
    };
    overrides.extend(group(second, before, total));
    first.0.retain(|(key, _)| key == "helper");
    first.set("replicas", Out::plain(&total.to_string()));
    first.set("overrides", Out::List(overrides));
    first
}
