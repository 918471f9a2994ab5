//! How the caller hears of a run's progress and of its ranks' output.

mod stamps;
mod tail;

use std::sync::Arc;

use async_trait::async_trait;

use self::stamps::Stamper;
use self::tail::Tail;
use crate::rank::{Millis, RankStatus};
use crate::record::{Run, RunRecord};

/// A longer line is broken, so that output without line ends cannot fill the memory.
const LONGEST_LINE: usize = 1 << 20;

#[async_trait]
pub trait Observer: Send + Sync {
    fn changed(&self, record: &RunRecord, ranks: &[RankStatus]);
    fn note(&self, message: String);
    fn warn(&self, message: String);
    /// For what each cell of a sweep would repeat.
    fn warn_once(&self, message: String) {
        self.warn(message);
    }
    /// False where no one would read it, so that a launch follows no logs.
    fn wants_output(&self) -> bool {
        true
    }
    /// Whole lines, each ending in `\n` or `\r`.
    async fn output(&self, run: &Run, rank: usize, lines: Vec<u8>);
}

/// How much of a log is shown, and how.
#[derive(Clone, Copy, Debug, Default)]
pub struct LogView {
    /// Of what has been written so far, only this many lines from the end.
    pub tail: Option<usize>,
    pub timestamps: bool,
    /// Whether to fetch the old parts that are slow to reach.
    pub with_archive: bool,
}

/// Collects one rank's log, and hands it to the observer in whole lines.
pub struct LineBuffer {
    observer: Arc<dyn Observer>,
    run: Arc<Run>,
    rank: usize,
    view: LogView,
    partial: Vec<u8>,
    /// How much of `partial` is known to hold no line's end.
    searched: usize,
    stamper: Stamper,
    /// Holds the lines back until the reader has caught up.
    tail: Option<Tail>,
    held_warnings: Vec<String>,
}

impl LineBuffer {
    pub(crate) fn new(observer: Arc<dyn Observer>, run: Arc<Run>, rank: usize) -> Self {
        Self {
            observer,
            run,
            rank,
            view: LogView::default(),
            partial: Vec::new(),
            searched: 0,
            stamper: Stamper::default(),
            tail: None,
            held_warnings: Vec::new(),
        }
    }

    pub(crate) fn with_view(self, view: LogView) -> Self {
        Self { view, tail: view.tail.map(Tail::new), ..self }
    }

    pub(crate) fn observer(&self) -> Arc<dyn Observer> {
        Arc::clone(&self.observer)
    }

    pub(crate) fn view(&self) -> LogView {
        self.view
    }

    pub(crate) async fn push(&mut self, text: &[u8]) {
        self.add(None, text);
        self.pass_on().await;
    }

    /// Adds text that was written at this time, if that is known.
    pub(crate) fn add(&mut self, time: Option<Millis>, text: &[u8]) {
        match time.filter(|_| self.view.timestamps) {
            Some(time) => self.stamper.write(time, text, &mut self.partial),
            None => self.partial.extend_from_slice(text),
        }
    }

    /// Hands on the whole lines that were added.
    pub(crate) async fn pass_on(&mut self) {
        let unsearched = &self.partial[self.searched..];
        // A `\r` at the very end may be half of `\r\n`.
        let unsearched = unsearched.strip_suffix(b"\r").unwrap_or(unsearched);
        if let Some(end) = unsearched.iter().rposition(|byte| matches!(byte, b'\n' | b'\r')) {
            let rest = self.partial.split_off(self.searched + end + 1);
            let lines = std::mem::replace(&mut self.partial, rest);
            self.output(lines).await;
        }
        self.searched = self.partial.len().saturating_sub(1);
        if self.partial.len() > LONGEST_LINE {
            self.end_line().await;
        }
    }

    async fn output(&mut self, lines: Vec<u8>) {
        match &mut self.tail {
            Some(tail) => tail.add(&lines),
            None => self.observer.output(&self.run, self.rank, lines).await,
        }
    }

    pub(crate) async fn end_line(&mut self) {
        if !self.partial.is_empty() {
            self.partial.push(b'\n');
            self.searched = 0;
            self.stamper = Stamper::default();
            let line = std::mem::take(&mut self.partial);
            self.output(line).await;
        }
    }

    /// `message` completes "the log ...".
    pub(crate) fn warn(&mut self, message: &str) {
        if self.tail.is_some() {
            self.held_warnings.push(message.to_owned());
        } else {
            self.observer.warn(format!("the log of {} {message}", self.run.gang().label(self.rank)));
        }
    }

    /// How many lines are wanted of those written so far, until `catch_up`. A reader may skip the others.
    pub(crate) fn tail(&self) -> Option<usize> {
        self.tail.as_ref().map(|tail| tail.limit)
    }

    pub(crate) fn is_tail_full(&self) -> bool {
        self.tail.as_ref().is_some_and(Tail::is_full)
    }

    /// Forgets all that was added, for a reader that has not caught up and must begin further back.
    pub(crate) fn start_again(&mut self) {
        *self = Self::new(Arc::clone(&self.observer), Arc::clone(&self.run), self.rank).with_view(self.view);
    }

    /// The reader has reached the end of what was written before it began.
    pub(crate) async fn catch_up(&mut self) {
        let Some(tail) = self.tail.take() else { return };
        for message in std::mem::take(&mut self.held_warnings) {
            self.warn(&message);
        }
        let text = tail.into_text();
        if !text.is_empty() {
            self.output(text).await;
        }
    }

    pub(crate) async fn finish(&mut self) {
        self.end_line().await;
        self.catch_up().await;
    }
}
