//! Makes a further process like a rank's own: with the variables of the launch, and the packages that the rank sees.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System, UpdateKind};

use crate::backends::machine::{KEEPER_TASK, Task};

/// The variables of a launch are never written down, but its keepers have them.
struct KeeperProcess {
    #[cfg_attr(not(target_os = "linux"), allow(dead_code))]
    pid: u32,
    variables: Vec<(OsString, OsString)>,
}

fn find_keeper(rank_folder: &Path) -> Option<KeeperProcess> {
    let mut system = System::new().ok()?;
    let details = ProcessRefreshKind::nothing().without_tasks().with_cmd(UpdateKind::Always);
    system.refresh_processes_specifics(ProcessesToUpdate::All, true, details.with_environ(UpdateKind::Always));
    let own_user = rustix::process::geteuid().is_root().then_some(0);
    let keeper = system.processes().values().find(|process| {
        matches!(process.cmd(), [_, _, task, _, folder] if task == KEEPER_TASK && folder == rank_folder)
            && !process.environ().is_empty()
            && own_user.is_none_or(|user| is_owned_by(process.pid().as_u32(), user))
    })?;
    let mut variables = Vec::new();
    for variable in keeper.environ() {
        let mut parts = variable.as_bytes().splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
        if let (Some(name), Some(value)) = (parts.next(), parts.next()) {
            variables.push((name.to_owned(), value.to_owned()));
        }
    }
    Some(KeeperProcess { pid: keeper.pid().as_u32(), variables })
}

/// Anyone can start a process with a keeper's arguments, and root can read the variables of all.
fn is_owned_by(pid: u32, user: u32) -> bool {
    use std::os::unix::fs::MetadataExt;
    std::fs::metadata(format!("/proc/{pid}")).is_ok_and(|process| process.uid() == user)
}

pub(super) fn command(task: &Task, rank_folder: &Path, words: &[String]) -> io::Result<Command> {
    let (program, arguments) = words.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let mut command = Command::new(program);
    command.args(arguments);
    let keeper = find_keeper(rank_folder);
    let inherited = match &keeper {
        Some(keeper) => keeper.variables.clone(),
        None => std::env::vars_os().collect(),
    };
    task.set_environment(&mut command, inherited, rank_folder);
    #[cfg(target_os = "linux")]
    if let Some(keeper) = keeper
        && rustix::process::geteuid().is_root()
    {
        share_mounts(&mut command, keeper.pid, &task.working_dir)?;
    }
    Ok(command)
}

/// Root's ranks have their packages in overlays, which only the keeper's mount namespace holds.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
fn share_mounts(command: &mut Command, keeper: u32, working_dir: &Path) -> io::Result<()> {
    use std::os::fd::AsRawFd;
    use std::os::unix::process::CommandExt;

    let path = format!("/proc/{keeper}/ns/mnt");
    if std::fs::read_link(&path)? == std::fs::read_link("/proc/self/ns/mnt")? {
        return Ok(());
    }
    let namespace = std::fs::File::open(path)?;
    let working_dir = std::ffi::CString::new(working_dir.as_os_str().as_bytes())?;
    // SAFETY: these two system calls allocate nothing and take no lock, and the closure owns what they are given.
    unsafe {
        command.pre_exec(move || {
            if libc::setns(namespace.as_raw_fd(), libc::CLONE_NEWNS) != 0 {
                return Err(io::Error::last_os_error());
            }
            Ok(rustix::process::chdir(working_dir.as_c_str())?)
        });
    }
    Ok(())
}
