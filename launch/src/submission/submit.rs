//! Stores a submission, or finds the live one that asks for the same, and sees to it that it has a supervisor.
//!
//! Names are taken atomically, so two callers with equal requests get one submission.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use podwright_spec::declared_name;
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio_util::sync::CancellationToken;

use super::cancel::{cancel_submission, change_status};
use super::record::{Submission, SubmissionPhase, SubmissionRecord, SubmissionStatus, Work};
use super::store::SubmissionStore;
use crate::backend::Backend;
use crate::caller_variables::CallerVariables;
use crate::error::Error;
use crate::names::submission_name;
use crate::observer::Observer;
use crate::plan::SupervisorImage;
use crate::record::{Git, now};

const MOST_NAME_COLLISIONS: u32 = 100;

#[derive(Default)]
pub struct SubmitRequest {
    pub workflow: String,
    pub work: Work,
    /// As in [`Submission`].
    pub resume: Option<String>,
    pub stand_ins: BTreeMap<String, String>,
    pub git: Option<Git>,
    pub supervisor_image: Option<SupervisorImage>,
    pub variables: CallerVariables,
}

pub struct Submitted {
    pub record: SubmissionRecord,
    /// False if it was live already.
    pub is_new: bool,
}

/// An interrupt cancels a submission that this call stored, and leaves one that it found.
pub async fn submit(
    backend: &Arc<dyn Backend>,
    request: &SubmitRequest,
    observer: &Arc<dyn Observer>,
    interrupt: &CancellationToken,
) -> Result<Submitted, Error> {
    let store = backend.submissions();
    let interrupted = || Error::new("interrupted", "");
    let passed = passed_variables(request)?;
    let key = key(request);
    let others = interrupt.run_until_cancelled(store.list(Some(&request.workflow))).await.ok_or_else(interrupted)??;
    let latest = others.iter().filter(|other| other.submission.key == key).max_by_key(|it| it.submission.number);
    let submitted = match latest {
        Some(latest) if can_serve(store, latest, &request.work, &**observer).await? => {
            Submitted { record: latest.clone(), is_new: false }
        }
        _ => {
            let checked = check(&**backend, &request.work, &**observer);
            interrupt.run_until_cancelled(checked).await.ok_or_else(interrupted)??;
            insert(store, request, &key, latest.map_or(1, |latest| latest.submission.number + 1)).await?
        }
    };

    let submission = &submitted.record.submission;
    let start = store.start_supervisor(submission, &request.work, Some(&passed), &**observer);
    if let Err(error) = interrupt.run_until_cancelled(start).await.unwrap_or_else(|| Err(interrupted())) {
        // It would otherwise begin at some later time that no one expects, or never.
        if submitted.is_new && cancel_submission(backend, submission, observer).await.is_ok() {
            observer.note(format!("submission {} is cancelled", submission.name));
        }
        return Err(error);
    }
    if request.work.replace {
        drain_others(store, submission, &others, &**observer).await?;
    }
    Ok(submitted)
}

/// Each job's must be set, since no one will be there to set it when the job's turn comes.
fn passed_variables(request: &SubmitRequest) -> Result<CallerVariables, Error> {
    let mut all = BTreeMap::new();
    for plan in &request.work.plans {
        for (name, value) in request.variables.passed_to(plan)?.expose() {
            all.insert(name.to_owned(), value.to_owned());
        }
    }
    Ok(CallerVariables::new(&all))
}

/// It is made of fingerprints, so a machine that builds the same sources into other files still finds the submission.
/// The order of the cells is left out.
fn key(request: &SubmitRequest) -> String {
    let mut jobs = BTreeMap::new();
    for plan in &request.work.plans {
        let mut needs = plan.needs.clone();
        needs.sort();
        let max_parallel = plan.cell.as_ref().and_then(|cell| cell.max_parallel);
        let parts = json!([plan.fingerprint, needs, plan.cache, max_parallel]);
        jobs.insert(&plan.job, hex::encode(Sha256::digest(parts.to_string())));
    }
    hex::encode(Sha256::digest(json!([request.workflow, jobs, request.resume, request.stand_ins]).to_string()))
}

