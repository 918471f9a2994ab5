//! Ranks as containers of Docker or Podman.

use std::process::Stdio;
use std::time::Duration;

use podwright_spec::{Framework, parse_quantity};
use serde_json::Value;
use tokio::process::Command;

use super::Machine;
use super::keeper::Task;
use super::network::Network;
use super::process::{KEYS, Plan, SHARED};
use crate::error::Error;
use crate::framework::{self, Addresses, LEADER_PORT, PEER_PORT, SHARED_MOUNT, STORAGE_MOUNT, mpi};
use crate::record::{Record, Run};

#[derive(Clone, Debug)]
pub struct Engine {
    pub program: String,
}

impl Engine {
    /// The first of Docker and Podman whose engine answers, or only the one that is `named`.
    pub async fn find(named: Option<&str>) -> Result<Self, Error> {
        let mut faults = Vec::new();
        for program in named.map_or(vec!["docker", "podman"], |named| vec![named]) {
            let engine = Self { program: program.to_owned() };
            match tokio::time::timeout(Duration::from_secs(20), engine.run(&["version"])).await {
                Ok(Ok(_)) => return Ok(engine),
                Ok(Err(error)) => faults.push(error.message),
                Err(_) => faults.push(format!("{program} does not answer")),
            }
        }
        Err(Error::new(
            format!("no container engine answers: {}", faults.join("; ")),
            "install or start Docker or Podman, or use --backend local",
        ))
    }

    pub(super) fn of(run: &Run) -> Self {
        Self { program: run.gang.engine.clone().unwrap_or_default() }
    }

    pub(super) fn is_podman(&self) -> bool {
        self.program.ends_with("podman")
    }

    /// Runs the engine's command and returns what it printed.
    pub async fn run(&self, arguments: &[&str]) -> Result<String, Error> {
        let output = Command::new(&self.program).args(arguments).stdin(Stdio::null()).kill_on_drop(true).output().await;
        let fault = match output {
            Ok(output) if output.status.success() => {
                return Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned());
            }
            Ok(output) => String::from_utf8_lossy(&output.stderr).trim().to_owned(),
            Err(error) => error.to_string(),
        };
        let message = format!("`{} {}` failed: {fault}", self.program, arguments.first().unwrap_or(&""));
        Err(Error::new(message, format!("check that `{} run` works", self.program)))
    }
}

/// Untags the run's images that no other run has.
pub(super) async fn remove_images(run: &Run, others: &[Record]) {
    let is_used = |image: &String| {
        others.iter().flat_map(|other| &other.run.gang.shapes).any(|shape| shape.image.as_ref() == Some(image))
    };
    for image in run.gang.shapes.iter().filter_map(|shape| shape.image.as_ref()).filter(|image| !is_used(image)) {
        _ = Engine::of(run).run(&["rmi", image]).await;
    }
}

pub(super) fn addresses(run: &Run, attempt: u32) -> Addresses {
    let hosts: Vec<String> = (0..run.gang.ranks.len()).map(|rank| run.host_name(rank)).collect();
    Addresses {
        attempt,
        leader: run.host_name(0),
        leader_at_home: run.host_name(0),
        port: LEADER_PORT,
        peers: hosts.iter().map(|host| (host.clone(), PEER_PORT)).collect(),
        hosts,
        shared: SHARED_MOUNT.to_owned(),
        storage: Some(STORAGE_MOUNT.to_owned()),
        is_local: false,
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

pub(super) fn task(machine: &Machine, run: &Run, rank: usize, plan: &Plan, network: &Network) -> Task {
    let process = framework::process(run, rank, &addresses(run, plan.attempt));
    let (engine, shape) = (Engine::of(run), run.gang.shape(rank));
    let (name, host, folder) =
        (run.rank_name(plan.attempt, rank), run.host_name(rank), machine.attempt_folder(run, plan.attempt));
    let amount = |resource: &str| shape.settings.resources.get(resource).and_then(|text| parse_quantity(text));
    let mut command = vec![
        engine.program.clone(),
        "run".to_owned(),
        "--rm".to_owned(),
        "--pull=never".to_owned(),
        format!("--name={name}"),
        format!("--label=podwright.io/run={}", run.name),
        format!("--network={}", network.name),
        format!("--ip={}", network.address(rank)),
        format!("--hostname={host}"),
        format!("--volume={}:{SHARED_MOUNT}:ro,z", folder.join(SHARED).display()),
        format!("--volume={}:{STORAGE_MOUNT}:z", machine.outputs().display()),
    ];
    command.extend(
        (0..run.gang.ranks.len()).map(|peer| format!("--add-host={}:{}", run.host_name(peer), network.address(peer))),
    );
    let mounts: Vec<String> =
        shape.settings.volumes.iter().filter(|volume| volume["mountPath"] != "/dev/shm").filter_map(mount).collect();
    command.extend(mounts);
    // Only what is used takes memory.
    command.push(format!("--shm-size={}", amount("memory").unwrap_or(64.0 * f64::from(1 << 30)) as u64));
    command.extend(
        (run.gang.policy.framework == Framework::Mpi)
            .then(|| format!("--volume={}:{}:ro,z", folder.join(KEYS).display(), mpi::KEYS_MOUNT)),
    );
    // Docker refuses more CPUs than the machine has.
    let cores = std::thread::available_parallelism().map_or(1, usize::from) as f64;
    command.extend(amount("cpu").map(|cpus| format!("--cpus={}", cpus.min(cores))));
    command.extend(amount("memory").map(|bytes| format!("--memory={}", bytes as u64)));
    match plan.gpus.get(rank).filter(|gpus| !gpus.is_empty()) {
        Some(gpus) if engine.is_podman() => {
            command.extend(gpus.iter().map(|gpu| format!("--device=nvidia.com/gpu={gpu}")))
        }
        Some(gpus) => command.push(format!("--gpus=\"device={}\"", gpus.join(","))),
        None => {}
    }
    command.extend(shape.settings.working_dir.iter().map(|folder| format!("--workdir={folder}")));
    command.extend(process.env.iter().map(|(name, value)| format!("--env={name}={value}")));
    let mut words = process.command.into_iter().flatten();
    command.extend(words.next().map(|program| format!("--entrypoint={program}")));
    command.extend(shape.image.clone().into_iter().chain(words));
    Task {
        run: run.name.clone(),
        command,
        working_dir: folder,
        kill: vec![engine.program, "kill".to_owned(), name],
        ..Task::default()
    }
}
