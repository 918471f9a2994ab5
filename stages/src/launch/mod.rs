//! The stage that launches a job. Its record is the backend's: on Kubernetes, in the cluster.

mod describe;
mod git;
mod load;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use podwright_engine::{Failure, Handle, Key, Lookup, Produced, Stage, StageKey};
use podwright_launch::{
    Attendance, Backend, Claim, Filter, LogFilter, Observer, Record, Request, State, attend, claim, reusable,
};
use tokio_util::sync::CancellationToken;

pub(crate) use self::describe::{RankImage, Wiring, render};
pub(crate) use self::git::{GitAnswer, ask_git};
use crate::context::Context;
use crate::explain::Explain;
use crate::request::{Launching, Reporter};

#[derive(Clone)]
pub(crate) enum Supervisor {
    Named(String),
    Own(RankImage),
}

pub(crate) struct Launch {
    pub context: Arc<Context>,
    pub wiring: Arc<Wiring>,
    pub needs: Vec<Handle<Launched>>,
    pub detach: bool,
    pub supervisor: Option<Supervisor>,
    pub git: GitAnswer,
}

pub(crate) struct Launched {
    /// Stands for this run and no other.
    identity: String,
    /// The output folders of this job and of all before it.
    outputs: BTreeMap<String, String>,
}

pub(crate) struct Facts {
    gang: podwright_launch::Gang,
    /// The newest run with this key, once it has been looked for.
    latest: Mutex<Option<Record>>,
    /// A later run has taken over that run's output, so its success no longer stands for what is there.
    was_resumed: AtomicBool,
}

impl Launch {
    fn launching(&self) -> Result<&Launching, Failure> {
        self.context.launching().ok_or_else(|| Failure::misuse("nothing is to be launched", "use `podwright run`"))
    }

    fn request(&self, key: StageKey, facts: &Facts) -> Result<Request, Failure> {
        let (launching, job) = (self.launching()?, &self.wiring.job);
        let resumed = launching.resume.as_ref().filter(|record| record.run.job == job.name);
        let rerun = launching.rerun.contains(&job.name);
        Ok(Request {
            workflow: self.context.request.workflow.name.clone(),
            job: job.name.clone(),
            key: key.to_string(),
            gang: facts.gang.clone(),
            git: None,
            output: resumed.map(|record| record.run.output.clone()),
            reuse_finished: job.cache && !rerun && resumed.is_none() && !facts.was_resumed.load(Ordering::Relaxed),
            reuse_live: !rerun,
        })
    }

    fn launched(&self, record: Record) -> Launched {
        let run = Arc::clone(&record.run);
        self.context.records.lock().insert(run.job.clone(), record);
        let mut outputs = run.gang.inputs.clone();
        outputs.insert(run.job.clone(), run.output.clone());
        Launched { identity: format!("{} {}", run.name, run.id), outputs }
    }

    /// Cancels the job's live runs, except one that this launch is about to join.
    async fn replace_others(&self, request: &Request) -> Result<(), Failure> {
        let Launching { backend, replace, .. } = self.launching()?;
        if !*replace || self.context.request.only_plan {
            return Ok(());
        }
        let records =
            backend.list(Filter { job: Some((&request.workflow, &request.job)), key: None }).await.explained()?;
        let is_joined = |record: &Record| record.run.key == request.key && reusable(&**backend, request, record);
        for record in
            records.into_iter().filter(|record| !record.status.is_finished() && !is_joined(record)).collect::<Vec<_>>()
        {
            self.context.request.reporter.note(format!("cancelling {}", record.run.name));
            self.cancel(record).await?;
        }
        Ok(())
    }

    async fn cancel(&self, record: Record) -> Result<Record, Failure> {
        let how = Attendance::new(Arc::clone(&self.context.request.reporter) as Arc<dyn Observer>);
        how.cancel.cancel();
        attend(&self.launching()?.backend, record, &how).await.explained()
    }

    async fn leave_supervisor(&self, record: &Record) -> Result<(), Failure> {
        let image = match &self.supervisor {
            Some(Supervisor::Named(image)) => Some((image.clone(), None)),
            Some(Supervisor::Own(image)) => {
                Some((image.name(&self.context)?, Some(image.patched.get()?.image.platform().architecture)))
            }
            None => None,
        };
        self.launching()?
            .backend
            .detach(record, image.as_ref().map(|(name, architecture)| (name.as_str(), architecture.as_deref())))
            .await
            .explained()
    }
}

impl Stage for Launch {
    type Facts = Facts;
    type Record = ();
    type Output = Launched;
    const KIND: &'static str = "launch";
    const REVISION: u32 = 1;
    const WAITS: bool = true;

    async fn observe(&self, key: &mut Key) -> Result<Facts, Failure> {
        let mut inputs = BTreeMap::new();
        for (name, need) in self.wiring.job.needs.iter().zip(&self.needs) {
            let need = need.get()?;
            key.add(format!("the run of job {name}"), &need.identity);
            inputs.extend(need.outputs.clone());
        }
        let gang = self.wiring.gang(&self.context, self.launching()?.kind, inputs)?;
        key.add_list("the job's name", [&self.context.request.workflow.name, &self.wiring.job.name]);
        describe::add_to_key(&gang, key);
        Ok(Facts { gang, latest: Mutex::default(), was_resumed: AtomicBool::default() })
    }

