//! A submission's record: what was submitted, which never changes, and which runs serve its jobs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::needed::NeededRuns;
use crate::plan::{JobPlan, SupervisorImage};
use crate::rank::Millis;
use crate::record::{Git, Run, RunState};
use crate::request::RunRequest;

#[derive(Clone, Debug)]
pub struct SubmissionRecord {
    pub submission: Arc<Submission>,
    pub status: SubmissionStatus,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Submission {
    pub name: String,
    /// Random. It tells apart submissions that had the same name before and after a `gc`.
    pub id: String,
    /// Equal for submissions that ask for the same work.
    pub key: String,
    /// Counts the submissions with this key.
    pub number: u32,
    pub created: Millis,
    pub workflow: String,
    /// Jobs and cells, each after those that it needs.
    pub jobs: Vec<String>,
    /// The run whose output folder its job takes over.
    pub resume: Option<String>,
    /// The finished runs that stand for needed jobs, by job.
    pub stand_ins: BTreeMap<String, String>,
    pub git: Option<Git>,
    /// On backends that need one.
    pub supervisor_image: Option<SupervisorImage>,
}

/// The large part of a submission, which is stored apart from its record.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Work {
    /// In the order of the submission's jobs.
    pub plans: Vec<Arc<JobPlan>>,
    /// The jobs to launch again.
    pub rerun: BTreeSet<String>,
    /// Cancel each job's other live runs.
    pub replace: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SubmissionStatus {
    /// Grows by one with each change.
    pub serial: u64,
    pub phase: SubmissionPhase,
    pub finished: Option<Millis>,
    /// Why the submission as a whole could not go on.
    pub error: Option<String>,
    /// A job that is not here has not begun.
    pub jobs: BTreeMap<String, JobProgress>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SubmissionPhase {
    #[default]
    Running,
    /// Another submission replaces it. It begins no more jobs, and sees those that have begun to their end.
    Draining,
    Cancelling,
    Finished(RunState),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobProgress {
    /// `None` for a job that failed before it had a run.
    pub run: Option<String>,
    /// `Pending` for a run of this submission's own, which may not be stored yet. `Running` for one that it joined.
    pub state: RunState,
    /// The run had succeeded before.
    pub is_reused: bool,
    /// Why the job failed, where its run's record does not say.
    pub error: Option<String>,
}

impl Work {
    /// The runs as they would be with no upstream runs, for what depends only on a plan.
    pub(crate) fn previews(&self) -> impl Iterator<Item = Run> {
        let preview = |plan| RunRequest::new(Arc::clone(plan), "0".repeat(8), NeededRuns::default()).preview();
        self.plans.iter().map(preview)
    }
}

impl SubmissionStatus {
    pub fn state(&self) -> RunState {
        match self.phase {
            SubmissionPhase::Finished(state) => state,
            _ if self.jobs.is_empty() => RunState::Pending,
            _ => RunState::Running,
        }
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.phase, SubmissionPhase::Finished(_))
    }

    pub fn is_cancelled(&self) -> bool {
        matches!(self.phase, SubmissionPhase::Cancelling | SubmissionPhase::Finished(RunState::Cancelled))
    }

    /// The names of the runs that serve its jobs.
    pub fn runs(&self) -> impl Iterator<Item = &str> {
        self.jobs.values().filter_map(|job| job.run.as_deref())
    }
}

impl JobProgress {
    pub fn has_ended(&self) -> bool {
        !matches!(self.state, RunState::Pending | RunState::Running)
    }
}
