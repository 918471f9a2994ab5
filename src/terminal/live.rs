//! The live view: the stages at work, transfers with their rates, ranks that are not running yet, and sweeps.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use bytesize::ByteSize;
use console::{style, truncate_str};
use podwright_engine::Report;
use podwright_launch::{Phase, RankState, RankStatus, RunRecord};
use podwright_spec::declared_name;
use podwright_stages::Transfer;

use super::cells::cell_of_stage;
use super::phrases::{activity, duration, time_limit};
use super::printable;
use super::sweep_view::SweepView;
use super::wrap::wrap;

const SPINNER: [char; 10] = ['⠋', '⠙', '⠹', '⠸', '⠼', '⠴', '⠦', '⠧', '⠇', '⠏'];
const FRAMES_BEFORE_SPINNER: usize = 3;

#[derive(Default)]
pub(super) struct Live {
    pub is_closed: bool,
    stages: Vec<ActiveStage>,
    /// By label.
    transfers: BTreeMap<String, TransferGroup>,
    /// By job. Empty while all ranks run, which leaves the screen to their output.
    runs: BTreeMap<String, Vec<String>>,
    /// By the swept job's name.
    sweeps: BTreeMap<String, SweepView>,
}

struct ActiveStage {
    id: String,
    began: Instant,
    /// Why it runs, and later its builder's latest line.
    last_line: String,
}

/// Transfers that are shown as one.
struct TransferGroup {
    began: Instant,
    transfers: Vec<Arc<Transfer>>,
}

impl Live {
    fn sweep_of(&mut self, cell: &str) -> &mut SweepView {
        self.sweeps.entry(declared_name(cell).to_owned()).or_default()
    }

    pub(super) fn expect_cell(&mut self, cell: &str) {
        self.sweep_of(cell).expect(cell);
    }

    pub(super) fn start(&mut self, id: &str, reason: &str) {
        if let Some(cell) = cell_of_stage(id) {
            return self.sweep_of(cell).start(cell);
        }
        self.stages.push(ActiveStage { id: id.to_owned(), began: Instant::now(), last_line: reason.to_owned() });
    }

    pub(super) fn show_line(&mut self, id: &str, line: &str) {
        if let Some(stage) = self.stages.iter_mut().find(|stage| stage.id == id) {
            line.trim().clone_into(&mut stage.last_line);
        }
    }

    pub(super) fn finish(&mut self, report: &Report) {
        match cell_of_stage(&report.id) {
            Some(cell) => self.sweep_of(cell).finish(cell, report),
            None => self.hide_stage(&report.id),
        }
    }

    fn hide_stage(&mut self, id: &str) {
        self.stages.retain(|stage| stage.id != id);
    }

    pub(super) fn add_transfer(&mut self, transfer: &Arc<Transfer>) {
        self.transfers
            .entry(transfer.label.clone())
            .or_insert_with(|| TransferGroup { began: Instant::now(), transfers: Vec::new() })
            .transfers
            .push(Arc::clone(transfer));
    }

    pub(super) fn show_run(&mut self, record: &RunRecord, ranks: &[RankStatus]) {
        let RunRecord { run, status } = record;
        if run.plan.cell.is_some() {
            return self.sweep_of(&run.plan.job).show_run(record, ranks);
        }
        // Ranks that do the same share a line.
        let mut groups: BTreeMap<String, Vec<usize>> = BTreeMap::new();
        let mut is_settled = status.phase == Phase::Launched;
        for rank in ranks.iter().filter(|rank| status.is_current(rank.id)) {
            // First, where a cut line keeps it.
            let limit = time_limit(status, rank).map_or_else(String::new, |limit| limit + " of ");
            groups.entry(limit + &activity(rank)).or_default().push(rank.id.rank);
            is_settled &= matches!(rank.state, RankState::Running | RankState::Succeeded);
        }
        let mut lines = Vec::new();
        if !is_settled && !status.is_finished() {
            lines.push(format!("{} {}", if status.phase.is_stopping() { "stopping" } else { "starting" }, run.name));
            for (activity, ranks) in groups {
                let others = if ranks.len() > 1 { format!(" and {} more", ranks.len() - 1) } else { String::new() };
                lines.push(format!("  {}{others}: {activity}", run.gang().label(ranks[0])));
            }
        }
        self.runs.insert(run.plan.job.clone(), lines);
        self.hide_stage(&format!("launch:{}", run.plan.job));
    }

