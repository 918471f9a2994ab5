//! What the backends on this machine share: records in the state folder, and a keeper process for each rank.

mod allocation;
mod disk;
pub(super) mod exec;
mod gpus;
mod handle;
mod keeper;
pub(super) mod log_reader;
pub(super) mod log_times;
pub(super) mod ports;
mod rank_files;
mod rank_folder;
mod runtime;
mod spawner;
mod state;
mod status_file;
mod submissions;
mod sweep;

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::time::Duration;

use async_trait::async_trait;
use tokio::net::TcpStream;
use tokio_util::sync::CancellationToken;

pub(super) use self::allocation::{Allocation, choose_ports};
pub use self::disk::make_read_only;
pub(super) use self::disk::{children, remove_all, set_mode, write_public_folder};
use self::disk::{create_atomically, write_atomically};
use self::handle::MachineRun;
pub(crate) use self::keeper::run_keeper;
pub(super) use self::rank_files::{RankFiles, RankPackages, link_contents};
use self::rank_folder::poll_interval;
pub(super) use self::rank_folder::{RankFolder, Task};
pub(super) use self::runtime::{Runtime, SHARED_FOLDER};
pub(crate) use self::spawner::{KEEPER_TASK, SUBMISSION_TASK, SUPERVISOR_TASK};
use self::spawner::{ProcessSpawner, SupervisorLock};
use self::state::RUN_FILE;
pub use self::state::{GcGuard, StateFolder, WorkflowLock};
use self::sweep::REMOVED_PREFIX;
use crate::backend::{Backend, BackendSettings, RunFilter, RunHandle};
use crate::error::Error;
use crate::exec::{ExecRequest, ExecSession, not_running};
use crate::framework::{Process, Processes};
use crate::observer::LineBuffer;
use crate::rank::{RankId, RankState};
use crate::record::{Run, RunRecord};
use crate::storage::{Storage, StorageOptions};
use crate::stored::encode_run;
use crate::submission::SubmissionStore;

pub(super) struct MachineBackend {
    state: StateFolder,
    settings: BackendSettings,
    runtime_of: fn(&Run) -> &'static dyn Runtime,
}

impl MachineBackend {
    pub(super) fn new(settings: BackendSettings, runtime_of: fn(&Run) -> &'static dyn Runtime) -> Self {
        Self { state: StateFolder::new(settings.state_dir.clone()), settings, runtime_of }
    }

    fn handle(&self, record: RunRecord, supervisor_lock: Option<SupervisorLock>) -> Result<Box<dyn RunHandle>, Error> {
        let mut handle = MachineRun {
            spawner: ProcessSpawner { program: self.settings.program.clone(), state: self.state.clone() },
            runtime: (self.runtime_of)(&record.run),
            visible_gpus: self.settings.visible_gpus.clone(),
            record,
            ranks: BTreeMap::new(),
            supervisor_lock,
        };
        handle.read()?;
        Ok(Box::new(handle))
    }

    fn running_rank(&self, run: &Run, id: RankId) -> Result<RankFolder, Error> {
        let folder = RankFolder(self.state.rank_folder(run, id));
        match folder.status(id, Duration::ZERO).map(|status| status.state) {
            Some(RankState::Running) => Ok(folder),
            None | Some(RankState::Pending(_)) => Err(not_running(run, id, "has not started")),
            Some(_) => Err(not_running(run, id, "has ended")),
        }
    }

    fn read_owner(&self, output: &str) -> Result<Option<String>, Error> {
        let path = self.state.owners().join(output);
        match fs::read_to_string(&path) {
            Ok(owner) => Ok(Some(owner)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(Error::io("read", &path)(error)),
        }
    }
}

#[async_trait]
impl Backend for MachineBackend {
    async fn list(&self, filter: RunFilter<'_>) -> Result<Vec<RunRecord>, Error> {
        Ok(self.state.records(filter))
    }

    async fn load(&self, name: &str) -> Result<Option<RunRecord>, Error> {
        self.state.read(name)
    }

    async fn check(&self, run: &Run) -> Result<Vec<String>, Error> {
        gpus::assign(&self.state, run, self.settings.visible_gpus.as_deref())?;
        let runtime = (self.runtime_of)(run);
        runtime.check(&self.state, run).await?;
        let unapplied = runtime.unapplied_settings(run);
        if unapplied.is_empty() {
            return Ok(Vec::new());
        }
        let backend = run.gang().backend;
        Ok(vec![format!(
            "job {}: the {backend} backend does not apply {}",
            run.plan.declared_name(),
            unapplied.join(", ")
        )])
    }

