//! The JSON of plans and run records. Only this module converts between it and the model.
//!
//! Users keep records, and a supervisor's image may be of another release, so both older and newer releases must read
//! what is written here. A new field is optional. A record that an older release would misread without its new fields
//! has a version that the older release refuses; any other keeps version 1.

mod dev;
mod gang;
mod status;
mod submission;

use std::collections::BTreeMap;
use std::sync::Arc;

use podwright_spec::Cell;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use self::gang::StoredGang;
use self::status::StoredStatus;
use crate::error::Error;
use crate::names::is_name;
use crate::plan::{JobPlan, SupervisorImage};
use crate::record::{Git, Run, RunStatus, UpstreamRun};

pub(crate) use self::status::StoredFault;
pub(crate) use self::submission::{
    decode_submission, decode_submission_status, decode_work, encode_submission, encode_submission_status, encode_work,
};

const LATEST_VERSION: u32 = 2;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredPlan {
    version: u32,
    workflow: String,
    /// As it is declared, without a cell's matrix.
    job: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    cell: Option<StoredCell>,
    gang: StoredGang,
    #[serde(default)]
    needs: Vec<String>,
    #[serde(default)]
    has_dependents: bool,
    cache: Option<bool>,
    fingerprint: Option<String>,
    supervisor_image: Option<StoredSupervisorImage>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    params: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredCell {
    matrix: BTreeMap<String, String>,
    max_parallel: Option<u32>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredUpstreamRun {
    name: String,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    matrix: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    values: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    stood_in: bool,
}

#[derive(Serialize, Deserialize)]
struct StoredSupervisorImage {
    name: String,
    architecture: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredRun {
    #[serde(flatten)]
    plan: StoredPlan,
    name: String,
    id: String,
    key: String,
    number: u32,
    created: u64,
    output: String,
    git: Option<StoredGit>,
    #[serde(default)]
    needed_runs: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    upstream: BTreeMap<String, StoredUpstreamRun>,
}

#[derive(Serialize, Deserialize)]
struct StoredGit {
    commit: String,
    dirty: bool,
}

impl StoredPlan {
    fn new(plan: &JobPlan) -> Self {
        let supervisor_image = plan
            .supervisor_image
            .clone()
            .map(|image| StoredSupervisorImage { name: image.name, architecture: image.architecture });
        let gang = StoredGang::new(&plan.gang);
        Self {
            version: if plan.cell.is_some() { 2 } else { gang.version() },
            workflow: plan.workflow.clone(),
            job: plan.declared_name().to_owned(),
            cell: plan.cell.clone().map(|Cell { matrix, max_parallel }| StoredCell { matrix, max_parallel }),
            gang,
            needs: plan.needs.clone(),
            has_dependents: plan.has_dependents,
            cache: Some(plan.cache),
            fingerprint: plan.fingerprint.clone(),
            params: plan.params.clone(),
            supervisor_image,
        }
    }

    fn into_plan(self) -> Result<JobPlan, String> {
        let supervisor_image =
            self.supervisor_image.map(|image| SupervisorImage { name: image.name, architecture: image.architecture });
        let cell = self.cell.map(|StoredCell { matrix, max_parallel }| Cell { matrix, max_parallel });
        Ok(JobPlan {
            workflow: self.workflow,
            job: cell.as_ref().map_or_else(|| self.job.clone(), |cell| cell.name(&self.job)),
            cell,
            needs: self.needs,
            has_dependents: self.has_dependents,
            cache: self.cache.unwrap_or(true),
            gang: self.gang.into_gang()?,
            fingerprint: self.fingerprint,
            params: self.params,
            supervisor_image,
        })
    }
}

pub fn encode_plan(plan: &JobPlan) -> Vec<u8> {
    to_json(&StoredPlan::new(plan))
}

pub fn decode_plan(bytes: &[u8]) -> Result<JobPlan, Error> {
    let subject = "the plan";
    let stored: StoredPlan = parse_versioned(subject, bytes)?;
    stored.into_plan().map_err(|detail| damaged(subject, &detail))
}

pub(crate) fn encode_run(run: &Run) -> Vec<u8> {
    let mut plan = StoredPlan::new(&run.plan);
    plan.gang.inputs = run.inputs.clone();
    // Release 0.1.0 would not find a cell's output by its job's name.
    if run.inputs.keys().any(|job| job != podwright_spec::declared_name(job)) {
        plan.version = LATEST_VERSION;
    }
    let mut upstream = BTreeMap::new();
    for (job, UpstreamRun { name, matrix, values, stood_in }) in run.upstream.clone() {
        upstream.insert(job, StoredUpstreamRun { name, matrix, values, stood_in });
    }
    to_json(&StoredRun {
        plan,
        name: run.name.clone(),
        id: run.id.clone(),
        key: run.key.clone(),
        number: run.number,
        created: run.created,
        output: run.output.clone(),
        git: run.git.clone().map(|git| StoredGit { commit: git.commit, dirty: git.dirty }),
        needed_runs: run.needed_runs.clone(),
        upstream,
    })
}

/// `name` is the name that the record is stored under.
pub(crate) fn decode_run(name: &str, bytes: &[u8]) -> Result<Run, Error> {
    let subject = format!("the record of run {name}");
    let mut stored: StoredRun = parse_versioned(&subject, bytes)?;
    if stored.name != name {
        return Err(damaged(&subject, &format!("it names another run, {:?}", stored.name)));
    }
    if !is_name(&stored.output) {
        return Err(damaged(&subject, &format!("{:?} is not an output folder's name", stored.output)));
    }
    let inputs = std::mem::take(&mut stored.plan.gang.inputs);
    let plan = stored.plan.into_plan().map_err(|detail| damaged(&subject, &detail))?;
    let mut upstream = BTreeMap::new();
    for (job, StoredUpstreamRun { name, matrix, values, stood_in }) in stored.upstream {
        upstream.insert(job, UpstreamRun { name, matrix, values, stood_in });
    }
    Ok(Run {
        name: stored.name,
        id: stored.id,
        key: stored.key,
        number: stored.number,
        created: stored.created,
        plan: Arc::new(plan),
        output: stored.output,
        inputs,
        needed_runs: stored.needed_runs,
        upstream,
        git: stored.git.map(|git| Git { commit: git.commit, dirty: git.dirty }),
    })
}

pub(crate) fn encode_status(status: &RunStatus) -> Vec<u8> {
    to_json(&StoredStatus::new(status))
}

pub(crate) fn decode_status(name: &str, bytes: &[u8]) -> Result<RunStatus, Error> {
    let stored: StoredStatus = parse(&format!("the record of run {name}"), bytes)?;
    Ok(stored.into_status())
}

pub(crate) fn to_json(value: &impl Serialize) -> Vec<u8> {
    // Only a map with keys that JSON cannot hold would fail, and this crate has none.
    serde_json::to_vec(value).unwrap_or_default()
}

pub(crate) fn parse<T: DeserializeOwned>(subject: &str, bytes: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(bytes).map_err(|error| damaged(subject, &error.to_string()))
}

fn parse_versioned<T: DeserializeOwned>(subject: &str, bytes: &[u8]) -> Result<T, Error> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let Versioned { version } = parse(subject, bytes)?;
    if version > LATEST_VERSION {
        return Err(Error::new(format!("{subject} has version {version}"), "upgrade Podwright to read it"));
    }
    parse(subject, bytes)
}

fn damaged(subject: &str, detail: &str) -> Error {
    Error::new(format!("{subject} is damaged: {detail}"), "launch the job again")
}

#[cfg(test)]
mod tests {
    use podwright_spec::{DEFAULT_ANNOTATIONS, Restarts};
    use serde_json::Value;

    use super::*;
    use crate::plan::{Files, Gang, Payload, SharedPackages};
    use crate::rank::Fault;
    use crate::record::{Cause, HelperRestart};

    const RELEASED: &str = include_str!("../../../tests/spine/record-v1.json");
    const NAME: &str = "old-train-0123abcd-1";

    fn released(part: &str) -> Value {
        serde_json::from_str::<Value>(RELEASED).unwrap()[part].clone()
    }

    #[track_caller]
    fn assert_holds_all_of(written: &Value, released: &Value) {
        match released {
            Value::Object(fields) => {
                for (name, value) in fields {
                    assert_holds_all_of(written.get(name).unwrap_or_else(|| panic!("{name} is missing")), value);
                }
            }
            Value::Array(items) => {
                assert_eq!(written.as_array().unwrap().len(), items.len());
                for (position, item) in items.iter().enumerate() {
                    assert_holds_all_of(&written[position], item);
                }
            }
            _ => assert_eq!(written, released),
        }
    }

    #[test]
    fn a_released_record_is_written_back_with_every_field_as_it_was() {
        let run = decode_run(NAME, &to_json(&released("run"))).unwrap();
        assert_eq!(run.plan.fingerprint, None);
        assert_holds_all_of(&serde_json::from_slice(&encode_run(&run)).unwrap(), &released("run"));
        let status = decode_status(NAME, &to_json(&released("status"))).unwrap();
        assert_eq!(serde_json::from_slice::<Value>(&encode_status(&status)).unwrap(), released("status"));
    }

    #[test]
    fn a_plan_survives_a_round_trip() {
        let mut plan = JobPlan::example(2, 1);
        plan.needs = vec!["prepare".to_owned()];
        plan.cache = false;
        plan.params.insert("lr".to_owned(), "1e-3".to_owned());
        plan.has_dependents = true;
        plan.supervisor_image = Some(SupervisorImage { name: "own".to_owned(), architecture: Some("arm64".into()) });
        plan.gang.shapes[0].settings.keeps_entrypoint = true;
        assert_eq!(decode_plan(&encode_plan(&plan)).unwrap(), plan);
    }

    #[test]
    fn only_what_the_first_release_would_misread_has_version_2() {
        let version_after = |change: &dyn Fn(&mut Gang)| {
            let mut plan = JobPlan::example(2, 1);
            change(&mut plan.gang);
            let bytes = encode_plan(&plan);
            assert_eq!(decode_plan(&bytes).unwrap(), plan);
            serde_json::from_slice::<Value>(&bytes).unwrap()["version"].clone()
        };
        let files = |packages: Vec<SharedPackages>| {
            Payload::Files(Files { id: "all".into(), copied: "own".into(), packages, search_paths: BTreeMap::new() })
        };
        assert_eq!(version_after(&|gang| gang.policy.restarts = Restarts::Total(3)), 1);
        assert_eq!(version_after(&|gang| gang.shapes[0].payload = files(Vec::new())), 1);

        let packages = SharedPackages { id: "packages".into(), path: "site".into() };
        let by_kind = Restarts::ByKind { failures: 1, disruptions: 2, fatal_exit_codes: [3].into() };
        let changes: [&dyn Fn(&mut Gang); 9] = [
            &|gang| gang.shapes[0].payload = files(vec![packages.clone()]),
            &|gang| gang.shapes[0].settings.keeps_entrypoint = true,
            &|gang| gang.shapes[0].settings.removed_annotations = [DEFAULT_ANNOTATIONS[0].0.to_owned()].into(),
            &|gang| gang.shapes[0].settings.pass_env = ["TOKEN".to_owned()].into(),
            &|gang| gang.policy.restarts = by_kind.clone(),
            &|gang| gang.policy.stop_grace_seconds = 120,
            &|gang| gang.policy.stall_timeout_seconds = Some(60),
            &|gang| gang.policy.priority_class = Some("low".to_owned()),
            &|gang| gang.ranks[2].restarts = 5,
        ];
        for (number, change) in changes.into_iter().enumerate() {
            assert_eq!(version_after(change), 2, "change {number}");
        }
    }

    #[test]
    fn a_preemption_is_stored_under_a_word_that_the_first_release_knows() {
        let cause = Cause {
            attempt: 1,
            fault: Fault::Preempted,
            at: Some(7),
            rank: Some(2),
            node: None,
            exit_code: None,
            detail: String::new(),
            last_lines: Vec::new(),
        };
        let mut status = RunStatus { causes: vec![cause.clone()], disruptions: 1, ..RunStatus::new(0) };
        status.helper_restarts.insert(2, HelperRestart { count: 1, began: 9, is_created: true, cause });
        let bytes = encode_status(&status);
        assert_eq!(serde_json::from_slice::<Value>(&bytes).unwrap()["causes"][0]["fault"], "evicted");
        assert_eq!(decode_status(NAME, &bytes).unwrap(), status);
    }

    #[test]
    fn a_record_that_would_be_unsafe_to_use_is_refused() {
        let cases = [
            ("/output", Value::from("../elsewhere"), "not an output folder's name"),
            ("/name", Value::from("other"), "names another run"),
            ("/gang/ranks/0/shape", Value::from(3), "shape 3"),
            ("/gang/shapes/0/files", Value::Null, "an image or files"),
        ];
        for (pointer, value, expected) in cases {
            let mut run = released("run");
            *run.pointer_mut(pointer).unwrap() = value;
            let error = decode_run(NAME, &to_json(&run)).unwrap_err();
            assert!(error.message.contains(expected), "{error}");
        }
    }
}
