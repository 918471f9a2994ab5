//! The nodes that Slurm has given this job, and which rank goes on which.

use podwright_spec::Rank;
use tokio::process::Command;

use crate::backends::slurm::components::{Component, components, gpus_of};
use crate::backends::slurm::rank::GpuShare;
use crate::backends::slurm::scheduler;
use crate::error::Error;
use crate::plan::Gang;

pub(super) struct Allocation {
    pub job: u64,
    pub requeues: u32,
    /// For each rank.
    pub seats: Vec<Seat>,
}

/// A rank's place. The steps on one node overlap, and each has all that the job has there. So no step ever waits for
/// another, whichever version of Slurm sizes them.
#[derive(Clone, Default)]
pub(in crate::backends::slurm) struct Seat {
    pub node: String,
    /// Its component, in a heterogeneous job.
    group: Option<usize>,
    pub gpus: GpuShare,
    /// Such a step would get the GPUs of one task, unless it asks for all.
    has_gpus_per_task: bool,
}

fn variable(name: &str) -> Result<String, Error> {
    std::env::var(name)
        .map_err(|_| Error::misuse(format!("{name} is not set"), "this command runs only in a Slurm job"))
}

/// Without the options that would place or size it.
fn srun(job: u64, group: Option<usize>) -> Command {
    let mut srun = scheduler::command("srun");
    srun.env("SLURM_JOB_ID", job.to_string()).args(["--quiet", "--mpi=none", "--export=ALL", "--chdir=/"]);
    srun.args(group.map(|group| format!("--het-group={group}")));
    srun
}

impl Seat {
    /// Of a rank that has these nodes already, for a further step beside it.
    pub(in crate::backends::slurm) fn step(&self, job: u64, name: &str) -> Command {
        let mut srun = srun(job, self.group);
        srun.args(["--overlap", "--nodes=1", "--ntasks=1", "--cpu-bind=none"]);
        srun.args([format!("--nodelist={}", self.node), format!("--job-name={name}")]);
        if self.has_gpus_per_task && self.gpus.on_node > 0 {
            srun.arg(format!("--gpus={}", self.gpus.on_node));
        }
        srun
    }
}

pub(in crate::backends::slurm) fn own_job_id() -> Result<u64, Error> {
    let id = variable("SLURM_JOB_ID")?;
    id.parse().map_err(|_| Error::new(format!("SLURM_JOB_ID is {id:?}"), "leave it alone in `setup`"))
}

impl Allocation {
    pub(super) async fn of_this_job(gang: &Gang) -> Result<Self, Error> {
        let job = own_job_id()?;
        let requeues = variable("SLURM_RESTART_COUNT").ok().and_then(|count| count.parse().ok()).unwrap_or(0);
        let components = components(gang);
        let mut nodes = vec![String::new(); gang.ranks.len()];
        for (number, component) in components.iter().enumerate() {
            let group = (components.len() > 1).then_some(number);
            for (&rank, node) in component.ranks.iter().zip(nodes_of(job, group, component).await?) {
                nodes[rank] = node;
            }
        }
        Ok(Self { job, requeues, seats: seats(gang, &nodes) })
    }
}

/// `nodes` has each rank's.
pub(in crate::backends::slurm) fn seats(gang: &Gang, nodes: &[String]) -> Vec<Seat> {
    let components = components(gang);
    let mut seats: Vec<Seat> = nodes.iter().map(|node| Seat { node: node.clone(), ..Seat::default() }).collect();
    for (number, component) in components.iter().enumerate() {
        for &rank in &component.ranks {
            seats[rank].group = (components.len() > 1).then_some(number);
            seats[rank].has_gpus_per_task = component.options.contains_key("gpus-per-task");
        }
    }
    share_gpus(gang, &mut seats);
    seats
}

/// One for each of the component's ranks.
async fn nodes_of(job: u64, group: Option<usize>, component: &Component) -> Result<Vec<String>, Error> {
    let suffix = group.map_or_else(String::new, |group| format!("_HET_GROUP_{group}"));
    let nodes = scheduler::host_names(&variable(&format!("SLURM_JOB_NODELIST{suffix}"))?).await?;
    let count = component.ranks.len();
    if let [only] = &nodes[..] {
        return Ok(vec![only.clone(); count]);
    }
    if nodes.len() >= count {
        return Ok(nodes);
    }
    // Only Slurm knows how many tasks each node has the CPUs and GPUs for.
    let mut srun = srun(job, group);
    srun.args([format!("--ntasks={count}"), format!("--nodes={}", nodes.len())]);
    for name in ["cpus-per-task", "gpus-per-task"] {
        srun.args(component.options.get(name).map(|value| format!("--{name}={value}")));
    }
    let printed = scheduler::output_of(srun.args(["printenv", "SLURMD_NODENAME"]), None).await?;
    let mut places: Vec<String> =
        printed.lines().filter(|line| nodes.iter().any(|node| node == line)).map(str::to_owned).collect();
    if places.len() != count {
        return Err(Error::new(format!("srun placed {} of {count} ranks", places.len()), "use `spread: true`"));
    }
    places.sort_by_key(|place| nodes.iter().position(|node| node == place));
    Ok(places)
}

fn share_gpus(gang: &Gang, seats: &mut [Seat]) {
    let mut taken = std::collections::HashMap::<String, u64>::new();
    for (Rank { shape, .. }, seat) in gang.ranks.iter().zip(seats.iter_mut()) {
        let taken = taken.entry(seat.node.clone()).or_default();
        seat.gpus = GpuShare { first: *taken, count: gpus_of(&gang.shapes[*shape].settings), on_node: 0 };
        *taken += seat.gpus.count;
    }
    for seat in seats {
        seat.gpus.on_node = taken[&seat.node];
    }
}
