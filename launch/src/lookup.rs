//! Decides whether a request is served by a run that exists, or needs a new one. Looking changes nothing.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::backend::{Backend, RunFilter};
use crate::error::Error;
use crate::plan::JobPlan;
use crate::record::{Phase, Run, RunRecord, RunState};
use crate::request::RunRequest;

/// A cell that is looked up later than this, as after a wait for its needs, has the sweep's runs listed again.
const LISTING_SERVES_FOR: Duration = Duration::from_secs(10);

pub struct RunLookup {
    pub decision: Decision,
    /// The job's live runs, apart from one that the decision names.
    pub(crate) other_live_runs: Vec<RunRecord>,
    /// The number that a new run would have.
    pub(crate) next_number: u32,
}

#[derive(Debug)]
pub enum Decision {
    /// This run has succeeded, and its output is as it left it.
    Reuse(RunRecord),
    /// This run is live.
    Attach(RunRecord),
    Launch(LaunchReason),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LaunchReason {
    NoEarlierRun,
    Rerun,
    Resume,
    CacheIsOff,
    LastRunFailed,
    LastRunWasCancelled,
    OutputIsGone,
    OutputWasTakenOver,
}

/// What a backend knows of a run's output folder.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Output {
    /// The run has none.
    NotStored,
    Present,
    Gone,
}

pub async fn look_up(backend: &dyn Backend, request: &RunRequest) -> Result<RunLookup, Error> {
    let plan = &request.plan;
    let records = backend.list(RunFilter { workflow: Some(&plan.workflow), job: Some(&plan.job) }).await?;
    look_up_among(backend, request, records).await
}

/// The runs of a swept job, which one listing finds for all its cells.
#[derive(Default)]
pub struct SweepRuns {
    latest: Mutex<Option<Listed>>,
}

struct Listed {
    at: Instant,
    /// A failure is kept too, or each cell in turn would wait for a server that is down.
    result: Result<Arc<SweepListing>, Error>,
}

#[derive(Default)]
pub struct SweepListing {
    by_cell: HashMap<String, Vec<RunRecord>>,
    /// The names of the cells that have a live run.
    pub live_cells: Vec<String>,
}

impl SweepRuns {
    /// `plan` is that of any of the cells.
    pub async fn listing(&self, backend: &dyn Backend, plan: &JobPlan) -> Result<Arc<SweepListing>, Error> {
        let asked = Instant::now();
        let mut latest = self.latest.lock().await;
        if let Some(listed) = latest.as_ref().filter(|listed| asked.duration_since(listed.at) < LISTING_SERVES_FOR) {
            return listed.result.clone();
        }
        let filter = RunFilter { workflow: Some(&plan.workflow), job: Some(plan.declared_name()) };
        let result = backend.list(filter).await.map(|records| Arc::new(SweepListing::new(records)));
        *latest = Some(Listed { at: Instant::now(), result: result.clone() });
        result
    }
}

impl SweepListing {
    fn new(records: Vec<RunRecord>) -> Self {
        let mut listing = Self::default();
        for record in records {
            let cell = record.run.plan.job.clone();
            if !record.status.is_finished() {
                listing.live_cells.push(cell.clone());
            }
            listing.by_cell.entry(cell).or_default().push(record);
        }
        listing
    }

    pub async fn look_up(&self, backend: &dyn Backend, request: &RunRequest) -> Result<RunLookup, Error> {
        look_up_among(backend, request, self.by_cell.get(&request.plan.job).cloned().unwrap_or_default()).await
    }
}

