//! Runs on Kubernetes: a Pod for each rank, and a ConfigMap that is the run's record and owns all else.

mod api;
mod attempt;
mod client;
mod detach;
mod events;
mod exec;
mod forward;
mod gang_scheduler;
mod handle;
mod interruption;
mod known_pods;
mod kueue;
mod logs;
mod objects;
mod output_owner;
mod passed_variables;
mod placement;
mod pod;
mod pod_facts;
mod rank_status;
mod record;
mod server_messages;
mod storage_pod;
mod submissions;
mod values;
mod warm_pod;
mod watch;

use std::sync::Arc;

use async_trait::async_trait;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{DeleteParams, ListParams, Preconditions};
use tokio::net::TcpStream;
use tokio_util::sync::CancellationToken;

use self::api::Cluster;
use self::attempt::AttemptObjects;
pub(super) use self::detach::SUPERVISOR_TASK;
use self::handle::ClusterRun;
use self::logs::SharedLogs;
use self::submissions::ClusterSubmissions;
pub(super) use self::submissions::SUBMISSION_TASK;
use self::watch::{CellWatches, RunWatch};
use crate::backend::{Backend, BackendSettings, Capabilities, Delivery, Manifests, RunFilter, RunHandle};
use crate::caller_variables::CallerVariables;
use crate::error::{Error, ErrorKind};
use crate::exec::{ExecRequest, ExecSession};
use crate::framework::{Addresses, Process, Processes, STORAGE_MOUNT};
use crate::observer::LineBuffer;
use crate::rank::RankId;
use crate::record::{Run, RunRecord, RunStatus};
use crate::storage::{Storage, StorageOptions};
use crate::submission::SubmissionStore;

pub(super) const CAPABILITIES: Capabilities = Capabilities {
    delivery: Delivery::PushedImage,
    is_cluster: true,
    has_pods: true,
    has_batch_jobs: false,
    needs_supervisor_image: true,
};

pub(super) struct KubernetesBackend {
    cluster: Cluster,
    logs: SharedLogs,
    cell_watches: CellWatches,
    submissions: ClusterSubmissions,
    is_detached_supervisor: bool,
}

pub(super) async fn connect(settings: &BackendSettings) -> Result<KubernetesBackend, Error> {
    let cluster = Cluster::connect(settings.context.as_deref(), settings.namespace.as_deref()).await?;
    let is_detached_supervisor = settings.is_detached_supervisor;
    Ok(KubernetesBackend {
        logs: SharedLogs::new(cluster.clone(), settings),
        submissions: ClusterSubmissions(cluster.clone()),
        cluster,
        cell_watches: CellWatches::default(),
        is_detached_supervisor,
    })
}

pub(super) fn render(run: Run) -> Result<Box<dyn Manifests>, Error> {
    gang_scheduler::check_shapes(&run)?;
    Ok(Box::new(AttemptObjects::new(&Arc::new(run), 1)?))
}

impl KubernetesBackend {
    fn watch(&self, run: &Arc<Run>) -> RunWatch {
        // A detached supervisor may read no other run's record.
        if self.is_detached_supervisor {
            RunWatch::start(&self.cluster, run)
        } else {
            self.cell_watches.watch(&self.cluster, run)
        }
    }
}

#[async_trait]
impl Backend for KubernetesBackend {
    async fn list(&self, filter: RunFilter<'_>) -> Result<Vec<RunRecord>, Error> {
        let mut selector = record::KEY_LABEL.to_owned();
        if let Some(workflow) = filter.workflow {
            selector += &format!(",podwright.io/workflow={workflow}");
        }
        if let Some(job) = filter.job {
            selector += &objects::job_selector(job);
        }
        self.cluster.list_all(ListParams::default().labels(&selector), |map: ConfigMap| record::read(&map).ok()).await
    }

    async fn load(&self, name: &str) -> Result<Option<RunRecord>, Error> {
        record::fetch(&self.cluster, name).await?.map(|map| record::read(&map)).transpose()
    }

    async fn check(&self, run: &Run) -> Result<Vec<String>, Error> {
        let run = Arc::new(run.clone());
        warm_pod::check(run.gang())?;
        // These fail if the run is too large for its objects.
        AttemptObjects::new(&run, 1)?;
        record::object(&RunRecord { run: Arc::clone(&run), status: RunStatus::new(run.created) })?;
        let warning = gang_scheduler::check_shapes(&run)?;
        gang_scheduler::check_installed(&self.cluster, &run).await?;
        Ok(warning.into_iter().collect())
    }

