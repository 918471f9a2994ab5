//! Reads a rank's status from its Pod, and from what was seen of that pod before.

use k8s_openapi::api::core::v1::{ContainerStatus, Pod};

use super::interruption::Interruption;
use super::objects::{LOG_START, RESTART_LABEL};
use super::pod_facts::{PodFacts, detail, end_of, millis};
use super::server_messages::{scheduling_blocker, shorten_scheduling_message};
use super::values::read_values;
use crate::rank::{Blocker, Fault, Millis, RankId, RankState, RankStatus};
use crate::values::{InvalidValues, Values};

#[derive(Clone)]
pub(crate) struct RankPod {
    /// As if nothing had interrupted it.
    own_status: RankStatus,
    interruption: Option<Interruption>,
    /// They count only once it has succeeded.
    values: Result<Values, InvalidValues>,
    /// A pod that exits with 0 when its kubelet evicts it can look like any success. Only an event tells them apart.
    pub has_unconfirmed_success: bool,
    pub uid: Option<String>,
    pub version: Option<String>,
    pub gates: Vec<String>,
    /// When `main` started.
    pub started: Option<Millis>,
    pub has_anything_run: bool,
    pub has_log_start: bool,
    pub is_deleted: bool,
    /// It no longer exists.
    pub is_gone: bool,
}

/// `None` for a pod that is not a rank's.
pub(super) fn read(pod: Pod) -> Option<RankPod> {
    let pod = PodFacts::from(pod);
    let id = RankId {
        attempt: pod.label("podwright.io/attempt")?.parse().ok()?,
        rank: pod.label("podwright.io/rank")?.parse().ok()?,
        restart: pod.label(RESTART_LABEL).map_or(Some(0), |count| count.parse().ok())?,
    };
    let (state, detail) = state_and_detail(&pod);
    let init_end = pod.blocking_init_container().and_then(end_of).filter(|_| pod.has_final_phase());
    let own_status = RankStatus {
        detail,
        node: pod.spec.node_name.clone(),
        exit_code: pod.exit().map(|exit| exit.exit_code),
        ended_at: pod.ended_at().or_else(|| init_end?.finished_at.as_ref().map(millis)),
        disrupted_at: pod.node_silent_since(),
        alive: pod.is_alive(),
        left_log: pod.is_main_running() || pod.main().is_some_and(|state| state.terminated.is_some()),
        stopping: pod.is_stopping().then(|| pod.grace_period()),
        ..RankStatus::new(id, state)
    };
    Some(RankPod {
        own_status,
        interruption: Interruption::of(&pod),
        values: read_values(&pod),
        has_unconfirmed_success: state == RankState::Succeeded && pod.may_have_been_killed(),
        gates: pod.gates(),
        started: pod.main().and_then(|state| state.running.as_ref()?.started_at.as_ref().map(millis)),
        has_anything_run: pod.has_anything_run(),
        has_log_start: pod.annotation(LOG_START).is_some(),
        is_deleted: pod.is_deleted(),
        is_gone: false,
        uid: pod.metadata.uid,
        version: pod.metadata.resource_version,
    })
}

impl RankPod {
    pub(super) fn id(&self) -> RankId {
        self.own_status.id
    }

    pub(super) fn node(&self) -> Option<&str> {
        self.own_status.node.as_deref()
    }

    pub(super) fn state(&self) -> RankState {
        self.cause().map_or(self.own_status.state, |cause| RankState::Failed(cause.fault))
    }

    pub(super) fn has_ended(&self) -> bool {
        matches!(self.state(), RankState::Succeeded | RankState::Failed(_))
    }

    pub(super) fn has_log(&self) -> bool {
        self.own_status.has_log()
    }

    pub(super) fn is_alive(&self) -> bool {
        self.own_status.alive && !self.is_gone
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.own_status.stopping.is_some()
    }

