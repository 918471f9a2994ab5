//! The stage that takes the place of all launch stages under `submit`: it hands their plans to a supervisor.

use std::sync::Arc;

use podwright_engine::{Failure, Handle, Key, Lookup, Produced, Stage, StageKey};
use podwright_launch::{JobPlan, LaunchOptions, SubmitRequest, Submitted, Work, submit};

use super::git::GitAnswer;
use crate::explain::Explain;
use crate::request::Launching;

pub(crate) struct Submit {
    pub workflow: String,
    /// Each after those that it needs, and each with the supervisor's image.
    pub plans: Vec<Handle<JobPlan>>,
    pub launching: Arc<Launching>,
    pub options: LaunchOptions,
    pub git: GitAnswer,
}

impl Stage for Submit {
    type Facts = ();
    type Record = ();
    type Output = Submitted;
    const KIND: &'static str = "submit";
    const REVISION: u32 = 1;
    const WAITS: bool = true;

    async fn observe(&self, key: &mut Key) -> Result<(), Failure> {
        key.add("the workflow", &self.workflow);
        Ok(())
    }

    /// Which jobs are cached is for the supervisor to find, when their turn comes.
    async fn lookup(&self, _: StageKey, _: &mut (), _: Option<()>) -> Result<Lookup<Submitted>, Failure> {
        Ok(Lookup::MissBecause("a supervisor takes over".to_owned()))
    }

    async fn run(&self, _: StageKey, _: ()) -> Result<Produced<Submitted, ()>, Failure> {
        let Self { launching, options, .. } = self;
        let mut request = SubmitRequest {
            workflow: self.workflow.clone(),
            work: Work {
                plans: Vec::new(),
                rerun: launching.rerun.iter().cloned().collect(),
                replace: launching.replace,
            },
            resume: launching.resume.as_ref().map(|record| record.run.name.clone()),
            stand_ins: launching.stand_ins.iter().map(|(job, record)| (job.clone(), record.run.name.clone())).collect(),
            git: options.interrupt.run_until_cancelled(self.git.clone()).await.flatten(),
            supervisor_image: None,
            variables: options.variables.clone(),
        };
        for plan in &self.plans {
            // As under `run`, a run that is not detached names no supervisor.
            let mut plan = JobPlan::clone(&*plan.get()?);
            request.supervisor_image = plan.supervisor_image.take();
            request.work.plans.push(Arc::new(plan));
        }
        let submitted =
            submit(&launching.backend, &request, &options.observer, &options.interrupt).await.explained()?;
        let found = (!submitted.is_new).then(|| "it is already running".to_owned());
        Ok(Produced { output: submitted, record: None, found })
    }
}
