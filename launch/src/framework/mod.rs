//! What one rank runs: its command and variables, with those that its framework needs to find its peers.

pub(crate) mod mpi;

use std::collections::BTreeMap;

use podwright_spec::{Framework, Variable};
use serde_json::json;

use crate::record::{Gang, Run};

/// Where a container finds the attempt's shared files, and the runs' output folders.
pub(crate) const SHARED_MOUNT: &str = "/podwright/run";
pub(crate) const STORAGE_MOUNT: &str = "/podwright/storage";
/// For ranks that have a network of their own.
pub(crate) const LEADER_PORT: u16 = 29500;
pub(crate) const PEER_PORT: u16 = 2222;

/// How the ranks of one attempt reach each other and their files.
pub(crate) struct Addresses {
    pub attempt: u32,
    pub leader: String,
    /// What rank 0 calls itself: it must recognise the name, and be able to bind to it.
    pub leader_at_home: String,
    pub port: u16,
    /// For each rank, a host that takes any port.
    pub hosts: Vec<String>,
    /// For each rank, where its TensorFlow or ssh server is. These resolve from the start.
    pub peers: Vec<(String, u16)>,
    /// The folder that holds `shared_files`.
    pub shared: String,
    /// The folder that holds output folders.
    pub storage: Option<String>,
    /// All ranks share one host and one file system.
    pub is_local: bool,
}

pub(crate) struct Process {
    pub command: Option<Vec<String>>,
    pub env: BTreeMap<String, String>,
}

/// The files that every rank of an attempt can read, by name.
pub(crate) fn shared_files(run: &Run, addresses: &Addresses) -> BTreeMap<&'static str, String> {
    let lines = run
        .gang
        .ranks
        .iter()
        .zip(&addresses.hosts)
        .enumerate()
        .map(|(number, (rank, host))| format!("{number} {} {host}\n", rank.role));
    let mut files = BTreeMap::from([("hosts", lines.collect())]);
    if run.gang.policy.framework == Framework::Mpi {
        files.extend(mpi::files(run, addresses));
    }
    files
}

pub(crate) fn process(run: &Run, number: usize, addresses: &Addresses) -> Process {
    let gang = &run.gang;
    let (rank, settings) = (&gang.ranks[number], &gang.shape(number).settings);
    let leader = if number == 0 { &addresses.leader_at_home } else { &addresses.leader };
    let folder = |name: Option<&String>| Some(format!("{}/{}", addresses.storage.as_ref()?, name?));
    let value = |variable: &Variable| match variable {
        Variable::Rank => number.to_string(),
        Variable::Index => rank.index.to_string(),
        Variable::Role => rank.role.clone(),
        Variable::Size => gang.ranks.len().to_string(),
        Variable::Leader => leader.clone(),
        Variable::Port => addresses.port.to_string(),
        Variable::Output => folder(Some(&run.output)).unwrap_or_default(),
        Variable::JobOutput(job) => folder(gang.inputs.get(job)).unwrap_or_default(),
    };
    let mut env = vec![
        ("PODWRIGHT_RUN", run.name.clone()),
        ("PODWRIGHT_ATTEMPT", addresses.attempt.to_string()),
        ("PODWRIGHT_ROLE", value(&Variable::Role)),
        ("PODWRIGHT_INDEX", value(&Variable::Index)),
        ("PODWRIGHT_RANK", value(&Variable::Rank)),
        ("PODWRIGHT_SIZE", value(&Variable::Size)),
        ("PODWRIGHT_LEADER", value(&Variable::Leader)),
        ("PODWRIGHT_PORT", value(&Variable::Port)),
        ("PODWRIGHT_HOSTS", format!("{}/hosts", addresses.shared)),
        ("PYTHONUNBUFFERED", "1".to_owned()),
    ];
    env.extend(folder(Some(&run.output)).map(|output| ("PODWRIGHT_OUTPUT", output)));
    let mut command = settings.command.as_ref().map(|words| words.iter().map(|word| word.fill(value)).collect());
    match gang.policy.framework {
        Framework::Tensorflow => env.extend(tensorflow(gang, number, addresses)),
        _ if rank.helper => {}
        Framework::None => {}
        Framework::Torch => env.extend(torch(gang, number, leader, addresses.port)),
        Framework::Jax => env.extend([
            ("JAX_COORDINATOR_ADDRESS", format!("{leader}:{}", addresses.port)),
            ("JAX_NUM_PROCESSES", members(gang).count().to_string()),
            ("JAX_PROCESS_ID", number.to_string()),
        ]),
        Framework::Mpi => {
            env.extend(mpi::variables(addresses));
            command = Some(mpi::command(number, command, addresses));
        }
    }
    let own = settings.env.iter().map(|(name, template)| (name.clone(), template.fill(value)));
    Process { command, env: env.into_iter().map(|(name, value)| (name.to_owned(), value)).chain(own).collect() }
}

/// The ranks that are not helpers, each with its number of processes. Helpers are numbered last.
fn members(gang: &Gang) -> impl Iterator<Item = (usize, u32)> {
    (0..gang.ranks.len())
        .take_while(|&rank| !gang.ranks[rank].helper)
        .map(|rank| (rank, gang.shape(rank).settings.processes))
}

/// torchrun reads the `PET_` variables and sets the others anew for each process; a bare script reads the others.
fn torch(gang: &Gang, number: usize, leader: &str, port: u16) -> Vec<(&'static str, String)> {
    let processes_before =
        |end: usize| members(gang).take(end).map(|(_, processes)| processes).sum::<u32>().to_string();
    let processes = gang.shape(number).settings.processes.to_string();
    vec![
        ("MASTER_ADDR", leader.to_owned()),
        ("MASTER_PORT", port.to_string()),
        ("RANK", processes_before(number)),
        ("WORLD_SIZE", processes_before(usize::MAX)),
        ("LOCAL_RANK", "0".to_owned()),
        ("PET_MASTER_ADDR", leader.to_owned()),
        ("PET_MASTER_PORT", port.to_string()),
        ("PET_NNODES", members(gang).count().to_string()),
        ("PET_NODE_RANK", number.to_string()),
        ("PET_NPROC_PER_NODE", processes),
    ]
}

fn tensorflow(gang: &Gang, number: usize, addresses: &Addresses) -> Option<(&'static str, String)> {
    let mut cluster: BTreeMap<&str, Vec<String>> = BTreeMap::new();
    for (rank, (host, port)) in gang.ranks.iter().zip(&addresses.peers) {
        // An evaluator is no part of the cluster: the others would wait for it.
        if matches!(rank.role.as_str(), "chief" | "worker" | "ps") {
            cluster.entry(&rank.role).or_default().push(format!("{host}:{port}"));
        }
    }
    let rank = &gang.ranks[number];
    let is_task = cluster.contains_key(rank.role.as_str()) || rank.role == "evaluator";
    is_task.then(|| {
        ("TF_CONFIG", json!({"cluster": cluster, "task": {"type": rank.role, "index": rank.index}}).to_string())
    })
}
