//! How a further process gets into a rank's place. The rank's keeper writes it down, since the rank itself may change
//! its folder and overwrite the variables that `/proc` shows.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::files::{io_error, read_file};
use super::protocol::RankProcess;
use super::root::{decode, encode};
use crate::error::Error;
use crate::framework::SHARED_MOUNT;
use crate::processes::child_ids;

/// In the keeper's folder on the node, and only for the user to read. It is there for as long as the rank runs.
const FILE: &str = "entrance.json";
const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Entrance {
    pub variables: Vec<(OsString, OsString)>,
    pub working_dir: PathBuf,
    pub is_container: bool,
}

impl Entrance {
    /// For a command that inherits no variables.
    pub(super) fn beside(command: &Command) -> Self {
        let set = command.get_envs().filter_map(|(name, value)| Some((name.to_owned(), value?.to_owned())));
        let working_dir = command.get_current_dir().unwrap_or(Path::new("/")).to_owned();
        Self { variables: set.collect(), working_dir, is_container: false }
    }

    pub(super) fn write(&self, folder: &Path) -> Result<(), Error> {
        let path = folder.join(FILE);
        let file = File::options().write(true).create_new(true).mode(0o600).open(&path);
        file.and_then(|mut file| file.write_all(&encode(self))).map_err(io_error("write", &path))
    }
}

pub(super) fn is_running(rank: &RankProcess) -> bool {
    rank.folder.join(FILE).exists() && proc_folder(rank.pid).exists()
}

fn proc_folder(pid: u32) -> PathBuf {
    PathBuf::from(format!("/proc/{pid}"))
}

/// The command that runs these words beside the rank, on the rank's node.
pub(super) async fn command(rank: &RankProcess, words: &[String]) -> Result<Command, Error> {
    let has_ended = || Error::transient("the rank has just ended", "see `podwright status`");
    let path = rank.folder.join(FILE);
    let entrance: Entrance = decode(&path, &read_file(&path)?.ok_or_else(has_ended)?)?;
    let (program, arguments) = words.split_first().ok_or_else(|| Error::misuse("there is no command", "name one"))?;
    let mut command = Command::new(program);
    command.args(arguments).env_clear().envs(entrance.variables);
    if !entrance.is_container {
        command.current_dir(entrance.working_dir);
        return Ok(command);
    }
    let inside = process_in_container(rank).await.ok_or_else(has_ended)?;
    join_container(&mut command, &inside, &entrance.working_dir).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => has_ended(),
        _ => Error::new(format!("cannot enter the rank's container: {error}"), "ask whether the site restricts /proc"),
    })?;
    Ok(command)
}

/// Its folder in `/proc`. The rank's first process is Apptainer, which may still be mounting the container's files.
async fn process_in_container(rank: &RankProcess) -> Option<PathBuf> {
    let mut pause = FIRST_PAUSE;
    while is_running(rank) {
        for process in child_ids(rank.pid).into_iter().map(proc_folder) {
            // Where the folder may not be read, entering says so.
            if process.join(format!("root{SHARED_MOUNT}")).try_exists().unwrap_or(true) {
                return Some(process);
            }
        }
        tokio::time::sleep(pause).await;
        pause = LONGEST_PAUSE.min(pause * 5 / 4);
    }
    None
}

/// A second Apptainer would not do: an overlay that is mounted twice shows neither side the other's writes.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
fn join_container(command: &mut Command, process: &Path, working_dir: &Path) -> io::Result<()> {
    use std::os::fd::AsRawFd;
    use std::os::unix::ffi::OsStrExt;
    use std::os::unix::process::CommandExt;

    // In this order: the first gives the right to enter the second.
    let namespaces = [File::open(process.join("ns/user"))?, File::open(process.join("ns/mnt"))?];
    let root = File::open(process.join("root"))?;
    let working_dir = std::ffi::CString::new(working_dir.as_os_str().as_bytes())?;
    // SAFETY: these system calls allocate nothing and take no lock, and the closure owns what they are given.
    unsafe {
        command.pre_exec(move || {
            for namespace in &namespaces {
                if libc::setns(namespace.as_raw_fd(), 0) != 0 {
                    return Err(io::Error::last_os_error());
                }
            }
            rustix::process::fchdir(&root)?;
            rustix::process::chroot(c".")?;
            Ok(rustix::process::chdir(working_dir.as_c_str())?)
        });
    }
    Ok(())
}

#[cfg(not(target_os = "linux"))]
fn join_container(_command: &mut Command, _process: &Path, _working_dir: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
