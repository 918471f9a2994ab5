//! What a backend offers: a store of records, and a way to run ranks.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::BoxFuture;
use podwright_spec::{BackendNeeds, SlurmRuntime, Workflow};
use serde_json::Value;
use tokio::net::TcpStream;
use tokio_util::sync::CancellationToken;

use crate::bundle::BundleStore;
use crate::caller_variables::CallerVariables;
use crate::error::Error;
use crate::exec::{ExecRequest, ExecSession};
use crate::framework::Process;
use crate::observer::{LineBuffer, Observer};
use crate::plan::SupervisorImage;
use crate::rank::{LastWrite, RankId, RankStatus};
use crate::record::{Run, RunRecord, RunStatus};
use crate::retention::{SweepOptions, Swept};
use crate::storage::{Storage, StorageOptions};
use crate::submission::SubmissionStore;

/// The hidden subcommand with which Podwright starts its own keepers and supervisors.
pub const INTERNAL_COMMAND: &str = "internal";

/// What a backend needs and supports. It is known without connecting.
#[derive(Clone, Copy)]
pub struct Capabilities {
    pub delivery: Delivery,
    /// Whether ranks and records are in a cluster, and not on this machine.
    pub is_cluster: bool,
    /// Whether ranks are pods. Only then do `storage` and the `kubernetes` section apply.
    pub has_pods: bool,
    /// Whether a gang waits in a queue as one batch job. Only then do the `slurm` settings apply.
    pub has_batch_jobs: bool,
    /// Whether a detached run's supervisor runs from an image.
    pub needs_supervisor_image: bool,
}

/// How the code reaches the ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// As files, with no image.
    Files,
    /// As an image that is loaded into a container engine.
    LoadedImage,
    /// As an image in a registry.
    PushedImage,
    /// As an image that is sent to the backend's [`BundleStore`].
    SentImage,
}

impl Capabilities {
    /// With what the workflow's own settings change.
    pub fn with(mut self, workflow: &Workflow) -> Self {
        if self.has_batch_jobs && workflow.slurm.runtime == SlurmRuntime::None {
            self.delivery = Delivery::Files;
        }
        self
    }

    pub fn needs(self) -> BackendNeeds {
        BackendNeeds { command: self.delivery == Delivery::Files, storage_for_outputs: self.has_pods }
    }
}

/// What is needed to connect. Each backend takes the fields that apply to it.
#[derive(Clone, Default)]
pub struct BackendSettings {
    pub state_dir: PathBuf,
    /// Podwright's own executable.
    pub program: PathBuf,
    /// The caller's `CUDA_VISIBLE_DEVICES`.
    pub visible_gpus: Option<String>,
    pub context: Option<String>,
    pub namespace: Option<String>,
    /// Whether this process is a supervisor that Podwright started, and so has the variables of the run's launch.
    pub is_detached_supervisor: bool,
    /// Called only when a supervisor must reach a run's `storage`.
    pub own_image: Option<OwnImageSource>,
    /// The ssh destination of a login node. `None` on that node itself.
    pub host: Option<String>,
    /// The folder there that holds everything. It may begin with `~/`.
    pub root: Option<String>,
    /// Without it, `program` is taken to fit.
    pub find_program: Option<ProgramFinder>,
}

/// Gives the Podwright for Linux on an architecture such as `amd64`.
pub type ProgramFinder = Arc<dyn Fn(&str) -> Result<PathBuf, Error> + Send + Sync>;

/// The job that holds a run's ranks in a batch scheduler.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct BatchJob {
    pub id: u64,
    /// The scheduler's reason, while the job is in the queue.
    pub waits_for: Option<String>,
}

/// Puts an image with Podwright on its `PATH` where the run's nodes can pull it, or says why it cannot.
pub type OwnImageSource = Arc<dyn Fn(Arc<Run>) -> BoxFuture<'static, Result<SupervisorImage, String>> + Send + Sync>;

#[derive(Clone, Copy, Default)]
pub struct RunFilter<'a> {
    pub workflow: Option<&'a str>,
    /// A job's or a cell's name. A swept job's matches all its cells.
    pub job: Option<&'a str>,
}

impl RunFilter<'_> {
    /// What the name of each run that matches begins with.
    pub(crate) fn name_prefix(&self) -> String {
        match (self.workflow, self.job) {
            (Some(workflow), Some(job)) => crate::names::run_prefix(workflow, job),
            _ => String::new(),
        }
    }

    pub(crate) fn matches(&self, run: &Run) -> bool {
        self.workflow.is_none_or(|workflow| workflow == run.plan.workflow)
            && self.job.is_none_or(|job| job == run.plan.job || job == run.plan.declared_name())
    }
}

/// The objects that a run would create. They are made one at a time, since all together may not fit the memory.
pub trait Manifests: Send + Sync {
    fn objects(&self) -> Box<dyn Iterator<Item = Value> + '_>;

    /// For a backend that submits a script, and no objects.
    fn script(&self) -> Option<&str> {
        None
    }
}

