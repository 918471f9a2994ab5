//! Reads a job's `matrix` into its cells. They are counted before they are made.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::matrix_slips as slips;
use super::order::DeclaredJob;
use super::reader::{Reader, any_text};
use crate::cell::Matrix;
use crate::problem::{Problem, Span};
use crate::suggestions::suggest;
use crate::values::Fault;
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
    /// Of the matrix that was read last.
    key_spans: BTreeMap<String, Span>,
    /// For each swept job, the keys that none of its settings has an expression for.
    unused_keys: HashMap<String, BTreeMap<String, Span>>,
    cells_made: usize,
}

/// Whether any of these jobs has a matrix with the key.
pub(super) fn is_swept(jobs: Option<&Node>, key: &str) -> bool {
    let has_key = |map: &Node| map.entries().iter().any(|entry| entry.key == key);
    let mut matrices = jobs.into_iter().flat_map(Node::entries).filter_map(|job| job.node.get("matrix"));
    matrices.any(|matrix| has_key(matrix) || matrix.items().iter().any(has_key))
}

impl<'a> MatrixReader<'a> {
    pub(super) fn new(replacements: &'a [MatrixKey]) -> Self {
        Self {
            replacements,
            keys_seen: BTreeSet::new(),
            key_spans: BTreeMap::new(),
            unused_keys: HashMap::new(),
            cells_made: 0,
        }
    }

    /// At least one cell, or `None` after a fault. The first key changes slowest.
    pub(super) fn read(&mut self, reader: &mut Reader, node: &Node) -> Option<Vec<Matrix>> {
        let faults_before = reader.faults;
        self.key_spans.clear();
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
        self.key_spans.entry(entry.key.clone()).or_insert(entry.key_span);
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
        let has_map = |node: &Node| matches!(node.value, Value::Map(_));
        if has_map(&entry.node) || entry.node.items().iter().any(has_map) {
            let hint = if matches!(&*name, "include" | "exclude") {
                "to choose single cells, write the whole matrix as a list, with a map for each cell".to_owned()
            } else {
                format!("write `{name}: [0.1, 0.01]`, and put a value that holds `: ` in quotes")
            };
            reader.fault(entry.key_span, format!("`{name}` in a matrix takes a list of values, and no maps"), hint);
            return MatrixKey { name, values: Vec::new() };
        }
        let mut values = Vec::new();
        let mut seen = HashSet::new();
        let items = reader.items(Some(&entry.node));
        reader.warnings.extend(slips::comma_inside_number(items));
        for item in items {
            // Without brackets, even quotes leave it open: `"${{ params.rates }}"` needs them anyway.
            let is_one_value = item.is_quoted() && entry.node.text().is_none();
            let check = |text: &str| {
                if is_one_value {
                    return any_text(text);
                }
                slips::unquoted_value(text, items.len() == 1).map_err(|fault| match item.text() {
                    Some(typed) if typed != text => Fault::new(
                        fault.message,
                        format!("--matrix gives a key several values; if it is meant as one, write [{typed:?}]"),
                    ),
                    _ => fault,
                })
            };
            let Some(value) = reader.value(Some(item), check) else { continue };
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
                row.insert(entry.key.clone(), value_in_row(reader, entry).unwrap_or_default());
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
            let message = format!("the workflow exceeds the limit of {} cells: this matrix has {size}", limits::CELLS);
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

    /// Call it once the cells of the last matrix have been read without a fault.
    pub(super) fn note_unused_keys(&mut self, reader: &mut Reader, job: &str) {
        let used = std::mem::take(&mut reader.used_matrix_keys);
        let mut unused = std::mem::take(&mut self.key_spans);
        unused.retain(|key, _| !used.contains(key));
        for (key, span) in &unused {
            if let Some(job_key) = slips::key_of_job(key) {
                let message = format!("`{key}` is inside the matrix, where it has no effect");
                reader.fault(*span, message, format!("write `{job_key}` beside `matrix`, with the same indentation"));
            }
        }
        self.unused_keys.insert(job.to_owned(), unused);
    }

    /// A sweep whose cells all train with one learning rate looks like any other. Call it once every job has been read.
    pub(super) fn warn_of_equal_cells(&self, reader: &mut Reader, jobs: &[DeclaredJob]) {
        let mut sweeps: BTreeMap<&str, Vec<&Matrix>> = BTreeMap::new();
        let mut needs: HashMap<&str, HashSet<&String>> = HashMap::new();
        for DeclaredJob { job, .. } in jobs {
            if let Some(cell) = &job.cell {
                sweeps.entry(job.declared_name()).or_default().push(&cell.matrix);
                needs.entry(job.declared_name()).or_default().extend(&job.needs);
            }
        }
        for (job, cells) in &sweeps {
            let Some(unused) = self.unused_keys.get(*job) else { continue };
            // A key that a needed job has too chooses among that job's cells.
            let needed: Vec<&Matrix> =
                needs[job].iter().filter_map(|need| Some(sweeps.get(need.as_str())?[0])).collect();
            let has_effect =
                |key: &&String| !unused.contains_key(*key) || needed.iter().any(|it| it.contains_key(*key));
            let effective = cells[0].keys().filter(has_effect).map(String::as_str).collect();
            let Some(key) = slips::key_without_effect(cells, &effective) else { continue };
            let message = format!("job {job:?} never uses `{key}`, so cells that differ only in it do the same work");
            let hint = if reader.params.contains_key(key) {
                format!("write ${{{{ matrix.{key} }}}} in place of ${{{{ params.{key} }}}}")
            } else {
                format!("write ${{{{ matrix.{key} }}}} in its `command`; to repeat a run on purpose, write it in `env`")
            };
            reader.warnings.push(Problem::at(unused[key], message, hint));
        }
    }

    /// Call it once every job has been read.
    pub(super) fn check_replacements(&self, reader: &mut Reader) {
        for MatrixKey { name, values } in self.replacements {
            if reader.has_enough_problems() {
                return;
            }
            if self.keys_seen.contains(name) {
                reader
                    .problems
                    .extend(values.iter().find_map(|value| self.slip_in_replacement(name, value, values.len())));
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

    fn slip_in_replacement(&self, name: &str, value: &str, count: usize) -> Option<Problem> {
        let hint = if value.split_once('=').is_some_and(|(key, _)| key != name && self.keys_seen.contains(key)) {
            format!("each key needs a flag of its own: --matrix {name}=... --matrix {value}")
        } else if slips::is_several_numbers(value)
            || slips::has_lone_parenthesis(value)
            || slips::is_ellipsis(value)
            || (count == 1 && slips::is_range(value))
        {
            "list each value, with commas between; a value that is meant like this goes in the file, in quotes"
                .to_owned()
        } else {
            return None;
        };
        Some(Problem::general(format!("--matrix would take {value:?} as one value of `{name}`"), hint))
    }
}

fn value_in_row(reader: &mut Reader, Entry { key, node, .. }: &Entry) -> Option<String> {
    if matches!(node.value, Value::List(_)) {
        let hint = "to combine lists of values, write the matrix as a map, with no `- ` before its keys";
        reader.fault(node.span, format!("in a list of cells, each cell has one value for `{key}`"), hint);
        return None;
    }
    let quote_it =
        |fault: Fault| Fault::new(fault.message, "write one value here, in straight quotes if it is meant like this");
    let check = |text: &str| {
        if node.is_quoted() { any_text(text) } else { slips::unquoted_value(text, false).map_err(quote_it) }
    };
    reader.value(Some(node), check)
}
