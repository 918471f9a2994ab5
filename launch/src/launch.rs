//! Carries out a request: checks it, makes room, stores its record and supervises the run.
//!
//! Names are taken atomically, so two callers with equal requests get one run.

use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use crate::backend::{Backend, RunFilter, RunHandle};
use crate::caller_variables::CallerVariables;
use crate::error::Error;
use crate::framework::check_upstream;
use crate::logs::LogFilter;
use crate::lookup::{Decision, RunLookup};
use crate::observer::Observer;
use crate::output_owner::output_in_use;
use crate::record::{Phase, Run, RunRecord, RunStatus};
use crate::request::RunRequest;
use crate::supervisor::{SuperviseOptions, supervise, supervise_handle};

const MOST_NAME_COLLISIONS: u32 = 100;
/// A supervisor that takes longer than this to start may be in a queue.
const STAND_IN_AFTER: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct LaunchOptions {
    pub observer: Arc<dyn Observer>,
    /// Return once the ranks exist, and leave a supervisor behind.
    pub detach: bool,
    /// Cancels a run that this call created. A run that it attached to is left running.
    pub interrupt: CancellationToken,
    /// Where the roles' `passEnv` gets its values.
    pub variables: CallerVariables,
}

pub struct LaunchOutcome {
    /// The run as it was last seen.
    pub record: RunRecord,
    /// For a detached launch that was not interrupted and has not ended: whether its supervisor started.
    pub detached: Option<Result<(), Error>>,
}

enum Origin {
    Created,
    Existing,
}

/// `lookup` is what [`look_up`](crate::look_up) gave for this request.
pub async fn launch_and_wait(
    backend: &Arc<dyn Backend>,
    request: &RunRequest,
    lookup: RunLookup,
    options: &LaunchOptions,
) -> Result<LaunchOutcome, Error> {
    let observer = &options.observer;
    let passed = options.variables.passed_to(&request.plan);
    let (mut handle, origin) = match &lookup.decision {
        Decision::Reuse(record) | Decision::Attach(record) => {
            if record.run.key != request.key {
                observer.warn(format!(
                    "run {} has the same sources and settings, but they were built into other files; \
                     --replace launches this build in its place",
                    record.run.name
                ));
            }
            replace_other_runs(backend, request, &lookup, observer).await?;
            (backend.open(record.clone()).await?, Origin::Existing)
        }
        Decision::Launch(_) => {
            passed.as_ref().map_err(Error::clone)?;
            let id: String = std::iter::repeat_with(|| fastrand::digit(36)).take(6).collect();
            let checked = options.interrupt.run_until_cancelled(check(&**backend, request, &lookup, &id, &**observer));
            checked.await.unwrap_or_else(|| Err(Error::new("interrupted", "")))?;
            replace_other_runs(backend, request, &lookup, observer).await?;
            insert(&**backend, request, lookup.next_number, &id).await?
        }
    };
    let own = handle.record().clone();
    // A command that attaches needs no values. It offers its own in case the launching one was killed just here.
    if let Ok(passed) = &passed
        && (matches!(origin, Origin::Created) || (own.status.attempt == 1 && own.status.phase == Phase::Creating))
        && let Err(error) = handle.pass_variables(passed).await
        && matches!(origin, Origin::Created)
    {
        cancel_run(backend, own, observer).await?;
        return Err(error);
    }
    if request.replace
        && matches!(origin, Origin::Created)
        && let Some(newer) = cancel_older_runs(backend, &own.run, observer).await?
    {
        observer.note(format!("run {} was launched at the same time, and replaces this one", newer.run.name));
        return Ok(LaunchOutcome { record: cancel_run(backend, own, observer).await?, detached: None });
    }
    let name = &own.run.name;
    wait(backend, request, handle, origin, options).await.map_err(|mut error| {
        if !error.is_misuse() {
            error.hint += &format!("; run {name} may still be running, and the same command attaches to it");
        }
        error
    })
}

/// Everything that can refuse a new run, before anything is changed for it.
async fn check(
    backend: &dyn Backend,
    request: &RunRequest,
    lookup: &RunLookup,
    id: &str,
    observer: &dyn Observer,
) -> Result<(), Error> {
    let run = request.to_run(lookup.next_number, id);
    check_upstream(&run)?;
    for warning in backend.check(&run).await? {
        observer.warn_once(warning);
    }
    let has_live_writer = lookup.other_live_runs.iter().any(|other| other.run.output == run.output);
    if run.is_resumed() && !has_live_writer && !backend.has_output(&run) {
        let message = format!("cannot resume: the output folder {} has been removed", run.output);
        return Err(Error::misuse(message, "launch the job without --resume"));
    }
    if request.replace {
        return if lookup.other_live_runs.is_empty() { Ok(()) } else { backend.dry_run(&run).await };
    }
    for other in &lookup.other_live_runs {
        if other.run.output == run.output {
            return Err(output_in_use(&run.output, &other.run));
        }
        if other.run.plan.fingerprint.is_none() && !request.rerun {
            observer.warn(format!(
                "run {} of job {} is still running; an older Podwright launched it, so it may be running the same code. \
                 `podwright cancel` ends either run",
                other.run.name, run.plan.job
            ));
        }
    }
    Ok(())
}

