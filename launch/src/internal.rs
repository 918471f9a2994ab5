//! What the program does when Podwright itself starts it. A supervisor's image may be of another release, so these
//! arguments stay as they are.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use podwright_spec::Backend as BackendKind;

use crate::backend::{Backend, BackendSettings};
use crate::backends::{
    KEEPER_TASK, StateFolder, backend_with_submission_task, backend_with_supervisor_task, connect, run_keeper,
    run_slurm_task,
};
use crate::error::Error;
use crate::observer::Observer;
use crate::storage::{HOLD_TASK, SERVE_TASK, hold, serve_standard_streams};
use crate::supervisor::{SuperviseOptions, supervise};

/// `program` is this executable. The arguments are a task, a state folder or namespace, and a rank's folder or a run.
pub fn run_internal(program: PathBuf, arguments: &[OsString], observer: Arc<dyn Observer>) -> Result<(), Error> {
    if let Some(error) = crate::dev::run_task(arguments) {
        return Err(error);
    }
    if let Some(result) = run_slurm_task(&program, arguments, &observer) {
        return result;
    }
    let not_for_users = || Error::misuse("this command is only for Podwright's internal use", "see `podwright --help`");
    let [task, location, subject] = arguments else { return Err(not_for_users()) };
    if task == SERVE_TASK {
        return serve_standard_streams(Path::new(location), Path::new(subject));
    }
    if task == HOLD_TASK {
        hold(Path::new(subject));
        return Ok(());
    }
    // Leaves the terminal, whose Ctrl-C and hang-up are not meant for this process.
    _ = rustix::process::setsid();
    if task == KEEPER_TASK {
        return run_keeper(&StateFolder::new(location.into()), &program, Path::new(subject));
    }
    let kind = backend_with_supervisor_task(task).ok_or_else(not_for_users)?;
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::io("start", &program))?;
    let settings = BackendSettings { is_detached_supervisor: true, ..supervisor_settings(program, location) };
    runtime.block_on(async {
        let backend = connect(kind, settings).await?;
        if let Some(record) = backend.load(&subject.to_string_lossy()).await? {
            supervise(&backend, record, &SuperviseOptions::new(observer)).await?;
        }
        Ok(())
    })
}

fn supervisor_settings(program: PathBuf, location: &OsString) -> BackendSettings {
    BackendSettings {
        state_dir: location.into(),
        program,
        visible_gpus: std::env::var("CUDA_VISIBLE_DEVICES").ok(),
        namespace: location.to_str().map(str::to_owned),
        root: location.to_str().map(str::to_owned),
        ..BackendSettings::default()
    }
}

/// The task of a submission's supervisor. It needs the engine, so the caller of [`run_internal`] carries it out.
pub struct SubmissionTask {
    pub submission: String,
    kind: BackendKind,
    settings: BackendSettings,
}

impl SubmissionTask {
    /// `None` for any other task.
    pub fn parse(program: PathBuf, arguments: &[OsString]) -> Option<Self> {
        let [task, location, submission] = arguments else { return None };
        let kind = backend_with_submission_task(task)?;
        let submission = submission.to_string_lossy().into_owned();
        Some(Self { submission, kind, settings: supervisor_settings(program, location) })
    }

    /// Also leaves the terminal, whose Ctrl-C and hang-up are not meant for this process.
    pub async fn connect(&self) -> Result<Arc<dyn Backend>, Error> {
        _ = rustix::process::setsid();
        connect(self.kind, self.settings.clone()).await
    }
}
