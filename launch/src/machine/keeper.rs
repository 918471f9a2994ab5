//! The small process that each rank on this machine runs under. It outlives the command that launched it, records how
//! the rank ended, and lets none of the rank's processes outlive the rank.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, kill_process_group};
use serde::{Deserialize, Serialize};

use super::disk::{children, write_atomically};
use super::site::SUPERVISORS;
use super::{Machine, POLL};
use crate::backend::{GRACE, Hope, RankId, RankState, STARTING, Seen};
use crate::error::Error;
use crate::internal::SUPERVISE_HERE;
use crate::record::{Fault, Millis, decode, encode, now};

pub(super) const LOG: &str = "log";
const TASK: &str = "task.json";
/// Held by the keeper for as long as it lives.
const LOCK: &str = "lock";
const STOP: &str = "stop";
const EXIT: &str = "exit.json";
/// Marks a rank's processes, so that they can be found if their keeper is killed.
const MARK: &str = "PODWRIGHT_KEEPER";

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Task {
    pub run: String,
    pub command: Vec<String>,
    /// On top of the caller's variables.
    pub env: BTreeMap<String, String>,
    /// Folders to put first in the caller's `PATH` and the like.
    pub search_paths: BTreeMap<String, Vec<PathBuf>>,
    /// A folder to copy, and where to.
    pub copy: Option<(PathBuf, PathBuf)>,
    pub working_dir: PathBuf,
    /// Ends what the process stands for, where killing the process does not.
    pub kill: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Exit {
    code: Option<i32>,
    at: Millis,
    fault: Option<Fault>,
    detail: String,
}

/// Fills a new rank's folder. The lock is taken here and handed to the keeper, so there is no moment without it.
pub(super) fn prepare(folder: &Path, task: &Task) -> Result<File, Error> {
    let prepare = || {
        fs::write(folder.join(TASK), encode(task))?;
        let lock = File::create(folder.join(LOCK))?;
        lock.lock().map(|()| lock)
    };
    prepare().map_err(Error::io("write to", folder))
}

pub(super) struct RankFolder(pub PathBuf);

impl RankFolder {
    pub(super) fn observe(&self, id: RankId) -> Option<Seen> {
        // The lock is looked at first: a keeper writes its last word before it lets go.
        let is_kept = File::open(self.0.join(LOCK)).ok()?.try_lock_shared().is_err();
        let exit = fs::read(self.0.join(EXIT)).ok().and_then(|bytes| serde_json::from_slice::<Exit>(&bytes).ok());
        let unkept = || Exit {
            code: None,
            at: 0,
            fault: Some(Fault::Deleted),
            detail: "its keeper process was killed".to_owned(),
        };
        let Some(exit) = exit.or((!is_kept).then(unkept)) else {
            let stopping = self.0.join(STOP).exists().then_some(GRACE);
            return Some(match self.0.join(LOG).exists() {
                true => Seen { stopping, ..Seen::new(id, RankState::Running) },
                false => {
                    Seen { stopping, detail: STARTING.to_owned(), ..Seen::new(id, RankState::Waiting(Hope::Good)) }
                }
            });
        };
        let state = exit.fault.map_or(RankState::Succeeded, RankState::Failed);
        Some(Seen {
            exit_code: exit.code,
            ended: Some(exit.at),
            detail: exit.detail,
            alive: false,
            ..Seen::new(id, state)
        })
    }

    pub(super) fn ask_to_stop(&self) -> Result<(), Error> {
        fs::write(self.0.join(STOP), "").map_err(Error::io("write to", &self.0))
    }

    pub(super) fn abandon(&self) -> Result<(), Error> {
        self.kill_strays();
        self.record(&Exit { code: None, at: now(), fault: Some(Fault::Deleted), detail: "it did not stop".to_owned() })
    }

    fn record(&self, exit: &Exit) -> Result<(), Error> {
        write_atomically(&self.0.join(EXIT), &encode(exit))
    }

    pub(super) fn kill_strays(&self) {
        let mark = [MARK.as_bytes(), b"=", self.0.as_os_str().as_encoded_bytes()].concat();
        kill_those("environ", |variables| variables.split(|byte| *byte == 0).any(|pair| pair == mark));
    }
}

/// Kills each process whose file of this name in `/proc` passes the test.
fn kill_those(file: &str, test: impl Fn(&[u8]) -> bool) {
    let processes =
        children(Path::new("/proc")).filter_map(|(name, path)| Some((Pid::from_raw(name.parse().ok()?)?, path)));
    for (pid, _) in processes.filter(|(_, path)| fs::read(path.join(file)).is_ok_and(|bytes| test(&bytes))) {
        _ = kill_process(pid, Signal::KILL);
    }
}

pub(crate) fn keep(machine: &Machine, folder: &Path) -> Result<(), Error> {
    // Daemons that the rank leaves behind become this process's children.
    #[cfg(target_os = "linux")]
    let _ = rustix::process::set_child_subreaper(Some(rustix::process::getpid()));
    let task: Task = decode(TASK, &fs::read(folder.join(TASK)).map_err(Error::io("read", folder))?)?;
    let exit = match start(&task, folder) {
        Ok(child) => watch(machine, &task, folder, child).map_err(Error::io("watch", folder))?,
        Err(detail) => Exit { code: None, at: now(), fault: Some(Fault::CannotStart), detail },
    };
    RankFolder(folder.to_owned()).record(&exit)?;
    ensure_supervisor(machine, &task.run);
    Ok(())
}

fn start(task: &Task, folder: &Path) -> Result<Child, String> {
    if let Some((from, to)) = &task.copy {
        copy(from, to).map_err(|error| format!("cannot copy {}: {error}", from.display()))?;
    }
    let (program, arguments) = task.command.split_first().ok_or("it has no command")?;
    let spawn = || {
        let mut command = Command::new(program);
        for (name, folders) in &task.search_paths {
            let inherited = std::env::var_os(name).filter(|value| !value.is_empty());
            let parts: Vec<OsString> = folders.iter().map(Into::into).chain(inherited).collect();
            command.env(name, parts.join(":".as_ref()));
        }
        fs::create_dir_all(&task.working_dir)?;
        let log = File::options().create(true).append(true).open(folder.join(LOG))?;
        command
            .args(arguments)
            .env("PWD", &task.working_dir)
            .envs(&task.env)
            .env(MARK, folder)
            .current_dir(&task.working_dir);
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).process_group(0).spawn()
    };
    spawn().map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => {
            format!("there is no program {program:?} on its PATH; a local run does not use the base image")
        }
        _ => format!("cannot run {program:?}: {error}"),
    })
}

