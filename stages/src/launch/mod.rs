//! The stage that launches a job. It reads its plan and the runs that it needs, and nothing else: no workflow file,
//! cache or builder. Its cache is the backend's store of run records.

mod code;
mod failure;
mod git;
mod job_builds;
mod key;
mod load;
mod local_files;
mod params;
mod plan;
mod render;
mod schedule;
mod send;
mod slots;
mod snapshot;
mod submit;

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use podwright_engine::{Failure, Handle, Key, Lookup, Produced, Stage, StageKey};
use podwright_launch::{
    Decision, JobPlan, LaunchOptions, LaunchReason, Ledger, NeededRuns, RunLookup, RunRecord, RunRequest, SweepRuns,
    launch_and_wait, look_up, replace_other_runs,
};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub(crate) use self::code::repository_of;
pub use self::code::unpack_code;
pub use self::failure::failure_of;
pub(crate) use self::git::{GitAnswer, ask_git, no_git};
pub(crate) use self::job_builds::{JobBuilds, RankImage, ShapeBuild};
pub(crate) use self::load::load_image;
pub use self::params::shown_params;
pub(crate) use self::plan::{Plan, StagedPayloads, SupervisorSource};
pub(crate) use self::render::render;
pub use self::schedule::Schedule;
pub(crate) use self::schedule::ScheduledJob;
use self::slots::Ticket;
pub(crate) use self::snapshot::Snapshot;
pub(crate) use self::submit::Submit;
use crate::explain::Explain;
use crate::request::Launching;

/// The kind of the stages that prepare a launch. Users see them as part of it.
pub(crate) const PLAN_KIND: &str = "plan";

/// The runs that have not succeeded, by job. A stage that fails has no output to hand them over in.
type FailedRuns = Mutex<HashMap<String, RunRecord>>;

pub(crate) enum PlanSource {
    Stage(Handle<JobPlan>),
    Stored(Arc<JobPlan>),
}

enum Need {
    Stage(Handle<RunRecord>),
    /// The name of a job or cell among [`Launching::stand_ins`].
    StandIn(String),
}

struct Launch {
    plan: PlanSource,
    needs: Vec<Need>,
    launching: Arc<Launching>,
    options: LaunchOptions,
    git: GitAnswer,
    failed_runs: Arc<FailedRuns>,
    /// For a cell.
    sweep_runs: Option<Arc<SweepRuns>>,
    /// For a cell under `maxParallel`.
    ticket: Option<Ticket>,
    room: Arc<Semaphore>,
    /// Under `submit`. It holds the job to the run that it has begun with.
    ledger: Option<Arc<Ledger>>,
}

struct Facts {
    plan: Arc<JobPlan>,
    needed: NeededRuns,
    /// What `lookup` found at the backend.
    found: Option<RunLookup>,
    place_in_room: Option<OwnedSemaphorePermit>,
}

impl Launch {
    fn needed_runs(&self) -> Result<NeededRuns, Failure> {
        let mut needed = NeededRuns::default();
        for need in &self.needs {
            if let Need::StandIn(job) = need {
                needed.add_stand_in(job, &self.launching.stand_ins[job]);
            }
        }
        for need in &self.needs {
            if let Need::Stage(handle) = need {
                needed.add(&*handle.get()?);
            }
        }
        Ok(needed)
    }

    async fn look_up(&self, request: &RunRequest) -> Result<RunLookup, Failure> {
        match &self.ledger {
            Some(ledger) => ledger.look_up(request, || self.look_up_afresh(request)).await.explained(),
            None => self.look_up_afresh(request).await.explained(),
        }
    }

    async fn look_up_afresh(&self, request: &RunRequest) -> Result<RunLookup, podwright_launch::Error> {
        let backend = &*self.launching.backend;
        let Some(sweep_runs) = &self.sweep_runs else { return look_up(backend, request).await };
        let listing = sweep_runs.listing(backend, &request.plan).await?;
        if let Some(ticket) = &self.ticket {
            ticket.count_live_cells(&listing.live_cells);
        }
        listing.look_up(backend, request).await
    }

    fn request(&self, key: StageKey, facts: &Facts) -> RunRequest {
        let job = &facts.plan.job;
        let resumed = self.launching.resume.as_ref().filter(|record| record.run.plan.job == *job);
        RunRequest {
            resume_output: resumed.map(|record| record.run.output.clone()),
            rerun: self.launching.rerun.contains(job),
            replace: self.launching.replace,
            ..RunRequest::new(Arc::clone(&facts.plan), key.to_string(), facts.needed.clone())
        }
    }
}

