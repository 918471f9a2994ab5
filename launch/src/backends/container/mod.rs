//! Runs each rank as a container of Docker or Podman on this machine.

mod command;
mod engine;
mod exec;
mod forward;
mod network;
mod storage;

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use async_trait::async_trait;
use podwright_spec::Framework;
use tokio::net::TcpStream;

use self::command::{Attempt, KEYS_FOLDER, mount};
pub use self::engine::ContainerEngine;
use self::network::Network;
use super::machine::{Allocation, RankFolder, Runtime, StateFolder, Task, set_mode, write_public_folder};
use crate::backend::{Capabilities, Delivery};
use crate::error::Error;
use crate::exec::ExecRequest;
use crate::framework::{Addresses, LEADER_PORT, PEER_PORT, Peer, Processes, SHARED_MOUNT, STORAGE_MOUNT, mpi};
use crate::rank::RankId;
use crate::record::{Run, RunRecord};
use crate::storage::Storage;

pub(super) const CAPABILITIES: Capabilities = Capabilities {
    delivery: Delivery::LoadedImage,
    is_cluster: false,
    has_pods: false,
    has_batch_jobs: false,
    needs_supervisor_image: false,
};

pub(super) struct Containers;

fn images(run: &Run) -> BTreeSet<&str> {
    run.gang().shapes.iter().filter_map(|shape| shape.payload.image()).collect()
}

#[async_trait]
impl Runtime for Containers {
    fn reporting_lag(&self) -> Duration {
        Duration::from_secs(1)
    }

    async fn check(&self, _state: &StateFolder, run: &Run) -> Result<(), Error> {
        let engine = ContainerEngine::of(run);
        for image in images(run) {
            if !engine.has_image(image).await {
                return Err(Error::new(
                    format!("{} does not have the image {image} of job {}", engine.program, run.plan.job),
                    "launch the job from its workflow with `podwright run`",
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
        if gang.any_settings(|settings| settings.volumes.iter().any(|volume| mount(volume).is_none())) {
            names.push("`volumes`");
        }
        if gang.any_settings(|settings| !settings.pod.is_empty()) {
            names.push("`pod`");
        }
        names
    }

    fn addresses(&self, _state: &StateFolder, run: &Run, allocation: &Allocation) -> Addresses {
        let hosts: Vec<String> = (0..run.gang().ranks.len()).map(|rank| run.host_name(rank)).collect();
        Addresses {
            attempt: allocation.attempt,
            leader: run.host_name(0),
            leader_for_itself: run.host_name(0),
            port: LEADER_PORT,
            peers: hosts.iter().map(|host| Peer { host: host.clone(), port: PEER_PORT }).collect(),
            hosts,
            shared: SHARED_MOUNT.to_owned(),
            storage: Some(STORAGE_MOUNT.to_owned()),
            is_one_host: false,
            has_node_networks: false,
        }
    }

    fn prepare_attempt(&self, state: &StateFolder, run: &Run, draft: &Path) -> Result<(), Error> {
        // The image's user may be anyone. The private state folder keeps this machine's other users out.
        set_mode(state.root(), 0o700)?;
        set_mode(&state.outputs(), 0o755)?;
        set_mode(&state.outputs().join(&run.output), 0o777)?;
        if run.gang().policy.framework == Framework::Mpi {
            write_public_folder(&draft.join(KEYS_FOLDER), mpi::keys()?)?;
            set_mode(draft, 0o700)?;
        }
        Ok(())
    }

    async fn tasks(
        &self,
        state: &StateFolder,
        run: &Run,
        allocation: &Allocation,
        ranks: &[RankId],
    ) -> Result<Vec<Task>, Error> {
        let network = Network::open(run, allocation.attempt).await?;
        let addresses = self.addresses(state, run, allocation);
        let processes = Processes::new(run, &addresses);
        let attempt = Attempt { state, run, allocation, network: &network };
        Ok(ranks.iter().map(|&id| attempt.task(id, processes.of_rank(id.rank))).collect())
    }

    fn has_private_output(&self, state: &StateFolder, run: &Run) -> bool {
        storage::has_private_files(&state.outputs().join(&run.output))
    }

    fn storage(&self, state: &StateFolder, run: &Run, image: Option<String>) -> Storage {
        match image {
            Some(image) => storage::open(run, state.outputs(), image),
            None => Storage::of_folder(state.outputs()),
        }
    }

    async fn forward(&self, run: &Run, id: RankId, port: u16, client: &mut TcpStream) -> Result<(), Error> {
        forward::forward(run, id, port, client).await
    }

    async fn exec_command(
        &self,
        run: &Run,
        id: RankId,
        folder: &RankFolder,
        request: &ExecRequest,
    ) -> Result<Command, Error> {
        exec::wait_for_container(run, id, || folder.has_keeper()).await?;
        Ok(exec::command(run, id, request))
    }

    /// `--rm` is the work of the engine's client, which may have been killed before it got that far.
    async fn remove_rank(&self, run: &Run, id: RankId) {
        _ = ContainerEngine::of(run).run(&["rm", "--force", &run.instance_name(id)]).await;
    }

    async fn delete_attempt_resources(&self, state: &StateFolder, run: &Run, attempt: u32) {
        Network::remove(run, attempt).await;
        _ = std::fs::remove_dir_all(state.attempt_folder(run, attempt).join(KEYS_FOLDER));
    }

    /// Untags the run's images that no other run has.
    async fn clean_up_after(&self, run: &Run, remaining: &(dyn Fn() -> Vec<RunRecord> + Sync)) {
        let others = remaining();
        let in_use: BTreeSet<&str> = others.iter().flat_map(|other| images(&other.run)).collect();
        for image in images(run).difference(&in_use) {
            _ = ContainerEngine::of(run).run(&["rmi", image]).await;
        }
    }
}
