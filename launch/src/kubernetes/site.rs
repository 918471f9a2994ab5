//! One run in the cluster, seen through one watch on its pods and one on its record.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::{ConfigMap, Event as Happening, Pod};
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, Preconditions};
use kube::runtime::watcher::{self, Event};
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::api::{Cluster, Namespaced, unless};
use super::rank_state::{self, RankPod, STOP_DEADLINE};
use super::{gang_scheduler, logs, objects, pod, record};
use crate::backend::{Hope, RankId, RankState, STARTING, Seen, Site};
use crate::error::Error;
use crate::record::{Fault, Millis, Record, Status};

const CALLS_AT_ONCE: usize = 32;
/// Catches up if a watch has gone quiet without ending.
const REFRESH_EVERY: Duration = Duration::from_secs(120);
const EVENTS_EVERY: Duration = Duration::from_secs(3);

enum Change {
    Record(Box<ConfigMap>),
    Pod(RankPod),
    PodGone(RankId),
    /// What was missed can only be found by reading all again.
    Unknown,
}

pub(super) struct ClusterSite {
    cluster: Cluster,
    record: Record,
    object: ConfigMap,
    pods: BTreeMap<RankId, RankPod>,
    /// What events say of pods that are starting, by UID.
    reasons: HashMap<String, (Hope, String)>,
    /// When failed ranks last wrote. Kubernetes gives their ends in whole seconds only.
    last_words: HashMap<RankId, Option<Millis>>,
    changes: mpsc::UnboundedReceiver<Change>,
    _watches: JoinSet<()>,
    refreshed: Option<Instant>,
    events_read: Instant,
}

/// A watcher resumes by itself after a break, and lists again if it has missed too much.
async fn watch<K: Namespaced + Send + 'static>(
    cluster: Cluster,
    config: watcher::Config,
    changes: mpsc::UnboundedSender<Change>,
    read: fn(Event<K>) -> Option<Change>,
) {
    let mut events = watcher::watcher(cluster.api::<K>(), config.page_size(250)).boxed();
    let mut has_listed = false;
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::InitDone) if std::mem::replace(&mut has_listed, true) => _ = changes.send(Change::Unknown),
            Ok(event) => read(event).into_iter().for_each(|change| _ = changes.send(change)),
            Err(_) => {
                // Reading all again is also how the user comes to hear that the server is away.
                _ = changes.send(Change::Unknown);
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }
}

impl ClusterSite {
    pub(super) async fn open(cluster: Cluster, record: Record) -> Result<Self, Error> {
        let (sender, changes) = mpsc::unbounded_channel();
        let mut watches = JoinSet::new();
        let pods = watcher::Config::default().labels(&pod_selector(&record));
        watches.spawn(watch(cluster.clone(), pods, sender.clone(), |event| match event {
            Event::Apply(pod) | Event::InitApply(pod) => rank_state::read(pod).map(Change::Pod),
            Event::Delete(pod) => rank_state::read(pod).map(|pod| Change::PodGone(pod.seen.id)),
            _ => None,
        }));
        let own = watcher::Config::default().fields(&format!("metadata.name={}", record.run.name));
        watches.spawn(watch(cluster.clone(), own, sender, |event| match event {
            Event::Apply(map) | Event::InitApply(map) => Some(Change::Record(Box::new(map))),
            Event::Delete(_) => Some(Change::Unknown),
            _ => None,
        }));
        let mut site = Self {
            cluster,
            record,
            object: ConfigMap::default(),
            pods: BTreeMap::new(),
            reasons: HashMap::new(),
            last_words: HashMap::new(),
            changes,
            _watches: watches,
            refreshed: None,
            events_read: Instant::now(),
        };
        site.refresh().await?;
        Ok(site)
    }

    fn accept(&mut self, map: ConfigMap) -> Result<(), Error> {
        if map.metadata.labels.as_ref().and_then(|labels| labels.get("podwright.io/id")) != Some(&self.record.run.id) {
            return Err(Error::new(
                format!("run {} was deleted from the cluster", self.record.run.name),
                "launch it anew",
            ));
        }
        let status = record::read_status(&map)?;
        if status.serial >= self.record.status.serial {
            self.record.status = status;
            self.object = ConfigMap { metadata: map.metadata, ..ConfigMap::default() };
        }
        Ok(())
    }

    async fn read_record(&mut self) -> Result<(), Error> {
        let map = self.cluster.record_object(&self.record.run.name).await?;
        self.accept(map.unwrap_or_default())
    }

