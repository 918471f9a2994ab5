//! Finds whether a gang has failed, and the one cause: the ranks that die because a peer did are not to blame.

use std::time::Duration;

use super::decide::View;
use crate::backend::{Hope, RankState, Seen};
use crate::record::{Cause, Fault, Gang, Status};

/// How long a failed pull or a missing Secret is given to heal.
pub const SLIM_HOPE_WAIT: Duration = Duration::from_secs(30);
/// How long a node may stay silent once Kubernetes has marked it not ready.
const LOST_AFTER: Duration = Duration::from_secs(15);

pub(super) fn is_lost(seen: &Seen, view: &View) -> bool {
    seen.state == RankState::Unreachable && view.has_lasted(seen.since, LOST_AFTER)
}

fn cause(status: &Status, fault: Fault, rank: Option<usize>, seen: Option<&Seen>) -> Cause {
    Cause {
        attempt: status.attempt,
        fault,
        rank,
        node: seen.and_then(|seen| seen.node.clone()).or_else(|| status.ranks.get(&rank?)?.node.clone()),
        exit_code: seen.and_then(|seen| seen.exit_code),
        detail: seen.map(|seen| seen.detail.chars().take(1000).collect()).unwrap_or_default(),
        last_lines: Vec::new(),
    }
}

pub(super) fn refused(status: &Status, message: &str) -> Cause {
    Cause { detail: message.chars().take(2000).collect(), ..cause(status, Fault::Refused, None, None) }
}

/// An API server can answer "try again" for ever, as it does while an admission webhook is down.
pub(super) fn never_created(gang: &Gang, status: &Status, rank: usize, view: &View) -> Option<Cause> {
    let is_late = view.has_lasted(status.attempt_began, Duration::from_secs(gang.policy.start_timeout_seconds?));
    let detail = "it could not be created".to_owned();
    is_late.then(|| Cause { detail, ..cause(status, Fault::StartTimeout, Some(rank), None) })
}

/// `unfinished` has each rank that has not succeeded, with what is seen of it.
pub(super) fn find(gang: &Gang, status: &Status, unfinished: &[(usize, Option<&Seen>)], view: &View) -> Option<Cause> {
    let is_past =
        |since, limit: Option<u64>| limit.is_some_and(|seconds| view.has_lasted(since, Duration::from_secs(seconds)));
    let fault = |seen: Option<&Seen>| {
        let Some(seen) = seen else { return Some(Fault::Deleted) };
        match seen.state {
            RankState::Failed(fault) => Some(fault),
            RankState::Unreachable if is_lost(seen, view) => Some(Fault::NodeLost),
            RankState::Waiting(Hope::None) => Some(Fault::CannotStart),
            RankState::Waiting(Hope::Slim) if view.has_lasted(seen.since, SLIM_HOPE_WAIT) => Some(Fault::CannotStart),
            RankState::Waiting(_) if is_past(status.attempt_began, gang.policy.start_timeout_seconds) => {
                Some(Fault::StartTimeout)
            }
            _ => None,
        }
    };
    let faults: Vec<(Fault, usize, Option<&Seen>)> =
        unfinished.iter().filter_map(|&(rank, seen)| Some((fault(seen)?, rank, seen))).collect();
    // No peer can cause anything but an exit. Of exits the first counts, and where the clock cannot tell, the one
    // whose code is not the 1 of an uncaught "connection reset".
    let grain = view.lag.as_millis().clamp(1, 1000) as u64;
    let first = faults.iter().min_by_key(|(fault, rank, seen)| {
        let ended = seen.and_then(|seen| seen.ended).unwrap_or(0);
        (*fault == Fault::Exit, ended / grain, seen.is_some_and(|seen| seen.exit_code == Some(1)), ended, *rank)
    });
    match first {
        Some(&(Fault::Exit, rank, seen)) => {
            // The rank that died first may not be the first whose death is reported.
            let has_settled =
                faults.iter().filter_map(|(.., seen)| *seen).any(|seen| view.has_lasted(seen.since, view.lag));
            (has_settled || faults.len() == unfinished.len()).then(|| cause(status, Fault::Exit, Some(rank), seen))
        }
        Some((Fault::Timeout, ..)) => Some(cause(status, Fault::Timeout, None, None)),
        Some(&(fault, rank, seen)) => Some(cause(status, fault, Some(rank), seen)),
        None => {
            is_past(status.started?, gang.policy.timeout_seconds).then(|| cause(status, Fault::Timeout, None, None))
        }
    }
}

/// Peers notice a dead node long before Kubernetes does. If one turns up while the gang stops, it was the cause.
pub(super) fn lost_node_after_all(status: &Status, current: &[Option<&Seen>], view: &View) -> Option<Cause> {
    status.causes.last().filter(|cause| cause.attempt == status.attempt && cause.fault == Fault::Exit)?;
    let lost = current
        .iter()
        .flatten()
        .find(|seen| seen.state == RankState::Unreachable && (is_lost(seen, view) || seen.stopping.is_some()))?;
    Some(cause(status, Fault::NodeLost, Some(lost.id.rank), Some(lost)))
}
