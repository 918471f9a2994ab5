//! `dev`: keeps one job's ranks warm, and brings each saved edit to them.

mod edits;
mod pass;
mod places;
mod shipped;
mod sources;
mod watcher;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use podwright_engine::Failure;
use podwright_launch::{
    CallerVariables, GangActivity, GangEvent, ImageState, NeededRuns, Observer, RankTerminal, RunRecord, RunRequest,
    RunState, Update, WarmEvent, WarmOptions, WarmRun, cancel_run, now, why_not_in_place,
};
use podwright_spec::Job;
use tokio::sync::mpsc;
use tokio::time::Instant;

use self::edits::Edits;
use self::pass::{Passes, Purpose, WarmBuild, workflow_files};
use self::shipped::{ShapeLayout, place_edit};
use self::sources::Change;
use crate::dev_pass::Inputs;
use crate::explain::Explain;
use crate::launch::{StagedPayloads, ask_git, failure_of};
use crate::lower::{execute, failures_of};
use crate::request::{Launching, Request};
use crate::session::Session;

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
    let (backend, idle) = (options.launching.kind, options.idle);
    let mut developer = Developer {
        host,
        request,
        options,
        passes: Passes { session, memory: Arc::default(), backend, idle, needs_copies: false },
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

    async fn take_up_or_launch(&mut self) -> Result<(), Vec<Failure>> {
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
    async fn launch(&mut self, reason: Option<&str>, left: Option<RunRecord>) -> Result<(), Vec<Failure>> {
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

    async fn free_places(&mut self) -> Result<(), Failure> {
        if let Some(run) = self.run.take() {
            self.attempts = run.state().attempt;
            self.ended_run = Some(run.free().await.explained()?);
        }
        Ok(())
    }

    /// Meanwhile it sends the edits that need no pass.
    async fn wait(&mut self) -> Action {
        let mut busy_until = Instant::now();
        loop {
            let is_idle = self.run.as_ref().is_none_or(|run| run.state().activity == GangActivity::Idle);
            let action = tokio::select! {
                biased;
                () = self.request.cancel.cancelled() => Some(Action::End(Vec::new())),
                Some(event) = async { Some(self.run.as_mut()?.next_event().await) } => self.after_event(event),
                Some(typed) = self.options.input.recv() => self.after_input(typed),
                cue = self.edits.next_cue() => {
                    let change = self.edits.follow(cue).await;
                    self.after_change(change)
                }
                () = tokio::time::sleep_until(busy_until + self.options.idle), if is_idle => {
                    let idle = humantime::format_duration(self.options.idle);
                    self.note(format!("nothing has run or changed for {idle}, so `dev` frees its places and ends"));
                    Some(Action::End(Vec::new()))
                }
            };
            if let Some(action) = action {
                return action;
            }
            if !is_idle {
                busy_until = Instant::now();
            }
        }
    }

    fn after_change(&self, change: Change) -> Option<Action> {
        let Change::Edits(files) = change else { return Some(Action::Build { restart: false }) };
        let mut edits = Vec::new();
        for (source, kind) in &files {
            let Some(placed) = place_edit(&self.layouts, source, kind) else {
                return Some(Action::Build { restart: false });
            };
            edits.extend(placed);
        }
        if let Some(run) = self.run.as_ref().filter(|_| !edits.is_empty()) {
            run.update(Update::Edits(edits));
        }
        None
    }

    fn after_input(&self, typed: Vec<u8>) -> Option<Action> {
        if let Some(run) = self.run.as_ref().filter(|_| self.options.terminal.is_some()) {
            if run.state().reads_terminal {
                run.update(Update::Input(typed));
                return None;
            }
            if run.state().activity == GangActivity::Starting {
                return None;
            }
        }
        typed.contains(&b'\n').then_some(Action::Build { restart: true })
    }

    fn after_event(&mut self, event: WarmEvent) -> Option<Action> {
        match event {
            WarmEvent::StateChanged => None,
            WarmEvent::Gang(GangEvent::Outdated) => Some(Action::Build { restart: false }),
            WarmEvent::Gang(GangEvent::NeedsReplacing { reason, needs_copies }) => {
                self.passes.needs_copies |= needs_copies;
                Some(Action::Replace { reason })
            }
            WarmEvent::Gang(GangEvent::Failed(error)) => {
                Some(Action::End(Err::<(), _>(error).explained().err().into_iter().collect()))
            }
            WarmEvent::Gang(GangEvent::TakenOver) => {
                self.run = None;
                self.note("another `dev` has taken up the ranks, so this one ends".to_owned());
                Some(Action::End(Vec::new()))
            }
            WarmEvent::Ended(result) => self.after_end(result.explained()),
        }
    }

    /// Ranks that an edit has kept from starting are launched again after the next.
    fn after_end(&mut self, result: Result<RunRecord, Failure>) -> Option<Action> {
        self.attempts = self.run.take().map_or(self.attempts, |run| run.state().attempt);
        self.layouts.clear();
        let failure = match result {
            Ok(record) if record.status.state() == RunState::Cancelled => {
                let message =
                    format!("run {} was cancelled, or was out of reach for longer than --idle", record.run.name);
                self.ended_run = Some(record);
                return Some(Action::End(vec![Failure::new(message, "`podwright dev` launches it again")]));
            }
            Ok(record) => failure_of(self.ended_run.insert(record)),
            Err(failure) => Some(failure),
        };
        if self.attempts == 0 {
            return Some(Action::End(failure.into_iter().collect()));
        }
        self.show_and_wait(failure.into_iter().collect());
        None
    }
}
