//! The supervisor that stays in the cluster: a small Job, with only the rights that its run or submission needs.

use std::time::{Duration, Instant};

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::api::{ListParams, Patch, PatchParams};
use podwright_spec::{Framework, Scheduler};
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::api::Cluster;
use super::events::last_warning;
use super::gang_scheduler::{api_group, is_kueue};
use super::kueue::{self, QUEUE_LABEL, Workload, is_suspended};
use super::objects::labels;
use super::pod_facts::PodFacts;
use super::rank_status::blocker_and_detail;
use super::{logs, passed_variables, pod, record};
use crate::backend::INTERNAL_COMMAND;
use crate::error::Error;
use crate::observer::Observer;
use crate::plan::SupervisorImage;
use crate::record::Run;

pub(crate) const SUPERVISOR_TASK: &str = "supervise-cluster";
const START_WITHIN: Duration = Duration::from_secs(120);
const LOOK_FOR_REASON_EVERY: Duration = Duration::from_secs(3);
const LABEL: &str = "podwright.io/supervisor";

/// What differs between the supervisor of a run and that of a submission.
pub(super) struct Supervisor {
    /// What it supervises, as messages name it.
    pub subject: String,
    /// Of each of its objects.
    pub name: String,
    /// That of its run or submission.
    pub id: String,
    pub labels: Value,
    pub task: &'static str,
    pub argument: String,
    pub image: SupervisorImage,
    pub pull_secrets: Vec<Value>,
    pub rules: Vec<Value>,
    /// For a Job that Kueue would suspend without giving it a queue.
    pub queue: Option<String>,
    /// More fields of its pod's spec.
    pub pod: Value,
    /// More fields of its container.
    pub container: Value,
}

/// Returns once the supervisor runs, or the run has ended.
pub(super) async fn start_supervisor(
    cluster: &Cluster,
    run: &Run,
    image: &SupervisorImage,
    observer: &dyn Observer,
) -> Result<(), Error> {
    let Some(owner) = record::fetch(cluster, &run.name).await? else { return Ok(()) };
    let mut supervisor = Supervisor::of_run(run, image, rules(run, may_read_workloads(cluster, run).await));
    supervisor.rules.extend(logs::supervisor_rule(cluster, run).await);
    supervisor.start(cluster, &owner, || has_run_ended(cluster, run), observer).await
}

async fn has_run_ended(cluster: &Cluster, run: &Run) -> Result<bool, Error> {
    let map = record::fetch(cluster, &run.name).await?;
    Ok(map.is_none_or(|map| record::read_status(&map).is_ok_and(|status| status.is_finished())))
}

/// An account can pass on only the rights that it has, and the supervisor can do without this one.
pub(super) async fn may_read_workloads(cluster: &Cluster, run: &Run) -> bool {
    is_kueue(run) && Workload::of_attempt(cluster, run, 1).await.is_ok()
}

pub(super) fn kueue_queue(run: &Run) -> Option<String> {
    run.gang().policy.gang.as_ref().filter(|_| is_kueue(run))?.queue.clone()
}

impl Supervisor {
    fn of_run(run: &Run, image: &SupervisorImage, rules: Vec<Value>) -> Self {
        Self {
            subject: format!("run {}", run.name),
            name: run.object_name(0, "supervisor"),
            id: run.id.clone(),
            labels: labels(run),
            task: SUPERVISOR_TASK,
            argument: run.name.clone(),
            image: image.clone(),
            pull_secrets: pod::pull_secrets(run),
            rules,
            queue: kueue_queue(run),
            pod: json!({}),
            container: json!({}),
        }
    }

    pub(super) fn add_rule(&mut self, rule: Value) {
        if !self.rules.contains(&rule) {
            self.rules.push(rule);
        }
    }

