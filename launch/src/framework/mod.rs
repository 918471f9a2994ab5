//! What each rank runs: its command and variables, with those that its framework needs to find its peers.

pub(crate) mod mpi;
mod ports;
pub(crate) mod upstream;

use std::collections::BTreeMap;
use std::net::Ipv6Addr;

use podwright_spec::{Framework, Template, Variable};
use serde_json::json;

pub(crate) use self::ports::own_leader_ports;
pub(crate) use self::upstream::{check_upstream, is_cells_file};
use crate::plan::Gang;
use crate::record::Run;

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
    /// The leader's address as rank 0 is told it: rank 0 must recognise it as its own, and be able to bind to it.
    pub leader_for_itself: String,
    pub port: u16,
    /// For each rank, a host on which any port can be reached.
    pub hosts: Vec<String>,
    /// For each rank, where its TensorFlow or ssh server is. These resolve before the rank has started.
    pub peers: Vec<Peer>,
    /// The folder that holds `shared_files`.
    pub shared: String,
    /// The folder that holds output folders.
    pub storage: Option<String>,
    /// Whether all ranks share one network and one file system.
    pub is_one_host: bool,
    /// Whether ranks have their nodes' networks and one user, so that each ssh server has a port of its own.
    pub has_node_networks: bool,
}

pub(crate) struct Peer {
    pub host: String,
    pub port: u16,
}

pub struct Process {
    pub command: Option<Vec<String>>,
    pub env: BTreeMap<String, String>,
}

/// A rank that takes part in the framework's group, which helpers do not.
struct Member {
    rank: usize,
    processes: u32,
}

/// Helpers are numbered last, so members are the ranks before them.
fn members(gang: &Gang) -> impl Iterator<Item = Member> {
    (0..gang.ranks.len())
        .take_while(|&rank| !gang.ranks[rank].helper)
        .map(|rank| Member { rank, processes: gang.shape(rank).settings.processes })
}

