//! One run, as a caller's supervisor sees it. While the job's own supervisor lives, this one may only cancel.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use tokio_util::sync::CancellationToken;

use super::SlurmBackend;
use crate::backend::RunHandle;
use crate::backends::slurm::job::REPORTING_LAG;
use crate::backends::slurm::protocol::{Outlook, Raw, RunRequest, Snapshot};
use crate::caller_variables::CallerVariables;
use crate::error::Error;
use crate::observer::Observer;
use crate::plan::SupervisorImage;
use crate::rank::{Blocker, Fault, LastWrite, RankId, RankState, RankStatus};
use crate::record::{Phase, RunRecord, RunState, RunStatus};
use crate::stored::{decode_status, encode_status};

/// A supervisor that has not begun to stop its ranks by then is left to Slurm.
const STOP_HEARD_WITHIN: Duration = Duration::from_secs(20);
const CANCELLING: Phase = Phase::Stopping(RunState::Cancelled);

pub(super) struct RemoteRun {
    backend: SlurmBackend,
    record: RunRecord,
    snapshot: Snapshot,
    stop_asked_at: Option<Instant>,
}

impl RemoteRun {
    /// For a run that has just been stored.
    pub(super) fn new(backend: SlurmBackend, record: RunRecord) -> Self {
        let status = Raw(encode_status(&record.status));
        let snapshot = Snapshot { status, table: Default::default(), job: None, outlook: Outlook::NoJob };
        Self { backend, record, snapshot, stop_asked_at: None }
    }

    async fn ask(&mut self, request: RunRequest) -> Result<(), Error> {
        let run = &self.record.run;
        let snapshot: Snapshot = self.backend.connection.call_about(run, request).await?;
        self.record.status = decode_status(&run.name, &snapshot.status.0)?;
        let mut known = self.backend.known.lock();
        let known = known.entry(run.identity()).or_default();
        known.job.clone_from(&snapshot.job);
        known.placement.clone_from(&snapshot.table.placement);
        self.snapshot = snapshot;
        Ok(())
    }

    fn is_supervised(&self) -> bool {
        self.snapshot.outlook == Outlook::Supervised
    }

    /// The state of a rank that no supervisor has started. `None` if nothing is going to.
    fn state_of_due_ranks(&self) -> Option<(RankState, String)> {
        let job = self.snapshot.job.as_ref()?;
        let id = job.id;
        Some(match (&self.snapshot.outlook, &job.waits_for) {
            (Outlook::NoJob, _) => return None,
            (Outlook::Cancelled, _) => {
                (RankState::Pending(Blocker::Unschedulable), format!("Slurm job {id} has been cancelled"))
            }
            (Outlook::Queued, None) => (RankState::Pending(Blocker::Scheduling), String::new()),
            (Outlook::Queued, Some(reason)) => {
                (RankState::Pending(Blocker::Unschedulable), format!("Slurm job {id} is in the queue ({reason})"))
            }
            (Outlook::OverLimit, reason) => {
                let reason = reason.as_deref().unwrap_or_default();
                let detail = format!(
                    "Slurm would never start job {id} ({reason}); check `slurm.options`, `timeout` and `resources`"
                );
                (RankState::Pending(Blocker::OverLimit), detail)
            }
            (Outlook::Starting | Outlook::Supervised, _) => (RankState::Pending(Blocker::Starting), String::new()),
            (Outlook::Broken(reason), _) => (RankState::Failed(Fault::CannotStart), reason.clone()),
        })
    }
}

#[async_trait]
impl RunHandle for RemoteRun {
    fn record(&self) -> &RunRecord {
        &self.record
    }

    fn ranks(&self) -> Vec<RankStatus> {
        let table = &self.snapshot.table;
        let mut ranks = table.statuses(&self.record.run);
        if let Some((state, detail)) = self.state_of_due_ranks() {
            let alive = matches!(state, RankState::Pending(_));
            for id in table.due_ranks(&self.record) {
                ranks.push(RankStatus { detail: detail.clone(), alive, ..RankStatus::new(id, state) });
            }
        }
        ranks
    }