    async fn insert(&self, record: &RunRecord) -> Result<Option<Box<dyn RunHandle>>, Error> {
        let created = create_atomically(&self.state.run_folder(&record.run.name), |draft| {
            write_atomically(&draft.join(RUN_FILE), &encode_run(&record.run))?;
            let _lock = status_file::lock(draft)?;
            status_file::write(draft, &record.status, record.run.gang().ranks.len())?;
            SupervisorLock::acquire(draft)
        })?;
        created.map(|lock| self.handle(record.clone(), Some(lock))).transpose()
    }

    async fn remove(&self, record: &RunRecord) -> Result<(), Error> {
        let folder = self.state.run_folder(&record.run.name);
        let lock = self.state.lock()?;
        // Someone else may have removed the run, and a new one taken its name.
        if self.state.read(&record.run.name).is_ok_and(|now| now.is_none_or(|now| now.run.id != record.run.id)) {
            return Ok(());
        }
        // The record vanishes at once, unless the disk is too full even for a rename.
        let renamed = self.state.run_folder(&format!("{REMOVED_PREFIX}{}", record.run.id));
        let target = if fs::rename(&folder, &renamed).is_ok() { &renamed } else { &folder };
        drop(lock);
        match remove_all(target) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(Error::io("remove", &folder)(error)),
            _ => {}
        }
        let remaining = || self.state.runs_now_and_to_come();
        (self.runtime_of)(&record.run).clean_up_after(&record.run, &remaining).await;
        Ok(())
    }

    fn output_folder(&self, run: &Run) -> Option<String> {
        Some(self.state.outputs().join(&run.output).display().to_string())
    }

    fn has_output(&self, run: &Run) -> bool {
        self.state.outputs().join(&run.output).is_dir()
    }

    async fn output_owner(&self, output: &str) -> Result<Option<String>, Error> {
        self.read_owner(output)
    }

    async fn swap_output_owner(&self, run: &Run, expected: Option<&str>) -> Result<bool, Error> {
        let _lock = self.state.lock()?;
        if self.read_owner(&run.output)?.as_deref() != expected {
            return Ok(false);
        }
        let owners = self.state.owners();
        fs::create_dir_all(&owners).map_err(Error::io("create", &owners))?;
        write_atomically(&owners.join(&run.output), run.identity().as_bytes())?;
        Ok(true)
    }

    fn submissions(&self) -> &dyn SubmissionStore {
        self
    }

    fn processes(&self, run: &Run, attempt: u32, _leader_address: &str) -> Result<Vec<Process>, Error> {
        let lost = || Error::new(format!("the folder of run {} is damaged", run.name), "launch the job again");
        let allocation = Allocation::load(&self.state, run, attempt).ok_or_else(lost)?;
        let addresses = (self.runtime_of)(run).addresses(&self.state, run, &allocation);
        Ok(Processes::new(run, &addresses).of_all_ranks())
    }

    async fn open(&self, record: RunRecord) -> Result<Box<dyn RunHandle>, Error> {
        let mut supervisor_lock = None;
        if self.settings.is_detached_supervisor {
            supervisor_lock = Some(SupervisorLock::acquire(&self.state.run_folder(&record.run.name))?);
        }
        self.handle(record, supervisor_lock)
    }

    fn has_private_output(&self, run: &Run) -> bool {
        (self.runtime_of)(run).has_private_output(&self.state, run)
    }

    fn storage(&self, run: &Run, options: StorageOptions) -> Result<Storage, Error> {
        Ok((self.runtime_of)(run).storage(&self.state, run, options.image.map(|image| image.name)))
    }

    async fn forward(&self, run: &Run, id: RankId, port: u16, client: &mut TcpStream) -> Result<(), Error> {
        self.running_rank(run, id)?;
        (self.runtime_of)(run).forward(run, id, port, client).await
    }

    async fn exec(&self, run: &Run, id: RankId, request: ExecRequest) -> Result<ExecSession, Error> {
        let folder = self.running_rank(run, id)?;
        let command = (self.runtime_of)(run).exec_command(run, id, &folder, &request).await?;
        Ok(exec::start(command, request.terminal, move || folder.has_keeper()))
    }

    async fn read_log(
        &self,
        run: &Run,
        id: RankId,
        ended: &CancellationToken,
        lines: &mut LineBuffer,
    ) -> Result<(), Error> {
        let path = RankFolder(self.state.rank_folder(run, id)).log_path();
        let interval = poll_interval(run.gang().ranks.len());
        log_reader::read(&path, interval, ended, lines).await.map_err(Error::io("read", &path))
    }

    async fn log_tail(&self, run: &Run, id: RankId) -> Vec<u8> {
        log_reader::tail(&RankFolder(self.state.rank_folder(run, id)).log_path())
    }
}
