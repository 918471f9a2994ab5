//! Everything that is shown. Ranks' output goes to stdout and all else to stderr; a closed pipe is never an error.

mod cells;
mod columns;
mod diagnostics;
mod graph;
mod input;
mod live;
mod output;
mod phrases;
mod rank_output;
mod raw_mode;
mod run_details;
mod run_tables;
mod step_summary;
mod supervisor_log;
mod sweep_table;
mod sweep_view;
mod tables;
mod wrap;

use std::collections::HashSet;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;
use podwright_engine::{Outcome, Progress, Report};
use podwright_launch::{Observer, Phase, RankState, RankStatus, Run, RunRecord};
use podwright_spec::{Job, Problems};
use podwright_stages::{Reporter, Transfer};
use tokio_util::sync::CancellationToken;

pub(crate) use self::cells::{cell_of_stage, fold_graph, fold_stages};
pub(crate) use self::graph::draw_graph;
pub(crate) use self::input::typed_input;
use self::live::Live;
use self::output::{Output, Stream, WriteError};
pub(crate) use self::phrases::counted;
pub(crate) use self::raw_mode::{RawMode, follow_size};
pub(crate) use self::run_details::run_details;
pub(crate) use self::run_tables::{run_table, submission_details, submission_table};
pub(crate) use self::step_summary::append_step_summary;
pub(crate) use self::supervisor_log::SupervisorLog;
pub(crate) use self::tables::stage_table;
use crate::fatal::Fatal;
use crate::summary::Summary;

const FRAME: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Verbosity {
    Quiet,
    Normal,
    Verbose,
}

pub(crate) struct Terminal {
    verbosity: Verbosity,
    /// Stdout is kept for the summary.
    json: bool,
    /// Holds the live view, where stderr is a terminal.
    bar: Option<ProgressBar>,
    stdout: Arc<Output>,
    stderr: Arc<Output>,
    live: Mutex<Live>,
    mentioned: Mutex<HashSet<String>>,
    pub output_closed: CancellationToken,
}

/// Keeps text from elsewhere from moving the cursor.
fn printable(text: &str) -> String {
    console::strip_ansi_codes(text).chars().filter(|c| !c.is_control() || matches!(c, '\n' | '\t')).collect()
}

impl Terminal {
    pub(crate) fn new(verbosity: Verbosity, json: bool) -> Arc<Self> {
        let is_live = verbosity != Verbosity::Quiet
            && std::io::stderr().is_terminal()
            && std::env::var("TERM").is_ok_and(|name| name != "dumb");
        let bar = is_live.then(|| {
            ProgressBar::new_spinner()
                .with_style(ProgressStyle::with_template("{msg}").unwrap_or_else(|_| ProgressStyle::default_spinner()))
        });
        let terminal = Arc::new(Self {
            verbosity,
            json,
            bar,
            stdout: Output::new(Stream::Stdout),
            stderr: Output::new(Stream::Stderr),
            live: Mutex::default(),
            mentioned: Mutex::default(),
            output_closed: CancellationToken::new(),
        });
        if is_live {
            let terminal = Arc::downgrade(&terminal);
            std::thread::spawn(move || animate(&terminal));
        }
        terminal
    }

    /// Takes the live view away for good.
    pub(crate) fn close(&self) {
        self.live.lock().is_closed = true;
        self.remove_live_view();
    }

    /// From now on progress is told in plain lines.
    pub(crate) fn remove_live_view(&self) {
        if let Some(bar) = &self.bar {
            bar.finish_and_clear();
        }
    }

    /// What a rank writes to the terminal that it was given.
    pub(crate) fn show_raw(&self, bytes: Vec<u8>) {
        _ = if self.json { &self.stderr } else { &self.stdout }.write(bytes);
    }

    /// For a command that is told to end, which must not wait for ever for someone to read its output.
    pub(crate) fn limit_waits(&self) {
        self.stdout.interrupt();
        self.stderr.interrupt();
    }

    /// Must be called before the process exits.
    pub(crate) fn flush(&self) {
        self.stderr.flush();
    }

    fn write_error(&self, text: &str) {
        above_live_view(self.bar.as_ref(), || self.stderr.write_message(text.into()));
    }

    pub(crate) fn print(&self, text: &str) {
        above_live_view(self.bar.as_ref(), || _ = self.stdout.write(text.into()));
    }