    pub(super) fn status(&self) -> RankStatus {
        let mut status = RankStatus { state: self.state(), alive: self.is_alive(), ..self.own_status.clone() };
        if let Some(cause) = self.cause() {
            status.detail = cause.detail.clone();
            status.disrupted_at = cause.began;
        } else if self.has_unconfirmed_success {
            status.state = RankState::Running;
        } else if status.state == RankState::Succeeded {
            status.take_values(|| self.values.clone());
        }
        status
    }

    pub(super) fn confirm_success(&mut self, eviction: Option<Interruption>) {
        self.has_unconfirmed_success = false;
        if self.cause().is_none() {
            self.interruption = eviction;
        }
    }

    fn cause(&self) -> Option<&Interruption> {
        self.interruption.as_ref().filter(|interruption| interruption.explains(self.own_status.ended_at))
    }

    /// Kubernetes' times are whole seconds from several clocks, and a deletion's is overwritten. So where an end and an
    /// interruption were seen one after the other, that order decides.
    pub(super) fn remember(&mut self, earlier: &Self) {
        if self.uid != earlier.uid {
            return;
        }
        self.is_gone |= earlier.is_gone;
        match earlier.cause() {
            None if earlier.has_ended() => {
                self.interruption = None;
                self.values = earlier.values.clone();
                self.has_unconfirmed_success = earlier.has_unconfirmed_success;
                self.own_status.state = earlier.own_status.state;
                self.own_status.detail = earlier.own_status.detail.clone();
                self.own_status.exit_code = earlier.own_status.exit_code;
                self.own_status.ended_at = earlier.own_status.ended_at;
            }
            None => {}
            Some(cause) => {
                let has_better_reason = cause.fault == Fault::Deleted
                    && self.interruption.as_ref().is_some_and(|later| later.fault != Fault::Deleted);
                if !has_better_reason {
                    self.interruption = Some(cause.clone());
                }
                // A program that saves and exits with 0 must never pass for one that finished its work.
                if self.own_status.state == RankState::Succeeded {
                    self.interruption = self.interruption.take().map(Interruption::before_any_end);
                }
            }
        }
    }
}

fn state_and_detail(pod: &PodFacts) -> (RankState, String) {
    if pod.awaits_kubelets_reason() {
        return (RankState::Running, String::new());
    }
    if let Some(exit) = pod.exit() {
        return match exit.reason.as_deref() {
            _ if exit.exit_code == 0 => (RankState::Succeeded, String::new()),
            Some("OOMKilled") => (RankState::Failed(Fault::OutOfMemory), String::new()),
            Some("StartError" | "ContainerCannotRun") => {
                (RankState::Failed(Fault::CannotStart), detail(&None, &exit.message))
            }
            _ => (RankState::Failed(Fault::Exit), String::new()),
        };
    }
    if pod.has_final_phase() {
        match pod.blocking_init_container() {
            Some(container) => (RankState::Failed(Fault::Exit), describe_init_container(container)),
            None => (RankState::Failed(Fault::Rejected), detail(&pod.status.reason, &pod.status.message)),
        }
    } else if pod.is_node_silent() {
        (RankState::Unreachable, String::new())
    } else if pod.is_main_running() {
        (RankState::Running, String::new())
    } else {
        let (blocker, detail) = blocker_and_detail(pod);
        (RankState::Pending(blocker), detail)
    }
}

fn describe_init_container(container: &ContainerStatus) -> String {
    let name = &container.name;
    let last_end = container.last_state.as_ref().and_then(|state| state.terminated.as_ref());
    match end_of(container).or(last_end) {
        None => format!("its init container {name} is running"),
        Some(end) if end.reason.as_deref() == Some("Error") => {
            format!("its init container {name} failed with code {}", end.exit_code)
        }
        Some(end) => format!("its init container {name} failed: {}", detail(&end.reason, &end.message)),
    }
}

