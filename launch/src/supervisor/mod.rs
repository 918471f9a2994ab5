//! The loop that takes a run to its end. It records, then acts, and keeps nothing that matters in memory: so two
//! supervisors, or one that dies halfway, do no harm.

mod blame;
mod decide;
#[cfg(test)]
mod simulation;
mod view;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

pub use self::blame::RECOVERY_TIMEOUT;
use self::decide::{Step, decide};
use self::view::View;
use crate::backend::{Backend, RunHandle};
use crate::error::Error;
use crate::logs::{LogFilter, LogFollowers, last_lines};
use crate::observer::Observer;
use crate::output_owner::claim_output;
use crate::rank::{RankId, RankStatus};
use crate::record::{Phase, RunRecord, RunStatus, now};

pub struct SuperviseOptions {
    pub observer: Arc<dyn Observer>,
    /// Only watch the run, and change nothing.
    pub read_only: bool,
    /// The logs to follow.
    pub logs: Option<LogFilter>,
    /// Return as soon as the ranks exist.
    pub until_launched: bool,
    /// Cancels the run.
    pub cancel: CancellationToken,
    /// Returns, and leaves the run as it is.
    pub leave: CancellationToken,
}

impl SuperviseOptions {
    pub fn new(observer: Arc<dyn Observer>) -> Self {
        Self {
            observer,
            read_only: false,
            logs: None,
            until_launched: false,
            cancel: CancellationToken::new(),
            leave: CancellationToken::new(),
        }
    }
}

/// Returns the record as it was last seen.
pub async fn supervise(
    backend: &Arc<dyn Backend>,
    record: RunRecord,
    options: &SuperviseOptions,
) -> Result<RunRecord, Error> {
    let mut handle = backend.open(record).await?;
    supervise_handle(backend, &mut *handle, options).await?;
    Ok(handle.record().clone())
}

pub(crate) async fn supervise_handle(
    backend: &Arc<dyn Backend>,
    handle: &mut dyn RunHandle,
    options: &SuperviseOptions,
) -> Result<(), Error> {
    let attempt = handle.record().status.attempt;
    let followers = options
        .logs
        .clone()
        .map(|filter| LogFollowers::new(Arc::clone(backend), Arc::clone(&options.observer), filter, attempt));
    let mut supervisor = Supervisor {
        backend: &**backend,
        handle,
        options,
        followers,
        ranks: Vec::new(),
        reported_serial: None,
        just_refreshed: false,
        released_attempt: None,
        refusal: None,
    };
    let Some(result) = options.leave.run_until_cancelled(supervisor.run()).await else { return Ok(()) };
    result?;
    if let Some(followers) = supervisor.followers {
        options.leave.run_until_cancelled(followers.finish()).await;
    }
    Ok(())
}

/// The backend's answer when it would not create an attempt's ranks.
struct Refusal {
    attempt: u32,
    message: String,
}

struct Supervisor<'a> {
    backend: &'a dyn Backend,
    handle: &'a mut dyn RunHandle,
    options: &'a SuperviseOptions,
    followers: Option<LogFollowers>,
    ranks: Vec<RankStatus>,
    /// The serial of the status that the observer was last told of.
    reported_serial: Option<u64>,
    // What this supervisor has just done. Forgetting it only costs a repetition.
    just_refreshed: bool,
    released_attempt: Option<u32>,
    refusal: Option<Refusal>,
}

