//! Takes typed values from the tree. A fault is noted and reading goes on, so that one pass finds them all.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use serde_json::Value as Json;

use crate::cell::Matrix;
use crate::problem::{Problem, Span};
use crate::schema::{self, Table};
use crate::suggestions::{nearest, suggest};
use crate::template::{Constant, Template, Variable, mistyped_expression};
use crate::values::{Fault, variable_name};
use crate::yaml::{Entry, Node, Value};
use crate::{fragment, limits};

#[derive(Default)]
pub(super) struct Reader {
    pub params: BTreeMap<String, String>,
    /// Params with no default and no replacement. To use one is a fault.
    pub unset_params: BTreeSet<String>,
    pub used_params: BTreeSet<String>,
    /// Of the cell that is being read.
    pub matrix: Matrix,
    /// Those that an expression has named, in the job that is being read.
    pub used_matrix_keys: BTreeSet<String>,
    /// The text that is being read goes to a shell.
    is_in_shell_command: bool,
    pub problems: Vec<Problem>,
    pub warnings: Vec<Problem>,
    /// Counts faults past the number that `problems` keeps.
    pub faults: usize,
    expanded_bytes: usize,
    /// It has been reported that `expanded_bytes` passes its limit.
    is_too_large: bool,
}

/// A map's entries under their right names, so that a misspelt key is one fault and not also a missing one.
pub(super) struct Fields<'a>(Vec<(&'static str, &'a Entry)>);

impl<'a> Fields<'a> {
    /// The entry, even if its value is null.
    pub(super) fn entry(&self, key: &str) -> Option<&'a Entry> {
        self.0.iter().find(|(name, _)| *name == key).map(|(_, entry)| *entry)
    }

    pub(super) fn get(&self, key: &str) -> Option<&'a Node> {
        self.entry(key).map(|entry| &entry.node).filter(|node| !node.is_null())
    }
}

pub(super) fn any_text(text: &str) -> Result<String, Fault> {
    Ok(text.to_owned())
}

pub(super) fn some_text(text: &str) -> Result<String, Fault> {
    if text.is_empty() {
        Err(Fault::new("this value is empty", "fill it in, or leave the key out"))
    } else {
        any_text(text)
    }
}

pub(super) fn word<T>(
    words: &'static [&'static str],
    from: fn(&str) -> Option<T>,
) -> impl Fn(&str) -> Result<T, Fault> {
    move |text| from(text).ok_or_else(|| Fault::not(text, "one of the choices", &suggest(text, words.iter().copied())))
}

pub(super) fn unset_param(name: &str) -> Fault {
    Fault::new(format!("the param `{name}` has no value"), format!("pass --set {name}=VALUE, or give it a default"))
}

pub(super) fn hint_for_unknown_param(name: &str, params: &BTreeMap<String, String>) -> String {
    if params.is_empty() {
        "declare it under `params`".to_owned()
    } else {
        suggest(name, params.keys().map(String::as_str))
    }
}

impl Reader {
    pub(super) fn fault(&mut self, span: Span, message: impl Into<String>, hint: impl Into<String>) {
        self.faults += 1;
        if !self.has_enough_problems() {
            self.problems.push(Problem::at(span, message, hint));
        }
    }

    pub(super) fn warn(&mut self, span: Span, message: impl Into<String>, hint: impl Into<String>) {
        if self.warnings.len() < limits::PROBLEMS {
            self.warnings.push(Problem::at(span, message, hint));
        }
    }

    /// From here on no value is read: the file is refused anyway, and finding each hint takes time.
    pub(super) fn has_enough_problems(&self) -> bool {
        self.problems.len() >= limits::PROBLEMS || self.is_too_large
    }

    pub(super) fn check<T>(&mut self, span: Span, result: Result<T, Fault>) -> Option<T> {
        result.map_err(|fault| self.fault(span, fault.message, fault.hint)).ok()
    }

    fn expected(&mut self, node: &Node, what: &str, hint: &str) {
        self.fault(node.span, format!("expected {what}, but found {}", node.kind()), hint);
    }

    /// Counts text that params and overrides multiply. `None` once it passes the limit.
    pub(super) fn count_size(&mut self, bytes: usize, span: Span) -> Option<()> {
        let result = count_size(&mut self.expanded_bytes, bytes);
        self.check_size(span, result)
    }

    fn check_size<T>(&mut self, span: Span, result: Result<T, Fault>) -> Option<T> {
        let value = self.check(span, result);
        self.is_too_large = self.expanded_bytes > limits::EXPANDED_BYTES;
        value
    }

