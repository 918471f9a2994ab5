//! Creates an attempt's objects, and lets its pods be scheduled in the order of their constraints.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::api::Patch;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::{CALLS_AT_ONCE, ClusterRun};
use crate::backend::RunHandle;
use crate::backends::kubernetes::attempt::AttemptObjects;
use crate::backends::kubernetes::gang_scheduler::is_kueue;
use crate::backends::kubernetes::kueue;
use crate::backends::kubernetes::rank_status::{self, RankPod};
use crate::backends::kubernetes::server_messages::{Leftover, leftover_in_quota};
use crate::backends::kubernetes::{logs, placement};
use crate::error::{Error, ErrorKind};
use crate::observer::Observer;
use crate::rank::RankId;

/// A quota still counts a pod for a moment after its program has ended, as that of the job before may just have.
const QUOTA_CATCHES_UP_WITHIN: Duration = Duration::from_secs(8);
const ORDER_KEPT_BEFORE_HAND_OVER: Duration = Duration::from_secs(10);

/// For each group of ranks that must still wait, the pod that it waits for.
pub(super) type GatedGroups<'a> = HashMap<usize, &'a RankPod>;

struct CreatedPod {
    pod: Option<RankPod>,
    is_managed_by_kueue: bool,
}

impl ClusterRun {
    pub(super) async fn create_ranks(
        &mut self,
        ranks: &[RankId],
        cancel: &CancellationToken,
        observer: &dyn Observer,
    ) -> Result<(), Error> {
        let objects = self.objects_to_create().await?;
        let began = Instant::now();
        let mut missing = ranks.to_vec();
        loop {
            let error = match self.create_objects(&objects, missing.clone(), cancel, observer).await {
                Err(error) if error.kind == ErrorKind::OverQuota => error,
                other => return other,
            };
            if began.elapsed() > QUOTA_CATCHES_UP_WITHIN {
                return Err(error);
            }
            self.delete_leftovers(&error).await?;
            if cancel.run_until_cancelled(tokio::time::sleep(Duration::from_secs(1))).await.is_none() {
                return Ok(());
            }
            missing.retain(|id| self.pods.get(*id).is_none());
        }
    }

    async fn objects_to_create(&self) -> Result<AttemptObjects, Error> {
        let run = &self.record.run;
        let mut status = self.record.status.clone();
        let mut objects = AttemptObjects::new(run, status.attempt)?;
        if is_kueue(run) {
            // A helper's new pod must have the shape of its last, or Kueue evicts the gang.
            status.helper_restarts.clear();
        }
        objects.find_priority_kind(&self.cluster).await?;
        objects.blamed_nodes = status.nodes_to_avoid().into_iter().map(str::to_owned).collect();
        Ok(objects)
    }

