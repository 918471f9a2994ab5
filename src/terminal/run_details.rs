//! What `status RUN` prints: what was launched, and how each rank fares.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use console::Term;
use podwright_launch::{Phase, RankState, RankStatus, RunRecord};

use super::columns::columns;
use super::phrases::{activity, duration, helper_restart};
use super::printable;
use super::run_tables::{commit_line, escaped, run_table};
use crate::summary::{JobSummary, timestamp};

/// Puts it before the last column, unless it is empty. The first row is the heading.
fn add_column(rows: &mut [Vec<String>], heading: &str, cells: impl Iterator<Item = Option<String>>) {
    let cells: Vec<Option<String>> = cells.collect();
    if cells.iter().any(Option::is_some) {
        for (row, cell) in rows.iter_mut().zip(std::iter::once(Some(heading.to_owned())).chain(cells)) {
            row.insert(row.len() - 1, cell.unwrap_or_default());
        }
    }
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
    match (job.slurm_job, &job.waits_for) {
        (Some(id), Some(reason)) => text += &format!("slurm job: {id}, waiting ({reason})\n"),
        (Some(id), None) => text += &format!("slurm job: {id}\n"),
        (None, _) => {}
    }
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
