//! A submission's supervisor: it makes passes over the DAG until the submission has ended.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::cancel::{cancel_submission, change_status};
use super::ledger::Ledger;
use super::record::{Submission, SubmissionPhase, SubmissionRecord, SubmissionStatus, Work};
use super::retry::outlast_outage;
use crate::backend::Backend;
use crate::caller_variables::CallerVariables;
use crate::error::Error;
use crate::observer::Observer;
use crate::record::{RunRecord, RunState, now};

/// A second submitter may start the supervisor while the first is still storing the plans.
const WORK_ARRIVES_WITHIN: Duration = Duration::from_secs(120);

/// All that a pass needs.
pub struct Pass {
    pub submission: Arc<Submission>,
    pub work: Work,
    pub resume: Option<RunRecord>,
    /// By job.
    pub stand_ins: BTreeMap<String, RunRecord>,
    pub variables: CallerVariables,
    pub ledger: Arc<Ledger>,
}

/// `make_pass` runs the launch stages through the ledger, and then finishes that. Its error is the submission's.
pub async fn supervise_submission<F: Future<Output = Result<(), String>>>(
    backend: &Arc<dyn Backend>,
    name: &str,
    observer: &Arc<dyn Observer>,
    make_pass: impl Fn(Pass) -> F,
) -> Result<(), Error> {
    let store = backend.submissions();
    let load = || outlast_outage(store, &**observer, || store.load(name));
    let Some(SubmissionRecord { submission, .. }) = load().await? else { return Ok(()) };
    let variables = store.begin_supervising(&submission).await;
    while let Some(record) = load().await?.filter(|record| record.submission.id == submission.id) {
        // Also once that is done: a supervisor may have stored a run, and died, just as it was cancelled.
        if record.status.is_cancelled() {
            outlast_outage(store, &**observer, || cancel_submission(backend, &submission, observer)).await?;
            break;
        }
        if record.status.is_finished() {
            break;
        }
        let result = match prepare(backend, record, observer, &variables).await {
            Ok(pass) => {
                let ledger = Arc::clone(&pass.ledger);
                tokio::select! {
                    result = make_pass(pass) => result,
                    () = ledger.watch() => Ok(()),
                }
            }
            Err(error) => Err(format!("{error} ({})", error.hint)),
        };
        if let Err(message) = result {
            let fail = |status: &mut SubmissionStatus| {
                status.phase = SubmissionPhase::Finished(RunState::Failed);
                status.finished = Some(now());
                status.error = Some(message.clone());
            };
            outlast_outage(store, &**observer, || change_status(store, &submission, fail)).await?;
        }
    }
    store.end_supervising(&submission).await;
    Ok(())
}

async fn prepare(
    backend: &Arc<dyn Backend>,
    record: SubmissionRecord,
    observer: &Arc<dyn Observer>,
    variables: &CallerVariables,
) -> Result<Pass, Error> {
    let submission = Arc::clone(&record.submission);
    let work = wait_for_work(&**backend, &submission, &**observer).await?;
    let mut resume = None;
    if let Some(name) = &submission.resume {
        resume = Some(load_run(&**backend, name, &**observer).await?);
    }
    let mut stand_ins = BTreeMap::new();
    for (job, name) in &submission.stand_ins {
        stand_ins.insert(job.clone(), load_run(&**backend, name, &**observer).await?);
    }
    let ledger = Arc::new(Ledger::new(Arc::clone(backend), record, Arc::clone(observer)));
    Ok(Pass { submission, work, resume, stand_ins, variables: variables.clone(), ledger })
}

async fn wait_for_work(backend: &dyn Backend, submission: &Submission, observer: &dyn Observer) -> Result<Work, Error> {
    let store = backend.submissions();
    let began = Instant::now();
    loop {
        if let Some(work) = outlast_outage(store, observer, || store.work(submission)).await? {
            return Ok(work);
        }
        if began.elapsed() > WORK_ARRIVES_WITHIN {
            return Err(Error::new("its plans were never stored, or have been deleted", "submit it again"));
        }
        store.pause().await;
    }
}

async fn load_run(backend: &dyn Backend, name: &str, observer: &dyn Observer) -> Result<RunRecord, Error> {
    let record = outlast_outage(backend.submissions(), observer, || backend.load(name)).await?;
    record.ok_or_else(|| Error::new(format!("run {name}, which it builds on, has been removed"), "submit it again"))
}