    async fn create_objects(
        &mut self,
        objects: &AttemptObjects,
        ranks: Vec<RankId>,
        cancel: &CancellationToken,
        observer: &dyn Observer,
    ) -> Result<(), Error> {
        let this = &*self;
        if ranks.iter().any(|id| id.restart == 0) {
            let shared = stream::iter(objects.shared()).boxed();
            let calls = shared.map(|object| this.create_shared_object(object));
            let results: Vec<Result<(), Error>> = calls.buffer_unordered(CALLS_AT_ONCE).collect().await;
            results.into_iter().collect::<Result<(), Error>>()?;
        }

        // After a refusal no more are begun, but those under way are awaited, so that none appears unseen later.
        let give_up = &cancel.child_token();
        let pods = stream::iter(objects.pods(ranks)).boxed();
        let calls = pods
            .take_while(|_| std::future::ready(!give_up.is_cancelled()))
            .map(async |(id, object)| this.create_pod(id, object).await.inspect_err(|_| give_up.cancel()));
        let results: Vec<Result<CreatedPod, Error>> = calls.buffer_unordered(CALLS_AT_ONCE).collect().await;
        let mut first_error = None;
        for result in results {
            match result {
                Ok(CreatedPod { pod: Some(pod), is_managed_by_kueue }) => {
                    if is_kueue(&self.record.run) && !is_managed_by_kueue && !self.has_warned_of_kueue {
                        observer.warn(format!("job {}: {}", self.record.run.plan.job, kueue::NOT_GATED));
                        self.has_warned_of_kueue = true;
                    }
                    self.pods.update(pod);
                }
                Ok(CreatedPod { pod: None, .. }) => {}
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        first_error.map_or(Ok(()), Err)
    }

    /// A full quota refuses an object even if it exists already, so each is sent only until it is known to.
    async fn create_shared_object(&self, object: Value) -> Result<(), Error> {
        let name = format!("{} {}", object["kind"], object["metadata"]["name"]);
        if !self.shared_objects.lock().contains(&name) {
            self.cluster.create::<IgnoredAny>(object, Some(&self.record_object)).await?;
            self.shared_objects.lock().insert(name);
        }
        Ok(())
    }

    /// Returns the pod, whoever created it.
    async fn create_pod(&self, id: RankId, mut object: Value) -> Result<CreatedPod, Error> {
        if self.placement.is_gated(id.rank) {
            placement::add_gate(&mut object);
        }
        let name = self.record.run.instance_name(id);
        let pod = match self.cluster.create::<Pod>(object, Some(&self.record_object)).await {
            Ok(Some(created)) => Some(created),
            Ok(None) => self.read_pod(&name).await?,
            Err(error) if error.kind == ErrorKind::OverQuota => Some(self.read_pod(&name).await?.ok_or(error)?),
            Err(error) => return Err(error),
        };
        let is_managed_by_kueue = pod.as_ref().is_some_and(kueue::manages);
        Ok(CreatedPod { pod: pod.and_then(rank_status::read), is_managed_by_kueue })
    }

    /// What earlier attempts have left for the sake of their logs must not cost the run its restart.
    async fn delete_leftovers(&mut self, over_quota: &Error) -> Result<(), Error> {
        let status = &self.record.status;
        match leftover_in_quota(&over_quota.message) {
            Some(Leftover::EndedPods) => {
                let is_leftover = |pod: &&RankPod| {
                    pod.id() < status.rank_id(pod.id().rank) && !pod.is_alive() && !pod.is_deleted && !pod.is_gone
                };
                let leftovers: Vec<RankId> = self.pods.iter().filter(is_leftover).map(RankPod::id).collect();
                self.abandon_ranks(&leftovers).await
            }
            Some(Leftover::SavedLogs) if status.attempt > 1 => {
                logs::delete_saved(&self.cluster, &self.record.run, status.attempt - 1).await
            }
            _ => Ok(()),
        }
    }

    pub(super) fn has_placement_gate(&self, pod: &RankPod) -> bool {
        pod.gates.iter().any(|gate| gate == placement::GATE) && self.is_to_be_placed(pod)
    }

    fn is_to_be_placed(&self, pod: &RankPod) -> bool {
        let id = pod.id();
        let is_current = id.rank < self.record.run.gang().ranks.len() && self.record.status.is_current(id);
        is_current && pod.node().is_none() && !pod.has_ended()
    }

    pub(super) fn gated_groups(&self) -> GatedGroups<'_> {
        let group = |pod: &RankPod| self.placement.group(pod.id().rank);
        let gated: HashSet<usize> = self.pods.iter().filter(|pod| self.has_placement_gate(pod)).map(group).collect();
        let mut waiting = HashMap::new();
        if gated.is_empty() {
            return waiting;
        }
        let mut unplaced: Vec<&RankPod> = self.pods.iter().filter(|pod| self.is_to_be_placed(pod)).collect();
        // Only a pod that the scheduler has seen can say why it has no node.
        unplaced.sort_by_key(|pod| self.has_placement_gate(pod));
        for own in gated {
            if let Some(first) = unplaced.iter().find(|pod| self.placement.waits_for(own, group(pod))) {
                waiting.insert(own, *first);
            }
        }
        waiting
    }

    /// For an attempt whose pods have all been created.
    pub(super) async fn lift_gates(&mut self) -> Result<(), Error> {
        let waiting = self.gated_groups();
        let mut free = Vec::new();
        for pod in self.pods.iter().filter(|pod| self.has_placement_gate(pod)) {
            if !waiting.contains_key(&self.placement.group(pod.id().rank)) {
                free.push(pod.id());
            }
        }
        self.lift_gates_of(free).await
    }

    /// For a hand-over to a supervisor that may know no gates. The order is kept only while pods find nodes quickly.
    pub(super) async fn lift_all_gates(&mut self) -> Result<(), Error> {
        let began = Instant::now();
        loop {
            self.lift_gates().await?;
            let gated: Vec<RankId> =
                self.pods.iter().filter(|pod| self.has_placement_gate(pod)).map(RankPod::id).collect();
            if gated.is_empty() || began.elapsed() > ORDER_KEPT_BEFORE_HAND_OVER {
                return self.lift_gates_of(gated).await;
            }
            self.wait().await?;
        }
    }

    async fn lift_gates_of(&mut self, free: Vec<RankId>) -> Result<(), Error> {
        let this = &*self;
        let patch =
            &Patch::Strategic(json!({"spec": {"schedulingGates": [{"name": placement::GATE, "$patch": "delete"}]}}));
        let lift = async |id: RankId| Ok::<_, Error>((id, this.patch_pod(id, "let a Pod be scheduled", patch).await?));
        let pods: Vec<_> = stream::iter(free).map(lift).buffer_unordered(CALLS_AT_ONCE).try_collect().await?;
        for (id, pod) in pods {
            self.note_pod(id, pod);
        }
        Ok(())
    }
}
