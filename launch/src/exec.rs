//! A further process in a rank's place, with the rank's variables and working directory.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::{self, BoxFuture};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::sync::watch;

use crate::error::Error;
use crate::observer::{LineBuffer, Observer};
use crate::rank::RankId;
use crate::record::Run;

/// What a shell exits with when it cannot find a program, and when it cannot run one.
pub const NOT_FOUND: i32 = 127;
pub const NOT_RUNNABLE: i32 = 126;

pub type ByteWriter = Box<dyn AsyncWrite + Send + Unpin>;
pub type ByteReader = Box<dyn AsyncRead + Send + Unpin>;

#[derive(Clone, Debug, Default)]
pub struct ExecRequest {
    pub command: Vec<String>,
    /// Only a container engine can choose the user. Elsewhere it is the rank's.
    pub as_root: bool,
    /// Gives the process a terminal, and follows this size. Without one its streams are pipes, which change no byte.
    pub terminal: Option<watch::Receiver<TerminalSize>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct TerminalSize {
    pub rows: u16,
    pub columns: u16,
}

/// Read both outputs, or drop one: a stream that is full holds up the other.
pub struct ExecSession {
    /// Dropping it ends the process's input.
    pub stdin: ByteWriter,
    pub stdout: ByteReader,
    /// Empty with a terminal.
    pub stderr: ByteReader,
    /// The exit code. A program that cannot be started gives [`NOT_FOUND`] or [`NOT_RUNNABLE`], as in a shell, and a
    /// stream that is cut gives an error. Dropping this ends the session: a process in a container or pod then sees
    /// its input end, and any other is killed.
    pub exit: BoxFuture<'static, Result<i32, Error>>,
}

impl ExecRequest {
    pub fn new(command: Vec<String>) -> Self {
        Self { command, ..Self::default() }
    }
}

impl ExecSession {
    pub(crate) fn not_started(exit_code: i32, reason: String) -> Self {
        Self {
            stdin: Box::new(tokio::io::sink()),
            stdout: Box::new(tokio::io::empty()),
            stderr: Box::new(std::io::Cursor::new(format!("{reason}\n"))),
            exit: future::ready(Ok(exit_code)).boxed(),
        }
    }
}

/// Shows a stream as output of that rank.
pub async fn show_lines(mut stream: ByteReader, observer: Arc<dyn Observer>, run: Arc<Run>, rank: usize) {
    let mut lines = LineBuffer::new(observer, run, rank);
    let mut buffer = vec![0; 1 << 16];
    while let Ok(count @ 1..) = stream.read(&mut buffer).await {
        lines.push(&buffer[..count]).await;
    }
    lines.end_line().await;
}

/// `state` completes "it ...".
pub(crate) fn not_running(run: &Run, id: RankId, state: &str) -> Error {
    Error::transient(
        format!("rank {} ({}) of run {} is not running: it {state}", id.rank, run.gang().label(id.rank), run.name),
        "see `podwright status`",
    )
}
