//! Finds whether a gang has failed, and the one cause: ranks that die because a peer did are not to blame.

use std::time::Duration;

use super::view::View;
use crate::plan::Gang;
use crate::rank::{Fault, RankState, RankStatus, Recovery};
use crate::record::{Cause, RunStatus};

/// How long a blocker that is unlikely to clear, such as a failed pull or a missing Secret, is waited for.
pub const RECOVERY_TIMEOUT: Duration = Duration::from_secs(30);

/// A rank of the current attempt that has not succeeded.
#[derive(Clone, Copy)]
pub(super) struct Suspect<'a> {
    pub rank: usize,
    /// `None` if the rank does not exist.
    pub status: Option<&'a RankStatus>,
}

struct FailedRank<'a> {
    suspect: Suspect<'a>,
    fault: Fault,
}

fn gang_cause(run: &RunStatus, fault: Fault) -> Cause {
    Cause {
        attempt: run.attempt,
        fault,
        rank: None,
        node: None,
        exit_code: None,
        detail: String::new(),
        last_lines: Vec::new(),
    }
}

fn rank_cause(run: &RunStatus, fault: Fault, Suspect { rank, status }: Suspect) -> Cause {
    let recorded_node = || run.ranks.get(&rank)?.node.clone();
    Cause {
        rank: Some(rank),
        node: status.and_then(|status| status.node.clone()).or_else(recorded_node),
        exit_code: status.and_then(|status| status.exit_code),
        detail: status.map(|status| status.detail.chars().take(1000).collect()).unwrap_or_default(),
        ..gang_cause(run, fault)
    }
}

pub(super) fn refused(run: &RunStatus, message: &str) -> Cause {
    Cause { detail: message.chars().take(2000).collect(), ..gang_cause(run, Fault::Refused) }
}

/// An API server can answer "try again" for ever, as it does while an admission webhook is down.
pub(super) fn never_created(run: &RunStatus, rank: usize) -> Cause {
    let cause = rank_cause(run, Fault::StartTimeout, Suspect { rank, status: None });
    Cause { detail: "it could not be created".to_owned(), ..cause }
}

fn fault_of(gang: &Gang, run: &RunStatus, suspect: Suspect, view: &View) -> Option<Fault> {
    let Some(rank) = suspect.status else { return Some(Fault::Deleted) };
    match rank.state {
        RankState::Failed(fault) => Some(fault),
        RankState::Unreachable if view.is_node_lost(rank) => Some(Fault::NodeLost),
        RankState::Pending(blocker) => match blocker.recovery() {
            Recovery::Impossible => Some(Fault::CannotStart),
            Recovery::Unlikely if view.has_lasted(rank.since, RECOVERY_TIMEOUT) => Some(Fault::CannotStart),
            _ if view.is_past_limit(run.attempt_began, gang.policy.start_timeout_seconds) => Some(Fault::StartTimeout),
            _ => None,
        },
        _ => None,
    }
}

/// The lowest is blamed. A dead peer can make a rank exit and nothing else, so other faults come before exits. Among
/// exits the earliest counts. Where the clock cannot tell, code 1 comes last: an uncaught "connection reset" gives it.
fn blame_order(failed: &FailedRank, view: &View) -> impl Ord + use<> {
    let clock_resolution = view.lag.as_millis().clamp(1, 1000) as u64;
    let status = failed.suspect.status;
    let ended_at = status.and_then(|status| status.ended_at).unwrap_or(0);
    let has_code_1 = status.is_some_and(|status| status.exit_code == Some(1));
    (failed.fault == Fault::Exit, ended_at / clock_resolution, has_code_1, ended_at, failed.suspect.rank)
}

pub(super) fn find_cause(gang: &Gang, run: &RunStatus, suspects: &[Suspect], view: &View) -> Option<Cause> {
    let mut failed_ranks = Vec::new();
    for &suspect in suspects {
        if let Some(fault) = fault_of(gang, run, suspect, view) {
            failed_ranks.push(FailedRank { suspect, fault });
        }
    }
    let Some(first) = failed_ranks.iter().min_by_key(|failed| blame_order(failed, view)) else {
        let has_timed_out = view.is_past_limit(run.started?, gang.policy.timeout_seconds);
        return has_timed_out.then(|| gang_cause(run, Fault::Timeout));
    };
    if first.fault == Fault::Timeout {
        return Some(gang_cause(run, Fault::Timeout));
    }
    if first.fault == Fault::Exit && failed_ranks.len() < suspects.len() {
        // The rank that died first may not be the first whose death is reported.
        let mut reported = failed_ranks.iter().filter_map(|failed| failed.suspect.status);
        if !reported.any(|status| view.has_lasted(status.since, view.lag)) {
            return None;
        }
    }
    Some(rank_cause(run, first.fault, first.suspect))
}

/// Peers notice a dead node long before Kubernetes does. If one turns up while the gang stops, it was the real cause.
pub(super) fn lost_node_behind_exit(run: &RunStatus, ranks: &[Option<&RankStatus>], view: &View) -> Option<Cause> {
    let blamed = run.causes.last()?;
    if blamed.attempt != run.attempt || blamed.fault != Fault::Exit {
        return None;
    }
    let is_lost = |rank: &&RankStatus| {
        view.is_node_lost(rank) || (rank.state == RankState::Unreachable && rank.stopping.is_some())
    };
    let lost = ranks.iter().flatten().copied().find(is_lost)?;
    Some(rank_cause(run, Fault::NodeLost, Suspect { rank: lost.id.rank, status: Some(lost) }))
}
