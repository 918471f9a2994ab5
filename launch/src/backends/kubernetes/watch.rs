//! Watches runs' pods and records. A run has watches of its own, and all cells of a workflow share theirs.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::ResourceExt;
use kube::runtime::watcher::{self, Event};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::api::{Cluster, Namespaced, PAGE_SIZE};
use super::objects::CELL_LABEL;
use super::rank_status::{self, RankPod};
use super::record::KEY_LABEL;
use crate::record::Run;

#[derive(Clone)]
pub(super) enum Change {
    Record(Box<ConfigMap>),
    Pod(Box<RankPod>),
    /// With its last state.
    PodGone(Box<RankPod>),
    /// What was missed can only be found by reading everything again.
    Unknown,
}

/// The changes of one run, from now on.
pub(super) struct RunWatch {
    changes: mpsc::UnboundedReceiver<Change>,
    _watches: Arc<Watches>,
}

/// The watches of each workflow's cells. They last as long as this does, since one cell may end before the next begins.
#[derive(Default)]
pub(super) struct CellWatches {
    by_workflow: Mutex<HashMap<String, Arc<Watches>>>,
}

/// One watch of pods and one of records. They end when this is dropped.
struct Watches {
    listeners: Arc<Listeners>,
    _tasks: JoinSet<()>,
}

#[derive(Default)]
struct Listeners(Mutex<Vec<Listener>>);

struct Listener {
    run: Arc<Run>,
    changes: mpsc::UnboundedSender<Change>,
}

pub(super) fn pod_selector(run: &Run) -> String {
    format!("podwright.io/run={},podwright.io/id={},podwright.io/rank", run.name, run.id)
}

impl CellWatches {
    /// A run that is no cell gets watches of its own.
    pub(super) fn watch(&self, cluster: &Cluster, run: &Arc<Run>) -> RunWatch {
        if run.plan.cell.is_none() {
            return RunWatch::start(cluster, run);
        }
        let workflow = &run.plan.workflow;
        let mut by_workflow = self.by_workflow.lock();
        let watches = by_workflow.entry(workflow.clone()).or_insert_with(|| {
            let with_label = |label: &str| {
                watcher::Config::default().labels(&format!("podwright.io/workflow={workflow},{CELL_LABEL},{label}"))
            };
            Watches::start(cluster, with_label("podwright.io/rank"), with_label(KEY_LABEL))
        });
        watches.listen(run)
    }
}

impl RunWatch {
    pub(super) fn start(cluster: &Cluster, run: &Arc<Run>) -> Self {
        let pods = watcher::Config::default().labels(&pod_selector(run));
        let record = watcher::Config::default().fields(&format!("metadata.name={}", run.name));
        Watches::start(cluster, pods, record).listen(run)
    }

    /// Waits a moment for the first change.
    pub(super) async fn changes(&mut self) -> Vec<Change> {
        let mut changes = Vec::new();
        _ = tokio::time::timeout(Duration::from_millis(200), self.changes.recv_many(&mut changes, usize::MAX)).await;
        changes
    }
}

impl Watches {
    fn start(cluster: &Cluster, pods: watcher::Config, records: watcher::Config) -> Arc<Self> {
        let listeners = Arc::<Listeners>::default();
        let mut tasks = JoinSet::new();
        tasks.spawn(watch(cluster.clone(), pods, Arc::clone(&listeners), pod_change));
        tasks.spawn(watch(cluster.clone(), records, Arc::clone(&listeners), record_change));
        Arc::new(Self { listeners, _tasks: tasks })
    }

    fn listen(self: &Arc<Self>, run: &Arc<Run>) -> RunWatch {
        let (sender, changes) = mpsc::unbounded_channel();
        let mut listeners = self.listeners.0.lock();
        listeners.retain(|listener| !listener.changes.is_closed());
        listeners.push(Listener { run: Arc::clone(run), changes: sender });
        RunWatch { changes, _watches: Arc::clone(self) }
    }
}

impl Listeners {
    fn tell(&self, change: &Change, is_concerned: impl Fn(&Run) -> bool) {
        for listener in self.0.lock().iter().filter(|listener| is_concerned(&listener.run)) {
            _ = listener.changes.send(change.clone());
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Presence {
    Exists,
    Deleted,
}

fn pod_change(pod: Pod, presence: Presence) -> Option<Change> {
    let pod = Box::new(rank_status::read(pod)?);
    Some(if presence == Presence::Exists { Change::Pod(pod) } else { Change::PodGone(pod) })
}

fn record_change(map: ConfigMap, presence: Presence) -> Option<Change> {
    Some(if presence == Presence::Exists { Change::Record(Box::new(map)) } else { Change::Unknown })
}

/// A watcher resumes by itself after a break, and lists again if it has missed too much.
async fn watch<K: Namespaced + Send + 'static>(
    cluster: Cluster,
    config: watcher::Config,
    listeners: Arc<Listeners>,
    read: fn(K, Presence) -> Option<Change>,
) {
    let pass_on = |object: K, presence: Presence| {
        let name = object.labels().get("podwright.io/run").cloned().unwrap_or_default();
        let id = object.labels().get("podwright.io/id").cloned().unwrap_or_default();
        if let Some(change) = read(object, presence) {
            listeners.tell(&change, |run| run.name == name && run.id == id);
        }
    };
    let mut events = watcher::watcher(cluster.api::<K>(), config.page_size(PAGE_SIZE)).boxed();
    let mut has_listed = false;
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => {}
            Ok(Event::InitDone) if has_listed => listeners.tell(&Change::Unknown, |_| true),
            Ok(Event::InitDone) => has_listed = true,
            Ok(Event::Apply(object) | Event::InitApply(object)) => pass_on(object, Presence::Exists),
            Ok(Event::Delete(object)) => pass_on(object, Presence::Deleted),
            Err(_) => {
                // Reading everything again is also how the user hears that the server is unavailable.
                listeners.tell(&Change::Unknown, |_| true);
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }
}
