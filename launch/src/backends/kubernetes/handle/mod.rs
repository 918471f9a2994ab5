//! One run in the cluster, as the supervisor sees and changes it.

mod create;
mod stop;
mod waits;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::api::{ListParams, Patch, PatchParams};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use self::waits::Waits;
use super::api::{Cluster, none_on_status};
use super::detach::{self, Tracking};
use super::known_pods::KnownPods;
use super::logs::{self, LastLine, LogKeeper, SharedLogs};
use super::placement::Placement;
use super::rank_status::{self, RankPod};
use super::watch::{Change, RunWatch, pod_selector};
use super::{events, passed_variables, record};
use crate::backend::RunHandle;
use crate::caller_variables::CallerVariables;
use crate::error::Error;
use crate::observer::Observer;
use crate::plan::SupervisorImage;
use crate::rank::{Fault, LastWrite, Millis, RankId, RankState, RankStatus};
use crate::record::{Phase, RunRecord, RunStatus};

const CALLS_AT_ONCE: usize = 32;
/// Catches up if a watch has gone quiet without ending.
const REFRESH_EVERY: Duration = Duration::from_secs(120);

pub(super) struct ClusterRun {
    cluster: Cluster,
    record: RunRecord,
    /// Only its metadata is kept.
    record_object: ConfigMap,
    pods: KnownPods,
    /// The kinds and names of those of the attempt that are known to exist.
    shared_objects: Mutex<HashSet<String>>,
    placement: Placement,
    waits: Waits,
    logs: LogKeeper,
    /// When failed ranks last wrote. Kubernetes gives their ends in whole seconds only.
    last_lines_at: HashMap<RankId, Millis>,
    /// When each pod in which nothing had run was told to stop.
    stopped_before_start: HashMap<RankId, Instant>,
    /// Whether a Job tracks this process's pod. `None` unless it is a detached supervisor.
    tracking: Option<Tracking>,
    has_warned_of_kueue: bool,
    watch: RunWatch,
    /// `None` if a change may have been missed.
    refreshed_at: Option<Instant>,
}

impl ClusterRun {
    /// It knows no pod until it is refreshed, which is right for a run that was just stored.
    pub(super) fn new(
        cluster: Cluster,
        logs: &SharedLogs,
        watch: RunWatch,
        record: RunRecord,
        record_object: ConfigMap,
    ) -> Self {
        Self {
            watch,
            logs: LogKeeper::new(cluster.clone(), Arc::clone(&record.run), logs),
            placement: Placement::new(record.run.gang()),
            cluster,
            record,
            record_object: ConfigMap { metadata: record_object.metadata, ..ConfigMap::default() },
            pods: KnownPods::default(),
            shared_objects: Mutex::default(),
            waits: Waits::new(),
            last_lines_at: HashMap::new(),
            stopped_before_start: HashMap::new(),
            tracking: None,
            has_warned_of_kueue: false,
            refreshed_at: Some(Instant::now()),
        }
    }

    pub(super) async fn open(
        cluster: Cluster,
        logs: &SharedLogs,
        watch: RunWatch,
        record: RunRecord,
        is_detached_supervisor: bool,
    ) -> Result<Self, Error> {
        let mut handle = Self::new(cluster, logs, watch, record, ConfigMap::default());
        handle.tracking = is_detached_supervisor.then_some(Tracking::On);
        handle.refresh().await?;
        handle.read_waits().await;
        Ok(handle)
    }

    fn update_record(&mut self, map: ConfigMap) -> Result<(), Error> {
        let run = &self.record.run;
        if map.metadata.labels.as_ref().and_then(|labels| labels.get("podwright.io/id")) != Some(&run.id) {
            return Err(Error::new(format!("run {} was deleted from the cluster", run.name), "launch it again"));
        }
        let status = record::read_status(&map)?;
        if status.serial >= self.record.status.serial {
            self.record.status = status;
            self.record_object.metadata = map.metadata;
        }
        Ok(())
    }

    async fn read_record(&mut self) -> Result<(), Error> {
        let map = record::fetch(&self.cluster, &self.record.run.name).await?;
        self.update_record(map.unwrap_or_default())
    }

    async fn read_pod(&self, name: &str) -> Result<Option<Pod>, Error> {
        let api = self.cluster.api::<Pod>();
        self.cluster.call("read a Pod", || api.get_opt(name)).await
    }

