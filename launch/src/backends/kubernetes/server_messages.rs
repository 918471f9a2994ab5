//! Turns Kubernetes' messages into types. It gives these facts in no other form, and only this file reads its texts.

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
    } else {
        Denial::MissingRight
    }
}

/// For the message of a `FailedMount` event.
pub(super) fn mount_blocker(message: &str) -> Blocker {
    if message.contains("not found") { Blocker::Configuration } else { Blocker::VolumeMount }
}

/// For the message of a `PodScheduled` condition that is false.
pub(super) fn scheduling_blocker(message: &str) -> Blocker {
    let lacks_claim = message.contains("persistentvolumeclaim") && message.contains("not found");
    if lacks_claim { Blocker::Configuration } else { Blocker::Unschedulable }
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
}
