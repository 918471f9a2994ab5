//! Short phrases that the live view, the tables and plain progress share.

use std::time::Duration;

use podwright_engine::Outcome;
use podwright_launch::{
    Blocker, Cause, Fault, FaultKind, Gang, HelperRestart, RECOVERY_TIMEOUT, RankState, RankStatus, Recovery, Run,
    RunStatus,
};
use podwright_spec::Restarts;

pub(crate) fn counted(count: usize, thing: &str) -> String {
    format!("{count} {thing}{}", if count == 1 { "" } else { "s" })
}

pub(super) fn duration(duration: Duration) -> String {
    match duration.as_secs() {
        0..10 => format!("{:.2}s", duration.as_secs_f64()),
        seconds @ 10..60 => format!("{seconds}s"),
        seconds @ 60..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds @ 3600..172_800 => format!("{}h{:02}m", seconds / 3600, seconds % 3600 / 60),
        seconds => format!("{}d", seconds / 86_400),
    }
}

pub(super) fn outcome_word(outcome: Outcome, is_plan: bool) -> &'static str {
    match outcome {
        Outcome::Ran if is_plan => "will run",
        Outcome::Ran => "ran",
        Outcome::Cached => "cached",
        Outcome::Failed => "failed",
        Outcome::Skipped => "skipped",
        Outcome::Undecided => "undecided",
    }
}

/// What a rank is doing, in a few words.
pub(super) fn activity(rank: &RankStatus) -> String {
    match (rank.state, rank.exit_code) {
        (RankState::Pending(Blocker::Scheduling), _) => "waiting for a node".to_owned(),
        (RankState::Pending(Blocker::Starting), _) => "starting".to_owned(),
        (RankState::Pending(Blocker::Pulling), _) => "pulling its image".to_owned(),
        (RankState::Pending(_), _) => format!("waiting: {}", rank.detail),
        (RankState::Running, _) => "running".to_owned(),
        (RankState::Unreachable, _) => "cut off: its node is not ready".to_owned(),
        (RankState::Succeeded, _) => "succeeded".to_owned(),
        (RankState::Failed(Fault::Exit), Some(code)) => format!("exited with {code}"),
        (RankState::Failed(_), _) => "ended".to_owned(),
    }
}

/// How long a rank is waited for, where that is not long.
pub(super) fn time_limit(run: &RunStatus, rank: &RankStatus) -> Option<String> {
    let RankState::Pending(blocker) = rank.state else { return None };
    (blocker.recovery() == Recovery::Unlikely && !run.is_restart(rank.id.rank))
        .then(|| format!("giving up after {RECOVERY_TIMEOUT:?}"))
}

/// Under `dev`, users know attempts as the starts of their program, which the record does not count.
pub(super) fn job_and_attempt(run: &Run, attempt: u32) -> String {
    if run.gang().dev.is_some() {
        format!("job {}", run.plan.job)
    } else {
        format!("job {}, attempt {attempt}", run.plan.job)
    }
}

pub(super) fn gang_restart(run: &Run, cause: &Cause) -> String {
    if run.gang().dev.is_some() {
        let what = cause.describe(run.gang());
        return format!("job {}: {what}; replacing all ranks (replacement {})", run.plan.job, cause.attempt);
    }
    let (limit, budget) = match (&run.gang().policy.restarts, cause.fault.kind()) {
        (Restarts::Total(restarts), _) => (format!(" of {}", u64::from(*restarts) + 1), ""),
        (Restarts::ByKind { .. }, FaultKind::Disruption) => (String::new(), ", which uses one of `disruptions`"),
        (Restarts::ByKind { .. }, _) => (String::new(), ", which uses one of `failures`"),
    };
    let what = cause.describe(run.gang());
    format!("job {}, attempt {}{limit}: {what}; restarting the gang{budget}", run.plan.job, cause.attempt)
}

pub(super) fn helper_restart(gang: &Gang, rank: usize, restart: &HelperRestart) -> String {
    if gang.dev.is_some() {
        return format!("{}; it gets a new place (replacement {})", restart.cause.describe(gang), restart.count);
    }
    let limit = gang.ranks.get(rank).map_or(0, |rank| rank.restarts);
    format!("{}; restarting it alone ({} of {limit})", restart.cause.describe(gang), restart.count)
}
