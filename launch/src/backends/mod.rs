//! The backends, each in a folder of its own. This is the only file that chooses among them.
//!
//! `machine` is not a backend. It holds what `local` and `container` share: the state folder and the keepers.

mod container;
mod kubernetes;
mod local;
mod machine;
mod slurm;

use std::ffi::OsStr;
use std::sync::Arc;

use podwright_spec::Backend as BackendKind;

pub use self::container::ContainerEngine;
pub use self::machine::{GcGuard, StateFolder, WorkflowLock, make_read_only};
pub(crate) use self::machine::{KEEPER_TASK, run_keeper};
use self::machine::{MachineBackend, Runtime};
pub(crate) use self::slurm::run_task as run_slurm_task;
use crate::backend::{Backend, BackendSettings, Capabilities, Manifests};
use crate::error::Error;
use crate::record::Run;

pub fn capabilities(kind: BackendKind) -> Capabilities {
    match kind {
        BackendKind::Local => local::CAPABILITIES,
        BackendKind::Container => container::CAPABILITIES,
        BackendKind::Kubernetes => kubernetes::CAPABILITIES,
        BackendKind::Slurm => slurm::CAPABILITIES,
    }
}

pub async fn connect(kind: BackendKind, settings: BackendSettings) -> Result<Arc<dyn Backend>, Error> {
    Ok(match kind {
        // Both keep their records in one folder, so either finds the other's runs.
        BackendKind::Local | BackendKind::Container => Arc::new(MachineBackend::new(settings, runtime_of)),
        BackendKind::Kubernetes => Arc::new(kubernetes::connect(&settings).await?),
        BackendKind::Slurm => Arc::new(slurm::connect(&settings).await?),
    })
}

fn runtime_of(run: &Run) -> &'static dyn Runtime {
    match run.gang().backend {
        BackendKind::Container => &container::Containers,
        BackendKind::Local | BackendKind::Kubernetes | BackendKind::Slurm => &local::LocalProcesses,
    }
}

/// The objects that the run's first attempt would create. `root` is as in [`BackendSettings`].
pub fn render(run: Run, root: Option<&str>) -> Result<Box<dyn Manifests>, Error> {
    match run.gang().backend {
        BackendKind::Kubernetes => kubernetes::render(run),
        BackendKind::Slurm => Ok(slurm::render(&run, root)),
        other => Err(Error::misuse(format!("the {other} backend has no objects to render"), "")),
    }
}

/// The backend whose detached supervisor is started with this internal task.
pub(crate) fn backend_with_supervisor_task(task: &OsStr) -> Option<BackendKind> {
    match task.to_str()? {
        machine::SUPERVISOR_TASK => Some(BackendKind::Local),
        kubernetes::SUPERVISOR_TASK => Some(BackendKind::Kubernetes),
        _ => None,
    }
}

/// The backend whose submissions' supervisors are started with this internal task.
pub(crate) fn backend_with_submission_task(task: &OsStr) -> Option<BackendKind> {
    match task.to_str()? {
        machine::SUBMISSION_TASK => Some(BackendKind::Local),
        kubernetes::SUBMISSION_TASK => Some(BackendKind::Kubernetes),
        slurm::SUBMISSION_TASK => Some(BackendKind::Slurm),
        _ => None,
    }
}
