//! A pod that mounts a run's `storage` and runs Podwright itself, so that the volume can be read with no rank there.
//!
//! It is never left behind: its client deletes it, it ends soon after its client does, and the run's record owns it.

mod manifest;

use std::time::{Duration, Instant};

use async_trait::async_trait;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, ListParams};
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use self::manifest::{LABEL, Manifest, Placement, ROOT, beside, command, users_to_try};
use super::api::Cluster;
use super::events::last_warning;
use super::pod_facts::{PodFacts, detail};
use super::rank_status::blocker_and_detail;
use super::watch::pod_selector;
use super::{exec, pod, record};
use crate::error::Error;
use crate::exec::{ExecRequest, ExecSession};
use crate::framework::Process;
use crate::rank::Recovery;
use crate::record::{Run, RunStatus};
use crate::storage::{SERVE_TASK, Storage, StorageHost, StorageOptions};

/// A volume that a lost node held is attached elsewhere only after six minutes.
const START_WITHIN: Duration = Duration::from_secs(420);
const LOOK_FOR_REASON_EVERY: Duration = Duration::from_secs(3);

struct StoragePod {
    cluster: Cluster,
    run: Run,
    volume: Value,
    options: StorageOptions,
    /// Set before the pod is created.
    name: Option<String>,
}

pub(super) fn open(cluster: &Cluster, run: &Run, options: StorageOptions) -> Result<Storage, Error> {
    let Some(volume) = run.gang().storage.clone() else {
        let hint = "on Kubernetes, only runs with `storage` have one";
        return Err(Error::misuse(format!("run {} has no output folder", run.name), hint));
    };
    Ok(Storage::new(StoragePod { cluster: cluster.clone(), run: run.clone(), volume, options, name: None }))
}

impl StoragePod {
    async fn pods(&self, params: ListParams) -> Result<Vec<PodFacts>, Error> {
        self.cluster.list_all(params, |pod: Pod| Some(PodFacts::from(pod))).await
    }

    /// The latest attempt's first. Where none is left, what the record says that they were.
    async fn rank_pods(&self, status: &RunStatus) -> Result<Vec<PodFacts>, Error> {
        let run = &self.run;
        let mut pods = self.pods(ListParams::default().labels(&pod_selector(run))).await?;
        pods.retain(|pod| pod.spec.node_name.is_some());
        let number = |pod: &PodFacts, label| pod.label(label).and_then(|text| text.parse::<i64>().ok()).unwrap_or(0);
        pods.sort_by_key(|pod| (-number(pod, "podwright.io/attempt"), number(pod, "podwright.io/rank")));
        if pods.is_empty() {
            for rank in run.gang().first_rank_of_each_shape() {
                let process = Process { command: None, env: Default::default() };
                let mut object = pod::pod(run, status.rank_id(rank), process);
                object["spec"]["nodeName"] = json!(status.ranks.get(&rank).and_then(|result| result.node.as_ref()));
                pods.extend(serde_json::from_value::<Pod>(object).ok().map(PodFacts::from));
            }
        }
        Ok(pods)
    }

    async fn placement(&self, ranks: &[PodFacts]) -> Result<Placement, Error> {
        let first_rank = ranks.first().map(beside).unwrap_or_default();
        if self.volume["hostPath"].is_object() {
            return Ok(first_rank);
        }
        // A ReadWriteOnce volume can be mounted only on the node that has it, whichever run that is for.
        if let Some(claim) = self.volume["persistentVolumeClaim"]["claimName"].as_str() {
            let holder = |pod: Pod| {
                let pod = PodFacts::from(pod);
                let mut claims = pod.spec.volumes.iter().flatten().filter_map(|it| it.persistent_volume_claim.as_ref());
                let holds_it = claims.any(|other| other.claim_name == claim) && !pod.is_deleted();
                holds_it.then(|| beside(&pod))
            };
            let running = ListParams::default().fields("status.phase=Running");
            if let Some(placement) = self.cluster.list_all(running, holder).await?.into_iter().next() {
                return Ok(placement);
            }
        }
        Ok(Placement { node: None, ..first_rank })
    }

