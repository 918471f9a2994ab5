//! Submissions in a namespace: a ConfigMap that is the record and owns all else, as many more as the plans need, and a
//! supervisor's Job. Its runs are not its own, so they stay when it goes.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use k8s_openapi::ByteString;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, Preconditions};
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::api::{Cluster, none_on_status};
use super::detach::{self, Supervisor, Tracking};
use super::objects::CONFIG_MAP_LIMIT;
use super::record::{UNPACKED_LIMIT, compress, decompress, unpack};
use super::{logs, pod};
use crate::caller_variables::CallerVariables;
use crate::error::Error;
use crate::names::{is_name, with_suffix};
use crate::observer::Observer;
use crate::stored::{
    decode_submission, decode_submission_status, decode_work, encode_submission, encode_submission_status, encode_work,
};
use crate::submission::{Submission, SubmissionRecord, SubmissionStatus, SubmissionStore, Work};

pub(crate) const SUBMISSION_TASK: &str = "supervise-submission-cluster";
/// Only records of submissions have this label.
const KEY_LABEL: &str = "podwright.io/submission-key";
const SUBMISSION: &str = "submission.json.gz";
const STATUS: &str = "status.json.gz";
/// How many ConfigMaps hold the work, each a slice of one gzip stream.
const PART_COUNT: &str = "parts";
const PART: &str = "work.json.gz";
const PART_SIZE: usize = CONFIG_MAP_LIMIT * 3 / 4;
/// A passed variable such as `HTTPS_PROXY` is for ranks, and must not act on the supervisor.
const PASSED_PREFIX: &str = "PODWRIGHT_PASSED_";

pub(super) struct ClusterSubmissions(pub Cluster);

fn labels(submission: &Submission) -> Value {
    json!({
        "app.kubernetes.io/managed-by": "podwright",
        "podwright.io/workflow": submission.workflow,
        "podwright.io/submission": submission.name,
    })
}

fn object(submission: &Submission, kind: &str, name: &str, mut body: Value) -> Value {
    body["apiVersion"] = json!("v1");
    body["kind"] = json!(kind);
    body["metadata"] = json!({"name": name, "labels": labels(submission)});
    body
}

fn object_name(submission: &Submission, part: &str) -> String {
    with_suffix(&submission.name, &format!("{part}-{}", submission.id))
}

/// A merge patch that applies only to this version. `state` is for people who use kubectl.
fn status_change(status: &SubmissionStatus, version: Option<&str>) -> Value {
    json!({
        "metadata": {"resourceVersion": version},
        "data": {"state": status.state().to_string()},
        "binaryData": {STATUS: compress(&encode_submission_status(status))},
    })
}

fn read(map: &ConfigMap) -> Result<SubmissionRecord, Error> {
    let name = map.metadata.name.as_deref().unwrap_or_default();
    let submission = Arc::new(decode_submission(name, &decompress(map, SUBMISSION))?);
    Ok(SubmissionRecord { submission, status: decode_submission_status(name, &decompress(map, STATUS))? })
}

impl ClusterSubmissions {
    async fn get(&self, name: &str) -> Result<Option<ConfigMap>, Error> {
        let api = self.0.api::<ConfigMap>();
        self.0.call("read the submission", || api.get_opt(name)).await
    }

    async fn fetch(&self, name: &str) -> Result<Option<ConfigMap>, Error> {
        if !is_name(name) {
            return Ok(None);
        }
        let is_record = |map: &ConfigMap| map.metadata.labels.as_ref().is_some_and(|it| it.contains_key(KEY_LABEL));
        Ok(self.get(name).await?.filter(is_record))
    }

    /// `None` if the name has gone to another.
    async fn fetch_own(&self, submission: &Submission) -> Result<Option<ConfigMap>, Error> {
        let is_own = |map: &ConfigMap| read(map).is_ok_and(|stored| stored.submission.id == submission.id);
        Ok(self.fetch(&submission.name).await?.filter(is_own))
    }

    async fn has_ended(&self, submission: &Submission) -> Result<bool, Error> {
        Ok(self.load(&submission.name).await?.is_none_or(|record| record.status.is_finished()))
    }

