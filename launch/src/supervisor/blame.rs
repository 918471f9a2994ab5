//! Finds whether a gang has failed, and the one cause: ranks that die because a peer did are not to blame.

use std::time::Duration;

use super::restarts::may_restart_alone;
use super::view::View;
use crate::plan::Gang;
use crate::rank::{Fault, FaultKind, Millis, RankState, RankStatus, Recovery};
use crate::record::{Cause, RunStatus};

/// How long a blocker that is unlikely to clear, such as a failed pull or a missing Secret, is waited for.
pub const RECOVERY_TIMEOUT: Duration = Duration::from_secs(30);
/// Beyond its grace period, how long after a helper's disruption a peer may still die of it.
const HELPER_MISSED_FOR: Duration = Duration::from_secs(60);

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
        at: None,
        rank: None,
        node: None,
        exit_code: None,
        detail: String::new(),
        last_lines: Vec::new(),
    }
}

pub(super) fn rank_cause(run: &RunStatus, fault: Fault, Suspect { rank, status }: Suspect) -> Cause {
    let recorded_node = || run.ranks.get(&rank)?.node.clone();
    Cause {
        at: match fault.kind() {
            FaultKind::Disruption => status.and_then(|status| status.disrupted_at),
            FaultKind::Failure | FaultKind::Stall => status.and_then(|status| status.ended_at),
        },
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
pub(super) fn never_created(run: &RunStatus, rank: usize, error: Option<&str>) -> Cause {
    let mut detail = "it could not be created".to_owned();
    if let Some(error) = error {
        detail += &format!(": {error:.2000}");
    }
    Cause { detail, ..rank_cause(run, Fault::StartTimeout, Suspect { rank, status: None }) }
}

fn fault_of(gang: &Gang, run: &RunStatus, suspect: Suspect, view: &View) -> Option<Fault> {
    let Some(rank) = suspect.status else { return Some(Fault::Deleted) };
    match rank.state {
        RankState::Failed(fault) => Some(fault),
        RankState::Unreachable if view.is_node_lost(rank) => Some(Fault::NodeLost),
        RankState::Pending(blocker) => {
            let is_overdue = view.has_lasted(rank.since, RECOVERY_TIMEOUT.saturating_sub(rank.blocked_for));
            let is_late = view.is_past_limit(run.began(suspect.rank), gang.policy.start_timeout_seconds);
            match blocker.recovery() {
                Recovery::Impossible => Some(Fault::CannotStart),
                Recovery::Unlikely if is_overdue && !run.is_restart(suspect.rank) => Some(Fault::CannotStart),
                _ => is_late.then_some(Fault::StartTimeout),
            }
        }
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

/// The disruption that came first, unless it surely began after a failure at this time.
fn first_disruption<'a, 'b>(
    ranks: &'b [FailedRank<'a>],
    failed_at: Option<Millis>,
    view: &View,
) -> Option<&'b FailedRank<'a>> {
    let began = |failed: &FailedRank| failed.suspect.status.and_then(|status| status.disrupted_at).unwrap_or(0);
    let latest = failed_at.map_or(Millis::MAX, |at| at.saturating_add(view.lag.as_millis() as Millis));
    let disruptions = ranks.iter().filter(|failed| failed.fault.kind() == FaultKind::Disruption);
    // A rank that is simply gone says least about why.
    let order = |failed: &&FailedRank| (failed.suspect.status.is_none(), began(failed));
    disruptions.filter(|failed| began(failed) <= latest).min_by_key(order)
}

/// What ends the whole attempt. A helper that can restart alone does not, unless a peer dies of its disruption.
pub(super) fn find_cause(gang: &Gang, run: &RunStatus, suspects: &[Suspect], view: &View) -> Option<Cause> {
    let mut failed_ranks = Vec::new();
    let mut helpers = Vec::new();
    for &suspect in suspects {
        let Some(fault) = fault_of(gang, run, suspect, view) else { continue };
        if may_restart_alone(gang, run, suspect.rank, fault, suspect.status.and_then(|status| status.exit_code)) {
            helpers.push(FailedRank { suspect, fault });
        } else {
            failed_ranks.push(FailedRank { suspect, fault });
        }
    }
    let failures = || failed_ranks.iter().filter(|failed| failed.fault.kind() == FaultKind::Failure);
    let first_failed_at = failures().filter_map(|failed| failed.suspect.status?.ended_at).min();
    if let Some(first) = first_disruption(&failed_ranks, first_failed_at, view) {
        return Some(rank_cause(run, first.fault, first.suspect));
    }
    let Some(first) = failures().min_by_key(|failed| blame_order(failed, view)) else {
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
    let cause = rank_cause(run, first.fault, first.suspect);
    if let Some(helper) = first_disruption(&helpers, cause.at, view).filter(|_| cause.fault == Fault::Exit) {
        return Some(rank_cause(run, helper.fault, helper.suspect));
    }
    Some(disruption_behind(gang, run, &cause, suspects.iter().filter_map(|it| it.status), view).unwrap_or(cause))
}

/// A helper that has ended badly, and can restart alone.
pub(super) fn find_helper_to_restart(gang: &Gang, run: &RunStatus, suspects: &[Suspect], view: &View) -> Option<Cause> {
    for &suspect in suspects {
        if let Some(fault) = fault_of(gang, run, suspect, view)
            && may_restart_alone(gang, run, suspect.rank, fault, suspect.status.and_then(|status| status.exit_code))
        {
            return Some(rank_cause(run, fault, suspect));
        }
    }
    None
}

/// Peers notice a dead node long before Kubernetes does: they exit, or hang. So a disruption that began no later was the
/// real cause, even if it turns up only while the gang stops.
pub(super) fn disruption_behind<'a>(
    gang: &Gang,
    run: &RunStatus,
    blamed: &Cause,
    ranks: impl Iterator<Item = &'a RankStatus>,
    view: &View,
) -> Option<Cause> {
    if blamed.attempt != run.attempt || !matches!(blamed.fault, Fault::Exit | Fault::Stalled) {
        return None;
    }
    let ranks: Vec<&RankStatus> = ranks.collect();
    let mut candidates = Vec::new();
    for &rank in &ranks {
        let fault = match rank.state {
            RankState::Unreachable => Fault::NodeLost,
            // Stopping a gang deletes some of its ranks.
            RankState::Failed(fault) if fault != Fault::Deleted => fault,
            _ => continue,
        };
        candidates.push(FailedRank { suspect: Suspect { rank: rank.id.rank, status: Some(rank) }, fault });
    }
    match first_disruption(&candidates, blamed.at, view) {
        Some(first) => Some(rank_cause(run, first.fault, first.suspect)),
        None => missed_helper(gang, run, blamed.at?, &ranks, view),
    }
}

/// The disruption of a helper that restarted alone, if at this time it was not back, or only just.
fn missed_helper(gang: &Gang, run: &RunStatus, at: Millis, ranks: &[&RankStatus], view: &View) -> Option<Cause> {
    let missed_for = Duration::from_secs(gang.policy.stop_grace_seconds) + HELPER_MISSED_FOR;
    for (&number, restart) in &run.helper_restarts {
        let is_pending = |rank: &&RankStatus| rank.id.rank == number && matches!(rank.state, RankState::Pending(_));
        let is_away = !restart.is_created || ranks.iter().any(is_pending);
        let is_recent = Duration::from_millis(at.saturating_sub(restart.began)) <= missed_for;
        let came_first = Duration::from_millis(restart.cause.at.unwrap_or(0).saturating_sub(at)) <= view.lag;
        if restart.cause.fault.kind() == FaultKind::Disruption && came_first && (is_away || is_recent) {
            return Some(restart.cause.clone());
        }
    }
    None
}
