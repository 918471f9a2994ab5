//! `status`, `wait` and `cancel` for a submission. Only its supervisor launches jobs; these watch, or end it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use podwright_engine::{Failure, Outcome};
use podwright_launch::{
    Backend, JobProgress, Observer, RunFilter, RunRecord, RunState, Submission, SubmissionRecord, Submitted,
    cancel_submission, outlast_outage,
};
use podwright_spec::Backend as BackendKind;
use podwright_stages::Explain;
use serde_json::json;

use super::status::as_they_stand;
use crate::fatal::Fatal;
use crate::invocation::Invocation;
use crate::summary::{JobSummary, StageSummary, Summary};
use crate::terminal::{counted, submission_details};

const CHECK_SUPERVISOR_EVERY: Duration = Duration::from_secs(10);

/// For `submit`.
pub(super) fn announce(invocation: &Invocation, submitted: &Submitted, kind: BackendKind, summary: &mut Summary) {
    let SubmissionRecord { submission, status } = &submitted.record;
    let name = &submission.name;
    note_in_summary(&submitted.record, summary);
    let terminal = &invocation.terminal;
    let failed = status.jobs.values().filter(|job| job.state == RunState::Failed).count();
    if failed > 0 {
        terminal.warning(&format!(
            "{} of submission {name} failed; once the others have ended, submitting again runs what did not succeed",
            counted(failed, "job")
        ));
    }
    let what = if submitted.is_new { "submitted" } else { "attached to the live submission of" };
    let flags = invocation.flags_to_find_runs(kind);
    let jobs = counted(submission.jobs.len(), "job");
    terminal.progress(&format!("{what} {jobs}; `podwright wait {name}{flags}` waits for the result"));
    if !invocation.json {
        terminal.print(&format!("{name}\n"));
    }
}

fn note_in_summary(SubmissionRecord { submission, status }: &SubmissionRecord, summary: &mut Summary) {
    summary.workflow = Some(submission.workflow.clone());
    summary.status = status.state();
    summary.more.insert("submission", json!(submission.name));
}

/// The record as it is now.
pub(super) async fn reload(
    invocation: &Invocation,
    backend: &dyn Backend,
    submission: &Submission,
) -> Result<SubmissionRecord, Failure> {
    let store = backend.submissions();
    let record = outlast_outage(store, &*invocation.terminal, || store.load(&submission.name)).await.explained()?;
    let deleted = || Failure::new(format!("submission {} was deleted", submission.name), "submit it again");
    record.filter(|record| record.submission.id == submission.id).ok_or_else(deleted)
}

/// The runs that serve the submission and are still stored, in the order of its jobs.
pub(super) async fn runs_of(backend: &dyn Backend, record: &SubmissionRecord) -> Result<Vec<RunRecord>, Failure> {
    // Clocks differ, and a run may be stored just as its submission is cancelled.
    const SLACK_MILLIS: u64 = 300_000;
    let SubmissionRecord { submission, status } = record;
    let listed = backend.list(RunFilter { workflow: Some(&submission.workflow), job: None }).await.explained()?;
    let mut by_name: HashMap<String, RunRecord> = listed.into_iter().map(|it| (it.run.name.clone(), it)).collect();
    // After a `gc`, a later run may have taken the name.
    by_name.retain(|_, it| status.finished.is_none_or(|finished| it.run.created <= finished + SLACK_MILLIS));
    Ok(submission.jobs.iter().filter_map(|job| by_name.remove(status.jobs.get(job)?.run.as_ref()?)).collect())
}

