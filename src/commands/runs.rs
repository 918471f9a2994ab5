//! The commands about runs. They need only the backend: no workflow file and no cache.

use std::sync::Arc;

use podwright_engine::Failure;
use podwright_launch::{Attendance, Backend, Filter, LogFilter, Observer, Record, Request, State, attend, print_logs};
use podwright_spec::{Backend as Kind, suggest};
use podwright_stages::{Explain, Reporter, conduct, failure_of};
use serde_json::json;

use crate::arguments::LogFlags;
use crate::invocation::{Fatal, Invocation};
use crate::summary::{JobSummary, Summary};
use crate::terminal::{counted, run_details, run_table};

async fn connect(invocation: &Invocation) -> Result<(Arc<dyn Backend>, Kind), Failure> {
    let location = invocation.run_location();
    let kind = invocation.runs_backend_kind(&location)?;
    Ok((invocation.backend(kind, &location).await?, kind))
}

pub(super) async fn load(backend: &dyn Backend, kind: Kind, name: &str) -> Result<Record, Failure> {
    let (place, hint) = match kind {
        Kind::Kubernetes => ("in this namespace", "`podwright status` lists runs; check --namespace and --context"),
        _ => ("on this machine", "`podwright status` lists runs; for one in a cluster, add --backend kubernetes"),
    };
    backend
        .load(name)
        .await
        .explained()?
        .ok_or_else(|| Failure::misuse(format!("there is no run {name:?} {place}"), hint))
}

async fn find(invocation: &Invocation, name: &str) -> Result<(Arc<dyn Backend>, Record), Failure> {
    let (backend, kind) = connect(invocation).await?;
    let record = load(&*backend, kind, name).await?;
    Ok((backend, record))
}

fn attendance(invocation: &Invocation) -> Attendance {
    Attendance {
        leave: invocation.interrupt.clone(),
        ..Attendance::new(Arc::clone(&invocation.terminal) as Arc<dyn Observer>)
    }
}

fn conclude(
    invocation: &Invocation,
    record: &Record,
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
    let mut records = backend.list(Filter::default()).await.explained()?;
    records.sort_by_key(|record| record.run.created);
    let entry = |record: &Record| {
        let mut entry = json!(JobSummary::of_run(record, &*backend));
        (entry["workflow"], entry["job"]) = (json!(record.run.workflow), json!(record.run.job));
        entry
    };
    match (invocation.json, records.is_empty()) {
        (true, _) => _ = summary.more.insert("runs", records.iter().map(entry).collect()),
        (_, true) => invocation.terminal.progress("there are no runs"),
        _ => invocation.terminal.print(&run_table(&records)),
    }
    Ok(())
}

pub(super) async fn status(invocation: &Invocation, name: &str, summary: &mut Summary) -> Result<(), Fatal> {
    let (backend, record) = find(invocation, name).await?;
    let site = backend.open(record).await.explained()?;
    let (mut record, mut ranks) = (site.record().clone(), site.ranks());
    ranks.retain(|seen| seen.id.attempt == record.status.attempt);
    record.status.note_results(&ranks);
    summary.describe_run(&record, &*backend);
    if !invocation.json {
        invocation.terminal.print(&run_details(&record, &ranks, backend.output_folder(&record.run)));
    }
    Ok(())
}

pub(super) async fn logs(invocation: &Invocation, flags: LogFlags, summary: &mut Summary) -> Result<(), Fatal> {
    let (backend, record) = find(invocation, &flags.name.run).await?;
    check_filter(&record, &flags)?;
    summary.describe_run(&record, &*backend);
    let filter = LogFilter { ranks: flags.rank, roles: flags.role, attempt: flags.attempt };
    let how = Attendance { supervise: false, logs: Some(filter.clone()), ..attendance(invocation) };
    invocation.terminal.close();
    let read = async {
        match flags.follow {
            true => attend(&backend, record, &how).await.map(|record| summary.describe_run(&record, &*backend)),
            false => print_logs(&backend, record, &filter, &how.observer).await,
        }
    };
    Ok(invocation.terminal.output_closed.run_until_cancelled(read).await.unwrap_or(Ok(())).explained()?)
}

fn check_filter(Record { run, status }: &Record, flags: &LogFlags) -> Result<(), Failure> {
    let ranks = &run.gang.ranks;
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
    let record = attend(&backend, record, &attendance(invocation)).await.explained()?;
    conclude(invocation, &record, &*backend, summary)
}

pub(super) async fn cancel(invocation: &Invocation, name: &str, summary: &mut Summary) -> Result<(), Fatal> {
    let (backend, record) = find(invocation, name).await?;
    let how = attendance(invocation);
    how.cancel.cancel();
    let record = attend(&backend, record, &how).await.explained()?;
    summary.describe_run(&record, &*backend);
    invocation.terminal.progress(&match record.status.state() {
        State::Cancelled => format!("run {name} is cancelled"),
        state => format!("run {name} had already {state}"),
    });
    Ok(())
}

pub(super) async fn rerun(invocation: &Invocation, name: &str, summary: &mut Summary) -> Result<(), Fatal> {
    let (backend, Record { run, .. }) = find(invocation, name).await?;
    let request = Request {
        workflow: run.workflow.clone(),
        job: run.job.clone(),
        key: run.key.clone(),
        gang: run.gang.clone(),
        git: run.git.clone(),
        output: None,
        reuse_finished: false,
        reuse_live: false,
    };
    let (latest, reporter) =
        (request.latest(&*backend).await.explained()?, Arc::clone(&invocation.terminal) as Arc<dyn Reporter>);
    let (record, _) = conduct(&backend, &request, latest, false, &reporter, &invocation.interrupt).await?;
    conclude(invocation, &record, &*backend, summary)
}