fn copy(from: &Path, to: &Path) -> io::Result<()> {
    let kind = fs::symlink_metadata(from)?.file_type();
    if kind.is_dir() {
        fs::create_dir(to)?;
        fs::read_dir(from)?
            .try_for_each(|entry| entry.and_then(|entry| copy(&entry.path(), &to.join(entry.file_name()))))
    } else if kind.is_symlink() {
        std::os::unix::fs::symlink(fs::read_link(from)?, to)
    } else {
        fs::copy(from, to).map(drop)
    }
}

fn watch(machine: &Machine, task: &Task, folder: &Path, mut child: Child) -> io::Result<Exit> {
    let group = Pid::from_child(&child);
    let (mut told, mut checked) = (None, Instant::now());
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        match told {
            None if folder.join(STOP).exists() || !folder.exists() => {
                _ = kill_process_group(group, Signal::TERM);
                told = Some(Instant::now());
            }
            Some(told) if told.elapsed() > GRACE => {
                run_kill_command(task, folder);
                _ = kill_process_group(group, Signal::KILL);
            }
            _ => {}
        }
        if checked.elapsed() > Duration::from_secs(1) {
            ensure_supervisor(machine, &task.run);
            checked = Instant::now();
        }
        std::thread::sleep(POLL / 3);
    };
    let at = now();
    _ = kill_process_group(group, Signal::KILL);
    if status.signal().is_some() {
        run_kill_command(task, folder);
    }
    end_orphans();
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    let detail =
        status.signal().map(|_| format!("killed by {status}").replace("signal: ", "signal ")).unwrap_or_default();
    Ok(Exit { code, at, fault: (!status.success()).then_some(Fault::Exit), detail })
}

fn run_kill_command(task: &Task, folder: &Path) {
    if let Some((program, arguments)) = task.kill.split_first()
        && let Err(error) = Command::new(program).args(arguments).stdin(Stdio::null()).status()
        && let Ok(mut log) = File::options().append(true).open(folder.join(LOG))
    {
        _ = writeln!(log, "podwright: cannot run {program}: {error}");
    }
}

/// Killing a child hands its own children to this process, so this goes on until there are none.
fn end_orphans() {
    let parent = format!("\nPPid:\t{}\n", std::process::id());
    let deadline = Instant::now() + GRACE;
    while let Ok(reaped) = rustix::process::wait(WaitOptions::NOHANG)
        && Instant::now() < deadline
    {
        if reaped.is_none() {
            kill_those("status", |status| String::from_utf8_lossy(status).contains(&parent));
            std::thread::sleep(POLL / 3);
        }
    }
}

/// A run whose command was killed gets a supervisor of its own, so that a failure still stops the gang.
fn ensure_supervisor(machine: &Machine, run: &str) {
    let is_alone = File::open(machine.run_folder(run).join(SUPERVISORS)).is_ok_and(|file| file.try_lock().is_ok());
    if is_alone && machine.read(run).is_ok_and(|record| record.is_some_and(|record| !record.status.is_finished())) {
        _ = machine.internal(SUPERVISE_HERE, run).arg0("podwright").spawn();
    }
}