    /// Returns the pod as it then is.
    async fn patch_pod(
        &self,
        id: RankId,
        action: &str,
        patch: &Patch<serde_json::Value>,
    ) -> Result<Option<RankPod>, Error> {
        let api = self.cluster.api::<Pod>();
        let name = self.record.run.instance_name(id);
        let send = async || none_on_status(404, api.patch(&name, &PatchParams::default(), patch).await);
        Ok(self.cluster.call(action, send).await?.and_then(rank_status::read))
    }

    fn note_pod(&mut self, id: RankId, pod: Option<RankPod>) {
        match pod {
            Some(pod) => self.pods.update(pod),
            None => self.pods.note_gone(id),
        }
    }

    /// Leaves out the logs that cannot be read.
    async fn read_last_lines(&self, ranks: Vec<RankId>) -> Vec<(RankId, LastLine)> {
        let read =
            async |id: RankId| Some((id, logs::last_line(&self.cluster, &self.record.run.instance_name(id)).await?));
        let lines: Vec<Option<_>> = stream::iter(ranks).map(read).buffer_unordered(CALLS_AT_ONCE).collect().await;
        lines.into_iter().flatten().collect()
    }

    /// Only for ranks that tie for the first failure, and only until the attempt's cause is recorded.
    async fn read_times_of_tied_failures(&mut self) {
        let status = &self.record.status;
        let mut failed: Vec<RankStatus> = self.pods.of_attempt(status.attempt).map(RankPod::status).collect();
        failed.retain(|rank| status.is_current(rank.id) && rank.state == RankState::Failed(Fault::Exit));
        let first_end = failed.iter().map(|rank| rank.ended_at).min();
        let tied: Vec<RankId> = failed.iter().filter(|it| Some(it.ended_at) == first_end).map(|it| it.id).collect();
        if tied.len() > 1 && status.causes.last().is_none_or(|cause| cause.attempt < status.attempt) {
            for (id, line) in self.read_last_lines(tied).await {
                if let LastLine::At(time) = line {
                    self.last_lines_at.insert(id, time);
                }
            }
        }
    }

    async fn confirm_successes(&mut self) -> Result<(), Error> {
        if self.pods.iter().any(|pod| pod.has_unconfirmed_success) {
            self.pods.confirm_successes(events::evictions(&self.cluster).await?);
        }
        Ok(())
    }

    async fn set_tracking(&mut self, wanted: Tracking) {
        if self.tracking.is_some_and(|tracking| tracking != wanted) {
            self.tracking = Some(wanted);
            detach::set_tracking(&self.cluster, &self.record.run.id, wanted).await;
        }
    }
}

#[async_trait]
impl RunHandle for ClusterRun {
    fn record(&self) -> &RunRecord {
        &self.record
    }

    fn ranks(&self) -> Vec<RankStatus> {
        let gated_groups = self.gated_groups();
        let mut ranks = Vec::new();
        for pod in self.pods.iter() {
            let mut rank = pod.status();
            self.explain_wait(pod, &gated_groups, &mut rank);
            if let Some(second) = rank.ended_at
                && let Some(last_line) = self.last_lines_at.get(&rank.id)
            {
                rank.ended_at = Some((*last_line).clamp(second, second + 999));
            }
            ranks.push(rank);
        }
        ranks
    }

    /// A kubelet looks at its containers once a second.
    fn reporting_lag(&self) -> Duration {
        Duration::from_millis(1500)
    }

    async fn refresh(&mut self) -> Result<(), Error> {
        self.read_record().await?;
        let params = ListParams::default().labels(&pod_selector(&self.record.run));
        self.pods.replace(self.cluster.list_all(params, rank_status::read).await?);
        self.pods.forget_gone_before(self.record.status.attempt);
        self.confirm_successes().await?;
        self.read_times_of_tied_failures().await;
        self.refreshed_at = Some(Instant::now());
        Ok(())
    }

