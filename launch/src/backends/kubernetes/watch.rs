//! Watches one run: its pods, and its record.

use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::runtime::watcher::{self, Event};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::api::{Cluster, Namespaced, PAGE_SIZE};
use super::rank_status::{self, RankPod};
use crate::record::Run;

pub(super) enum Change {
    Record(Box<ConfigMap>),
    Pod(Box<RankPod>),
    /// With its last state.
    PodGone(Box<RankPod>),
    /// What was missed can only be found by reading everything again.
    Unknown,
}

/// The watches end when this is dropped.
pub(super) struct RunWatch {
    changes: mpsc::UnboundedReceiver<Change>,
    _tasks: JoinSet<()>,
}

pub(super) fn pod_selector(run: &Run) -> String {
    format!("podwright.io/run={},podwright.io/id={},podwright.io/rank", run.name, run.id)
}

impl RunWatch {
    pub(super) fn start(cluster: &Cluster, run: &Run) -> Self {
        let (sender, changes) = mpsc::unbounded_channel();
        let mut tasks = JoinSet::new();
        let pods = watcher::Config::default().labels(&pod_selector(run));
        tasks.spawn(watch(cluster.clone(), pods, sender.clone(), |event| match event {
            Event::Apply(pod) | Event::InitApply(pod) => rank_status::read(pod).map(Box::new).map(Change::Pod),
            Event::Delete(pod) => rank_status::read(pod).map(Box::new).map(Change::PodGone),
            _ => None,
        }));
        let record = watcher::Config::default().fields(&format!("metadata.name={}", run.name));
        tasks.spawn(watch(cluster.clone(), record, sender, |event| match event {
            Event::Apply(map) | Event::InitApply(map) => Some(Change::Record(Box::new(map))),
            Event::Delete(_) => Some(Change::Unknown),
            _ => None,
        }));
        Self { changes, _tasks: tasks }
    }

    /// Waits a moment for the first change.
    pub(super) async fn changes(&mut self) -> Vec<Change> {
        let mut changes = Vec::new();
        _ = tokio::time::timeout(Duration::from_millis(200), self.changes.recv_many(&mut changes, usize::MAX)).await;
        changes
    }
}

/// A watcher resumes by itself after a break, and lists again if it has missed too much.
async fn watch<K: Namespaced + Send + 'static>(
    cluster: Cluster,
    config: watcher::Config,
    changes: mpsc::UnboundedSender<Change>,
    read: fn(Event<K>) -> Option<Change>,
) {
    let mut events = watcher::watcher(cluster.api::<K>(), config.page_size(PAGE_SIZE)).boxed();
    let mut has_listed = false;
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::InitDone) if has_listed => _ = changes.send(Change::Unknown),
            Ok(Event::InitDone) => has_listed = true,
            Ok(event) => {
                if let Some(change) = read(event) {
                    _ = changes.send(change);
                }
            }
            Err(_) => {
                // Reading everything again is also how the user hears that the server is unavailable.
                _ = changes.send(Change::Unknown);
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }
}
