//! One run on this machine, as the supervisor sees and changes it.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use async_trait::async_trait;
use tokio_util::sync::CancellationToken;

use super::allocation::Allocation;
use super::disk::{create_atomically, write_public_folder};
use super::rank_folder::{RankFolder, poll_interval};
use super::runtime::{Runtime, SHARED_FOLDER};
use super::spawner::{ProcessSpawner, SupervisorLock};
use super::{gpus, status_file};
use crate::backend::RunHandle;
use crate::error::Error;
use crate::framework;
use crate::observer::Observer;
use crate::plan::SupervisorImage;
use crate::rank::{LastWrite, RankId, RankStatus};
use crate::record::{Phase, RunRecord, RunStatus};

pub(super) struct MachineRun {
    pub spawner: ProcessSpawner,
    pub runtime: &'static dyn Runtime,
    /// This process's `CUDA_VISIBLE_DEVICES`.
    pub visible_gpus: Option<String>,
    pub record: RunRecord,
    pub ranks: BTreeMap<RankId, RankStatus>,
    /// Held if this process has the variables of the launch, and so may start ranks.
    pub supervisor_lock: Option<SupervisorLock>,
}

impl MachineRun {
    fn run_folder(&self) -> PathBuf {
        self.spawner.state.run_folder(&self.record.run.name)
    }

    fn rank_folder(&self, id: RankId) -> RankFolder {
        RankFolder(self.spawner.state.rank_folder(&self.record.run, id))
    }

    pub(super) fn read(&mut self) -> Result<(), Error> {
        self.record.status = status_file::read(&self.run_folder(), &self.record.run.name)?;
        self.read_ranks();
        Ok(())
    }

    fn read_ranks(&mut self) {
        for attempt in 1..=self.record.status.attempt {
            for rank in 0..self.record.run.gang().ranks.len() {
                for restart in 0..=self.record.run.gang().ranks[rank].restarts {
                    let id = RankId { attempt, rank, restart };
                    self.read_rank(id);
                    if !self.ranks.contains_key(&id) && restart >= self.record.status.rank_id(rank).restart {
                        break;
                    }
                }
            }
        }
    }

    fn read_rank(&mut self, id: RankId) {
        let has_ended = self.ranks.get(&id).is_some_and(|known| !known.alive);
        if !has_ended {
            let grace = Duration::from_secs(self.record.run.gang().policy.stop_grace_seconds);
            match self.rank_folder(id).status(id, grace) {
                Some(status) => self.ranks.insert(id, status),
                None => self.ranks.remove(&id),
            };
        }
    }

    /// Ends what these ranks, which are no longer alive, have left behind.
    async fn remove_remains(&self, ranks: Vec<RankId>) {
        for id in ranks {
            let exit_code = self.ranks.get(&id).and_then(|rank| rank.exit_code);
            // No keeper saw its end.
            if exit_code.is_none() {
                self.rank_folder(id).kill_marked_processes();
            }
            if exit_code != Some(0) {
                self.runtime.remove_rank(&self.record.run, id).await;
            }
        }
    }

    /// Takes the place of the launching command, but only if no process with its variables is left, as after a reboot.
    fn take_over_if_orphaned(&mut self, observer: &dyn Observer) -> Result<(), Error> {
        // A live rank has a keeper, which starts a supervisor if there is none.
        if self.supervisor_lock.is_some() || self.ranks.values().any(|rank| rank.alive) {
            return Ok(());
        }
        self.supervisor_lock = SupervisorLock::acquire_if_free(&self.run_folder())?;
        if self.supervisor_lock.is_some() {
            observer.warn(format!(
                "no process is left from the launch of run {}, so its new ranks inherit this shell's variables",
                self.record.run.name
            ));
        }
        Ok(())
    }

    /// Makes the attempt's folder, unless another supervisor has.
    fn prepare_attempt(&self, attempt: u32) -> Result<Allocation, Error> {
        let state = &self.spawner.state;
        let run = &self.record.run;
        let output = state.outputs().join(&run.output);
        fs::create_dir_all(&output).map_err(Error::io("create", &output))?;

        // Keeps two runs that start together from choosing the same GPUs.
        let _lock = state.lock()?;
        let folder = state.attempt_folder(run, attempt);
        create_atomically(&folder, |draft| {
            let gpus = match Allocation::load(state, run, 1) {
                Some(first_attempt) => first_attempt.gpus,
                None => gpus::assign(state, run, self.visible_gpus.as_deref())?,
            };
            let allocation = Allocation::new(run, attempt, gpus)?;
            let addresses = self.runtime.addresses(state, run, &allocation);
            write_public_folder(&draft.join(SHARED_FOLDER), framework::shared_files(run, &addresses))?;
            self.runtime.prepare_attempt(state, run, draft)?;
            allocation.save(draft)
        })?;
        Allocation::load(state, run, attempt)
            .ok_or_else(|| Error::new(format!("{} is damaged", folder.display()), "launch the job again"))
    }

