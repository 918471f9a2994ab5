//! Finds what ended a pod from outside. A program may answer SIGTERM with any exit code, so its own end counts only if
//! it came first.

use k8s_openapi::api::core::v1::PodCondition;

use super::pod_facts::{PodFacts, detail, millis};
use super::server_messages::is_own_storage_limit;
use crate::rank::{Fault, Millis};

pub(super) const EARLY_FINISHERS: &str = "before 0.20, Kueue counts the ranks that have finished as not ready, so its \
    waitForPodsReady evicts the others; upgrade it, turn on its feature gate PodIntegrationCountSucceededPodsAsReady, \
    or end the ranks together";

#[derive(Clone)]
pub(super) struct Interruption {
    pub fault: Fault,
    pub detail: String,
    /// A program that ended before this ended by itself.
    signalled_at: Millis,
    /// The earliest moment at which the pod's peers may have noticed.
    pub began: Option<Millis>,
}

impl Interruption {
    pub(super) fn of(pod: &PodFacts) -> Option<Self> {
        by_kubelet(pod)
            .or_else(|| by_condition(pod))
            .or_else(|| by_deletion(pod))
            .or_else(|| by_reboot(pod))
            .or_else(|| by_deadline(pod))
    }

    pub(super) fn explains(&self, ended_at: Option<Millis>) -> bool {
        ended_at.is_none_or(|ended_at| ended_at >= self.signalled_at)
    }

    /// For one that was seen before the program ended, whatever the node's clock says.
    pub(super) fn before_any_end(self) -> Self {
        Self { signalled_at: 0, ..self }
    }

    /// From the kubelet's `Evicted` event.
    pub(super) fn of_eviction(message: String, time: Millis) -> Self {
        Self::at(if is_own_storage_limit(&message) { Fault::StorageLimit } else { Fault::Evicted }, message, time)
    }

    fn at(fault: Fault, detail: String, time: Millis) -> Self {
        Self { fault, detail, signalled_at: time, began: Some(time) }
    }
}

fn since(condition: &PodCondition) -> Millis {
    condition.last_transition_time.as_ref().map_or(0, millis)
}

/// The kubelet says so only after it has killed the pod.
fn by_kubelet(pod: &PodFacts) -> Option<Interruption> {
    let condition = pod.condition("DisruptionTarget", "True");
    let condition = condition.filter(|condition| condition.reason.as_deref() == Some("TerminationByKubelet"));
    let is_evicted = pod.status.reason.as_deref() == Some("Evicted");
    let own_words = detail(&None, &pod.status.message);
    let (fault, detail) = match condition {
        _ if is_evicted && is_own_storage_limit(&own_words) => (Fault::StorageLimit, own_words),
        Some(condition) => (Fault::Evicted, detail(&condition.reason, &condition.message)),
        None if is_evicted && pod.has_main_run() => (Fault::Evicted, own_words),
        None => return None,
    };
    let began = pod.ended_at().map(|end| end.saturating_sub(pod.grace_period().as_millis() as Millis));
    Some(Interruption { fault, detail, signalled_at: 0, began })
}

/// Kueue sets `TerminationTarget` where Kubernetes sets `DisruptionTarget`.
fn by_condition(pod: &PodFacts) -> Option<Interruption> {
    let condition = pod.condition("TerminationTarget", "True").or_else(|| pod.condition("DisruptionTarget", "True"))?;
    let fault = match condition.reason.as_deref() {
        Some("PreemptionByScheduler" | "WorkloadEvictedDueToPreempted") => Fault::Preempted,
        Some("DeletionByPodGC") => Fault::NodeLost,
        Some("DeletionByTaintManager") if pod.is_node_silent() => Fault::NodeLost,
        _ => Fault::Evicted,
    };
    let mut interruption = Interruption::at(fault, detail(&condition.reason, &condition.message), since(condition));
    if fault == Fault::NodeLost {
        interruption.began = pod.node_silent_since();
    }
    if condition.reason.as_deref() == Some("WorkloadEvictedDueToPodsReadyTimeout") {
        interruption.detail += &format!(" ({EARLY_FINISHERS})");
    }
    Some(interruption)
}

fn by_deletion(pod: &PodFacts) -> Option<Interruption> {
    let deadline = millis(pod.metadata.deletion_timestamp.as_ref()?);
    // The kubelet takes the grace period down to 0 once the containers have ended, and then only the pod's own is known.
    let grace = match pod.metadata.deletion_grace_period_seconds {
        Some(seconds @ 1..) => seconds.unsigned_abs(),
        _ => pod.grace_period().as_secs(),
    };
    let mut interruption = Interruption::at(Fault::Deleted, String::new(), deadline.saturating_sub(grace * 1000));
    interruption.began = pod.node_silent_since().or(interruption.began);
    Some(interruption)
}

fn by_deadline(pod: &PodFacts) -> Option<Interruption> {
    let deadline = millis(pod.status.start_time.as_ref()?) + pod.spec.active_deadline_seconds?.unsigned_abs() * 1000;
    let is_past_deadline = match pod.status.reason.as_deref() {
        Some(reason) => reason == "DeadlineExceeded",
        // A pod that was stopped before it started must not look as if its node had refused it.
        None => pod.is_stopping() && pod.has_final_phase(),
    };
    (pod.exit().is_some() || is_past_deadline).then(|| Interruption::at(Fault::Timeout, String::new(), deadline))
}

/// A node that comes back soon enough is never marked as lost. It only finds its containers gone.
fn by_reboot(pod: &PodFacts) -> Option<Interruption> {
    let is_lost = match pod.main()?.terminated.as_ref()?.reason.as_deref() {
        Some("Unknown") => true,
        // This is also said of a container that never started.
        Some("ContainerStatusUnknown") => {
            !pod.is_stopping() && pod.status.reason.is_none() && pod.blocking_init_container().is_none()
        }
        _ => false,
    };
    let detail = "the node restarted, or lost its containers".to_owned();
    is_lost.then_some(Interruption { fault: Fault::NodeLost, detail, signalled_at: 0, began: None })
}
