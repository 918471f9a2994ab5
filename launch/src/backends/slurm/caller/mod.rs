//! The backend. It touches no file of the cluster's itself: all goes through the server, which may be in this process.

mod bundles;
mod check;
mod connection;
mod handle;
mod logs;
mod reach;
mod ssh;
mod stream;
mod submissions;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;

use self::connection::Connection;
use self::handle::RemoteRun;
use self::ssh::{ARCHITECTURES, Ssh};
use super::ledger::Placement;
use super::login::Server;
use super::protocol::{Raw, Request, RunRequest, RunsRequest, StoredRecord};
use super::root::{DEFAULT_ROOT, Root};
use super::scheduler;
use crate::backend::{Backend, BackendSettings, BatchJob, RunFilter, RunHandle};
use crate::bundle::BundleStore;
use crate::error::Error;
use crate::exec::{ExecRequest, ExecSession};
use crate::framework::{Process, Processes};
use crate::names;
use crate::observer::LineBuffer;
use crate::rank::RankId;
use crate::record::{Run, RunRecord};
use crate::retention::{SweepOptions, Swept};
use crate::storage::{Storage, StorageOptions};
use crate::stored::{decode_run, decode_status, encode_run, encode_status};
use crate::submission::SubmissionStore;

#[derive(Clone)]
pub(crate) struct SlurmBackend {
    connection: Connection,
    /// Only for its paths.
    root: Root,
    /// By a run's identity. For the questions that must be answered without waiting.
    known: Arc<Mutex<HashMap<String, Known>>>,
    /// By an output folder's name.
    has_output: Arc<Mutex<HashMap<String, bool>>>,
    program: Arc<OnceCell<PathBuf>>,
}

#[derive(Default)]
struct Known {
    job: Option<BatchJob>,
    placement: Option<Placement>,
}

pub(crate) async fn connect(settings: &BackendSettings) -> Result<SlurmBackend, Error> {
    let root = PathBuf::from(settings.root.as_deref().unwrap_or(DEFAULT_ROOT));
    if !root.is_absolute() && !root.starts_with("~") {
        return Err(Error::misuse(
            format!("{} is not a folder on the cluster", root.display()),
            "begin it with / or ~/",
        ));
    }
    let program = settings.program.clone();
    let find_program = settings.find_program.clone().unwrap_or(Arc::new(move |_| Ok(program.clone())));
    if let Some(host) = &settings.host {
        let ssh = Ssh::new(host, Root::new(root), &settings.state_dir, find_program).await?;
        let (connection, root) = Connection::through(ssh).await?;
        return Ok(SlurmBackend::new(connection, root));
    }
    // Before anything is written to a machine that is no login node.
    scheduler::output_of(scheduler::command("sbatch").arg("--version"), None).await?;
    let root = match root.strip_prefix("~") {
        Ok(rest) => {
            std::env::home_dir().ok_or_else(|| Error::misuse("there is no home folder", "set HOME"))?.join(rest)
        }
        Err(_) => root,
    };
    let architecture = ARCHITECTURES.iter().find(|(machine, _)| *machine == std::env::consts::ARCH);
    let program = find_program(architecture.map_or(std::env::consts::ARCH, |(_, name)| name))?;
    Ok(SlurmBackend::direct(Server::open(Root::new(root), &program)?))
}

impl SlurmBackend {
    fn new(connection: Connection, root: Root) -> Self {
        Self { connection, root, known: Arc::default(), has_output: Arc::default(), program: Arc::default() }
    }

    pub(super) fn direct(server: Arc<Server>) -> Self {
        let root = server.root.clone();
        Self::new(Connection::Direct(server), root)
    }

    async fn ask<T: serde::de::DeserializeOwned>(&self, request: RunsRequest) -> Result<T, Error> {
        self.connection.call(Request::Runs(request)).await
    }

    async fn check_at_cluster(&self, run: &Run, asks_slurm: bool) -> Result<(), Error> {
        self.ask(RunsRequest::Check { name: run.name.clone(), run: Raw(encode_run(run)), asks_slurm }).await
    }

    fn record_of(&self, stored: StoredRecord) -> Result<RunRecord, Error> {
        let run = Arc::new(decode_run(&stored.name, &stored.run.0)?);
        let status = decode_status(&stored.name, &stored.status.0)?;
        self.has_output.lock().insert(run.output.clone(), stored.has_output);
        let mut known = self.known.lock();
        let job = &mut known.entry(run.identity()).or_default().job;
        if status.is_finished() || job.as_ref().map(|job| job.id) != stored.job {
            *job = stored.job.map(|id| BatchJob { id, waits_for: None });
        }
        Ok(RunRecord { run, status })
    }
}

