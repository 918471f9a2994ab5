//! Finds whether a gang has stalled. The logs' own times decide, so a new supervisor comes to the same answer, and a log
//! that cannot be read never counts as silent.

use std::collections::BTreeMap;
use std::time::Duration;

use super::blame::{Suspect, rank_cause};
use super::view::{Silence, View};
use crate::plan::Gang;
use crate::rank::{Fault, LastWrite, Millis, RankId, RankState, RankStatus};
use crate::record::{Cause, RunStatus};

const READ_AT_MOST_EVERY: Duration = Duration::from_secs(5);

pub(super) enum Stall {
    No,
    /// It may have, and these ranks' logs will tell.
    Unknown(Vec<RankId>),
    Yes(Cause),
}

/// Adds what a reading that began at `now` has found.
pub(super) fn note_writes(silences: &mut BTreeMap<RankId, Silence>, writes: BTreeMap<RankId, LastWrite>, now: Millis) {
    for (id, write) in writes {
        let before = silences.get(&id);
        let since = match write {
            LastWrite::Line(at) => at,
            // The log may have been rotated a moment ago, so it counts as silent only from when it was first seen empty.
            LastWrite::NoLine { .. } => before.filter(|before| before.is_empty).map_or(now, |before| before.since),
        };
        silences.insert(id, Silence { since, until: now, is_empty: matches!(write, LastWrite::NoLine { .. }) });
    }
}

pub(super) fn find_stall(gang: &Gang, run: &RunStatus, ranks: &[Option<&RankStatus>], view: &View) -> Stall {
    let Some(timeout) = gang.policy.stall_timeout_seconds.map(Duration::from_secs) else { return Stall::No };
    let mut running = Vec::new();
    let mut last_activity = None;
    for (number, rank) in ranks.iter().enumerate() {
        match rank {
            Some(rank) if rank.state == RankState::Running => {
                running.push(*rank);
                last_activity = last_activity.max(view.silences.get(&rank.id).map(|silence| silence.since));
            }
            Some(rank) if rank.state == RankState::Succeeded => last_activity = last_activity.max(rank.ended_at),
            None if run.has_succeeded(number) => {}
            // The others may rightly be waiting for it, and other limits apply.
            _ => return Stall::No,
        }
    }
    let is_each_known = running.iter().all(|rank| view.silences.contains_key(&rank.id));
    if let Some(last_activity) = last_activity {
        let deadline = last_activity.saturating_add(timeout.as_millis() as Millis);
        if is_each_known && running.iter().all(|rank| view.silences[&rank.id].until >= deadline) {
            return stalled(gang, run, &running, view, last_activity);
        }
        if view.now < deadline {
            return Stall::No;
        }
    }
    if view.silences_read_at.is_some_and(|at| !view.has_lasted(at, READ_AT_MOST_EVERY.min(timeout))) {
        return Stall::No;
    }
    Stall::Unknown(running.iter().map(|rank| rank.id).collect())
}

/// A helper, or a rank that never writes, is silent in a healthy gang too, so those are blamed last.
fn stalled(gang: &Gang, run: &RunStatus, running: &[&RankStatus], view: &View, last_activity: Millis) -> Stall {
    let order = |rank: &&&RankStatus| {
        let silence = &view.silences[&rank.id];
        (gang.is_auxiliary(rank.id.rank), silence.is_empty, silence.since)
    };
    let Some(&first) = running.iter().min_by_key(order) else { return Stall::No };
    let mut cause = rank_cause(run, Fault::Stalled, Suspect { rank: first.id.rank, status: Some(first) });
    cause.at = Some(last_activity);
    let is_mute = |rank: &&&RankStatus| view.silences[&rank.id].is_empty && !gang.is_auxiliary(rank.id.rank);
    if let Some(mute) = running.iter().find(is_mute) {
        cause.detail = format!("the log of {} is empty", gang.label(mute.id.rank));
    }
    Stall::Yes(cause)
}