fn host_and_port(host: &str, port: u16) -> String {
    if host.parse::<Ipv6Addr>().is_ok() { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

/// The files that every rank of an attempt can read, by name.
pub(crate) fn shared_files(run: &Run, addresses: &Addresses) -> BTreeMap<String, String> {
    let mut hosts = String::new();
    for (number, rank) in run.gang().ranks.iter().enumerate() {
        hosts += &format!("{number} {} {}\n", rank.role, addresses.hosts[number]);
    }
    let mut files = BTreeMap::from([("hosts".to_owned(), hosts)]);
    if run.gang().policy.framework == Framework::Mpi {
        files.extend(mpi::files(run, addresses).into_iter().map(|(name, text)| (name.to_owned(), text)));
    }
    files.extend(upstream::cells_files(run, addresses.storage.as_deref()));
    files
}

/// Makes the process of each rank of one attempt. What they share is worked out once, since a gang may be large.
pub(crate) struct Processes<'a> {
    run: &'a Run,
    pub addresses: &'a Addresses,
    /// For each member, the framework's number for its first process.
    first_process: Vec<u64>,
    world_size: u64,
    /// The `MASTER_PORT` of the first member that has its own. The others must meet it there.
    master_port: Option<&'a Template>,
    /// TensorFlow's servers, by task type.
    tensorflow_cluster: BTreeMap<&'a str, Vec<String>>,
}

impl<'a> Processes<'a> {
    pub(crate) fn new(run: &'a Run, addresses: &'a Addresses) -> Self {
        let gang = run.gang();
        let mut first_process = Vec::new();
        let mut world_size = 0;
        for member in members(gang) {
            first_process.push(world_size);
            world_size += u64::from(member.processes);
        }
        let master_port = members(gang).find_map(|member| gang.shape(member.rank).settings.env.get("MASTER_PORT"));
        let mut tensorflow_cluster: BTreeMap<&str, Vec<String>> = BTreeMap::new();
        if gang.policy.framework == Framework::Tensorflow {
            for (rank, peer) in gang.ranks.iter().zip(&addresses.peers) {
                // An evaluator is no part of the cluster: the others would wait for it.
                if matches!(rank.role.as_str(), "chief" | "worker" | "ps") {
                    tensorflow_cluster.entry(&rank.role).or_default().push(host_and_port(&peer.host, peer.port));
                }
            }
        }
        Self { run, addresses, first_process, world_size, master_port, tensorflow_cluster }
    }

    pub(crate) fn of_all_ranks(&self) -> Vec<Process> {
        (0..self.run.gang().ranks.len()).map(|rank| self.of_rank(rank)).collect()
    }

    pub(crate) fn of_rank(&self, number: usize) -> Process {
        let gang = self.run.gang();
        let settings = &gang.shape(number).settings;
        let value = |variable: &Variable| self.value(number, variable);
        let mut command = settings.command.as_ref().map(|words| words.iter().map(|word| word.fill(value)).collect());
        // An agent stops the shell's programs itself.
        if !self.addresses.is_one_host && gang.dev.is_none() {
            command = command.map(crate::shell::pass_on_sigterm);
        }
        let mut variables = self.own_variables(number);
        match gang.policy.framework {
            Framework::Tensorflow => variables.extend(self.tensorflow_variables(number)),
            _ if gang.ranks[number].helper => {}
            Framework::None => {}
            Framework::Torch => variables.extend(self.torch_variables(number)),
            Framework::Jax => variables.extend(self.jax_variables(number)),
            Framework::Mpi => {
                variables.extend(mpi::variables(number, self.addresses));
                command = Some(mpi::command(number, command, self.addresses));
            }
        }
        let mut env: BTreeMap<String, String> =
            variables.into_iter().map(|(name, value)| (name.to_owned(), value)).collect();
        for (name, template) in &settings.env {
            env.insert(name.clone(), template.fill(value));
        }
        env.retain(|name, _| !settings.pass_env.contains(name));
        Process { command, env }
    }

    fn leader(&self, number: usize) -> &str {
        if number == 0 { &self.addresses.leader_for_itself } else { &self.addresses.leader }
    }

    fn output_path(&self, folder: &str) -> Option<String> {
        self.addresses.storage.as_ref().map(|storage| format!("{storage}/{folder}"))
    }

    fn value(&self, number: usize, variable: &Variable) -> String {
        let ranks = &self.run.gang().ranks;
        match variable {
            Variable::Rank => number.to_string(),
            Variable::Index => ranks[number].index.to_string(),
            Variable::Role => ranks[number].role.clone(),
            Variable::Size => ranks.len().to_string(),
            Variable::Leader => self.leader(number).to_owned(),
            Variable::Port => self.addresses.port.to_string(),
            Variable::Output => self.output_path(&self.run.output).unwrap_or_default(),
            Variable::JobOutput(job) => {
                upstream::output(self.run, job).and_then(|folder| self.output_path(folder)).unwrap_or_default()
            }
            Variable::JobCells(job) => format!("{}/{}", self.addresses.shared, upstream::cells_file_name(job)),
            Variable::JobValue { job, name } => upstream::value(self.run, job, name).unwrap_or_default().to_owned(),
        }
    }

    fn own_variables(&self, number: usize) -> Vec<(&'static str, String)> {
        let mut variables = vec![
            ("PODWRIGHT_RUN", self.run.name.clone()),
            ("PODWRIGHT_ATTEMPT", self.addresses.attempt.to_string()),
            ("PODWRIGHT_ROLE", self.value(number, &Variable::Role)),
            ("PODWRIGHT_INDEX", self.value(number, &Variable::Index)),
            ("PODWRIGHT_RANK", self.value(number, &Variable::Rank)),
            ("PODWRIGHT_SIZE", self.value(number, &Variable::Size)),
            ("PODWRIGHT_LEADER", self.value(number, &Variable::Leader)),
            ("PODWRIGHT_PORT", self.value(number, &Variable::Port)),
            ("PODWRIGHT_HOSTS", format!("{}/hosts", self.addresses.shared)),
            ("PYTHONUNBUFFERED", "1".to_owned()),
        ];
        if let Some(output) = self.output_path(&self.run.output) {
            variables.push(("PODWRIGHT_OUTPUT", output));
        }
        variables
    }

    /// torchrun reads the `PET_` variables and sets the others again for each process; a bare script reads the others.
    fn torch_variables(&self, number: usize) -> Vec<(&'static str, String)> {
        let first_process = self.first_process.get(number).copied().unwrap_or(self.world_size);
        let settings = &self.run.gang().shape(number).settings;
        let port = match settings.env.get("MASTER_PORT").or(self.master_port) {
            Some(own) => own.fill(|variable| self.value(number, variable)),
            None => self.addresses.port.to_string(),
        };
        vec![
            ("MASTER_ADDR", self.leader(number).to_owned()),
            ("MASTER_PORT", port.clone()),
            ("RANK", first_process.to_string()),
            ("WORLD_SIZE", self.world_size.to_string()),
            ("LOCAL_RANK", "0".to_owned()),
            // Lightning works out its rank from this, and does not read `RANK`.
            ("NODE_RANK", number.to_string()),
            ("PET_MASTER_ADDR", self.leader(number).to_owned()),
            ("PET_MASTER_PORT", port),
            ("PET_NNODES", self.first_process.len().to_string()),
            ("PET_NODE_RANK", number.to_string()),
            ("PET_NPROC_PER_NODE", settings.processes.to_string()),
        ]
    }

    fn jax_variables(&self, number: usize) -> Vec<(&'static str, String)> {
        // Rank 0's own address may be filled in only as it starts, too late to give an IPv6 one its brackets; and gRPC
        // refuses brackets around any other. The coordinator listens on every address.
        let host = if number == 0 && !self.addresses.is_one_host { "localhost" } else { self.leader(number) };
        vec![
            ("JAX_COORDINATOR_ADDRESS", host_and_port(host, self.addresses.port)),
            ("JAX_NUM_PROCESSES", self.first_process.len().to_string()),
            ("JAX_PROCESS_ID", number.to_string()),
        ]
    }

    fn tensorflow_variables(&self, number: usize) -> Vec<(&'static str, String)> {
        let rank = &self.run.gang().ranks[number];
        if !self.tensorflow_cluster.contains_key(rank.role.as_str()) && rank.role != "evaluator" {
            return Vec::new();
        }
        let config = json!({"cluster": self.tensorflow_cluster, "task": {"type": rank.role, "index": rank.index}});
        vec![("TF_CONFIG", config.to_string())]
    }

    /// Whether `TF_CONFIG`, which lists every server, is longer than Linux lets one variable be.
    pub(crate) fn is_tensorflow_config_too_long(&self) -> bool {
        const LONGEST_VARIABLE: usize = 128 << 10;
        json!(self.tensorflow_cluster).to_string().len() > LONGEST_VARIABLE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_ipv6_address_gets_brackets() {
        let joined = ["fd00::7", "10.0.0.7", "leader"].map(|host| host_and_port(host, 80));
        assert_eq!(joined, ["[fd00::7]:80", "10.0.0.7:80", "leader:80"]);
    }
}