    pub(super) fn draw(&mut self, frame: usize, rows: usize, columns: usize) -> String {
        let spinner = style(SPINNER[frame % SPINNER.len()]).cyan().for_stderr();
        let width = self.stages.iter().map(|stage| stage.id.len()).max().unwrap_or(0);
        let mut lines = Vec::new();
        for ActiveStage { id, began, last_line } in &self.stages {
            lines.push(format!(
                "{spinner} {id:width$} {:>6}  {}",
                duration(began.elapsed()),
                style(printable(last_line)).dim().for_stderr()
            ));
        }
        // The other holder of a transfer is the stream that makes it.
        self.transfers.retain(|_, group| group.transfers.iter().any(|transfer| Arc::strong_count(transfer) > 1));
        for (label, TransferGroup { began, transfers }) in &self.transfers {
            let done: u64 = transfers.iter().map(|transfer| transfer.done.load(Ordering::Relaxed)).sum();
            let size = transfers.iter().map(|transfer| transfer.size).fold(0, u64::saturating_add);
            let rate = ByteSize((done as f64 / began.elapsed().as_secs_f64().max(0.1)) as u64);
            lines.push(format!("{spinner} {} of {} at {rate}/s  {}", ByteSize(done), ByteSize(size), printable(label)));
        }
        for run in self.runs.values().filter(|lines| !lines.is_empty()) {
            lines.push(format!("{spinner} {}", run[0]));
            // A scheduler's reason is long, and its end matters.
            for line in &run[1..] {
                lines.extend(wrap(&printable(line), 4, Some(columns)).lines().take(3).map(str::to_owned));
            }
        }
        for (job, sweep) in &self.sweeps {
            let mark = if sweep.is_at_work() { spinner.to_string() } else { " ".to_owned() };
            lines.push(format!("{mark} {job}: {}", sweep.counts()));
        }
        // After all the counts, which a short terminal must not lose.
        for line in self.sweeps.values().flat_map(SweepView::troubles) {
            lines.extend(wrap(&printable(&line), 4, Some(columns)).lines().take(2).map(str::to_owned));
        }
        // A stage is announced once its inputs are read, and reading large ones takes a while.
        if lines.is_empty() && self.runs.is_empty() && frame >= FRAMES_BEFORE_SPINNER {
            lines.push(format!("{spinner} working"));
        }
        let lines = lines
            .iter()
            .take(rows.max(1))
            .map(|line| truncate_str(&line.replace(['\n', '\t'], " "), columns.saturating_sub(1), "…").into_owned());
        lines.collect::<Vec<_>>().join("\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_view_fits_the_terminal_and_shows_a_transfer_until_it_ends() {
        let mut live = Live::default();
        let transfer = Arc::new(Transfer { label: "push trainer".to_owned(), size: 4 << 20, done: (1 << 20).into() });
        live.start("build:loader", "first run");
        live.show_line("build:loader", &"Compiling\n\x1b[2J".repeat(30));
        live.add_transfer(&transfer);
        let view = live.draw(0, 10, 80);
        assert_eq!(view.lines().map(|line| console::measure_text_width(line) < 80).collect::<Vec<_>>(), [true; 2]);
        assert!(view.contains("1.0 MiB of 4.0 MiB at ") && !view.contains("[2J"), "{view}");
        assert_eq!(live.draw(0, 1, 80).lines().count(), 1);

        drop(transfer);
        live.hide_stage("build:loader");
        assert_eq!(live.draw(0, 10, 80), "");
        assert!(live.draw(FRAMES_BEFORE_SPINNER, 10, 80).ends_with("working"));
    }

    #[test]
    fn a_sweep_is_counts_and_the_cells_that_need_attention() {
        let mut live = Live::default();
        let id = |seed: usize| format!("launch:train[seed={seed}]");
        for seed in 0..1000 {
            live.expect_cell(&format!("train[seed={seed}]"));
        }
        for seed in 0..100 {
            live.start(&id(seed), "first run");
        }
        for seed in 0..90 {
            live.finish(&Report {
                id: id(seed),
                kind: "launch",
                outcome: if seed < 7 { podwright_engine::Outcome::Failed } else { podwright_engine::Outcome::Cached },
                reason: "over the quota".to_owned(),
                elapsed: std::time::Duration::ZERO,
                failure: None,
                after: Vec::new(),
            });
        }
        let view = live.draw(0, 20, 80);
        let lines: Vec<&str> = view.lines().collect();
        assert!(lines[0].ends_with("train: 7 failed, 10 starting, 900 waiting, 83 cached"), "{view}");
        assert_eq!((lines[1], lines[6], lines.len()), ("  train[seed=0]: over the quota", "  and 2 more", 7));
    }
}
