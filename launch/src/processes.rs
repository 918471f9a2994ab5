//! Finds and signals a rank's processes, on Linux and on macOS.

use std::ffi::OsStr;
use std::thread;
use std::time::Duration;

use rustix::process::{Signal, kill_process};
use sysinfo::{Pid, Process, ProcessRefreshKind, ProcessStatus, ProcessesToUpdate, System, UpdateKind};

const SHELLS: [&str; 6] = ["sh", "dash", "ash", "bash", "zsh", "busybox"];
const FILTERS: [&str; 11] = ["tee", "grep", "egrep", "sed", "awk", "gawk", "mawk", "tr", "cut", "ts", "jq"];
/// Most programs end at once, and `dev` waits for them. So the pause between two looks begins short.
const FIRST_PAUSE: Duration = Duration::from_micros(500);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// `None` on a system whose processes cannot be listed.
fn read(which: ProcessesToUpdate, details: ProcessRefreshKind) -> Option<System> {
    let mut system = System::new().ok()?;
    system.refresh_processes_specifics(which, true, details.without_tasks());
    Some(system)
}

fn children(system: &System, parent: Pid) -> impl Iterator<Item = &Process> {
    system.processes().values().filter(move |process| process.parent() == Some(parent))
}

/// Kills each process that was started with this `NAME=value`.
pub(crate) fn kill_with_variable(variable: &OsStr) {
    let details = ProcessRefreshKind::nothing().with_environ(UpdateKind::Always);
    let Some(system) = read(ProcessesToUpdate::All, details) else { return };
    for process in system.processes().values() {
        if process.environ().iter().any(|other| other == variable) {
            process.kill();
        }
    }
}

pub(crate) fn child_ids(parent: u32) -> Vec<u32> {
    let Some(system) = read(ProcessesToUpdate::All, ProcessRefreshKind::nothing()) else { return Vec::new() };
    children(&system, Pid::from_u32(parent)).map(|child| child.pid().as_u32()).collect()
}

pub(crate) fn kill_own_children() {
    let Some(system) = read(ProcessesToUpdate::All, ProcessRefreshKind::nothing()) else { return };
    for child in children(&system, Pid::from_u32(std::process::id())) {
        child.kill();
    }
}

/// A process as it was when it was found. Its id alone may pass to another.
#[derive(Clone, Copy)]
struct Found {
    pid: Pid,
    start_time: u64,
    is_shell: bool,
    is_filter: bool,
}

impl Found {
    fn of(process: &Process) -> Self {
        let program = process.exe().and_then(|path| path.file_name()?.to_str());
        Self {
            pid: process.pid(),
            start_time: process.start_time(),
            is_shell: program.is_some_and(|name| SHELLS.contains(&name)),
            is_filter: FILTERS.iter().any(|name| process.name() == *name),
        }
    }

    fn children(self) -> Vec<Self> {
        let system = read(ProcessesToUpdate::All, ProcessRefreshKind::nothing().with_exe(UpdateKind::Always));
        system.map(|system| children(&system, self.pid).map(Self::of).collect()).unwrap_or_default()
    }

    fn is_running(self) -> bool {
        let Some(system) = read(ProcessesToUpdate::Some(&[self.pid]), ProcessRefreshKind::nothing()) else {
            return false;
        };
        let process = system.process(self.pid);
        process.is_some_and(|it| it.start_time() == self.start_time && it.status() != ProcessStatus::Zombie)
    }

    fn signal(self, signal: Signal) {
        if let Some(pid) = rustix::process::Pid::from_raw(self.pid.as_u32() as i32)
            && self.is_running()
        {
            _ = kill_process(pid, signal);
        }
    }

    fn wait(self) {
        let mut pause = FIRST_PAUSE;
        while self.is_running() {
            thread::sleep(pause);
            pause = LONGEST_PAUSE.min(pause * 3 / 2);
        }
    }

    /// In the order of `shell.sh`, which gives the reasons.
    fn stop(self) {
        let children;
        if self.is_shell {
            self.signal(Signal::STOP);
            children = self.children();
            stop_programs(&children);
            self.signal(Signal::TERM);
            self.signal(Signal::CONT);
            self.wait();
        } else {
            children = self.children();
            self.signal(Signal::TERM);
            self.wait();
            stop_programs(&children);
        }
        for child in children {
            child.wait();
        }
    }
}

fn stop_programs(processes: &[Found]) {
    thread::scope(|scope| {
        for &program in processes.iter().filter(|process| !process.is_filter) {
            if thread::Builder::new().spawn_scoped(scope, move || program.stop()).is_err() {
                program.signal(Signal::TERM);
            }
        }
    });
}

/// Begins to stop this process and all that it runs. The thread ends when they have. `None` if nothing was signalled.
pub(crate) fn terminate(first: u32) -> Option<thread::JoinHandle<()>> {
    let pid = Pid::from_u32(first);
    let system = read(ProcessesToUpdate::Some(&[pid]), ProcessRefreshKind::nothing().with_exe(UpdateKind::Always))?;
    let first = Found::of(system.process(pid)?);
    thread::Builder::new().spawn(move || first.stop()).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_container_spares_the_same_filters() {
        let (patterns, _) = crate::shell::SCRIPT.lines().find_map(|line| line.split_once(") filters=")).unwrap();
        assert_eq!(patterns.split('|').map(str::trim).collect::<Vec<_>>(), FILTERS);
    }
}
