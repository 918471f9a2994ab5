//! How the caller hears of a run's progress and of its ranks' output.

use std::sync::Arc;

use async_trait::async_trait;

use crate::rank::RankStatus;
use crate::record::{Run, RunRecord};

/// A longer line is broken, so that output without line ends cannot fill the memory.
const LONGEST_LINE: usize = 1 << 20;

#[async_trait]
pub trait Observer: Send + Sync {
    fn changed(&self, record: &RunRecord, ranks: &[RankStatus]);
    fn note(&self, message: String);
    fn warn(&self, message: String);
    /// Whole lines, each ending in `\n` or `\r`.
    async fn output(&self, run: &Run, rank: usize, lines: Vec<u8>);
}

/// Collects one rank's log, and hands it to the observer in whole lines.
pub struct LineBuffer {
    observer: Arc<dyn Observer>,
    run: Arc<Run>,
    rank: usize,
    partial: Vec<u8>,
}

impl LineBuffer {
    pub(crate) fn new(observer: Arc<dyn Observer>, run: Arc<Run>, rank: usize) -> Self {
        Self { observer, run, rank, partial: Vec::new() }
    }

    pub(crate) async fn push(&mut self, bytes: &[u8]) {
        let search_start = self.partial.len().saturating_sub(1);
        self.partial.extend_from_slice(bytes);
        let unsearched = &self.partial[search_start..];
        // A `\r` at the very end may be half of `\r\n`.
        let unsearched = unsearched.strip_suffix(b"\r").unwrap_or(unsearched);
        if let Some(end) = unsearched.iter().rposition(|byte| matches!(byte, b'\n' | b'\r')) {
            let rest = self.partial.split_off(search_start + end + 1);
            let lines = std::mem::replace(&mut self.partial, rest);
            self.observer.output(&self.run, self.rank, lines).await;
        }
        if self.partial.len() > LONGEST_LINE {
            self.end_line().await;
        }
    }

    pub(crate) fn warn(&self, message: &str) {
        self.observer.warn(format!("the log of {} {message}", self.run.gang().label(self.rank)));
    }

    pub(crate) async fn end_line(&mut self) {
        if !self.partial.is_empty() {
            self.partial.push(b'\n');
            self.observer.output(&self.run, self.rank, std::mem::take(&mut self.partial)).await;
        }
    }
}