    async fn lookup(&self, key: StageKey, facts: &mut Facts, _: Option<()>) -> Result<Lookup<Launched>, Failure> {
        let (request, backend) = (self.request(key, facts)?, &*self.launching()?.backend);
        self.replace_others(&request).await?;
        let Some(latest) = request.latest(backend).await.explained()? else { return Ok(Lookup::Miss) };
        let reason = match (reusable(backend, &request, &latest), latest.status.state()) {
            (true, State::Succeeded) if was_resumed(backend, &latest).await? => {
                facts.was_resumed.store(true, Ordering::Relaxed);
                "another run has taken over its last run's output"
            }
            (true, State::Succeeded) => return Ok(Lookup::Hit(self.launched(latest))),
            (true, _) => "it is already running",
            _ if !request.reuse_live => "--rerun",
            _ if request.output.is_some() => "--resume",
            (_, State::Failed) => "its last run failed",
            (_, State::Succeeded) if request.reuse_finished => "its last run's output is gone",
            (_, State::Succeeded) => "`cache: false`",
            _ => "its last run was cancelled",
        };
        *facts.latest.lock() = Some(latest);
        Ok(Lookup::MissBecause(reason.to_owned()))
    }

    async fn run(&self, key: StageKey, facts: Facts) -> Result<Produced<Launched, ()>, Failure> {
        let (outer, backend) = (&self.context.request, &self.launching()?.backend);
        let mut request = self.request(key, &facts)?;
        let prepare = async {
            request.gang.engine = load::make_available(&self.context, &self.wiring).await?;
            request.git = self.git.clone().await;
            Ok::<_, Failure>(())
        };
        outer.cancel.run_until_cancelled(prepare).await.unwrap_or_else(|| Err(Failure::new("interrupted", "")))?;
        let latest = facts.latest.lock().take();
        let (mut record, is_own) =
            conduct(backend, &request, latest, self.detach, &outer.reporter, &outer.cancel).await?;
        let mut left = None;
        if self.detach && !record.status.is_finished() {
            left = outer.cancel.run_until_cancelled(self.leave_supervisor(&record)).await;
            // A gang that no one supervises could hang half alive.
            if is_own && !matches!(left, Some(Ok(()))) {
                record = self.cancel(record).await?;
            }
        }
        let outcome = left.unwrap_or_else(|| failure_of(&record).map_or(Ok(()), Err));
        let launched = self.launched(record);
        outcome.map(|()| Produced::new(launched, None))
    }
}

async fn was_resumed(backend: &dyn Backend, Record { run, .. }: &Record) -> Result<bool, Failure> {
    if backend.output_folder(run).is_none() {
        return Ok(false);
    }
    let others = backend.list(Filter { job: Some((&run.workflow, &run.job)), key: None }).await.explained()?;
    Ok(others.iter().any(|other| other.run.output == run.output && other.run.created > run.created))
}

/// Claims a run and attends it. `interrupt` cancels a run that this call created, and only leaves one that it joined.
/// Also says whether this call created it.
pub async fn conduct(
    backend: &Arc<dyn Backend>,
    request: &Request,
    latest: Option<Record>,
    only_launch: bool,
    reporter: &Arc<dyn Reporter>,
    interrupt: &CancellationToken,
) -> Result<(Record, bool), Failure> {
    let mut how = Attendance {
        only_launch,
        logs: (!only_launch).then(LogFilter::default),
        ..Attendance::new(Arc::clone(reporter) as _)
    };
    let (record, is_own) = match claim(&**backend, request, latest, &*how.observer).await.explained()? {
        Claim::Created(record) => {
            how.cancel = interrupt.clone();
            (record, true)
        }
        Claim::Existing(record) => {
            reporter.note(format!("attaching to {}; an interrupt will leave it running", record.run.name));
            how.leave = interrupt.clone();
            (record, false)
        }
    };
    let name = record.run.name.clone();
    let unattended = |failure: Failure| {
        let hint =
            format!("{}; run {name} may go on, and the same command attaches to it", failure.hint.unwrap_or_default());
        Failure::new(failure.message, hint)
    };
    Ok((attend(backend, record, &how).await.explained().map_err(unattended)?, is_own))
}

/// `None` for a run that has succeeded.
pub fn failure_of(record: &Record) -> Option<Failure> {
    let Record { run, status } = record;
    let backend = if run.gang.backend == podwright_spec::Backend::Kubernetes { " --backend kubernetes" } else { "" };
    Some(match (status.state(), status.causes.last()) {
        (State::Succeeded, _) => return None,
        (State::Failed, Some(cause)) => {
            let lines: String = cause.last_lines.iter().map(|line| format!("\n  | {line}")).collect();
            let rank = cause
                .rank
                .filter(|_| cause.exit_code.is_some())
                .map(|rank| format!("its whole log: podwright logs {} --rank {rank}{backend}", run.name));
            Failure::new(
                format!("job {} failed: {}{lines}", run.job, cause.describe(&run.gang)),
                rank.unwrap_or_default(),
            )
        }
        (State::Pending | State::Running, _) => Failure::new(
            format!("run {} goes on", run.name),
            format!("`podwright wait {0}{backend}` follows it, and `podwright cancel` ends it", run.name),
        ),
        (state, _) => Failure::new(format!("run {} was {state}", run.name), ""),
    })
}
