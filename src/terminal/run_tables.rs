//! What `status` prints: the tables of runs, of submissions, and of a submission's jobs.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use console::{Term, truncate_str};
use podwright_launch::{Git, RunRecord, RunState, SubmissionRecord, now};

use super::columns::columns;
use super::phrases::duration;
use super::printable;
use crate::summary::{JobSummary, is_restarting, timestamp};

const WIDEST_VALUE: usize = 40;
const MOST_VALUE_COLUMNS: usize = 12;

fn since(at: u64, until: Option<u64>) -> String {
    duration(Duration::from_millis(until.unwrap_or_else(now).saturating_sub(at)))
}

fn words<const N: usize>(words: [&str; N]) -> Vec<String> {
    words.map(str::to_owned).to_vec()
}

/// Users' text on one line. Nothing is dropped, so values that differ look different.
pub(super) fn escaped(text: &str) -> Cow<'_, str> {
    if text.contains(char::is_control) { text.escape_debug().to_string().into() } else { text.into() }
}

/// Appends a column for each of these names. The first row is the heading, and `maps` has one map for each other row.
fn add_named_columns<'a>(
    rows: &mut [Vec<String>],
    names: impl IntoIterator<Item = &'a String>,
    maps: &[BTreeMap<String, String>],
) {
    for name in names {
        rows[0].push(escaped(name).into_owned());
        for (row, map) in rows[1..].iter_mut().zip(maps) {
            let value = escaped(map.get(name).map_or("", String::as_str));
            row.push(truncate_str(&value, WIDEST_VALUE, "…").into_owned());
        }
    }
}

fn state_word(RunRecord { status, .. }: &RunRecord) -> String {
    if is_restarting(status) { "restarting".to_owned() } else { status.state().to_string() }
}

/// `records` are in the order of their launches, and the table has the newest first. Each param and matrix key in which
/// they differ has a column.
pub(crate) fn run_table(records: &[RunRecord]) -> String {
    let mut rows = vec![words(["RUN", "STATE", "RANKS", "ATTEMPT", "AGE", "TOOK"])];
    let mut settings = Vec::new();
    for record in records.iter().rev() {
        let RunRecord { run, status } = record;
        rows.push(vec![
            run.name.clone(),
            state_word(record),
            run.gang().ranks.len().to_string(),
            status.attempt.to_string(),
            since(run.created, None),
            status.started.map(|started| since(started, status.finished)).unwrap_or_default(),
        ]);
        let mut own = run.plan.params.clone();
        own.extend(run.plan.cell.iter().flat_map(|cell| cell.matrix.clone()));
        settings.push(own);
    }
    let mut first_values = HashMap::new();
    let mut differing = BTreeSet::new();
    for (name, value) in settings.iter().flatten() {
        if *first_values.entry(name).or_insert(value) != value {
            differing.insert(name);
        }
    }
    add_named_columns(&mut rows, differing, &settings);
    columns(&rows, &Term::stdout())
}

/// `records` are in the order in which they were submitted, and the table has the newest first.
pub(crate) fn submission_table(records: &[SubmissionRecord]) -> String {
    let mut rows = vec![words(["SUBMISSION", "STATE", "JOBS", "SUCCEEDED", "FAILED", "AGE", "TOOK"])];
    for SubmissionRecord { submission, status } in records.iter().rev() {
        let count = |state: RunState| status.jobs.values().filter(|job| job.state == state).count().to_string();
        rows.push(vec![
            submission.name.clone(),
            status.state().to_string(),
            submission.jobs.len().to_string(),
            count(RunState::Succeeded),
            count(RunState::Failed),
            since(submission.created, None),
            since(submission.created, status.finished),
        ]);
    }
    columns(&rows, &Term::stdout())
}

pub(super) fn commit_line(git: Option<&Git>) -> String {
    git.map(|git| format!("commit: {}{}\n", git.commit, if git.dirty { " (dirty)" } else { "" })).unwrap_or_default()
}

/// `jobs` has each of the submission's.
pub(crate) fn submission_details(record: &SubmissionRecord, jobs: &BTreeMap<String, JobSummary>) -> String {
    let SubmissionRecord { submission, status } = record;
    let mut text = submission_table(std::slice::from_ref(record));
    text += &format!("\nsubmitted: {}\n{}", timestamp(submission.created), commit_line(submission.git.as_ref()));
    if let Some(error) = &status.error {
        text += &format!("error: {error}\n");
    }
    let mut rows = vec![words(["JOB", "STATE", "RUN"])];
    let mut values = Vec::new();
    for name in &submission.jobs {
        let job = &jobs[name];
        let state = match status.jobs.get(name) {
            Some(progress) if progress.is_reused => "cached".to_owned(),
            None if job.state == RunState::Pending && status.is_finished() => "skipped".to_owned(),
            None if job.state == RunState::Pending => "waiting".to_owned(),
            _ if job.is_restarting => "restarting".to_owned(),
            _ => job.state.to_string(),
        };
        rows.push(vec![escaped(name).into_owned(), state, job.run.clone().unwrap_or_default()]);
        values.push(job.values.clone());
        if let Some(error) = &job.error {
            text += &format!("{name}: {error}\n");
        }
    }
    for (name, run) in &submission.stand_ins {
        text += &format!("from: {name}={run}\n");
    }
    let names: BTreeSet<&String> = values.iter().flat_map(BTreeMap::keys).collect();
    add_named_columns(&mut rows, names.into_iter().take(MOST_VALUE_COLUMNS), &values);
    printable(&format!("{text}\n{}", columns(&rows, &Term::stdout())))
}
