//! A request for a run: a plan, the runs that it needs, and what the user's flags ask for.

use std::sync::Arc;

use crate::names;
use crate::needed::NeededRuns;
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

impl RunRequest {
    pub fn new(plan: Arc<JobPlan>, key: String, needed: NeededRuns) -> Self {
        Self { plan, key, needed, git: None, resume_output: None, rerun: false, replace: false }
    }

    /// Launches a run's stored plan again, with the same inputs.
    pub fn repeat(run: &Run) -> Self {
        let needed = NeededRuns::of(run);
        Self { git: run.git.clone(), rerun: true, ..Self::new(Arc::clone(&run.plan), run.key.clone(), needed) }
    }

    /// The run as `render` shows it: the first of its key, with nothing random in it.
    pub fn preview(&self) -> Run {
        self.to_run(1, "0")
    }

    pub(crate) fn to_run(&self, number: u32, id: &str) -> Run {
        let name = names::run_name(&self.plan.workflow, self.plan.declared_name(), &self.key, number);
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
            upstream: self.needed.upstream.clone(),
            git: self.git.clone(),
        }
    }

    /// Whether the run writes where this request asks to, if it asks at all.
    pub(crate) fn accepts_output_of(&self, run: &Run) -> bool {
        self.resume_output.as_ref().is_none_or(|output| *output == run.output)
    }
}