    async fn supervisor(&self, submission: &Submission, work: &Work) -> Result<Supervisor, Error> {
        let no_image = || Error::misuse("there is no image for the supervisor", "set kubernetes.supervisorImage");
        let mut supervisor = Supervisor {
            subject: format!("submission {}", submission.name),
            name: object_name(submission, "supervisor"),
            id: submission.id.clone(),
            labels: labels(submission),
            task: SUBMISSION_TASK,
            argument: submission.name.clone(),
            image: submission.supervisor_image.clone().ok_or_else(no_image)?,
            pull_secrets: Vec::new(),
            rules: Vec::new(),
            queue: None,
            pod: json!({"volumes": [{"name": "scratch", "emptyDir": {}}]}),
            container: json!({"volumeMounts": [{"name": "scratch", "mountPath": "/tmp"}]}),
        };
        let mut covered = HashSet::new();
        for run in work.previews() {
            let gang = run.gang();
            if !gang.passed_names().is_empty() {
                // Optional, since it is deleted at the end, and the pod may be replaced after that.
                let secret = json!({"name": object_name(submission, "env"), "optional": true});
                supervisor.container["envFrom"] = json!([{"prefix": PASSED_PREFIX, "secretRef": secret}]);
                supervisor.add_rule(detach::rule("", "secrets", &["create", "delete"]));
            }
            // One cell speaks for those that are scheduled as it is.
            let scheduler = gang.policy.gang.as_ref().map(|gang| gang.scheduler.to_string());
            if !covered.insert((run.plan.declared_name().to_owned(), gang.policy.framework.to_string(), scheduler)) {
                continue;
            }
            supervisor.pull_secrets = pod::pull_secrets(&run);
            supervisor.queue = supervisor.queue.or_else(|| detach::kueue_queue(&run));
            if let Some(rule) = logs::supervisor_rule(&self.0, &run).await {
                supervisor.add_rule(rule);
            }
            for mut rule in detach::rules(&run, detach::may_read_workloads(&self.0, &run).await) {
                // A run's name is known only once those that it needs have run.
                if let Some(rule) = rule.as_object_mut() {
                    rule.remove("resourceNames");
                }
                supervisor.add_rule(rule);
            }
        }
        Ok(supervisor)
    }
}

#[async_trait]
impl SubmissionStore for ClusterSubmissions {
    async fn list(&self, workflow: Option<&str>) -> Result<Vec<SubmissionRecord>, Error> {
        let of_workflow = workflow.map(|workflow| format!(",podwright.io/workflow={workflow}")).unwrap_or_default();
        let params = ListParams::default().labels(&format!("{KEY_LABEL}{of_workflow}"));
        self.0.list_all(params, |map: ConfigMap| read(&map).ok()).await
    }

    async fn load(&self, name: &str) -> Result<Option<SubmissionRecord>, Error> {
        self.fetch(name).await?.map(|map| read(&map)).transpose()
    }

    async fn insert(&self, record: &SubmissionRecord, work: &Work) -> Result<bool, Error> {
        let submission = &*record.submission;
        let head = compress(&encode_submission(submission));
        let work = encode_work(work);
        // The status comes to name each job again, with its run.
        if head.0.len() > CONFIG_MAP_LIMIT / 4 || work.len() as u64 > UNPACKED_LIMIT {
            let message = format!("the jobs of {} are too large for one submission", submission.workflow);
            return Err(Error::misuse(message, "submit fewer cells at a time, or give them shorter values"));
        }
        let work = compress(&work).0;
        let mut body = object(submission, "ConfigMap", &submission.name, status_change(&record.status, None));
        body["metadata"]["labels"][KEY_LABEL] = json!(format!("{:.32}", submission.key));
        body["data"][PART_COUNT] = json!(work.chunks(PART_SIZE).len().to_string());
        body["binaryData"][SUBMISSION] = json!(head);
        let owner = match self.0.create::<ConfigMap>(body, None).await? {
            Some(created) => Some(created),
            // The call may have been retried after its first try had succeeded.
            None => self.fetch_own(submission).await?,
        };
        let Some(owner) = owner else { return Ok(false) };
        for (number, bytes) in work.chunks(PART_SIZE).enumerate() {
            let body = json!({"immutable": true, "binaryData": {PART: ByteString(bytes.to_vec())}});
            let part = object(submission, "ConfigMap", &object_name(submission, &format!("work{number}")), body);
            if let Err(error) = self.0.create::<IgnoredAny>(part, Some(&owner)).await {
                _ = self.remove(submission).await;
                return Err(error);
            }
        }
        Ok(true)
    }

