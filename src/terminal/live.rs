//! The live view: the stages at work, transfers with their rates, and ranks that are not running yet.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use bytesize::ByteSize;
use console::{style, truncate_str};
use podwright_launch::{Blocker, Fault, Phase, RECOVERY_TIMEOUT, RankState, RankStatus, Recovery, RunRecord};
use podwright_stages::Transfer;

use super::printable;
use super::tables::duration;
use super::wrap::wrap;

const SPINNER: [char; 10] = ['⠋', '⠙', '⠹', '⠸', '⠼', '⠴', '⠦', '⠧', '⠇', '⠏'];
const FRAMES_BEFORE_SPINNER: usize = 3;

#[derive(Default)]
pub(super) struct Live {
    pub is_closed: bool,
    /// Each with its start and its latest word.
    stages: Vec<(String, Instant, String)>,
    /// By label, with the first one's start.
    transfers: BTreeMap<String, (Instant, Vec<Arc<Transfer>>)>,
    /// By job. Empty while all ranks run, which leaves the screen to their output.
    runs: BTreeMap<String, Vec<String>>,
}

/// What a rank is doing, in a few words.
pub(super) fn activity(rank: &RankStatus) -> String {
    match (rank.state, rank.exit_code) {
        (RankState::Pending(Blocker::Scheduling), _) => "waiting for a node".to_owned(),
        (RankState::Pending(Blocker::Starting), _) => "starting".to_owned(),
        (RankState::Pending(Blocker::Pulling), _) => "pulling its image".to_owned(),
        (RankState::Pending(_), _) => format!("waiting: {}", rank.detail),
        (RankState::Running, _) => "running".to_owned(),
        (RankState::Unreachable, _) => "cut off: its node is not ready".to_owned(),
        (RankState::Succeeded, _) => "succeeded".to_owned(),
        (RankState::Failed(Fault::Exit), Some(code)) => format!("exited with {code}"),
        (RankState::Failed(_), _) => "ended".to_owned(),
    }
}

/// How long a rank is waited for, where that is not long.
pub(super) fn time_limit(rank: &RankStatus) -> Option<String> {
    let RankState::Pending(blocker) = rank.state else { return None };
    (blocker.recovery() == Recovery::Unlikely).then(|| format!("giving up after {RECOVERY_TIMEOUT:?}"))
}

impl Live {
    pub(super) fn start(&mut self, id: &str, reason: &str) {
        self.stages.push((id.to_owned(), Instant::now(), reason.to_owned()));
    }

    pub(super) fn say(&mut self, id: &str, line: &str) {
        if let Some((.., word)) = self.stages.iter_mut().find(|(known, ..)| known == id) {
            line.trim().clone_into(word);
        }
    }

    pub(super) fn finish(&mut self, id: &str) {
        self.stages.retain(|(known, ..)| known != id);
    }

    pub(super) fn add_transfer(&mut self, transfer: &Arc<Transfer>) {
        self.transfers
            .entry(transfer.label.clone())
            .or_insert_with(|| (Instant::now(), Vec::new()))
            .1
            .push(Arc::clone(transfer));
    }

    pub(super) fn show_run(&mut self, RunRecord { run, status }: &RunRecord, ranks: &[RankStatus]) {
        // Ranks that do the same share a line.
        let mut groups: BTreeMap<String, Vec<usize>> = BTreeMap::new();
        let mut is_settled = status.phase == Phase::Launched;
        for rank in ranks.iter().filter(|rank| rank.id.attempt == status.attempt) {
            // First, where a cut line keeps it.
            let limit = time_limit(rank).map_or_else(String::new, |limit| limit + " of ");
            groups.entry(limit + &activity(rank)).or_default().push(rank.id.rank);
            is_settled &= matches!(rank.state, RankState::Running | RankState::Succeeded);
        }
        let line = |(what, ranks): (String, Vec<usize>)| match ranks.len() {
            1 => format!("  {}: {what}", run.gang().label(ranks[0])),
            count => format!("  {} and {} more: {what}", run.gang().label(ranks[0]), count - 1),
        };
        let heading = format!("{} {}", if status.phase.is_stopping() { "stopping" } else { "starting" }, run.name);
        let lines = std::iter::once(heading)
            .chain(groups.into_iter().map(line))
            .filter(|_| !is_settled && !status.is_finished());
        self.runs.insert(run.plan.job.clone(), lines.collect());
        self.finish(&format!("launch:{}", run.plan.job));
    }

    pub(super) fn draw(&mut self, frame: usize, rows: usize, columns: usize) -> String {
        let spinner = style(SPINNER[frame % SPINNER.len()]).cyan().for_stderr();
        let width = self.stages.iter().map(|(id, ..)| id.len()).max().unwrap_or(0);
        let mut lines = Vec::new();
        for (id, began, word) in &self.stages {
            lines.push(format!(
                "{spinner} {id:width$} {:>6}  {}",
                duration(began.elapsed()),
                style(printable(word)).dim().for_stderr()
            ));
        }
        // The other holder of a transfer is the stream that makes it.
        self.transfers.retain(|_, (_, transfers)| transfers.iter().any(|transfer| Arc::strong_count(transfer) > 1));
        for (label, (began, transfers)) in &self.transfers {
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
        live.say("build:loader", &"Compiling\n\x1b[2J".repeat(30));
        live.add_transfer(&transfer);
        let view = live.draw(0, 10, 80);
        assert_eq!(view.lines().map(|line| console::measure_text_width(line) < 80).collect::<Vec<_>>(), [true; 2]);
        assert!(view.contains("1.0 MiB of 4.0 MiB at ") && !view.contains("[2J"), "{view}");
        assert_eq!(live.draw(0, 1, 80).lines().count(), 1);

        drop(transfer);
        live.finish("build:loader");
        assert_eq!(live.draw(0, 10, 80), "");
        assert!(live.draw(FRAMES_BEFORE_SPINNER, 10, 80).ends_with("working"));
    }
}
