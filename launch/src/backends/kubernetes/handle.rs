//! One run in the cluster, as the supervisor sees and changes it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::{ConfigMap, Event, Pod};
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, Preconditions};
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::api::{Cluster, none_on_status};
use super::attempt::AttemptObjects;
use super::rank_status::{self, RankPod, STOP_DEADLINE};
use super::server_messages::mount_blocker;
use super::watch::{Change, RunWatch, pod_selector};
use super::{detach, gang_scheduler, logs, record};
use crate::backend::RunHandle;
use crate::error::Error;
use crate::observer::Observer;
use crate::plan::SupervisorImage;
use crate::rank::{Blocker, Fault, LastWrite, Millis, RankId, RankState, RankStatus};
use crate::record::{RunRecord, RunStatus};

const CALLS_AT_ONCE: usize = 32;
/// Catches up if a watch has gone quiet without ending.
const REFRESH_EVERY: Duration = Duration::from_secs(120);
const READ_EVENTS_EVERY: Duration = Duration::from_secs(3);
const STARTING: RankState = RankState::Pending(Blocker::Starting);

/// Why a pod that has a node has not started, as an event tells it.
struct Delay {
    blocker: Blocker,
    detail: String,
}

#[derive(Clone, Copy)]
enum Ending {
    /// Stops the pod, and keeps it with its log.
    Deadline,
    Delete,
    DeleteAtOnce,
}

pub(super) struct ClusterRun {
    cluster: Cluster,
    record: RunRecord,
    /// Only its metadata is kept.
    record_object: ConfigMap,
    pods: BTreeMap<RankId, RankPod>,
    /// By the pod's UID.
    delays: HashMap<String, Delay>,
    /// When failed ranks last wrote. Kubernetes gives their ends in whole seconds only.
    last_writes: HashMap<RankId, Option<Millis>>,
    watch: RunWatch,
    /// `None` if a change may have been missed.
    refreshed_at: Option<Instant>,
    events_read_at: Instant,
}

