//! Reads a rank's state from its Pod. It is judged by its `main` container, since sidecars may outlive that.

use std::time::Duration;

use k8s_openapi::api::core::v1::{ContainerStatus, Pod, PodCondition, PodStatus};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::pod::MAIN;
use crate::backend::{GRACE, Hope, RankId, RankState, STARTING, Seen};
use crate::record::{Fault, Millis};

/// Setting this deadline stops a pod and keeps its log, which deleting it would not.
pub(super) const STOP_DEADLINE: i64 = 1;

#[derive(Clone)]
pub(super) struct RankPod {
    pub seen: Seen,
    pub uid: Option<String>,
}

fn millis(time: &Time) -> Millis {
    time.0.as_millisecond().try_into().unwrap_or(0)
}

fn condition<'a>(status: &'a PodStatus, kind: &str, value: &str) -> Option<&'a PodCondition> {
    status.conditions.iter().flatten().find(|condition| condition.type_ == kind && condition.status == value)
}

fn text(reason: Option<&String>, message: Option<&String>) -> String {
    [reason, message].into_iter().flatten().filter(|part| !part.is_empty()).cloned().collect::<Vec<_>>().join(": ")
}

pub(super) fn read(pod: Pod) -> Option<RankPod> {
    let label = |name: &str| pod.metadata.labels.as_ref()?.get(name);
    let id = RankId {
        attempt: label("podwright.io/attempt")?.parse().ok()?,
        rank: label("podwright.io/rank")?.parse().ok()?,
    };
    let (spec, status) = (pod.spec.as_ref()?, pod.status.clone().unwrap_or_default());
    let containers = || status.container_statuses.iter().chain(&status.init_container_statuses).flatten();
    let main = containers().find(|container| container.name == MAIN).and_then(|main| main.state.as_ref());
    let exit = main
        .and_then(|state| state.terminated.as_ref())
        .filter(|exit| exit.reason.as_deref() != Some("ContainerStatusUnknown"));
    let ended = exit.and_then(|exit| exit.finished_at.as_ref()).map(millis);
    let is_over = matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"));
    let is_running =
        |container: &ContainerStatus| container.state.as_ref().is_some_and(|state| state.running.is_some());
    let is_deleted = pod.metadata.deletion_timestamp.is_some();
    // Only a finalizer keeps such a pod in sight.
    let is_given_up = is_deleted && (spec.node_name.is_none() || pod.metadata.deletion_grace_period_seconds == Some(0));

    // A rank that is ended from outside may exit with 0, so that counts only if it came first.
    let outside = interference(&pod, &status).filter(|(_, since, _)| ended.is_none_or(|ended| ended >= *since));
    let (state, detail) = match (outside, exit) {
        (Some((fault, _, detail)), _) => (RankState::Failed(fault), detail),
        (_, Some(exit)) => match exit.reason.as_deref() {
            _ if exit.exit_code == 0 => (RankState::Succeeded, String::new()),
            Some("OOMKilled") => (RankState::Failed(Fault::OutOfMemory), String::new()),
            Some("StartError" | "ContainerCannotRun") => {
                (RankState::Failed(Fault::CannotStart), text(None, exit.message.as_ref()))
            }
            _ => (RankState::Failed(Fault::Exit), String::new()),
        },
        _ if is_over => ended_without_main(&status),
        // When a node goes silent its pods are marked not ready, while all that the node itself said stays as it was.
        _ if condition(&status, "Ready", "False").is_some()
            && condition(&status, "ContainersReady", "True").is_some()
            && spec.readiness_gates.is_none() =>
        {
            (RankState::Unreachable, String::new())
        }
        _ if main.is_some_and(|state| state.running.is_some()) => (RankState::Running, String::new()),
        _ => waiting(&status, spec.node_name.is_some()),
    };
    let grace =
        spec.termination_grace_period_seconds.map_or(GRACE, |seconds| Duration::from_secs(seconds.unsigned_abs()));
    let seen = Seen {
        detail,
        node: spec.node_name.clone(),
        exit_code: exit.map(|exit| exit.exit_code),
        ended,
        alive: !is_given_up && (containers().any(is_running) || !(is_over || exit.is_some())),
        stopping: (is_deleted || spec.active_deadline_seconds == Some(STOP_DEADLINE)).then_some(grace),
        ..Seen::new(id, state)
    };
    Some(RankPod { seen, uid: pod.metadata.uid })
}

