//! `status`. It changes nothing, so what no supervisor has recorded yet is worked out from the ranks.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::{StreamExt, stream};
use podwright_launch::{Backend, LastWrite, RankId, RankState, RunFilter, RunRecord, as_it_stands, now};
use podwright_spec::names_job;
use podwright_stages::Explain;
use serde_json::{Value, json};

use super::find::connect;
use crate::arguments::StatusFilter;
use crate::fatal::Fatal;
use crate::invocation::Invocation;
use crate::summary::{JobSummary, Summary, timestamp};
use crate::terminal::{run_details, run_table, submission_table};

const RUNS_READ_AT_ONCE: usize = 16;

/// A run whose ranks cannot be read stays as it is recorded.
pub(super) async fn as_they_stand(backend: &dyn Backend, records: Vec<RunRecord>) -> Vec<RunRecord> {
    let read = async |record: RunRecord| {
        if record.status.is_finished() {
            return record;
        }
        match backend.open(record.clone()).await {
            Ok(handle) => as_it_stands(handle.record(), &handle.ranks()),
            Err(_) => record,
        }
    };
    stream::iter(records).map(read).buffered(RUNS_READ_AT_ONCE).collect().await
}

/// Leaves the state to be tested.
fn fits(filter: &StatusFilter, RunRecord { run, .. }: &RunRecord) -> bool {
    let plan = &run.plan;
    let has_value = |name: &String, value: &String| {
        let in_matrix = plan.cell.as_ref().and_then(|cell| cell.matrix.get(name));
        in_matrix.or(plan.params.get(name)) == Some(value)
    };
    (filter.job.is_empty() || filter.job.iter().any(|job| names_job(job, &plan.job)))
        && filter.param.iter().all(|param| has_value(&param.name, &param.value))
}

pub(super) async fn list(invocation: &Invocation, filter: &StatusFilter, summary: &mut Summary) -> Result<(), Fatal> {
    let (backend, _) = connect(invocation).await?;
    let mut records = backend.list(RunFilter::default()).await.explained()?;
    let is_empty = records.is_empty();
    records.retain(|record| fits(filter, record));
    records.sort_by_key(|record| record.run.created);
    let mut records = as_they_stand(&*backend, records).await;
    records.retain(|record| filter.state.is_empty() || filter.state.contains(&record.status.state().to_string()));

    let mut submissions = Vec::new();
    if filter.job.is_empty() && filter.param.is_empty() {
        submissions = backend.submissions().list(None).await.explained()?;
        submissions.retain(|it| filter.state.is_empty() || filter.state.contains(&it.status.state().to_string()));
        submissions.sort_by_key(|record| record.submission.created);
    }
    if invocation.json {
        summary.more.insert("runs", records.iter().map(|record| run_entry(record, &*backend)).collect());
        let mut entries = Vec::new();
        for record in &submissions {
            entries.push(json!({
                "submission": record.submission.name,
                "workflow": record.submission.workflow,
                "state": record.status.state().to_string(),
                "created": timestamp(record.submission.created),
                "finished": record.status.finished.map(timestamp),
            }));
        }
        summary.more.insert("submissions", entries.into());
        return Ok(());
    }
    if records.is_empty() {
        invocation.terminal.progress(if is_empty { "there are no runs" } else { "no run matches the filter" });
    } else {
        invocation.terminal.print(&run_table(&records));
    }
    if !submissions.is_empty() {
        invocation.terminal.print(&format!("\n{}", submission_table(&submissions)));
    }
    Ok(())
}

fn run_entry(record: &RunRecord, backend: &dyn Backend) -> Value {
    let mut entry = json!(JobSummary::of_run(record, backend));
    entry["workflow"] = json!(record.run.plan.workflow);
    entry["job"] = json!(record.run.plan.job);
    entry
}

pub(super) async fn of_cells(
    invocation: &Invocation,
    backend: &dyn Backend,
    records: Vec<RunRecord>,
    summary: &mut Summary,
) {
    let records = as_they_stand(backend, records).await;
    summary.describe_runs(&records, backend);
    if !invocation.json {
        invocation.terminal.print(&run_table(&records));
    }
}

pub(super) async fn of_run(
    invocation: &Invocation,
    backend: &dyn Backend,
    record: RunRecord,
    summary: &mut Summary,
) -> Result<(), Fatal> {
    let mut handle = backend.open(record).await.explained()?;
    let mut ranks = handle.ranks();
    let mut record = as_it_stands(handle.record(), &ranks);
    ranks.retain(|rank| record.status.is_current(rank.id));
    record.status.note_results(&ranks);
    let running: Vec<RankId> = ranks.iter().filter(|it| it.state == RankState::Running).map(|it| it.id).collect();
    let mut silences = BTreeMap::new();
    for (id, write) in handle.last_writes(&running).await {
        let (LastWrite::Line(since) | LastWrite::NoLine { started: since }) = write;
        silences.insert(id.rank, Duration::from_millis(now().saturating_sub(since)));
    }
    summary.describe_run(&record, backend);
    for rank in summary.jobs.values_mut().flat_map(|job| &mut job.ranks) {
        rank.silent_seconds = silences.get(&rank.rank).map(Duration::as_secs);
    }
    if !invocation.json {
        invocation.terminal.print(&run_details(&record, &summary.jobs[&record.run.plan.job], &ranks, &silences));
    }
    Ok(())
}
