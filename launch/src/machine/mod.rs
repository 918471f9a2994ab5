//! Runs on this machine, as processes or containers. All state is in files, so any process can take a run over.
//!
//! ```text
//! runs/NAME/{run.json, status.json}
//! runs/NAME/attempt-N/{shared/, rank-R/{task.json, log, exit.json, root/}}
//! outputs/FOLDER/    files/ID/
//! ```

mod container;
mod devices;
mod disk;
mod keeper;
mod network;
mod process;
mod site;
mod sweep;

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use podwright_spec::Backend as Place;
use tokio_util::sync::CancellationToken;

pub use self::container::Engine;
use self::disk::{children, create_atomically, remove_all, write_atomically};
pub(crate) use self::keeper::keep;
use crate::backend::{Backend, Filter, RankId, Site};
use crate::error::Error;
use crate::internal::{INTERNAL_COMMAND, SUPERVISE_HERE};
use crate::logs::Lines;
use crate::names;
use crate::record::{Record, Run, decode, encode};

const POLL: Duration = Duration::from_millis(15);

#[derive(Clone)]
pub struct Machine {
    state: PathBuf,
    /// Podwright's own executable.
    program: PathBuf,
    /// The caller's `CUDA_VISIBLE_DEVICES`.
    visible_gpus: Option<String>,
}

impl Machine {
    pub fn new(state: PathBuf, program: PathBuf, visible_gpus: Option<String>) -> Self {
        Self { state, program, visible_gpus }
    }

    /// Where the files with this id must be laid out before a local run that names them is claimed.
    pub fn files_folder(&self, id: &str) -> PathBuf {
        self.state.join("files").join(id)
    }

    fn outputs(&self) -> PathBuf {
        self.state.join("outputs")
    }

    /// Holds all that removing the run would free.
    pub fn run_folder(&self, name: &str) -> PathBuf {
        self.state.join("runs").join(name)
    }

    fn attempt_folder(&self, run: &Run, attempt: u32) -> PathBuf {
        self.run_folder(&run.name).join(format!("attempt-{attempt}"))
    }

    fn rank_folder(&self, run: &Run, id: RankId) -> PathBuf {
        self.attempt_folder(run, id.attempt).join(format!("rank-{}", id.rank))
    }

    /// Podwright itself, detached from this process's input and output.
    fn internal(&self, task: &str, subject: impl AsRef<std::ffi::OsStr>) -> std::process::Command {
        let mut command = std::process::Command::new(&self.program);
        command.args([INTERNAL_COMMAND, task]).arg(&self.state).arg(subject).current_dir("/");
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        command
    }

    fn read(&self, name: &str) -> Result<Option<Record>, Error> {
        let folder = self.run_folder(name);
        if !names::is_name(name) || !folder.exists() {
            return Ok(None);
        }
        let read = |file: &str| fs::read(folder.join(file)).map_err(Error::io("read", &folder));
        Ok(Some(Record {
            run: Arc::new(Run::decode(name, &read("run.json")?)?),
            status: decode(name, &read("status.json")?)?,
        }))
    }

    fn records(&self, filter: Filter) -> Vec<Record> {
        let stem = filter
            .job
            .map(|(workflow, job)| format!("{}-{:.8}", names::run_stem(workflow, job), filter.key.unwrap_or("")));
        let named =
            children(&self.state.join("runs")).filter(|(name, _)| name.starts_with(stem.as_deref().unwrap_or("")));
        let records = named.filter_map(|(name, _)| self.read(&name).ok()?);
        let is_wanted = |run: &Run| {
            filter.job.is_none_or(|job| job == (&run.workflow, &run.job)) && filter.key.is_none_or(|key| key == run.key)
        };
        records.filter(|record| is_wanted(&record.run)).collect()
    }
}

#[async_trait]
impl Backend for Machine {
    async fn list(&self, filter: Filter<'_>) -> Result<Vec<Record>, Error> {
        Ok(self.records(filter))
    }

    async fn load(&self, name: &str) -> Result<Option<Record>, Error> {
        self.read(name)
    }

    async fn check(&self, run: &Run) -> Result<Vec<String>, Error> {
        devices::assign(self, run)?;
        let files = run.gang.shapes.iter().filter_map(|shape| shape.files.as_ref());
        if files.into_iter().any(|files| !self.files_folder(&files.id).exists()) {
            return Err(Error::new(
                format!("the files of job {} are gone", run.job),
                "launch it from its workflow with `podwright run`",
            ));
        }
        Ok(process::unapplied_settings(run).into_iter().collect())
    }

    async fn insert(&self, record: &Record) -> Result<bool, Error> {
        let created = create_atomically(&self.run_folder(&record.run.name), |draft| {
            write_atomically(&draft.join("run.json"), &encode(&record.run))?;
            write_atomically(&draft.join("status.json"), &encode(&record.status))
        });
        Ok(created?.is_some())
    }

    async fn remove(&self, record: &Record) -> Result<(), Error> {
        let (folder, gone) =
            (self.run_folder(&record.run.name), self.run_folder(&format!(".removed-{}", record.run.id)));
        fs::rename(&folder, &gone).and_then(|()| remove_all(&gone)).map_err(Error::io("remove", &folder))?;
        if record.run.gang.backend == Place::Container {
            container::remove_images(&record.run, &self.records(Filter::default())).await;
        }
        Ok(())
    }

    fn output_folder(&self, run: &Run) -> Option<String> {
        Some(self.outputs().join(&run.output).display().to_string())
    }

    fn has_output(&self, run: &Run) -> bool {
        self.outputs().join(&run.output).is_dir()
    }

    async fn detach(&self, record: &Record, _image: Option<(&str, Option<&str>)>) -> Result<(), Error> {
        tokio::process::Command::from(self.internal(SUPERVISE_HERE, &record.run.name))
            .spawn()
            .map(drop)
            .map_err(Error::io("start", &self.program))
    }

    async fn open(&self, record: Record) -> Result<Box<dyn Site>, Error> {
        Ok(Box::new(site::MachineSite::open(self.clone(), record)?))
    }

    async fn read_log(&self, run: &Run, id: RankId, ended: &CancellationToken, lines: &mut Lines) -> Result<(), Error> {
        let path = self.rank_folder(run, id).join(keeper::LOG);
        let (mut file, mut buffer) = (File::open(&path).map_err(Error::io("read", &path))?, vec![0; 1 << 16]);
        // Fixed once the rank has ended or the caller has seen enough, so that a flood cannot keep this going.
        let (mut position, mut end) = (0, None);
        while end.is_none_or(|end| position < end) {
            if end.is_none() && ended.is_cancelled() {
                end = Some(file.metadata().map_err(Error::io("read", &path))?.len());
            }
            let count = file.read(&mut buffer).map_err(Error::io("read", &path))?;
            position += count as u64;
            match count {
                0 if end.is_some() => break,
                0 => _ = ended.run_until_cancelled(tokio::time::sleep(POLL)).await,
                _ => lines.push(&buffer[..count]).await,
            }
        }
        Ok(())
    }

    async fn log_tail(&self, run: &Run, id: RankId) -> Vec<u8> {
        const TAIL: i64 = 1 << 14;
        let mut tail = Vec::new();
        if let Ok(mut file) = File::open(self.rank_folder(run, id).join(keeper::LOG)) {
            _ = file.seek(SeekFrom::End(-TAIL));
            _ = file.take(TAIL as u64).read_to_end(&mut tail);
        }
        tail
    }
}
