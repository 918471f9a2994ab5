//! Volcano, coscheduling and Kueue, which place all of a gang's pods or none. Each attempt is a group of its own.

use std::collections::{BTreeMap, HashSet};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIGroup;
use kube::api::DeleteParams;
use podwright_spec::{Scheduler, parse_quantity};
use serde_json::{Value, json};

use super::api::Cluster;
use super::objects::{self, GROUP};
use super::placement::{ResourceRequest, requests, scheduling_spec};
use crate::error::Error;
use crate::plan::{Gang, Shape};
use crate::record::Run;

/// The most pod shapes in a group: in Kueue 0.19, and in releases before 0.18.
const KUEUE_SHAPES: usize = 18;
const OLD_KUEUE_SHAPES: usize = 8;

pub(super) fn api_group(scheduler: Scheduler) -> &'static str {
    match scheduler {
        Scheduler::Volcano => "scheduling.volcano.sh",
        Scheduler::Coscheduling => "scheduling.x-k8s.io",
        Scheduler::Kueue => "kueue.x-k8s.io",
    }
}

fn scheduler(run: &Run) -> Option<Scheduler> {
    run.gang().policy.gang.as_ref().map(|gang| gang.scheduler)
}

pub(super) fn is_kueue(run: &Run) -> bool {
    scheduler(run) == Some(Scheduler::Kueue)
}

pub(super) fn pod_group(run: &Run, attempt: u32) -> Option<Value> {
    let gang = run.gang().policy.gang.as_ref()?;
    let version = match gang.scheduler {
        Scheduler::Volcano => "v1beta1",
        Scheduler::Coscheduling => "v1alpha1",
        Scheduler::Kueue => return None,
    };
    let mut spec = json!({"minMember": run.gang().ranks.len()});
    if let Some(queue) = &gang.queue {
        spec["queue"] = json!(queue);
    }
    if gang.scheduler == Scheduler::Volcano {
        // Volcano queues and preempts whole groups, by these and not by what their pods say.
        if let Some(class) = &run.gang().policy.priority_class {
            spec["priorityClassName"] = json!(class);
        }
        let resources = total_requests(run.gang());
        if !resources.is_empty() {
            spec["minResources"] = json!(resources);
        }
    }
    let api_version = format!("{}/{version}", api_group(gang.scheduler));
    Some(objects::object(run, &api_version, "PodGroup", &run.object_name(attempt, GROUP), json!({"spec": spec})))
}

fn total_requests(gang: &Gang) -> BTreeMap<String, String> {
    let of_shape: Vec<Vec<ResourceRequest>> =
        gang.shapes.iter().map(|shape| requests(&scheduling_spec(shape))).collect();
    let mut thousandths: BTreeMap<&str, u128> = BTreeMap::new();
    for request in gang.ranks.iter().flat_map(|rank| &of_shape[rank.shape]) {
        let amount = parse_quantity(&request.quantity).unwrap_or(0.0);
        let total = thousandths.entry(&request.resource).or_default();
        *total = total.saturating_add((amount * 1000.0).round() as u128);
    }
    let mut totals = BTreeMap::new();
    for (resource, total) in thousandths {
        let quantity = if total % 1000 == 0 { (total / 1000).to_string() } else { format!("{total}m") };
        totals.insert(resource.to_owned(), quantity);
    }
    totals
}

pub(super) fn pod_fragment(run: &Run, attempt: u32) -> Value {
    let Some(gang) = &run.gang().policy.gang else { return json!({}) };
    let group = run.object_name(attempt, GROUP);
    let (metadata, usual_name) = match gang.scheduler {
        Scheduler::Volcano => (json!({"annotations": {"scheduling.k8s.io/group-name": group}}), Some("volcano")),
        Scheduler::Coscheduling => {
            (json!({"labels": {"scheduling.x-k8s.io/pod-group": group}}), Some("scheduler-plugins-scheduler"))
        }
        Scheduler::Kueue => {
            let labels = json!({"kueue.x-k8s.io/queue-name": gang.queue, "kueue.x-k8s.io/pod-group-name": group});
            // Otherwise Kueue holds the quota for replacements, which never come.
            let annotations = json!({
                "kueue.x-k8s.io/pod-group-total-count": run.gang().ranks.len().to_string(),
                "kueue.x-k8s.io/retriable-in-group": "false",
            });
            (json!({"labels": labels, "annotations": annotations}), None)
        }
    };
    json!({"metadata": metadata, "spec": {"schedulerName": gang.scheduler_name.as_deref().or(usual_name)}})
}

/// Refuses a gang that no Kueue takes, and warns of one that older releases do not.
pub(super) fn check_shapes(run: &Run) -> Result<Option<String>, Error> {
    if !is_kueue(run) {
        return Ok(None);
    }
    let mut shapes = HashSet::new();
    for rank in &run.gang().ranks {
        let Shape { settings, payload } = &run.gang().shapes[rank.shape];
        let placement = json!([rank.node, payload.architecture(), settings.node_selector, settings.tolerations]);
        shapes.insert(json!([placement, settings.resources, settings.pod]).to_string());
    }
    let count = shapes.len();
    let fact = format!("job {} has {count} pod shapes", run.plan.declared_name());
    if count > KUEUE_SHAPES {
        let hint =
            "ranks that differ in node, resources, selectors or tolerations each make a shape: use fewer, or Volcano";
        return Err(Error::misuse(format!("{fact}, and Kueue takes at most {KUEUE_SHAPES}"), hint));
    }
    Ok((count > OLD_KUEUE_SHAPES)
        .then(|| format!("{fact}; Kueue takes 10 in release 0.18, and {OLD_KUEUE_SHAPES} before it")))
}

/// The group's preferred version, if the cluster has the group.
pub(super) async fn served_version(cluster: &Cluster, scheduler: Scheduler) -> Result<Option<String>, Error> {
    let path = format!("/apis/{}", api_group(scheduler));
    let group: Option<APIGroup> = cluster.get_path("look for the gang scheduler", &path).await?;
    Ok(group.and_then(|group| Some(group.preferred_version?.group_version)))
}

pub(super) async fn check_installed(cluster: &Cluster, run: &Run) -> Result<(), Error> {
    match scheduler(run) {
        Some(scheduler) if served_version(cluster, scheduler).await?.is_none() => {
            let message = format!(
                "job {} asks for {scheduler}, which is not installed: the cluster has no {}",
                run.plan.job,
                api_group(scheduler)
            );
            Err(Error::new(message, "install it, or remove the job's `gang`"))
        }
        _ => Ok(()),
    }
}

/// Kueue's finalizer holds deleted pods until their Workload is deleted.
pub(super) async fn release_deleted_pods(cluster: &Cluster, run: &Run, attempt: u32) -> Result<(), Error> {
    if is_kueue(run)
        && let Some(version) = served_version(cluster, Scheduler::Kueue).await?
    {
        cluster.delete(&version, "Workload", &run.object_name(attempt, GROUP), &DeleteParams::default()).await?;
    }
    Ok(())
}
