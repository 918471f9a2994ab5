//! Says why ranks wait, where their pods do not: from events, from Kueue's Workload, or from the rank that goes first.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use super::ClusterRun;
use super::create::GatedGroups;
use crate::backends::kubernetes::events::{self, Delay};
use crate::backends::kubernetes::gang_scheduler::is_kueue;
use crate::backends::kubernetes::interruption::EARLY_FINISHERS;
use crate::backends::kubernetes::kueue::{self, Workload};
use crate::backends::kubernetes::rank_status::RankPod;
use crate::error::Error;
use crate::observer::Observer;
use crate::rank::{Blocker, RankState, RankStatus};

const READ_EVERY: Duration = Duration::from_secs(3);
/// Ranks that end together are seen to end within this.
const EARLY_FINISH: Duration = Duration::from_secs(5);

pub(super) struct Waits {
    read_at: Instant,
    /// By the pod's UID.
    delays: HashMap<String, Delay>,
    /// Why Kueue holds the attempt.
    queue: Option<Delay>,
    /// Since when some ranks have succeeded while all others run.
    partly_finished_since: Option<Instant>,
    has_checked_early_finishers: bool,
}

impl Waits {
    pub(super) fn new() -> Self {
        Self {
            read_at: Instant::now(),
            delays: HashMap::new(),
            queue: None,
            partly_finished_since: None,
            has_checked_early_finishers: false,
        }
    }

    pub(super) fn are_due(&self) -> bool {
        self.read_at.elapsed() > READ_EVERY
    }
}

fn is_queued(pod: &RankPod) -> bool {
    !pod.has_ended() && pod.gates.iter().any(|gate| gate == kueue::GATE)
}

impl ClusterRun {
    pub(super) async fn read_waits(&mut self) {
        let starting = self.pods.iter().filter(|pod| events::can_explain(pod.state()));
        let uids: HashSet<String> = starting.filter_map(|pod| pod.uid.clone()).collect();
        self.waits.delays = if uids.is_empty() { HashMap::new() } else { events::delays(&self.cluster, &uids).await };

        self.waits.queue = None;
        if is_kueue(&self.record.run) && self.pods.iter().any(is_queued) {
            self.waits.queue = match self.read_workload().await {
                Ok(workload) => workload.and_then(|workload| workload.delay()),
                Err(error) => {
                    Some(Delay { blocker: Blocker::Unschedulable, detail: format!("Kueue holds it; {error}") })
                }
            };
        }
        self.waits.read_at = Instant::now();
    }

    async fn read_workload(&self) -> Result<Option<Workload>, Error> {
        Workload::of_attempt(&self.cluster, &self.record.run, self.record.status.attempt).await
    }

    pub(super) fn explain_wait(&self, pod: &RankPod, gated_groups: &GatedGroups, rank: &mut RankStatus) {
        if self.has_placement_gate(pod) {
            let first = gated_groups.get(&self.placement.group(rank.id.rank)).map(|first| first.status());
            let delay = match first.filter(|first| !first.detail.is_empty()) {
                Some(first) => {
                    let label = self.record.run.gang().label(first.id.rank);
                    let detail = format!("{label} must get its node first: {}", first.detail);
                    Delay { blocker: Blocker::Unschedulable, detail }
                }
                None => Delay { blocker: Blocker::Scheduling, detail: String::new() },
            };
            delay.apply_to(rank);
        } else if is_queued(pod) {
            if let Some(delay) = &self.waits.queue {
                delay.apply_to(rank);
            }
        } else if let Some(delay) = pod.uid.as_ref().and_then(|uid| self.waits.delays.get(uid))
            && delay.supersedes(rank.state)
        {
            delay.apply_to(rank);
        }
    }

    /// Such a Kueue wants every pod of the group to exist and be ready, so neither an annotation nor deleting a finished
    /// pod helps. All that Podwright can do is to name the remedy in time.
    pub(super) async fn warn_of_early_finishers(&mut self, observer: &dyn Observer) {
        if !is_kueue(&self.record.run) || self.waits.has_checked_early_finishers {
            return;
        }
        let current = self.pods.iter().filter(|pod| self.record.status.is_current(pod.id()));
        let states: Vec<RankState> = current.map(RankPod::state).collect();
        let have_all_started = states.iter().all(|state| matches!(state, RankState::Running | RankState::Succeeded));
        if !have_all_started || !states.contains(&RankState::Succeeded) {
            self.waits.partly_finished_since = None;
        } else if self.waits.partly_finished_since.get_or_insert_with(Instant::now).elapsed() > EARLY_FINISH {
            self.waits.has_checked_early_finishers = true;
            if self.read_workload().await.is_ok_and(|workload| workload.is_some_and(|it| it.has_unready_pods())) {
                observer.warn(format!("job {}: {EARLY_FINISHERS}", self.record.run.plan.job));
            }
        }
    }
}
