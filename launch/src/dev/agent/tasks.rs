//! The short-lived processes that run beside an agent, or before it.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, lchown};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use futures::{SinkExt, StreamExt};
use tokio_util::codec::{FramedRead, FramedWrite};

use super::connections::at_socket;
use super::mounts::Mounts;
use crate::dev::protocol::{Codec, Frame, Reply, Request};
use crate::exec::{NOT_FOUND, NOT_RUNNABLE};
use crate::folders::copy_contents;

const AGENT_LISTENS_WITHIN: Duration = Duration::from_secs(10);

fn connect() -> io::Result<UnixStream> {
    let began = Instant::now();
    loop {
        match at_socket(|name| UnixStream::connect(name)) {
            Err(_) if began.elapsed() < AGENT_LISTENS_WITHIN => std::thread::sleep(Duration::from_millis(10)),
            result => return result,
        }
    }
}

/// Joins standard input and output to the agent, until either ends.
pub(super) fn stream(workspace_folders: &[OsString]) -> io::Result<i32> {
    let socket = connect()?;
    // A container engine starts this as root, also where the agent is the image's user and could write nowhere.
    let agent = at_socket(|name| fs::metadata(name))?;
    if rustix::process::geteuid().is_root() && agent.uid() != 0 {
        let mounts = Mounts::read(&[])?;
        for folder in workspace_folders {
            _ = give_folders(Path::new(folder), agent.uid(), &mounts);
        }
    }
    let to_agent = socket.try_clone()?;
    let stdin = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    std::thread::spawn(move || {
        _ = pass_on(stdin, &to_agent);
        to_agent.shutdown(std::net::Shutdown::Both)
    });
    _ = pass_on(&socket, File::from(io::stdout().as_fd().try_clone_to_owned()?));
    Ok(0)
}

/// `io::copy` would splice, and a splice that waits for a socket keeps the pipe's reader waiting too.
fn pass_on(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut buffer = vec![0; 1 << 16];
    loop {
        match from.read(&mut buffer)? {
            0 => return Ok(()),
            count => to.write_all(&buffer[..count])?,
        }
    }
}

fn give_folders(folder: &Path, user: u32, mounts: &Mounts) -> io::Result<()> {
    if mounts.is_on_a_volume(folder) {
        return Ok(());
    }
    lchown(folder, Some(user), None)?;
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            give_folders(&entry.path(), user, mounts)?;
        }
    }
    Ok(())
}

/// Becomes the command, with the variables that the rank's program has now.
pub(super) fn enter(command: &[OsString]) -> io::Result<i32> {
    let (name, arguments) = command.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let socket = connect()?;
    socket.set_nonblocking(true)?;
    let variables = tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
        let (reader, writer) = tokio::net::UnixStream::from_std(socket)?.into_split();
        let mut requests = FramedWrite::new(writer, Codec::<Request>::new());
        let mut replies = FramedRead::new(reader, Codec::<Reply>::new());
        loop {
            // Asked again after each heartbeat, which keeps the connection open during a slow stop.
            requests.send(Frame::Message(Request::AskVariables)).await?;
            match replies.next().await.transpose()? {
                Some(Frame::Message(Reply::Variables(variables))) => return Ok(variables),
                Some(_) => {}
                None => return Err(io::Error::from(io::ErrorKind::UnexpectedEof)),
            }
        }
    })?;
    let error = Command::new(name).args(arguments).envs(variables).exec();
    _ = writeln!(io::stderr(), "cannot run {name:?}: {error}");
    Ok(if error.kind() == io::ErrorKind::NotFound { NOT_FOUND } else { NOT_RUNNABLE })
}

/// Fills the volume that takes the place of folders in which the rank cannot write.
pub(super) fn copy(arguments: &[OsString]) -> io::Result<i32> {
    let (volume, folders) = arguments.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    for (position, folder) in folders.iter().enumerate() {
        let target = Path::new(volume).join(position.to_string());
        fs::create_dir_all(&target)?;
        // An empty workspace has no folder in the image.
        if !Path::new(folder).exists() {
            continue;
        }
        copy_contents(Path::new(folder), &target)
            .map_err(|error| io::Error::other(format!("cannot copy {}: {error}", folder.display())))?;
    }
    Ok(0)
}
