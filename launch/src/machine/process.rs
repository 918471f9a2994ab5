//! Works out what each rank's keeper is to start.

use std::fs::{self, File, Permissions};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use podwright_spec::{Backend as Place, Framework, Settings};
use serde::{Deserialize, Serialize};

use super::disk::create_atomically;
use super::keeper::Task;
use super::{Machine, container, devices};
use crate::backend::RankId;
use crate::error::Error;
use crate::framework::{self, Addresses, mpi};
use crate::record::{Run, encode};

const PLAN: &str = "plan.json";
pub(super) const SHARED: &str = "shared";
pub(super) const KEYS: &str = "keys";

/// What is chosen once for an attempt, whichever supervisor comes first.
#[derive(Serialize, Deserialize)]
pub(super) struct Plan {
    pub attempt: u32,
    /// The leader's, then one for each rank.
    ports: Vec<u16>,
    pub gpus: Vec<Vec<String>>,
}

pub(super) fn load_plan(machine: &Machine, run: &Run, attempt: u32) -> Option<Plan> {
    serde_json::from_slice(&fs::read(machine.attempt_folder(run, attempt).join(PLAN)).ok()?).ok()
}

pub(super) fn prepare(machine: &Machine, run: &Run, attempt: u32) -> Result<Plan, Error> {
    let folder = machine.attempt_folder(run, attempt);
    // Keeps two runs that start together from choosing the same GPUs.
    let _lock = File::open(&machine.state)
        .and_then(|state| state.lock().map(|()| state))
        .map_err(Error::io("lock", &machine.state))?;
    create_atomically(&folder, |draft| {
        let count = if run.gang.policy.framework == Framework::Tensorflow { 1 + run.gang.ranks.len() } else { 1 };
        let plan = Plan { attempt, ports: free_ports(count)?, gpus: devices::assign(machine, run)? };
        write_folder(&draft.join(SHARED), framework::shared_files(run, &addresses(machine, run, &plan)))?;
        if run.gang.policy.framework == Framework::Mpi && run.gang.backend == Place::Container {
            write_folder(&draft.join(KEYS), mpi::keys()?)?;
            fs::set_permissions(draft, Permissions::from_mode(0o700)).map_err(Error::io("write to", draft))?;
        }
        fs::write(draft.join(PLAN), encode(&plan)).map_err(Error::io("write to", draft))
    })?;
    let output = machine.outputs().join(&run.output);
    fs::create_dir_all(&output).map_err(Error::io("create", &output))?;
    if run.gang.backend == Place::Container {
        // The image's user may be anyone. The private state folder keeps this machine's other users out.
        for (path, mode) in [(&machine.state, 0o700), (&machine.outputs(), 0o755), (&output, 0o777)] {
            fs::set_permissions(path, Permissions::from_mode(mode)).map_err(Error::io("write to", path))?;
        }
    }
    load_plan(machine, run, attempt)
        .ok_or_else(|| Error::new(format!("{} is damaged", folder.display()), "launch the job anew"))
}

pub(super) fn forget_keys(machine: &Machine, run: &Run, attempt: u32) {
    _ = fs::remove_dir_all(machine.attempt_folder(run, attempt).join(KEYS));
}

