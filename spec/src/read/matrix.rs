//! Reads a job's `matrix` into its cells. They are counted before they are made.

use std::collections::{BTreeSet, HashSet};

use super::reader::{Reader, any_text};
use crate::cell::Matrix;
use crate::problem::{Problem, Span};
use crate::suggestions::suggest;
use crate::yaml::{Entry, Node, Value};
use crate::{limits, values};

/// A key with its values, in the order in which they were typed.
#[derive(Clone, Debug)]
pub struct MatrixKey {
    pub name: String,
    pub values: Vec<String>,
}

/// Reads the matrices of one workflow.
pub(super) struct MatrixReader<'a> {
    /// From `--matrix`. Of two for one key, the later wins.
    replacements: &'a [MatrixKey],
    keys_seen: BTreeSet<String>,
    cells_made: usize,
}

impl<'a> MatrixReader<'a> {
    pub(super) fn new(replacements: &'a [MatrixKey]) -> Self {
        Self { replacements, keys_seen: BTreeSet::new(), cells_made: 0 }
    }

    /// At least one cell, or `None` after a fault. The first key changes slowest.
    pub(super) fn read(&mut self, reader: &mut Reader, node: &Node) -> Option<Vec<Matrix>> {
        let faults_before = reader.faults;
        let mut rows = vec![Matrix::new()];
        let mut keys = Vec::new();
        match &node.value {
            Value::Map(entries) if !entries.is_empty() => {
                for entry in reader.entries(Some(node)) {
                    keys.push(self.read_key(reader, entry));
                }
            }
            Value::List(items) if !items.is_empty() => {
                rows = self.read_rows(reader, items);
                keys = self.take_replaced_keys(&mut rows);
            }
            _ => {
                let hint = "write `matrix: {lr: [0.1, 0.01]}`, or a list of maps with one for each cell";
                reader.fault(node.span, "this matrix has no keys", hint);
            }
        }
        if reader.faults > faults_before || reader.has_enough_problems() {
            return None;
        }
        self.combine(reader, rows, &keys, node.span)
    }

    fn replacement(&self, key: &str) -> Option<&'a MatrixKey> {
        self.replacements.iter().rfind(|replacement| replacement.name == key)
    }

    fn note_key(&mut self, reader: &mut Reader, entry: &Entry) {
        reader.check(entry.key_span, values::matrix_key(&entry.key));
        self.keys_seen.insert(entry.key.clone());
    }

    fn read_key(&mut self, reader: &mut Reader, entry: &Entry) -> MatrixKey {
        self.note_key(reader, entry);
        if let Some(replacement) = self.replacement(&entry.key) {
            return replacement.clone();
        }
        let name = entry.key.clone();
        if entry.node.is_null() || matches!(&entry.node.value, Value::List(items) if items.is_empty()) {
            let hint = format!("list some, or pass --matrix {name}=VALUE,VALUE");
            reader.fault(entry.key_span, format!("the matrix has no values for `{name}`"), hint);
            return MatrixKey { name, values: Vec::new() };
        }
        let mut values = Vec::new();
        let mut seen = HashSet::new();
        for item in reader.items(Some(&entry.node)) {
            let Some(value) = reader.value(Some(item), any_text) else { continue };
            if !seen.insert(value.clone()) {
                let hint = "keep one; to run the same thing twice, add a key such as `seed`";
                reader.fault(item.span, format!("`{name}` has the value {value:?} twice"), hint);
            }
            values.push(value);
        }
        MatrixKey { name, values }
    }

    fn read_rows(&mut self, reader: &mut Reader, items: &[Node]) -> Vec<Matrix> {
        let mut rows: Vec<Matrix> = Vec::new();
        let mut seen = HashSet::new();
        for item in items {
            let faults_before = reader.faults;
            let mut row = Matrix::new();
            for entry in reader.entries(Some(item)) {
                self.note_key(reader, entry);
                row.insert(entry.key.clone(), reader.value(Some(&entry.node), any_text).unwrap_or_default());
            }
            if reader.faults > faults_before || reader.has_enough_problems() {
                continue;
            }
            if row.is_empty() {
                reader.fault(item.span, "this cell has no keys", "write one as `{lr: 0.1, seed: 1}`");
            } else if let Some(first) = rows.first().filter(|first| !first.keys().eq(row.keys())) {
                let keys: Vec<&str> = first.keys().map(String::as_str).collect();
                let hint = format!("give each cell these: {}", keys.join(", "));
                reader.fault(item.span, "this cell has other keys than the first", hint);
            } else if !seen.insert(row.clone()) {
                reader.fault(item.span, "this cell is listed twice", "keep one");
            } else {
                rows.push(row);
            }
        }
        rows
    }

    /// In a list of cells, each replaced key's values are combined with what is left of each cell.
    fn take_replaced_keys(&self, rows: &mut Vec<Matrix>) -> Vec<MatrixKey> {
        let names = rows.first().into_iter().flat_map(Matrix::keys);
        let keys: Vec<MatrixKey> = names.filter_map(|name| self.replacement(name)).cloned().collect();
        for row in rows.iter_mut() {
            for key in &keys {
                row.remove(&key.name);
            }
        }
        let mut seen = HashSet::new();
        rows.retain(|row| seen.insert(row.clone()));
        keys
    }

    fn combine(
        &mut self,
        reader: &mut Reader,
        rows: Vec<Matrix>,
        keys: &[MatrixKey],
        span: Span,
    ) -> Option<Vec<Matrix>> {
        let count = keys.iter().fold(rows.len(), |count, key| count.saturating_mul(key.values.len()));
        if count > limits::CELLS - self.cells_made {
            let size = if count == usize::MAX { "too many to count".to_owned() } else { count.to_string() };
            let message = format!("the workflow passes the limit of {} cells: this matrix has {size}", limits::CELLS);
            reader.fault(span, message, "sweep fewer values at once, or list only the cells that you want");
            return None;
        }
        self.cells_made += count;

        let mut cells = rows;
        for key in keys {
            let bytes: usize = key.values.iter().map(|value| key.name.len() + value.len()).sum();
            reader.count_size(bytes * (count / key.values.len().max(1)), span)?;
            let mut combined = Vec::new();
            for cell in cells {
                // `repeat_n` gives the cell itself last, so a key with one value copies nothing.
                for (mut cell, value) in std::iter::repeat_n(cell, key.values.len()).zip(&key.values) {
                    cell.insert(key.name.clone(), value.clone());
                    combined.push(cell);
                }
            }
            cells = combined;
        }
        Some(cells)
    }

    /// Call it once every job has been read.
    pub(super) fn report_unused_replacements(&self, reader: &mut Reader) {
        for MatrixKey { name, .. } in self.replacements {
            if self.keys_seen.contains(name) || reader.has_enough_problems() {
                continue;
            }
            let hint = if reader.params.contains_key(name) {
                "it is a param, which --set replaces; to sweep it, move it to a job's `matrix`".to_owned()
            } else if self.keys_seen.is_empty() {
                "give a job a `matrix` with that key".to_owned()
            } else {
                suggest(name, self.keys_seen.iter().map(String::as_str))
            };
            reader.problems.push(Problem::general(format!("--matrix names `{name}`, which no matrix has"), hint));
        }
    }
}