    fn reporting_lag(&self) -> Duration {
        REPORTING_LAG
    }

    async fn refresh(&mut self) -> Result<(), Error> {
        self.ask(RunRequest::Watch { unless: None }).await
    }

    async fn wait(&mut self) -> Result<(), Error> {
        self.ask(RunRequest::Watch { unless: Some(self.snapshot.digest()) }).await
    }

    async fn last_writes(&mut self, ranks: &[RankId]) -> BTreeMap<RankId, LastWrite> {
        let request = RunRequest::LastWrites(ranks.to_vec());
        self.backend.connection.call_about(&self.record.run, request).await.unwrap_or_default()
    }

    async fn store(&mut self, mut status: RunStatus) -> Result<(), Error> {
        let before = &self.record.status;
        // `scancel` is meant for the run, and is no disruption to recover from.
        if self.snapshot.outlook == Outlook::Cancelled && !matches!(before.phase, Phase::Stopping(_)) {
            status = RunStatus { serial: status.serial, phase: CANCELLING, ..before.clone() };
        }
        if self.is_supervised() && (status.phase != CANCELLING || before.phase == CANCELLING) {
            return self.wait().await;
        }
        self.ask(RunRequest::Store { status: Raw(encode_status(&status)) }).await
    }

    async fn reconcile(&mut self, _observer: &dyn Observer) -> Result<(), Error> {
        let status = &self.record.status;
        if self.snapshot.outlook == Outlook::Cancelled && !matches!(status.phase, Phase::Stopping(_)) {
            return self.store(RunStatus { serial: status.serial + 1, ..status.clone() }).await;
        }
        Ok(())
    }

    async fn pass_variables(&mut self, passed: &CallerVariables) -> Result<(), Error> {
        let values: BTreeMap<_, _> = passed.expose().map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
        if values.is_empty() {
            return Ok(());
        }
        self.backend.connection.call_about(&self.record.run, RunRequest::PassVariables(values)).await
    }

    async fn create(&mut self, _: &[RankId], _: &CancellationToken, observer: &dyn Observer) -> Result<(), Error> {
        if self.snapshot.outlook != Outlook::NoJob {
            self.reconcile(observer).await?;
            return self.wait().await;
        }
        self.ask(RunRequest::Submit).await?;
        match &self.snapshot.job {
            Some(job) if self.snapshot.outlook != Outlook::NoJob => {
                observer.note(format!("run {} is Slurm job {}", self.record.run.name, job.id));
                Ok(())
            }
            // Another caller is submitting it.
            _ => self.wait().await,
        }
    }

    /// The job's supervisor stops the ranks, once it has read the status.
    async fn stop(&mut self, _ranks: &[RankId]) -> Result<(), Error> {
        let is_ending = matches!(self.record.status.phase, Phase::Stopping(_));
        if is_ending && self.stop_asked_at.get_or_insert_with(Instant::now).elapsed() > STOP_HEARD_WITHIN {
            self.stop_asked_at = None;
            return self.ask(RunRequest::CancelJob).await;
        }
        self.wait().await
    }

    async fn abandon(&mut self, ranks: &[RankId]) -> Result<(), Error> {
        self.stop(ranks).await
    }

    /// A job that waits in the queue, or is about to be requeued, ends with its run.
    async fn delete_attempt_resources(&mut self, _attempt: u32) -> Result<(), Error> {
        let has_job =
            matches!(self.snapshot.outlook, Outlook::NoJob | Outlook::Queued | Outlook::OverLimit | Outlook::Starting);
        if has_job && matches!(self.record.status.phase, Phase::Stopping(_)) {
            self.ask(RunRequest::CancelJob).await?;
        }
        Ok(())
    }

    /// The job has a supervisor of its own.
    async fn detach(&mut self, _image: Option<&SupervisorImage>, _observer: &dyn Observer) -> Result<(), Error> {
        Ok(())
    }
}
