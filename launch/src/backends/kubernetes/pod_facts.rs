//! What a Pod's fields say. A rank is judged by its `main` container, since sidecars may outlive that.

use std::time::Duration;

use k8s_openapi::api::core::v1::{
    ContainerState, ContainerStateTerminated, ContainerStatus, Pod, PodCondition, PodSpec, PodStatus,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use podwright_spec::DEFAULT_STOP_GRACE_SECONDS;

use super::objects::MAIN_CONTAINER;
use crate::rank::Millis;

/// Setting this deadline stops a pod and keeps its log, which deleting it would not.
pub(super) const STOP_DEADLINE: i64 = 1;

pub(super) struct PodFacts {
    pub metadata: ObjectMeta,
    pub spec: PodSpec,
    pub status: PodStatus,
}

pub(super) fn millis(time: &Time) -> Millis {
    time.0.as_millisecond().try_into().unwrap_or(0)
}

pub(super) fn detail(reason: &Option<String>, message: &Option<String>) -> String {
    let parts: Vec<&str> = reason.iter().chain(message).map(String::as_str).filter(|part| !part.is_empty()).collect();
    parts.join(": ")
}

pub(super) fn end_of(container: &ContainerStatus) -> Option<&ContainerStateTerminated> {
    container.state.as_ref()?.terminated.as_ref()
}

fn is_running(container: &ContainerStatus) -> bool {
    container.state.as_ref().is_some_and(|state| state.running.is_some())
}

/// The node found the container gone, as after a reboot, and made up its exit code.
fn is_unobserved(end: &ContainerStateTerminated) -> bool {
    matches!(end.reason.as_deref(), Some("ContainerStatusUnknown" | "Unknown"))
}

impl From<Pod> for PodFacts {
    fn from(pod: Pod) -> Self {
        Self { metadata: pod.metadata, spec: pod.spec.unwrap_or_default(), status: pod.status.unwrap_or_default() }
    }
}

impl PodFacts {
    pub(super) fn label(&self, key: &str) -> Option<&str> {
        self.metadata.labels.as_ref()?.get(key).map(String::as_str)
    }

    pub(super) fn annotation(&self, key: &str) -> Option<&str> {
        self.metadata.annotations.as_ref()?.get(key).map(String::as_str)
    }

    pub(super) fn condition(&self, kind: &str, value: &str) -> Option<&PodCondition> {
        self.status.conditions.iter().flatten().find(|condition| condition.type_ == kind && condition.status == value)
    }

    pub(super) fn gates(&self) -> Vec<String> {
        self.spec.scheduling_gates.iter().flatten().map(|gate| gate.name.clone()).collect()
    }

    /// Init containers first.
    pub(super) fn containers(&self) -> impl Iterator<Item = &ContainerStatus> {
        self.status.init_container_statuses.iter().chain(&self.status.container_statuses).flatten()
    }

    pub(super) fn main(&self) -> Option<&ContainerState> {
        self.containers().find(|container| container.name == MAIN_CONTAINER)?.state.as_ref()
    }

    pub(super) fn is_main_running(&self) -> bool {
        self.main().is_some_and(|state| state.running.is_some())
    }

    pub(super) fn has_main_run(&self) -> bool {
        self.is_main_running() || self.exit().is_some()
    }

    pub(super) fn has_anything_run(&self) -> bool {
        self.containers().any(|it| is_running(it) || end_of(it).is_some() || it.restart_count > 0)
    }

    pub(super) fn exit(&self) -> Option<&ContainerStateTerminated> {
        self.main()?.terminated.as_ref().filter(|end| !is_unobserved(end))
    }

    pub(super) fn ended_at(&self) -> Option<Millis> {
        self.exit()?.finished_at.as_ref().map(millis)
    }

    /// The init container that `main` waits for, or that failed. One that has not run yet is none.
    pub(super) fn blocking_init_container(&self) -> Option<&ContainerStatus> {
        if self.has_main_run() {
            return None;
        }
        for container in self.status.init_container_statuses.iter().flatten() {
            let mut specs = self.spec.init_containers.iter().flatten();
            let is_sidecar = specs.any(|spec| spec.name == container.name && spec.restart_policy.is_some());
            let has_failed = end_of(container).is_some_and(|end| end.exit_code != 0 && !is_unobserved(end));
            let is_blocking = if is_sidecar {
                // A sidecar is killed when its pod ends, whatever the cause.
                let has_run = is_running(container) || has_failed || container.restart_count > 0;
                has_run && container.started != Some(true) && !self.has_final_phase()
            } else {
                has_failed || is_running(container)
            };
            if is_blocking {
                return Some(container);
            }
        }
        None
    }

    pub(super) fn has_final_phase(&self) -> bool {
        matches!(self.status.phase.as_deref(), Some("Succeeded" | "Failed"))
    }

    /// The pod's sandbox is still up at the first report of a container that ended by itself.
    pub(super) fn may_have_been_killed(&self) -> bool {
        self.exit().is_some() && self.condition("PodReadyToStartContainers", "True").is_none()
    }

    /// A kubelet that kills a pod may report the containers' ends a moment before it gives its reason.
    pub(super) fn awaits_kubelets_reason(&self) -> bool {
        self.exit().is_some()
            && !self.has_final_phase()
            && self.condition("PodReadyToStartContainers", "False").is_some()
    }

    pub(super) fn is_deleted(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    pub(super) fn is_alive(&self) -> bool {
        // Only a finalizer keeps such a pod in sight.
        let is_deleted_at_once =
            self.spec.node_name.is_none() || self.metadata.deletion_grace_period_seconds == Some(0);
        if self.is_deleted() && is_deleted_at_once {
            return false;
        }
        self.containers().any(is_running) || !(self.has_final_phase() || self.exit().is_some())
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.is_deleted() || self.spec.active_deadline_seconds == Some(STOP_DEADLINE)
    }

    pub(super) fn grace_period(&self) -> Duration {
        let seconds = self.spec.termination_grace_period_seconds;
        Duration::from_secs(seconds.map_or(DEFAULT_STOP_GRACE_SECONDS, i64::unsigned_abs))
    }

    /// When a node goes silent its pods are marked not ready, while all that the node itself said stays as it was.
    pub(super) fn is_node_silent(&self) -> bool {
        self.condition("Ready", "False").is_some()
            && self.condition("ContainersReady", "True").is_some()
            && self.spec.readiness_gates.is_none()
    }

    /// The earliest moment at which a silent node may have been lost.
    pub(super) fn node_silent_since(&self) -> Option<Millis> {
        /// Kubernetes waits 50 s by default before it marks a node.
        const MARKED_WITHIN: Millis = 60_000;
        let marked = self.condition("Ready", "False")?.last_transition_time.as_ref()?;
        self.is_node_silent().then(|| millis(marked).saturating_sub(MARKED_WITHIN))
    }
}
