//! What a RUN on the command line stands for: the run with that name, or else the latest run of the job with that name.

use std::collections::BTreeSet;
use std::sync::Arc;

use podwright_engine::Failure;
use podwright_launch::{Backend, RunFilter, RunRecord, capabilities};
use podwright_spec::Backend as BackendKind;
use podwright_stages::Explain;

use crate::invocation::Invocation;

pub(super) async fn connect(invocation: &Invocation) -> Result<(Arc<dyn Backend>, BackendKind), Failure> {
    let location = invocation.run_location();
    let kind = invocation.runs_backend_kind(&location)?;
    Ok((invocation.backend(kind, &location).await?, kind))
}

/// Connects, and loads the one run that the name stands for.
pub(super) async fn find(invocation: &Invocation, name: &str) -> Result<(Arc<dyn Backend>, RunRecord), Failure> {
    let (backend, kind) = connect(invocation).await?;
    let record = load(invocation, &*backend, kind, name).await?;
    Ok((backend, record))
}

/// The one run that the name stands for.
pub(super) async fn load(
    invocation: &Invocation,
    backend: &dyn Backend,
    kind: BackendKind,
    name: &str,
) -> Result<RunRecord, Failure> {
    if let Some(record) = backend.load(name).await.explained()? {
        return Ok(record);
    }
    let mut records = runs_of_job(invocation, backend, kind, name).await?;
    records.sort_by_key(|record| record.run.created);
    let latest = records.pop().ok_or_else(|| no_such_run(kind, name, ""))?;
    invocation.terminal.progress(&format!("{name} is run {}", latest.run.name));
    Ok(latest)
}

/// All are of one workflow. `name` is `JOB` or `WORKFLOW/JOB`.
async fn runs_of_job(
    invocation: &Invocation,
    backend: &dyn Backend,
    kind: BackendKind,
    name: &str,
) -> Result<Vec<RunRecord>, Failure> {
    let (workflow, job) = match name.split_once('/') {
        Some((workflow, job)) => (Some(workflow.to_owned()), job),
        None if !is_name(name) => (None, name),
        // Going on without the name of a workflow that is there would find other workflows' runs.
        None => match invocation.workflow_name() {
            Ok(workflow) => (workflow, name),
            Err(fault) => return Err(no_such_run(kind, name, &format!(", and the workflow has no name: {fault}"))),
        },
    };
    if !is_name(job) || !workflow.as_deref().is_none_or(is_name) {
        return Err(no_such_run(kind, name, ""));
    }
    let records = backend.list(RunFilter { workflow: workflow.as_deref(), job: Some(job) }).await.explained()?;
    if records.is_empty() {
        let owner = workflow.map_or_else(|| "any workflow".to_owned(), |workflow| format!("workflow {workflow}"));
        return Err(no_such_run(kind, name, &format!(", nor one of a job {job:?} of {owner}")));
    }
    let choices: BTreeSet<String> = records.iter().map(|it| format!("{}/{job}", it.run.plan.workflow)).collect();
    if choices.len() > 1 {
        let hint = format!("name one: {}", Vec::from_iter(choices).join(", "));
        return Err(Failure::misuse(format!("several workflows have runs of a job {job:?}"), hint));
    }
    Ok(records)
}

/// Whether a workflow or a job may have this name.
fn is_name(text: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    (1..=63).contains(&text.len()) && text.chars().all(is_allowed) && text.trim_matches('-') == text
}

/// `more` continues the message.
fn no_such_run(kind: BackendKind, name: &str, more: &str) -> Failure {
    let (place, hint) = if capabilities(kind).is_cluster {
        ("in this namespace", "`podwright status` lists runs; check --namespace and --context")
    } else {
        ("on this machine", "`podwright status` lists runs; for one in a cluster, add --backend kubernetes")
    };
    Failure::misuse(format!("there is no run {name:?} {place}{more}"), hint)
}
