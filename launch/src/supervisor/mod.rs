//! The loop that takes a run to its end. It records, then acts, and keeps nothing that matters in memory: so two
//! supervisors, or one that dies halfway, do no harm.

mod blame;
mod decide;
mod outlook;
mod restarts;
#[cfg(test)]
mod simulation;
mod stall;
#[cfg(test)]
mod tests;
mod view;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

pub use self::blame::RECOVERY_TIMEOUT;
use self::decide::{Step, decide};
pub use self::outlook::as_it_stands;
use self::view::{Silence, View};
use crate::backend::{Backend, RunHandle};
use crate::error::{Error, ErrorKind};
use crate::last_lines::last_lines;
use crate::logs::{LogFilter, LogFollowers};
use crate::observer::Observer;
use crate::output_owner::claim_output;
use crate::rank::{Millis, RankId, RankStatus};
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
        create_error: None,
        silences: BTreeMap::new(),
        silences_read_at: None,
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
    create_error: Option<String>,
    silences: BTreeMap<RankId, Silence>,
    silences_read_at: Option<Millis>,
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
                    // Meanwhile a rank may fail, or someone may cancel the run. A lasting error comes again.
                    _ = self.handle.wait().await;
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
            rank.since = now;
            let Some(old) = before.get(&rank.id) else { continue };
            rank.blocked_for = old.blocked_for;
            if old.state == rank.state && old.stopping == rank.stopping {
                rank.since = old.since;
            } else if old.is_blocked() {
                rank.blocked_for += Duration::from_millis(now.saturating_sub(old.since));
            }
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
            create_error: self.create_error.as_deref(),
            silences: &self.silences,
            silences_read_at: self.silences_read_at,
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
            Step::ReadLastWrites(ranks) => {
                let began = now();
                let writes = self.handle.last_writes(&ranks).await;
                self.silences.retain(|id, _| self.handle.record().status.is_current(*id));
                stall::note_writes(&mut self.silences, writes, began);
                self.silences_read_at = Some(now());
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
            Step::Wait | Step::Done => {
                if !self.options.read_only {
                    self.handle.reconcile(&*self.options.observer).await?;
                }
                self.handle.wait().await?;
            }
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

    async fn create(&mut self, ranks: &[RankId]) -> Result<(), Error> {
        let record = self.handle.record().clone();
        let attempt = record.status.attempt;
        let is_first_launch = attempt == 1 && record.status.phase == Phase::Creating;
        if is_first_launch && record.run.is_resumed() {
            claim_output(self.backend, &record).await?;
        }
        self.create_error = None;
        let Err(error) = self.handle.create(ranks, &self.options.cancel, &*self.options.observer).await else {
            return Ok(());
        };
        // A quota that the gang has fitted before may still count the ranks that have just ended.
        if error.is_transient() || (error.kind == ErrorKind::OverQuota && !is_first_launch) {
            self.create_error = Some(error.message.clone());
            return Err(Error::transient(error.message, error.hint));
        }
        self.refusal = Some(Refusal { attempt, message: format!("{error} ({})", error.hint) });
        Ok(())
    }

    /// A cause keeps its rank's last lines, since the log may be gone by the time someone asks. If they cannot be read
    /// at first, each later change of the attempt's status tries again.
    async fn add_last_lines(&mut self, status: &mut RunStatus) {
        let RunRecord { run, status: before } = self.handle.record().clone();
        let of_gang = status.causes.last_mut().filter(|cause| cause.attempt == before.attempt);
        let mut causes: Vec<_> = of_gang.into_iter().collect();
        for (rank, restart) in &mut status.helper_restarts {
            if restart.count > before.rank_id(*rank).restart {
                causes.push(&mut restart.cause);
            }
        }
        for cause in causes {
            if let Some(rank) = cause.rank
                && cause.last_lines.is_empty()
            {
                cause.last_lines = last_lines(&self.backend.log_tail(&run, before.rank_id(rank)).await);
            }
        }
    }
}
