//! The small process that each rank on this machine runs under. It outlives the command that launched it, records how
//! the rank ended, and lets none of the rank's processes outlive the rank.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use podwright_spec::DEFAULT_STOP_GRACE_SECONDS;
use rustix::process::{Pid, Signal, WaitOptions, kill_process_group};

use super::log_times::TimesWriter;
use super::rank_folder::{Exit, RankFolder, Task, poll_interval};
use super::spawner::{ProcessSpawner, SupervisorLock};
use super::state::StateFolder;
use crate::error::Error;
use crate::processes::{kill_own_children, terminate};
use crate::rank::Fault;
use crate::record::now;
use crate::stored::StoredFault;

const CHECK_SUPERVISOR_EVERY: Duration = Duration::from_secs(1);
const KILL_ORPHANS_WITHIN: Duration = Duration::from_secs(5);

/// A rank that has been sent SIGTERM.
struct Stopping {
    /// Ends when all of its processes have.
    terminating: Option<JoinHandle<()>>,
    deadline: Instant,
}

struct Keeper {
    spawner: ProcessSpawner,
    folder: RankFolder,
    task: Task,
}

pub(crate) fn run_keeper(state: &StateFolder, program: &Path, rank_folder: &Path) -> Result<(), Error> {
    // Daemons that the rank leaves behind become this process's children.
    #[cfg(target_os = "linux")]
    let _ = rustix::process::set_child_subreaper(Some(rustix::process::getpid()));
    let folder = RankFolder(rank_folder.to_owned());
    let keeper = Keeper {
        spawner: ProcessSpawner { program: program.to_owned(), state: state.clone() },
        task: folder.task()?,
        folder,
    };
    let times = TimesWriter::create(&keeper.folder.log_path()).ok();
    let exit = match keeper.start() {
        Ok(child) => keeper.wait(child, times).map_err(Error::io("watch", rank_folder))?,
        Err(detail) => Exit::without_code(Fault::CannotStart, detail),
    };
    // Before the exit is known, so that a restart never finds the launch's variables gone.
    keeper.ensure_supervisor();
    keeper.folder.record_exit(&exit)
}

impl Keeper {
    fn start(&self) -> Result<Child, String> {
        // As after a reboot, when a shell that lacks it has taken over the run.
        if let Some(name) = self.task.pass_env.iter().find(|name| std::env::var_os(name).unwrap_or_default().is_empty())
        {
            return Err(format!("`passEnv` names {name}, which the command that supervises the run does not have"));
        }
        if let Some(files) = &self.task.files {
            files.set_up().map_err(|error| format!("cannot copy {}: {error}", files.stored.display()))?;
        }
        let (program, arguments) = self.task.command.split_first().ok_or("it has no command")?;
        self.spawn(program, arguments).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => {
                format!("there is no program {program:?} on its PATH; a local run does not use the base image")
            }
            _ => format!("cannot run {program:?}: {error}"),
        })
    }

    fn spawn(&self, program: &str, arguments: &[String]) -> io::Result<Child> {
        let task = &self.task;
        let mut command = Command::new(program);
        fs::create_dir_all(&task.working_dir)?;
        let log = File::options().create(true).append(true).open(self.folder.log_path())?;
        task.set_environment(command.args(arguments), std::env::vars_os().collect(), &self.folder.0);
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).process_group(0).spawn()
    }

    fn wait(&self, child: Child, times: Option<TimesWriter>) -> io::Result<Exit> {
        let group = Pid::from_child(&child);
        let status = self.wait_or_stop(child, group, times)?;
        let at = now();
        _ = kill_process_group(group, Signal::KILL);
        let mut exit = Exit { code: status.code(), at, fault: None, detail: String::new() };
        if let Some(signal) = status.signal() {
            self.run_kill_command();
            exit.code = Some(128 + signal);
            exit.detail = format!("killed by {status}").replace("signal: ", "signal ");
        }
        if !status.success() {
            exit.fault = Some(StoredFault(Fault::Exit));
        }
        kill_orphans();
        // Elsewhere a daemon does not become this process's child.
        if !cfg!(target_os = "linux") {
            self.folder.kill_marked_processes();
        }
        Ok(exit)
    }

    /// Returns as soon as the rank ends. Only a request to stop, and the log's size, are polled for.
    fn wait_or_stop(&self, mut child: Child, group: Pid, mut times: Option<TimesWriter>) -> io::Result<ExitStatus> {
        let first_process = child.id();
        let interval = poll_interval(self.task.gang_size);
        let (sender, ended) = mpsc::channel();
        std::thread::Builder::new().spawn(move || sender.send(child.wait()))?;
        let mut stopping: Option<Stopping> = None;
        let mut supervisor_checked_at = Instant::now();
        let log = File::open(self.folder.log_path()).ok();
        let status = loop {
            if let Ok(status) = ended.recv_timeout(interval) {
                break status;
            }
            if let (Some(times), Some(log)) = (&mut times, &log) {
                times.note(log);
            }
            if stopping.is_none() && self.folder.is_asked_to_stop() {
                stopping = Some(self.begin_to_stop(first_process, group));
            }
            if stopping.as_ref().is_some_and(|stopping| Instant::now() > stopping.deadline) {
                self.run_kill_command();
                _ = kill_process_group(group, Signal::KILL);
            }
            if supervisor_checked_at.elapsed() > CHECK_SUPERVISOR_EVERY {
                self.ensure_supervisor();
                supervisor_checked_at = Instant::now();
            }
        };
        // A launcher may end at once, while the program that it ran is saving its work.
        if let Some(Stopping { terminating: Some(terminating), deadline }) = stopping {
            while Instant::now() < deadline && !terminating.is_finished() {
                std::thread::sleep(interval);
            }
        }
        status
    }

    fn begin_to_stop(&self, first_process: u32, group: Pid) -> Stopping {
        let terminating = terminate(first_process);
        if terminating.is_none() {
            _ = kill_process_group(group, Signal::TERM);
        }
        let grace = Duration::from_secs(self.task.stop_grace_seconds.unwrap_or(DEFAULT_STOP_GRACE_SECONDS));
        Stopping { terminating, deadline: Instant::now() + grace }
    }

    fn run_kill_command(&self) {
        if let Some((program, arguments)) = self.task.kill.split_first()
            && let Err(error) = Command::new(program).args(arguments).stdin(Stdio::null()).status()
            && let Ok(mut log) = File::options().append(true).open(self.folder.log_path())
        {
            _ = writeln!(log, "podwright: cannot run {program}: {error}");
        }
    }

    /// A run whose command was killed gets a supervisor of its own, so that a failure still stops the gang.
    fn ensure_supervisor(&self) {
        let state = &self.spawner.state;
        let run = &self.task.run;
        if let Ok(Some(lock)) = SupervisorLock::acquire_if_free(&state.run_folder(run))
            && let Ok(Some(record)) = state.read(run)
            && !record.status.is_finished()
        {
            _ = self.spawner.supervisor(run, lock).arg0("podwright").spawn();
        }
    }
}

/// Killing a child hands its own children to this process, so this repeats until there are none.
///
/// A supervisor that this keeper started is a child too. It ends here, and `ensure_supervisor` starts another.
fn kill_orphans() {
    let deadline = Instant::now() + KILL_ORPHANS_WITHIN;
    while let Ok(reaped) = rustix::process::wait(WaitOptions::NOHANG)
        && Instant::now() < deadline
    {
        if reaped.is_none() {
            kill_own_children();
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}