/// Fills in the summary, and returns what went wrong.
pub(super) async fn describe(
    invocation: &Invocation,
    backend: &dyn Backend,
    record: &SubmissionRecord,
    summary: &mut Summary,
) -> Result<Vec<Failure>, Failure> {
    let SubmissionRecord { submission, status } = record;
    note_in_summary(record, summary);
    let work = backend.submissions().work(submission).await.explained()?.unwrap_or_default();
    let plans: HashMap<&String, _> = work.plans.iter().map(|plan| (&plan.job, plan)).collect();
    let runs = as_they_stand(backend, runs_of(backend, record).await?).await;
    let runs: HashMap<&String, &RunRecord> = runs.iter().map(|record| (&record.run.plan.job, record)).collect();

    let mut failures = Vec::new();
    if let Some(error) = &status.error {
        failures.push(Failure::new(format!("submission {} failed: {error}", submission.name), ""));
    }
    for name in &submission.jobs {
        let progress = status.jobs.get(name);
        let mut job = match (runs.get(name), plans.get(name)) {
            (Some(record), _) => JobSummary::of_run(record, backend),
            (None, Some(plan)) => JobSummary::of_plan(plan),
            (None, None) => JobSummary::default(),
        };
        let mut failure =
            runs.get(name).filter(|it| it.status.is_finished()).and_then(|record| invocation.failure_of(record));
        match progress {
            Some(JobProgress { error: Some(error), .. }) => {
                job.state = RunState::Failed;
                job.error = Some(error.clone());
                failure = Some(Failure::new(error, ""));
            }
            _ if job.run.is_some() => {}
            // Its run has been removed since.
            Some(progress) if progress.has_ended() => (job.run, job.state) = (progress.run.clone(), progress.state),
            _ if status.is_cancelled() => job.state = RunState::Cancelled,
            _ => {}
        }
        if status.is_finished() {
            summary.stages.push(stage(name, progress, &job, runs.get(name).copied()));
        }
        failures.extend(failure.filter(|_| !status.is_cancelled() || job.state == RunState::Failed));
        summary.jobs.insert(name.clone(), job);
    }
    for (name, run) in &submission.stand_ins {
        if let Some(record) = backend.load(run).await.explained()? {
            summary.jobs.insert(name.clone(), JobSummary { stood_in: true, ..JobSummary::of_run(&record, backend) });
        }
    }
    if status.is_finished() && status.state() != RunState::Succeeded && failures.is_empty() {
        let ending = match status.state() {
            RunState::Cancelled => "was cancelled",
            _ => "failed",
        };
        let hint = "submitting it again runs only the jobs that have not succeeded";
        failures.push(Failure::new(format!("submission {} {ending}", submission.name), hint));
    }
    Ok(failures)
}

/// The job's launch stage, as `run` would report it.
fn stage(name: &str, progress: Option<&JobProgress>, job: &JobSummary, run: Option<&RunRecord>) -> StageSummary {
    let (result, reason) = match (progress, job.state) {
        (Some(progress), RunState::Succeeded) if progress.is_reused => (Outcome::Cached, "unchanged"),
        (_, RunState::Succeeded) => (Outcome::Ran, "submitted"),
        (_, RunState::Failed) => (Outcome::Failed, "it failed"),
        (_, RunState::Cancelled) if job.run.is_some() => (Outcome::Failed, "it was cancelled"),
        (None, RunState::Pending) => (Outcome::Skipped, "a job that it needs did not succeed"),
        _ => (Outcome::Skipped, "the submission was cancelled"),
    };
    let took = |record: &RunRecord| Some(record.status.finished?.saturating_sub(record.run.created));
    let millis = run.filter(|_| result != Outcome::Cached).and_then(took).unwrap_or(0);
    let seconds = millis as f64 / 1000.0;
    StageSummary { id: format!("launch:{name}"), kind: "launch", result, reason: reason.to_owned(), seconds }
}

pub(super) async fn status(
    invocation: &Invocation,
    backend: &dyn Backend,
    record: &SubmissionRecord,
    summary: &mut Summary,
) -> Result<(), Fatal> {
    describe(invocation, backend, record, summary).await?;
    if !invocation.json {
        invocation.terminal.print(&submission_details(record, &summary.jobs));
    }
    warn_if_unsupervised(invocation, backend, record).await;
    Ok(())
}

