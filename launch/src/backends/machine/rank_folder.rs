//! A rank's folder, through which its keeper and the supervisors talk.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::disk::write_atomically;
use super::rank_files::RankFiles;
use crate::error::Error;
use crate::processes::kill_with_variable;
use crate::rank::{Blocker, Fault, LastWrite, Millis, RankId, RankState, RankStatus};
use crate::record::now;
use crate::stored::{StoredFault, parse, to_json};
use crate::values::read_values;

const TASK_FILE: &str = "task.json";
const LOG_FILE: &str = "log";
/// Locked by the keeper for as long as it lives.
const LOCK_FILE: &str = "lock";
const VALUES_FILE: &str = "values";
const STOP_FILE: &str = "stop";
const EXIT_FILE: &str = "exit.json";
/// Becomes the exit file. It is made at the start, since the disk may be full at the end.
const RESERVED_EXIT_FILE: &str = "exit.reserved";
const RESERVED_BYTES: usize = 512;
/// This variable marks a rank's processes, so that they can be found if their keeper is killed.
pub(super) const MARKER_VARIABLE: &str = "PODWRIGHT_KEEPER";

/// What a keeper starts. It holds none of the caller's variables: those are inherited.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Task {
    pub run: String,
    #[serde(default)]
    pub gang_size: usize,
    pub command: Vec<String>,
    /// On top of the caller's variables.
    pub env: BTreeMap<String, String>,
    /// The names of those of the caller's variables that the rank must have.
    #[serde(default)]
    pub pass_env: Vec<String>,
    /// Folders to put first in the caller's `PATH` and the like.
    pub search_paths: BTreeMap<String, Vec<PathBuf>>,
    #[serde(rename = "copy")]
    pub files: Option<RankFiles>,
    pub working_dir: PathBuf,
    /// A command that ends the rank, where killing its process is not enough.
    pub kill: Vec<String>,
    pub stop_grace_seconds: Option<u64>,
}

