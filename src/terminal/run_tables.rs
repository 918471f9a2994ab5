//! What `status` prints: the tables of runs and of submissions, and the details of one.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use console::{Term, truncate_str};
use podwright_launch::{Git, Phase, RankState, RankStatus, RunRecord, RunState, SubmissionRecord, now};

use super::columns::columns;
use super::phrases::{activity, duration, helper_restart};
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
fn escaped(text: &str) -> Cow<'_, str> {
    if text.contains(char::is_control) { text.escape_debug().to_string().into() } else { text.into() }
}

/// Puts it before the last column, unless it is empty. The first row is the heading.
fn add_column(rows: &mut [Vec<String>], heading: &str, cells: impl Iterator<Item = Option<String>>) {
    let cells: Vec<Option<String>> = cells.collect();
    if cells.iter().any(Option::is_some) {
        for (row, cell) in rows.iter_mut().zip(std::iter::once(Some(heading.to_owned())).chain(cells)) {
            row.insert(row.len() - 1, cell.unwrap_or_default());
        }
    }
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

fn commit_line(git: Option<&Git>) -> String {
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

/// As a shell would take it.
fn quoted(word: &str) -> String {
    let is_plain = |c: char| c.is_alphanumeric() || "-_=/.,:@%+".contains(c);
    if !word.is_empty() && word.chars().all(is_plain) {
        word.to_owned()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

fn pairs_line(label: &str, pairs: &BTreeMap<String, String>) -> String {
    let pairs: Vec<String> = pairs.iter().map(|(name, value)| format!("{name}={}", quoted(&escaped(value)))).collect();
    if pairs.is_empty() { String::new() } else { format!("{label}: {}\n", pairs.join(" ")) }
}

/// One line if all ranks agree, and otherwise one for each first rank that has something new.
fn lines_by_rank(label: &str, record: &RunRecord, text_of: impl Fn(usize) -> Option<String>) -> String {
    let gang = record.run.gang();
    let mut found: Vec<(usize, String)> = Vec::new();
    for rank in gang.first_rank_of_each_shape() {
        if let Some(text) = text_of(rank).filter(|text| found.iter().all(|(_, known)| known != text)) {
            found.push((rank, text));
        }
    }
    match &found[..] {
        [(0, only)] => format!("{label}: {only}\n"),
        _ => found.iter().map(|(rank, text)| format!("{label} of {}: {text}\n", gang.label(*rank))).collect(),
    }
}

/// What was launched, when, and from what.
fn launch_details(record: &RunRecord, job: &JobSummary) -> String {
    let RunRecord { run, status } = record;
    let mut text = format!("job: {}/{}\n", run.plan.workflow, run.plan.job);
    text += &pairs_line("params", &run.plan.params);
    text += &lines_by_rank("command", record, |rank| {
        let words = run.command(rank, job.output.as_deref())?;
        Some(words.iter().map(|word| quoted(word)).collect::<Vec<_>>().join(" "))
    });
    text += &lines_by_rank("image", record, |rank| job.ranks[rank].image.clone());
    text += &format!("created: {}\n", timestamp(run.created));
    if let Some(started) = status.started {
        text += &format!("started: {}\n", timestamp(started));
    }
    text += &commit_line(run.git.as_ref());
    for (name, upstream) in run.upstream.iter().filter(|(_, upstream)| upstream.stood_in) {
        text += &format!("from: {name}={}\n", upstream.name);
    }
    if let Some(folder) = &job.output {
        text += &format!("output: {folder}\n");
    }
    text + &pairs_line("values", &status.values)
}

/// `ranks` are those of the current attempt. `silences` says, by rank, how long ago a running rank last wrote.
pub(crate) fn run_details(
    record: &RunRecord,
    job: &JobSummary,
    ranks: &[RankStatus],
    silences: &BTreeMap<usize, Duration>,
) -> String {
    const SILENT_COLUMN: usize = 4;
    let RunRecord { run, status } = record;
    let mut text = run_table(std::slice::from_ref(record)) + "\n" + &launch_details(record, job);
    for cause in &status.causes {
        text += &format!("attempt {}: {}\n", cause.attempt, cause.describe(run.gang()));
    }
    for (rank, restart) in &status.helper_restarts {
        text += &format!("attempt {}: {}\n", status.attempt, helper_restart(run.gang(), *rank, restart));
    }
    let by_number: HashMap<usize, &RankStatus> = ranks.iter().map(|rank| (rank.id.rank, rank)).collect();
    let blamed = status.causes.last().filter(|cause| cause.attempt == status.attempt).and_then(|cause| cause.rank);
    let mut rows = vec![["RANK", "NAME", "NODE", "EXIT", "SILENT", "STATE"].map(str::to_owned).to_vec()];
    for number in 0..run.gang().ranks.len() {
        let result = status.ranks.get(&number).cloned().unwrap_or_default();
        let state = match by_number.get(&number) {
            _ if blamed == Some(number) => "failed".to_owned(),
            _ if result.succeeded => "succeeded".to_owned(),
            Some(rank) if !matches!(rank.state, RankState::Succeeded | RankState::Failed(_)) => activity(rank),
            None if status.phase == Phase::Launched && status.helper_restarts.contains_key(&number) => {
                "restarting".to_owned()
            }
            _ => "stopped".to_owned(),
        };
        let exit_code = result.exit_code.map(|code| code.to_string()).unwrap_or_default();
        rows.push(vec![
            number.to_string(),
            run.gang().label(number),
            result.node.unwrap_or_default(),
            exit_code,
            silences.get(&number).copied().map(duration).unwrap_or_default(),
            state,
        ]);
    }
    if silences.is_empty() {
        for row in &mut rows {
            row.remove(SILENT_COLUMN);
        }
    }
    add_column(&mut rows, "POD", job.ranks.iter().map(|rank| rank.pod.clone()));
    add_column(&mut rows, "CONTAINER", job.ranks.iter().map(|rank| rank.container.clone()));
    printable(&format!("{}\n\n{}", text.trim_end(), columns(&rows, &Term::stdout())))
}
