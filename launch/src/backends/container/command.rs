//! The engine's command that runs one rank.

use podwright_spec::{Framework, Settings, parse_quantity};
use serde_json::Value;

use super::engine::ContainerEngine;
use super::network::Network;
use crate::backends::machine::{Allocation, RankFolder, SHARED_FOLDER, StateFolder, Task};
use crate::dev::commands::{FOLDER_MOUNT, FOLDER_VARIABLE};
use crate::framework::{Process, SHARED_MOUNT, STORAGE_MOUNT, mpi};
use crate::rank::RankId;
use crate::record::Run;
use crate::values::{VALUES_MOUNT, VALUES_VARIABLE};

/// The folder below an attempt's that holds its ssh keys.
pub(super) const KEYS_FOLDER: &str = "keys";
/// For a rank with no memory limit. Only what is used takes memory.
const DEFAULT_SHARED_MEMORY: u64 = 64 << 30;

pub(super) struct Attempt<'a> {
    pub state: &'a StateFolder,
    pub run: &'a Run,
    pub allocation: &'a Allocation,
    pub network: &'a Network,
}

impl Attempt<'_> {
    pub(super) fn task(&self, id: RankId, mut process: Process) -> Task {
        let rank = id.rank;
        let run = self.run;
        let engine = ContainerEngine::of(run);
        let shape = run.gang().shape(rank);
        let name = run.instance_name(id);

        let mut command = vec![
            engine.program.clone(),
            "run".to_owned(),
            "--rm".to_owned(),
            "--pull=never".to_owned(),
            format!("--name={name}"),
            format!("--label=podwright.io/run={}", run.name),
        ];
        command.extend(engine.init_options());
        command.extend(self.network_options(rank));
        command.extend(self.volume_options(&shape.settings));
        let values = RankFolder(self.state.rank_folder(run, id)).values_path();
        command.push(format!("--volume={}:{VALUES_MOUNT}:z", values.display()));
        process.env.entry(VALUES_VARIABLE.to_owned()).or_insert(VALUES_MOUNT.to_owned());
        command.extend(resource_options(&shape.settings));
        command.extend(gpu_options(&engine, self.allocation.gpus.get(rank).map_or(&[], Vec::as_slice)));
        if let Some(folder) = &shape.settings.working_dir {
            command.push(format!("--workdir={folder}"));
        }
        for (name, value) in &process.env {
            command.push(format!("--env={name}={value}"));
        }
        // With no value, the engine takes that of its own environment.
        for name in &shape.settings.pass_env {
            command.push(format!("--env={name}"));
        }
        let mut arguments = process.command.unwrap_or_default();
        let mut keeps_entrypoint = shape.settings.keeps_entrypoint;
        if let Some(dev) = &run.gang().dev {
            command.extend([
                format!("--tmpfs={FOLDER_MOUNT}:mode=1777"),
                format!("--env={FOLDER_VARIABLE}={FOLDER_MOUNT}"),
            ]);
            arguments = dev.agent_command(run.gang().ranks[rank].shape, "/", &[]);
            keeps_entrypoint = false;
        }
        if !keeps_entrypoint && !arguments.is_empty() {
            command.push(format!("--entrypoint={}", arguments.remove(0)));
        }
        command.push(shape.payload.image().unwrap_or_default().to_owned());
        command.extend(arguments);
        Task {
            run: run.name.clone(),
            gang_size: run.gang().ranks.len(),
            command,
            working_dir: self.state.attempt_folder(run, self.allocation.attempt),
            kill: vec![engine.program, "kill".to_owned(), name],
            ..Task::default()
        }
    }

    fn network_options(&self, rank: usize) -> Vec<String> {
        let mut options = vec![
            format!("--network={}", self.network.name),
            format!("--ip={}", self.network.address(rank)),
            format!("--hostname={}", self.run.host_name(rank)),
        ];
        for peer in 0..self.run.gang().ranks.len() {
            options.push(format!("--add-host={}:{}", self.run.host_name(peer), self.network.address(peer)));
        }
        options
    }

    fn volume_options(&self, settings: &Settings) -> Vec<String> {
        let folder = self.state.attempt_folder(self.run, self.allocation.attempt);
        let mut options = vec![
            format!("--volume={}:{SHARED_MOUNT}:ro,z", folder.join(SHARED_FOLDER).display()),
            format!("--volume={}:{STORAGE_MOUNT}:z", self.state.outputs().display()),
        ];
        options.extend(settings.volumes.iter().filter(|volume| volume["mountPath"] != "/dev/shm").filter_map(mount));
        if self.run.gang().policy.framework == Framework::Mpi {
            options.push(format!("--volume={}:{}:ro,z", folder.join(KEYS_FOLDER).display(), mpi::KEYS_MOUNT));
        }
        options
    }
}

/// The engine's option for a volume, where it has one.
pub(super) fn mount(volume: &Value) -> Option<String> {
    let target = volume["mountPath"].as_str()?;
    if volume["emptyDir"].is_object() {
        return Some(format!("--volume={target}"));
    }
    let source = format!("{}/{}", volume["hostPath"]["path"].as_str()?, volume["subPath"].as_str().unwrap_or(""));
    Some(format!("--volume={source}:{target}{}", if volume["readOnly"] == true { ":ro" } else { "" }))
}

fn resource_options(settings: &Settings) -> Vec<String> {
    let amount = |resource: &str| settings.resources.get(resource).and_then(|text| parse_quantity(text));
    let memory = amount("memory").map(|bytes| bytes as u64);
    let mut options = vec![format!("--shm-size={}", memory.unwrap_or(DEFAULT_SHARED_MEMORY))];
    if let Some(cpus) = amount("cpu") {
        // Docker refuses more CPUs than the machine has.
        let cores = std::thread::available_parallelism().map_or(1, usize::from) as f64;
        options.push(format!("--cpus={}", cpus.min(cores)));
    }
    if let Some(bytes) = memory {
        options.push(format!("--memory={bytes}"));
    }
    options
}

fn gpu_options(engine: &ContainerEngine, gpus: &[String]) -> Vec<String> {
    if gpus.is_empty() {
        Vec::new()
    } else if engine.is_podman() {
        gpus.iter().map(|gpu| format!("--device=nvidia.com/gpu={gpu}")).collect()
    } else {
        vec![format!("--gpus=\"device={}\"", gpus.join(","))]
    }
}
