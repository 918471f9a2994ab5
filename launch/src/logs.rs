//! Reads and follows the ranks' logs.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::backend::Backend;
use crate::error::Error;
use crate::observer::{LineBuffer, Observer};
use crate::rank::{RankId, RankState, RankStatus};
use crate::record::{Run, RunRecord};

#[derive(Clone, Debug, Default)]
pub struct LogFilter {
    pub ranks: Vec<usize>,
    pub roles: Vec<String>,
    /// Without one: the attempt under way, and when following, any later ones.
    pub attempt: Option<u32>,
}

impl LogFilter {
    fn includes(&self, run: &Run, rank: usize) -> bool {
        (self.ranks.is_empty() || self.ranks.contains(&rank))
            && (self.roles.is_empty() || self.roles.contains(&run.gang().ranks[rank].role))
    }
}

async fn read_log(
    backend: Arc<dyn Backend>,
    run: Arc<Run>,
    id: RankId,
    ended: CancellationToken,
    observer: Arc<dyn Observer>,
) {
    let mut lines = LineBuffer::new(Arc::clone(&observer), Arc::clone(&run), id.rank);
    let result = backend.read_log(&run, id, &ended, &mut lines).await;
    lines.end_line().await;
    if let Err(error) = result {
        lines.warn(&format!("may be incomplete: {error}"));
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
    // Cancelled from the start, so that no log is followed.
    let ended = CancellationToken::new();
    ended.cancel();
    for rank in (0..run.gang().ranks.len()).filter(|rank| filter.includes(&run, *rank)) {
        // A helper has a log for each of its restarts.
        let first = RankId::new(attempt, rank);
        let instances: Vec<RankId> = started.range(first..=RankId { restart: u32::MAX, ..first }).copied().collect();
        for &id in &instances {
            read_log(Arc::clone(backend), Arc::clone(&run), id, ended.clone(), Arc::clone(observer)).await;
        }
        if !instances.is_empty() {
            continue;
        }
        if let Some(saved) = backend.saved_log(&run, first).await {
            let mut lines = LineBuffer::new(Arc::clone(observer), Arc::clone(&run), rank);
            lines.push(&saved).await;
            lines.end_line().await;
            continue;
        }
        let label = run.gang().label(rank);
        let cause = status.causes.iter().find(|cause| cause.attempt == attempt && cause.rank == Some(rank));
        match cause.filter(|cause| !cause.last_lines.is_empty()) {
            Some(cause) => {
                observer.warn(format!("the log of {label} in attempt {attempt} is gone, apart from these lines"));
                observer.output(&run, rank, format!("{}\n", cause.last_lines.join("\n")).into_bytes()).await;
            }
            None => {
                observer.warn(format!("{label} has no log of attempt {attempt}: it has not started, or was deleted"))
            }
        }
    }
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
        for rank in ranks {
            if !rank.has_log() || !self.follows(&record.run, rank.id) {
                continue;
            }
            let ended = self.ended.entry(rank.id).or_insert_with(|| {
                let ended = CancellationToken::new();
                self.readers.spawn(read_log(
                    Arc::clone(&self.backend),
                    Arc::clone(&record.run),
                    rank.id,
                    ended.clone(),
                    Arc::clone(&self.observer),
                ));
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
    }
}
