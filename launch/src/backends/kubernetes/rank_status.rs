//! Reads a rank's status from its Pod. It is judged by its `main` container, since sidecars may outlive that.

use std::time::Duration;

use k8s_openapi::api::core::v1::{
    ContainerState, ContainerStateTerminated, ContainerStatus, Pod, PodCondition, PodSpec, PodStatus,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};

use super::objects::MAIN_CONTAINER;
use super::server_messages::{scheduling_blocker, shorten_scheduling_message};
use crate::rank::{Blocker, Fault, Millis, RankId, RankState, RankStatus};

/// Setting this deadline stops a pod and keeps its log, which deleting it would not.
pub(super) const STOP_DEADLINE: i64 = 1;

#[derive(Clone)]
pub(super) struct RankPod {
    pub status: RankStatus,
    pub uid: Option<String>,
}

/// What ended a pod from outside.
struct Interruption {
    fault: Fault,
    since: Millis,
    detail: String,
}

struct PodParts {
    metadata: ObjectMeta,
    spec: PodSpec,
    status: PodStatus,
}

fn millis(time: &Time) -> Millis {
    time.0.as_millisecond().try_into().unwrap_or(0)
}

fn detail(reason: &Option<String>, message: &Option<String>) -> String {
    let parts: Vec<&str> = reason.iter().chain(message).map(String::as_str).filter(|part| !part.is_empty()).collect();
    parts.join(": ")
}

/// `None` for a pod that is not a rank's.
pub(super) fn read(pod: Pod) -> Option<RankPod> {
    let labels = pod.metadata.labels.as_ref()?;
    let id = RankId {
        attempt: labels.get("podwright.io/attempt")?.parse().ok()?,
        rank: labels.get("podwright.io/rank")?.parse().ok()?,
        restart: labels.get("podwright.io/restart").map_or(Some(0), |count| count.parse().ok())?,
    };
    let pod = PodParts { metadata: pod.metadata, spec: pod.spec?, status: pod.status.unwrap_or_default() };
    let (state, detail) = pod.state_and_detail();
    let status = RankStatus {
        detail,
        node: pod.spec.node_name.clone(),
        exit_code: pod.exit().map(|exit| exit.exit_code),
        ended_at: pod.ended_at(),
        alive: pod.is_alive(),
        stopping: pod.is_stopping().then(|| pod.grace_period()),
        ..RankStatus::new(id, state)
    };
    Some(RankPod { status, uid: pod.metadata.uid })
}

impl PodParts {
    fn condition(&self, kind: &str, value: &str) -> Option<&PodCondition> {
        self.status.conditions.iter().flatten().find(|condition| condition.type_ == kind && condition.status == value)
    }

    /// Init containers first.
    fn containers(&self) -> impl Iterator<Item = &ContainerStatus> {
        self.status.init_container_statuses.iter().chain(&self.status.container_statuses).flatten()
    }

    fn main(&self) -> Option<&ContainerState> {
        self.containers().find(|container| container.name == MAIN_CONTAINER)?.state.as_ref()
    }

    fn exit(&self) -> Option<&ContainerStateTerminated> {
        self.main()?.terminated.as_ref().filter(|exit| exit.reason.as_deref() != Some("ContainerStatusUnknown"))
    }

    fn ended_at(&self) -> Option<Millis> {
        self.exit()?.finished_at.as_ref().map(millis)
    }

    fn has_final_phase(&self) -> bool {
        matches!(self.status.phase.as_deref(), Some("Succeeded" | "Failed"))
    }

    fn is_alive(&self) -> bool {
        // Only a finalizer keeps such a pod in sight.
        let is_deleted_at_once =
            self.spec.node_name.is_none() || self.metadata.deletion_grace_period_seconds == Some(0);
        if self.metadata.deletion_timestamp.is_some() && is_deleted_at_once {
            return false;
        }
        let is_running = |container: &ContainerStatus| container.state.as_ref().is_some_and(|it| it.running.is_some());
        self.containers().any(is_running) || !(self.has_final_phase() || self.exit().is_some())
    }

    fn is_stopping(&self) -> bool {
        self.metadata.deletion_timestamp.is_some() || self.spec.active_deadline_seconds == Some(STOP_DEADLINE)
    }

    fn grace_period(&self) -> Duration {
        let seconds = self.spec.termination_grace_period_seconds;
        Duration::from_secs(seconds.map_or(podwright_spec::DEFAULT_STOP_GRACE_SECONDS, i64::unsigned_abs))
    }

    /// When a node goes silent its pods are marked not ready, while all that the node itself said stays as it was.
    fn is_node_silent(&self) -> bool {
        self.condition("Ready", "False").is_some()
            && self.condition("ContainersReady", "True").is_some()
            && self.spec.readiness_gates.is_none()
    }

    fn state_and_detail(&self) -> (RankState, String) {
        // A rank that is ended from outside may exit with 0, so its exit counts only if it came first.
        if let Some(interruption) = self.interruption()
            && self.ended_at().is_none_or(|ended_at| ended_at >= interruption.since)
        {
            return (RankState::Failed(interruption.fault), interruption.detail);
        }
        if let Some(exit) = self.exit() {
            return match exit.reason.as_deref() {
                _ if exit.exit_code == 0 => (RankState::Succeeded, String::new()),
                Some("OOMKilled") => (RankState::Failed(Fault::OutOfMemory), String::new()),
                Some("StartError" | "ContainerCannotRun") => {
                    (RankState::Failed(Fault::CannotStart), detail(&None, &exit.message))
                }
                _ => (RankState::Failed(Fault::Exit), String::new()),
            };
        }
        if self.has_final_phase() {
            self.failure_before_main()
        } else if self.is_node_silent() {
            (RankState::Unreachable, String::new())
        } else if self.main().is_some_and(|state| state.running.is_some()) {
            (RankState::Running, String::new())
        } else {
            let (blocker, detail) = self.blocker_and_detail();
            (RankState::Pending(blocker), detail)
        }
    }

