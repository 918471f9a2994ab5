//! A supervisor's copy of its submission's status, for one pass over the DAG. It answers lookups for jobs that have
//! begun, and records a job's run before that run is stored.
//!
//! What needs no haste, a cache hit or a job's end, is stored with the next change. So it is stored before any job that
//! follows from it begins. If another supervisor turns out to have begun a job, this pass is given up for a new one.

use std::collections::BTreeMap;
use std::future::pending;
use std::sync::Arc;

use parking_lot::Mutex;
use podwright_spec::declared_name;
use tokio_util::sync::CancellationToken;

use super::cancel::shared_runs;
use super::record::{JobProgress, Submission, SubmissionPhase, SubmissionRecord, SubmissionStatus};
use super::retry::outlast_outage;
use super::store::SubmissionStore;
use crate::backend::Backend;
use crate::error::Error;
use crate::launch::{LaunchOptions, LaunchOutcome, launch_and_wait};
use crate::lookup::{Decision, LaunchReason, RunLookup};
use crate::observer::Observer;
use crate::plan::JobPlan;
use crate::record::{RunRecord, RunState, now};
use crate::request::RunRequest;

/// With this, the status fits a ConfigMap even if every cell fails.
const LONGEST_ERROR: usize = 400;

pub struct Ledger {
    backend: Arc<dyn Backend>,
    observer: Arc<dyn Observer>,
    submission: Arc<Submission>,
    known: Mutex<Known>,
    /// Held from reading the stored status to writing the next.
    writing: tokio::sync::Mutex<()>,
    /// Set once the submission is known to be cancelled.
    pub cancelled: CancellationToken,
    outdated: CancellationToken,
}

struct Known {
    stored: SubmissionStatus,
    unstored: BTreeMap<String, JobProgress>,
}

enum Admission {
    Granted(JobProgress),
    SweepIsFull,
    Refused,
}

impl Ledger {
    pub fn new(backend: Arc<dyn Backend>, record: SubmissionRecord, observer: Arc<dyn Observer>) -> Self {
        Self {
            backend,
            observer,
            submission: record.submission,
            known: Mutex::new(Known { stored: record.status, unstored: BTreeMap::new() }),
            writing: tokio::sync::Mutex::default(),
            cancelled: CancellationToken::new(),
            outdated: CancellationToken::new(),
        }
    }

    /// Keeps this copy and the stored status in step. Returns when the pass must be given up; its calls then never do.
    pub async fn watch(&self) {
        let keep_in_step = async {
            loop {
                self.store().pause().await;
                let writing = self.writing.lock().await;
                self.reload().await;
                drop(writing);
                self.update(|_| ()).await;
            }
        };
        self.outdated.run_until_cancelled(keep_in_step).await;
    }

    pub fn has_begun(&self, job: &str) -> bool {
        self.progress(job).is_some()
    }

    /// A job that has begun keeps its run, whatever has become of that. For any other, `afresh` decides.
    pub async fn look_up<F: Future<Output = Result<RunLookup, Error>>>(
        &self,
        request: &RunRequest,
        afresh: impl Fn() -> F,
    ) -> Result<RunLookup, Error> {
        match self.progress(&request.plan.job) {
            Some(progress) => self.outlast_outage(|| self.look_up_begun(&request.plan.job, &progress)).await,
            None => self.outlast_outage(afresh).await,
        }
    }

    /// For a cache hit.
    pub fn note_reuse(&self, job: &str, record: &RunRecord) {
        if !self.has_begun(job) {
            let run = Some(record.run.name.clone());
            self.note(job, JobProgress { run, state: RunState::Succeeded, is_reused: true, error: None });
        }
    }

