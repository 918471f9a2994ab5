//! A supervisor's copies of its ranks' logs. It follows each while the rank runs, since a node gives no notice.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::api::{Patch, PatchParams};
use serde_json::json;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::SharedLogs;
use super::archiver::Archiver;
use super::copy::{LogCopies, LogCopy};
use super::cursor::Cursor;
use super::read::LogReader;
use super::saved;
use crate::backends::kubernetes::api::Cluster;
use crate::backends::kubernetes::known_pods::KnownPods;
use crate::backends::kubernetes::objects::LOG_START;
use crate::backends::kubernetes::rank_status::RankPod;
use crate::error::Error;
use crate::rank::{Millis, RankId};
use crate::record::Run;

/// Each is a connection to the API server. A later rank's log is read only once its pod is being deleted.
const RANKS_FOLLOWED: usize = 512;
/// Lets a reader that also prints the log begin first.
const HEAD_START: Duration = Duration::from_millis(100);
const WAIT_FOR_LAST_LINES: Duration = Duration::from_secs(5);

struct Followed {
    copy: Arc<LogCopy>,
    ended: CancellationToken,
}

/// The readers end when this is dropped.
pub(crate) struct LogKeeper {
    cluster: Cluster,
    run: Arc<Run>,
    copies: LogCopies,
    archiver: Archiver,
    followed: BTreeMap<RankId, Followed>,
    marked: HashSet<RankId>,
    readers: JoinSet<()>,
    /// The last attempt for which `save_first_lost` has saved anything.
    saved_early: Option<u32>,
}

impl LogKeeper {
    pub(crate) fn new(cluster: Cluster, run: Arc<Run>, shared: &SharedLogs) -> Self {
        Self {
            archiver: Archiver::new(cluster.clone(), Arc::clone(&run), shared.images.clone()),
            cluster,
            run,
            copies: shared.copies.clone(),
            followed: BTreeMap::new(),
            marked: HashSet::new(),
            readers: JoinSet::new(),
            saved_early: None,
        }
    }

    pub(crate) fn last_write(&self, id: RankId) -> Option<Millis> {
        self.followed.get(&id)?.copy.last_write()
    }

    pub(crate) async fn update(&mut self, pods: &KnownPods, attempt: u32) {
        self.followed.retain(|id, followed| {
            if id.attempt < attempt {
                followed.ended.cancel();
                // Another supervisor has ended the attempt, and may have seen less of it.
                if !followed.copy.finished.is_cancelled() {
                    followed.copy.note_early_end();
                }
                followed.copy.close_spool(false);
            }
            id.attempt >= attempt
        });
        while self.readers.try_join_next().is_some() {}
        for pod in pods.of_attempt(attempt) {
            self.follow(pod);
        }
        self.mark_long_logs(pods).await;
    }

    /// Goes on moving long logs to the volume. Returns why that has begun to fail.
    pub(crate) fn archive(&mut self, attempt: u32, owner: &ConfigMap) -> Option<Error> {
        self.archiver.update(attempt, owner)
    }

    pub(crate) async fn finish_archiving(&mut self, owner: &ConfigMap) {
        self.archiver.finish(owner).await;
    }

    /// What no ConfigMap holds whole, or for good, goes to the volume.
    fn close_spools(&self, ranks: &[RankId], saved: Result<BTreeSet<RankId>, Error>) -> Result<(), Error> {
        for id in ranks {
            let is_cut = saved.as_ref().is_ok_and(|cut| cut.contains(id));
            self.followed[id].copy.close_spool(is_cut || id.attempt > saved::ATTEMPTS_KEPT);
        }
        saved.map(drop)
    }

    fn follow(&mut self, pod: &RankPod) {
        let id = pod.id();
        if !pod.has_log() || (id.rank >= RANKS_FOLLOWED && !pod.is_deleted) {
            return;
        }
        let followed = self.followed.entry(id).or_insert_with(|| {
            let followed = Followed { copy: self.copies.find_or_add(&self.run, id), ended: CancellationToken::new() };
            if let Some(spool) = followed.copy.spool() {
                self.archiver.add(id, spool);
            }
            let name = self.run.instance_name(id);
            self.readers.spawn(fill(self.cluster.clone(), name, Arc::clone(&followed.copy), followed.ended.clone()));
            followed
        });
        if !pod.is_alive() {
            followed.ended.cancel();
        }
    }

