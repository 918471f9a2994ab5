//! What a RUN on the command line stands for: the run or submission with that name, or else the latest run of the job
//! with that name. For a swept job, that is the latest run of each cell.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use podwright_engine::Failure;
use podwright_launch::{Backend, RunFilter, RunRecord, SubmissionPhase, SubmissionRecord, capabilities};
use podwright_spec::{Backend as BackendKind, declared_name, names_job};
use podwright_stages::Explain;

use super::latest::Latest;
use crate::invocation::Invocation;
use crate::terminal::counted;

const MOST_CHOICES_SHOWN: usize = 8;

pub(super) enum Target {
    Run(RunRecord),
    /// At least two, in the order in which they were launched.
    Cells(Vec<RunRecord>),
    Submission(SubmissionRecord),
}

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
    match resolve(invocation, backend, kind, name).await? {
        Target::Run(record) => Ok(record),
        Target::Cells(records) => {
            let cells = choices(records.iter().map(|record| &record.run.plan.job));
            Err(Failure::misuse(format!("job {name} has a run for each cell"), format!("name one cell: {cells}")))
        }
        Target::Submission(SubmissionRecord { submission, .. }) => Err(Failure::misuse(
            format!("{name} is a submission, and this takes one run"),
            format!("name one of its jobs: {}", choices(&submission.jobs)),
        )),
    }
}

/// Connects, and loads all that the name stands for.
pub(super) async fn find_all(invocation: &Invocation, name: &str) -> Result<(Arc<dyn Backend>, Target), Failure> {
    let (backend, kind) = connect(invocation).await?;
    let target = resolve(invocation, &*backend, kind, name).await?;
    Ok((backend, target))
}

async fn resolve(
    invocation: &Invocation,
    backend: &dyn Backend,
    kind: BackendKind,
    name: &str,
) -> Result<Target, Failure> {
    if let Some(record) = backend.load(name).await.explained()? {
        return Ok(Target::Run(record));
    }
    if let Some(record) = backend.submissions().load(name).await.explained()? {
        return Ok(Target::Submission(record));
    }
    let RunsOfJob { mut records, submissions } = runs_of_job(invocation, backend, kind, name).await?;
    let workflow = records.first().map(|record| record.run.plan.workflow.clone()).unwrap_or_default();
    let order = Latest::read(invocation, &workflow, &submissions);
    // The newest run stays the latest while it is live, so that `cancel JOB` and `exec JOB` find it.
    let mut newest: HashMap<String, u64> = HashMap::new();
    for RunRecord { run, .. } in &records {
        let created = newest.entry(run.plan.job.clone()).or_default();
        *created = run.created.max(*created);
    }
    records.sort_by_key(|record| {
        let is_live = !record.status.is_finished() && newest[&record.run.plan.job] == record.run.created;
        (is_live, order.time_of(record))
    });
    // A job may have gained or lost its matrix. Its latest run says which it is now.
    let is_swept = records.last().is_some_and(|latest| latest.run.plan.cell.is_some());
    records.retain(|record| record.run.plan.cell.is_some() == is_swept);
    let by_cell: BTreeMap<String, RunRecord> = records.into_iter().map(|it| (it.run.plan.job.clone(), it)).collect();
    let mut latest: Vec<RunRecord> = by_cell.into_values().collect();
    latest.sort_by_key(|record| record.run.created);
    if !invocation.has_backend_flag()
        && let Some(other) = latest.iter().find_map(|record| order.later_backend(record))
    {
        let message = format!("this looks at {kind}, but {name} last ran on {other}; for that, add --backend {other}");
        invocation.terminal.warning(&message);
    }
    if let [only] = &latest[..] {
        let origin = if only.run.gang().dev.is_some() { ", which `dev` launched" } else { "" };
        invocation.terminal.progress(&format!("{name} is run {}{origin}", only.run.name));
        return Ok(Target::Run(only.clone()));
    }
    Ok(Target::Cells(latest))
}

struct RunsOfJob {
    /// At least one, and all of one workflow.
    records: Vec<RunRecord>,
    /// Those that may have taken these runs.
    submissions: Vec<SubmissionRecord>,
}

