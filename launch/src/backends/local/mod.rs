//! Runs each rank as a process on this machine, in a copy of its workspaces. No image is used.

mod exec;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use async_trait::async_trait;
use podwright_spec::Framework;
use tokio::net::TcpStream;

use super::machine::{
    Allocation, RankFiles, RankFolder, RankPackages, Runtime, SHARED_FOLDER, StateFolder, Task, ports,
};
use crate::backend::{Capabilities, Delivery};
use crate::dev::commands::FOLDER_VARIABLE;
use crate::error::Error;
use crate::exec::ExecRequest;
use crate::framework::{Addresses, Peer, Processes};
use crate::plan::Gang;
use crate::rank::RankId;
use crate::record::Run;
use crate::values::VALUES_VARIABLE;

pub(super) const CAPABILITIES: Capabilities = Capabilities {
    delivery: Delivery::Files,
    is_cluster: false,
    has_pods: false,
    has_batch_jobs: false,
    needs_supervisor_image: false,
};

const LOOPBACK: &str = "127.0.0.1";

pub(super) struct LocalProcesses;

#[async_trait]
impl Runtime for LocalProcesses {
    fn reporting_lag(&self) -> Duration {
        Duration::from_millis(250)
    }

    async fn check(&self, state: &StateFolder, run: &Run) -> Result<(), Error> {
        for shape in &run.gang().shapes {
            let files = shape.payload.files();
            if !files.is_some_and(|files| files.stored_ids().all(|id| state.files_folder(id).exists())) {
                return Err(Error::new(
                    format!("the files of job {} are gone", run.plan.job),
                    "launch it from its workflow with `podwright run`",
                ));
            }
        }
        Ok(())
    }

    fn unapplied_settings(&self, run: &Run) -> Vec<&'static str> {
        let gang = run.gang();
        let mut names = Vec::new();
        if gang.any_settings(|settings| !settings.secrets.is_empty()) {
            names.push("`secrets`");
        }
        if gang.any_settings(|settings| !settings.volumes.is_empty()) {
            names.push("`volumes`");
        }
        if gang.any_settings(|settings| !settings.pod.is_empty()) {
            names.push("`pod`");
        }
        if gang.any_settings(|settings| settings.keeps_entrypoint) {
            names.push("`entrypoint: image`");
        }
        if gang.policy.framework == Framework::Mpi && has_workers_unlike_rank_0(gang) {
            names.push("the settings of MPI ranks other than rank 0");
        }
        names
    }

    fn addresses(&self, state: &StateFolder, run: &Run, allocation: &Allocation) -> Addresses {
        let size = run.gang().ranks.len();
        let port = |position: usize| allocation.ports.get(position).copied().unwrap_or(0);
        Addresses {
            attempt: allocation.attempt,
            leader: LOOPBACK.to_owned(),
            leader_for_itself: LOOPBACK.to_owned(),
            port: port(0),
            hosts: vec![LOOPBACK.to_owned(); size],
            peers: (0..size).map(|rank| Peer { host: LOOPBACK.to_owned(), port: port(rank + 1) }).collect(),
            shared: state.attempt_folder(run, allocation.attempt).join(SHARED_FOLDER).display().to_string(),
            storage: Some(state.outputs().display().to_string()),
            is_one_host: true,
            has_node_networks: false,
        }
    }

    async fn tasks(
        &self,
        state: &StateFolder,
        run: &Run,
        allocation: &Allocation,
        ranks: &[RankId],
    ) -> Result<Vec<Task>, Error> {
        let addresses = self.addresses(state, run, allocation);
        let processes = Processes::new(run, &addresses);
        Ok(ranks.iter().map(|id| task(state, run, allocation, &processes, *id)).collect())
    }

    async fn forward(&self, _run: &Run, _id: RankId, port: u16, client: &mut TcpStream) -> Result<(), Error> {
        ports::carry(client, TcpStream::connect(&ports::loopback(port)[..]).await, port).await
    }

    async fn exec_command(
        &self,
        _run: &Run,
        _id: RankId,
        folder: &RankFolder,
        request: &ExecRequest,
    ) -> Result<Command, Error> {
        exec::command(&folder.task()?, &folder.0, &request.command).map_err(Error::io("enter", &folder.0))
    }
}

fn task(state: &StateFolder, run: &Run, allocation: &Allocation, processes: &Processes, id: RankId) -> Task {
    let rank = id.rank;
    let mut process = processes.of_rank(rank);
    if let Some(own_gpus) = allocation.gpus.get(rank) {
        // A local mpirun starts every process itself.
        let is_mpi = run.gang().policy.framework == Framework::Mpi;
        let gpus = if is_mpi { allocation.gpus.concat() } else { own_gpus.clone() };
        process.env.entry("CUDA_VISIBLE_DEVICES".to_owned()).or_insert(gpus.join(","));
    }
    let values = RankFolder(state.rank_folder(run, id)).values_path();
    process.env.entry(VALUES_VARIABLE.to_owned()).or_insert(values.display().to_string());
    let shape = run.gang().shape(rank);
    let root = state.rank_folder(run, id).join("root");
    let mut task = Task {
        run: run.name.clone(),
        gang_size: run.gang().ranks.len(),
        command: process.command.unwrap_or_default(),
        env: process.env,
        working_dir: shape.settings.working_dir.as_ref().map_or_else(|| root.clone(), |path| below(&root, path)),
        ..Task::default()
    };
    if let Some(dev) = &run.gang().dev {
        task.command = dev.agent_command(run.gang().ranks[rank].shape, &root.display().to_string(), &[]);
        task.env.insert(FOLDER_VARIABLE.to_owned(), root.with_file_name("agent").display().to_string());
    }
    if let Some(files) = shape.payload.files() {
        for (name, folders) in &files.search_paths {
            task.search_paths.insert(name.clone(), folders.iter().map(|path| below(&root, path)).collect());
        }
        let mut packages = Vec::new();
        for shared in &files.packages {
            packages.push(RankPackages { stored: state.files_folder(&shared.id), target: below(&root, &shared.path) });
        }
        task.files = Some(RankFiles { stored: state.files_folder(&files.copied), root, packages });
    }
    task
}

/// Where a path of the image is in a rank's copy. It cannot lead out of the copy.
pub(super) fn below(root: &Path, path: &str) -> PathBuf {
    let parts: Vec<&str> = path.split('/').filter(|part| !matches!(*part, "" | "..")).collect();
    root.join(parts.join("/"))
}

fn has_workers_unlike_rank_0(gang: &Gang) -> bool {
    let first = gang.shape(0);
    (1..gang.ranks.len()).filter(|rank| !gang.ranks[*rank].helper).any(|rank| {
        let shape = gang.shape(rank);
        shape.settings.env != first.settings.env || shape.payload != first.payload
    })
}