/// For any pod that has not started.
pub(super) fn blocker_and_detail(pod: &PodFacts) -> (Blocker, String) {
    for waiting in pod.containers().filter_map(|container| container.state.as_ref()?.waiting.as_ref()) {
        let blocker = match waiting.reason.as_deref() {
            Some("InvalidImageName" | "ErrImageNeverPull") => Blocker::InvalidImage,
            Some("ErrImagePull" | "ImagePullBackOff" | "ImageInspectError" | "RegistryUnavailable") => {
                Blocker::ImagePull
            }
            Some("CreateContainerConfigError" | "CreateContainerError") => Blocker::Configuration,
            _ => continue,
        };
        return (blocker, detail(&waiting.reason, &waiting.message));
    }
    if let Some(container) = pod.blocking_init_container() {
        return (Blocker::Setup, describe_init_container(container));
    }
    if pod.spec.node_name.is_some() {
        return (Blocker::Starting, String::new());
    }
    let gates = pod.gates();
    if !gates.is_empty() {
        return (Blocker::Unschedulable, format!("held by the scheduling gate {}", gates.join(", ")));
    }
    match pod.condition("PodScheduled", "False") {
        // The condition stays after the last gate has gone, until the scheduler looks at the pod.
        Some(unscheduled) if unscheduled.reason.as_deref() != Some("SchedulingGated") => {
            let message = detail(&unscheduled.reason, &unscheduled.message);
            (scheduling_blocker(&message), shorten_scheduling_message(&message))
        }
        _ => (Blocker::Scheduling, String::new()),
    }
}

#[cfg(test)]
mod tests {
    use podwright_spec::merge_fragment;
    use serde_json::{Value, json};

    use super::*;

    fn time(second: u32) -> String {
        format!("2024-01-01T00:{:02}:{:02}Z", second / 60, second % 60)
    }

    fn pod(parts: &[Value]) -> RankPod {
        let mut pod = json!({
            "metadata": {"labels": {"podwright.io/attempt": "1", "podwright.io/rank": "0"}},
            "spec": {"containers": [], "nodeName": "node", "terminationGracePeriodSeconds": 30},
        });
        for part in parts {
            merge_fragment(&mut pod, part);
        }
        read(serde_json::from_value(pod).unwrap()).unwrap()
    }

    fn main_is(state: Value) -> Value {
        let main =
            json!({"name": "main", "image": "", "imageID": "", "ready": false, "restartCount": 0, "state": state});
        json!({"status": {"containerStatuses": [main]}})
    }

    fn exits(code: i32, second: u32) -> Value {
        main_is(json!({"terminated": {"exitCode": code, "finishedAt": time(second)}}))
    }

    fn condition(kind: &str, status: &str, reason: &str, second: u32) -> Value {
        let condition = json!({"type": kind, "status": status, "reason": reason, "lastTransitionTime": time(second)});
        json!({"status": {"conditions": [condition]}})
    }

    fn deleted(second: u32, grace: u32) -> Value {
        json!({"metadata": {"deletionTimestamp": time(second + grace), "deletionGracePeriodSeconds": grace}})
    }

    #[test]
    fn an_exit_with_any_code_is_the_ranks_own_only_if_it_came_before_the_disruption() {
        for (disruption, fault) in [
            (condition("DisruptionTarget", "True", "EvictionByEvictionAPI", 10), Fault::Evicted),
            (condition("DisruptionTarget", "True", "DeletionByTaintManager", 10), Fault::Evicted),
            (condition("DisruptionTarget", "True", "PreemptionByScheduler", 10), Fault::Preempted),
            (condition("DisruptionTarget", "True", "DeletionByPodGC", 10), Fault::NodeLost),
            (condition("TerminationTarget", "True", "WorkloadEvictedDueToPreempted", 10), Fault::Preempted),
            (condition("TerminationTarget", "True", "WorkloadEvictedDueToPodsReadyTimeout", 10), Fault::Evicted),
            (deleted(10, 30), Fault::Deleted),
            (deleted(10, 2), Fault::Deleted),
        ] {
            for code in [0, 1, 137, 143] {
                let state = |second| pod(&[disruption.clone(), exits(code, second)]).state();
                let own = if code == 0 { RankState::Succeeded } else { RankState::Failed(Fault::Exit) };
                assert_eq!([state(9), state(10)], [own, RankState::Failed(fault)], "{disruption} {code}");
            }
        }
    }

