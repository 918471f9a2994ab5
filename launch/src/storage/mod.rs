//! Reads and writes the place that holds output folders, which may be a volume that only a pod can mount.

mod connection;
mod destination;
mod download;
mod protocol;
mod server;
mod tasks;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use futures::FutureExt;
use tokio::io::duplex;
use tokio_util::io::SyncIoBridge;

use self::connection::{Connection, out_of_turn};
pub use self::destination::Destination;
pub use self::download::{Download, Downloaded};
use self::protocol::{CHUNK_BYTES, Reply, Request};
pub use self::protocol::{Entry, EntryKind};
pub(crate) use self::tasks::{HOLD_TASK, SERVE_TASK, hold, serve_standard_streams, task_arguments};
use crate::error::Error;
use crate::exec::ExecSession;
use crate::observer::Observer;
use crate::plan::SupervisorImage;

/// How often a request is made, on a new connection each time, before its failure counts.
const TRIES: u32 = 3;

pub struct StorageOptions {
    /// Has Podwright on its `PATH`. For backends that need a supervisor's image, and for private output.
    pub image: Option<SupervisorImage>,
    pub is_writable: bool,
    pub observer: Arc<dyn Observer>,
}

/// Starts a storage's servers.
#[async_trait]
pub(crate) trait StorageHost: Send + Sync {
    async fn start_server(&mut self) -> Result<ExecSession, Error>;
    /// Removes what `start_server` has made, even if that was cancelled.
    async fn close(&mut self) {}
}

/// Paths are relative to the storage's root, so a run's begin with its output folder's name. Nothing is started before
/// the first call, and a broken connection is made again. Any call may be cancelled.
pub struct Storage {
    host: Box<dyn StorageHost>,
    /// `None` while an answer is being read, so that a cancelled call leaves no half of one behind.
    idle: Option<Connection>,
}

/// A whole answer.
#[derive(Default)]
struct Answer {
    entries: Vec<Entry>,
    bytes: Vec<u8>,
    size: u64,
    is_missing: bool,
    failure: Option<String>,
}

impl Storage {
    pub(crate) fn new(host: impl StorageHost + 'static) -> Self {
        Self { host: Box::new(host), idle: None }
    }

    /// A folder on this machine.
    pub fn of_folder(root: PathBuf) -> Self {
        Self::new(Folder(root))
    }

    /// The path itself, and all that is below it. `None` if there is nothing at the path.
    pub async fn list(&mut self, path: &Path) -> Result<Option<Vec<Entry>>, Error> {
        let answer = self.ask("list", path, &Request::List { path: path.into() }, &[]).await?;
        Ok((!answer.is_missing).then_some(answer.entries))
    }

    /// Fewer than `limit` bytes at the file's end. `None` if there is no such file.
    pub async fn read(&mut self, path: &Path, offset: u64, limit: u64) -> Result<Option<Vec<u8>>, Error> {
        let answer = self.ask("read", path, &Request::Read { path: path.into(), offset, limit }, &[]).await?;
        Ok((!answer.is_missing).then_some(answer.bytes))
    }

    /// Appends at most 16 MiB, but only if the file has the expected size, so that doing it twice adds nothing twice.
    /// Makes the file and its folders, and returns the size that it has afterwards.
    pub async fn append(&mut self, path: &Path, expected_size: u64, bytes: &[u8]) -> Result<u64, Error> {
        let request = Request::Append { path: path.into(), expected_size, length: bytes.len() as u32 };
        let answer = self.ask("write", path, &request, bytes).await?;
        if answer.is_missing {
            return Err(failed("write", path, "its folder is gone, or is a file"));
        }
        Ok(answer.size)
    }

    /// Without this, a pod that was started ends by itself a minute later.
    pub async fn close(&mut self) {
        self.idle = None;
        self.host.close().await;
    }

    async fn connection(&mut self) -> Result<Connection, Error> {
        match self.idle.take() {
            Some(connection) => Ok(connection),
            None => Connection::new(self.host.start_server().await?).await,
        }
    }

    async fn ask(&mut self, action: &str, path: &Path, request: &Request, bytes: &[u8]) -> Result<Answer, Error> {
        let mut tries = 1;
        loop {
            match self.ask_once(request, bytes).await {
                Err(error) if error.is_transient() && tries < TRIES => tries += 1,
                Ok(Answer { failure: Some(reason), .. }) => return Err(failed(action, path, &reason)),
                other => return other,
            }
            tokio::time::sleep(download::RETRY_PAUSE).await;
        }
    }

    async fn ask_once(&mut self, request: &Request, bytes: &[u8]) -> Result<Answer, Error> {
        let mut connection = self.connection().await?;
        connection.send(request, bytes)?;
        let mut answer = Answer::default();
        let last = loop {
            match connection.reply().await? {
                Reply::Entry(entry) => answer.entries.push(entry),
                Reply::Data { length } => answer.bytes.extend(connection.bytes(length).await?),
                last => break last,
            }
        };
        match last {
            Reply::Done => {}
            Reply::Size(size) => answer.size = size,
            Reply::Missing => answer.is_missing = true,
            Reply::Failed(reason) => answer.failure = Some(reason),
            _ => return Err(out_of_turn()),
        }
        self.idle = Some(connection);
        Ok(answer)
    }
}

fn failed(action: &str, path: &Path, reason: &str) -> Error {
    Error::new(format!("cannot {action} {path:?} in the storage: {reason}"), "check the path and its permissions")
}

struct Folder(PathBuf);

#[async_trait]
impl StorageHost for Folder {
    async fn start_server(&mut self) -> Result<ExecSession, Error> {
        serve_folder(self.0.clone())
    }
}

/// Starts a server in this process. It ends with its input.
pub(crate) fn serve_folder(root: PathBuf) -> Result<ExecSession, Error> {
    let (stdin, input) = duplex(CHUNK_BYTES);
    let (stdout, output) = duplex(2 * CHUNK_BYTES);
    let (input, output) = (SyncIoBridge::new(input), SyncIoBridge::new(output));
    let served = root.clone();
    let serve = move || server::serve(&served, input, output, || {});
    std::thread::Builder::new().spawn(serve).map_err(Error::io("read", &root))?;
    let exit = std::future::ready(Ok(0)).boxed();
    Ok(ExecSession { stdin: Box::new(stdin), stdout: Box::new(stdout), stderr: Box::new(tokio::io::empty()), exit })
}
