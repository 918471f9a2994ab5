//! The state folder: all that is known of this machine's runs. Any process can take a run over from it.
//!
//! ```text
//! runs/NAME/{run.json, status.json}
//! runs/NAME/attempt-N/{plan.json, shared/, rank-R/{task.json, log, exit.json, root/}}
//! submissions/NAME/{submission.json, work.json, status.json, supervisor.log}
//! outputs/FOLDER/    owners/FOLDER    files/ID/    workflows/NAME/
//! ```

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::disk::children;
use super::status_file;
use crate::backend::RunFilter;
use crate::error::Error;
use crate::names;
use crate::rank::RankId;
use crate::record::{Run, RunRecord, RunStatus};
use crate::stored::{decode_run, decode_submission, decode_submission_status, decode_work};
use crate::submission::{SubmissionRecord, Work};

pub(super) const RUN_FILE: &str = "run.json";
pub(super) const SUBMISSION_FILE: &str = "submission.json";
pub(super) const SUBMISSION_STATUS_FILE: &str = "status.json";
pub(super) const WORK_FILE: &str = "work.json";

#[derive(Clone)]
pub struct StateFolder {
    root: PathBuf,
}

/// Keeps `gc` away from a folder for as long as it lives.
pub struct GcGuard {
    _lock: File,
}

pub struct WorkflowLock {
    _lock: Option<File>,
}

impl StateFolder {
    pub fn new(root: PathBuf) -> Self {
        Self { root }
    }

    pub(crate) fn root(&self) -> &Path {
        &self.root
    }

    /// Where the file tree with this id must be before a run that names it is launched.
    pub fn files_folder(&self, id: &str) -> PathBuf {
        self.files().join(id)
    }

    pub(super) fn files(&self) -> PathBuf {
        self.root.join("files")
    }

    pub(crate) fn outputs(&self) -> PathBuf {
        self.root.join("outputs")
    }

    pub(super) fn owners(&self) -> PathBuf {
        self.root.join("owners")
    }

    pub(super) fn runs(&self) -> PathBuf {
        self.root.join("runs")
    }

    pub(super) fn submissions(&self) -> PathBuf {
        self.root.join("submissions")
    }

    pub(super) fn submission_folder(&self, name: &str) -> PathBuf {
        self.submissions().join(name)
    }

    /// Holds all that removing the run would free.
    pub fn run_folder(&self, name: &str) -> PathBuf {
        self.runs().join(name)
    }

    pub(crate) fn attempt_folder(&self, run: &Run, attempt: u32) -> PathBuf {
        self.run_folder(&run.name).join(format!("attempt-{attempt}"))
    }

    pub(crate) fn rank_folder(&self, run: &Run, id: RankId) -> PathBuf {
        let restart = if id.restart > 0 { format!("-restart-{}", id.restart) } else { String::new() };
        self.attempt_folder(run, id.attempt).join(format!("rank-{}{restart}", id.rank))
    }

    /// Excludes other processes from what runs share: GPUs, output folders and names.
    pub(super) fn lock(&self) -> Result<File, Error> {
        let folder = File::open(&self.root).map_err(Error::io("open", &self.root))?;
        folder.lock().map_err(Error::io("lock", &self.root))?;
        Ok(folder)
    }

    /// For the time between storing a file tree and launching the run that names it.
    pub fn hold_files(&self, id: &str) -> Result<GcGuard, Error> {
        hold(&self.files_folder(id))
    }

    /// For a command that has yet to launch jobs that need the workflow's finished runs.
    pub fn hold_workflow(&self, workflow: &str) -> Result<GcGuard, Error> {
        hold(&self.workflow_folder(workflow))
    }