    /// Events are a courtesy: an account that may not read them only learns less.
    async fn read_events(&mut self) {
        self.events_read = Instant::now();
        // In the order in which they happen, so that the latest stands.
        for reason in ["FailedMount", "Pulling"] {
            let params = ListParams::default().fields(&format!("involvedObject.kind=Pod,reason={reason}"));
            let read = |event: Happening| {
                let message = event.message?;
                let entry = match reason {
                    "Pulling" => (Hope::Good, "pulling its image".to_owned()),
                    _ => (if message.contains("not found") { Hope::Slim } else { Hope::Good }, message),
                };
                Some((event.involved_object.uid?, entry))
            };
            self.reasons.extend(self.cluster.list_all(params, read).await.unwrap_or_default());
        }
        let uids: HashSet<&String> = self.pods.values().filter_map(|pod| pod.uid.as_ref()).collect();
        self.reasons.retain(|uid, _| uids.contains(uid));
    }

    async fn read_last_words(&mut self) {
        let attempt = self.record.status.attempt;
        let failed = self
            .pods
            .values()
            .map(|pod| &pod.seen)
            .filter(|seen| seen.id.attempt == attempt && seen.state == RankState::Failed(Fault::Exit));
        let failed: Vec<&Seen> = failed.collect();
        let first = failed.iter().map(|seen| seen.ended).min();
        let tied: Vec<RankId> = failed.iter().filter(|seen| Some(seen.ended) == first).map(|seen| seen.id).collect();
        if tied.len() > 1 && self.record.status.causes.last().is_none_or(|cause| cause.attempt < attempt) {
            let (cluster, run) = (&self.cluster, &self.record.run);
            let reads = stream::iter(tied)
                .map(async |id| (id, logs::last_written(cluster, &run.rank_name(id.attempt, id.rank)).await));
            self.last_words = reads.buffer_unordered(CALLS_AT_ONCE).collect().await;
        }
    }

    /// Deletes a pod, or with no `params` stops it and keeps it. Returns the pod as it then is.
    async fn end_pod(&self, id: RankId, params: Option<DeleteParams>) -> Result<(RankId, Option<RankPod>), Error> {
        let (api, name) = (self.cluster.api::<Pod>(), self.record.run.rank_name(id.attempt, id.rank));
        let uid = self.pods.get(&id).and_then(|pod| pod.uid.clone());
        let pod = match params {
            Some(params) => {
                let params = params.preconditions(Preconditions { uid, resource_version: None });
                self.cluster.delete("v1", "Pod", &name, &params).await?;
                self.cluster.call("read a Pod", || api.get_opt(&name)).await?
            }
            None => {
                let patch = Patch::Merge(json!({"spec": {"activeDeadlineSeconds": STOP_DEADLINE}}));
                self.cluster
                    .call("stop a Pod", async || unless(404, api.patch(&name, &PatchParams::default(), &patch).await))
                    .await?
            }
        };
        Ok((id, pod.and_then(rank_state::read)))
    }

    async fn end_pods(&mut self, ranks: Vec<(RankId, Option<DeleteParams>)>) -> Result<(), Error> {
        let this = &*self;
        let calls = stream::iter(ranks).map(|(id, params)| this.end_pod(id, params));
        for (id, pod) in calls.buffer_unordered(CALLS_AT_ONCE).try_collect::<Vec<_>>().await? {
            self.pods.remove(&id);
            self.pods.extend(pod.map(|pod| (id, pod)));
        }
        Ok(())
    }
}

fn pod_selector(record: &Record) -> String {
    format!("podwright.io/run={},podwright.io/id={},podwright.io/rank", record.run.name, record.run.id)
}

#[async_trait]
impl Site for ClusterSite {
    fn record(&self) -> &Record {
        &self.record
    }

    fn ranks(&self) -> Vec<Seen> {
        let refine = |pod: &RankPod| {
            let mut seen = pod.seen.clone();
            if let Some((hope, detail)) =
                pod.uid.as_ref().and_then(|uid| self.reasons.get(uid)).filter(|_| seen.detail == STARTING)
            {
                (seen.state, seen.detail) = (RankState::Waiting(*hope), detail.clone());
            }
            if let Some((second, Some(written))) = seen.ended.zip(self.last_words.get(&seen.id)) {
                seen.ended = Some((*written).clamp(second, second + 999));
            }
            seen
        };
        self.pods.values().map(refine).collect()
    }

    /// A kubelet looks at its containers once a second.
    fn lag(&self) -> Duration {
        Duration::from_millis(1500)
    }

    async fn refresh(&mut self) -> Result<(), Error> {
        self.read_record().await?;
        let params = ListParams::default().labels(&pod_selector(&self.record));
        self.pods =
            self.cluster.list_all(params, rank_state::read).await?.into_iter().map(|pod| (pod.seen.id, pod)).collect();
        self.read_last_words().await;
        self.refreshed = Some(Instant::now());
        Ok(())
    }