    fn interruption(&self) -> Option<Interruption> {
        if let Some(disruption) = self.condition("DisruptionTarget", "True") {
            let reason = disruption.reason.as_deref();
            let since = match reason {
                // The kubelet adds this condition only after it has killed the pod.
                Some("TerminationByKubelet") => 0,
                _ => disruption.last_transition_time.as_ref().map_or(0, millis),
            };
            let fault = if reason == Some("DeletionByPodGC") { Fault::NodeLost } else { Fault::Evicted };
            return Some(Interruption { fault, since, detail: detail(&disruption.reason, &disruption.message) });
        }
        if let Some(deadline) = &self.metadata.deletion_timestamp {
            // The kubelet shortens the grace period once the containers have ended, so the pod's own is the least.
            let current = self.metadata.deletion_grace_period_seconds.unwrap_or(0).unsigned_abs();
            let grace = current.max(self.spec.termination_grace_period_seconds.unwrap_or(0).unsigned_abs());
            let since = millis(deadline).saturating_sub(grace * 1000);
            return Some(Interruption { fault: Fault::Deleted, since, detail: String::new() });
        }
        let since = millis(self.status.start_time.as_ref()?) + self.spec.active_deadline_seconds?.unsigned_abs() * 1000;
        let has_ended = self.main().is_some_and(|state| state.terminated.is_some());
        let is_past_deadline = self.status.reason.as_deref() == Some("DeadlineExceeded");
        (has_ended || is_past_deadline).then_some(Interruption { fault: Fault::Timeout, since, detail: String::new() })
    }

    /// One of the pod's init containers failed, or its node turned it away.
    fn failure_before_main(&self) -> (RankState, String) {
        for container in self.status.init_container_statuses.iter().flatten() {
            let exit = container.state.as_ref().and_then(|state| state.terminated.as_ref());
            if exit.is_some_and(|exit| exit.exit_code != 0) {
                return (RankState::Failed(Fault::Exit), format!("its init container {} failed", container.name));
            }
        }
        (RankState::Failed(Fault::Evicted), detail(&self.status.reason, &self.status.message))
    }

    fn blocker_and_detail(&self) -> (Blocker, String) {
        for waiting in self.containers().filter_map(|container| container.state.as_ref()?.waiting.as_ref()) {
            let blocker = match waiting.reason.as_deref() {
                Some("InvalidImageName" | "ErrImageNeverPull") => Blocker::InvalidImage,
                Some("ErrImagePull" | "ImagePullBackOff" | "ImageInspectError") => Blocker::ImagePull,
                Some("CreateContainerConfigError" | "CreateContainerError") => Blocker::Configuration,
                _ => continue,
            };
            return (blocker, detail(&waiting.reason, &waiting.message));
        }
        if self.spec.node_name.is_some() {
            return (Blocker::Starting, String::new());
        }
        match self.condition("PodScheduled", "False") {
            Some(unscheduled) => {
                let message = detail(&unscheduled.reason, &unscheduled.message);
                (scheduling_blocker(&message), shorten_scheduling_message(&message))
            }
            None => (Blocker::Scheduling, String::new()),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn state(status: Value) -> RankState {
        let pod = json!({
            "metadata": {"labels": {"podwright.io/attempt": "1", "podwright.io/rank": "0"}},
            "spec": {"containers": [], "nodeName": "node"},
            "status": status,
        });
        read(serde_json::from_value(pod).unwrap()).unwrap().status.state
    }

    fn main_is(state: Value) -> Value {
        json!([{"name": "main", "image": "", "imageID": "", "ready": false, "restartCount": 0, "state": state}])
    }

    #[test]
    fn an_exit_with_0_is_a_success_only_if_it_came_before_an_eviction() {
        let exits_at = |time: &str| {
            state(json!({
                "conditions": [{"type": "DisruptionTarget", "status": "True", "lastTransitionTime": "2024-01-01T00:00:10Z"}],
                "containerStatuses": main_is(json!({"terminated": {"exitCode": 0, "finishedAt": time}})),
            }))
        };
        assert_eq!(exits_at("2024-01-01T00:00:09Z"), RankState::Succeeded);
        assert_eq!(exits_at("2024-01-01T00:00:11Z"), RankState::Failed(Fault::Evicted));
    }

    #[test]
    fn a_pending_rank_names_its_blocker() {
        for (reason, blocker) in [
            ("ContainerCreating", Blocker::Starting),
            ("ImagePullBackOff", Blocker::ImagePull),
            ("CreateContainerConfigError", Blocker::Configuration),
            ("InvalidImageName", Blocker::InvalidImage),
        ] {
            let status = json!({"containerStatuses": main_is(json!({"waiting": {"reason": reason}}))});
            assert_eq!(state(status), RankState::Pending(blocker));
        }
    }
}
