//! MPI over ssh: rank 0 runs the command, and the other ranks serve ssh. On one host all slots are rank 0's.

use std::io::Read;

use ssh_key::private::Ed25519Keypair;
use ssh_key::{LineEnding, PrivateKey};

use super::{Addresses, members};
use crate::error::Error;
use crate::record::Run;

/// Where the script expects the keys, and where it keeps ssh's configuration.
pub(crate) const KEYS_MOUNT: &str = "/podwright/ssh";
const SSH_ARGUMENTS: &str = "-F /dev/shm/podwright-ssh/config";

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
            let host = if member.rank == 0 { "localhost" } else { &addresses.peers[member.rank].host };
            add_host(host, member.processes);
        }
    }
    let workers = members(gang).skip(1).map(|member| format!("{}\n", addresses.peers[member.rank].host));
    vec![
        ("mpi-wait", (gang.policy.start_timeout_seconds.unwrap_or(1800) + 60).to_string()),
        ("mpi.sh", include_str!("mpi.sh").to_owned()),
        ("mpi-workers", workers.collect()),
        ("openmpi-hosts", openmpi_hosts),
        ("hydra-hosts", hydra_hosts),
    ]
}

/// For Open MPI 4 and 5, MPICH and Intel MPI alike. Each ignores the others'.
pub(super) fn variables(addresses: &Addresses) -> Vec<(&'static str, String)> {
    let openmpi = format!("{}/openmpi-hosts", addresses.shared);
    let hydra = format!("{}/hydra-hosts", addresses.shared);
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
            ("OMPI_MCA_plm_rsh_args", SSH_ARGUMENTS),
            ("PRTE_MCA_plm_ssh_args", SSH_ARGUMENTS),
            ("HYDRA_LAUNCHER_EXTRA_ARGS", SSH_ARGUMENTS),
            ("I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS", SSH_ARGUMENTS),
            // MPICH would put all of rank 0's variables over each worker's own.
            ("HYDRA_ENV", "none"),
        ]);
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
