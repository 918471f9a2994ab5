//! Runs a gang as one Slurm job. All that is known of a run is in a folder that the cluster's nodes share.
//!
//! | part | runs on | job |
//! | --- | --- | --- |
//! | `caller` | the user's machine | the backend, which sends requests through ssh |
//! | `login` | the login node, for as long as a command does | answers them: files, `sbatch`, `squeue` |
//! | `job` | the job's first node | the run's supervisor, which starts a step for each rank |
//! | `rank` | each rank's node | sets the rank up, runs it and reports on it |
//! | `node` | a node, for as long as a command reaches into its ranks | runs further processes, and connects to ports |
//!
//! While the job's supervisor lives, it alone decides. A caller supervises only before it starts and after it is lost.

mod caller;
mod channel;
mod components;
mod entrance;
mod files;
mod job;
mod ledger;
mod login;
mod node;
mod protocol;
mod rank;
mod register;
mod root;
mod scheduler;
mod script;
mod streams;

use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;

use podwright_spec::SlurmRuntime;
use serde_json::Value;

pub(super) use self::caller::connect;
use self::root::{DEFAULT_ROOT, Root};
use crate::backend::{Capabilities, Delivery, Manifests};
use crate::error::Error;
use crate::observer::Observer;
use crate::plan::Gang;
use crate::record::Run;

pub(super) const CAPABILITIES: Capabilities = Capabilities {
    delivery: Delivery::SentImage,
    is_cluster: true,
    has_pods: false,
    has_batch_jobs: true,
    needs_supervisor_image: false,
};

const SERVE_TASK: &str = "slurm-serve";
const JOB_TASK: &str = "slurm-job";
const RANK_TASK: &str = "slurm-rank";
const NODE_TASK: &str = "slurm-node";
pub(super) const SUBMISSION_TASK: &str = "slurm-submission";

fn uses_apptainer(gang: &Gang) -> bool {
    gang.slurm.as_ref().is_none_or(|setup| setup.runtime == SlurmRuntime::Apptainer)
}

fn setup_lines(gang: &Gang) -> &[String] {
    gang.slurm.as_ref().map_or(&[], |setup| &setup.lines)
}

/// `None` if the arguments are for another task.
pub(crate) fn run_task(
    program: &Path,
    arguments: &[OsString],
    observer: &Arc<dyn Observer>,
) -> Option<Result<(), Error>> {
    let [task, root, rest @ ..] = arguments else { return None };
    let root = Root::new(root.into());
    match (task.to_str()?, rest) {
        (SERVE_TASK, []) => Some(block_on(program, login::serve(root, program))),
        (JOB_TASK, [run]) => Some(block_on(program, job::supervise(root, program, &run.to_string_lossy(), observer))),
        (RANK_TASK, []) => Some(block_on(program, rank::keep(&root))),
        (NODE_TASK, []) => Some(block_on(program, node::serve())),
        _ => None,
    }
}

fn block_on(program: &Path, task: impl Future<Output = Result<(), Error>>) -> Result<(), Error> {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    // A login node has many cores, and limits each user's threads.
    let runtime = builder.worker_threads(2).enable_all().build().map_err(Error::io("start", program))?;
    let result = runtime.block_on(task);
    // Drops the tasks, and with them their programs. A thread that reads the standard input would never end.
    runtime.shutdown_timeout(std::time::Duration::from_millis(1));
    result
}

struct BatchScript(String);

impl Manifests for BatchScript {
    fn objects(&self) -> Box<dyn Iterator<Item = Value> + '_> {
        Box::new(std::iter::empty())
    }

    fn script(&self) -> Option<&str> {
        Some(&self.0)
    }
}

/// Which program the script starts is known only once the cluster is.
pub(super) fn render(run: &Run, root: Option<&str>) -> Box<dyn Manifests> {
    let root = Root::new(root.unwrap_or(DEFAULT_ROOT).into());
    Box::new(BatchScript(script::batch_script(run, &root, &root.program("ID"))))
}