    async fn work(&self, submission: &Submission) -> Result<Option<Work>, Error> {
        let Some(head) = self.fetch_own(submission).await? else { return Ok(None) };
        let count: usize = head.data.and_then(|data| data.get(PART_COUNT)?.parse().ok()).unwrap_or(0);
        let mut packed = Vec::new();
        for number in 0..count {
            let Some(part) = self.get(&object_name(submission, &format!("work{number}"))).await? else {
                return Ok(None);
            };
            packed.extend(part.binary_data.and_then(|mut data| data.remove(PART)).unwrap_or_default().0);
        }
        decode_work(&submission.name, &unpack(&packed)).map(Some)
    }

    async fn swap_status(&self, record: &SubmissionRecord) -> Result<bool, Error> {
        let name = &record.submission.name;
        let Some(map) = self.fetch(name).await? else { return Ok(false) };
        let stored = read(&map)?;
        if stored.submission.id != record.submission.id || stored.status.serial + 1 != record.status.serial {
            return Ok(false);
        }
        let api = self.0.api::<ConfigMap>();
        let patch = Patch::Merge(status_change(&record.status, map.metadata.resource_version.as_deref()));
        let send = async || {
            let patched = api.patch(name, &PatchParams::default(), &patch).await;
            none_on_status(404, none_on_status(409, patched)).map(Option::flatten)
        };
        Ok(self.0.call("update the submission", send).await?.is_some())
    }

    async fn pause(&self) {
        tokio::time::sleep(Duration::from_secs(1)).await;
    }

    async fn remove(&self, submission: &Submission) -> Result<(), Error> {
        let Some(map) = self.fetch_own(submission).await? else { return Ok(()) };
        let preconditions = Preconditions { uid: map.metadata.uid, resource_version: None };
        let params = DeleteParams::background().preconditions(preconditions);
        self.0.delete("v1", "ConfigMap", &submission.name, &params).await
    }

    async fn start_supervisor(
        &self,
        submission: &Submission,
        work: &Work,
        passed: Option<&CallerVariables>,
        observer: &dyn Observer,
    ) -> Result<(), Error> {
        let Some(owner) = self.fetch_own(submission).await? else { return Ok(()) };
        if read(&owner)?.status.is_finished() {
            return Ok(());
        }
        let values = passed.into_iter().flat_map(CallerVariables::expose);
        let data: BTreeMap<&str, ByteString> = values.map(|(name, value)| (name, ByteString(value.into()))).collect();
        if !data.is_empty() {
            let body = json!({"immutable": true, "data": data});
            let secret = object(submission, "Secret", &object_name(submission, "env"), body);
            self.0.create::<IgnoredAny>(secret, Some(&owner)).await?;
        }
        let supervisor = self.supervisor(submission, work).await?;
        supervisor.start(&self.0, &owner, || self.has_ended(submission), observer).await
    }

    /// An account that may not read Jobs cannot tell.
    async fn is_supervised(&self, submission: &Submission) -> bool {
        let api = self.0.api::<Job>();
        let name = object_name(submission, "supervisor");
        !matches!(self.0.call("read a Job", || api.get_opt(&name)).await, Ok(None))
    }

    async fn begin_supervising(&self, submission: &Submission) -> CallerVariables {
        detach::set_tracking(&self.0, &submission.id, Tracking::Off).await;
        CallerVariables::of_this_process(PASSED_PREFIX)
    }

    async fn end_supervising(&self, submission: &Submission) {
        // A supervisor that is passed nothing has no such Secret, and may not ask.
        if CallerVariables::of_this_process(PASSED_PREFIX).expose().next().is_some() {
            _ = self.0.delete("v1", "Secret", &object_name(submission, "env"), &DeleteParams::default()).await;
        }
        detach::set_tracking(&self.0, &submission.id, Tracking::On).await;
    }
}
