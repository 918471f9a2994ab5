//! The supervisor's rule: a pure function from a run's status and its ranks' states to the next step.

use std::collections::BTreeMap;
use std::time::Duration;

use super::blame::{self, Suspect};
use super::view::View;
use crate::plan::Gang;
use crate::rank::{RankId, RankState, RankStatus};
use crate::record::{Cause, Phase, RunState, RunStatus};

/// A success that is recorded survives the deletion of its pod. Waiting a little spares a write when all end together.
const RECORD_SUCCESS_AFTER: Duration = Duration::from_secs(3);
/// Beyond its grace period, how long a rank may take to confirm that it has stopped.
const CONFIRM_STOP_WITHIN: Duration = Duration::from_secs(45);
/// Keeps the record small however many restarts there are.
const CAUSES_KEPT: usize = 20;

#[derive(Debug, PartialEq)]
pub(super) enum Step {
    Store(RunStatus),
    Refresh,
    Create(Vec<usize>),
    Stop(Vec<RankId>),
    Abandon(Vec<RankId>),
    DeleteAttemptResources,
    Wait,
    Done,
}

pub(super) fn decide(gang: &Gang, status: &RunStatus, view: &View) -> Step {
    let mut current = vec![None; gang.ranks.len()];
    for rank in view.ranks.iter().filter(|rank| rank.id.attempt == status.attempt) {
        current[rank.id.rank] = Some(rank);
    }
    let attempt = Attempt { gang, status, view, current };
    match status.phase {
        Phase::Finished(_) => attempt.stop_ranks_up_to(status.attempt).unwrap_or(Step::Done),
        Phase::Creating | Phase::Launched | Phase::Restarting if view.cancel => {
            Step::Store(attempt.next_with_results(Phase::Stopping(RunState::Cancelled)))
        }
        Phase::Creating => attempt.while_creating(),
        Phase::Launched => attempt.while_launched(),
        Phase::Restarting | Phase::Stopping(_) => attempt.while_stopping(),
    }
}

struct Attempt<'a> {
    gang: &'a Gang,
    status: &'a RunStatus,
    view: &'a View<'a>,
    /// This attempt's ranks by number, where they exist.
    current: Vec<Option<&'a RankStatus>>,
}

impl Attempt<'_> {
    fn while_creating(&self) -> Step {
        if let Some(refusal) = self.view.refusal {
            return self.fail(blame::refused(self.status, refusal));
        }
        let missing: Vec<usize> = (0..self.current.len()).filter(|&rank| self.current[rank].is_none()).collect();
        if missing.is_empty() {
            return Step::Store(RunStatus { phase: Phase::Launched, ..self.next() });
        }
        if self.view.is_past_limit(self.status.attempt_began, self.gang.policy.start_timeout_seconds) {
            return self.fail(blame::never_created(self.status, missing[0]));
        }
        self.stop_stale_ranks().unwrap_or(Step::Create(missing))
    }

    fn while_launched(&self) -> Step {
        let mut suspects = Vec::new();
        for (rank, &status) in self.current.iter().enumerate() {
            if !self.is_recorded_success(rank) && status.is_none_or(|status| status.state != RankState::Succeeded) {
                suspects.push(Suspect { rank, status });
            }
        }
        // A helper may well fail once those that it served are gone, so success is looked at first.
        if suspects.iter().all(|suspect| self.gang.is_auxiliary(suspect.rank)) {
            return self.store_as_started(Phase::Stopping(RunState::Succeeded));
        }
        if let Some(cause) = blame::find_cause(self.gang, self.status, &suspects, self.view) {
            return if self.view.fresh { self.fail(cause) } else { Step::Refresh };
        }
        if self.current.iter().flatten().any(|rank| self.is_worth_recording(rank)) {
            return self.store_as_started(Phase::Launched);
        }
        self.stop_stale_ranks().unwrap_or(Step::Wait)
    }

    fn while_stopping(&self) -> Step {
        if let Some(cause) = blame::lost_node_behind_exit(self.status, &self.current, self.view) {
            let mut next = self.next();
            next.causes.pop();
            next.causes.push(cause);
            return Step::Store(next);
        }
        if let Some(step) = self.stop_ranks_up_to(self.status.attempt) {
            return step;
        }
        if !self.view.fresh {
            return Step::Refresh;
        }
        if !self.view.resources_deleted {
            return Step::DeleteAttemptResources;
        }
        let now = self.view.now;
        Step::Store(match self.status.phase {
            Phase::Stopping(state) => {
                RunStatus { finished: Some(now), ..self.next_with_results(Phase::Finished(state)) }
            }
            _ => RunStatus {
                phase: Phase::Creating,
                attempt: self.status.attempt + 1,
                attempt_began: now,
                ranks: BTreeMap::new(),
                ..self.next()
            },
        })
    }

    fn is_recorded_success(&self, rank: usize) -> bool {
        self.status.ranks.get(&rank).is_some_and(|result| result.succeeded)
    }

    fn is_worth_recording(&self, rank: &RankStatus) -> bool {
        let is_first_start = self.status.started.is_none() && rank.has_started();
        let is_new_success = rank.state == RankState::Succeeded && !self.is_recorded_success(rank.id.rank);
        is_first_start || (is_new_success && self.view.has_lasted(rank.since, RECORD_SUCCESS_AFTER))
    }

    /// Only a supervisor with an old copy of the record creates ranks of an earlier attempt. Whoever sees them ends them.
    fn stop_stale_ranks(&self) -> Option<Step> {
        self.stop_ranks_up_to(self.status.attempt.saturating_sub(1))
    }

    /// The next step towards no rank of these attempts being alive, or `None` once that is so.
    fn stop_ranks_up_to(&self, last_attempt: u32) -> Option<Step> {
        let view = self.view;
        let mut is_any_alive = false;
        let mut to_abandon = Vec::new();
        let mut to_stop = Vec::new();
        for rank in view.ranks.iter().filter(|rank| rank.alive && rank.id.attempt <= last_attempt) {
            is_any_alive = true;
            let is_overdue =
                rank.stopping.is_some_and(|grace| view.has_lasted(rank.since, grace + CONFIRM_STOP_WITHIN));
            if is_overdue || view.is_node_lost(rank) {
                to_abandon.push(rank.id);
            } else if rank.stopping.is_none() {
                to_stop.push(rank.id);
            }
        }
        if !to_abandon.is_empty() {
            Some(Step::Abandon(to_abandon))
        } else if !to_stop.is_empty() {
            Some(Step::Stop(to_stop))
        } else {
            is_any_alive.then_some(Step::Wait)
        }
    }

    fn next(&self) -> RunStatus {
        RunStatus { serial: self.status.serial + 1, ..self.status.clone() }
    }

    fn next_with_results(&self, phase: Phase) -> RunStatus {
        let mut next = self.next();
        // Before the phase changes, since it decides whether an exit with 0 is a success.
        next.note_results(self.current.iter().flatten().copied());
        RunStatus { phase, ..next }
    }

    fn store_as_started(&self, phase: Phase) -> Step {
        let started = self.status.started.or(Some(self.view.now));
        Step::Store(RunStatus { started, ..self.next_with_results(phase) })
    }

    fn fail(&self, cause: Cause) -> Step {
        let restarts = cause.fault.is_worth_a_restart() && self.status.attempt <= self.gang.policy.restarts;
        let mut next =
            self.next_with_results(if restarts { Phase::Restarting } else { Phase::Stopping(RunState::Failed) });
        next.causes.push(cause);
        next.causes.drain(..next.causes.len().saturating_sub(CAUSES_KEPT));
        Step::Store(next)
    }
}
