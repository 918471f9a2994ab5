//! The commands about runs. They need only the backend: no workflow file and no cache.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use podwright_launch::{
    Backend, CallerVariables, LastWrite, LaunchOptions, Observer, RankId, RankState, RunFilter, RunRecord, RunRequest,
    RunState, SuperviseOptions, launch_and_wait, look_up, now, supervise,
};
use podwright_stages::{Explain, failure_of};
use serde_json::json;

use super::find::connect;
pub(super) use super::find::{find, load};
use crate::fatal::Fatal;
use crate::invocation::Invocation;
use crate::summary::{JobSummary, Summary};
use crate::terminal::{run_details, run_table};

pub(super) fn supervise_options(invocation: &Invocation) -> SuperviseOptions {
    SuperviseOptions {
        leave: invocation.interrupt.clone(),
        ..SuperviseOptions::new(Arc::clone(&invocation.terminal) as Arc<dyn Observer>)
    }
}

fn conclude(
    invocation: &Invocation,
    record: &RunRecord,
    backend: &dyn Backend,
    summary: &mut Summary,
) -> Result<(), Fatal> {
    summary.describe_run(record, backend);
    summary.is_worth_a_page = true;
    invocation.terminal.closing_table(summary);
    failure_of(record).map_or(Ok(()), |failure| Err(failure.into()))
}

pub(super) async fn list(invocation: &Invocation, summary: &mut Summary) -> Result<(), Fatal> {
    let (backend, _) = connect(invocation).await?;
    let mut records = backend.list(RunFilter::default()).await.explained()?;
    records.sort_by_key(|record| record.run.created);
    if invocation.json {
        let mut entries = Vec::new();
        for record in &records {
            let mut entry = json!(JobSummary::of_run(record, &*backend));
            entry["workflow"] = json!(record.run.plan.workflow);
            entry["job"] = json!(record.run.plan.job);
            entries.push(entry);
        }
        summary.more.insert("runs", entries.into());
    } else if records.is_empty() {
        invocation.terminal.progress("there are no runs");
    } else {
        invocation.terminal.print(&run_table(&records));
    }
    Ok(())
}

pub(super) async fn status(invocation: &Invocation, name: &str, summary: &mut Summary) -> Result<(), Fatal> {
    let (backend, record) = find(invocation, name).await?;
    let mut handle = backend.open(record).await.explained()?;
    let mut record = handle.record().clone();
    let mut ranks = handle.ranks();
    ranks.retain(|rank| record.status.is_current(rank.id));
    record.status.note_results(&ranks);
    let running: Vec<RankId> = ranks.iter().filter(|it| it.state == RankState::Running).map(|it| it.id).collect();
    let mut silences = BTreeMap::new();
    for (id, write) in handle.last_writes(&running).await {
        let (LastWrite::Line(since) | LastWrite::NoLine { started: since }) = write;
        silences.insert(id.rank, Duration::from_millis(now().saturating_sub(since)));
    }
    summary.describe_run(&record, &*backend);
    for rank in summary.jobs.values_mut().flat_map(|job| &mut job.ranks) {
        rank.silent_seconds = silences.get(&rank.rank).map(Duration::as_secs);
    }
    if !invocation.json {
        invocation.terminal.print(&run_details(&record, &ranks, &silences, backend.output_folder(&record.run)));
    }
    Ok(())
}

/// Supervises too, so that a run whose command was killed still comes to its end.
pub(super) async fn wait(invocation: &Invocation, name: &str, summary: &mut Summary) -> Result<(), Fatal> {
    let Some(found) = invocation.interrupt.run_until_cancelled(find(invocation, name)).await else { return Ok(()) };
    let (backend, record) = found?;
    let record = supervise(&backend, record, &supervise_options(invocation)).await.explained()?;
    conclude(invocation, &record, &*backend, summary)
}

pub(super) async fn cancel(invocation: &Invocation, name: &str, summary: &mut Summary) -> Result<(), Fatal> {
    let (backend, record) = find(invocation, name).await?;
    let options = supervise_options(invocation);
    options.cancel.cancel();
    let record = supervise(&backend, record, &options).await.explained()?;
    summary.describe_run(&record, &*backend);
    let name = &record.run.name;
    invocation.terminal.progress(&match record.status.state() {
        RunState::Cancelled => format!("run {name} is cancelled"),
        state => format!("run {name} had already {state}"),
    });
    Ok(())
}

pub(super) async fn rerun(invocation: &Invocation, name: &str, summary: &mut Summary) -> Result<(), Fatal> {
    let (backend, record) = find(invocation, name).await?;
    let request = RunRequest::repeat(&record.run);
    let options = LaunchOptions {
        observer: Arc::clone(&invocation.terminal) as _,
        detach: false,
        interrupt: invocation.interrupt.clone(),
        variables: CallerVariables::new(&invocation.environment),
    };
    let lookup = look_up(&*backend, &request).await.explained()?;
    let outcome = launch_and_wait(&backend, &request, lookup, &options).await.explained()?;
    conclude(invocation, &outcome.record, &*backend, summary)
}
