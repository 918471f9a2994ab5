//! The supervisor's rule: a pure function from a run's status and its ranks' states to the next step.

use std::time::Duration;

use super::blame::{self, is_lost};
use crate::backend::{RankId, RankState, Seen};
use crate::record::{Cause, Fault, Gang, Millis, Phase, State, Status};

/// A success that is recorded survives the deletion of its pod. Waiting a little spares a write when all end together.
const RECORD_SUCCESS_AFTER: Duration = Duration::from_secs(3);
/// Beyond its grace period, how long a rank may take to confirm that it has stopped.
const CONFIRM_STOP_WITHIN: Duration = Duration::from_secs(45);
/// Keeps the record small however many restarts there are.
const CAUSES_KEPT: usize = 20;

pub(super) struct View<'a> {
    pub ranks: &'a [Seen],
    /// The ranks were read just now, after the status. Only then does their absence mean anything.
    pub fresh: bool,
    /// This attempt's addresses have been taken away.
    pub released: bool,
    /// Why this attempt's ranks could not be created.
    pub refusal: Option<&'a str>,
    pub cancel: bool,
    pub lag: Duration,
    pub now: Millis,
}

impl View<'_> {
    pub(super) fn has_lasted(&self, since: Millis, duration: Duration) -> bool {
        u128::from(self.now.saturating_sub(since)) >= duration.as_millis()
    }
}

#[derive(Debug, PartialEq)]
pub(super) enum Step {
    Record(Status),
    Refresh,
    Create(Vec<usize>),
    Stop(Vec<RankId>),
    Abandon(Vec<RankId>),
    Release,
    Wait,
    Done,
}

pub(super) fn decide(gang: &Gang, status: &Status, view: &View) -> Step {
    let mut current: Vec<Option<&Seen>> = vec![None; gang.ranks.len()];
    view.ranks
        .iter()
        .filter(|seen| seen.id.attempt == status.attempt)
        .for_each(|seen| current[seen.id.rank] = Some(seen));
    let next = Status { serial: status.serial + 1, ..status.clone() };
    // Only a supervisor with an old view of the record makes these, but whoever sees them ends them.
    let strays = || view.ranks.iter().filter(|seen| seen.id.attempt < status.attempt);
    let all = || view.ranks.iter().filter(|seen| seen.id.attempt <= status.attempt);

    match status.phase {
        Phase::Finished(_) => wind_down(all(), view).unwrap_or(Step::Done),
        Phase::Creating | Phase::Launched | Phase::Stopping(None) if view.cancel => {
            Step::Record(stopping(next, Some(State::Cancelled), &current))
        }
        Phase::Creating => {
            let missing: Vec<usize> = (0..current.len()).filter(|&rank| current[rank].is_none()).collect();
            match view.refusal {
                Some(refusal) => Step::Record(failed(gang, next, blame::refused(status, refusal), &current)),
                None if missing.is_empty() => Step::Record(Status { phase: Phase::Launched, ..next }),
                None => match blame::never_created(gang, status, missing[0], view) {
                    Some(cause) => Step::Record(failed(gang, next, cause, &current)),
                    None => wind_down(strays(), view).unwrap_or(Step::Create(missing)),
                },
            }
        }
        Phase::Launched => match supervise(gang, next, &current, view) {
            Step::Wait => wind_down(strays(), view).unwrap_or(Step::Wait),
            step => step,
        },
        Phase::Stopping(outcome) => {
            if let Some(cause) = blame::lost_node_after_all(status, &current, view) {
                let mut next = next;
                next.causes.pop();
                next.causes.push(cause);
                return Step::Record(next);
            }
            match wind_down(all(), view) {
                Some(step) => step,
                None if !view.fresh => Step::Refresh,
                None if !view.released => Step::Release,
                None => Step::Record(stopped(next, outcome, &current, view.now)),
            }
        }
    }
}

fn supervise(gang: &Gang, mut next: Status, current: &[Option<&Seen>], view: &View) -> Step {
    let is_recorded = |rank: usize| next.ranks.get(&rank).is_some_and(|result| result.succeeded);
    let has_succeeded =
        |rank: usize| is_recorded(rank) || current[rank].is_some_and(|seen| seen.state == RankState::Succeeded);
    // A helper may well fail once those that it served are gone, so success is looked at first.
    if (0..current.len()).all(|rank| gang.only_serves(rank) || has_succeeded(rank)) {
        next.started.get_or_insert(view.now);
        return Step::Record(stopping(next, Some(State::Succeeded), current));
    }
    let unfinished: Vec<(usize, Option<&Seen>)> =
        current.iter().copied().enumerate().filter(|(rank, _)| !has_succeeded(*rank)).collect();
    if let Some(cause) = blame::find(gang, &next, &unfinished, view) {
        return if view.fresh { Step::Record(failed(gang, next, cause, current)) } else { Step::Refresh };
    }
    let is_news = |seen: &&Seen| {
        (next.started.is_none() && seen.has_started())
            || (seen.state == RankState::Succeeded
                && !is_recorded(seen.id.rank)
                && view.has_lasted(seen.since, RECORD_SUCCESS_AFTER))
    };
    if !current.iter().flatten().any(is_news) {
        return Step::Wait;
    }
    next.started.get_or_insert(view.now);
    next.note_results(current.iter().flatten().copied());
    Step::Record(next)
}

/// The next step towards none of these ranks being alive, or `None` once that is so.
fn wind_down<'a>(ranks: impl Iterator<Item = &'a Seen>, view: &View) -> Option<Step> {
    let alive: Vec<&Seen> = ranks.filter(|seen| seen.alive).collect();
    let those = |test: &dyn Fn(&Seen) -> bool| {
        Some(alive.iter().filter(|seen| test(seen)).map(|seen| seen.id).collect::<Vec<_>>())
            .filter(|ids| !ids.is_empty())
    };
    let is_overdue =
        |seen: &Seen| seen.stopping.is_some_and(|grace| view.has_lasted(seen.since, grace + CONFIRM_STOP_WITHIN));
    (those(&|seen| is_lost(seen, view) || is_overdue(seen)).map(Step::Abandon))
        .or_else(|| those(&|seen| seen.stopping.is_none()).map(Step::Stop))
        .or((!alive.is_empty()).then_some(Step::Wait))
}

fn stopping(mut next: Status, outcome: Option<State>, current: &[Option<&Seen>]) -> Status {
    next.note_results(current.iter().flatten().copied());
    Status { phase: Phase::Stopping(outcome), ..next }
}

fn failed(gang: &Gang, mut next: Status, cause: Cause, current: &[Option<&Seen>]) -> Status {
    let may_pass =
        matches!(cause.fault, Fault::Exit | Fault::OutOfMemory | Fault::Evicted | Fault::Deleted | Fault::NodeLost);
    let outcome = if may_pass && next.attempt <= gang.policy.restarts { None } else { Some(State::Failed) };
    next.causes.drain(..next.causes.len().saturating_sub(CAUSES_KEPT - 1));
    next.causes.push(cause);
    stopping(next, outcome, current)
}

fn stopped(mut next: Status, outcome: Option<State>, current: &[Option<&Seen>], now: Millis) -> Status {
    next.note_results(current.iter().flatten().copied());
    match outcome {
        Some(state) => Status { phase: Phase::Finished(state), finished: Some(now), ..next },
        None => Status {
            phase: Phase::Creating,
            attempt: next.attempt + 1,
            attempt_began: now,
            ranks: Default::default(),
            ..next
        },
    }
}