    async fn reconcile(&mut self, observer: &dyn Observer) -> Result<(), Error> {
        self.logs.update(&self.pods, self.record.status.attempt).await;
        _ = self.logs.save_first_lost(&self.pods, self.record.status.attempt, &self.record_object).await;
        if let Some(error) = self.logs.archive(self.record.status.attempt, &self.record_object) {
            let run = &self.record.run.name;
            observer.warn(format!(
                "the logs of run {run} may get a gap: they cannot be written to its storage: {error} ({})",
                error.hint
            ));
        }
        self.delete_pods_that_ignore_their_stop().await?;
        if self.record.status.phase == Phase::Launched {
            self.set_tracking(Tracking::Off).await;
            self.lift_gates().await?;
            self.warn_of_early_finishers(observer).await;
        }
        Ok(())
    }

    async fn wait(&mut self) -> Result<(), Error> {
        for change in self.watch.changes().await {
            match change {
                Change::Record(map) => self.update_record(*map)?,
                Change::Pod(pod) => self.pods.update(*pod),
                Change::PodGone(pod) => {
                    let id = pod.id();
                    self.pods.update(*pod);
                    self.pods.note_gone(id);
                }
                Change::Unknown => self.refreshed_at = None,
            }
        }
        if self.refreshed_at.is_none_or(|at| at.elapsed() > REFRESH_EVERY) {
            self.refresh().await?;
        }
        self.confirm_successes().await?;
        if self.waits.are_due() {
            self.read_waits().await;
        }
        Ok(())
    }

    async fn last_writes(&mut self, ranks: &[RankId]) -> BTreeMap<RankId, LastWrite> {
        let mut writes = BTreeMap::new();
        for (id, line) in self.read_last_lines(ranks.to_vec()).await {
            let write = match line {
                LastLine::At(time) => Some(LastWrite::Line(time)),
                // A log that has just been rotated is empty too.
                LastLine::LogIsEmpty => self.logs.last_write(id).map(LastWrite::Line).or_else(|| {
                    let started = self.pods.get(id).filter(|pod| !pod.has_log_start)?.started?;
                    Some(LastWrite::NoLine { started })
                }),
            };
            if let Some(write) = write {
                writes.insert(id, write);
            }
        }
        writes
    }

    async fn store(&mut self, status: RunStatus) -> Result<(), Error> {
        if status.is_finished() {
            self.logs.finish_archiving(&self.record_object).await;
            // The record already says that the run is to end, so no attempt can follow.
            passed_variables::delete(&self.cluster, &self.record.run).await?;
            self.set_tracking(Tracking::On).await;
        }
        let api = self.cluster.api::<ConfigMap>();
        let version = self.record_object.metadata.resource_version.as_deref();
        let patch = Patch::Merge(record::status_change(&status, version));
        let name = &self.record.run.name;
        let send = async || {
            let patched = api.patch(name, &PatchParams::default(), &patch).await;
            none_on_status(404, none_on_status(409, patched)).map(Option::flatten)
        };
        match self.cluster.call("update the run's record", send).await? {
            Some(map) => self.update_record(map),
            None => self.read_record().await,
        }
    }

    async fn pass_variables(&mut self, passed: &CallerVariables) -> Result<(), Error> {
        passed_variables::create(&self.cluster, &self.record.run, passed, &self.record_object).await
    }

    async fn create(
        &mut self,
        ranks: &[RankId],
        cancel: &CancellationToken,
        observer: &dyn Observer,
    ) -> Result<(), Error> {
        self.create_ranks(ranks, cancel, observer).await
    }

    async fn stop(&mut self, ranks: &[RankId]) -> Result<(), Error> {
        self.stop_ranks(ranks).await
    }

    async fn abandon(&mut self, ranks: &[RankId]) -> Result<(), Error> {
        self.abandon_ranks(ranks).await
    }

    async fn delete_attempt_resources(&mut self, attempt: u32) -> Result<(), Error> {
        self.delete_shared_objects(attempt).await?;
        // The run matters more than its logs, for which a quota may have no room.
        _ = self.logs.save(&self.pods, attempt, &self.record_object).await;
        Ok(())
    }

    async fn detach(&mut self, image: Option<&SupervisorImage>, observer: &dyn Observer) -> Result<(), Error> {
        let no_image = || Error::misuse("there is no image for the supervisor", "set kubernetes.supervisorImage");
        let image = image.ok_or_else(no_image)?;
        // Only Podwright's own image has a known architecture. One that the user named may hold release 0.1.0.
        if image.architecture.is_none() {
            self.lift_all_gates().await?;
        }
        detach::start_supervisor(&self.cluster, &self.record.run, image, observer).await
    }
}