/// `other` has the same key.
async fn can_serve(
    store: &dyn SubmissionStore,
    other: &SubmissionRecord,
    work: &Work,
    observer: &dyn Observer,
) -> Result<bool, Error> {
    if other.status.phase != SubmissionPhase::Running || !work.rerun.is_empty() {
        return Ok(false);
    }
    let Some(stored) = store.work(&other.submission).await? else { return Ok(true) };
    let gangs: BTreeMap<_, _> = stored.plans.iter().map(|plan| (&plan.job, &plan.gang.shapes)).collect();
    if work.plans.iter().all(|plan| gangs.get(&plan.job) == Some(&&plan.gang.shapes)) {
        return Ok(true);
    }
    if !work.replace {
        observer.warn(format!(
            "submission {} has the same sources and settings, but they were built into other files; \
             --replace submits this build in its place",
            other.submission.name
        ));
    }
    Ok(!work.replace)
}

/// What the backend would refuse hours from now is said while someone listens. One cell stands for its sweep.
async fn check(backend: &dyn Backend, work: &Work, observer: &dyn Observer) -> Result<(), Error> {
    let mut checked = HashSet::new();
    for run in work.previews() {
        if checked.insert(declared_name(&run.plan.job).to_owned()) {
            for warning in backend.check(&run).await? {
                observer.warn_once(warning);
            }
        }
    }
    Ok(())
}

async fn insert(
    store: &dyn SubmissionStore,
    request: &SubmitRequest,
    key: &str,
    first_number: u32,
) -> Result<Submitted, Error> {
    let id: String = std::iter::repeat_with(|| fastrand::digit(36)).take(6).collect();
    for number in first_number..first_number + MOST_NAME_COLLISIONS {
        let submission = Submission {
            name: submission_name(&request.workflow, key, number),
            id: id.clone(),
            key: key.to_owned(),
            number,
            created: now(),
            workflow: request.workflow.clone(),
            jobs: request.work.plans.iter().map(|plan| plan.job.clone()).collect(),
            resume: request.resume.clone(),
            stand_ins: request.stand_ins.clone(),
            git: request.git.clone(),
            supervisor_image: request.supervisor_image.clone(),
        };
        let record = SubmissionRecord { submission: Arc::new(submission), status: SubmissionStatus::default() };
        if store.insert(&record, &request.work).await? {
            return Ok(Submitted { record, is_new: true });
        }
        match store.load(&record.submission.name).await {
            // Someone else submitted it a moment ago, so even if it has already ended, that is this call's result.
            Ok(Some(other)) if other.submission.key == key && request.work.rerun.is_empty() => {
                return Ok(Submitted { record: other, is_new: false });
            }
            Err(error) if error.is_transient() => return Err(error),
            _ => {}
        }
    }
    let message = format!("no name is free for a submission of {}", request.workflow);
    Err(Error::new(message, "remove old ones with `podwright gc`"))
}

/// The submissions that `own` replaces begin no more jobs. Their live runs are cancelled as `own` comes to those jobs.
async fn drain_others(
    store: &dyn SubmissionStore,
    own: &Submission,
    others: &[SubmissionRecord],
    observer: &dyn Observer,
) -> Result<(), Error> {
    let jobs: HashSet<&str> = own.jobs.iter().map(|job| declared_name(job)).collect();
    for SubmissionRecord { submission, status } in others {
        let overlaps = submission.jobs.iter().any(|job| jobs.contains(declared_name(job)));
        if submission.name != own.name && status.phase == SubmissionPhase::Running && overlaps {
            observer.note(format!("submission {} is replaced, and begins no more jobs", submission.name));
            let drain = |status: &mut SubmissionStatus| {
                if status.phase == SubmissionPhase::Running {
                    status.phase = SubmissionPhase::Draining;
                }
            };
            change_status(store, submission, drain).await?;
        }
    }
    Ok(())
}