    /// A map's entries, each key once.
    pub(super) fn entries<'a>(&mut self, node: Option<&'a Node>) -> Vec<&'a Entry> {
        let Some(node) = node.filter(|node| !node.is_null()) else { return Vec::new() };
        if !matches!(node.value, Value::Map(_)) {
            self.expected(node, "a map", "write `key: value` on indented lines, with a space after each colon");
        }
        let mut seen = HashSet::new();
        let mut entries = Vec::new();
        for entry in node.entries() {
            if seen.insert(&entry.key) {
                entries.push(entry);
            } else {
                let hint = "keep one; to give single ranks of a role other settings, use `overrides`";
                self.fault(entry.key_span, format!("the key `{}` is repeated", entry.key), hint);
            }
        }
        entries
    }

    pub(super) fn fields<'a>(&mut self, node: &'a Node, table: Table, what: &str) -> Fields<'a> {
        let names: Vec<&'static str> = schema::keys(table).map(|key| key.name).collect();
        let mut fields = Fields(Vec::new());
        let mut misspelt = Vec::new();
        for entry in self.entries(Some(node)) {
            if let Some(name) = names.iter().find(|name| **name == entry.key) {
                fields.0.push((name, entry));
            } else if !self.has_enough_problems() {
                let near = nearest(&entry.key, &names);
                if let Some(name) = near {
                    misspelt.push((name, entry));
                }
                let hint = match schema::place_of(&entry.key) {
                    Some(place) if near.is_none() => format!("it belongs {place}"),
                    _ => suggest(&entry.key, names.iter().copied()),
                };
                self.fault(entry.key_span, format!("{what} has no key `{}`", entry.key), hint);
            }
        }
        fields.0.extend(misspelt);
        if node.is_null() || matches!(node.value, Value::Map(_)) {
            for key in schema::keys(table).filter(|key| key.required && fields.get(key.name).is_none()) {
                let span = fields.entry(key.name).or(node.entries().first()).map_or(node.span, |entry| entry.key_span);
                self.fault(span, format!("{what} needs `{}`", key.name), key.about);
            }
        }
        fields
    }

    /// For a map that goes to Kubernetes, whose keys the schema does not list.
    pub(super) fn refuse_other_keys(&mut self, node: &Node, what: &str, known: &[&str]) {
        for entry in node.entries().iter().filter(|entry| !known.contains(&entry.key.as_str())) {
            if self.has_enough_problems() {
                return;
            }
            let hint = suggest(&entry.key, known.to_vec());
            self.fault(entry.key_span, format!("{what} has no key `{}`", entry.key), hint);
        }
    }

    /// A list's items. One value stands for a list of one.
    pub(super) fn items<'a>(&mut self, node: Option<&'a Node>) -> &'a [Node] {
        let Some(node) = node else { return &[] };
        match &node.value {
            Value::List(items) => items,
            Value::Scalar { .. } => std::slice::from_ref(node),
            Value::Map(_) => {
                self.expected(node, "a list", "begin each item with `- `");
                &[]
            }
        }
    }

    /// A scalar's text as typed, with no expression filled in.
    pub(super) fn raw<'a>(&mut self, node: &'a Node) -> Option<&'a str> {
        match node.text() {
            Some(text) if text.contains('\0') => self.fault(node.span, "this text holds a NUL character", "remove it"),
            Some(text) => return Some(text),
            None => self.expected(node, "a single value", "put it in quotes if it is meant as text"),
        }
        None
    }

    pub(super) fn template(&mut self, node: &Node) -> Option<Template> {
        if self.has_enough_problems() {
            return None;
        }
        let text = self.raw(node)?;
        let template = Template::parse(text, |constant| {
            let name = match constant {
                Constant::Param(name) => name,
                Constant::Matrix(key) => {
                    let value = matrix_value(&self.matrix, key)?;
                    self.used_matrix_keys.insert(key.to_owned());
                    count_size(&mut self.expanded_bytes, value.len())?;
                    return Ok(value);
                }
            };
            let Some(value) = self.params.get(name) else {
                let hint = hint_for_unknown_param(name, &self.params);
                return Err(Fault::new(format!("there is no param `{name}`"), hint));
            };
            if self.unset_params.contains(name) {
                return Err(unset_param(name));
            }
            self.used_params.insert(name.to_owned());
            count_size(&mut self.expanded_bytes, value.len())?;
            Ok(value.as_str())
        });
        let template = self.check_size(node.span, template)?;
        if let Some(name) = mistyped_expression(text) {
            let message = format!("`{name}` stays plain text here, since it is not written as an expression");
            self.warn(node.span, message, format!("write ${{{{ {name} }}}}"));
        }
        for variable in template.variables() {
            if let Variable::JobValue { job, name } = variable
                && self.is_in_shell_command
            {
                let message = "a value cannot be part of a string command, since the shell would read it as code";
                let hint = format!(
                    "pass it in `env`, as `VALUE: ${{{{ jobs.{job}.values.{name} }}}}`, and write \"$VALUE\" here"
                );
                self.fault(node.span, message, hint);
            }
        }
        Some(template)
    }

    /// A scalar with its params filled in, parsed.
    pub(super) fn value<T>(&mut self, node: Option<&Node>, parse: impl Fn(&str) -> Result<T, Fault>) -> Option<T> {
        let node = node?;
        let template = self.template(node)?;
        if template.variables().next().is_some() {
            let hint = "other expressions work in a role's `command` and `env`";
            let constants = if self.matrix.is_empty() { "`params`" } else { "`params` and `matrix`" };
            self.fault(node.span, format!("only {constants} expressions work here"), hint);
            return None;
        }
        self.check(node.span, parse(&template.fill(|_| String::new())))
    }

    pub(super) fn values<T>(&mut self, node: Option<&Node>, parse: impl Fn(&str) -> Result<T, Fault>) -> Vec<T> {
        self.items(node).iter().filter_map(|item| self.value(Some(item), &parse)).collect()
    }

    /// A map of variables' names and values.
    pub(super) fn variables(&mut self, node: Option<&Node>) -> BTreeMap<String, String> {
        let mut variables = BTreeMap::new();
        for entry in self.entries(node) {
            let name = self.check(entry.key_span, variable_name(&entry.key));
            if let (Some(name), Some(value)) = (name, self.value(Some(&entry.node), any_text)) {
                variables.insert(name, value);
            }
        }
        variables
    }

    /// A list of words, or a string for the shell.
    pub(super) fn command<T>(
        &mut self,
        node: &Node,
        literal: fn(&str) -> T,
        mut word: impl FnMut(&mut Self, &Node) -> Option<T>,
    ) -> Vec<T> {
        if matches!(&node.value, Value::List(words) if words.is_empty()) || node.text() == Some("") {
            self.fault(node.span, "the command is empty", "name a program, or leave `command` out");
        }
        let shell: &[&str] = if node.text().is_some() { &["/bin/sh", "-c"] } else { &[] };
        self.is_in_shell_command = !shell.is_empty();
        let words = self.items(Some(node)).iter().filter_map(|item| word(self, item));
        let command = shell.iter().map(|text| literal(text)).chain(words).collect();
        self.is_in_shell_command = false;
        command
    }

    /// A map that goes to Kubernetes as it is.
    pub(super) fn fragment(&mut self, node: &Node) -> Json {
        self.json_map(node, "")
    }

    fn json_map(&mut self, node: &Node, key: &str) -> Json {
        let entries = self.entries(Some(node)).into_iter();
        Json::Object(entries.map(|entry| (entry.key.clone(), self.json(&entry.node, &entry.key, key))).collect())
    }

    fn json(&mut self, node: &Node, key: &str, parent: &str) -> Json {
        match &node.value {
            _ if node.is_null() => Json::Null,
            Value::Scalar { text, plain } => {
                // Inside braces an expression must be quoted, so its quotes say nothing of its type.
                let untyped = *plain || (text.starts_with("${{") && text.ends_with("}}"));
                let text = self.value(Some(node), any_text).unwrap_or_default();
                if untyped { fragment::typed(&text, key, parent) } else { text.into() }
            }
            Value::List(items) => items.iter().map(|item| self.json(item, key, parent)).collect(),
            Value::Map(_) => self.json_map(node, key),
        }
    }
}

fn matrix_value<'a>(matrix: &'a Matrix, key: &str) -> Result<&'a str, Fault> {
    match matrix.get(key) {
        Some(value) => Ok(value),
        None if matrix.is_empty() => {
            let hint = "it works inside a job that has a `matrix`, apart from in `matrix` and `maxParallel` themselves";
            Err(Fault::new(format!("`matrix.{key}` has no value here"), hint))
        }
        None => {
            Err(Fault::new(format!("the matrix has no key `{key}`"), suggest(key, matrix.keys().map(String::as_str))))
        }
    }
}

fn count_size(total: &mut usize, bytes: usize) -> Result<(), Fault> {
    *total += bytes;
    if *total > limits::EXPANDED_BYTES {
        let message = "with its params and overrides expanded, the workflow exceeds the limit of 16 MiB";
        return Err(Fault::new(message, "keep long texts in a workspace's files"));
    }
    Ok(())
}