    /// Returns once it runs, or its subject has ended. Its time in a queue of Kueue's has no limit.
    pub(super) async fn start<F: Future<Output = Result<bool, Error>>>(
        &self,
        cluster: &Cluster,
        owner: &ConfigMap,
        has_ended: impl Fn() -> F,
        observer: &dyn Observer,
    ) -> Result<(), Error> {
        let Self { name, subject, .. } = self;
        let [account, role, binding, mut job] = self.objects(&cluster.namespace);
        for object in [account, role, binding] {
            cluster.create::<IgnoredAny>(object, Some(owner)).await?;
        }
        kueue::fit_supervisor_to_queue(cluster, &mut job, self.queue.as_deref()).await;
        let mut job = cluster.create::<Job>(job, Some(owner)).await?.unwrap_or_default();
        let mut began = Instant::now();
        let mut looked_at = Instant::now();
        let mut reason = None;
        loop {
            let pods = supervisor_pods(cluster, &self.id).await?;
            if pods.iter().any(|pod| matches!(pod.status.phase.as_deref(), Some("Running" | "Succeeded"))) {
                return Ok(());
            }
            if has_ended().await? {
                return Ok(());
            }
            if looked_at.elapsed() > LOOK_FOR_REASON_EVERY {
                looked_at = Instant::now();
                // An account that may not read it knows it only as it was created.
                let api = cluster.api::<Job>();
                job = cluster.call("read a Job", || api.get(name)).await.unwrap_or(job);
                let latest = reason_for_waiting(cluster, &job, pods.last()).await;
                if let Some(latest) = latest.filter(|latest| Some(latest) != reason.as_ref()) {
                    observer.note(format!("the supervisor of {subject} is waiting: {latest}"));
                    reason = Some(latest);
                }
            }
            if is_suspended(&job) || pods.iter().any(|pod| pod.gates().iter().any(|gate| gate == kueue::GATE)) {
                began = Instant::now();
            }
            if began.elapsed() > START_WITHIN {
                let reason = reason.map(|reason| format!(": {reason}")).unwrap_or_default();
                let hint = format!("see more with `kubectl describe job {name}`");
                return Err(Error::new(format!("the supervisor of {subject} has not started{reason}"), hint));
            }
            let pause = if is_suspended(&job) { LOOK_FOR_REASON_EVERY } else { Duration::from_millis(300) };
            tokio::time::sleep(pause).await;
        }
    }