impl ClusterRun {
    /// It knows no pod until it is refreshed, which is right for a run that was just stored.
    pub(super) fn new(cluster: Cluster, record: RunRecord, record_object: ConfigMap) -> Self {
        Self {
            watch: RunWatch::start(&cluster, &record.run),
            cluster,
            record,
            record_object: ConfigMap { metadata: record_object.metadata, ..ConfigMap::default() },
            pods: BTreeMap::new(),
            delays: HashMap::new(),
            last_writes: HashMap::new(),
            refreshed_at: Some(Instant::now()),
            events_read_at: Instant::now(),
        }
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

    /// An account that may not read events only learns less.
    async fn read_events(&mut self) {
        self.events_read_at = Instant::now();
        // In the order in which they happen, so that the latest stands.
        for reason in ["FailedMount", "Pulling"] {
            let params = ListParams::default().fields(&format!("involvedObject.kind=Pod,reason={reason}"));
            let read = |event: Event| {
                let detail = event.message?;
                let blocker = if reason == "Pulling" { Blocker::Pulling } else { mount_blocker(&detail) };
                Some((event.involved_object.uid?, Delay { blocker, detail }))
            };
            self.delays.extend(self.cluster.list_all(params, read).await.unwrap_or_default());
        }
        let uids: HashSet<&String> = self.pods.values().filter_map(|pod| pod.uid.as_ref()).collect();
        self.delays.retain(|uid, _| uids.contains(uid));
    }

    /// Only for ranks that tie for the first failure, and only until the attempt's cause is recorded.
    async fn read_last_writes(&mut self) {
        let status = &self.record.status;
        let mut failed: Vec<&RankStatus> = self.pods.values().map(|pod| &pod.status).collect();
        failed.retain(|rank| rank.id.attempt == status.attempt && rank.state == RankState::Failed(Fault::Exit));
        let first_end = failed.iter().map(|rank| rank.ended_at).min();
        let tied: Vec<RankId> = failed.iter().filter(|it| Some(it.ended_at) == first_end).map(|it| it.id).collect();
        if tied.len() > 1 && status.causes.last().is_none_or(|cause| cause.attempt < status.attempt) {
            let cluster = &self.cluster;
            let run = &self.record.run;
            let read = async |id: RankId| (id, logs::last_written(cluster, &run.rank_name(id.attempt, id.rank)).await);
            self.last_writes = stream::iter(tied).map(read).buffer_unordered(CALLS_AT_ONCE).collect().await;
        }
    }

    async fn read_pod(&self, name: &str) -> Result<Option<Pod>, Error> {
        let api = self.cluster.api::<Pod>();
        self.cluster.call("read a Pod", || api.get_opt(name)).await
    }

    /// Returns the pod, whoever created it.
    async fn create_pod(&self, object: Value) -> Result<Option<RankPod>, Error> {
        let name = object["metadata"]["name"].as_str().unwrap_or_default().to_owned();
        let pod = match self.cluster.create::<Pod>(object, Some(&self.record_object)).await? {
            Some(created) => Some(created),
            None => self.read_pod(&name).await?,
        };
        Ok(pod.and_then(rank_status::read))
    }

    /// Returns the pod as it then is.
    async fn end_pod(&self, id: RankId, ending: Ending) -> Result<Option<RankPod>, Error> {
        let name = self.record.run.rank_name(id.attempt, id.rank);
        let params = match ending {
            Ending::Deadline => {
                let api = self.cluster.api::<Pod>();
                let patch = Patch::Merge(json!({"spec": {"activeDeadlineSeconds": STOP_DEADLINE}}));
                let send = async || none_on_status(404, api.patch(&name, &PatchParams::default(), &patch).await);
                return Ok(self.cluster.call("stop a Pod", send).await?.and_then(rank_status::read));
            }
            Ending::Delete => DeleteParams::default(),
            Ending::DeleteAtOnce => DeleteParams::default().grace_period(0),
        };
        let uid = self.pods.get(&id).and_then(|pod| pod.uid.clone());
        let params = params.preconditions(Preconditions { uid, resource_version: None });
        self.cluster.delete("v1", "Pod", &name, &params).await?;
        Ok(self.read_pod(&name).await?.and_then(rank_status::read))
    }

    async fn end_pods(&mut self, endings: Vec<(RankId, Ending)>) -> Result<(), Error> {
        let this = &*self;
        let calls = stream::iter(endings.clone()).map(|(id, ending)| this.end_pod(id, ending));
        let remaining: Vec<Option<RankPod>> = calls.buffer_unordered(CALLS_AT_ONCE).try_collect().await?;
        for (id, _) in endings {
            self.pods.remove(&id);
        }
        for pod in remaining.into_iter().flatten() {
            self.pods.insert(pod.status.id, pod);
        }
        Ok(())
    }
}

#[async_trait]
impl RunHandle for ClusterRun {
    fn record(&self) -> &RunRecord {
        &self.record
    }