    /// Through tokio, which collects the child once it has ended.
    fn spawn(&self, command: Command) -> Result<(), Error> {
        tokio::process::Command::from(command).spawn().map_err(Error::io("start", &self.spawner.program))?;
        Ok(())
    }
}

#[async_trait]
impl RunHandle for MachineRun {
    fn record(&self) -> &RunRecord {
        &self.record
    }

    fn ranks(&self) -> Vec<RankStatus> {
        self.ranks.values().cloned().collect()
    }

    fn reporting_lag(&self) -> Duration {
        self.runtime.reporting_lag()
    }

    async fn refresh(&mut self) -> Result<(), Error> {
        self.read()
    }

    async fn wait(&mut self) -> Result<(), Error> {
        tokio::time::sleep(poll_interval(self.record.run.gang().ranks.len())).await;
        self.read()
    }

    async fn last_writes(&mut self, ranks: &[RankId]) -> BTreeMap<RankId, LastWrite> {
        ranks.iter().filter_map(|&id| Some((id, self.rank_folder(id).last_write()?))).collect()
    }

    async fn store(&mut self, status: RunStatus) -> Result<(), Error> {
        let folder = self.run_folder();
        let _lock = status_file::lock(&folder)?;
        self.record.status = status_file::read_locked(&folder, &self.record.run.name)?;
        self.read_ranks();
        if self.record.status.serial + 1 == status.serial {
            status_file::write(&folder, &status, self.record.run.gang().ranks.len())?;
            self.record.status = status;
        }
        Ok(())
    }

    async fn create(
        &mut self,
        ranks: &[RankId],
        cancel: &CancellationToken,
        observer: &dyn Observer,
    ) -> Result<(), Error> {
        if self.supervisor_lock.is_none() {
            // A supervisor that has the variables of the launch creates them.
            self.wait().await?;
            if self.record.status.phase == Phase::Creating {
                self.take_over_if_orphaned(observer)?;
            }
            return Ok(());
        }
        let attempt = self.record.status.attempt;
        let allocation = self.prepare_attempt(attempt)?;
        let is_replaced = |old: &&RankId| ranks.contains(&RankId { restart: old.restart + 1, ..**old });
        self.remove_remains(self.ranks.keys().filter(is_replaced).copied().collect()).await;
        let tasks = self.runtime.tasks(&self.spawner.state, &self.record.run, &allocation, ranks).await?;
        for (&id, mut task) in ranks.iter().zip(tasks) {
            if cancel.is_cancelled() {
                break;
            }
            task.stop_grace_seconds = Some(self.record.run.gang().policy.stop_grace_seconds);
            task.pass_env = self.record.run.gang().shape(id.rank).settings.pass_env.iter().cloned().collect();
            let folder = self.rank_folder(id).0;
            if let Some(lock) = create_atomically(&folder, |draft| RankFolder(draft.to_owned()).fill(&task))? {
                self.spawn(self.spawner.keeper(&folder, lock))?;
            }
        }
        self.read()
    }

    async fn stop(&mut self, ranks: &[RankId]) -> Result<(), Error> {
        for id in ranks {
            self.rank_folder(*id).ask_to_stop()?;
        }
        self.read()
    }

    async fn abandon(&mut self, ranks: &[RankId]) -> Result<(), Error> {
        for id in ranks {
            self.rank_folder(*id).abandon()?;
        }
        self.read()
    }

    async fn delete_attempt_resources(&mut self, attempt: u32) -> Result<(), Error> {
        self.remove_remains(self.ranks.keys().filter(|id| id.attempt == attempt).copied().collect()).await;
        self.runtime.delete_attempt_resources(&self.spawner.state, &self.record.run, attempt).await;
        Ok(())
    }

    async fn detach(&mut self, _image: Option<&SupervisorImage>, observer: &dyn Observer) -> Result<(), Error> {
        self.take_over_if_orphaned(observer)?;
        match self.supervisor_lock.take() {
            Some(lock) => self.spawn(self.spawner.supervisor(&self.record.run.name, lock)),
            None => Ok(()),
        }
    }
}
