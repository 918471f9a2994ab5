//! MPI over ssh: rank 0 runs the command, and the other ranks serve ssh. On one host all slots are rank 0's.

use std::io::Read;

use ssh_key::private::Ed25519Keypair;
use ssh_key::{LineEnding, PrivateKey};

use super::{Addresses, members};
use crate::error::Error;
use crate::record::Run;

/// Where the script expects the keys, and where it keeps ssh's configuration.
pub(crate) const KEYS_MOUNT: &str = "/podwright/ssh";
const SSH_CONFIG: &str = "/dev/shm/podwright-ssh/config";
/// With `has_node_networks`, it names a folder that is the rank's own. The keys are then among the shared files.
pub(crate) const HOME_VARIABLE: &str = "PODWRIGHT_SSH_HOME";

/// The name by which ssh reaches a rank. Ranks on one node need names of their own, since they differ in their ports.
fn ssh_host(addresses: &Addresses, rank: usize) -> String {
    let host = &addresses.peers[rank].host;
    let is_shared = || addresses.peers.iter().filter(|peer| peer.host == *host).count() > 1;
    if addresses.has_node_networks && is_shared() { format!("rank-{rank}") } else { host.clone() }
}

/// One for all ranks, since mpirun hands its path from rank to rank.
fn ssh_config(run: &Run, addresses: &Addresses) -> String {
    let mut config = String::new();
    for member in members(run.gang()).skip(1) {
        let peer = &addresses.peers[member.rank];
        config += &format!("Host {}\nHostName {}\nPort {}\n", ssh_host(addresses, member.rank), peer.host, peer.port);
    }
    let folder = &addresses.shared;
    config += &format!("Host *\nIdentityFile {folder}/key\nUserKnownHostsFile {folder}/known_hosts\n");
    config + SSH_OPTIONS
}

/// As in the script.
const SSH_OPTIONS: &str = "IdentitiesOnly yes\nHostKeyAlias podwright\nStrictHostKeyChecking yes\nBatchMode yes\n\
    ConnectTimeout 2\nConnectionAttempts 10\nLogLevel ERROR\n";

pub(super) fn files(run: &Run, addresses: &Addresses) -> Vec<(&'static str, String)> {
    let gang = run.gang();
    let mut openmpi_hosts = String::new();
    let mut hydra_hosts = String::new();
    let mut add_host = |host: &str, slots: u32| {
        openmpi_hosts += &format!("{host} slots={slots}\n");
        hydra_hosts += &format!("{host}:{slots}\n");
    };
    if addresses.is_one_host {
        add_host("localhost", members(gang).map(|member| member.processes).sum());
    } else {
        for member in members(gang).filter(|member| member.processes > 0) {
            // mpirun starts these processes without ssh. With `hostNetwork`, the pod's host name is not rank 0's own.
            let host = if member.rank == 0 { "localhost".to_owned() } else { ssh_host(addresses, member.rank) };
            add_host(&host, member.processes);
        }
    }
    let workers = members(gang).skip(1).map(|member| format!("{}\n", ssh_host(addresses, member.rank)));
    let mut files = vec![
        ("mpi-wait", (gang.policy.start_timeout_seconds.unwrap_or(1800) + 60).to_string()),
        ("mpi.sh", include_str!("mpi.sh").to_owned()),
        ("mpi-workers", workers.collect()),
        ("openmpi-hosts", openmpi_hosts),
        ("hydra-hosts", hydra_hosts),
    ];
    if addresses.has_node_networks {
        files.push(("ssh-config", ssh_config(run, addresses)));
    }
    files
}

/// For Open MPI 4 and 5, MPICH and Intel MPI alike. Each ignores the others'.
pub(super) fn variables(rank: usize, addresses: &Addresses) -> Vec<(&'static str, String)> {
    let openmpi = format!("{}/openmpi-hosts", addresses.shared);
    let hydra = format!("{}/hydra-hosts", addresses.shared);
    let shared_config = format!("{}/ssh-config", addresses.shared);
    let ssh_arguments = format!("-F {}", if addresses.has_node_networks { &shared_config } else { SSH_CONFIG });
    let port = addresses.peers[rank].port.to_string();
    let mut variables = vec![
        ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
        ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
        ("OMPI_MCA_orte_default_hostfile", &openmpi),
        ("PRTE_MCA_prte_default_hostfile", &openmpi),
        // Ranks that share a machine would each bind their processes to its first cores.
        ("OMPI_MCA_hwloc_base_binding_policy", "none"),
        ("PRTE_MCA_hwloc_default_binding_policy", "none"),
        ("HYDRA_HOST_FILE", &hydra),
        ("I_MPI_HYDRA_HOST_FILE", &hydra),
    ];
    if !addresses.is_one_host {
        variables.extend([
            ("OMPI_MCA_orte_keep_fqdn_hostnames", "true"),
            ("PRTE_MCA_prte_keep_fqdn_hostnames", "true"),
            ("OMPI_MCA_plm_rsh_args", &ssh_arguments),
            ("PRTE_MCA_plm_ssh_args", &ssh_arguments),
            ("HYDRA_LAUNCHER_EXTRA_ARGS", &ssh_arguments),
            ("I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS", &ssh_arguments),
            // MPICH would put all of rank 0's variables over each worker's own.
            ("HYDRA_ENV", "none"),
        ]);
    }
    if addresses.has_node_networks {
        variables.push(("PODWRIGHT_SSH_PORT", &port));
    }
    variables.into_iter().map(|(name, value)| (name, value.to_owned())).collect()
}

pub(super) fn command(rank: usize, command: Option<Vec<String>>, addresses: &Addresses) -> Vec<String> {
    let script = |task: &str| vec!["/bin/sh".to_owned(), format!("{}/mpi.sh", addresses.shared), task.to_owned()];
    let command = command.unwrap_or_default();
    if rank > 0 {
        script(if addresses.is_one_host { "idle" } else { "serve" })
    } else if addresses.is_one_host {
        command
    } else {
        [script("launch"), command].concat()
    }
}

/// A new key pair, which serves as both host key and user key, by file name.
pub(crate) fn keys() -> Result<[(&'static str, String); 2], Error> {
    let make = || {
        let mut seed = [0; 32];
        std::fs::File::open("/dev/urandom")?.read_exact(&mut seed)?;
        let key = PrivateKey::from(Ed25519Keypair::from_seed(&seed));
        Ok([("key", key.to_openssh(LineEnding::LF)?.to_string()), ("key.pub", key.public_key().to_openssh()? + "\n")])
    };
    make().map_err(|error: ssh_key::Error| Error::new(format!("cannot make an ssh key: {error}"), "run again"))
}
