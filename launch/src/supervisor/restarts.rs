//! Whether a job's `restarts` allow another try, of the gang or of one helper.

use std::time::Duration;

use podwright_spec::Restarts;

use crate::plan::Gang;
use crate::rank::{Fault, FaultKind};
use crate::record::{Cause, RunStatus};

const LONGEST_BACKOFF: Duration = Duration::from_secs(30);
/// Under `dev` no restarts are used up, and someone is waiting.
const WARM_BACKOFF: Duration = Duration::from_millis(200);

pub(super) fn may_restart_gang(gang: &Gang, run: &RunStatus, cause: &Cause) -> bool {
    if !cause.fault.is_worth_a_restart() || gang.is_fatal(cause.fault, cause.exit_code) {
        return false;
    }
    let earlier_attempts = run.attempt.saturating_sub(1);
    match gang.policy.restarts {
        Restarts::Total(limit) => earlier_attempts < limit,
        Restarts::ByKind { failures, disruptions, .. } => match cause.fault.kind() {
            FaultKind::Disruption => run.disruptions < disruptions,
            FaultKind::Failure | FaultKind::Stall => earlier_attempts.saturating_sub(run.disruptions) < failures,
        },
    }
}

pub(super) fn has_own_restarts_left(gang: &Gang, run: &RunStatus, rank: usize) -> bool {
    run.rank_id(rank).restart < gang.ranks[rank].restarts
}

pub(super) fn may_restart_alone(gang: &Gang, run: &RunStatus, rank: usize, fault: Fault, code: Option<i32>) -> bool {
    has_own_restarts_left(gang, run, rank) && fault.is_worth_a_restart() && !gang.is_fatal(fault, code)
}

/// The pause before a helper's restart with this number, so that a passing fault does not use up all its restarts.
pub(super) fn helper_backoff(gang: &Gang, fault: Fault, count: u32) -> Duration {
    match fault.kind() {
        FaultKind::Disruption => Duration::ZERO,
        _ if gang.dev.is_some() => WARM_BACKOFF,
        _ => Duration::from_secs(2u64.saturating_pow(count.saturating_sub(1))).min(LONGEST_BACKOFF),
    }
}
