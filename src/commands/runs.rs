//! The commands about runs. They need only the backend: no workflow file and no cache.

use std::collections::HashSet;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use podwright_engine::Failure;
use podwright_launch::{
    Backend, CallerVariables, LaunchOptions, Observer, Run, RunFilter, RunRecord, RunRequest, RunState,
    SuperviseOptions, launch_and_wait, look_up, supervise,
};
use podwright_stages::Explain;

use super::find::{Target, find_all};
pub(super) use super::find::{find, load};
use super::{status, submissions, takeover};
use crate::fatal::Fatal;
use crate::invocation::Invocation;
use crate::summary::Summary;

/// Bounds the connections that a very wide sweep takes.
const RUNS_AT_ONCE: usize = 1024;

pub(super) fn supervise_options(invocation: &Invocation) -> SuperviseOptions {
    SuperviseOptions {
        leave: invocation.interrupt.clone(),
        ..SuperviseOptions::new(Arc::clone(&invocation.terminal) as Arc<dyn Observer>)
    }
}

fn conclude(
    invocation: &Invocation,
    records: &[RunRecord],
    backend: &dyn Backend,
    summary: &mut Summary,
) -> Result<(), Fatal> {
    summary.describe_runs(records, backend);
    summary.is_worth_a_page = true;
    invocation.terminal.closing_table(summary);
    let failures: Vec<Failure> = records.iter().filter_map(|record| invocation.failure_of(record)).collect();
    if failures.is_empty() { Ok(()) } else { Err(Fatal::Failures(failures)) }
}

/// Returns the records as they were last seen.
async fn supervise_all(
    backend: &Arc<dyn Backend>,
    records: Vec<RunRecord>,
    options: &SuperviseOptions,
) -> Result<Vec<RunRecord>, Failure> {
    let is_sweep = records.len() > 1;
    let to_end = async |record: RunRecord| {
        // Supervising a finished run only stops stray ranks, which is not worth a sweep's many calls.
        if is_sweep && record.status.is_finished() { Ok(record) } else { supervise(backend, record, options).await }
    };
    let ended = stream::iter(records).map(to_end).buffer_unordered(RUNS_AT_ONCE).try_collect().await;
    let mut records: Vec<RunRecord> = ended.explained()?;
    records.sort_by_key(|record| record.run.created);
    Ok(records)
}

pub(super) async fn status(invocation: &Invocation, name: &str, summary: &mut Summary) -> Result<(), Fatal> {
    let (backend, target) = find_all(invocation, name).await?;
    match target {
        Target::Run(record) => {
            takeover::warn_if_taken_over(&record, &*backend, &invocation.terminal).await?;
            status::of_run(invocation, &*backend, record, summary).await?;
        }
        Target::Cells(records) => status::of_cells(invocation, &*backend, records, summary).await,
        Target::Submission(record) => submissions::status(invocation, &*backend, &record, summary).await?,
    }
    Ok(())
}

/// Supervises too, so that a run whose command was killed still comes to its end.
pub(super) async fn wait(invocation: &Invocation, name: &str, summary: &mut Summary) -> Result<(), Fatal> {
    let Some(found) = invocation.interrupt.run_until_cancelled(find_all(invocation, name)).await else { return Ok(()) };
    let (backend, target) = found?;
    let records = match target {
        Target::Run(record) => vec![record],
        Target::Cells(records) => records,
        Target::Submission(record) => return submissions::wait(invocation, &*backend, record, summary).await,
    };
    let records = supervise_all(&backend, records, &supervise_options(invocation)).await?;
    conclude(invocation, &records, &*backend, summary)
}

pub(super) async fn cancel(invocation: &Invocation, name: &str, summary: &mut Summary) -> Result<(), Fatal> {
    let (backend, target) = find_all(invocation, name).await?;
    let records = match target {
        Target::Run(record) => vec![record],
        Target::Cells(records) => records,
        Target::Submission(record) => return submissions::cancel(invocation, &backend, record, summary).await,
    };
    let options = supervise_options(invocation);
    options.cancel.cancel();
    let records = supervise_all(&backend, records, &options).await?;
    summary.describe_runs(&records, &*backend);
    for RunRecord { run, status } in &records {
        invocation.terminal.progress(&match status.state() {
            RunState::Cancelled => format!("run {} is cancelled", run.name),
            state => format!("run {} had already {state}", run.name),
        });
    }
    if let Some(first) = records.first().filter(|first| first.run.name != name) {
        warn_of_other_live_runs(invocation, &*backend, &first.run, &records).await?;
    }
    Ok(())
}

/// A job's name stands only for its latest run, and whoever cancels by it may expect the job to have stopped.
async fn warn_of_other_live_runs(
    invocation: &Invocation,
    backend: &dyn Backend,
    first: &Run,
    cancelled: &[RunRecord],
) -> Result<(), Failure> {
    let cells: HashSet<&String> = cancelled.iter().map(|record| &record.run.plan.job).collect();
    let filter = RunFilter { workflow: Some(&first.plan.workflow), job: Some(first.plan.declared_name()) };
    let flags = invocation.flags_to_find_runs(first.gang().backend);
    for RunRecord { run, status } in backend.list(filter).await.explained()? {
        if cells.contains(&run.plan.job) && !status.is_finished() {
            let (name, job) = (&run.name, &run.plan.job);
            invocation
                .terminal
                .warning(&format!("{job} has another live run; `podwright cancel {name}{flags}` ends it"));
        }
    }
    Ok(())
}

pub(super) async fn rerun(invocation: &Invocation, name: &str, summary: &mut Summary) -> Result<(), Fatal> {
    let (backend, record) = find(invocation, name).await?;
    if record.run.gang().dev.is_some() {
        let message = format!("run {} was launched by `dev`, and its record does not hold the edits", record.run.name);
        return Err(Failure::misuse(message, "use `podwright dev` again, or `podwright run`").into());
    }
    takeover::warn_of_changed_inputs(&record.run, &*backend, &invocation.terminal).await?;
    let request = RunRequest::repeat(&record.run);
    let options = LaunchOptions {
        observer: Arc::clone(&invocation.terminal) as _,
        detach: false,
        interrupt: invocation.interrupt.clone(),
        variables: CallerVariables::new(&invocation.environment),
    };
    let lookup = look_up(&*backend, &request).await.explained()?;
    let outcome = launch_and_wait(&backend, &request, lookup, &options).await.explained()?;
    conclude(invocation, &[outcome.record], &*backend, summary)
}
