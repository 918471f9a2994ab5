//! A run's pods as they were last seen. One that had ended is remembered after it has gone, since an evicted pod can
//! vanish within a second, and its reason with it.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::interruption::Interruption;
use super::rank_status::RankPod;
use crate::rank::RankId;

#[derive(Default)]
pub(crate) struct KnownPods {
    pods: BTreeMap<RankId, RankPod>,
}

impl KnownPods {
    pub(super) fn get(&self, id: RankId) -> Option<&RankPod> {
        self.pods.get(&id)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &RankPod> {
        self.pods.values()
    }

    pub(super) fn of_attempt(&self, attempt: u32) -> impl Iterator<Item = &RankPod> {
        self.iter().filter(move |pod| pod.id().attempt == attempt)
    }

    pub(super) fn update(&mut self, mut pod: RankPod) {
        if let Some(earlier) = self.pods.get(&pod.id()) {
            pod.remember(earlier);
        }
        self.pods.insert(pod.id(), pod);
    }

    pub(super) fn note_gone(&mut self, id: RankId) {
        match self.pods.get_mut(&id) {
            Some(pod) if pod.has_ended() => pod.is_gone = true,
            _ => _ = self.pods.remove(&id),
        }
    }

    /// Takes a list of all the pods that exist.
    pub(super) fn replace(&mut self, pods: Vec<RankPod>) {
        let existing: HashSet<RankId> = pods.iter().map(RankPod::id).collect();
        let gone: Vec<RankId> = self.pods.keys().filter(|id| !existing.contains(id)).copied().collect();
        for id in gone {
            self.note_gone(id);
        }
        for pod in pods {
            self.update(pod);
        }
    }

    /// `evictions` is by the pod's UID.
    pub(super) fn confirm_successes(&mut self, mut evictions: HashMap<String, Interruption>) {
        for pod in self.pods.values_mut().filter(|pod| pod.has_unconfirmed_success) {
            let eviction = pod.uid.as_ref().and_then(|uid| evictions.remove(uid));
            pod.confirm_success(eviction);
        }
    }

    pub(super) fn forget_gone_before(&mut self, attempt: u32) {
        self.pods.retain(|id, pod| !pod.is_gone || id.attempt >= attempt);
    }
}