    fn ranks(&self) -> Vec<RankStatus> {
        let mut ranks = Vec::new();
        for pod in self.pods.values() {
            let mut rank = pod.status.clone();
            if rank.state == STARTING
                && let Some(delay) = pod.uid.as_ref().and_then(|uid| self.delays.get(uid))
            {
                rank.state = RankState::Pending(delay.blocker);
                rank.detail = delay.detail.clone();
            }
            if let Some(second) = rank.ended_at
                && let Some(Some(last_write)) = self.last_writes.get(&rank.id)
            {
                rank.ended_at = Some((*last_write).clamp(second, second + 999));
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
        let pods = self.cluster.list_all(params, rank_status::read).await?;
        self.pods = pods.into_iter().map(|pod| (pod.status.id, pod)).collect();
        self.read_last_writes().await;
        self.refreshed_at = Some(Instant::now());
        Ok(())
    }

    async fn wait(&mut self) -> Result<(), Error> {
        for change in self.watch.changes().await {
            match change {
                Change::Record(map) => self.update_record(*map)?,
                Change::Pod(pod) => _ = self.pods.insert(pod.status.id, pod),
                Change::PodGone(id) => _ = self.pods.remove(&id),
                Change::Unknown => self.refreshed_at = None,
            }
        }
        if self.refreshed_at.is_none_or(|at| at.elapsed() > REFRESH_EVERY) {
            self.refresh().await?;
        }
        let is_any_starting = self.pods.values().any(|pod| pod.status.state == STARTING);
        if is_any_starting && self.events_read_at.elapsed() > READ_EVENTS_EVERY {
            self.read_events().await;
        }
        Ok(())
    }

    async fn last_writes(&mut self, ranks: &[RankId]) -> BTreeMap<RankId, LastWrite> {
        let mut writes = BTreeMap::new();
        for &id in ranks {
            if let Some(at) = logs::last_written(&self.cluster, &self.record.run.instance_name(id)).await {
                writes.insert(id, LastWrite::Line(at));
            }
        }
        writes
    }

    async fn store(&mut self, status: RunStatus) -> Result<(), Error> {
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

    async fn create(&mut self, ranks: &[RankId], cancel: &CancellationToken, _: &dyn Observer) -> Result<(), Error> {
        let this = &*self;
        let objects = AttemptObjects::new(&self.record.run, self.record.status.attempt)?;
        let shared = stream::iter(objects.shared()).boxed();
        let calls = shared.map(|object| this.cluster.create::<IgnoredAny>(object, Some(&this.record_object)));
        calls.buffer_unordered(CALLS_AT_ONCE).try_collect::<Vec<_>>().await?;

        // After a refusal no more are begun, but those under way are awaited, so that none appears unseen later.
        let give_up = &cancel.child_token();
        let pods = stream::iter(objects.pods(ranks.iter().map(|id| id.rank).collect())).boxed();
        let calls = pods
            .take_while(|_| std::future::ready(!give_up.is_cancelled()))
            .map(async |object| this.create_pod(object).await.inspect_err(|_| give_up.cancel()));
        let results: Vec<Result<Option<RankPod>, Error>> = calls.buffer_unordered(CALLS_AT_ONCE).collect().await;
        let mut first_error = None;
        for result in results {
            match result {
                Ok(pod) => self.pods.extend(pod.map(|pod| (pod.status.id, pod))),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        first_error.map_or(Ok(()), Err)
    }

    async fn stop(&mut self, ranks: &[RankId]) -> Result<(), Error> {
        let mut endings = Vec::new();
        for id in ranks {
            // A pod that has no node ignores deadlines, and has no log to keep.
            let has_node = self.pods.get(id).is_some_and(|pod| pod.status.node.is_some());
            endings.push((*id, if has_node { Ending::Deadline } else { Ending::Delete }));
        }
        self.end_pods(endings).await
    }

    async fn abandon(&mut self, ranks: &[RankId]) -> Result<(), Error> {
        self.end_pods(ranks.iter().map(|id| (*id, Ending::DeleteAtOnce)).collect()).await
    }

    async fn delete_attempt_resources(&mut self, attempt: u32) -> Result<(), Error> {
        let cluster = &self.cluster;
        let run = &self.record.run;
        let objects = AttemptObjects::new(run, attempt)?;
        let deletions = stream::iter(objects.shared()).boxed().map(async |object| {
            let text = |pointer: &str| object.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
            cluster.delete(text("/apiVersion"), text("/kind"), text("/metadata/name"), &DeleteParams::default()).await
        });
        let results: Vec<Result<(), Error>> = deletions.buffer_unordered(CALLS_AT_ONCE).collect().await;
        // An account that was refused an object is also refused its deletion, and the run must still end.
        let was_refused = self.record.status.causes.last().is_some_and(|cause| cause.fault == Fault::Refused);
        if !was_refused {
            results.into_iter().collect::<Result<(), Error>>()?;
        }
        let was_deleted =
            |rank: &RankStatus| rank.id.attempt == attempt && rank.state == RankState::Failed(Fault::Deleted);
        if self.pods.values().any(|pod| was_deleted(&pod.status)) {
            gang_scheduler::release_deleted_pods(cluster, run, attempt).await?;
        }
        Ok(())
    }

    async fn detach(&mut self, image: Option<&SupervisorImage>, _: &dyn Observer) -> Result<(), Error> {
        let no_image = || Error::misuse("there is no image for the supervisor", "set kubernetes.supervisorImage");
        detach::start_supervisor(&self.cluster, &self.record.run, image.ok_or_else(no_image)?).await
    }
}