    async fn wait(&mut self) -> Result<(), Error> {
        let mut changes = Vec::new();
        _ = tokio::time::timeout(Duration::from_millis(200), self.changes.recv_many(&mut changes, usize::MAX)).await;
        for change in changes {
            match change {
                Change::Record(map) => self.accept(*map)?,
                Change::Pod(pod) => _ = self.pods.insert(pod.seen.id, pod),
                Change::PodGone(id) => _ = self.pods.remove(&id),
                Change::Unknown => self.refreshed = None,
            }
        }
        if self.refreshed.is_none_or(|at| at.elapsed() > REFRESH_EVERY) {
            self.refresh().await?;
        }
        if self.events_read.elapsed() > EVENTS_EVERY && self.pods.values().any(|pod| pod.seen.detail == STARTING) {
            self.read_events().await;
        }
        Ok(())
    }

    async fn store(&mut self, status: Status) -> Result<(), Error> {
        let (api, name) = (self.cluster.api::<ConfigMap>(), &self.record.run.name);
        let patch = Patch::Merge(record::status_change(&status, self.object.metadata.resource_version.as_deref()));
        let send =
            async || Ok(unless(404, unless(409, api.patch(name, &PatchParams::default(), &patch).await))?.flatten());
        match self.cluster.call("update the run's record", send).await? {
            Some(map) => self.accept(map),
            None => self.read_record().await,
        }
    }

    async fn create(&mut self, ranks: &[usize], cancel: &CancellationToken) -> Result<(), Error> {
        let (cluster, run, owner) = (&self.cluster, &self.record.run, Some(&self.object));
        let addresses = &objects::addresses(run, self.record.status.attempt);
        let shared = stream::iter(objects::attempt(run, addresses)?)
            .map(async |object| cluster.create::<IgnoredAny>(&object, owner).await);
        shared.buffer_unordered(CALLS_AT_ONCE).try_collect::<Vec<_>>().await?;

        // After a refusal no more are begun, but those under way are awaited, so that none appears unseen later.
        let enough = &cancel.child_token();
        let create = async |rank: usize| {
            let created =
                cluster.create::<Pod>(&pod::pod(run, rank, addresses), owner).await.inspect_err(|_| enough.cancel())?;
            let (api, name) = (cluster.api::<Pod>(), run.rank_name(addresses.attempt, rank));
            let pod =
                if created.is_some() { created } else { cluster.call("read a Pod", || api.get_opt(&name)).await? };
            Ok(pod.and_then(rank_state::read))
        };
        let calls = stream::iter(ranks.to_vec()).take_while(|_| std::future::ready(!enough.is_cancelled())).map(create);
        let results: Vec<Result<Option<RankPod>, Error>> = calls.buffer_unordered(CALLS_AT_ONCE).collect().await;
        self.pods.extend(results.iter().flatten().flatten().map(|pod| (pod.seen.id, pod.clone())));
        results.into_iter().try_for_each(|result| result.map(drop))
    }

    /// A pod that has no node ignores deadlines, and has no log to keep.
    async fn stop(&mut self, ranks: &[RankId]) -> Result<(), Error> {
        let has_node = |id: &RankId| self.pods.get(id).is_some_and(|pod| pod.seen.node.is_some());
        self.end_pods(ranks.iter().map(|id| (*id, (!has_node(id)).then(DeleteParams::default))).collect()).await
    }

    async fn abandon(&mut self, ranks: &[RankId]) -> Result<(), Error> {
        self.end_pods(ranks.iter().map(|id| (*id, Some(DeleteParams::default().grace_period(0)))).collect()).await
    }

    async fn release(&mut self, attempt: u32) -> Result<(), Error> {
        let (cluster, run) = (&self.cluster, &self.record.run);
        let deletions = stream::iter(objects::attempt(run, &objects::addresses(run, attempt))?).map(async |object| {
            let text = |pointer: &str| object.pointer(pointer).and_then(|value| value.as_str()).unwrap_or_default();
            cluster.delete(text("/apiVersion"), text("/kind"), text("/metadata/name"), &DeleteParams::default()).await
        });
        let results: Vec<Result<(), Error>> = deletions.buffer_unordered(CALLS_AT_ONCE).collect().await;
        // An account that was refused an object is also refused its deletion, and the run must still end.
        let was_refused = self.record.status.causes.last().is_some_and(|cause| cause.fault == Fault::Refused);
        results.into_iter().filter(|_| !was_refused).collect::<Result<(), Error>>()?;
        if self
            .pods
            .values()
            .any(|pod| pod.seen.id.attempt == attempt && pod.seen.state == RankState::Failed(Fault::Deleted))
        {
            gang_scheduler::release_deleted_pods(cluster, run, attempt).await?;
        }
        Ok(())
    }
}
