//! A request for a run: a plan, the runs that it needs, and what the user's flags ask for.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::names;
use crate::plan::JobPlan;
use crate::record::{Git, Run, now};

#[derive(Clone)]
pub struct RunRequest {
    pub plan: Arc<JobPlan>,
    pub key: String,
    pub needed: NeededRuns,
    pub git: Option<Git>,
    /// The output folder to take over.
    pub resume_output: Option<String>,
    /// Launch again, even if an equal run is live or has succeeded.
    pub rerun: bool,
    /// Cancel the job's other live runs.
    pub replace: bool,
}

/// The finished runs that a job builds on.
#[derive(Clone, Default)]
pub struct NeededRuns {
    /// The identity of each run that is needed directly, by job.
    pub identities: BTreeMap<String, String>,
    /// The output folders of all jobs upstream, by job.
    pub outputs: BTreeMap<String, String>,
}

impl NeededRuns {
    pub fn add(&mut self, run: &Run) {
        self.identities.insert(run.plan.job.clone(), run.identity());
        self.outputs.extend(run.inputs.clone());
        self.outputs.insert(run.plan.job.clone(), run.output.clone());
    }
}

impl RunRequest {
    pub fn new(plan: Arc<JobPlan>, key: String, needed: NeededRuns) -> Self {
        Self { plan, key, needed, git: None, resume_output: None, rerun: false, replace: false }
    }

    /// Launches a run's stored plan again, with the same inputs.
    pub fn repeat(run: &Run) -> Self {
        let needed = NeededRuns { identities: run.needed_runs.clone(), outputs: run.inputs.clone() };
        Self { git: run.git.clone(), rerun: true, ..Self::new(Arc::clone(&run.plan), run.key.clone(), needed) }
    }

    /// The run as `render` shows it: the first of its key, with nothing random in it.
    pub fn preview(&self) -> Run {
        self.to_run(1, "0")
    }

    pub(crate) fn to_run(&self, number: u32, id: &str) -> Run {
        let name = names::run_name(&self.plan.workflow, &self.plan.job, &self.key, number);
        Run {
            output: self.resume_output.clone().unwrap_or_else(|| format!("{name}-{id}")),
            name,
            id: id.to_owned(),
            key: self.key.clone(),
            number,
            created: now(),
            plan: Arc::clone(&self.plan),
            inputs: self.needed.outputs.clone(),
            needed_runs: self.needed.identities.clone(),
            git: self.git.clone(),
        }
    }

    /// Whether the run writes where this request asks to, if it asks at all.
    pub(crate) fn accepts_output_of(&self, run: &Run) -> bool {
        self.resume_output.as_ref().is_none_or(|output| *output == run.output)
    }
}