/// `records` are all those of the request's job or cell.
async fn look_up_among(
    backend: &dyn Backend,
    request: &RunRequest,
    mut records: Vec<RunRecord>,
) -> Result<RunLookup, Error> {
    let plan = &request.plan;
    // A job that has lost its matrix still has its cells' records.
    records.retain(|record| record.run.plan.job == plan.job);
    let output_of = |run: &Run| match backend.output_folder(run) {
        None => Output::NotStored,
        Some(_) if backend.has_output(run) => Output::Present,
        Some(_) => Output::Gone,
    };
    let job_runs = JobRuns { request, records: &records, output_of: &output_of };
    let mut decision = job_runs.decide();

    // After an upgrade that changed digests, running an upstream job again would duplicate the live run that needs it.
    let equal_successes = job_runs.successes_with_another_key();
    if matches!(decision, Decision::Launch(LaunchReason::NoEarlierRun)) && !equal_successes.is_empty() {
        let workflow_runs = backend.list(RunFilter { workflow: Some(&plan.workflow), job: None }).await?;
        if let Some(success) = equal_successes.into_iter().find(|success| feeds_live_run(success, &workflow_runs)) {
            decision = Decision::Reuse(success.clone());
        }
    }

    let next_number = job_runs.latest_with_key().map_or(1, |latest| latest.run.number + 1);
    let mut other_live_runs = records;
    other_live_runs.retain(|record| !record.status.is_finished());
    if let Decision::Attach(attached) = &decision {
        other_live_runs.retain(|record| record.run.name != attached.run.name);
    }
    Ok(RunLookup { decision, other_live_runs, next_number })
}

fn feeds_live_run(success: &RunRecord, records: &[RunRecord]) -> bool {
    let reads_it = |run: &Run| run.inputs.get(&success.run.plan.job) == Some(&success.run.output);
    records.iter().any(|record| !record.status.is_finished() && reads_it(&record.run))
}

/// The stored runs of the job that a request is for.
struct JobRuns<'a> {
    request: &'a RunRequest,
    records: &'a [RunRecord],
    output_of: &'a (dyn Fn(&Run) -> Output + Sync),
}

