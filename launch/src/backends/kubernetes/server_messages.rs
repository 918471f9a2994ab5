//! Turns Kubernetes' messages into types. It gives these facts in no other form, and only this file reads its texts.

use crate::exec::{NOT_FOUND, NOT_RUNNABLE};
use crate::rank::Blocker;

/// Why the API server answered "403 Forbidden".
#[derive(Debug, PartialEq)]
pub(super) enum Denial {
    /// A server that has just started refuses everything until it has read its roles.
    ServerIsStarting,
    QuotaIsUsedUp,
    /// A quota requires a resource that the pod does not name.
    QuotaRule,
    PodSecurity,
    NoSuchServiceAccount,
    NoSuchPriorityClass,
    MissingRight,
}

pub(super) fn denial(message: &str) -> Denial {
    let says = |text: &str| message.contains(text);
    if says("not yet ready") || says("RBAC: ") {
        Denial::ServerIsStarting
    } else if says("exceeded quota") {
        Denial::QuotaIsUsedUp
    } else if says("quota") {
        Denial::QuotaRule
    } else if says("PodSecurity") {
        Denial::PodSecurity
    } else if says("serviceaccount") && says("not found") {
        Denial::NoSuchServiceAccount
    } else if says("no PriorityClass with name") {
        Denial::NoSuchPriorityClass
    } else {
        Denial::MissingRight
    }
}

/// An admission webhook's part in an error of any status.
#[derive(Debug, PartialEq)]
pub(super) enum WebhookFault {
    Failing,
    Denies,
}

pub(super) fn webhook_fault(message: &str) -> Option<WebhookFault> {
    if message.contains("failed calling webhook") {
        Some(WebhookFault::Failing)
    } else if message.contains("admission webhook") && message.contains("denied the request") {
        Some(WebhookFault::Denies)
    } else {
        None
    }
}

/// What a run's earlier attempts have left that counts against a quota.
#[derive(Debug, PartialEq)]
pub(super) enum Leftover {
    EndedPods,
    SavedLogs,
}

/// For the message of [`Denial::QuotaIsUsedUp`], which lists the resources that are used up.
pub(super) fn leftover_in_quota(message: &str) -> Option<Leftover> {
    let (_, resources) = message.split_once("requested: ")?;
    if resources.contains("count/pods=") {
        Some(Leftover::EndedPods)
    } else {
        resources.contains("configmaps=").then_some(Leftover::SavedLogs)
    }
}

/// For the message of a pod that its kubelet evicted: whether that was for its own limit, and not for the node's sake.
pub(super) fn is_own_storage_limit(message: &str) -> bool {
    ["exceeds the limit", "exceeds the total limit", "exceeded its local ephemeral storage limit"]
        .iter()
        .any(|text| message.contains(text))
}

/// For the message of a Workload's `QuotaReserved` condition that is false. A queue that is stopped has the same reason
/// as one that is missing.
pub(super) fn queue_blocker(message: &str) -> Blocker {
    if message.contains("doesn't exist") { Blocker::Configuration } else { Blocker::Unschedulable }
}

/// For the message of an event on a volume. A driver is also "not found", until a new node has registered it.
pub(super) fn mount_blocker(message: &str) -> Blocker {
    let is_missing = |kind: &str| message.contains(&format!("{kind} \"")) && message.contains("\" not found");
    if is_missing("secret") || is_missing("secrets") || is_missing("configmap") {
        Blocker::Configuration
    } else {
        Blocker::VolumeMount
    }
}

/// For the message of a `PodScheduled` condition that is false.
pub(super) fn scheduling_blocker(message: &str) -> Blocker {
    let lacks_claim = message.contains("persistentvolumeclaim") && message.contains("not found");
    if lacks_claim { Blocker::Configuration } else { Blocker::Unschedulable }
}

/// For a kubelet's refusal of a stream, which has the status of a server's fault.
pub(super) fn is_container_gone(message: &str) -> bool {
    ["container not found", "pod does not exist", "CONTAINER_EXITED"].iter().any(|text| message.contains(text))
}

/// For the status of an `exec` that has no exit code: a shell's code, if the runtime could not start the program.
pub(super) fn exit_code_of_failed_start(message: &str) -> Option<i32> {
    let says = |text: &str| message.to_lowercase().contains(text);
    if says("executable file") && says("not found") || says("exec") && says("no such file or directory") {
        Some(NOT_FOUND)
    } else {
        (says("unable to start container process") || says("exec format error")).then_some(NOT_RUNNABLE)
    }
}

/// Leaves out the scheduler's account of why it evicted no one.
pub(super) fn shorten_scheduling_message(message: &str) -> String {
    message.split(" preemption:").next().unwrap_or_default().replace(" no new claims to deallocate,", "")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_quota_that_is_used_up_can_be_freed_by_another_runs_end() {
        let used_up =
            r#"pods "a" is forbidden: exceeded quota: gpus, requested: pods=1, used: pods=2, limited: pods=2"#;
        assert_eq!(denial(used_up), Denial::QuotaIsUsedUp);
        assert_eq!(denial(r#"pods "a" is forbidden: failed quota: gpus: must specify cpu"#), Denial::QuotaRule);
    }

    #[test]
    fn a_missing_secret_is_not_waited_for_and_a_missing_driver_is() {
        let failure = |cause: &str| mount_blocker(&format!(r#"MountVolume.SetUp failed for volume "v" : {cause}"#));
        assert_eq!(failure(r#"secret "s" not found"#), Blocker::Configuration);
        assert_eq!(failure(r#"configmap "c" not found"#), Blocker::Configuration);
        assert_eq!(failure("driver name d not found in the list of registered CSI drivers"), Blocker::VolumeMount);
    }
}
