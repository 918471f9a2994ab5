//! A sweep in the live view: how many cells are in each state, and those that need attention.

use std::collections::BTreeMap;

use podwright_engine::{Outcome, Report};
use podwright_launch::{Phase, RankState, RankStatus, RunRecord, RunState};

use super::phrases::activity;

const MOST_CELLS_SHOWN: usize = 5;

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum CellState {
    Failed,
    Running,
    Starting,
    #[default]
    Waiting,
    Succeeded,
    Cached,
    Cancelled,
    Skipped,
}

impl CellState {
    fn word(self) -> &'static str {
        match self {
            Self::Failed => "failed",
            Self::Running => "running",
            Self::Starting => "starting",
            Self::Waiting => "waiting",
            Self::Succeeded => "succeeded",
            Self::Cached => "cached",
            Self::Cancelled => "cancelled",
            Self::Skipped => "skipped",
        }
    }
}

#[derive(Default)]
struct CellView {
    state: CellState,
    /// Why it needs attention.
    trouble: Option<String>,
}

#[derive(Default)]
pub(super) struct SweepView {
    cells: BTreeMap<String, CellView>,
}

impl SweepView {
    pub(super) fn expect(&mut self, cell: &str) {
        self.cells.entry(cell.to_owned()).or_default();
    }

    pub(super) fn start(&mut self, cell: &str) {
        self.cells.entry(cell.to_owned()).or_default().state = CellState::Starting;
    }

    pub(super) fn show_run(&mut self, record: &RunRecord, ranks: &[RankStatus]) {
        let state = match record.status.state() {
            RunState::Pending => CellState::Starting,
            RunState::Running => CellState::Running,
            RunState::Succeeded => CellState::Succeeded,
            RunState::Failed => CellState::Failed,
            RunState::Cancelled => CellState::Cancelled,
        };
        self.cells.insert(record.run.plan.job.clone(), CellView { state, trouble: trouble(record, ranks) });
    }

    pub(super) fn finish(&mut self, cell: &str, report: &Report) {
        let view = self.cells.entry(cell.to_owned()).or_default();
        match report.outcome {
            Outcome::Cached => view.state = CellState::Cached,
            Outcome::Skipped => view.state = CellState::Skipped,
            // It was refused, or its run could no longer be followed.
            Outcome::Failed if !matches!(view.state, CellState::Failed | CellState::Cancelled) => {
                *view = CellView { state: CellState::Failed, trouble: Some(report.reason.clone()) };
            }
            Outcome::Failed | Outcome::Ran | Outcome::Undecided => {}
        }
    }

    pub(super) fn is_at_work(&self) -> bool {
        self.cells.values().any(|cell| matches!(cell.state, CellState::Running | CellState::Starting))
    }

    pub(super) fn counts(&self) -> String {
        let mut counts: BTreeMap<CellState, usize> = BTreeMap::new();
        for cell in self.cells.values() {
            *counts.entry(cell.state).or_default() += 1;
        }
        counts.into_iter().map(|(state, count)| format!("{count} {}", state.word())).collect::<Vec<_>>().join(", ")
    }

    /// Cells that are held up come before those that have failed, since something can still be done for them.
    pub(super) fn troubles(&self) -> Vec<String> {
        let mut troubled: Vec<_> = self.cells.iter().filter(|(_, cell)| cell.trouble.is_some()).collect();
        troubled.sort_by_key(|(_, cell)| cell.state == CellState::Failed);
        let mut lines = Vec::new();
        for (name, cell) in troubled.iter().take(MOST_CELLS_SHOWN) {
            lines.push(format!("  {name}: {}", cell.trouble.as_deref().unwrap_or_default()));
        }
        if troubled.len() > MOST_CELLS_SHOWN {
            lines.push(format!("  and {} more", troubled.len() - MOST_CELLS_SHOWN));
        }
        lines
    }
}

fn trouble(RunRecord { run, status }: &RunRecord, ranks: &[RankStatus]) -> Option<String> {
    let last_cause = || Some(status.causes.last()?.describe(run.gang()));
    match status.phase {
        Phase::Stopping(RunState::Failed) | Phase::Finished(RunState::Failed) => last_cause(),
        Phase::Stopping(_) | Phase::Finished(_) => None,
        Phase::Restarting => Some(format!("restarting: {}", last_cause()?)),
        Phase::Creating | Phase::Launched => {
            let is_held_up = |rank: &&RankStatus| match rank.state {
                RankState::Pending(blocker) => !blocker.is_routine(),
                state => state == RankState::Unreachable,
            };
            let rank = ranks.iter().filter(|rank| status.is_current(rank.id)).find(is_held_up)?;
            Some(format!("{} is {}", run.gang().label(rank.id.rank), activity(rank)))
        }
    }
}