    fn objects(&self, namespace: &str) -> [Value; 4] {
        const RBAC: &str = "rbac.authorization.k8s.io";
        let Self { name, image, .. } = self;
        let mut pod_labels = self.labels.clone();
        pod_labels[LABEL] = json!(self.id);
        // Kubernetes would leave it on a dead node for five minutes, and the gang with it.
        let leave_soon =
            |key: &str| json!({"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 5});
        let mut spec = json!({
            "serviceAccountName": name,
            "restartPolicy": "OnFailure",
            "enableServiceLinks": false,
            // It works on until it is killed, so it still sees why a rank that is drained with it has ended.
            "terminationGracePeriodSeconds": 5,
            "imagePullSecrets": self.pull_secrets,
            "nodeSelector": image.architecture.as_ref().map(|architecture| json!({"kubernetes.io/arch": architecture})),
            "tolerations": [leave_soon("node.kubernetes.io/not-ready"), leave_soon("node.kubernetes.io/unreachable")],
            "securityContext": {"runAsNonRoot": true, "runAsUser": 65532, "seccompProfile": {"type": "RuntimeDefault"}},
            "containers": [{
                "name": "supervisor",
                "image": image.name,
                "command": ["podwright", INTERNAL_COMMAND, self.task, namespace, self.argument],
                "resources": {"requests": {"cpu": "10m", "memory": "32Mi"}, "limits": {"cpu": "1", "memory": "512Mi"}},
                "securityContext": {"allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}},
            }],
        });
        add_fields(&mut spec, &self.pod);
        add_fields(&mut spec["containers"][0], &self.container);
        let object = |api_version: &str, kind: &str, mut body: Value| {
            body["apiVersion"] = json!(api_version);
            body["kind"] = json!(kind);
            body["metadata"] = json!({"name": name, "labels": self.labels});
            body
        };
        let template = json!({"metadata": {"labels": pod_labels, "annotations": {"sidecar.istio.io/inject": "false"}}, "spec": spec});
        let binding = json!({
            "roleRef": {"apiGroup": RBAC, "kind": "Role", "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": namespace}],
        });
        [
            object("v1", "ServiceAccount", json!({})),
            object(&format!("{RBAC}/v1"), "Role", json!({"rules": self.rules})),
            object(&format!("{RBAC}/v1"), "RoleBinding", binding),
            object(
                "batch/v1",
                "Job",
                json!({"spec": {"backoffLimit": 1000, "ttlSecondsAfterFinished": 600, "template": template}}),
            ),
        ]
    }
}

fn add_fields(object: &mut Value, more: &Value) {
    for (name, value) in more.as_object().into_iter().flatten() {
        object[name] = value.clone();
    }
}

async fn supervisor_pods(cluster: &Cluster, id: &str) -> Result<Vec<PodFacts>, Error> {
    let params = ListParams::default().labels(&format!("{LABEL}={id}"));
    cluster.list_all(params, |pod: Pod| Some(PodFacts::from(pod))).await
}

async fn reason_for_waiting(cluster: &Cluster, job: &Job, pod: Option<&PodFacts>) -> Option<String> {
    if let Some(pod) = pod {
        let (_, detail) = blocker_and_detail(pod);
        return if detail.is_empty() { last_warning(cluster, pod.metadata.uid.as_ref()?).await } else { Some(detail) };
    }
    let uid = job.metadata.uid.as_ref()?;
    if !is_suspended(job) {
        return last_warning(cluster, uid).await;
    }
    let mut reason = match job.metadata.labels.as_ref().and_then(|labels| labels.get(QUEUE_LABEL)) {
        Some(queue) => format!("its Job is suspended until Kueue admits it to the queue {queue}"),
        None => "its Job is suspended, as Kueue does with a Job that is in no queue".to_owned(),
    };
    if let Some(delay) = Workload::of_job(cluster, uid).await.and_then(|workload| workload.delay()) {
        reason += &format!(" ({})", delay.detail);
    }
    Some(reason)
}

/// Whether the Job counts the end of its pod, which it does for a pod with its finalizer.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Tracking {
    On,
    Off,
}

/// A Job waits twice as long after each pod that it has lost, up to ten minutes, and the gang would be on its own
/// meanwhile. A pod that it does not track is replaced at once. So a supervisor is untracked while it works, and tracked
/// again for its success. Should either step fail, its replacement is only late, or finds the run finished.
pub(super) async fn set_tracking(cluster: &Cluster, id: &str, tracking: Tracking) {
    const FINALIZER: &str = "batch.kubernetes.io/job-tracking";
    let patch = Patch::Strategic(match tracking {
        Tracking::On => json!({"metadata": {"finalizers": [FINALIZER]}}),
        Tracking::Off => json!({"metadata": {"$deleteFromPrimitiveList/finalizers": [FINALIZER]}}),
    });
    let api = cluster.api::<Pod>();
    let params = PatchParams::default();
    for pod in supervisor_pods(cluster, id).await.unwrap_or_default() {
        if let Some(name) = pod.metadata.name.as_ref().filter(|_| !pod.is_deleted() && !pod.has_final_phase()) {
            _ = cluster.call("update the supervisor's Pod", || api.patch(name, &params, &patch)).await;
        }
    }
}

/// The objects that a dry run can judge. A RoleBinding is refused for as long as its Role does not exist.
pub(super) fn samples(run: &Run, namespace: &str, image: &SupervisorImage) -> Vec<Value> {
    Supervisor::of_run(run, image, rules(run, false))
        .objects(namespace)
        .into_iter()
        .filter(|object| object["kind"] != "RoleBinding")
        .collect()
}

pub(super) fn rule(group: &str, resource: &str, verbs: &[&str]) -> Value {
    json!({"apiGroups": [group], "resources": [resource], "verbs": verbs})
}

pub(super) fn rules(run: &Run, may_read_workloads: bool) -> Vec<Value> {
    let mut own_record = rule("", "configmaps", &["get", "list", "watch", "patch"]);
    own_record["resourceNames"] = json!([run.name]);
    let mut rules = vec![
        own_record,
        rule("", "pods", &["create", "get", "list", "watch", "patch", "delete"]),
        rule("", "pods/log", &["get"]),
        rule("", "events", &["list"]),
        rule("", "services", &["create", "delete"]),
        rule("", "configmaps", &["create", "delete"]),
    ];
    let policy = &run.gang().policy;
    if policy.framework == Framework::Mpi {
        rules.push(rule("", "secrets", &["create", "delete"]));
    }
    if let Some(name) = passed_variables::secret_name(run) {
        let mut own_secret = rule("", "secrets", &["delete"]);
        own_secret["resourceNames"] = json!([name]);
        rules.push(own_secret);
    }
    if let Some(gang) = &policy.gang {
        let group = api_group(gang.scheduler);
        rules.push(match gang.scheduler {
            Scheduler::Volcano | Scheduler::Coscheduling => rule(group, "podgroups", &["create", "delete"]),
            Scheduler::Kueue if may_read_workloads => rule(group, "workloads", &["get", "delete"]),
            Scheduler::Kueue => rule(group, "workloads", &["delete"]),
        });
    }
    rules
}
