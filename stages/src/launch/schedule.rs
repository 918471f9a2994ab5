//! Adds launch stages to a graph, each after those that it needs. It takes plans, and no workflow file, cache or builder.

use std::collections::HashMap;
use std::sync::Arc;

use futures::FutureExt;
use podwright_engine::{Failure, Graph, Handle};
use podwright_launch::{Git, JobPlan, LaunchOptions, Ledger, RunRecord, SweepRuns};
use podwright_spec::{Cell, declared_name};
use tokio::sync::Semaphore;

use super::slots::Slots;
use super::{FailedRuns, GitAnswer, Launch, Need, PlanSource};
use crate::request::Launching;

/// Bounds the connections and the memory that a very wide workflow takes.
const RUNS_AT_ONCE: usize = 1024;

/// The launch stages of one graph. Each has the id `launch:NAME`.
pub struct Schedule {
    launching: Arc<Launching>,
    options: LaunchOptions,
    git: GitAnswer,
    /// By job or cell.
    runs: HashMap<String, Handle<RunRecord>>,
    /// By the swept job's name.
    sweeps: HashMap<String, Sweep>,
    failed_runs: Arc<FailedRuns>,
    room: Arc<Semaphore>,
    /// For a submission. It is set before any stage is added.
    pub(crate) ledger: Option<Arc<Ledger>>,
}

/// What the cells of one job share.
struct Sweep {
    runs: Arc<SweepRuns>,
    slots: Option<Arc<Slots>>,
}

/// What is known of a job before its plan is made.
pub(crate) struct ScheduledJob<'a> {
    pub name: &'a str,
    pub needs: &'a [String],
    pub cell: Option<&'a Cell>,
    pub detach: bool,
}

impl Schedule {
    pub fn new(launching: Arc<Launching>, options: LaunchOptions, git: Option<Git>) -> Self {
        Self::with_git_answer(launching, options, std::future::ready(git).boxed().shared())
    }

    pub(crate) fn with_git_answer(launching: Arc<Launching>, options: LaunchOptions, git: GitAnswer) -> Self {
        Self {
            launching,
            options,
            git,
            runs: HashMap::new(),
            sweeps: HashMap::new(),
            failed_runs: Arc::default(),
            room: Arc::new(Semaphore::new(RUNS_AT_ONCE)),
            ledger: None,
        }
    }

    /// Each plan comes after those that it needs, apart from those that a run stands in for.
    pub fn add_plans(&mut self, graph: &mut Graph, plans: &[Arc<JobPlan>]) -> Result<(), Failure> {
        for plan in plans {
            let job = ScheduledJob { name: &plan.job, needs: &plan.needs, cell: plan.cell.as_ref(), detach: false };
            self.add(graph, &job, PlanSource::Stored(Arc::clone(plan)))?;
        }
        Ok(())
    }

    pub(crate) fn add(&mut self, graph: &mut Graph, job: &ScheduledJob, plan: PlanSource) -> Result<(), Failure> {
        let mut after = Vec::new();
        if let PlanSource::Stage(handle) = &plan {
            after.push(handle.index());
        }
        let mut needs = Vec::new();
        for name in job.needs {
            if let Some(handle) = self.runs.get(name) {
                after.push(handle.index());
                needs.push(Need::Stage(handle.clone()));
            } else if self.launching.stand_ins.contains_key(name) {
                needs.push(Need::StandIn(name.clone()));
            } else {
                return Err(Failure::internal(format!("job {} needs {name}, which has no plan before it", job.name)));
            }
        }
        let sweep = job.cell.map(|cell| {
            let new_sweep = || Sweep { runs: Arc::default(), slots: cell.max_parallel.map(Slots::new) };
            &*self.sweeps.entry(declared_name(job.name).to_owned()).or_insert_with(new_sweep)
        });
        let launch = Launch {
            plan,
            needs,
            launching: Arc::clone(&self.launching),
            options: LaunchOptions { detach: job.detach, ..self.options.clone() },
            git: self.git.clone(),
            failed_runs: Arc::clone(&self.failed_runs),
            sweep_runs: sweep.map(|sweep| Arc::clone(&sweep.runs)),
            ticket: sweep.and_then(|sweep| sweep.slots.as_ref()).map(|slots| slots.ticket(job.name, job.needs)),
            room: Arc::clone(&self.room),
            ledger: self.ledger.clone(),
        };
        self.runs.insert(job.name.to_owned(), graph.add(format!("launch:{}", job.name), after, launch));
        Ok(())
    }

    /// The run of a job or cell as it was last seen, if it has one.
    pub fn record(&self, job: &str) -> Option<RunRecord> {
        match self.runs.get(job)?.get() {
            Ok(record) => Some(RunRecord::clone(&record)),
            Err(_) => self.failed_runs.lock().get(job).cloned(),
        }
    }
}