    /// Lets a later reader see that the log's start has been rotated away. Failing to only costs that.
    async fn mark_long_logs(&mut self, pods: &KnownPods) {
        const MARKS_AT_ONCE: usize = 32;
        let api = self.cluster.api::<Pod>();
        let mut patches = Vec::new();
        for (&id, followed) in &self.followed {
            if patches.len() < MARKS_AT_ONCE
                && pods.get(id).is_some_and(|pod| !pod.has_log_start)
                && let Some(start) = followed.copy.start_of_long_log()
                && self.marked.insert(id)
            {
                let patch = Patch::Merge(json!({"metadata": {"annotations": {LOG_START: start.to_string()}}}));
                let (api, name) = (&api, self.run.instance_name(id));
                patches.push(async move { _ = api.patch(&name, &PatchParams::default(), &patch).await });
            }
        }
        _ = timeout(WAIT_FOR_LAST_LINES, futures::future::join_all(patches)).await;
    }

    /// A drain may take this supervisor too, before the other ranks have used up their grace. So the logs of an
    /// attempt's first deleted pods are saved at once.
    pub(crate) async fn save_first_lost(
        &mut self,
        pods: &KnownPods,
        attempt: u32,
        owner: &ConfigMap,
    ) -> Result<(), Error> {
        if self.saved_early == Some(attempt) || !pods.of_attempt(attempt).any(RankPod::is_alive) {
            return Ok(());
        }
        let mut logs = Vec::new();
        for (&id, followed) in &self.followed {
            let is_lost = pods.get(id).is_none_or(|pod| pod.is_deleted && !pod.is_alive());
            if is_lost && followed.copy.finished.is_cancelled() {
                logs.push((id, followed.copy.transcript()));
            }
        }
        if logs.is_empty() {
            return Ok(());
        }
        self.saved_early = Some(attempt);
        let ranks: Vec<RankId> = logs.iter().map(|(id, _)| *id).collect();
        let saved = saved::save_map(&self.cluster, &self.run, owner, attempt, saved::FIRST_LOST_MAP, logs).await;
        self.close_spools(&ranks, saved)
    }

    /// For an attempt whose ranks have ended. It saves the logs of the pods that are lost, and with `storage` all.
    pub(crate) async fn save(&mut self, pods: &KnownPods, attempt: u32, owner: &ConfigMap) -> Result<(), Error> {
        let saves_all = self.run.gang().storage.is_some();
        for pod in pods.of_attempt(attempt).filter(|pod| saves_all || pod.is_deleted) {
            self.follow(pod);
        }
        let mut wanted = Vec::new();
        for (&id, followed) in self.followed.iter().filter(|(id, _)| id.attempt == attempt) {
            followed.ended.cancel();
            if saves_all || pods.get(id).is_none_or(|pod| pod.is_deleted || pod.is_gone) {
                wanted.push((id, Arc::clone(&followed.copy)));
            }
        }
        let ends = futures::future::join_all(wanted.iter().map(|(_, copy)| copy.finished.cancelled()));
        _ = timeout(WAIT_FOR_LAST_LINES, ends).await;
        self.mark_long_logs(pods).await;

        let mut logs = Vec::new();
        for (id, copy) in wanted {
            if !copy.finished.is_cancelled() {
                copy.note_early_end();
            }
            let transcript = copy.transcript();
            if !transcript.text.is_empty() {
                logs.push((id, transcript));
            }
        }
        let ranks: Vec<RankId> = logs.iter().map(|(id, _)| *id).collect();
        let saved = saved::save(&self.cluster, &self.run, owner, attempt, logs).await;
        self.close_spools(&ranks, saved)
    }
}

async fn fill(cluster: Cluster, pod: String, copy: Arc<LogCopy>, ended: CancellationToken) {
    ended.run_until_cancelled(sleep(HEAD_START)).await;
    if copy.claim() {
        _ = LogReader::new(&cluster, &pod, &ended, &mut Cursor::default(), None, Some(&copy)).read_to_end().await;
    }
}
