//! All that the supervisor's rule knows besides the run's record.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::rank::{Millis, RankId, RankState, RankStatus};

/// How long a node may stay silent once Kubernetes has marked it not ready.
const NODE_LOST_AFTER: Duration = Duration::from_secs(15);

/// A time in which a rank is known to have written nothing.
#[derive(Clone, Copy)]
pub(super) struct Silence {
    pub since: Millis,
    pub until: Millis,
    /// Its log had no line at all.
    pub is_empty: bool,
}

pub(super) struct View<'a> {
    pub ranks: &'a [RankStatus],
    /// The ranks were read just now, after the status. Only then does a missing rank mean anything.
    pub fresh: bool,
    /// This attempt's addresses have been removed.
    pub resources_deleted: bool,
    /// Why this attempt's ranks could not be created.
    pub refusal: Option<&'a str>,
    /// Why the latest try to create them failed, although another may work.
    pub create_error: Option<&'a str>,
    pub silences: &'a BTreeMap<RankId, Silence>,
    /// When the ranks' logs were last asked for, with or without success.
    pub silences_read_at: Option<Millis>,
    pub cancel: bool,
    /// See `RunHandle::reporting_lag`.
    pub lag: Duration,
    pub now: Millis,
}

impl View<'_> {
    pub(super) fn has_lasted(&self, since: Millis, duration: Duration) -> bool {
        u128::from(self.now.saturating_sub(since)) >= duration.as_millis()
    }

    pub(super) fn is_past_limit(&self, since: Millis, seconds: Option<u64>) -> bool {
        seconds.is_some_and(|seconds| self.has_lasted(since, Duration::from_secs(seconds)))
    }

    pub(super) fn is_node_lost(&self, rank: &RankStatus) -> bool {
        rank.state == RankState::Unreachable && self.has_lasted(rank.since, NODE_LOST_AFTER)
    }
}