    #[test]
    fn a_crash_that_was_seen_first_stays_a_crash() {
        for later in [deleted(10, 0), deleted(25, 0), condition("DisruptionTarget", "True", "", 10)] {
            let mut both = pod(&[exits(7, 10), later]);
            both.remember(&pod(&[exits(7, 10)]));
            assert_eq!(both.state(), RankState::Failed(Fault::Exit));
        }
    }

    #[test]
    fn a_deletion_is_remembered_when_its_time_is_overwritten() {
        let mut last = pod(&[exits(0, 12), deleted(90, 0)]);
        last.remember(&pod(&[main_is(json!({"running": {}})), deleted(10, 30)]));
        assert_eq!(last.state(), RankState::Failed(Fault::Deleted));
    }

    #[test]
    fn an_exit_with_0_after_an_eviction_is_no_success_on_a_node_whose_clock_lags() {
        let evicted = condition("DisruptionTarget", "True", "EvictionByEvictionAPI", 50);
        let mut last = pod(&[exits(0, 12), evicted.clone()]);
        last.remember(&pod(&[main_is(json!({"running": {}})), evicted]));
        assert_eq!(last.state(), RankState::Failed(Fault::Evicted));
    }

    #[test]
    fn what_a_kubelet_does_is_a_disruption_unless_the_rank_passed_its_own_limit() {
        let failed =
            |reason: &str, message: &str| json!({"status": {"phase": "Failed", "reason": reason, "message": message}});
        let by_kubelet = condition("DisruptionTarget", "True", "TerminationByKubelet", 20);
        let own_limit = "Pod ephemeral local storage usage exceeds the total limit of containers 1Mi.";
        let unobserved = |reason: &str| main_is(json!({"terminated": {"exitCode": 255, "reason": reason}}));
        for (parts, fault) in [
            (vec![exits(0, 10), by_kubelet.clone(), failed("Evicted", "The node was low on memory")], Fault::Evicted),
            (vec![exits(1, 10), by_kubelet, failed("Terminated", "imminent node shutdown")], Fault::Evicted),
            (vec![exits(0, 10), failed("Evicted", own_limit)], Fault::StorageLimit),
            (vec![failed("Evicted", "Pod was rejected: The node had condition: [DiskPressure]")], Fault::Rejected),
            (vec![failed("UnexpectedAdmissionError", "no healthy devices")], Fault::Rejected),
            (vec![unobserved("Unknown")], Fault::NodeLost),
            (vec![unobserved("ContainerStatusUnknown")], Fault::NodeLost),
        ] {
            assert_eq!(pod(&parts).state(), RankState::Failed(fault), "{parts:?}");
        }
        let before_the_reason = pod(&[exits(0, 10), condition("PodReadyToStartContainers", "False", "", 10)]);
        assert_eq!(before_the_reason.state(), RankState::Running);
    }

    #[test]
    fn a_pending_rank_names_its_blocker() {
        for (reason, blocker) in [
            ("ContainerCreating", Blocker::Starting),
            ("ImagePullBackOff", Blocker::ImagePull),
            ("CreateContainerConfigError", Blocker::Configuration),
            ("InvalidImageName", Blocker::InvalidImage),
        ] {
            assert_eq!(pod(&[main_is(json!({"waiting": {"reason": reason}}))]).state(), RankState::Pending(blocker));
        }
    }
}
