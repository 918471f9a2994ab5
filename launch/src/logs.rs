//! Follows the ranks' logs and hands them on as whole lines.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::backend::{Backend, Observer, RankId, RankState, Seen};
use crate::error::Error;
use crate::record::{Record, Run};

/// A longer line is broken, so that output without line ends cannot fill the memory.
const LONGEST_LINE: usize = 1 << 20;
const LAST_LINES: usize = 15;

#[derive(Clone, Debug, Default)]
pub struct LogFilter {
    pub ranks: Vec<usize>,
    pub roles: Vec<String>,
    /// Without one: the attempt under way, and when following, any later ones.
    pub attempt: Option<u32>,
}

impl LogFilter {
    fn takes(&self, run: &Run, rank: usize) -> bool {
        (self.ranks.is_empty() || self.ranks.contains(&rank))
            && (self.roles.is_empty() || self.roles.contains(&run.gang.ranks[rank].role))
    }
}

/// Where one rank's log goes.
pub struct Lines {
    observer: Arc<dyn Observer>,
    run: Arc<Run>,
    rank: usize,
    partial: Vec<u8>,
}

impl Lines {
    pub(crate) async fn push(&mut self, bytes: &[u8]) {
        let searched = self.partial.len().saturating_sub(1);
        self.partial.extend_from_slice(bytes);
        // A `\r` at the very end may be half of `\r\n`.
        let whole = &self.partial[searched..self.partial.len() - usize::from(self.partial.ends_with(b"\r"))];
        if let Some(end) = whole.iter().rposition(|byte| matches!(byte, b'\n' | b'\r')) {
            let rest = self.partial.split_off(searched + end + 1);
            self.observer.output(&self.run, self.rank, std::mem::replace(&mut self.partial, rest)).await;
        }
        if self.partial.len() > LONGEST_LINE {
            self.end_line().await;
        }
    }

    async fn end_line(&mut self) {
        if !self.partial.is_empty() {
            self.partial.push(b'\n');
            self.observer.output(&self.run, self.rank, std::mem::take(&mut self.partial)).await;
        }
    }
}

async fn read(
    backend: Arc<dyn Backend>,
    run: Arc<Run>,
    id: RankId,
    ended: CancellationToken,
    observer: Arc<dyn Observer>,
) {
    let mut lines = Lines { observer, run: Arc::clone(&run), rank: id.rank, partial: Vec::new() };
    let result = backend.read_log(&run, id, &ended, &mut lines).await;
    lines.end_line().await;
    if let Err(error) = result {
        lines.observer.warn(format!("the log of {} may be incomplete: {error}", run.gang.label(id.rank)));
    }
}

/// Prints what the ranks have written so far, one rank after another.
pub async fn print_logs(
    backend: &Arc<dyn Backend>,
    record: Record,
    filter: &LogFilter,
    observer: &Arc<dyn Observer>,
) -> Result<(), Error> {
    let site = backend.open(record).await?;
    let Record { run, status } = site.record().clone();
    let (attempt, ranks, ended) = (filter.attempt.unwrap_or(status.attempt), site.ranks(), CancellationToken::new());
    ended.cancel();
    for rank in (0..run.gang.ranks.len()).filter(|rank| filter.takes(&run, *rank)) {
        match ranks.iter().find(|seen| seen.id == RankId { attempt, rank }) {
            Some(seen) if seen.has_started() => {
                read(Arc::clone(backend), Arc::clone(&run), seen.id, ended.clone(), Arc::clone(observer)).await
            }
            _ => observer.warn(format!(
                "{} has no log of attempt {attempt}: it has not started, or was deleted",
                run.gang.label(rank)
            )),
        }
    }
    Ok(())
}

/// One reader for each rank that has started.
pub(crate) struct Followers {
    backend: Arc<dyn Backend>,
    observer: Arc<dyn Observer>,
    filter: LogFilter,
    first_attempt: u32,
    ended: HashMap<RankId, CancellationToken>,
    tasks: JoinSet<()>,
}

impl Followers {
    pub(crate) fn new(
        backend: Arc<dyn Backend>,
        observer: Arc<dyn Observer>,
        filter: LogFilter,
        first_attempt: u32,
    ) -> Self {
        Self { backend, observer, filter, first_attempt, ended: HashMap::new(), tasks: JoinSet::new() }
    }

    pub(crate) fn update(&mut self, record: &Record, ranks: &[Seen]) {
        let run = &record.run;
        for seen in ranks.iter().filter(|seen| seen.has_started() && self.filter.takes(run, seen.id.rank)) {
            if self.filter.attempt.map_or(seen.id.attempt < self.first_attempt, |wanted| seen.id.attempt != wanted) {
                continue;
            }
            let ended = self.ended.entry(seen.id).or_insert_with(|| {
                let ended = CancellationToken::new();
                self.tasks.spawn(read(
                    Arc::clone(&self.backend),
                    Arc::clone(run),
                    seen.id,
                    ended.clone(),
                    Arc::clone(&self.observer),
                ));
                ended
            });
            if seen.exit_code.is_some() || (!seen.alive && seen.state != RankState::Running) {
                ended.cancel();
            }
        }
        self.ended.iter().filter(|(id, _)| id.attempt < record.status.attempt).for_each(|(_, ended)| ended.cancel());
    }

    /// Reads each log to its end.
    pub(crate) async fn finish(self) {
        self.ended.values().for_each(CancellationToken::cancel);
        self.tasks.join_all().await;
    }
}

/// The lines of a log's end, as a terminal would have left them.
pub(crate) fn last_lines(tail: &[u8]) -> Vec<String> {
    let text = String::from_utf8_lossy(tail);
    let shown = |line: &str| {
        line.rsplit('\r').next().unwrap_or(line).chars().filter(|c| *c == '\t' || !c.is_control()).take(300).collect()
    };
    let lines: Vec<String> = text.lines().filter(|line| !line.trim().is_empty()).map(shown).collect();
    lines[lines.len().saturating_sub(LAST_LINES)..].to_vec()
}
