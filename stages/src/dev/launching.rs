//! Gets the job its warm ranks, and gives them up.

use std::sync::Arc;

use podwright_engine::Failure;
use podwright_launch::{
    CallerVariables, ImageState, NeededRuns, Observer, RunRecord, RunRequest, WarmOptions, WarmRun, cancel_run,
    why_not_in_place,
};

use super::pass::{Purpose, WarmBuild};
use super::{Developer, places};
use crate::explain::Explain;
use crate::launch::ask_git;

impl Developer<'_> {
    pub(super) async fn take_up_or_launch(&mut self) -> Result<(), Vec<Failure>> {
        let job = self.job()?;
        let left = places::find_left_run(&*self.options.launching.backend, &self.request, &job.name).await;
        let Some(record) = left.map_err(|failure| vec![Failure { is_misuse: true, ..failure }])? else {
            return self.launch(None, None).await;
        };
        let images = places::recall_images(&self.passes.session.store, record.run.gang());
        let is_on_same_runs = NeededRuns::of(&record.run).identities == self.needed_runs().await?.identities;
        let build = self.pass(Purpose::Update).await?;
        let reason = match images {
            _ if record.status.phase.is_stopping() => "the last ones are stopping".to_owned(),
            _ if !is_on_same_runs => "a job that it needs has run again".to_owned(),
            None => "the cache no longer tells what the last ones hold".to_owned(),
            Some(images) => match why_not_in_place(&record.run.plan, &images, &build.plan, &build.code) {
                Some(reason) => reason,
                None => {
                    self.note(format!("taking up the ranks of {}", record.run.name));
                    let plan = Arc::clone(&build.plan);
                    self.run = Some(WarmRun::take_up(record, plan, self.warm_options(images, build)));
                    return Ok(());
                }
            },
        };
        self.launch(Some(&reason), Some(record)).await
    }

    /// Ranks that are there, or that an earlier `dev` has `left`, go only once their successors are built and checked.
    pub(super) async fn launch(&mut self, reason: Option<&str>, left: Option<RunRecord>) -> Result<(), Vec<Failure>> {
        let one = |failure| vec![failure];
        if let Some(reason) = reason {
            self.note(format!("replacing the ranks, because {reason}"));
        }
        let git = ask_git(&self.request.workflow.root);
        let build = self.pass(Purpose::Launch).await?;
        let key = places::run_key(&self.request, &build.plan.job);
        let mut request = RunRequest::new(Arc::clone(&build.plan), key, self.needed_runs().await?);
        request.rerun = true;
        request.git = git.await;

        let backend = Arc::clone(&self.options.launching.backend);
        let variables = CallerVariables::new(&self.request.environment);
        if self.run.is_some() || left.is_some() {
            WarmRun::check(&*backend, &request, &variables).await.explained().map_err(one)?;
        }
        self.free_places().await.map_err(one)?;
        if let Some(record) = left {
            let observer = Arc::clone(&self.request.reporter) as Arc<dyn Observer>;
            self.ended_run = Some(cancel_run(&backend, record, &observer).await.explained().map_err(one)?);
        }
        // The job's checkpoints outlive its ranks.
        if let Some(RunRecord { run, .. }) = self.ended_run.as_ref().or(self.options.launching.resume.as_ref())
            && run.plan.job == request.plan.job
            && run.gang().storage == request.plan.gang.storage
            && backend.output_folder(run).is_some()
            && backend.has_output(run)
        {
            request.resume_output = Some(run.output.clone());
        }
        let images = places::remember_images(&self.passes.session.store, &build);
        self.run = Some(WarmRun::launch(request, self.warm_options(images, build)));
        Ok(())
    }

    fn warm_options(&mut self, images: Arc<Vec<ImageState>>, build: WarmBuild) -> WarmOptions {
        self.layouts = build.layouts;
        self._staged = build.staged;
        WarmOptions {
            backend: Arc::clone(&self.options.launching.backend),
            observer: Arc::clone(&self.request.reporter) as _,
            variables: CallerVariables::new(&self.request.environment),
            session: self.session,
            terminal: self.options.terminal.clone(),
            attempts: self.attempts,
            images,
            code: build.code,
        }
    }

    pub(super) async fn free_places(&mut self) -> Result<(), Failure> {
        if let Some(run) = self.run.take() {
            self.attempts = run.state().attempt;
            self.ended_run = Some(run.free().await.explained()?);
        }
        Ok(())
    }
}
