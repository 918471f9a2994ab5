//! What Kubeflow's operators tell a program, where a `framework` alone would tell it something else.

use super::gang::{Replicas, set_processes};
use super::unread::Notes;
use super::write::{Map, Yaml};
use crate::launcher::starts_one_process;
use crate::values::parse_quantity;
use crate::yaml::Node;

pub(super) const TORCHRUN: &[&str] =
    &["PET_MASTER_ADDR", "PET_MASTER_PORT", "PET_NNODES", "PET_NODE_RANK", "PET_NPROC_PER_NODE"];
pub(super) const PYTORCH_JOB: &[&str] = &[
    "MASTER_ADDR",
    "MASTER_PORT",
    "RANK",
    "WORLD_SIZE",
    "PET_MASTER_ADDR",
    "PET_MASTER_PORT",
    "PET_NNODES",
    "PET_NODE_RANK",
    "PET_NPROC_PER_NODE",
];
pub(super) const PYTORCH_JOB_WITHOUT_MASTER: &[&str] = &["PET_NNODES", "PET_NPROC_PER_NODE"];
pub(super) const JAX_JOB: &[&str] = &["COORDINATOR_ADDRESS", "COORDINATOR_PORT", "NUM_PROCESSES", "PROCESS_ID"];
pub(super) const JAX_TRAIN_JOB: &[&str] = &["JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID"];

/// `master_port` is `None` for a job with no Master, whose pods are told no rank.
pub(super) fn for_pytorch_job(
    replicas: &Replicas,
    nproc_per_node: Option<&str>,
    master_port: Option<&str>,
    role: &mut Map,
    notes: &mut Notes,
) {
    if let Some(port) = master_port {
        role.child("env").set("MASTER_PORT", Yaml::text(port));
    }
    let nproc_per_node = nproc_per_node.unwrap_or("auto");
    let count = nproc_per_node.parse::<u32>().ok();
    match count {
        Some(count) => set_processes(role, count),
        // torchrun counts for itself, and the operator's WORLD_SIZE is then the number of pods, as ours is.
        None if !runs_plain_python(replicas) => role.child("env").set("PET_NPROC_PER_NODE", Yaml::text(nproc_per_node)),
        None => {}
    }
    if count > Some(1) && master_port.is_some() {
        // The operator's RANK counts pods, although its WORLD_SIZE counts processes.
        role.child("env").set("RANK", Yaml::expression("rank"));
    }
    note_local_rank(replicas, count, notes);
}

/// Lightning starts a pod's other processes only if `LOCAL_RANK` is not set.
pub(super) fn note_local_rank(replicas: &Replicas, processes: Option<u32>, notes: &mut Notes) {
    if runs_plain_python(replicas) && (processes > Some(1) || gpus(replicas) > Some(1)) {
        let hint = "Lightning then starts no process for the other devices: write `torchrun` in place of `python`";
        notes.add(replicas.span, "Podwright sets LOCAL_RANK to 0, where Kubeflow leaves it unset", hint);
    }
}

pub(super) fn for_jax_job(port: &str, role: &mut Map) {
    let env = role.child("env");
    env.set("COORDINATOR_ADDRESS", Yaml::expression("leader"));
    env.set("COORDINATOR_PORT", Yaml::text(port));
    env.set("NUM_PROCESSES", Yaml::expression("size"));
    env.set("PROCESS_ID", Yaml::expression("rank"));
}

pub(super) fn runs_plain_python(replicas: &Replicas) -> bool {
    let Some(container) = replicas.main_container().filter(|container| container.get("command").is_some()) else {
        return false;
    };
    starts_one_process(&words(container).filter_map(Node::text).collect::<Vec<_>>())
}

fn words(container: &Node) -> impl Iterator<Item = &Node> {
    ["command", "args"].into_iter().flat_map(|key| container.get(key).map_or(&[][..], Node::items))
}

/// The limit, or else the request, of the first resource whose name passes the test; rounded up.
pub(super) fn amount(replicas: &Replicas, is_wanted: impl Fn(&str) -> bool) -> Option<u32> {
    let resources = replicas.main_container()?.get("resources")?;
    let mut entries = ["limits", "requests"].into_iter().filter_map(|side| resources.get(side)).flat_map(Node::entries);
    let amount = parse_quantity(entries.find(|entry| is_wanted(&entry.key))?.node.text()?)?;
    Some(amount.ceil() as u32).filter(|amount| *amount > 0)
}

pub(super) fn gpus(replicas: &Replicas) -> Option<u32> {
    amount(replicas, |name| name.ends_with("/gpu"))
}

/// Notes each word and value that names something which only the operator provides.
pub(super) fn note_missing_names(replicas: &Replicas, host_prefixes: &[String], notes: &mut Notes) {
    let Some(container) = replicas.main_container() else { return };
    let mut nodes: Vec<&Node> = words(container).collect();
    for variable in container.get("env").map_or(&[][..], Node::items) {
        let name = variable.get("name").and_then(Node::text).unwrap_or_default();
        if !replicas.operator_variables.contains(&name) {
            nodes.extend(variable.get("value"));
        }
    }
    for node in nodes {
        let text = node.text().unwrap_or_default();
        if host_prefixes.iter().any(|prefix| text.contains(prefix)) {
            let hint = "rank 0 is `${{ leader }}`, and the file $PODWRIGHT_HOSTS names every rank";
            notes.add(node.span, "Kubeflow's host names do not carry over", hint);
        }
        if text.contains("/etc/mpi/") {
            let hint = "mpirun finds its hosts by itself; other launchers can read /podwright/run/openmpi-hosts";
            notes.add(node.span, "the operator's files in /etc/mpi do not carry over", hint);
        }
        if text.contains("K_MPI_JOB_ROLE") {
            notes.add(node.span, "K_MPI_JOB_ROLE is not set", "PODWRIGHT_ROLE has the role's name");
        }
    }
}
