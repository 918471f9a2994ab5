//! Runs a command on this machine as a session, on pipes or on a terminal of its own.

use std::future;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, Stdio};
use std::time::Duration;

use futures::{FutureExt, StreamExt};
use pty_process::blocking::Pty;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::AsyncRead;
use tokio::net::unix::pipe;
use tokio::process::Child;
use tokio::sync::watch;
use tokio_util::io::{ReaderStream, StreamReader};
use tokio_util::sync::CancellationToken;

use crate::error::Error;
use crate::exec::{ByteReader, ExecSession, NOT_FOUND, NOT_RUNNABLE, TerminalSize};

const CHECK_RANK_EVERY: Duration = Duration::from_secs(1);
const LAST_OUTPUT_WITHIN: Duration = Duration::from_millis(300);

/// Says whether the rank still runs.
type RankCheck = Box<dyn Fn() -> bool + Send>;

/// The first process of a process group. The group is killed if this is dropped while that runs.
struct Leader(Child);

impl Leader {
    fn kill_group(&self) {
        if let Some(group) = self.0.id().and_then(|id| Pid::from_raw(id as i32)) {
            _ = kill_process_group(group, Signal::KILL);
        }
    }

    /// As in a container, the process does not outlive its rank.
    async fn wait(mut self, is_rank_running: RankCheck, ended: CancellationToken) -> Result<i32, Error> {
        let _at_end = ended.drop_guard();
        loop {
            if let Ok(status) = tokio::time::timeout(CHECK_RANK_EVERY, self.0.wait()).await {
                let status = status.map_err(|error| Error::new(format!("cannot watch the command: {error}"), ""))?;
                return Ok(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)));
            }
            if !is_rank_running() {
                self.kill_group();
            }
        }
    }
}

impl Drop for Leader {
    fn drop(&mut self) {
        self.kill_group();
    }
}

pub(crate) fn start(
    command: Command,
    terminal: Option<watch::Receiver<TerminalSize>>,
    is_rank_running: impl Fn() -> bool + Send + 'static,
) -> ExecSession {
    let is_rank_running = Box::new(is_rank_running);
    let program = command.get_program().to_owned();
    let started = match terminal {
        Some(size) => start_on_terminal(command, size, is_rank_running),
        None => start_on_pipes(command, is_rank_running),
    };
    started.unwrap_or_else(|error| {
        let exit_code = if error.kind() == io::ErrorKind::NotFound { NOT_FOUND } else { NOT_RUNNABLE };
        ExecSession::not_started(exit_code, format!("cannot run {program:?}: {error}"))
    })
}

fn start_on_pipes(mut command: Command, is_rank_running: RankCheck) -> io::Result<ExecSession> {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
    let mut child = tokio::process::Command::from(command).spawn()?;
    let (Some(stdin), Some(stdout), Some(stderr)) = (child.stdin.take(), child.stdout.take(), child.stderr.take())
    else {
        return Err(io::ErrorKind::BrokenPipe.into());
    };
    let ended = CancellationToken::new();
    let (stdout, stderr) = (until_end(stdout, &ended), until_end(stderr, &ended));
    Ok(ExecSession { stdin: Box::new(stdin), stdout, stderr, exit: Leader(child).wait(is_rank_running, ended).boxed() })
}

/// A process that was left in the background may hold the stream open for ever.
fn until_end(output: impl AsyncRead + Send + Unpin + 'static, ended: &CancellationToken) -> ByteReader {
    let state = (ReaderStream::with_capacity(output, 1 << 16), ended.clone());
    let chunks = futures::stream::unfold(state, |(mut chunks, ended)| async move {
        let chunk = match ended.run_until_cancelled(chunks.next()).await {
            Some(chunk) => chunk,
            None => tokio::time::timeout(LAST_OUTPUT_WITHIN, chunks.next()).await.ok()?,
        };
        // Linux reports the end of a terminal's output as an error.
        Some((io::Result::Ok(chunk?.ok()?), (chunks, ended)))
    });
    Box::new(StreamReader::new(chunks.fuse().boxed()))
}

#[allow(unsafe_code)]
fn start_on_terminal(
    mut command: Command,
    mut size: watch::Receiver<TerminalSize>,
    is_rank_running: RankCheck,
) -> io::Result<ExecSession> {
    let (pty, terminal) = pty_process::blocking::open().map_err(io::Error::other)?;
    resize(&pty, *size.borrow_and_update());
    command.envs(std::env::var_os("TERM").map(|name| ("TERM", name)));
    let terminal = terminal.as_fd();
    command.stdin(terminal.try_clone_to_owned()?).stdout(terminal.try_clone_to_owned()?);
    command.stderr(terminal.try_clone_to_owned()?);
    // SAFETY: these two system calls allocate nothing and take no lock.
    unsafe {
        command.pre_exec(|| {
            rustix::process::setsid()?;
            Ok(rustix::process::ioctl_tiocsctty(std::os::fd::BorrowedFd::borrow_raw(0))?)
        });
    }
    let leader = Leader(tokio::process::Command::from(command).spawn()?);

    rustix::io::ioctl_fionbio(&pty, true)?;
    let stdin = pipe::Sender::from_owned_fd_unchecked(pty.as_fd().try_clone_to_owned()?)?;
    let output = pipe::Receiver::from_owned_fd_unchecked(pty.as_fd().try_clone_to_owned()?)?;
    let ended = CancellationToken::new();
    let stdout = until_end(output, &ended);
    let exit = async move {
        let follow_size = async {
            while size.changed().await.is_ok() {
                resize(&pty, *size.borrow_and_update());
            }
            future::pending().await
        };
        tokio::select! {
            exit_code = leader.wait(is_rank_running, ended) => exit_code,
            never = follow_size => never,
        }
    };
    Ok(ExecSession { stdin: Box::new(stdin), stdout, stderr: Box::new(tokio::io::empty()), exit: exit.boxed() })
}

fn resize(pty: &Pty, size: TerminalSize) {
    _ = pty.resize(pty_process::Size::new(size.rows, size.columns));
}
