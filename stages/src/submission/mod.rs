//! A submission's supervisor: the engine runs the launch stages of the stored plans, as it does under `run`.

#[cfg(test)]
mod memory;
#[cfg(test)]
mod simulation;

use std::collections::BTreeMap;
use std::sync::Arc;

use podwright_engine::{Execution, Failure, Graph, Progress, Store};
use podwright_launch::{Backend, LaunchOptions, Observer, Pass, SubmissionTask, supervise_submission};
use podwright_spec::Backend as BackendKind;

use crate::explain::Explain;
use crate::launch::Schedule;
use crate::request::Launching;

/// Returns once the submission has ended.
pub fn run_submission_task<R: Observer + Progress + 'static>(
    task: &SubmissionTask,
    reporter: &Arc<R>,
) -> Result<(), Failure> {
    let cannot_start =
        |error| Failure::new(format!("cannot start the supervisor: {error}"), "check that TMPDIR is writable");
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(cannot_start)?;
    // The engine wants a store, although launch stages keep nothing that matters in it.
    let scratch = tempfile::tempdir().map_err(cannot_start)?;
    let store = Store::open(scratch.path())?;
    runtime.block_on(async { supervise(&task.connect().await.explained()?, &task.submission, &store, reporter).await })
}

async fn supervise<R: Observer + Progress + 'static>(
    backend: &Arc<dyn Backend>,
    submission: &str,
    store: &Store,
    reporter: &Arc<R>,
) -> Result<(), Failure> {
    let observer: Arc<dyn Observer> = Arc::clone(reporter) as _;
    let make_pass = async |pass| make_pass(backend, pass, store, reporter).await.map_err(|failure| failure.message);
    supervise_submission(backend, submission, &observer, make_pass).await.explained()
}

async fn make_pass<R: Observer + Progress + 'static>(
    backend: &Arc<dyn Backend>,
    pass: Pass,
    store: &Store,
    reporter: &Arc<R>,
) -> Result<(), Failure> {
    let Pass { submission, work, resume, stand_ins, variables, ledger } = pass;
    let launching = Launching {
        kind: work.plans.first().map_or(BackendKind::DEFAULT, |plan| plan.gang.backend),
        backend: Arc::clone(backend),
        rerun: work.rerun.into_iter().collect(),
        resume,
        stand_ins,
        replace: work.replace,
        detach: false,
        // A supervisor stores no hints.
        flags_to_find_runs: String::new(),
    };
    let cancel = ledger.cancelled.clone();
    let observer = Arc::clone(reporter) as _;
    let options = LaunchOptions { observer, detach: false, interrupt: cancel.clone(), variables };
    let mut schedule = Schedule::new(Arc::new(launching), options, submission.git.clone());
    schedule.ledger = Some(Arc::clone(&ledger));
    let mut graph = Graph::default();
    schedule.add_plans(&mut graph, &work.plans)?;

    let progress = Arc::clone(reporter) as _;
    let execution = Execution { store: store.clone(), scope: submission.id.clone(), parallelism: 1, progress, cancel };
    let mut failures = BTreeMap::new();
    for report in execution.run(graph).await? {
        if let (Some(job), Some(failure)) = (report.id.strip_prefix("launch:"), report.failure) {
            failures.insert(job.to_owned(), failure.message);
        }
    }
    ledger.finish(&failures).await;
    Ok(())
}
