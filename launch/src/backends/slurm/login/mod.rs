//! Answers a caller's requests on the login node. It keeps nothing that matters in memory, and ends with its caller.

mod apptainer;
mod content;
mod logs;
mod queue;
mod reach;
mod runs;
mod snapshot;
mod submission_folder;
mod submissions;
mod submit;
mod supervisor_job;
mod sweep;
mod variables;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sha2::{Digest, Sha256};
use tokio::sync::{Mutex, RwLock};

use self::queue::Queue;
use self::reach::Reach;
use super::channel;
use super::protocol::{Answer, GREETING, RELEASE, Request, pack};
use super::root::{Root, io_error, publish, touch};
use crate::error::Error;

pub(super) struct Server {
    pub root: Root,
    /// This program, where the nodes find it.
    program: PathBuf,
    queue: Queue,
    reach: Reach,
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
            reach: Reach::default(),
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
            Request::Program => Ok(pack(&self.program)),
            Request::Open { stream, target } => self.open_stream(stream, target).await,
            Request::Stream { stream, request } => self.answer_about_stream(stream, request).await,
            Request::Submissions(request) => self.answer_about_submissions(request).await,
            Request::Submission { name, id, request } => self.answer_about_submission(&name, &id, request).await,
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
    let greeting = format!("{GREETING} {RELEASE} {}", server.root.path().display());
    channel::serve(&greeting, |request| Arc::clone(&server).answer(request)).await?;
    let _no_more = server.submitting.write().await;
    Ok(())
}
