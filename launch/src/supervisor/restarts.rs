//! Whether a job's `restarts` allow another try, of the gang or of one helper.

use podwright_spec::Restarts;

use crate::plan::Gang;
use crate::rank::{Fault, FaultKind};
use crate::record::{Cause, RunStatus};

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