    /// For `gc`: makes commands wait before they look up the workflow's runs. `None` if one already has.
    pub fn lock_workflow(&self, workflow: &str) -> Option<WorkflowLock> {
        let path = self.workflow_folder(workflow);
        // Where the folder cannot be made, as on a full disk, no command holds it.
        match fs::create_dir_all(&path).and_then(|()| File::open(&path)) {
            Ok(folder) if folder.try_lock().is_err() => None,
            folder => Some(WorkflowLock { _lock: folder.ok() }),
        }
    }

    fn workflow_folder(&self, workflow: &str) -> PathBuf {
        self.root.join("workflows").join(workflow)
    }

    pub(super) fn read(&self, name: &str) -> Result<Option<RunRecord>, Error> {
        let folder = self.run_folder(name);
        if !names::is_name(name) || !folder.exists() {
            return Ok(None);
        }
        let bytes = fs::read(folder.join(RUN_FILE)).map_err(Error::io("read", &folder))?;
        let run = Arc::new(decode_run(name, &bytes)?);
        Ok(Some(RunRecord { run, status: status_file::read(&folder, name)? }))
    }

    /// Leaves out records that cannot be read.
    pub(super) fn records(&self, filter: RunFilter) -> Vec<RunRecord> {
        let prefix = filter.name_prefix();
        let mut records = Vec::new();
        for child in children(&self.runs()) {
            if child.name.starts_with(&prefix)
                && let Ok(Some(record)) = self.read(&child.name)
                && filter.matches(&record.run)
            {
                records.push(record);
            }
        }
        records
    }

    pub(super) fn read_submission(&self, name: &str) -> Result<Option<SubmissionRecord>, Error> {
        let folder = self.submission_folder(name);
        if !names::is_name(name) || !folder.exists() {
            return Ok(None);
        }
        let read = |file: &str| fs::read(folder.join(file)).map_err(Error::io("read", &folder));
        let submission = Arc::new(decode_submission(name, &read(SUBMISSION_FILE)?)?);
        let status = decode_submission_status(name, &read(SUBMISSION_STATUS_FILE)?)?;
        Ok(Some(SubmissionRecord { submission, status }))
    }

    pub(super) fn read_work(&self, submission: &str) -> Result<Work, Error> {
        let path = self.submission_folder(submission).join(WORK_FILE);
        decode_work(submission, &fs::read(&path).map_err(Error::io("read", &path))?)
    }

    pub(super) fn submission_records(&self) -> Vec<Result<SubmissionRecord, Error>> {
        children(&self.submissions()).iter().filter_map(|child| self.read_submission(&child.name).transpose()).collect()
    }

    /// What live submissions may still launch. It must be read before the records of runs, since one turns into the other.
    pub(super) fn runs_to_come(&self) -> Result<Vec<Run>, Error> {
        let mut runs = Vec::new();
        for record in self.submission_records() {
            let SubmissionRecord { submission, status } = record?;
            if !status.is_finished() {
                runs.extend(self.read_work(&submission.name)?.previews());
            }
        }
        Ok(runs)
    }

    /// Leaves out what cannot be read.
    pub(super) fn runs_now_and_to_come(&self) -> Vec<RunRecord> {
        let pending = |run| RunRecord { run: Arc::new(run), status: RunStatus::new(0) };
        let mut records: Vec<RunRecord> = self.runs_to_come().unwrap_or_default().into_iter().map(pending).collect();
        records.extend(self.records(RunFilter::default()));
        records
    }
}

fn hold(path: &Path) -> Result<GcGuard, Error> {
    loop {
        fs::create_dir_all(path).map_err(Error::io("create", path))?;
        let folder = match File::open(path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => continue,
            opened => opened.map_err(Error::io("open", path))?,
        };
        folder.lock_shared().map_err(Error::io("lock", path))?;
        // `gc` may have removed the folder while this process waited for the lock.
        let locked = folder.metadata().map_err(Error::io("read", path))?;
        if path.metadata().is_ok_and(|present| present.ino() == locked.ino()) {
            return Ok(GcGuard { _lock: folder });
        }
    }
}
