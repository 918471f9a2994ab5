//! What Kueue has to say. A pod that it holds shows only a gate: the reason is on the Workload.

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ListParams, PostParams};
use podwright_spec::Scheduler;
use serde_json::{Value, json};

use super::api::Cluster;
use super::events::Delay;
use super::gang_scheduler::served_version;
use super::objects::GROUP;
use super::pod_facts::PodFacts;
use super::server_messages::{Denial, denial, queue_blocker};
use crate::error::Error;
use crate::rank::Blocker;
use crate::record::Run;

pub(super) const GATE: &str = "kueue.x-k8s.io/admission";
pub(super) const QUEUE_LABEL: &str = "kueue.x-k8s.io/queue-name";
/// Its finalizer, and a label.
const MANAGED: &str = "kueue.x-k8s.io/managed";
const PRIORITY_LABEL: &str = "kueue.x-k8s.io/priority-class";

pub(super) const NOT_GATED: &str = "Kueue does not manage these pods, so they start without its quota and one by one; \
    its `pod` integration must be on, and must cover this namespace";

/// Whether Kueue's webhook has taken the pod.
pub(super) fn manages(pod: &Pod) -> bool {
    let pod = PodFacts::from(pod.clone());
    let has_finalizer = pod.metadata.finalizers.iter().flatten().any(|finalizer| finalizer == MANAGED);
    has_finalizer || pod.label(MANAGED).is_some() || pod.gates().iter().any(|gate| gate == GATE)
}

pub(super) fn is_suspended(job: &Job) -> bool {
    job.spec.as_ref().is_some_and(|spec| spec.suspend == Some(true))
}

/// Kueue takes every Job in a namespace that has a default queue, and no label exempts one. If a dry run shows that it
/// will take this supervisor's, the Job requests nothing: it then fits a full queue, and uses no quota that its gang needs.
/// `gang_queue` is for a Job that Kueue would suspend without giving it a queue.
pub(super) async fn fit_supervisor_to_queue(cluster: &Cluster, job: &mut Value, gang_queue: Option<&str>) {
    let Ok(typed) = serde_json::from_value::<Job>(job.clone()) else { return };
    let api = cluster.api::<Job>();
    let params = PostParams { dry_run: true, ..PostParams::default() };
    // The real call reports any fault.
    let Ok(as_stored) = cluster.call("create a Job", || api.create(&params, &typed)).await else { return };
    if !is_suspended(&as_stored) {
        return;
    }
    job["spec"]["template"]["spec"]["containers"][0]["resources"]["requests"] = json!({"cpu": "0", "memory": "0"});
    let has_queue = as_stored.metadata.labels.is_some_and(|labels| labels.contains_key(QUEUE_LABEL));
    if let Some(queue) = gang_queue.filter(|_| !has_queue) {
        job["metadata"]["labels"][QUEUE_LABEL] = json!(queue);
    }
}

/// Kept as JSON, since its version varies.
pub(super) struct Workload(Value);

impl Workload {
    pub(super) async fn of_attempt(cluster: &Cluster, run: &Run, attempt: u32) -> Result<Option<Self>, Error> {
        let name = run.object_name(attempt, GROUP);
        let Some(version) = served_version(cluster, Scheduler::Kueue).await? else { return Ok(None) };
        let path = format!("/apis/{version}/namespaces/{}/workloads/{name}", cluster.namespace);
        Ok(cluster.get_path("read Kueue's Workload", &path).await?.map(Self))
    }

    pub(super) async fn of_job(cluster: &Cluster, job_uid: &str) -> Option<Self> {
        let version = served_version(cluster, Scheduler::Kueue).await.ok()??;
        let params = ListParams::default().labels(&format!("kueue.x-k8s.io/job-uid={job_uid}"));
        let requests = kube::core::Request::new(format!("/apis/{version}/namespaces/{}/workloads", cluster.namespace));
        let path = requests.list(&params).ok()?.uri().to_string();
        let list: Value = cluster.get_path("list Kueue's Workloads", &path).await.ok()??;
        list["items"].get(0).cloned().map(Self)
    }

    fn false_condition(&self, kind: &str) -> Option<&Value> {
        let conditions = self.0["status"]["conditions"].as_array()?;
        conditions.iter().find(|condition| condition["type"] == kind && condition["status"] == "False")
    }

    /// Why it has not been admitted, if Kueue has said so yet.
    pub(super) fn delay(&self) -> Option<Delay> {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        if let Some(condition) = self.false_condition("QuotaReserved") {
            let message = text(&condition["message"]);
            return Some(Delay { blocker: queue_blocker(&message), detail: format!("Kueue: {message}") });
        }
        let check = self.0["status"]["admissionChecks"].as_array()?.iter().find(|check| check["state"] != "Ready")?;
        let detail = format!("Kueue: admission check {}: {}", text(&check["name"]), text(&check["message"]));
        Some(Delay { blocker: Blocker::Unschedulable, detail })
    }

    /// Only with `waitForPodsReady` does Kueue keep track of this.
    pub(super) fn has_unready_pods(&self) -> bool {
        self.false_condition("PodsReady").is_some()
    }
}

/// Under Kueue a job's `priorityClass` may name either of two kinds of object, and naming one that does not exist stops
/// the gang.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum PriorityKind {
    /// A PriorityClass. Kueue takes the gang's priority from its pods.
    Pod,
    /// Kueue's WorkloadPriorityClass.
    Workload,
    Both,
}

impl PriorityKind {
    /// Both kinds are outside the namespace, so the account may be unable to read them. A dry run always works.
    pub(super) async fn find(cluster: &Cluster, class: &str, pod: &Value) -> Result<Self, Error> {
        let has_pod_class = match cluster.dry_run_create(pod).await {
            Err(error) if error.is_transient() => return Err(error),
            Err(error) => denial(&error.message) != Denial::NoSuchPriorityClass,
            Ok(()) => true,
        };
        let Some(version) = served_version(cluster, Scheduler::Kueue).await? else { return Ok(Self::Pod) };
        let path = format!("/apis/{version}/workloadpriorityclasses/{class}");
        Ok(match cluster.get_path::<Value>("read a WorkloadPriorityClass", &path).await {
            Err(error) if error.is_transient() => return Err(error),
            Ok(Some(_)) if has_pod_class => Self::Both,
            Ok(Some(_)) | Err(_) if !has_pod_class => Self::Workload,
            _ => Self::Pod,
        })
    }

    /// Takes a pod that has the class as its `priorityClassName`. A label that the role sets stays.
    pub(super) fn apply(self, pod: &mut Value, class: &str) {
        if self != Self::Pod
            && let Some(labels) = pod.pointer_mut("/metadata/labels").and_then(Value::as_object_mut)
        {
            labels.entry(PRIORITY_LABEL).or_insert(class.into());
        }
        if self == Self::Workload
            && pod["spec"]["priorityClassName"] == class
            && let Some(spec) = pod["spec"].as_object_mut()
        {
            spec.remove("priorityClassName");
        }
    }
}