pub(super) async fn warn_if_unsupervised(invocation: &Invocation, backend: &dyn Backend, record: &SubmissionRecord) {
    if !record.status.is_finished() && !backend.submissions().is_supervised(&record.submission).await {
        let name = &record.submission.name;
        invocation.terminal.warning(&format!("submission {name} has no supervisor; `podwright wait` starts one"));
    }
}

/// An interrupt leaves the submission running.
pub(super) async fn wait(
    invocation: &Invocation,
    backend: &dyn Backend,
    record: SubmissionRecord,
    summary: &mut Summary,
) -> Result<(), Fatal> {
    note_in_summary(&record, summary);
    let ended = invocation.interrupt.run_until_cancelled(wait_for_end(invocation, backend, record)).await;
    let Some(record) = ended.transpose()? else { return Ok(()) };
    let failures = describe(invocation, backend, &record, summary).await?;
    summary.is_worth_a_page = true;
    invocation.terminal.closing_table(summary);
    if failures.is_empty() { Ok(()) } else { Err(Fatal::Failures(failures)) }
}

async fn wait_for_end(
    invocation: &Invocation,
    backend: &dyn Backend,
    mut record: SubmissionRecord,
) -> Result<SubmissionRecord, Failure> {
    let submission = Arc::clone(&record.submission);
    let mut told: HashSet<String> = record.status.jobs.iter().filter_map(|(job, it)| news(job, it)).collect();
    let mut checked_at: Option<Instant> = None;
    while !record.status.is_finished() {
        if checked_at.is_none_or(|at| at.elapsed() > CHECK_SUPERVISOR_EVERY) {
            let ended = record.status.jobs.values().filter(|job| job.has_ended()).count();
            if checked_at.is_none() {
                let jobs = counted(submission.jobs.len(), "job");
                invocation.terminal.progress(&format!("waiting for {}: {ended} of {jobs} ended", submission.name));
            }
            restore_supervisor(invocation, backend, &submission).await?;
            checked_at = Some(Instant::now());
        }
        backend.submissions().pause().await;
        record = reload(invocation, backend, &submission).await?;
        for line in record.status.jobs.iter().filter_map(|(job, progress)| news(job, progress)) {
            if told.insert(line.clone()) {
                invocation.terminal.progress(&line);
            }
        }
    }
    Ok(record)
}

fn news(job: &str, progress: &JobProgress) -> Option<String> {
    match &progress.run {
        _ if progress.is_reused => None,
        Some(run) if !progress.has_ended() => Some(format!("{job}: run {run}")),
        _ => Some(format!("{job}: {}", progress.state)),
    }
}

/// As after a reboot, or when its Job was deleted.
async fn restore_supervisor(
    invocation: &Invocation,
    backend: &dyn Backend,
    submission: &Submission,
) -> Result<(), Failure> {
    let store = backend.submissions();
    if store.is_supervised(submission).await || reload(invocation, backend, submission).await?.status.is_finished() {
        return Ok(());
    }
    invocation.terminal.progress(&format!("submission {} has no supervisor, so one is started", submission.name));
    let work = store.work(submission).await.explained()?.ok_or_else(|| {
        Failure::new(format!("the plans of submission {} are not stored", submission.name), "submit it again")
    })?;
    store.start_supervisor(submission, &work, None, &*invocation.terminal).await.explained()
}

pub(super) async fn cancel(
    invocation: &Invocation,
    backend: &Arc<dyn Backend>,
    record: SubmissionRecord,
    summary: &mut Summary,
) -> Result<(), Fatal> {
    let observer: Arc<dyn Observer> = Arc::clone(&invocation.terminal) as _;
    let record = if record.status.is_finished() {
        record
    } else {
        cancel_submission(backend, &record.submission, &observer).await.explained()?
    };
    describe(invocation, &**backend, &record, summary).await?;
    let name = &record.submission.name;
    invocation.terminal.progress(&match record.status.state() {
        RunState::Cancelled => format!("submission {name} is cancelled"),
        state => format!("submission {name} had already {state}"),
    });
    Ok(())
}