    /// As [`launch_and_wait`], but at most once for the submission, and through any outage.
    pub async fn launch_and_wait(
        &self,
        request: &RunRequest,
        lookup: RunLookup,
        options: &LaunchOptions,
    ) -> Result<LaunchOutcome, Error> {
        if self.cancelled.is_cancelled() {
            return Err(self.has_stopped());
        }
        let job = &request.plan.job;
        let progress = match self.progress(job) {
            Some(progress) => progress,
            None => self.begin(request, &lookup).await?,
        };
        // With `rerun`, a name that is taken would lead to a second run. Here it is another supervisor's launch.
        let request = RunRequest { rerun: false, ..request.clone() };
        let options = LaunchOptions { interrupt: CancellationToken::new(), ..options.clone() };
        let first_lookup = Mutex::new(Some(lookup));
        let launch = self.outlast_outage(|| async {
            let first_lookup = first_lookup.lock().take();
            let lookup = match first_lookup {
                Some(lookup) => lookup,
                None => self.look_up_begun(job, &progress).await?,
            };
            match &lookup.decision {
                Decision::Attach(record) if record.status.is_finished() => {
                    Ok(LaunchOutcome { record: record.clone(), detached: None })
                }
                _ => launch_and_wait(&self.backend, &request, lookup, &options).await,
            }
        });
        let result = tokio::select! {
            result = launch => result,
            () = self.interrupt_when_cancelled(&progress, &options.interrupt) => return Err(self.has_stopped()),
        };
        match &result {
            Ok(LaunchOutcome { record, .. }) if record.status.is_finished() => {
                let run = Some(record.run.name.clone());
                self.note(job, JobProgress { run, state: record.status.state(), ..progress });
            }
            Err(error) if !self.cancelled.is_cancelled() => {
                let error = Some(shortened(&format!("{error} ({})", error.hint)));
                self.note(job, JobProgress { state: RunState::Failed, error, ..progress });
            }
            _ => {}
        }
        result
    }

    /// Ends the submission, unless it is being cancelled. `failures` has the message of each stage that failed, by job.
    pub async fn finish(&self, failures: &BTreeMap<String, String>) {
        self.update(|status| {
            if status.phase == SubmissionPhase::Cancelling {
                return;
            }
            for (job, message) in failures {
                let error = Some(shortened(message));
                match status.jobs.get_mut(job) {
                    Some(progress) if matches!(progress.state, RunState::Failed | RunState::Cancelled) => {}
                    Some(progress) => *progress = JobProgress { state: RunState::Failed, error, ..progress.clone() },
                    None if status.phase == SubmissionPhase::Draining => {}
                    None => {
                        let progress = JobProgress { state: RunState::Failed, error, ..JobProgress::default() };
                        status.jobs.insert(job.clone(), progress);
                    }
                }
            }
            let count = |state: RunState| status.jobs.values().filter(|job| job.state == state).count();
            let state = if count(RunState::Succeeded) == self.submission.jobs.len() {
                RunState::Succeeded
            } else if count(RunState::Failed) > 0 {
                RunState::Failed
            } else {
                RunState::Cancelled
            };
            status.phase = SubmissionPhase::Finished(state);
            status.finished = Some(now());
        })
        .await;
    }

    fn store(&self) -> &dyn SubmissionStore {
        self.backend.submissions()
    }

    async fn outlast_outage<T, F: Future<Output = Result<T, Error>>>(
        &self,
        attempt: impl Fn() -> F,
    ) -> Result<T, Error> {
        outlast_outage(self.store(), &*self.observer, attempt).await
    }

    fn progress(&self, job: &str) -> Option<JobProgress> {
        let known = self.known.lock();
        known.unstored.get(job).or_else(|| known.stored.jobs.get(job)).cloned()
    }

    fn note(&self, job: &str, progress: JobProgress) {
        self.known.lock().unstored.insert(job.to_owned(), progress);
    }

    fn has_stopped(&self) -> Error {
        Error::new(format!("submission {} begins no more jobs", self.submission.name), "")
    }

    async fn look_up_begun(&self, job: &str, progress: &JobProgress) -> Result<RunLookup, Error> {
        if let Some(error) = &progress.error {
            return Err(Error::new(error, ""));
        }
        let name = progress.run.as_deref().unwrap_or_default();
        let decision = match self.backend.load(name).await? {
            Some(record) if record.status.state() == RunState::Succeeded => Decision::Reuse(record),
            Some(record) => Decision::Attach(record),
            None if progress.state == RunState::Pending => Decision::Launch(LaunchReason::NoEarlierRun),
            None => return Err(Error::new(format!("run {name} of job {job} has been removed"), "submit it again")),
        };
        if matches!(decision, Decision::Reuse(_)) {
            self.note(job, JobProgress { state: RunState::Succeeded, ..progress.clone() });
        }
        // A run's name ends in its number.
        let next_number = name.rsplit('-').next().and_then(|number| number.parse().ok()).unwrap_or(1);
        Ok(RunLookup { decision, other_live_runs: Vec::new(), next_number })
    }

