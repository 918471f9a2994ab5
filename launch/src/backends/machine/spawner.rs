//! Starts Podwright's own keepers and supervisors. They inherit this process's variables, and pass them on to ranks.
//!
//! The variables of a launch may hold secrets, so they are never written down. They live on only in the launching
//! command and its descendants. Each supervisor among those holds the run's `SupervisorLock`, and only they start ranks.

use std::ffi::OsStr;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::disk::open_lock_file;
use super::state::StateFolder;
use crate::backend::INTERNAL_COMMAND;
use crate::error::Error;

pub(crate) const KEEPER_TASK: &str = "keep";
pub(crate) const SUPERVISOR_TASK: &str = "supervise-here";
pub(crate) const SUBMISSION_TASK: &str = "supervise-submission-here";
const LOCK_FILE: &str = "supervisors.lock";

/// A shared lock, held by each supervisor of a run that has the variables of its launch.
pub(super) struct SupervisorLock(File);

impl SupervisorLock {
    pub(super) fn acquire(run_folder: &Path) -> Result<Self, Error> {
        let path = run_folder.join(LOCK_FILE);
        let file = open_lock_file(&path)?;
        file.lock_shared().map_err(Error::io("lock", &path))?;
        Ok(Self(file))
    }

    /// `None` if someone holds it.
    pub(super) fn acquire_if_free(run_folder: &Path) -> Result<Option<Self>, Error> {
        let path = run_folder.join(LOCK_FILE);
        let file = open_lock_file(&path)?;
        if file.try_lock().is_err() {
            return Ok(None);
        }
        file.lock_shared().map_err(Error::io("lock", &path))?;
        Ok(Some(Self(file)))
    }
}

/// Podwright's own executable, and the state folder that it is started for.
#[derive(Clone)]
pub(super) struct ProcessSpawner {
    pub program: PathBuf,
    pub state: StateFolder,
}

impl ProcessSpawner {
    /// The keeper takes over the lock, as its standard input.
    pub(super) fn keeper(&self, rank_folder: &Path, lock: File) -> Command {
        self.command(KEEPER_TASK, rank_folder.as_os_str(), lock)
    }

    /// The supervisor takes over the lock, as its standard input.
    pub(super) fn supervisor(&self, run: &str, lock: SupervisorLock) -> Command {
        self.command(SUPERVISOR_TASK, run.as_ref(), lock.0)
    }

    /// The supervisor takes over the lock, as its standard input.
    pub(super) fn submission_supervisor(&self, submission: &str, lock: File) -> Command {
        self.command(SUBMISSION_TASK, submission.as_ref(), lock)
    }

    fn command(&self, task: &str, subject: &OsStr, lock: File) -> Command {
        let mut command = Command::new(&self.program);
        command.args([INTERNAL_COMMAND, task]).arg(self.state.root()).arg(subject).current_dir("/");
        command.stdin(lock).stdout(Stdio::null()).stderr(Stdio::null());
        command
    }
}
