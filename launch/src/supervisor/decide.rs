//! The supervisor's rule: a pure function from a run's status and its ranks' states to the next step.

use std::collections::BTreeMap;
use std::time::Duration;

use super::blame::{self, Suspect};
use super::restarts::{helper_backoff, may_restart_gang};
use super::stall::{Stall, find_stall};
use super::view::View;
use crate::plan::Gang;
use crate::rank::{FaultKind, Millis, RankId, RankState, RankStatus};
use crate::record::{Cause, HelperRestart, Phase, RunState, RunStatus};

/// A success that is recorded survives the deletion of its pod. Waiting a little spares a write when all end together.
const RECORD_SUCCESS_AFTER: Duration = Duration::from_secs(3);
/// Beyond its grace period, how long a rank may take to confirm that it has stopped.
const CONFIRM_STOP_WITHIN: Duration = Duration::from_secs(45);
/// However short its grace, a rank that ran is waited for until Kubernetes would have noticed that its node is dead.
const NODE_NOTICED_WITHIN: Duration = Duration::from_secs(75);
// These keep the record small however many restarts there are.
const CAUSES_KEPT: usize = 500;
const CAUSES_KEPT_WHOLE: usize = 20;
const LONGEST_OLD_DETAIL: usize = 200;

#[derive(Debug, PartialEq)]
pub(super) enum Step {
    Store(RunStatus),
    Refresh,
    ReadLastWrites(Vec<RankId>),
    Create(Vec<RankId>),
    Stop(Vec<RankId>),
    Abandon(Vec<RankId>),
    DeleteAttemptResources,
    Wait,
    Done,
}

