//! The commands about runs. They need only the backend: no workflow file and no cache.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use podwright_engine::Failure;
use podwright_launch::{
    Backend, LastWrite, LaunchOptions, LogFilter, Observer, RankId, RankState, RunFilter, RunRecord, RunRequest,
    RunState, SuperviseOptions, capabilities, launch_and_wait, look_up, now, print_logs, supervise,
};
use podwright_spec::{Backend as BackendKind, suggest};
use podwright_stages::{Explain, failure_of};
use serde_json::json;

use crate::arguments::LogFlags;
use crate::fatal::Fatal;
use crate::invocation::Invocation;
use crate::summary::{JobSummary, Summary};
use crate::terminal::{counted, run_details, run_table};

async fn connect(invocation: &Invocation) -> Result<(Arc<dyn Backend>, BackendKind), Failure> {
    let location = invocation.run_location();
    let kind = invocation.runs_backend_kind(&location)?;
    Ok((invocation.backend(kind, &location).await?, kind))
}

pub(super) async fn load(backend: &dyn Backend, kind: BackendKind, name: &str) -> Result<RunRecord, Failure> {
    let (place, hint) = if capabilities(kind).is_cluster {
        ("in this namespace", "`podwright status` lists runs; check --namespace and --context")
    } else {
        ("on this machine", "`podwright status` lists runs; for one in a cluster, add --backend kubernetes")
    };
    backend
        .load(name)
        .await
        .explained()?
        .ok_or_else(|| Failure::misuse(format!("there is no run {name:?} {place}"), hint))
}

async fn find(invocation: &Invocation, name: &str) -> Result<(Arc<dyn Backend>, RunRecord), Failure> {
    let (backend, kind) = connect(invocation).await?;
    let record = load(&*backend, kind, name).await?;
    Ok((backend, record))
}

fn supervise_options(invocation: &Invocation) -> SuperviseOptions {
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

pub(super) async fn logs(invocation: &Invocation, flags: LogFlags, summary: &mut Summary) -> Result<(), Fatal> {
    let (backend, record) = find(invocation, &flags.name.run).await?;
    check_filter(&record, &flags)?;
    summary.describe_run(&record, &*backend);
    let filter = LogFilter { ranks: flags.rank, roles: flags.role, attempt: flags.attempt };
    let options = SuperviseOptions { read_only: true, logs: Some(filter.clone()), ..supervise_options(invocation) };
    invocation.terminal.close();
    let read = async {
        if flags.follow {
            supervise(&backend, record, &options).await.map(|record| summary.describe_run(&record, &*backend))
        } else {
            print_logs(&backend, record, &filter, &options.observer).await
        }
    };
    Ok(invocation.terminal.output_closed.run_until_cancelled(read).await.unwrap_or(Ok(())).explained()?)
}

fn check_filter(RunRecord { run, status }: &RunRecord, flags: &LogFlags) -> Result<(), Failure> {
    let ranks = &run.gang().ranks;
    if let Some(rank) = flags.rank.iter().find(|rank| **rank >= ranks.len()) {
        return Err(Failure::misuse(
            format!("run {} has no rank {rank}", run.name),
            format!("its ranks run from 0 to {}", ranks.len() - 1),
        ));
    }
    if let Some(role) = flags.role.iter().find(|role| !ranks.iter().any(|rank| rank.role == **role)) {
        let roles = ranks.iter().filter(|rank| rank.index == 0).map(|rank| rank.role.as_str());
        return Err(Failure::misuse(format!("run {} has no role {role:?}", run.name), suggest(role, roles)));
    }
    match flags.attempt.filter(|attempt| !(1..=status.attempt).contains(attempt)) {
        Some(attempt) => Err(Failure::misuse(
            format!("run {} has no attempt {attempt}", run.name),
            format!("it has had {}", counted(status.attempt as usize, "attempt")),
        )),
        None => Ok(()),
    }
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
    };
    let lookup = look_up(&*backend, &request).await.explained()?;
    let outcome = launch_and_wait(&backend, &request, lookup, &options).await.explained()?;
    conclude(invocation, &outcome.record, &*backend, summary)
}