/// Readable by whichever user a container runs as.
fn write_folder(folder: &Path, files: impl IntoIterator<Item = (&'static str, String)>) -> Result<(), Error> {
    let write = || {
        fs::create_dir(folder)?;
        fs::set_permissions(folder, Permissions::from_mode(0o755))?;
        files.into_iter().try_for_each(|(name, text)| {
            fs::write(folder.join(name), text)?;
            fs::set_permissions(folder.join(name), Permissions::from_mode(0o644))
        })
    };
    write().map_err(Error::io("write to", folder))
}

/// From below the range that the system hands to outgoing connections, one of which could take a port before the rank does.
fn free_ports(count: usize) -> Result<Vec<u16>, Error> {
    let bind = |_| {
        Some(fastrand::u16(15_000..30_000)).and_then(|port| Some((port, TcpListener::bind(("127.0.0.1", port)).ok()?)))
    };
    let held: Vec<(u16, TcpListener)> = (0..count * 100).filter_map(bind).take(count).collect();
    if held.len() < count {
        return Err(Error::new("no port is free on 127.0.0.1", "run fewer ranks on this machine"));
    }
    Ok(held.into_iter().map(|(port, _)| port).collect())
}

fn addresses(machine: &Machine, run: &Run, plan: &Plan) -> Addresses {
    if run.gang.backend == Place::Container {
        return container::addresses(run, plan.attempt);
    }
    let (host, ranks) = (|| "127.0.0.1".to_owned(), 0..run.gang.ranks.len());
    Addresses {
        attempt: plan.attempt,
        leader: host(),
        leader_at_home: host(),
        port: plan.ports.first().copied().unwrap_or(0),
        hosts: ranks.clone().map(|_| host()).collect(),
        peers: ranks.map(|rank| (host(), plan.ports.get(rank + 1).copied().unwrap_or(0))).collect(),
        shared: machine.attempt_folder(run, plan.attempt).join(SHARED).display().to_string(),
        storage: Some(machine.outputs().display().to_string()),
        is_local: true,
    }
}

pub(super) fn task(machine: &Machine, run: &Run, rank: usize, plan: &Plan) -> Task {
    let mut process = framework::process(run, rank, &addresses(machine, run, plan));
    let shape = run.gang.shape(rank);
    let files = shape.files.clone().unwrap_or_default();

    // A local mpirun starts every process itself.
    let gpus = if run.gang.policy.framework == Framework::Mpi && !plan.gpus.is_empty() {
        Some(plan.gpus.concat())
    } else {
        plan.gpus.get(rank).cloned()
    };
    if let Some(gpus) = gpus {
        process.env.entry("CUDA_VISIBLE_DEVICES".to_owned()).or_insert(gpus.join(","));
    }
    let root = machine.rank_folder(run, RankId { attempt: plan.attempt, rank }).join("root");
    let inside = |path: &String| {
        root.join(path.split('/').filter(|part| !matches!(*part, "" | "..")).collect::<Vec<_>>().join("/"))
    };
    Task {
        run: run.name.clone(),
        command: process.command.unwrap_or_default(),
        env: process.env,
        search_paths: files
            .search_paths
            .iter()
            .map(|(name, folders)| (name.clone(), folders.iter().map(inside).collect()))
            .collect(),
        working_dir: shape.settings.working_dir.as_ref().map_or_else(|| root.clone(), inside),
        copy: Some((machine.files_folder(&files.id), root)),
        kill: Vec::new(),
    }
}

/// Names what the job asks for that matters to its program and that this machine does not give it.
pub(super) fn unapplied_settings(run: &Run) -> Option<String> {
    let is_local = run.gang.backend == Place::Local;
    let any = |test: &dyn Fn(&Settings) -> bool| run.gang.shapes.iter().any(|shape| test(&shape.settings));
    let unapplied = [
        ("`secrets`", any(&|settings| !settings.secrets.is_empty())),
        (
            "`volumes`",
            any(&|settings| settings.volumes.iter().any(|volume| is_local || container::mount(volume).is_none())),
        ),
        ("`pod`", any(&|settings| !settings.pod.is_empty())),
        (
            "the settings of MPI ranks other than rank 0",
            is_local && run.gang.policy.framework == Framework::Mpi && differs(run),
        ),
    ];
    let names: Vec<&str> = unapplied.into_iter().filter(|(_, is_set)| *is_set).map(|(name, _)| name).collect();
    (!names.is_empty())
        .then(|| format!("job {}: the {} backend does not apply {}", run.job, run.gang.backend, names.join(", ")))
}

fn differs(run: &Run) -> bool {
    let program =
        |rank: usize| (&run.gang.shape(rank).settings.env, run.gang.shape(rank).files.as_ref().map(|files| &files.id));
    (1..run.gang.ranks.len()).any(|rank| !run.gang.ranks[rank].helper && program(rank) != program(0))
}
