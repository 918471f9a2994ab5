//! The JSON of submissions. They have a version of their own, and each plan in them has the version of a run's record.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{LATEST_VERSION, StoredGit, StoredPlan, StoredSupervisorImage, to_json};
use crate::error::Error;
use crate::plan::SupervisorImage;
use crate::record::{Git, RunState};
use crate::submission::{JobProgress, Submission, SubmissionPhase, SubmissionStatus, Work};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredSubmission {
    version: u32,
    name: String,
    id: String,
    key: String,
    number: u32,
    created: u64,
    workflow: String,
    jobs: Vec<String>,
    resume: Option<String>,
    stand_ins: BTreeMap<String, String>,
    git: Option<StoredGit>,
    supervisor_image: Option<StoredSupervisorImage>,
}

#[derive(Serialize, Deserialize)]
struct StoredWork {
    version: u32,
    plans: Vec<StoredPlan>,
    rerun: BTreeSet<String>,
    replace: bool,
}

#[derive(Serialize, Deserialize)]
struct StoredStatus {
    version: u32,
    serial: u64,
    phase: StoredPhase,
    finished: Option<u64>,
    error: Option<String>,
    jobs: BTreeMap<String, StoredJob>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum StoredPhase {
    Running,
    Draining,
    Cancelling,
    Finished(StoredState),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum StoredState {
    Pending,
    Running,
    Succeeded,
    Failed,
    Cancelled,
}

#[derive(Serialize, Deserialize)]
struct StoredJob {
    run: Option<String>,
    state: StoredState,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    reused: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

impl From<RunState> for StoredState {
    fn from(state: RunState) -> Self {
        match state {
            RunState::Pending => Self::Pending,
            RunState::Running => Self::Running,
            RunState::Succeeded => Self::Succeeded,
            RunState::Failed => Self::Failed,
            RunState::Cancelled => Self::Cancelled,
        }
    }
}

impl From<StoredState> for RunState {
    fn from(state: StoredState) -> Self {
        match state {
            StoredState::Pending => Self::Pending,
            StoredState::Running => Self::Running,
            StoredState::Succeeded => Self::Succeeded,
            StoredState::Failed => Self::Failed,
            StoredState::Cancelled => Self::Cancelled,
        }
    }
}

pub(crate) fn encode_submission(submission: &Submission) -> Vec<u8> {
    let submission = submission.clone();
    to_json(&StoredSubmission {
        version: VERSION,
        name: submission.name,
        id: submission.id,
        key: submission.key,
        number: submission.number,
        created: submission.created,
        workflow: submission.workflow,
        jobs: submission.jobs,
        resume: submission.resume,
        stand_ins: submission.stand_ins,
        git: submission.git.map(|git| StoredGit { commit: git.commit, dirty: git.dirty }),
        supervisor_image: submission
            .supervisor_image
            .map(|image| StoredSupervisorImage { name: image.name, architecture: image.architecture }),
    })
}

/// `name` is the name that the submission is stored under.
pub(crate) fn decode_submission(name: &str, bytes: &[u8]) -> Result<Submission, Error> {
    let stored: StoredSubmission = parse(name, bytes)?;
    if stored.name != name {
        return Err(damaged(name, &format!("it names another submission, {:?}", stored.name)));
    }
    Ok(Submission {
        name: stored.name,
        id: stored.id,
        key: stored.key,
        number: stored.number,
        created: stored.created,
        workflow: stored.workflow,
        jobs: stored.jobs,
        resume: stored.resume,
        stand_ins: stored.stand_ins,
        git: stored.git.map(|git| Git { commit: git.commit, dirty: git.dirty }),
        supervisor_image: stored
            .supervisor_image
            .map(|image| SupervisorImage { name: image.name, architecture: image.architecture }),
    })
}

pub(crate) fn encode_work(work: &Work) -> Vec<u8> {
    let plans = work.plans.iter().map(|plan| StoredPlan::new(plan)).collect();
    to_json(&StoredWork { version: VERSION, plans, rerun: work.rerun.clone(), replace: work.replace })
}

pub(crate) fn decode_work(name: &str, bytes: &[u8]) -> Result<Work, Error> {
    let stored: StoredWork = parse(name, bytes)?;
    let mut plans = Vec::new();
    for plan in stored.plans {
        if plan.version > LATEST_VERSION {
            return Err(too_new(&format!("a plan of submission {name}"), plan.version));
        }
        plans.push(Arc::new(plan.into_plan().map_err(|detail| damaged(name, &detail))?));
    }
    Ok(Work { plans, rerun: stored.rerun, replace: stored.replace })
}

pub(crate) fn encode_submission_status(status: &SubmissionStatus) -> Vec<u8> {
    let phase = match status.phase {
        SubmissionPhase::Running => StoredPhase::Running,
        SubmissionPhase::Draining => StoredPhase::Draining,
        SubmissionPhase::Cancelling => StoredPhase::Cancelling,
        SubmissionPhase::Finished(state) => StoredPhase::Finished(state.into()),
    };
    let mut jobs = BTreeMap::new();
    for (job, JobProgress { run, state, is_reused, error }) in status.jobs.clone() {
        jobs.insert(job, StoredJob { run, state: state.into(), reused: is_reused, error });
    }
    let error = status.error.clone();
    to_json(&StoredStatus { version: VERSION, serial: status.serial, phase, finished: status.finished, error, jobs })
}

pub(crate) fn decode_submission_status(name: &str, bytes: &[u8]) -> Result<SubmissionStatus, Error> {
    let stored: StoredStatus = parse(name, bytes)?;
    let phase = match stored.phase {
        StoredPhase::Running => SubmissionPhase::Running,
        StoredPhase::Draining => SubmissionPhase::Draining,
        StoredPhase::Cancelling => SubmissionPhase::Cancelling,
        StoredPhase::Finished(state) => SubmissionPhase::Finished(state.into()),
    };
    let mut jobs = BTreeMap::new();
    for (job, StoredJob { run, state, reused, error }) in stored.jobs {
        jobs.insert(job, JobProgress { run, state: state.into(), is_reused: reused, error });
    }
    Ok(SubmissionStatus { serial: stored.serial, phase, finished: stored.finished, error: stored.error, jobs })
}

fn parse<T: DeserializeOwned>(name: &str, bytes: &[u8]) -> Result<T, Error> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let Versioned { version } = serde_json::from_slice(bytes).map_err(|error| damaged(name, &error.to_string()))?;
    if version > VERSION {
        return Err(too_new(&format!("submission {name}"), version));
    }
    serde_json::from_slice(bytes).map_err(|error| damaged(name, &error.to_string()))
}

fn too_new(subject: &str, version: u32) -> Error {
    Error::new(format!("{subject} has version {version}"), "upgrade Podwright, and any `supervisorImage`, to read it")
}

fn damaged(name: &str, detail: &str) -> Error {
    Error::new(format!("submission {name} is damaged: {detail}"), "submit it again")
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::plan::JobPlan;

    #[test]
    fn a_status_keeps_its_stored_form() {
        let stored = json!({
            "version": 1, "serial": 3, "phase": {"finished": "failed"}, "finished": 9, "error": null,
            "jobs": {
                "a": {"run": "w-a-0123abcd-1", "state": "succeeded", "reused": true},
                "b[x=1]": {"run": null, "state": "failed", "error": "no value"},
            },
        });
        let status = decode_submission_status("s", &to_json(&stored)).unwrap();
        assert!(status.jobs["a"].is_reused && status.state() == RunState::Failed);
        assert_eq!(serde_json::from_slice::<Value>(&encode_submission_status(&status)).unwrap(), stored);
    }

    #[test]
    fn work_survives_a_round_trip_and_a_later_version_is_refused() {
        let work =
            Work { plans: vec![Arc::new(JobPlan::example(2, 1))], rerun: ["train".into()].into(), replace: true };
        assert_eq!(decode_work("s", &encode_work(&work)).unwrap(), work);
        for pointer in ["/version", "/plans/0/version"] {
            let mut stored: Value = serde_json::from_slice(&encode_work(&work)).unwrap();
            *stored.pointer_mut(pointer).unwrap() = json!(99);
            assert!(decode_work("s", &to_json(&stored)).unwrap_err().message.contains("has version 99"));
        }
    }
}