#[async_trait]
impl Backend for SlurmBackend {
    async fn list(&self, filter: RunFilter<'_>) -> Result<Vec<RunRecord>, Error> {
        let stored: Vec<StoredRecord> = self.ask(RunsRequest::List { prefix: filter.name_prefix() }).await?;
        let records = stored.into_iter().filter_map(|stored| self.record_of(stored).ok());
        Ok(records.filter(|record| filter.matches(&record.run)).collect())
    }

    async fn load(&self, name: &str) -> Result<Option<RunRecord>, Error> {
        if !names::is_name(name) {
            return Ok(None);
        }
        let stored: Option<StoredRecord> = self.ask(RunsRequest::Load { name: name.to_owned() }).await?;
        stored.map(|stored| self.record_of(stored)).transpose()
    }

    async fn check(&self, run: &Run) -> Result<Vec<String>, Error> {
        let warnings = check::check(run, &self.root)?;
        self.check_at_cluster(run, false).await?;
        Ok(warnings)
    }

    async fn dry_run(&self, run: &Run) -> Result<(), Error> {
        self.check_at_cluster(run, true).await
    }

    async fn insert(&self, record: &RunRecord) -> Result<Option<Box<dyn RunHandle>>, Error> {
        let (run, status) = (Raw(encode_run(&record.run)), Raw(encode_status(&record.status)));
        let is_new: bool = self.ask(RunsRequest::Insert { name: record.run.name.clone(), run, status }).await?;
        Ok(is_new.then(|| Box::new(RemoteRun::new(self.clone(), record.clone())) as _))
    }

    async fn remove(&self, record: &RunRecord) -> Result<(), Error> {
        self.connection.call_about(&record.run, RunRequest::Remove).await
    }

    fn output_folder(&self, run: &Run) -> Option<String> {
        Some(self.root.outputs().join(&run.output).display().to_string())
    }

    fn has_output(&self, run: &Run) -> bool {
        self.has_output.lock().get(&run.output).copied().unwrap_or(true)
    }

    async fn output_owner(&self, output: &str) -> Result<Option<String>, Error> {
        self.ask(RunsRequest::Owner { output: output.to_owned() }).await
    }

    async fn swap_output_owner(&self, run: &Run, expected: Option<&str>) -> Result<bool, Error> {
        let expected = expected.map(str::to_owned);
        self.ask(RunsRequest::SwapOwner { output: run.output.clone(), expected, owner: run.identity() }).await
    }

    fn submissions(&self) -> &dyn SubmissionStore {
        self
    }

    fn bundles(&self) -> Option<&dyn BundleStore> {
        Some(self)
    }

    async fn own_program(&self) -> Result<Option<PathBuf>, Error> {
        Ok(Some(self.program.get_or_try_init(|| self.connection.call(Request::Program)).await?.clone()))
    }

    fn batch_job(&self, run: &Run) -> Option<BatchJob> {
        self.known.lock().get(&run.identity())?.job.clone()
    }

    async fn sweep(&self, options: &SweepOptions) -> Result<Swept, Error> {
        self.connection.call(Request::Sweep(options.clone())).await
    }

    fn processes(&self, run: &Run, attempt: u32, _leader_address: &str) -> Result<Vec<Process>, Error> {
        let placement = self.known.lock().get(&run.identity()).and_then(|known| known.placement.clone());
        let placement = placement.filter(|placement| placement.attempt == attempt).ok_or_else(|| {
            Error::transient(format!("attempt {attempt} of run {} has no nodes", run.name), "see `podwright status`")
        })?;
        Ok(Processes::new(run, &placement.addresses(&self.root, run)).of_all_ranks())
    }

    async fn open(&self, record: RunRecord) -> Result<Box<dyn RunHandle>, Error> {
        let mut handle = RemoteRun::new(self.clone(), record);
        handle.refresh().await?;
        Ok(Box::new(handle))
    }

    fn storage(&self, _run: &Run, _options: StorageOptions) -> Result<Storage, Error> {
        Ok(self.open_storage(self.root.outputs()))
    }

    async fn forward(&self, run: &Run, id: RankId, port: u16, client: &mut TcpStream) -> Result<(), Error> {
        self.carry(run, id, port, client).await
    }

    async fn exec(&self, run: &Run, id: RankId, request: ExecRequest) -> Result<ExecSession, Error> {
        self.enter(run, id, request).await
    }

    async fn read_log(
        &self,
        run: &Run,
        id: RankId,
        ended: &CancellationToken,
        lines: &mut LineBuffer,
    ) -> Result<(), Error> {
        logs::read(&self.connection, run, id, ended, lines).await
    }

    async fn log_tail(&self, run: &Run, id: RankId) -> Vec<u8> {
        self.connection.call_about::<Raw>(run, RunRequest::LogTail(id)).await.unwrap_or_default().0
    }
}
