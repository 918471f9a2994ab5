//! Ends pods, and removes what an attempt's ranks shared.

use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt, stream};
use kube::api::{DeleteParams, Patch, Preconditions};
use serde_json::{Value, json};

use super::{CALLS_AT_ONCE, ClusterRun};
use crate::backends::kubernetes::attempt::AttemptObjects;
use crate::backends::kubernetes::gang_scheduler;
use crate::backends::kubernetes::pod_facts::STOP_DEADLINE;
use crate::backends::kubernetes::rank_status::{self, RankPod};
use crate::error::Error;
use crate::rank::{Fault, RankId};

/// A kubelet that waits for a volume or a pull does not look at a pod's deadline until that wait is over.
const UNSTARTED_POD_STOPS_WITHIN: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    /// Stops the pod with its grace period, and keeps it with its log.
    Deadline,
    Delete,
    DeleteAtOnce,
    /// At once, unless it has changed since it was last seen.
    DeleteIfUnchanged,
}

impl ClusterRun {
    pub(super) async fn stop_ranks(&mut self, ranks: &[RankId]) -> Result<(), Error> {
        let mut endings = Vec::new();
        for &id in ranks {
            // A pod that has no node ignores deadlines, and has no log to keep.
            let has_node = self.pods.get(id).is_some_and(|pod| pod.node().is_some());
            endings.push((id, if has_node { Ending::Deadline } else { Ending::Delete }));
        }
        self.end_pods(endings).await
    }

    pub(super) async fn abandon_ranks(&mut self, ranks: &[RankId]) -> Result<(), Error> {
        self.end_pods(ranks.iter().map(|id| (*id, Ending::DeleteAtOnce)).collect()).await
    }

    /// Nothing has run in these, so they have nothing to save and no log.
    pub(super) async fn delete_pods_that_ignore_their_stop(&mut self) -> Result<(), Error> {
        let mut endings = Vec::new();
        for pod in self.pods.iter().filter(|pod| pod.is_alive() && pod.is_stopping() && !pod.has_anything_run) {
            let since = self.stopped_before_start.entry(pod.id()).or_insert_with(Instant::now);
            if since.elapsed() > UNSTARTED_POD_STOPS_WITHIN {
                endings.push((pod.id(), Ending::DeleteIfUnchanged));
            }
        }
        self.end_pods(endings).await
    }

    async fn end_pods(&mut self, endings: Vec<(RankId, Ending)>) -> Result<(), Error> {
        let this = &*self;
        let end = async |(id, ending): (RankId, Ending)| Ok::<_, Error>((id, this.end_pod(id, ending).await?));
        let pods: Vec<_> = stream::iter(endings).map(end).buffer_unordered(CALLS_AT_ONCE).try_collect().await?;
        for (id, pod) in pods {
            self.note_pod(id, pod);
        }
        Ok(())
    }

    /// Returns the pod as it then is.
    async fn end_pod(&self, id: RankId, ending: Ending) -> Result<Option<RankPod>, Error> {
        let params = match ending {
            Ending::Deadline => {
                let patch = Patch::Merge(json!({"spec": {"activeDeadlineSeconds": STOP_DEADLINE}}));
                return self.patch_pod(id, "stop a Pod", &patch).await;
            }
            Ending::Delete => DeleteParams::default(),
            Ending::DeleteAtOnce | Ending::DeleteIfUnchanged => DeleteParams::default().grace_period(0),
        };
        let known = self.pods.get(id);
        let preconditions = Preconditions {
            uid: known.and_then(|pod| pod.uid.clone()),
            resource_version: known.filter(|_| ending == Ending::DeleteIfUnchanged).and_then(|pod| pod.version.clone()),
        };
        let name = self.record.run.instance_name(id);
        self.cluster.delete("v1", "Pod", &name, &params.preconditions(preconditions)).await?;
        Ok(self.read_pod(&name).await?.and_then(rank_status::read))
    }

    pub(super) async fn delete_shared_objects(&mut self, attempt: u32) -> Result<(), Error> {
        self.shared_objects.lock().clear();
        let cluster = &self.cluster;
        let run = &self.record.run;
        let objects = AttemptObjects::new(run, attempt)?;
        let deletions = stream::iter(objects.shared()).boxed().map(async |object| {
            let text = |pointer: &str| object.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
            cluster.delete(text("/apiVersion"), text("/kind"), text("/metadata/name"), &DeleteParams::default()).await
        });
        let mut results: Vec<Result<(), Error>> = deletions.buffer_unordered(CALLS_AT_ONCE).collect().await;
        let known: Vec<&RankPod> = self.pods.of_attempt(attempt).collect();
        if known.len() < run.gang().ranks.len() || known.iter().any(|pod| pod.is_deleted) {
            results.push(gang_scheduler::release_deleted_pods(cluster, run, attempt).await);
        }
        // An account that was refused an object is also refused its deletion, and the run must still end.
        let was_refused = self.record.status.causes.last().is_some_and(|cause| cause.fault == Fault::Refused);
        if !was_refused {
            results.into_iter().collect::<Result<(), Error>>()?;
        }
        Ok(())
    }
}