fn not_looked_up() -> Failure {
    Failure::internal("a job was launched before its lookup")
}

impl Stage for Launch {
    type Facts = Facts;
    type Record = ();
    type Output = RunRecord;
    const KIND: &'static str = "launch";
    const REVISION: u32 = 1;
    const WAITS: bool = true;

    async fn observe(&self, key: &mut Key) -> Result<Facts, Failure> {
        let plan = match &self.plan {
            PlanSource::Stage(handle) => handle.get()?,
            PlanSource::Stored(plan) => Arc::clone(plan),
        };
        let needed = self.needed_runs()?;
        key::add_to_key(&plan, &needed, key);
        Ok(Facts { plan, needed, found: None, place_in_room: None })
    }

    async fn lookup(&self, key: StageKey, facts: &mut Facts, _: Option<()>) -> Result<Lookup<RunRecord>, Failure> {
        let found = self.look_up(&self.request(key, facts)).await?;
        let lookup = match &found.decision {
            Decision::Reuse(record) => Lookup::Hit(record.clone()),
            Decision::Attach(_) => Lookup::MissBecause("it is already running".to_owned()),
            Decision::Launch(reason) => miss(*reason),
        };
        facts.found = Some(found);
        Ok(lookup)
    }

    async fn after_hit(&self, key: StageKey, facts: Facts, record: &RunRecord) -> Result<(), Failure> {
        if let Some(ledger) = &self.ledger {
            ledger.note_reuse(&facts.plan.job, record);
        }
        let request = self.request(key, &facts);
        let found = facts.found.ok_or_else(not_looked_up)?;
        replace_other_runs(&self.launching.backend, &request, &found, &self.options.observer).await.explained()
    }

    async fn wait_for_turn(&self, key: StageKey, facts: &mut Facts) -> Result<(), Failure> {
        let found = facts.found.as_ref().ok_or_else(not_looked_up)?;
        if let Some(ticket) = &self.ticket {
            let has_begun = self.ledger.as_ref().is_some_and(|ledger| ledger.has_begun(&facts.plan.job));
            if has_begun || matches!(found.decision, Decision::Attach(_)) || ticket.has_slot() {
                ticket.take_slot_now();
            } else {
                // A run that is to be replaced must not hold its nodes while its successor waits.
                let request = self.request(key, facts);
                replace_other_runs(&self.launching.backend, &request, found, &self.options.observer)
                    .await
                    .explained()?;
                ticket.wait_for_slot().await;
            }
        }
        facts.place_in_room = Arc::clone(&self.room).acquire_owned().await.ok();
        Ok(())
    }

    async fn run(&self, key: StageKey, facts: Facts) -> Result<Produced<RunRecord, ()>, Failure> {
        let mut request = self.request(key, &facts);
        request.git = self.options.interrupt.run_until_cancelled(self.git.clone()).await.flatten();
        let found = facts.found.ok_or_else(not_looked_up)?;
        let outcome = match &self.ledger {
            Some(ledger) => ledger.launch_and_wait(&request, found, &self.options).await.explained()?,
            None => launch_and_wait(&self.launching.backend, &request, found, &self.options).await.explained()?,
        };
        let failure = match outcome.detached {
            Some(detached) => detached.explained().err(),
            None => failure_of(&outcome.record, &self.launching.flags_to_find_runs),
        };
        if let Some(failure) = failure {
            self.failed_runs.lock().insert(request.plan.job.clone(), outcome.record);
            return Err(failure);
        }
        Ok(Produced::new(outcome.record, None))
    }
}

fn miss(reason: LaunchReason) -> Lookup<RunRecord> {
    let text = match reason {
        // The engine says which part of the key changed.
        LaunchReason::NoEarlierRun => return Lookup::Miss,
        LaunchReason::Rerun => "--rerun",
        LaunchReason::Resume => "--resume",
        LaunchReason::CacheIsOff => "`cache: false`",
        LaunchReason::LastRunFailed => "its last run failed",
        LaunchReason::LastRunWasCancelled => "its last run was cancelled",
        LaunchReason::OutputIsGone => "its last run's output is gone",
        LaunchReason::OutputWasTakenOver => "another run has taken over its last run's output",
    };
    Lookup::MissBecause(text.to_owned())
}