/// What ended the pod from outside, and from when.
fn interference(pod: &Pod, status: &PodStatus) -> Option<(Fault, Millis, String)> {
    if let Some(disruption) = condition(status, "DisruptionTarget", "True") {
        let since = disruption.last_transition_time.as_ref().map_or(0, millis);
        // The kubelet adds this condition only after it has killed the pod.
        let since = if disruption.reason.as_deref() == Some("TerminationByKubelet") { 0 } else { since };
        let fault =
            if disruption.reason.as_deref() == Some("DeletionByPodGC") { Fault::NodeLost } else { Fault::Evicted };
        return Some((fault, since, text(disruption.reason.as_ref(), disruption.message.as_ref())));
    }
    if let Some(deadline) = &pod.metadata.deletion_timestamp {
        let grace = pod.metadata.deletion_grace_period_seconds.unwrap_or(0).unsigned_abs();
        // The kubelet shortens the grace once the containers have ended, so the time asked for is the pod's own.
        let asked = grace.max(pod.spec.as_ref()?.termination_grace_period_seconds.unwrap_or(0).unsigned_abs());
        return Some((Fault::Deleted, millis(deadline).saturating_sub(asked * 1000), String::new()));
    }
    let deadline = pod.spec.as_ref()?.active_deadline_seconds?.unsigned_abs();
    let since = millis(status.start_time.as_ref()?) + deadline * 1000;
    let main = status.container_statuses.iter().flatten().find(|container| container.name == MAIN);
    let has_ended = main.and_then(|main| main.state.as_ref()).is_some_and(|state| state.terminated.is_some());
    (has_ended || status.reason.as_deref() == Some("DeadlineExceeded")).then_some((
        Fault::Timeout,
        since,
        String::new(),
    ))
}

/// The node turned the pod away, or one of its init containers failed.
fn ended_without_main(status: &PodStatus) -> (RankState, String) {
    let has_failed = |container: &&ContainerStatus| {
        container.state.as_ref().and_then(|state| state.terminated.as_ref()).is_some_and(|exit| exit.exit_code != 0)
    };
    match status.init_container_statuses.iter().flatten().find(has_failed) {
        Some(container) => (RankState::Failed(Fault::Exit), format!("its init container {} failed", container.name)),
        None => (RankState::Failed(Fault::Evicted), text(status.reason.as_ref(), status.message.as_ref())),
    }
}

fn waiting(status: &PodStatus, is_placed: bool) -> (RankState, String) {
    let containers = status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
    for wait in containers.filter_map(|container| container.state.as_ref()?.waiting.as_ref()) {
        let hope = match wait.reason.as_deref() {
            Some("InvalidImageName" | "ErrImageNeverPull") => Hope::None,
            Some(
                "ErrImagePull"
                | "ImagePullBackOff"
                | "CreateContainerConfigError"
                | "CreateContainerError"
                | "ImageInspectError",
            ) => Hope::Slim,
            _ => continue,
        };
        return (RankState::Waiting(hope), text(wait.reason.as_ref(), wait.message.as_ref()));
    }
    match condition(status, "PodScheduled", "False") {
        _ if is_placed => (RankState::Waiting(Hope::Good), STARTING.to_owned()),
        Some(unplaced) => {
            let detail = text(unplaced.reason.as_ref(), unplaced.message.as_ref());
            let lacks_claim = detail.contains("persistentvolumeclaim") && detail.contains("not found");
            // What follows is the scheduler's account of why it evicted no one.
            let detail =
                detail.split(" preemption:").next().unwrap_or_default().replace(" no new claims to deallocate,", "");
            (RankState::Waiting(if lacks_claim { Hope::Slim } else { Hope::Good }), detail)
        }
        None => (RankState::Waiting(Hope::Good), String::new()),
    }
}