impl Task {
    /// Gives a command the rank's working directory, and its variables on top of these.
    pub(crate) fn set_environment(
        &self,
        command: &mut Command,
        inherited: Vec<(OsString, OsString)>,
        rank_folder: &Path,
    ) {
        let inherited = BTreeMap::from_iter(inherited);
        command.env_clear().envs(&inherited);
        for (name, folders) in &self.search_paths {
            let rest = inherited.get(OsStr::new(name)).filter(|value| !value.is_empty()).cloned();
            let parts: Vec<OsString> = folders.iter().map(Into::into).chain(rest).collect();
            command.env(name, parts.join(":".as_ref()));
        }
        command.current_dir(&self.working_dir).env("PWD", &self.working_dir);
        command.envs(&self.env).env(MARKER_VARIABLE, rank_folder);
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Exit {
    pub code: Option<i32>,
    pub at: Millis,
    pub fault: Option<StoredFault>,
    pub detail: String,
}

impl Exit {
    pub(super) fn without_code(fault: Fault, detail: impl Into<String>) -> Self {
        Self { code: None, at: now(), fault: Some(StoredFault(fault)), detail: detail.into() }
    }
}

/// How often files are looked at for a change. It grows with the gang, so that an idle gang's cost does not.
pub(super) fn poll_interval(gang_size: usize) -> Duration {
    Duration::from_millis((gang_size as u64 * 4).clamp(15, 900))
}

pub(crate) struct RankFolder(pub PathBuf);

impl RankFolder {
    /// Fills a new folder. The lock is taken here and handed to the keeper, so there is no moment without it.
    pub(super) fn fill(&self, task: &Task) -> Result<File, Error> {
        let fill = || -> io::Result<File> {
            fs::write(self.0.join(TASK_FILE), to_json(task))?;
            fs::write(self.0.join(RESERVED_EXIT_FILE), [b' '; RESERVED_BYTES])?;
            // A container's user may be anyone.
            File::create(self.values_path())?.set_permissions(fs::Permissions::from_mode(0o666))?;
            let lock = File::create(self.0.join(LOCK_FILE))?;
            lock.lock()?;
            Ok(lock)
        };
        fill().map_err(Error::io("write to", &self.0))
    }

    pub(crate) fn task(&self) -> Result<Task, Error> {
        parse(TASK_FILE, &fs::read(self.0.join(TASK_FILE)).map_err(Error::io("read", &self.0))?)
    }

    pub(super) fn log_path(&self) -> PathBuf {
        self.0.join(LOG_FILE)
    }

    /// The rank's `$PODWRIGHT_VALUES`.
    pub(crate) fn values_path(&self) -> PathBuf {
        self.0.join(VALUES_FILE)
    }

    pub(crate) fn has_keeper(&self) -> bool {
        File::open(self.0.join(LOCK_FILE)).is_ok_and(|lock| lock.try_lock_shared().is_err())
    }

    /// `None` if the rank has not been created.
    pub(super) fn status(&self, id: RankId, grace: Duration) -> Option<RankStatus> {
        // The lock is looked at first: a keeper records the exit before it lets go.
        let has_keeper = File::open(self.0.join(LOCK_FILE)).ok()?.try_lock_shared().is_err();
        let recorded = fs::read(self.0.join(EXIT_FILE)).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
        let exit = match recorded {
            Some(exit) => exit,
            None if has_keeper => return Some(self.live_status(id, grace)),
            None => {
                Exit { at: 0, ..Exit::without_code(Fault::Deleted, "the Podwright process that watched it was killed") }
            }
        };
        let state = exit.fault.map_or(RankState::Succeeded, |fault| RankState::Failed(fault.0));
        let mut status = RankStatus {
            exit_code: exit.code,
            ended_at: Some(exit.at),
            detail: exit.detail,
            alive: false,
            left_log: self.log_path().exists(),
            ..RankStatus::new(id, state)
        };
        if state == RankState::Succeeded {
            status.take_values(|| read_values(&self.values_path()));
        }
        Some(status)
    }

    fn live_status(&self, id: RankId, grace: Duration) -> RankStatus {
        let state = if self.log_path().exists() { RankState::Running } else { RankState::Pending(Blocker::Starting) };
        let stopping = self.0.join(STOP_FILE).exists().then_some(grace);
        RankStatus { stopping, ..RankStatus::new(id, state) }
    }

    pub(super) fn last_write(&self) -> Option<LastWrite> {
        super::log_reader::last_write(&self.log_path())
    }

    /// An empty file needs no room on the disk.
    pub(super) fn ask_to_stop(&self) -> Result<(), Error> {
        fs::write(self.0.join(STOP_FILE), "").map_err(Error::io("write to", &self.0))
    }

    /// A rank whose folder was removed stops too.
    pub(super) fn is_asked_to_stop(&self) -> bool {
        self.0.join(STOP_FILE).exists() || !self.0.exists()
    }

    pub(super) fn abandon(&self) -> Result<(), Error> {
        self.kill_marked_processes();
        self.record_exit(&Exit::without_code(Fault::Deleted, "it did not stop"))
    }

    pub(super) fn record_exit(&self, exit: &Exit) -> Result<(), Error> {
        let bytes = to_json(exit);
        let path = self.0.join(EXIT_FILE);
        let reserved = self.0.join(RESERVED_EXIT_FILE);
        let use_reserved = || -> io::Result<()> {
            let mut file = File::options().write(true).open(&reserved)?;
            file.write_all(&bytes)?;
            file.sync_data()?;
            fs::rename(&reserved, &path)
        };
        use_reserved().or_else(|_| write_atomically(&path, &bytes))
    }

    pub(super) fn kill_marked_processes(&self) {
        let mut marker = OsString::from(format!("{MARKER_VARIABLE}="));
        marker.push(&self.0);
        kill_with_variable(&marker);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_idle_gang_polls_at_most_250_times_a_second_up_to_200_ranks() {
        for ranks in 1..=200 {
            assert!(ranks as f64 / poll_interval(ranks).as_secs_f64() <= 250.5, "{ranks} ranks");
        }
        assert!(poll_interval(10_000) < Duration::from_secs(1));
    }
}
