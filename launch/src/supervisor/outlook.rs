//! What a supervisor would record of a run whose ranks have all ended. A run may have had none since, as when the
//! command that launched it was killed, and its record then still says that it is running.

use std::collections::BTreeMap;
use std::time::Duration;

use super::decide::{Step, decide};
use super::view::View;
use crate::rank::RankStatus;
use crate::record::{Phase, RunRecord, now};

/// For showing, and never to be stored. `ranks` were read after the record. A run that is due a restart comes back in
/// the phase `Restarting`.
pub fn as_it_stands(record: &RunRecord, ranks: &[RankStatus]) -> RunRecord {
    let gang = record.run.gang();
    let mut status = record.status.clone();
    let mut ranks = ranks.to_vec();
    ranks.retain(|rank| rank.id.rank < gang.ranks.len() && status.is_current(rank.id));
    if status.is_finished() || ranks.iter().any(|rank| rank.alive && !gang.is_auxiliary(rank.id.rank)) {
        return record.clone();
    }
    let now = now();
    for rank in &mut ranks {
        rank.since = now;
    }
    let view = View {
        ranks: &ranks,
        fresh: true,
        resources_deleted: false,
        refusal: None,
        create_error: None,
        silences: &BTreeMap::new(),
        silences_read_at: None,
        cancel: false,
        lag: Duration::ZERO,
        now,
    };
    while matches!(status.phase, Phase::Creating | Phase::Launched) {
        let Step::Store(next) = decide(gang, &status, &view) else { break };
        let is_progress = next.phase != status.phase;
        status = next;
        if !is_progress {
            break;
        }
    }
    if let Phase::Stopping(state) = status.phase {
        status.phase = Phase::Finished(state);
        status.finished = ranks.iter().filter_map(|rank| rank.ended_at).max().or(Some(now));
    }
    // No one saw it start.
    status.started = record.status.started.or(status.started.map(|_| record.run.created));
    RunRecord { status, ..record.clone() }
}