impl Supervisor<'_> {
    async fn run(&mut self) -> Result<(), Error> {
        let mut has_warned = false;
        loop {
            self.observe();
            let step = self.next_step();
            if step == Step::Done {
                return Ok(());
            }
            match self.take(step).await {
                Ok(()) => has_warned = false,
                Err(error) if error.is_transient() => {
                    if !has_warned {
                        self.options.observer.warn(format!("{error}; the run continues, and Podwright keeps trying"));
                        has_warned = true;
                    }
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Reads the ranks, notes since when each has been in its state, and reports any change.
    fn observe(&mut self) {
        let record = self.handle.record();
        let now = now();
        let before: HashMap<RankId, &RankStatus> = self.ranks.iter().map(|rank| (rank.id, rank)).collect();
        let mut ranks = self.handle.ranks();
        ranks.retain(|rank| rank.id.rank < record.run.gang().ranks.len());
        for rank in &mut ranks {
            let unchanged = before.get(&rank.id).filter(|old| old.state == rank.state && old.stopping == rank.stopping);
            rank.since = unchanged.map_or(now, |old| old.since);
        }
        if ranks != self.ranks || self.reported_serial != Some(record.status.serial) {
            self.options.observer.changed(record, &ranks);
            if let Some(followers) = &mut self.followers {
                followers.update(record, &ranks);
            }
        }
        self.ranks = ranks;
        self.reported_serial = Some(record.status.serial);
    }

    fn next_step(&self) -> Step {
        let RunRecord { run, status } = self.handle.record();
        let cancel = self.options.cancel.is_cancelled();
        if self.options.until_launched && status.phase == Phase::Launched && !cancel {
            return Step::Done;
        }
        if self.options.read_only {
            return match status.phase {
                Phase::Finished(_) if self.just_refreshed => Step::Done,
                Phase::Finished(_) => Step::Refresh,
                _ => Step::Wait,
            };
        }
        let refusal = self.refusal.as_ref().filter(|refusal| refusal.attempt == status.attempt);
        let view = View {
            ranks: &self.ranks,
            fresh: self.just_refreshed,
            resources_deleted: self.released_attempt == Some(status.attempt),
            refusal: refusal.map(|refusal| refusal.message.as_str()),
            cancel,
            lag: self.handle.reporting_lag(),
            now: now(),
        };
        decide(run.gang(), status, &view)
    }

    async fn take(&mut self, step: Step) -> Result<(), Error> {
        let was_just_refreshed = self.just_refreshed;
        self.just_refreshed = false;
        match step {
            Step::Store(mut status) => {
                self.add_last_lines(&mut status).await;
                self.store(status).await?;
            }
            Step::Refresh => {
                self.handle.refresh().await?;
                self.just_refreshed = true;
            }
            Step::Create(ranks) => self.create(&ranks).await?,
            Step::Stop(ranks) => self.handle.stop(&ranks).await?,
            Step::Abandon(ranks) => self.handle.abandon(&ranks).await?,
            Step::DeleteAttemptResources => {
                let attempt = self.handle.record().status.attempt;
                self.handle.delete_attempt_resources(attempt).await?;
                self.just_refreshed = was_just_refreshed;
                self.released_attempt = Some(attempt);
            }
            Step::Wait | Step::Done => self.handle.wait().await?,
        }
        Ok(())
    }

    /// A gang that is to stop is told so even if that cannot be recorded.
    async fn store(&mut self, status: RunStatus) -> Result<(), Error> {
        let is_stopping = status.phase.is_stopping();
        let result = self.handle.store(status).await;
        if is_stopping && result.as_ref().is_err_and(|error| !error.is_transient()) {
            let alive: Vec<RankId> = self.ranks.iter().filter(|rank| rank.alive).map(|rank| rank.id).collect();
            _ = self.handle.stop(&alive).await;
        }
        result
    }

    async fn create(&mut self, ranks: &[usize]) -> Result<(), Error> {
        let record = self.handle.record().clone();
        let attempt = record.status.attempt;
        if attempt == 1 && record.run.is_resumed() {
            claim_output(self.backend, &record).await?;
        }
        match self.handle.create(ranks, &self.options.cancel, &*self.options.observer).await {
            Err(error) if !error.is_transient() => {
                self.refusal = Some(Refusal { attempt, message: format!("{error} ({})", error.hint) });
                Ok(())
            }
            result => result,
        }
    }

    /// A new cause keeps its rank's last lines, since the log may be gone by the time someone asks.
    async fn add_last_lines(&mut self, status: &mut RunStatus) {
        let RunRecord { run, status: before } = self.handle.record().clone();
        if let Some(cause) = status.causes.last_mut()
            && before.causes.last() != Some(cause)
            && let Some(rank) = cause.rank
        {
            let tail = self.backend.log_tail(&run, RankId { attempt: cause.attempt, rank }).await;
            cause.last_lines = last_lines(&tail);
        }
    }
}
