//! Answers a caller's requests on the login node. It keeps nothing that matters in memory, and ends with its caller.

mod apptainer;
mod content;
mod logs;
mod queue;
mod runs;
mod snapshot;
mod submit;
mod sweep;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use sha2::{Digest, Sha256};
use tokio::io::AsyncWriteExt;
use tokio::sync::{Mutex, RwLock};
use tokio_util::codec::{FramedRead, FramedWrite};

use self::queue::Queue;
use super::protocol::{Answer, GREETING, Numbered, PING_EVERY, RELEASE, Request, codec, pack, unpack};
use super::root::{Root, io_error, publish, touch};
use crate::error::Error;

pub(super) struct Server {
    pub root: Root,
    /// This program, where the nodes find it.
    program: PathBuf,
    queue: Queue,
    /// Held from a claim until the job's id is stored, so that a cut connection does not end the server in between.
    submitting: RwLock<()>,
    /// One conversion at a time, since the login node is everyone's.
    converting: Mutex<()>,
    /// The `setup` lines after which Apptainer is known to run.
    working_setups: Mutex<Vec<Vec<String>>>,
}

/// Differs for each build of the program. Reading the whole file would slow every command.
pub(super) fn program_id(program: &Path) -> Result<String, Error> {
    let file = program.metadata().map_err(Error::io("read", program))?;
    let stat = (file.len(), file.ino(), file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec());
    Ok(format!("{RELEASE}-{}", hex::encode(&Sha256::digest(pack(&stat).0)[..8])))
}

impl Server {
    /// Copies the program into the root, unless it is there.
    pub(super) fn open(root: Root, program: &Path) -> Result<Arc<Self>, Error> {
        root.prepare()?;
        let is_installed = root.programs().canonicalize().is_ok_and(|programs| program.starts_with(programs));
        let id = match program.parent().and_then(Path::file_name) {
            Some(id) if is_installed => id.to_string_lossy().into_owned(),
            _ => program_id(program)?,
        };
        let installed = root.program(&id);
        let folder = root.programs().join(&id);
        if !touch(&folder) {
            let draft = root.new_draft()?;
            fs::copy(program, draft.0.join("podwright")).map_err(io_error("write", &installed))?;
            publish(&draft.0, &folder)?;
        }
        Ok(Arc::new(Self {
            root,
            program: installed,
            queue: Queue::default(),
            submitting: RwLock::default(),
            converting: Mutex::default(),
            working_setups: Mutex::default(),
        }))
    }

    pub(super) async fn answer(self: Arc<Self>, request: Request) -> Answer {
        match request {
            Request::Ping => Ok(pack(&())),
            Request::Content(request) => self.answer_about_content(request).await,
            Request::Runs(request) => self.answer_about_runs(request).await,
            Request::Run { name, id, request } => self.answer_about_run(&name, &id, request).await,
            Request::Sweep(options) => Ok(pack(&blocking(move || self.sweep(&options)).await?)),
        }
    }
}

/// For work on files that may take long.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T, Error> + Send + 'static) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Error::new(error.to_string(), "report this"))?
}

/// Serves the standard input and output.
pub(super) async fn serve(root: Root, program: &Path) -> Result<(), Error> {
    let server = Server::open(root, program)?;
    let mut output = tokio::io::stdout();
    let greeting = format!("\n{GREETING} {RELEASE} {}\n", server.root.path().display());
    if output.write_all(greeting.as_bytes()).await.is_err() || output.flush().await.is_err() {
        return Ok(());
    }
    let answers = Arc::new(Mutex::new(FramedWrite::new(output, codec())));
    let mut requests = FramedRead::new(tokio::io::stdin(), codec());
    while let Ok(Some(Ok(frame))) = tokio::time::timeout(PING_EVERY * 5, requests.next()).await {
        let Numbered { number, message } = unpack(&frame)?;
        let (server, answers) = (Arc::clone(&server), Arc::clone(&answers));
        tokio::spawn(async move {
            let answer = Numbered { number, message: server.answer(message).await };
            _ = answers.lock().await.send(Bytes::from(pack(&answer).0)).await;
        });
    }
    let _no_more = server.submitting.write().await;
    Ok(())
}