    /// For output that is too large to hold in memory. A write fails once the reader has left.
    pub(crate) fn buffered_stdout(&self) -> impl Write {
        BufWriter::with_capacity(1 << 16, Stdout(self))
    }

    pub(crate) fn print_summary(&self, summary: &Summary) {
        let mut stdout = self.buffered_stdout();
        if serde_json::to_writer_pretty(&mut stdout, summary).is_ok() {
            _ = writeln!(stdout);
        }
    }

    pub(crate) fn progress(&self, message: &str) {
        if self.verbosity >= Verbosity::Normal {
            self.write_error(&format!("{}\n", printable(message)));
        }
    }

    /// For what the live view shows by itself.
    fn plain_progress(&self, message: &str) {
        if self.bar.as_ref().is_none_or(ProgressBar::is_finished) && !self.live.lock().is_closed {
            self.progress(message);
        }
    }

    /// Shows the transfer while the work lasts: in the live view, or else as a line now and then.
    pub(crate) async fn with_progress<T>(&self, transfer: &Arc<Transfer>, work: impl Future<Output = T>) -> T {
        const LINE_EVERY: Duration = Duration::from_secs(10);
        if self.bar.is_some() {
            self.live.lock().add_transfer(transfer);
        }
        let mut work = std::pin::pin!(work);
        loop {
            if let Ok(result) = tokio::time::timeout(LINE_EVERY, &mut work).await {
                return result;
            }
            let [done, size] = [transfer.done.load(Ordering::Relaxed), transfer.size].map(bytesize::ByteSize);
            self.plain_progress(&format!("{}: {done} of {size}", transfer.label));
        }
    }

    fn is_first_mention(&self, topic: String) -> bool {
        self.mentioned.lock().insert(topic)
    }

    pub(crate) fn warning(&self, message: &str) {
        self.write_error(&diagnostics::warning(message));
    }

    pub(crate) fn warnings(&self, problems: &Problems) {
        self.write_error(&diagnostics::problems(problems, false));
    }

    pub(crate) fn fatal(&self, fatal: &Fatal) {
        self.write_error(&match fatal {
            Fatal::Problems(problems) => diagnostics::problems(problems, true),
            Fatal::Failures(failures) => failures.iter().map(diagnostics::failure).collect(),
        });
    }

    /// Lets the live view count the cells that have not started.
    pub(crate) fn expect_cells(&self, jobs: &[Job]) {
        let mut live = self.live.lock();
        for job in jobs.iter().filter(|job| job.cell.is_some()) {
            live.expect_cell(&job.name);
        }
    }

    pub(crate) fn shows_every_cell(&self) -> bool {
        self.verbosity == Verbosity::Verbose
    }

    pub(crate) fn closing_table(&self, summary: &Summary) {
        self.close();
        if self.verbosity >= Verbosity::Normal {
            self.write_error(&tables::closing(summary, self.shows_every_cell()));
        }
    }
}

struct Stdout<'a>(&'a Terminal);

impl Write for Stdout<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match above_live_view(self.0.bar.as_ref(), || self.0.stdout.write(bytes.to_vec())) {
            Ok(()) => Ok(bytes.len()),
            Err(_) => Err(io::ErrorKind::BrokenPipe.into()),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn above_live_view<T>(bar: Option<&ProgressBar>, write: impl FnOnce() -> T) -> T {
    match bar.filter(|bar| !bar.is_finished()) {
        Some(bar) => bar.suspend(write),
        None => write(),
    }
}

fn animate(terminal: &Weak<Terminal>) {
    for frame in 0.. {
        std::thread::sleep(FRAME);
        let Some(terminal) = terminal.upgrade() else { return };
        let mut live = terminal.live.lock();
        let Some(bar) = terminal.bar.as_ref().filter(|bar| !bar.is_finished()) else { return };
        let (rows, columns) = console::Term::stderr().size();
        let text = live.draw(frame, usize::from(rows) / 2, columns.into());
        if text != bar.message() {
            bar.set_message(text);
        }
    }
}

impl Progress for Terminal {
    fn started(&self, id: &str, reason: &str) {
        self.plain_progress(&format!("{id}: {reason}"));
        self.live.lock().start(id, reason);
    }