impl JobRuns<'_> {
    fn decide(&self) -> Decision {
        let by_key = self.latest_with_key().map(|latest| self.decision_for(latest));
        let reason = match by_key {
            Some(Decision::Launch(reason)) => reason,
            Some(decision) => return decision,
            None => LaunchReason::NoEarlierRun,
        };
        for record in self.records {
            if self.has_same_sources(&record.run) && matches!(self.decision_for(record), Decision::Attach(_)) {
                return Decision::Attach(record.clone());
            }
        }
        Decision::Launch(reason)
    }

    fn latest_with_key(&self) -> Option<&RunRecord> {
        let with_key = self.records.iter().filter(|record| record.run.key == self.request.key);
        with_key.max_by_key(|record| record.run.number)
    }

    /// Never with `--replace`, which asks for this very build: the same sources may have given other files.
    fn has_same_sources(&self, run: &Run) -> bool {
        !self.request.replace
            && run.plan.fingerprint.is_some()
            && run.plan.fingerprint == self.request.plan.fingerprint
            && run.needed_runs == self.request.needed.identities
    }

    fn successes_with_another_key(&self) -> Vec<&RunRecord> {
        let is_equal = |record: &&RunRecord| record.run.key != self.request.key && self.has_same_sources(&record.run);
        self.records
            .iter()
            .filter(is_equal)
            .filter(|record| matches!(self.decision_for(record), Decision::Reuse(_)))
            .collect()
    }

    /// Whether a run that is equal to the request can serve it.
    fn decision_for(&self, record: &RunRecord) -> Decision {
        let request = self.request;
        let reason = match record.status.phase {
            _ if request.rerun => LaunchReason::Rerun,
            _ if !request.accepts_output_of(&record.run) => LaunchReason::Resume,
            Phase::Finished(_) if request.resume_output.is_some() => LaunchReason::Resume,
            Phase::Finished(RunState::Cancelled) | Phase::Stopping(RunState::Cancelled) => {
                LaunchReason::LastRunWasCancelled
            }
            Phase::Finished(RunState::Succeeded) => match (self.output_of)(&record.run) {
                _ if !request.plan.cache => LaunchReason::CacheIsOff,
                Output::Gone => LaunchReason::OutputIsGone,
                Output::Present if self.was_taken_over(&record.run) => LaunchReason::OutputWasTakenOver,
                Output::Present | Output::NotStored => return Decision::Reuse(record.clone()),
            },
            Phase::Finished(_) => LaunchReason::LastRunFailed,
            _ => return Decision::Attach(record.clone()),
        };
        Decision::Launch(reason)
    }

    /// Once a later run has written to the folder, this run's success says nothing about what is there.
    fn was_taken_over(&self, run: &Run) -> bool {
        self.records.iter().any(|other| other.run.output == run.output && other.run.created > run.created)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::needed::NeededRuns;
    use crate::record::RunStatus;

    const SUCCEEDED: Phase = Phase::Finished(RunState::Succeeded);

    fn request(key: &str) -> RunRequest {
        RunRequest::new(Arc::new(JobPlan::example(1, 0)), key.to_owned(), NeededRuns::default())
    }

    fn with_plan(key: &str, change: impl FnOnce(&mut JobPlan)) -> RunRequest {
        let mut request = request(key);
        change(Arc::make_mut(&mut request.plan));
        request
    }

    fn record(request: &RunRequest, number: u32, phase: Phase) -> RunRecord {
        let run = Run { created: number.into(), ..request.to_run(number, "id") };
        RunRecord { run: Arc::new(run), status: RunStatus { phase, ..RunStatus::new(0) } }
    }

    fn decide(request: &RunRequest, records: &[RunRecord]) -> Decision {
        JobRuns { request, records, output_of: &|_| Output::Present }.decide()
    }

    #[track_caller]
    fn reason(request: &RunRequest, records: &[RunRecord]) -> LaunchReason {
        match decide(request, records) {
            Decision::Launch(reason) => reason,
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn the_latest_run_with_the_key_decides() {
        let request = request("key");
        let success = record(&request, 1, SUCCEEDED);
        assert_eq!(reason(&request, &[]), LaunchReason::NoEarlierRun);
        assert!(matches!(decide(&request, std::slice::from_ref(&success)), Decision::Reuse(_)));
        let then = |phase| [success.clone(), record(&request, 2, phase)];
        assert!(matches!(decide(&request, &then(Phase::Restarting)), Decision::Attach(live) if live.run.number == 2));
        assert_eq!(reason(&request, &then(Phase::Finished(RunState::Failed))), LaunchReason::LastRunFailed);
        assert_eq!(reason(&request, &then(Phase::Stopping(RunState::Cancelled))), LaunchReason::LastRunWasCancelled);
    }

    #[test]
    fn flags_and_lost_outputs_rule_a_success_out() {
        let plain = request("key");
        let records = [record(&plain, 1, SUCCEEDED)];
        let resume = RunRequest { resume_output: Some(records[0].run.output.clone()), ..request("key") };
        assert_eq!(reason(&RunRequest { rerun: true, ..request("key") }, &records), LaunchReason::Rerun);
        assert_eq!(reason(&resume, &records), LaunchReason::Resume);
        assert_eq!(reason(&with_plan("key", |plan| plan.cache = false), &records), LaunchReason::CacheIsOff);

        let gone = JobRuns { request: &plain, records: &records, output_of: &|_| Output::Gone }.decide();
        assert!(matches!(gone, Decision::Launch(LaunchReason::OutputIsGone)));
        let successor = record(&RunRequest { key: "other".to_owned(), ..resume }, 2, SUCCEEDED);
        assert_eq!(reason(&plain, &[records[0].clone(), successor]), LaunchReason::OutputWasTakenOver);
    }

    #[test]
    fn a_live_run_of_the_same_sources_is_joined_whatever_its_key() {
        let live = [record(&request("old"), 1, Phase::Launched)];
        assert!(matches!(decide(&request("new"), &live), Decision::Attach(_)));

        let edited = with_plan("new", |plan| plan.fingerprint = Some("edited".to_owned()));
        let mut on_other_data = request("new");
        on_other_data.needed.identities.insert("prepare".to_owned(), "another run".to_owned());
        let rerun = RunRequest { rerun: true, ..request("new") };
        for request in [edited, on_other_data, rerun, RunRequest { replace: true, ..request("new") }] {
            assert_eq!(reason(&request, &live), LaunchReason::NoEarlierRun);
        }
    }

    #[test]
    fn a_finished_run_or_one_without_a_fingerprint_is_matched_only_by_key() {
        assert_eq!(reason(&request("new"), &[record(&request("old"), 1, SUCCEEDED)]), LaunchReason::NoEarlierRun);
        let unknown = |key| with_plan(key, |plan| plan.fingerprint = None);
        assert_eq!(reason(&unknown("new"), &[record(&unknown("old"), 1, Phase::Launched)]), LaunchReason::NoEarlierRun);
    }
}