/// Cancels the job's other live runs, if the request asks for that.
pub async fn replace_other_runs(
    backend: &Arc<dyn Backend>,
    request: &RunRequest,
    lookup: &RunLookup,
    observer: &Arc<dyn Observer>,
) -> Result<(), Error> {
    if request.replace {
        for record in &lookup.other_live_runs {
            replace_run(backend, record.clone(), observer).await?;
        }
    }
    Ok(())
}

/// Two commands with `--replace` may both have looked before either stored its run. Each looks again afterwards, so
/// at least one sees the other, and the newer run stays. Returns a run that is newer than `own`, if there is one.
async fn cancel_older_runs(
    backend: &Arc<dyn Backend>,
    own: &Run,
    observer: &Arc<dyn Observer>,
) -> Result<Option<RunRecord>, Error> {
    let filter = RunFilter { workflow: Some(&own.plan.workflow), job: Some(&own.plan.job) };
    let mut newer = None;
    for record in backend.list(filter).await? {
        if record.status.is_finished() || record.run.name == own.name || record.run.plan.job != own.plan.job {
            continue;
        }
        if (record.run.created, &record.run.name) > (own.created, &own.name) {
            newer = Some(record);
        } else {
            replace_run(backend, record, observer).await?;
        }
    }
    Ok(newer)
}

async fn replace_run(backend: &Arc<dyn Backend>, record: RunRecord, observer: &Arc<dyn Observer>) -> Result<(), Error> {
    observer.note(format!("cancelling {}", record.run.name));
    cancel_run(backend, record, observer).await.map(drop)
}

/// Returns once the run has ended.
pub async fn cancel_run(
    backend: &Arc<dyn Backend>,
    record: RunRecord,
    observer: &Arc<dyn Observer>,
) -> Result<RunRecord, Error> {
    let options = SuperviseOptions::new(Arc::clone(observer));
    options.cancel.cancel();
    supervise(backend, record, &options).await
}

async fn insert(
    backend: &dyn Backend,
    request: &RunRequest,
    first_number: u32,
    id: &str,
) -> Result<(Box<dyn RunHandle>, Origin), Error> {
    for number in first_number..first_number + MOST_NAME_COLLISIONS {
        let run = Arc::new(request.to_run(number, id));
        let record = RunRecord { status: RunStatus::new(run.created), run };
        if let Some(handle) = backend.insert(&record).await? {
            return Ok((handle, Origin::Created));
        }
        match backend.load(&record.run.name).await {
            // The call was retried, and its first try had succeeded.
            Ok(Some(other)) if other.run.id == id => return Ok((backend.open(other).await?, Origin::Created)),
            // Someone else launched it a moment ago, so even if it has already ended, that is this launch's result.
            Ok(Some(other))
                if other.run.key == request.key && !request.rerun && request.accepts_output_of(&other.run) =>
            {
                return Ok((backend.open(other).await?, Origin::Existing));
            }
            Err(error) if error.is_transient() => return Err(error),
            _ => {}
        }
    }
    let message = format!("no name is free for a run of job {}", request.plan.job);
    Err(Error::new(message, "remove old runs with `podwright gc`"))
}

async fn wait(
    backend: &Arc<dyn Backend>,
    request: &RunRequest,
    mut handle: Box<dyn RunHandle>,
    origin: Origin,
    options: &LaunchOptions,
) -> Result<LaunchOutcome, Error> {
    let observer = &options.observer;
    let mut supervision = SuperviseOptions::new(Arc::clone(observer));
    if options.detach {
        supervision.until_launched = true;
    } else if observer.wants_output() {
        supervision.logs = Some(LogFilter::default());
    }
    match origin {
        Origin::Created => supervision.cancel = options.interrupt.clone(),
        Origin::Existing => {
            observer.note(format!("attaching to {}; an interrupt will leave it running", handle.record().run.name));
            supervision.leave = options.interrupt.clone();
        }
    }
    supervise_handle(backend, &mut *handle, &supervision).await?;
    let mut record = handle.record().clone();
    if !options.detach || record.status.is_finished() {
        return Ok(LaunchOutcome { record, detached: None });
    }

    // From the request, since a run that was attached to may have been launched without one.
    let image = request.plan.supervisor_image.as_ref();
    let detached = tokio::select! {
        biased;
        () = options.interrupt.cancelled() => None,
        Ok(record) = stand_in(backend, record.clone(), observer) => return Ok(LaunchOutcome { record, detached: None }),
        started = handle.detach(image, &**observer) => Some(started),
    };
    // A gang that no one supervises could hang half alive.
    if matches!(origin, Origin::Created) && !matches!(detached, Some(Ok(()))) {
        record = cancel_run(backend, record, observer).await?;
    }
    Ok(LaunchOutcome { record, detached })
}

/// Supervises the run while its own supervisor has yet to start. Returns only if the run ends meanwhile.
async fn stand_in(
    backend: &Arc<dyn Backend>,
    record: RunRecord,
    observer: &Arc<dyn Observer>,
) -> Result<RunRecord, Error> {
    tokio::time::sleep(STAND_IN_AFTER).await;
    observer.note(format!("this command supervises run {} until its supervisor starts", record.run.name));
    supervise(backend, record, &SuperviseOptions::new(Arc::clone(observer))).await
}
