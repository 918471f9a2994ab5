//! `dev`: keeps one job's ranks warm, and brings each saved edit to them.

mod edits;
mod launching;
mod pass;
mod places;
mod shipped;
mod sources;
mod waiting;
mod watcher;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use podwright_engine::Failure;
use podwright_launch::{NeededRuns, RankTerminal, RunRecord, Update, WarmRun, now, why_not_in_place};
use podwright_spec::Job;
use tokio::sync::mpsc;

use self::edits::Edits;
use self::pass::{Passes, Purpose, WarmBuild, workflow_files};
use self::shipped::ShapeLayout;
use crate::dev_pass::Inputs;
use crate::launch::StagedPayloads;
use crate::lower::{execute, failures_of};
use crate::request::{Launching, Request};
use crate::session::Session;

/// Of passes in a row that meet an edit. After that the failure is shown, since a program may never stop writing.
const MOST_TRIES: usize = 3;

pub trait DevHost {
    /// Reads the workflow file again. `None` once it has shown what is wrong with it.
    fn reload(&self) -> Option<Request>;
    /// For failures after which `dev` goes on.
    fn show(&self, failures: Vec<Failure>);
}

pub struct DevOptions {
    pub launching: Arc<Launching>,
    pub idle: Duration,
    pub terminal: Option<RankTerminal>,
    /// What the user types.
    pub input: mpsc::UnboundedReceiver<Vec<u8>>,
}

pub struct DevOutcome {
    /// The last run, once it has ended.
    pub record: Option<RunRecord>,
    pub failures: Vec<Failure>,
}

enum Action {
    /// With `restart`, the gang restarts even if nothing has changed.
    Build {
        restart: bool,
    },
    Replace {
        reason: String,
    },
    End(Vec<Failure>),
}

struct Developer<'a> {
    host: &'a dyn DevHost,
    /// Its last job is the one that is developed.
    request: Request,
    options: DevOptions,
    passes: Passes,
    session: u64,
    edits: Edits,
    /// The runs that the job builds on, with the `needs` that they were found for.
    needed: Option<(Vec<String>, NeededRuns)>,
    run: Option<WarmRun>,
    ended_run: Option<RunRecord>,
    attempts: u32,
    /// Of the last build that reached the ranks. Empty while a later one has failed, so that every edit takes a pass.
    layouts: Vec<ShapeLayout>,
    _staged: Arc<StagedPayloads>,
}

/// Returns when the request is cancelled, the ranks have been idle for too long, or nothing can be done.
pub async fn develop(session: Arc<Session>, request: Request, options: DevOptions, host: &dyn DevHost) -> DevOutcome {
    let (kind, backend, idle) = (options.launching.kind, Arc::clone(&options.launching.backend), options.idle);
    let mut developer = Developer {
        host,
        request,
        options,
        passes: Passes { session, memory: Arc::default(), kind, backend, idle, needs_copies: false },
        session: now(),
        edits: Edits::new(),
        needed: None,
        run: None,
        ended_run: None,
        attempts: 0,
        layouts: Vec::new(),
        _staged: Arc::default(),
    };
    let mut failures = developer.run().await;
    failures.extend(developer.free_places().await.err());
    DevOutcome { record: developer.ended_run, failures }
}

