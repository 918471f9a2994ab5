//! The converted workflow, written as a person would: keys in a natural order, and short values on one line.

use std::ops::Range;

use indexmap::IndexMap;

use crate::yaml::{Entry, Node, Value};

const WIDTH: usize = 100;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Yaml {
    /// Already quoted, where it needs to be.
    Scalar(String),
    List(Vec<Yaml>),
    Map(Map),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Map(IndexMap<String, Yaml>);

impl Yaml {
    pub(super) fn copy(node: &Node) -> Self {
        match &node.value {
            _ if node.is_null() => Self::plain("null"),
            Value::Scalar { text, plain: true } if is_bare(text) => Self::plain(text),
            Value::Scalar { text, .. } => Self::text(text),
            Value::List(items) => Self::List(items.iter().map(Self::copy).collect()),
            Value::Map(entries) => {
                Self::Map(Map(entries.iter().map(|entry| (entry.key.clone(), Self::copy(&entry.node))).collect()))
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

    pub(super) fn get(&self, key: &str) -> Option<&Yaml> {
        if let Self::Map(map) = self { map.get(key) } else { None }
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
        if !text.contains('\n') || body.is_empty() || body.trim() != body || !body.split('\n').all(is_safe) {
            return None;
        }
        Some(std::iter::once(header).chain(body.split('\n')).map(str::to_owned).collect())
    }

    /// Whether it is written on one line, where that begins at `column`.
    fn fits(&self, column: usize) -> bool {
        let is_simple = |value: &Yaml| matches!(value, Self::Scalar(_)) && value.block().is_none();
        let is_short = || self.is_empty() || column + self.inline().len() <= WIDTH;
        match self {
            Self::Scalar(_) => is_simple(self),
            Self::List(items) => items.iter().all(is_simple) && is_short(),
            Self::Map(map) => map.0.values().all(is_simple) && is_short(),
        }
    }

    /// The lines, without the `indent` that they will get.
    fn lines(&self, indent: usize) -> Vec<String> {
        match self {
            Self::Scalar(text) => self.block().unwrap_or_else(|| vec![text.clone()]),
            Self::List(items) => list_lines(items, indent),
            Self::Map(map) => map_lines(map, indent),
        }
    }
}

fn list_lines(items: &[Yaml], indent: usize) -> Vec<String> {
    let mut lines = Vec::new();
    for item in items {
        // Roles and containers, which have a name, are where a person adds keys next.
        let is_inline = item.fits(indent + 2) && item.get("name").is_none();
        let item_lines = if is_inline { vec![item.inline()] } else { item.lines(indent + 2) };
        for (row, line) in item_lines.iter().enumerate() {
            let mark = if row == 0 { '-' } else { ' ' };
            lines.push(format!("{mark} {line}"));
        }
    }
    lines
}

fn map_lines(map: &Map, indent: usize) -> Vec<String> {
    let mut lines = Vec::new();
    for (key, value) in &map.0 {
        if value.fits(indent + key.len() + 2) {
            lines.push(format!("{}: {}", quote(key), value.inline()));
            continue;
        }
        let mut value_lines = value.lines(indent + 2).into_iter();
        let block_header = if matches!(value, Yaml::Scalar(_)) { value_lines.next() } else { None };
        lines.push(format!("{}: {}", quote(key), block_header.unwrap_or_default()));
        lines.extend(value_lines.map(|line| format!("  {line}")));
    }
    lines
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

    pub(super) fn get(&self, key: &str) -> Option<&Yaml> {
        self.0.get(key)
    }

    pub(super) fn set(&mut self, key: &str, value: Yaml) {
        self.0.insert(key.to_owned(), value);
    }

    pub(super) fn extend(&mut self, other: Map) {
        self.0.extend(other.0);
    }

    /// Adds a manifest's entries as they are.
    pub(super) fn copy_entries(&mut self, entries: &[&Entry]) {
        for entry in entries {
            self.set(&entry.key, Yaml::copy(&entry.node));
        }
    }

    pub(super) fn set_unless_empty(&mut self, key: &str, value: Yaml) {
        if !value.is_empty() {
            self.set(key, value);
        }
    }

    /// The map under `key`, made if it is not there.
    pub(super) fn child(&mut self, key: &str) -> &mut Map {
        let value = self.0.entry(key.to_owned()).or_insert(Yaml::Map(Map::default()));
        if !matches!(value, Yaml::Map(_)) {
            *value = Yaml::Map(Map::default());
        }
        let Yaml::Map(map) = value else { unreachable!("it has just been made a map") };
        map
    }

    /// `name`, or the first of `name-2`, `name-3` and so on that is not a key.
    pub(super) fn unused_key(&self, name: &str) -> String {
        let mut candidates = std::iter::once(name.to_owned()).chain((2..).map(|number| format!("{name}-{number}")));
        candidates.find(|candidate| self.get(candidate).is_none()).unwrap_or_default()
    }

    pub(super) fn named(mut self, name: &str) -> Self {
        self.0.shift_insert(0, "name".to_owned(), Yaml::text(name));
        self
    }

    pub(super) fn to_yaml(&self) -> String {
        map_lines(self, 0).iter().map(|line| line.trim_end().to_owned() + "\n").collect()
    }
}

/// Removes the settings that are the same in all roles, and returns them.
pub(super) fn take_defaults(roles: &mut Map) -> Map {
    let mut defaults = Map::default();
    if roles.0.len() > 1
        && let Yaml::Map(first) = &roles.0[0]
    {
        for (key, value) in &first.0 {
            let is_for_roles_only = ["replicas", "helper", "overrides"].contains(&key.as_str());
            if !is_for_roles_only && roles.0.values().all(|role| role.get(key) == Some(value)) {
                defaults.set(key, value.clone());
            }
        }
    }
    for role in roles.0.values_mut() {
        if let Yaml::Map(role) = role {
            role.0.retain(|key, _| defaults.get(key).is_none());
        }
    }
    defaults
}

/// Turns maps by name into a list of maps that each begin with `name`.
pub(super) fn named_list(maps: Map) -> Yaml {
    let mut list = Vec::new();
    for (name, value) in maps.0 {
        if let Yaml::Map(map) = value {
            list.push(Yaml::Map(map.named(&name)));
        }
    }
    Yaml::List(list)
}

/// One role with the replicas of both. Each group of replicas gets its settings from an override.
pub(super) fn with_override(mut first: Map, second: &Map) -> Map {
    let replicas = |role: &Map| role.get("replicas").and_then(|count| count.inline().parse::<u32>().ok()).unwrap_or(1);
    let first_count = replicas(&first);
    let total = first_count.saturating_add(replicas(second));
    let mut overrides = match first.0.shift_remove("overrides") {
        Some(Yaml::List(overrides)) => overrides,
        _ => as_override(&first, 0..first_count).into_iter().collect(),
    };
    overrides.extend(as_override(second, first_count..total));
    first.0.retain(|key, _| key == "helper");
    first.set("replicas", Yaml::plain(&total.to_string()));
    first.set("overrides", Yaml::List(overrides));
    first
}

/// The role's settings as an override for these indexes, or `None` if there are none.
fn as_override(role: &Map, indexes: Range<u32>) -> Option<Yaml> {
    if indexes.is_empty() {
        return None;
    }
    let mut settings = Map::default();
    settings.set("index", Yaml::plain(&format!("{}-{}", indexes.start, indexes.end - 1)));
    for (key, value) in &role.0 {
        if key != "replicas" && key != "helper" {
            settings.set(key, value.clone());
        }
    }
    Some(Yaml::Map(settings))
}