    async fn dry_run(&self, run: &Run) -> Result<(), Error> {
        let mut attempt = AttemptObjects::new(&Arc::new(run.clone()), 1)?;
        attempt.find_priority_kind(&self.cluster).await?;
        let mut objects: Vec<_> = attempt.samples().collect();
        if let Some(image) = &run.plan.supervisor_image {
            objects.extend(detach::samples(run, &self.cluster.namespace, image));
        }
        objects.extend(passed_variables::secret(run, &CallerVariables::default()));
        for object in &objects {
            match self.cluster.dry_run_create(object).await {
                // The run that is to be replaced may be what fills the quota.
                Err(error) if error.kind == ErrorKind::OverQuota => {}
                other => other?,
            }
        }
        Ok(())
    }

    async fn insert(&self, record: &RunRecord) -> Result<Option<Box<dyn RunHandle>>, Error> {
        let Some(object) = self.cluster.create::<ConfigMap>(record::object(record)?, None).await? else {
            return Ok(None);
        };
        let watch = self.watch(&record.run);
        Ok(Some(Box::new(ClusterRun::new(self.cluster.clone(), &self.logs, watch, record.clone(), object))))
    }

    async fn remove(&self, record: &RunRecord) -> Result<(), Error> {
        let is_same_run = |map: &ConfigMap| record::read(map).is_ok_and(|stored| stored.run.id == record.run.id);
        let Some(map) = record::fetch(&self.cluster, &record.run.name).await?.filter(is_same_run) else {
            return Ok(());
        };
        let preconditions = Preconditions { uid: map.metadata.uid, resource_version: None };
        self.cluster
            .delete("v1", "ConfigMap", &record.run.name, &DeleteParams::background().preconditions(preconditions))
            .await
    }

    fn output_folder(&self, run: &Run) -> Option<String> {
        run.gang().storage.as_ref().map(|_| format!("{STORAGE_MOUNT}/{}", run.output))
    }

    /// The volume cannot be seen from here.
    fn has_output(&self, _run: &Run) -> bool {
        true
    }

    async fn output_owner(&self, output: &str) -> Result<Option<String>, Error> {
        output_owner::read(&self.cluster, output).await
    }

    async fn swap_output_owner(&self, run: &Run, expected: Option<&str>) -> Result<bool, Error> {
        output_owner::swap(&self.cluster, run, expected).await
    }

    fn submissions(&self) -> &dyn SubmissionStore {
        &self.submissions
    }

    fn processes(&self, run: &Run, attempt: u32, leader_address: &str) -> Result<Vec<Process>, Error> {
        let addresses = Addresses { leader_for_itself: leader_address.to_owned(), ..attempt::addresses(run, attempt) };
        Ok(Processes::new(run, &addresses).of_all_ranks())
    }

    async fn open(&self, record: RunRecord) -> Result<Box<dyn RunHandle>, Error> {
        let watch = self.watch(&record.run);
        let handle = ClusterRun::open(self.cluster.clone(), &self.logs, watch, record, self.is_detached_supervisor);
        Ok(Box::new(handle.await?))
    }

    fn storage(&self, run: &Run, options: StorageOptions) -> Result<Storage, Error> {
        storage_pod::open(&self.cluster, run, options)
    }

    async fn check_forward(&self) -> Result<(), Error> {
        self.cluster.check_right("portforward").await
    }

    async fn forward(&self, run: &Run, id: RankId, port: u16, client: &mut TcpStream) -> Result<(), Error> {
        let pod = exec::running_pod(&self.cluster, run, id).await?;
        forward::carry(&self.cluster, &pod, port, client).await
    }

    async fn exec(&self, run: &Run, id: RankId, request: ExecRequest) -> Result<ExecSession, Error> {
        let pod = exec::running_pod(&self.cluster, run, id).await?;
        exec::start(&self.cluster, &pod, request).await
    }

    async fn read_log(
        &self,
        run: &Run,
        id: RankId,
        ended: &CancellationToken,
        lines: &mut LineBuffer,
    ) -> Result<(), Error> {
        self.logs.read(run, id, ended, lines).await
    }

    async fn close_logs(&self) {
        self.logs.close().await;
    }

    async fn log_tail(&self, run: &Run, id: RankId) -> Vec<u8> {
        self.logs.tail(run, id).await
    }

    async fn read_saved_log(&self, run: &Run, id: RankId, lines: &mut LineBuffer) -> bool {
        self.logs.read_saved(run, id, lines).await
    }
}