/// `name` is a job's or a cell's, with or without `WORKFLOW/` before it.
async fn runs_of_job(
    invocation: &Invocation,
    backend: &dyn Backend,
    kind: BackendKind,
    name: &str,
) -> Result<RunsOfJob, Failure> {
    let (workflow, typed) = match name.split_once('/').filter(|(workflow, _)| is_name(workflow)) {
        Some((workflow, typed)) => (Some(workflow.to_owned()), typed),
        None if !is_name(declared_name(name)) => (None, name),
        // Going on without the name of a workflow that is there would find other workflows' runs.
        None => match invocation.workflow_name() {
            Ok(workflow) => (workflow, name),
            Err(fault) => return Err(no_such_run(kind, name, &format!(", and the workflow has no name: {fault}"))),
        },
    };
    let job = declared_name(typed);
    if !is_name(job) {
        return Err(no_such_run(kind, name, ""));
    }
    let mut records = backend.list(RunFilter { workflow: workflow.as_deref(), job: Some(job) }).await.explained()?;
    let submissions = backend.submissions().list(workflow.as_deref()).await.explained()?;
    let to_come = runs_to_come(&submissions, typed);
    if let Some(RunsToCome { submission, .. }) = to_come.first()
        && !records.iter().any(|record| names_job(typed, &record.run.plan.job))
    {
        let flags = invocation.flags_to_find_runs(kind);
        return Err(Failure::misuse(
            format!("job {typed} has no run yet: submission {submission} has not come to it"),
            format!("`podwright wait {submission}{flags}` waits for all its jobs"),
        ));
    }
    for RunsToCome { submission, count } in to_come {
        invocation.terminal.warning(&format!(
            "submission {submission} has yet to begin {} of {typed}; this command takes only runs that exist, unless you name the submission",
            counted(count, "run")
        ));
    }
    if records.is_empty() {
        let owner = workflow.map_or_else(|| "any workflow".to_owned(), |workflow| format!("workflow {workflow}"));
        return Err(no_such_run(kind, name, &format!(", and none of a job {job:?} of {owner}")));
    }
    let cells: BTreeSet<String> = records.iter().map(|record| record.run.plan.job.clone()).collect();
    records.retain(|record| names_job(typed, &record.run.plan.job));
    let owners: BTreeSet<String> = records.iter().map(|it| format!("{}/{typed}", it.run.plan.workflow)).collect();
    match owners.len() {
        0 => {
            Err(Failure::misuse(format!("there is no run of {typed}"), format!("these have runs: {}", choices(&cells))))
        }
        1 => Ok(RunsOfJob { records, submissions }),
        _ => Err(Failure::misuse(
            format!("several workflows have runs of a job {typed:?}"),
            format!("name one: {}", choices(&owners)),
        )),
    }
}

struct RunsToCome {
    submission: String,
    count: usize,
}

/// A user who has just submitted a job may mean these, and would be given the runs of last week.
fn runs_to_come(submissions: &[SubmissionRecord], typed: &str) -> Vec<RunsToCome> {
    let mut to_come = Vec::new();
    for SubmissionRecord { submission, status } in submissions {
        let count =
            submission.jobs.iter().filter(|job| names_job(typed, job) && !status.jobs.contains_key(*job)).count();
        if count > 0 && status.phase == SubmissionPhase::Running {
            to_come.push(RunsToCome { submission: submission.name.clone(), count });
        }
    }
    to_come
}

/// The first few, and how many more.
fn choices<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    let names: Vec<&str> = names.into_iter().map(String::as_str).collect();
    match names.split_at_checked(MOST_CHOICES_SHOWN) {
        Some((shown, rest)) if !rest.is_empty() => format!("{} and {} more", shown.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

/// Whether a workflow or a job may have this name.
fn is_name(text: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    (1..=63).contains(&text.len()) && text.chars().all(is_allowed) && text.trim_matches('-') == text
}

/// `more` continues the message.
fn no_such_run(kind: BackendKind, name: &str, more: &str) -> Failure {
    let (place, hint) = if capabilities(kind).has_batch_jobs {
        ("on this cluster", "`podwright status` lists runs; check --backend, `slurm.host` and `slurm.root`")
    } else if capabilities(kind).is_cluster {
        ("in this namespace", "`podwright status` lists runs; check --backend, --namespace and --context")
    } else {
        ("on this machine", "`podwright status` lists runs; for one in a cluster, add --backend kubernetes or slurm")
    };
    Failure::misuse(format!("there is no run {name:?} {place}{more}"), hint)
}