    async fn create(&mut self) -> Result<String, Error> {
        self.close().await;
        let run = &self.run;
        let Some(image) = &self.options.image else {
            return Err(Error::misuse("there is no image of Podwright for the storage's pod", "pass --registry"));
        };
        self.cluster.check_right("exec").await?;
        let Some(owner) = record::fetch(&self.cluster, &run.name).await? else {
            return Err(Error::new(format!("run {} has been removed", run.name), "see `podwright status`"));
        };
        // Those of commands that were killed.
        for ended in self.pods(ListParams::default().labels(&format!("{LABEL}={}", run.id))).await? {
            if let Some(name) = ended.metadata.name.as_ref().filter(|_| ended.has_final_phase()) {
                self.delete(name).await;
            }
        }
        let ranks = self.rank_pods(&record::read_status(&owner)?).await?;
        let placement = self.placement(&ranks).await?;
        let name = run.object_name(0, &format!("storage-{:06x}", fastrand::u32(..1 << 24)));
        self.name = Some(name.clone());
        let is_writable = self.options.is_writable;
        let manifest = Manifest {
            run,
            name: &name,
            image,
            volume: &self.volume,
            is_writable,
            ranks: &ranks,
            placement: &placement,
        };
        let mut is_root_refused = false;
        for user in users_to_try(&ranks) {
            match self.cluster.create::<IgnoredAny>(manifest.object(user), Some(&owner)).await {
                Ok(_) => break,
                Err(error) if user == ROOT && !error.is_transient() => is_root_refused = true,
                Err(error) => return Err(error),
            }
        }
        if is_root_refused {
            let note = "the namespace refuses a pod that runs as root, so files that only root may read cannot be read";
            self.options.observer.note(note.to_owned());
        }
        Ok(name)
    }

    async fn read(&self, name: &str) -> Result<Option<PodFacts>, Error> {
        let api = self.cluster.api::<Pod>();
        Ok(self.cluster.call("read a Pod", || api.get_opt(name)).await?.map(PodFacts::from))
    }

    async fn wait_until_running(&self, name: &str) -> Result<(), Error> {
        let subject = format!("the pod that reads the storage of run {}", self.run.name);
        let began = Instant::now();
        let mut looked_at = began;
        let mut reason = String::new();
        loop {
            let Some(pod) = self.read(name).await? else {
                return Err(Error::transient(format!("{subject} was deleted"), "run the command again"));
            };
            if pod.is_main_running() {
                return Ok(());
            }
            if pod.has_main_run() || pod.has_final_phase() {
                let cause = match pod.exit() {
                    Some(exit) => detail(&exit.reason, &exit.message),
                    None => detail(&pod.status.reason, &pod.status.message),
                };
                let hint = "`kubernetes.supervisorImage`, if it is set, must have this release's podwright on its PATH";
                return Err(Error::new(format!("{subject} has ended: {}", cause.trim()), hint));
            }
            if looked_at.elapsed() > LOOK_FOR_REASON_EVERY {
                looked_at = Instant::now();
                let (blocker, mut latest) = blocker_and_detail(&pod);
                if let (true, Some(uid)) = (latest.is_empty(), &pod.metadata.uid) {
                    latest = last_warning(&self.cluster, uid).await.unwrap_or_default();
                }
                if !latest.is_empty() && latest != reason {
                    self.options.observer.note(format!("{subject} is waiting: {latest}"));
                    reason = latest;
                }
                if began.elapsed() > longest_wait(blocker.recovery()) {
                    let hint = "check the run's `storage`, and that the cluster can pull from --registry";
                    return Err(Error::new(format!("{subject} has not started: {reason}"), hint));
                }
            }
            tokio::time::sleep(Duration::from_millis(150)).await;
        }
    }

    async fn delete(&self, name: &str) {
        _ = self.cluster.delete("v1", "Pod", name, &DeleteParams::background()).await;
    }
}

fn longest_wait(recovery: Recovery) -> Duration {
    match recovery {
        Recovery::Likely => START_WITHIN,
        Recovery::Unlikely => Duration::from_secs(30),
        Recovery::Impossible => Duration::ZERO,
    }
}

#[async_trait]
impl StorageHost for StoragePod {
    async fn start_server(&mut self) -> Result<ExecSession, Error> {
        let mut usable = None;
        if let Some(name) = &self.name
            && self
                .read(name)
                .await?
                .is_some_and(|pod| !pod.is_deleted() && pod.exit().is_none() && !pod.has_final_phase())
        {
            usable = Some(name.clone());
        }
        let name = match usable {
            Some(name) => name,
            None => self.create().await?,
        };
        self.wait_until_running(&name).await?;
        exec::start(&self.cluster, &name, ExecRequest::new(command(SERVE_TASK))).await
    }

    async fn close(&mut self) {
        if let Some(name) = self.name.take() {
            self.delete(&name).await;
        }
    }
}