impl Developer<'_> {
    async fn run(&mut self) -> Vec<Failure> {
        let mut action = Action::Build { restart: false };
        let mut is_first = true;
        loop {
            self.layouts.clear();
            let result = match action {
                Action::Build { restart } => self.build(restart).await,
                Action::Replace { reason } => self.launch(Some(&reason), None).await,
                Action::End(failures) => return failures,
            };
            match result {
                _ if self.request.cancel.is_cancelled() => return Vec::new(),
                Ok(()) => {}
                Err(failures) if is_first && (self.needed.is_none() || failures.iter().any(|it| it.is_misuse)) => {
                    return failures;
                }
                Err(failures) => self.show_and_wait(failures),
            }
            is_first = false;
            action = self.wait().await;
        }
    }

    fn show_and_wait(&self, failures: Vec<Failure>) {
        self.host.show(failures);
        let gang = if self.run.is_some() { "the ranks are left as they are; " } else { "" };
        self.note(format!("{gang}save a file, or press Enter, to try again"));
    }

    fn note(&self, message: String) {
        self.request.reporter.note(message);
    }

    fn job(&self) -> Result<Job, Vec<Failure>> {
        self.request.jobs.last().cloned().ok_or_else(|| vec![Failure::internal("`dev` has no job")])
    }

    /// Reads the workflow file again if its text has changed.
    fn reload(&mut self) -> Result<(), Vec<Failure>> {
        let source = &self.request.workflow.source;
        if podwright_spec::Source::read(&source.path).is_ok_and(|now| now.text == source.text) {
            return Ok(());
        }
        let began = SystemTime::now();
        match self.host.reload() {
            Some(request) => self.request = request,
            None => {
                self.edits.after_pass(
                    &Inputs { files: workflow_files(&self.request), ..Inputs::default() },
                    began,
                    false,
                );
                return Err(Vec::new());
            }
        }
        Ok(())
    }

    async fn pass(&mut self, purpose: Purpose) -> Result<WarmBuild, Vec<Failure>> {
        let mut result = self.try_pass(purpose).await;
        for _ in 1..MOST_TRIES {
            if result.as_ref().is_err_and(|failures| failures.iter().any(|failure| failure.may_be_from_edit)) {
                result = self.try_pass(purpose).await;
            }
        }
        result
    }

    async fn try_pass(&mut self, purpose: Purpose) -> Result<WarmBuild, Vec<Failure>> {
        let began = SystemTime::now();
        let (result, inputs) = self.passes.build(&self.request, &self.job()?, purpose).await;
        self.edits.after_pass(&inputs, began, result.is_ok());
        if let Some(fault) = self.edits.fault()
            && self.passes.memory.said.lock().insert(fault.to_owned())
        {
            let remedy = "raise fs.inotify.max_user_watches and max_user_instances, or `exclude` large folders";
            self.request.reporter.warn(format!("some edits are noticed only after seconds: {fault}; {remedy}"));
        }
        result
    }

    /// Runs the jobs upstream as `run` would, once. Edits do not run them again.
    async fn needed_runs(&mut self) -> Result<NeededRuns, Vec<Failure>> {
        let job = self.job()?;
        if let Some((needs, needed)) = &self.needed
            && *needs == job.needs
        {
            return Ok(needed.clone());
        }
        let mut needed = NeededRuns::default();
        for (name, record) in self.options.launching.stand_ins.iter().filter(|(name, _)| job.needs.contains(name)) {
            needed.add_stand_in(name, record);
        }
        let mut upstream = self.request.clone();
        upstream.jobs.pop();
        if !upstream.jobs.is_empty() {
            let outcome = execute(&self.passes.session, upstream).await.map_err(|failure| vec![failure])?;
            let failures = failures_of(&outcome.stages);
            if !failures.is_empty() || self.request.cancel.is_cancelled() {
                return Err(failures);
            }
            for result in outcome.jobs.iter().filter(|result| job.needs.contains(&result.job.name)) {
                needed.add(result.record.as_ref().ok_or_else(|| vec![Failure::internal("a needed job has no run")])?);
            }
        }
        self.needed = Some((job.needs, needed.clone()));
        Ok(needed)
    }

    async fn build(&mut self, restart: bool) -> Result<(), Vec<Failure>> {
        self.reload()?;
        self.needed_runs().await?;
        if self.run.is_none() {
            return self.take_up_or_launch().await;
        }
        let WarmBuild { plan, code, layouts, .. } = self.pass(Purpose::Update).await?;
        let Some(run) = &self.run else { return Ok(()) };
        if let Some(reason) = why_not_in_place(&run.plan, &run.images, &plan, &code) {
            return self.launch(Some(&reason), None).await;
        }
        run.update(Update::Build { plan, code, restart });
        self.layouts = layouts;
        Ok(())
    }
}
