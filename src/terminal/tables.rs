//! The tables: of stages at the end of a command, and of runs.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use bytesize::ByteSize;
use console::{Style, Term};
use podwright_engine::Outcome;
use podwright_launch::{Phase, RankState, RankStatus, RunRecord, RunState, now};

use super::cells::fold_stages;
use super::columns::columns;
use super::phrases::{activity, duration, helper_restart, outcome_word};
use super::printable;
use super::sweep_table::{shown, sweep_tables};
use crate::summary::{StageSummary, Summary};

/// A plan goes to stdout, and a result to stderr.
pub(crate) fn stage_table(stages: &[StageSummary], is_plan: bool) -> String {
    let row = |stage: &StageSummary| {
        let style = match stage.result {
            Outcome::Ran => Style::new().green(),
            Outcome::Failed => Style::new().red().bold(),
            Outcome::Skipped | Outcome::Undecided => Style::new().yellow(),
            Outcome::Cached => Style::new().dim(),
        };
        let style = if is_plan { style } else { style.for_stderr() };
        let mut cells = vec![style.apply_to(outcome_word(stage.result, is_plan)).to_string(), printable(&stage.id)];
        if !is_plan {
            let has_run = stage.result != Outcome::Skipped;
            cells.push(if has_run { duration(Duration::from_secs_f64(stage.seconds)) } else { String::new() });
        }
        // A failure is printed in full just below.
        cells.push(if stage.result == Outcome::Failed { String::new() } else { printable(&stage.reason) });
        cells
    };
    columns(&stages.iter().map(row).collect::<Vec<_>>(), &if is_plan { Term::stdout() } else { Term::stderr() })
}

pub(super) fn closing(summary: &Summary, shows_every_cell: bool) -> String {
    let stages = if shows_every_cell { &summary.stages } else { &fold_stages(&summary.stages) };
    let mut text = format!("\n{}", stage_table(stages, false));
    if !summary.stages.is_empty() && summary.uploaded_bytes > 0 {
        text += &format!("uploaded {}\n", ByteSize(summary.uploaded_bytes));
    }
    let is_one_run = summary.jobs.len() == 1;
    for job in summary.jobs.values().filter(|job| is_one_run || job.matrix.is_empty()) {
        let Some(run) = &job.run else { continue };
        let attempts = if job.attempts > 1 { format!(" after {} attempts", job.attempts) } else { String::new() };
        text += &match job.state {
            _ if job.stood_in => format!("run {run} stood in\n"),
            RunState::Pending | RunState::Running => {
                format!("run {run} is launched; see `podwright status` and `podwright logs`\n")
            }
            state => format!("run {run} {state}{attempts}\n"),
        };
        if let Some(folder) = &job.output
            && std::fs::read_dir(folder).is_ok_and(|mut listing| listing.next().is_some())
        {
            text += &format!("  output: {folder}\n");
        }
        for (name, value) in &job.values {
            text += &format!("  {name}={}\n", shown(Some(value)));
        }
    }
    if !is_one_run {
        text += &sweep_tables(summary, &Term::stderr());
    }
    text
}

fn since(at: u64, until: Option<u64>) -> String {
    duration(Duration::from_millis(until.unwrap_or_else(now).saturating_sub(at)))
}

pub(crate) fn run_table(records: &[RunRecord]) -> String {
    let row = |RunRecord { run, status }: &RunRecord| {
        let took = status.started.map(|started| since(started, status.finished)).unwrap_or_default();
        vec![
            run.name.clone(),
            status.state().to_string(),
            run.gang().ranks.len().to_string(),
            status.attempt.to_string(),
            since(run.created, None),
            took,
        ]
    };
    let heading = ["RUN", "STATE", "RANKS", "ATTEMPT", "AGE", "TOOK"].map(str::to_owned).to_vec();
    columns(&std::iter::once(heading).chain(records.iter().map(row)).collect::<Vec<_>>(), &Term::stdout())
}

/// `ranks` are those of the current attempt. `silences` says, by rank, how long ago a running rank last wrote.
pub(crate) fn run_details(
    record: &RunRecord,
    ranks: &[RankStatus],
    silences: &BTreeMap<usize, Duration>,
    output: Option<String>,
) -> String {
    const SILENT_COLUMN: usize = 4;
    let RunRecord { run, status } = record;
    let mut text = run_table(std::slice::from_ref(record)) + "\n";
    if let Some(git) = &run.git {
        text += &format!("commit: {}{}\n", git.commit, if git.dirty { " (dirty)" } else { "" });
    }
    if let Some(folder) = output {
        text += &format!("output: {folder}\n");
    }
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
    printable(&format!("{}\n\n{}", text.trim_end(), columns(&rows, &Term::stdout())))
}