pub(super) fn decide(gang: &Gang, status: &RunStatus, view: &View) -> Step {
    let mut current = vec![None; gang.ranks.len()];
    for rank in view.ranks.iter().filter(|rank| status.is_current(rank.id)) {
        current[rank.id.rank] = Some(rank);
    }
    let attempt = Attempt { gang, status, view, current };
    match status.phase {
        Phase::Finished(_) => attempt.stop_all_ranks().unwrap_or(Step::Done),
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
        self.create(&missing)
    }

    fn create(&self, missing: &[usize]) -> Step {
        for &rank in missing {
            if self.view.is_past_limit(self.status.began(rank), self.gang.policy.start_timeout_seconds) {
                return self.fail(blame::never_created(self.status, rank, self.view.create_error));
            }
        }
        let ids = missing.iter().map(|&rank| self.status.rank_id(rank)).collect();
        self.stop_stale_ranks().unwrap_or(Step::Create(ids))
    }

    fn while_launched(&self) -> Step {
        // An agent exits with 0 when `dev` has been away for too long.
        if self.gang.dev.is_some() && self.current.iter().flatten().any(|rank| rank.state == RankState::Succeeded) {
            return Step::Store(RunStatus { phase: Phase::Stopping(RunState::Cancelled), ..self.next() });
        }
        let mut suspects = Vec::new();
        let mut restarting_helpers = Vec::new();
        for (rank, &status) in self.current.iter().enumerate() {
            if self.status.helper_restarts.get(&rank).is_some_and(|restart| !restart.is_created) {
                restarting_helpers.push(rank);
                if status.is_none() {
                    continue;
                }
            }
            if !self.status.has_succeeded(rank) && status.is_none_or(|it| it.state != RankState::Succeeded) {
                suspects.push(Suspect { rank, status });
            }
        }
        // A helper may well fail once those that it served are gone, so success is looked at first.
        // Under `dev`, any rank may be waiting for its replacement.
        let mut unfinished = suspects.iter().map(|suspect| suspect.rank).chain(restarting_helpers.iter().copied());
        if unfinished.all(|rank| self.gang.is_auxiliary(rank)) {
            return self.store_as_started(Phase::Stopping(RunState::Succeeded));
        }
        if let Some(cause) = blame::find_cause(self.gang, self.status, &suspects, self.view) {
            return if self.view.fresh { self.fail(cause) } else { Step::Refresh };
        }
        if let Some(cause) = blame::find_helper_to_restart(self.gang, self.status, &suspects, self.view) {
            return if self.view.fresh { self.restart_helper(cause) } else { Step::Refresh };
        }
        if self.current.iter().flatten().any(|rank| self.is_worth_recording(rank)) {
            return self.store_as_started(Phase::Launched);
        }
        if !restarting_helpers.is_empty() {
            return self.create_helpers(&restarting_helpers);
        }
        match find_stall(self.gang, self.status, &self.current, self.view) {
            Stall::Yes(cause) if self.view.fresh => self.fail(cause),
            Stall::Yes(_) => Step::Refresh,
            Stall::Unknown(ranks) => Step::ReadLastWrites(ranks),
            Stall::No => self.stop_stale_ranks().unwrap_or(Step::Wait),
        }
    }

    fn restart_helper(&self, cause: Cause) -> Step {
        let mut next = self.next();
        if let Some(rank) = cause.rank {
            let count = self.status.rank_id(rank).restart + 1;
            let began = self.view.now + helper_backoff(self.gang, cause.fault, count).as_millis() as Millis;
            next.helper_restarts.insert(rank, HelperRestart { count, began, is_created: false, cause });
            next.ranks.remove(&rank);
        }
        Step::Store(next)
    }

    fn create_helpers(&self, ranks: &[usize]) -> Step {
        let mut next = self.next();
        for (&rank, restart) in &mut next.helper_restarts {
            restart.is_created |= ranks.contains(&rank) && self.current[rank].is_some();
        }
        if next.helper_restarts != self.status.helper_restarts {
            return Step::Store(next);
        }
        let due: Vec<usize> = ranks.iter().copied().filter(|&rank| self.status.began(rank) <= self.view.now).collect();
        match self.view.refusal {
            Some(refusal) => self.fail(blame::refused(self.status, refusal)),
            None if due.is_empty() => self.stop_stale_ranks().unwrap_or(Step::Wait),
            None => self.create(&due),
        }
    }

    fn while_stopping(&self) -> Step {
        if let Some(blamed) = self.status.causes.last()
            && let Some(cause) = blame::disruption_behind(
                self.gang,
                self.status,
                blamed,
                self.current.iter().flatten().copied(),
                self.view,
            )
        {
            let mut next = self.next();
            if next.phase != Phase::Stopping(RunState::Cancelled) {
                next.phase = self.phase_after(&cause);
            }
            next.causes.pop();
            next.causes.push(cause);
            return Step::Store(next);
        }
        if let Some(step) = self.stop_all_ranks() {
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
                disruptions: self.status.disruptions + u32::from(self.was_disrupted()),
                helper_restarts: BTreeMap::new(),
                ranks: BTreeMap::new(),
                values: BTreeMap::new(),
                ..self.next()
            },
        })
    }

    fn was_disrupted(&self) -> bool {
        self.status.causes.last().is_some_and(|cause| cause.fault.kind() == FaultKind::Disruption)
    }

    fn is_worth_recording(&self, rank: &RankStatus) -> bool {
        let is_first_start = self.status.started.is_none() && rank.has_started();
        let is_new_success = rank.state == RankState::Succeeded && !self.status.has_succeeded(rank.id.rank);
        is_first_start || (is_new_success && self.view.has_lasted(rank.since, RECORD_SUCCESS_AFTER))
    }

    /// Those of earlier attempts, which only a supervisor with an old copy of the record creates, and replaced helpers.
    fn stop_stale_ranks(&self) -> Option<Step> {
        self.stop_ranks(|id| id < self.status.rank_id(id.rank))
    }

    fn stop_all_ranks(&self) -> Option<Step> {
        self.stop_ranks(|id| id.attempt <= self.status.attempt)
    }

    /// The next step towards none of these ranks being alive, or `None` once that is so.
    fn stop_ranks(&self, is_wanted: impl Fn(RankId) -> bool) -> Option<Step> {
        let view = self.view;
        let mut is_any_alive = false;
        let mut to_abandon = Vec::new();
        let mut to_stop = Vec::new();
        for rank in view.ranks.iter().filter(|rank| rank.alive && is_wanted(rank.id)) {
            is_any_alive = true;
            let at_least = if rank.has_started() { NODE_NOTICED_WITHIN } else { Duration::ZERO };
            let limit = rank.stopping.map(|grace| at_least.max(grace + CONFIRM_STOP_WITHIN));
            let is_overdue = limit.is_some_and(|limit| view.has_lasted(rank.since, limit));
            if is_overdue || view.is_node_lost(rank) {
                to_abandon.push(rank.id);
            } else if rank.stopping.is_none() {
                to_stop.push(rank.id);
            }
        }
        if !to_abandon.is_empty() {
            // After an outage the view is old, and a rank that is given up on can no longer tell what became of it.
            Some(if view.fresh { Step::Abandon(to_abandon) } else { Step::Refresh })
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

    fn phase_after(&self, cause: &Cause) -> Phase {
        if may_restart_gang(self.gang, self.status, cause) {
            Phase::Restarting
        } else {
            Phase::Stopping(RunState::Failed)
        }
    }

    fn fail(&self, cause: Cause) -> Step {
        let mut next = self.next_with_results(self.phase_after(&cause));
        next.causes.push(cause);
        next.causes.drain(..next.causes.len().saturating_sub(CAUSES_KEPT));
        if let Some(old) = next.causes.iter_mut().nth_back(CAUSES_KEPT_WHOLE) {
            old.last_lines.clear();
            old.detail.truncate(old.detail.floor_char_boundary(LONGEST_OLD_DETAIL));
        }
        Step::Store(next)
    }
}
