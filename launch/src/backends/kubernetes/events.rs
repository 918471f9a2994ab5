//! What only a pod's events tell: why it has not started although it has a node, and that its kubelet evicted it.

use std::collections::{HashMap, HashSet};

use k8s_openapi::api::core::v1::Event;
use kube::api::ListParams;

use super::api::Cluster;
use super::interruption::Interruption;
use super::pod_facts::millis;
use super::server_messages::mount_blocker;
use crate::error::Error;
use crate::rank::{Blocker, Millis, RankState, RankStatus};

/// What a pending rank waits for, as something other than its pod tells it.
#[derive(Clone)]
pub(super) struct Delay {
    pub blocker: Blocker,
    pub detail: String,
}

impl Delay {
    pub(super) fn apply_to(&self, rank: &mut RankStatus) {
        rank.state = RankState::Pending(self.blocker);
        rank.detail = self.detail.clone();
    }

    /// Whether an event is later news than the pod's status. That still shows a failed pull while its retry downloads.
    pub(super) fn supersedes(&self, state: RankState) -> bool {
        match state {
            RankState::Pending(Blocker::Starting) => self.blocker != Blocker::ImagePull,
            RankState::Pending(Blocker::ImagePull) => self.blocker == Blocker::Pulling,
            _ => false,
        }
    }
}

pub(super) fn can_explain(state: RankState) -> bool {
    matches!(state, RankState::Pending(Blocker::Starting | Blocker::ImagePull))
}

/// Times are whole seconds. Within one, events are taken to have come in the order of a pod's start.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Step {
    Mount,
    Sandbox,
    Pull,
    PullSucceeded,
    PullFailed,
}

struct PodEvent {
    uid: String,
    time: Millis,
    step: Step,
    delay: Delay,
}

fn read(event: Event) -> Option<PodEvent> {
    let detail = event.message?;
    let (step, blocker) = match event.reason?.as_str() {
        "FailedMount" | "FailedAttachVolume" | "FailedMapVolume" => (Step::Mount, mount_blocker(&detail)),
        "FailedCreatePodSandBox" | "FailedCreatePodContainer" | "FailedPrepareDynamicResources" | "NetworkNotReady" => {
            (Step::Sandbox, Blocker::Setup)
        }
        "Pulling" => (Step::Pull, Blocker::Pulling),
        "Pulled" => (Step::PullSucceeded, Blocker::Starting),
        "Failed" => (Step::PullFailed, Blocker::ImagePull),
        _ => return None,
    };
    let detail = if step == Step::PullSucceeded { String::new() } else { detail };
    let time = event.last_timestamp.as_ref().map_or(0, millis);
    Some(PodEvent { uid: event.involved_object.uid?, time, step, delay: Delay { blocker, detail } })
}

fn latest_of_each_pod(mut events: Vec<PodEvent>) -> HashMap<String, Delay> {
    events.sort_by_key(|event| (event.time, event.step));
    events.into_iter().map(|event| (event.uid, event.delay)).collect()
}

/// By the pod's UID. An account that may not read events only learns less.
pub(super) async fn delays(cluster: &Cluster, uids: &HashSet<String>) -> HashMap<String, Delay> {
    let mut events = Vec::new();
    // Later steps are read later, so that one which happens meanwhile is not missed.
    for selector in ["reason=Pulling", "reason=Pulled", "type=Warning"] {
        let params = ListParams::default().fields(&format!("involvedObject.kind=Pod,{selector}"));
        match cluster.list_all(params, |event| read(event).filter(|event| uids.contains(&event.uid))).await {
            Ok(listed) => events.extend(listed),
            Err(_) => return HashMap::new(),
        }
    }
    latest_of_each_pod(events)
}

/// The evictions by kubelets, by the pod's UID.
pub(super) async fn evictions(cluster: &Cluster) -> Result<HashMap<String, Interruption>, Error> {
    let params = ListParams::default().fields("involvedObject.kind=Pod,reason=Evicted");
    let read = |event: Event| {
        let time = millis(event.first_timestamp.as_ref()?);
        Some((event.involved_object.uid?, Interruption::of_eviction(event.message?, time)))
    };
    match cluster.list_all(params, read).await {
        Err(error) if error.is_transient() => Err(error),
        listed => Ok(listed.unwrap_or_default().into_iter().collect()),
    }
}

/// The message of an object's latest warning.
pub(super) async fn last_warning(cluster: &Cluster, uid: &str) -> Option<String> {
    let params = ListParams::default().fields(&format!("involvedObject.uid={uid},type=Warning"));
    let warnings = cluster.list_all(params, |event: Event| Some(event)).await.ok()?;
    warnings.into_iter().max_by_key(|event| event.last_timestamp.as_ref().map(millis))?.message
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn latest(events: &[(&str, u32)]) -> Blocker {
        let mut read_events = Vec::new();
        for (reason, second) in events {
            let time = format!("2024-01-01T00:00:{second:02}Z");
            let event = json!({"metadata": {}, "involvedObject": {"uid": "u"}, "reason": reason, "message": "", "lastTimestamp": time});
            read_events.extend(read(serde_json::from_value(event).unwrap()));
        }
        latest_of_each_pod(read_events)["u"].blocker
    }

    #[test]
    fn a_pull_is_under_way_only_until_its_result() {
        assert_eq!(latest(&[("Pulling", 20), ("Failed", 5)]), Blocker::Pulling);
        assert_eq!(latest(&[("Failed", 20), ("Pulling", 20)]), Blocker::ImagePull);
        assert_eq!(latest(&[("Pulled", 9), ("Pulling", 9), ("FailedMount", 9)]), Blocker::Starting);
        assert_eq!(latest(&[("FailedAttachVolume", 3), ("FailedScheduling", 4)]), Blocker::VolumeMount);
    }
}