    /// Records the run that will serve the job.
    async fn begin(&self, request: &RunRequest, lookup: &RunLookup) -> Result<JobProgress, Error> {
        let (run, state) = match &lookup.decision {
            Decision::Reuse(record) | Decision::Attach(record) => (record.run.name.clone(), RunState::Running),
            Decision::Launch(_) => (request.to_run(lookup.next_number, "").name, RunState::Pending),
        };
        let progress = JobProgress { run: Some(run), state, ..JobProgress::default() };
        loop {
            match self.update(|status| admit(status, &request.plan, &progress)).await {
                Admission::Granted(progress) => return Ok(progress),
                Admission::SweepIsFull => self.store().pause().await,
                Admission::Refused => return Err(self.has_stopped()),
            }
        }
    }

    /// Returns only for a run that is to be left running.
    async fn interrupt_when_cancelled(&self, progress: &JobProgress, interrupt: &CancellationToken) {
        self.cancelled.cancelled().await;
        let shared = self.outlast_outage(|| shared_runs(self.store(), &self.submission)).await.unwrap_or_default();
        if progress.run.as_ref().is_none_or(|run| !shared.contains(run)) {
            interrupt.cancel();
            pending().await
        }
    }

    /// Stores the change, and all that was noted before it.
    async fn update<T>(&self, change: impl Fn(&mut SubmissionStatus) -> T) -> T {
        let _writing = self.writing.lock().await;
        loop {
            if self.outdated.is_cancelled() {
                return pending().await;
            }
            let (stored, notes) = {
                let known = self.known.lock();
                (known.stored.clone(), known.unstored.clone())
            };
            let mut status = stored.clone();
            status.jobs.extend(notes.clone());
            let answer = change(&mut status);
            if stored.is_finished() {
                return answer;
            }
            if status != stored {
                status.serial += 1;
                let record = SubmissionRecord { submission: Arc::clone(&self.submission), status: status.clone() };
                if !self.keep_trying(|| self.store().swap_status(&record)).await {
                    self.reload().await;
                    continue;
                }
            }
            let mut known = self.known.lock();
            known.stored = status;
            known.unstored.retain(|job, progress| notes.get(job) != Some(progress));
            return answer;
        }
    }

    /// The caller holds `writing`.
    async fn reload(&self) {
        let stored = self.keep_trying(|| self.store().load(&self.submission.name)).await;
        let Some(SubmissionRecord { status, .. }) = stored.filter(|it| it.submission.id == self.submission.id) else {
            return self.outdated.cancel();
        };
        let mut known = self.known.lock();
        let has_news = status.jobs.keys().any(|job| !known.stored.jobs.contains_key(job));
        if status.is_cancelled() {
            self.cancelled.cancel();
        } else if has_news || status.is_finished() {
            self.outdated.cancel();
        }
        known.stored = status;
    }

    /// Whatever the error, since the runs that have begun are still supervised meanwhile.
    async fn keep_trying<T, F: Future<Output = Result<T, Error>>>(&self, attempt: impl Fn() -> F) -> T {
        let mut has_warned = false;
        loop {
            match attempt().await {
                Ok(value) => return value,
                Err(error) if !has_warned => {
                    self.observer.warn(format!("{error}; no job begins until that works again"));
                    has_warned = true;
                }
                Err(_) => {}
            }
            self.store().pause().await;
        }
    }
}

/// Each supervisor keeps to `maxParallel` by itself. Counting here too keeps two of them to it together.
fn admit(status: &mut SubmissionStatus, plan: &JobPlan, progress: &JobProgress) -> Admission {
    if status.phase != SubmissionPhase::Running {
        return Admission::Refused;
    }
    if let Some(limit) = plan.cell.as_ref().and_then(|cell| cell.max_parallel)
        && progress.state == RunState::Pending
    {
        let cells = status.jobs.iter().filter(|(job, _)| declared_name(job) == plan.declared_name());
        if cells.filter(|(_, cell)| !cell.has_ended()).count() >= limit as usize {
            return Admission::SweepIsFull;
        }
    }
    Admission::Granted(status.jobs.entry(plan.job.clone()).or_insert_with(|| progress.clone()).clone())
}

fn shortened(message: &str) -> String {
    let message = message.trim_end_matches(" ()");
    message[..message.floor_char_boundary(LONGEST_ERROR)].to_owned()
}