#[async_trait]
pub trait Backend: Send + Sync {
    /// Leaves out records that cannot be read.
    async fn list(&self, filter: RunFilter<'_>) -> Result<Vec<RunRecord>, Error>;

    async fn load(&self, name: &str) -> Result<Option<RunRecord>, Error>;

    /// Refuses a run that cannot work here, and returns warnings for one that can.
    async fn check(&self, run: &Run) -> Result<Vec<String>, Error>;

    /// Slower checks, which are worth their time before a live run is cancelled to make room for this one.
    async fn dry_run(&self, _run: &Run) -> Result<(), Error> {
        Ok(())
    }

    /// Stores a new record, and opens it for the command that launches it. `None` if the name is taken.
    async fn insert(&self, record: &RunRecord) -> Result<Option<Box<dyn RunHandle>>, Error>;

    /// Removes a run that has no live ranks, with its logs. Its output stays.
    async fn remove(&self, record: &RunRecord) -> Result<(), Error>;

    /// The run's output folder: as its ranks see it, or on this machine as the user does.
    fn output_folder(&self, run: &Run) -> Option<String>;

    /// False if the output is known to be gone.
    fn has_output(&self, run: &Run) -> bool;

    /// The identity of the run that last took over this output folder.
    async fn output_owner(&self, output: &str) -> Result<Option<String>, Error>;

    /// Makes the run the owner of its output folder, atomically. False if the owner is no longer `expected`.
    async fn swap_output_owner(&self, run: &Run, expected: Option<&str>) -> Result<bool, Error>;

    fn submissions(&self) -> &dyn SubmissionStore;

    /// For a backend to which code is sent.
    fn bundles(&self) -> Option<&dyn BundleStore> {
        None
    }

    /// Where ranks that have no image find Podwright. `None` if they are on this machine.
    async fn own_program(&self) -> Result<Option<PathBuf>, Error> {
        Ok(None)
    }

    /// As it was when the run was last read.
    fn batch_job(&self, _run: &Run) -> Option<BatchJob> {
        None
    }

    /// Removes what only removed runs needed, where that is not in this machine's state folder.
    async fn sweep(&self, _options: &SweepOptions) -> Result<Swept, Error> {
        Ok(Swept::default())
    }

    /// What each rank of an attempt that has begun would run. `leader_address` is the address that rank 0's pod has got.
    fn processes(&self, run: &Run, attempt: u32, leader_address: &str) -> Result<Vec<Process>, Error>;

    async fn open(&self, record: RunRecord) -> Result<Box<dyn RunHandle>, Error>;

    /// Whether the output has files that this user cannot read, so that `storage` needs an image although the backend
    /// needs none for a supervisor.
    fn has_private_output(&self, _run: &Run) -> bool {
        false
    }

    /// The place that holds the run's output folder.
    fn storage(&self, run: &Run, options: StorageOptions) -> Result<Storage, Error>;

    /// Refuses what would make every `forward` fail.
    async fn check_forward(&self) -> Result<(), Error> {
        Ok(())
    }

    /// Carries a connection to a rank's port, until it ends. After a transient error no byte has been carried.
    async fn forward(&self, run: &Run, id: RankId, port: u16, client: &mut TcpStream) -> Result<(), Error>;

    /// Starts a further process in the place of a rank that is running.
    async fn exec(&self, run: &Run, id: RankId, request: ExecRequest) -> Result<ExecSession, Error>;

    /// Reads a rank's log from its start, and follows it until `ended` is cancelled.
    async fn read_log(
        &self,
        run: &Run,
        id: RankId,
        ended: &CancellationToken,
        lines: &mut LineBuffer,
    ) -> Result<(), Error>;

    /// Ends what was started in order to read logs.
    async fn close_logs(&self) {}

    /// The end of a rank's log, if it can be read quickly.
    async fn log_tail(&self, run: &Run, id: RankId) -> Vec<u8>;

    /// Reads a copy of the log of a rank that is gone. False if there is none.
    async fn read_saved_log(&self, _run: &Run, _id: RankId, _lines: &mut LineBuffer) -> bool {
        false
    }
}

/// One run at its backend. What it reports may be out of date, except just after `refresh`. Every action is safe to
/// repeat, by this supervisor or another.
#[async_trait]
pub trait RunHandle: Send {
    fn record(&self) -> &RunRecord;
    fn ranks(&self) -> Vec<RankStatus>;
    /// Two ranks that end at the same moment may be reported this far apart.
    fn reporting_lag(&self) -> Duration;

    /// Reads the record, then the ranks.
    async fn refresh(&mut self) -> Result<(), Error>;
    /// Returns when something may have changed, and within a second.
    async fn wait(&mut self) -> Result<(), Error>;
    /// Leaves out a rank whose log cannot be read, so that an outage is not taken for silence.
    async fn last_writes(&mut self, ranks: &[RankId]) -> BTreeMap<RankId, LastWrite>;

    /// Replaces the status, unless someone else has done so since it was read.
    async fn store(&mut self, status: RunStatus) -> Result<(), Error>;
    /// Upkeep that changes things, and so is never done by one that only watches.
    async fn reconcile(&mut self, _observer: &dyn Observer) -> Result<(), Error> {
        Ok(())
    }
    /// Keeps the values of `passEnv` for all of the run's ranks. Ranks on this machine inherit them instead.
    async fn pass_variables(&mut self, _passed: &CallerVariables) -> Result<(), Error> {
        Ok(())
    }
    /// Creates what the attempt's ranks share and then these ranks. It stops early if `cancel` is cancelled.
    async fn create(
        &mut self,
        ranks: &[RankId],
        cancel: &CancellationToken,
        observer: &dyn Observer,
    ) -> Result<(), Error>;
    async fn stop(&mut self, ranks: &[RankId]) -> Result<(), Error>;
    /// Gives up on ranks that do not confirm that they have stopped.
    async fn abandon(&mut self, ranks: &[RankId]) -> Result<(), Error>;
    /// Removes what an attempt's ranks shared: their addresses, host files and keys.
    async fn delete_attempt_resources(&mut self, attempt: u32) -> Result<(), Error>;

    /// Starts a supervisor that outlives this process.
    async fn detach(&mut self, image: Option<&SupervisorImage>, observer: &dyn Observer) -> Result<(), Error>;
}
