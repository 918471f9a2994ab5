//! The table that a sweep ends with.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use console::Term;
use podwright_engine::Outcome;
use podwright_spec::declared_name;

use super::cells::cell_of_stage;
use super::columns::columns;
use super::phrases::{duration, outcome_word};
use super::printable;
use crate::summary::{JobSummary, Summary};

const MOST_VALUE_COLUMNS: usize = 12;
const WIDEST_VALUE: usize = 40;

struct CellRow<'a> {
    name: &'a str,
    job: &'a JobSummary,
}

/// For each swept job that has runs: its cells' matrix, state, time and values.
pub(super) fn sweep_tables(summary: &Summary, terminal: &Term) -> String {
    let mut sweeps: BTreeMap<&str, Vec<CellRow>> = BTreeMap::new();
    for (name, job) in summary.jobs.iter().filter(|(_, job)| !job.matrix.is_empty()) {
        sweeps.entry(declared_name(name)).or_default().push(CellRow { name, job });
    }
    let stages = summary.stages.iter();
    let outcomes: HashMap<&str, Outcome> =
        stages.filter_map(|stage| Some((cell_of_stage(&stage.id)?, stage.result))).collect();
    let mut text = String::new();
    for (name, mut cells) in sweeps {
        if cells.iter().any(|cell| cell.job.run.is_some()) {
            cells.sort_by(|a, b| compare_matrices(a.job, b.job));
            text += &format!("\n{name}:\n{}", sweep_table(&cells, &outcomes, terminal));
        }
    }
    text
}

fn sweep_table(cells: &[CellRow], outcomes: &HashMap<&str, Outcome>, terminal: &Term) -> String {
    let keys: BTreeSet<&String> = cells.iter().flat_map(|cell| cell.job.matrix.keys()).collect();
    let all_names: BTreeSet<&String> = cells.iter().flat_map(|cell| cell.job.values.keys()).collect();
    let names: Vec<&String> = all_names.iter().copied().take(MOST_VALUE_COLUMNS).collect();

    let mut heading: Vec<String> = keys.iter().map(|key| (*key).clone()).collect();
    heading.extend(["STATE".to_owned(), "TOOK".to_owned()]);
    heading.extend(names.iter().map(|name| (*name).clone()));
    heading.push("RUN".to_owned());
    let mut rows = vec![heading];
    for CellRow { name, job } in cells {
        let mut row: Vec<String> = keys.iter().map(|key| shown(job.matrix.get(*key))).collect();
        row.push(match outcomes.get(name) {
            _ if job.stood_in => "stood in".to_owned(),
            Some(outcome) if job.run.is_none() => outcome_word(*outcome, false).to_owned(),
            _ => job.state.to_string(),
        });
        row.push(job.seconds.map(|seconds| duration(Duration::from_secs_f64(seconds))).unwrap_or_default());
        row.extend(names.iter().map(|name| shown(job.values.get(*name))));
        row.push(job.run.clone().unwrap_or_default());
        rows.push(row);
    }
    let mut text = columns(&rows, terminal);
    if all_names.len() > names.len() {
        text += &format!("--json has all {} values of each cell\n", all_names.len());
    }
    text
}

pub(super) fn shown(text: Option<&String>) -> String {
    let text = printable(text.map_or("", String::as_str)).replace(['\n', '\t'], " ");
    console::truncate_str(&text, WIDEST_VALUE, "…").into_owned()
}

/// Numbers go by size, and before any other text.
fn compare_matrices(a: &JobSummary, b: &JobSummary) -> Ordering {
    let size = |text: &str| text.parse().unwrap_or(f64::INFINITY);
    for (a, b) in a.matrix.values().zip(b.matrix.values()) {
        let order = f64::total_cmp(&size(a), &size(b)).then_with(|| a.cmp(b));
        if order.is_ne() {
            return order;
        }
    }
    a.matrix.len().cmp(&b.matrix.len())
}
