//! Finds and signals a rank's processes, on Linux and on macOS.

use std::ffi::OsStr;

use sysinfo::{Pid, Process, ProcessRefreshKind, ProcessStatus, ProcessesToUpdate, Signal, System, UpdateKind};

const SHELLS: [&str; 6] = ["sh", "dash", "ash", "bash", "zsh", "busybox"];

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
pub(super) fn kill_with_variable(variable: &OsStr) {
    let details = ProcessRefreshKind::nothing().with_environ(UpdateKind::Always);
    let Some(system) = read(ProcessesToUpdate::All, details) else { return };
    for process in system.processes().values() {
        if process.environ().iter().any(|other| other == variable) {
            process.kill();
        }
    }
}

pub(super) fn kill_own_children() {
    let Some(system) = read(ProcessesToUpdate::All, ProcessRefreshKind::nothing()) else { return };
    for child in children(&system, Pid::from_u32(std::process::id())) {
        child.kill();
    }
}

/// The processes that have been asked to end.
pub(super) struct Terminated(Vec<Pid>);

/// Sends SIGTERM to this process and, if it is a shell, to the programs that it runs: as `shell.sh` does in a container,
/// and for the same reasons.
pub(super) fn terminate(first: u32) -> Terminated {
    let details = ProcessRefreshKind::nothing().with_exe(UpdateKind::Always);
    let Some(system) = read(ProcessesToUpdate::All, details) else { return Terminated(Vec::new()) };
    let mut awaited = Vec::new();
    let mut found: Vec<&Process> = system.process(Pid::from_u32(first)).into_iter().collect();
    while let Some(process) = found.pop() {
        awaited.push(process.pid());
        let program = process.exe().and_then(|path| path.file_name()?.to_str());
        if program.is_some_and(|name| SHELLS.contains(&name)) {
            found.extend(children(&system, process.pid()));
        }
        if process.name() != "tee" {
            process.kill_with(Signal::Term);
        }
    }
    Terminated(awaited)
}

impl Terminated {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn is_any_running(&self) -> bool {
        let system = read(ProcessesToUpdate::Some(&self.0), ProcessRefreshKind::nothing());
        system.is_some_and(|system| system.processes().values().any(|it| it.status() != ProcessStatus::Zombie))
    }
}