    fn finished(&self, report: &Report) {
        self.live.lock().finish(report);
        if report.outcome == Outcome::Failed && report.kind != "launch" {
            self.plain_progress(&format!("{}: failed", report.id));
        }
    }
}

#[async_trait]
impl Observer for Terminal {
    fn changed(&self, record: &RunRecord, ranks: &[RankStatus]) {
        let RunRecord { run, status } = record;
        self.live.lock().show_run(record, ranks);
        if status.phase == Phase::Launched && self.is_first_mention(format!("{} {}", run.name, status.attempt)) {
            let attempt = if status.attempt > 1 && run.gang().dev.is_none() {
                format!(", attempt {}", status.attempt)
            } else {
                String::new()
            };
            self.plain_progress(&format!("run {}: {}{attempt}", run.name, counted(run.gang().ranks.len(), "rank")));
        }
        let is_retried = |attempt: u32| attempt < status.attempt || status.phase == Phase::Restarting;
        for cause in status.causes.iter().filter(|cause| is_retried(cause.attempt)) {
            let message = phrases::gang_restart(run, cause);
            if self.is_first_mention(message.clone()) {
                self.warning(&message);
            }
        }
        for (rank, restart) in &status.helper_restarts {
            let what = phrases::helper_restart(run.gang(), *rank, restart);
            let message = format!("{}: {what}", phrases::job_and_attempt(run, status.attempt));
            if self.is_first_mention(message.clone()) {
                self.warning(&message);
            }
        }
        for rank in ranks.iter().filter(|rank| status.is_current(rank.id) && status.phase == Phase::Launched) {
            let what = phrases::activity(rank);
            let is_notable = match rank.state {
                RankState::Pending(blocker) => !blocker.is_routine(),
                state => state == RankState::Unreachable,
            };
            if is_notable && self.is_first_mention(format!("{} {} {what}", run.name, status.attempt)) {
                let limit = phrases::time_limit(status, rank).map_or_else(String::new, |limit| format!(" ({limit})"));
                self.plain_progress(&format!("{}/{} {what}{limit}", run.plan.job, run.gang().label(rank.id.rank)));
            }
        }
    }

    fn note(&self, message: String) {
        self.progress(&message);
    }

    fn warn(&self, message: String) {
        self.warning(&message);
    }

    fn warn_once(&self, message: String) {
        if self.is_first_mention(message.clone()) {
            self.warning(&message);
        }
    }

    async fn output(&self, run: &Run, rank: usize, lines: Vec<u8>) {
        let (to_stderr, bar) = (self.json, self.bar.clone());
        let prefix = format!("[{}/{}]", run.plan.job, run.gang().label(rank));
        let output = Arc::clone(if to_stderr { &self.stderr } else { &self.stdout });
        // A reader that is slow holds up this rank's log, and not the supervisor.
        let write = move || {
            let is_terminal = if to_stderr { std::io::stderr().is_terminal() } else { std::io::stdout().is_terminal() };
            let text = rank_output::format(&rank_output::coloured(&prefix, rank, to_stderr), &lines, is_terminal);
            above_live_view(bar.as_ref().filter(|_| is_terminal), || output.write(text))
        };
        if self.output_closed.is_cancelled() {
            return;
        }
        if let Ok(Err(error)) = tokio::task::spawn_blocking(write).await {
            self.output_closed.cancel();
            let message = "the ranks' output is read too slowly, so the rest is left out; `podwright logs` shows it";
            if error == WriteError::GaveUp && self.is_first_mention(message.to_owned()) {
                self.warning(message);
            }
        }
    }
}

impl Reporter for Terminal {
    fn trace(&self, message: String) {
        if self.verbosity == Verbosity::Verbose {
            self.progress(&message);
        }
    }

    fn builder_said(&self, stage: &str, line: &str) {
        self.trace(format!("{stage}: {line}"));
        self.live.lock().show_line(stage, line);
    }

    fn transferring(&self, transfer: &Arc<Transfer>) {
        const WORTH_A_LINE: u64 = 32 << 20;
        if transfer.size >= WORTH_A_LINE {
            self.plain_progress(&format!("{}: a layer of {}", transfer.label, bytesize::ByteSize(transfer.size)));
        }
        if self.bar.is_some() {
            self.live.lock().add_transfer(transfer);
        }
    }
}
