//! Reads and follows the ranks' logs.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::backend::Backend;
use crate::error::Error;
use crate::observer::{LineBuffer, LogView, Observer};
use crate::rank::{RankId, RankState, RankStatus};
use crate::record::{Run, RunRecord};

#[derive(Clone, Debug, Default)]
pub struct LogFilter {
    pub ranks: Vec<usize>,
    pub roles: Vec<String>,
    /// Without one: the attempt under way, and when following, any later ones.
    pub attempt: Option<u32>,
    pub view: LogView,
}

impl LogFilter {
    fn includes(&self, run: &Run, rank: usize) -> bool {
        (self.ranks.is_empty() || self.ranks.contains(&rank))
            && (self.roles.is_empty() || self.roles.contains(&run.gang().ranks[rank].role))
    }
}

#[derive(Clone)]
struct LogPrinter {
    backend: Arc<dyn Backend>,
    observer: Arc<dyn Observer>,
    run: Arc<Run>,
    view: LogView,
}

impl LogPrinter {
    fn lines(&self, rank: usize) -> LineBuffer {
        LineBuffer::new(Arc::clone(&self.observer), Arc::clone(&self.run), rank).with_view(self.view)
    }

    async fn follow(self, id: RankId, ended: CancellationToken) {
        let mut lines = self.lines(id.rank);
        let result = self.backend.read_log(&self.run, id, &ended, &mut lines).await;
        lines.finish().await;
        if let Err(error) = result {
            lines.warn(&format!("may be incomplete: {error}"));
        }
    }

    /// For a rank that is gone. False if nothing was saved.
    async fn print_saved(&self, id: RankId) -> bool {
        let mut lines = self.lines(id.rank);
        let is_saved = self.backend.read_saved_log(&self.run, id, &mut lines).await;
        lines.finish().await;
        is_saved
    }

    /// A helper has a log for each of its restarts. False if the rank has none.
    async fn print_attempt(&self, first: RankId, started: &BTreeSet<RankId>) -> bool {
        // Cancelled from the start, so that no log is followed.
        let ended = CancellationToken::new();
        ended.cancel();
        let mut has_any = false;
        for restart in 0..=self.run.gang().ranks[first.rank].restarts {
            let id = RankId { restart, ..first };
            if started.contains(&id) {
                self.clone().follow(id, ended.clone()).await;
                has_any = true;
            } else if self.print_saved(id).await {
                has_any = true;
            } else if started.range(id..=RankId { restart: u32::MAX, ..id }).next().is_none() {
                break;
            }
        }
        has_any
    }
}

/// Prints what the ranks have written so far, one rank after another.
pub async fn print_logs(
    backend: &Arc<dyn Backend>,
    record: RunRecord,
    filter: &LogFilter,
    observer: &Arc<dyn Observer>,
) -> Result<(), Error> {
    let handle = backend.open(record).await?;
    let RunRecord { run, status } = handle.record().clone();
    let attempt = filter.attempt.unwrap_or(status.attempt);
    let started: BTreeSet<RankId> = handle.ranks().iter().filter(|rank| rank.has_log()).map(|rank| rank.id).collect();
    let printer = LogPrinter {
        backend: Arc::clone(backend),
        observer: Arc::clone(observer),
        run: Arc::clone(&run),
        view: filter.view,
    };
    for rank in (0..run.gang().ranks.len()).filter(|rank| filter.includes(&run, *rank)) {
        if printer.print_attempt(RankId::new(attempt, rank), &started).await {
            continue;
        }
        let label = run.gang().label(rank);
        let cause = status.causes.iter().find(|cause| cause.attempt == attempt && cause.rank == Some(rank));
        match cause.filter(|cause| !cause.last_lines.is_empty()) {
            Some(cause) => {
                observer.warn(format!("the log of {label} in attempt {attempt} is gone, apart from these lines"));
                let mut lines = printer.lines(rank);
                lines.push(cause.last_lines.join("\n").as_bytes()).await;
                lines.finish().await;
            }
            None => {
                observer.warn(format!("{label} has no log of attempt {attempt}: it has not started, or was deleted"))
            }
        }
    }
    backend.close_logs().await;
    Ok(())
}

/// One reader for each rank that has started.
pub(crate) struct LogFollowers {
    backend: Arc<dyn Backend>,
    observer: Arc<dyn Observer>,
    filter: LogFilter,
    first_attempt: u32,
    /// Cancelled once the rank has ended. Its reader then stops at the end of the log.
    ended: HashMap<RankId, CancellationToken>,
    readers: JoinSet<()>,
}

impl LogFollowers {
    pub(crate) fn new(
        backend: Arc<dyn Backend>,
        observer: Arc<dyn Observer>,
        filter: LogFilter,
        first_attempt: u32,
    ) -> Self {
        Self { backend, observer, filter, first_attempt, ended: HashMap::new(), readers: JoinSet::new() }
    }

    fn follows(&self, run: &Run, id: RankId) -> bool {
        let is_wanted_attempt = match self.filter.attempt {
            Some(attempt) => id.attempt == attempt,
            None => id.attempt >= self.first_attempt,
        };
        is_wanted_attempt && self.filter.includes(run, id.rank)
    }

    pub(crate) fn update(&mut self, record: &RunRecord, ranks: &[RankStatus]) {
        let printer = LogPrinter {
            backend: Arc::clone(&self.backend),
            observer: Arc::clone(&self.observer),
            run: Arc::clone(&record.run),
            view: self.filter.view,
        };
        // A rank that starts later is shown from its start.
        self.filter.view.tail = None;
        for rank in ranks {
            if !rank.has_log() || !self.follows(&record.run, rank.id) {
                continue;
            }
            let ended = self.ended.entry(rank.id).or_insert_with(|| {
                let ended = CancellationToken::new();
                self.readers.spawn(printer.clone().follow(rank.id, ended.clone()));
                ended
            });
            if rank.exit_code.is_some() || (!rank.alive && rank.state != RankState::Running) {
                ended.cancel();
            }
        }
        for (id, ended) in &self.ended {
            if id.attempt < record.status.attempt {
                ended.cancel();
            }
        }
    }

    /// Reads each log to its end.
    pub(crate) async fn finish(self) {
        for ended in self.ended.values() {
            ended.cancel();
        }
        self.readers.join_all().await;
        self.backend.close_logs().await;
    }
}
