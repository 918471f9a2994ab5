//! The table of stages, and what else ends a command.

use std::time::Duration;

use bytesize::ByteSize;
use console::{Style, Term};
use podwright_engine::Outcome;
use podwright_launch::RunState;

use super::cells::fold_stages;
use super::columns::columns;
use super::phrases::{duration, outcome_word};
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
            && (job.is_on_cluster || std::fs::read_dir(folder).is_ok_and(|mut listing| listing.next().is_some()))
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
