//! Submissions in the state folder. A supervisor is a process that holds the submission's lock, and it has the
//! variables of the command that started it.

use std::fs::{self, File};
use std::io;
use std::process::Stdio;
use std::time::Duration;

use async_trait::async_trait;

use super::MachineBackend;
use super::disk::{create_atomically, open_lock_file, remove_all, write_atomically};
use super::spawner::ProcessSpawner;
use super::state::{SUBMISSION_FILE, SUBMISSION_STATUS_FILE, WORK_FILE};
use super::sweep::REMOVED_PREFIX;
use crate::caller_variables::CallerVariables;
use crate::error::Error;
use crate::observer::Observer;
use crate::stored::{encode_submission, encode_submission_status, encode_work};
use crate::submission::{Submission, SubmissionRecord, SubmissionStore, Work};

const STATUS_LOCK: &str = "status.lock";
const SUPERVISOR_LOCK: &str = "supervisor.lock";
const SUPERVISOR_LOG: &str = "supervisor.log";

impl MachineBackend {
    /// Waits for a lock that is only ever held for a moment.
    fn lock_submission(&self, submission: &Submission) -> Result<File, Error> {
        let path = self.state.submission_folder(&submission.name).join(STATUS_LOCK);
        let file = open_lock_file(&path)?;
        file.lock().map_err(Error::io("lock", &path))?;
        Ok(file)
    }

    /// `None` if a supervisor holds it. The caller has locked the submission, so no one else is only looking.
    fn take_supervisor_lock(&self, submission: &Submission) -> Result<Option<File>, Error> {
        let file = open_lock_file(&self.state.submission_folder(&submission.name).join(SUPERVISOR_LOCK))?;
        Ok(file.try_lock().is_ok().then_some(file))
    }

    fn stored_record(&self, submission: &Submission) -> Result<Option<SubmissionRecord>, Error> {
        Ok(self.state.read_submission(&submission.name)?.filter(|stored| stored.submission.id == submission.id))
    }
}

#[async_trait]
impl SubmissionStore for MachineBackend {
    async fn list(&self, workflow: Option<&str>) -> Result<Vec<SubmissionRecord>, Error> {
        let mut records: Vec<SubmissionRecord> = self.state.submission_records().into_iter().flatten().collect();
        records.retain(|record| workflow.is_none_or(|workflow| workflow == record.submission.workflow));
        Ok(records)
    }

    async fn load(&self, name: &str) -> Result<Option<SubmissionRecord>, Error> {
        self.state.read_submission(name)
    }

    async fn insert(&self, record: &SubmissionRecord, work: &Work) -> Result<bool, Error> {
        let created = create_atomically(&self.state.submission_folder(&record.submission.name), |draft| {
            write_atomically(&draft.join(SUBMISSION_FILE), &encode_submission(&record.submission))?;
            write_atomically(&draft.join(WORK_FILE), &encode_work(work))?;
            write_atomically(&draft.join(SUBMISSION_STATUS_FILE), &encode_submission_status(&record.status))
        })?;
        Ok(created.is_some())
    }

    async fn work(&self, submission: &Submission) -> Result<Option<Work>, Error> {
        self.state.read_work(&submission.name).map(Some)
    }

    async fn swap_status(&self, record: &SubmissionRecord) -> Result<bool, Error> {
        let folder = self.state.submission_folder(&record.submission.name);
        if !folder.exists() {
            return Ok(false);
        }
        let _lock = self.lock_submission(&record.submission)?;
        let stored = self.stored_record(&record.submission)?;
        if stored.is_none_or(|stored| stored.status.serial + 1 != record.status.serial) {
            return Ok(false);
        }
        write_atomically(&folder.join(SUBMISSION_STATUS_FILE), &encode_submission_status(&record.status))?;
        Ok(true)
    }

    async fn pause(&self) {
        tokio::time::sleep(Duration::from_millis(200)).await;
    }

    async fn remove(&self, submission: &Submission) -> Result<(), Error> {
        let folder = self.state.submission_folder(&submission.name);
        let lock = self.state.lock()?;
        if self.stored_record(submission)?.is_none() {
            return Ok(());
        }
        let work = self.state.read_work(&submission.name).unwrap_or_default();
        let renamed = self.state.submission_folder(&format!("{REMOVED_PREFIX}{}", submission.id));
        let target = if fs::rename(&folder, &renamed).is_ok() { &renamed } else { &folder };
        drop(lock);
        match remove_all(target) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(Error::io("remove", &folder)(error)),
            _ => {}
        }
        // No run names the image of a job that never began.
        let mut cleaned = Vec::new();
        for run in work.previews() {
            let payloads: Vec<_> = run.gang().shapes.iter().map(|shape| shape.payload.clone()).collect();
            if !cleaned.contains(&payloads) {
                cleaned.push(payloads);
                (self.runtime_of)(&run).clean_up_after(&run, &|| self.state.runs_now_and_to_come()).await;
            }
        }
        Ok(())
    }

    async fn start_supervisor(
        &self,
        submission: &Submission,
        _work: &Work,
        passed: Option<&CallerVariables>,
        observer: &dyn Observer,
    ) -> Result<(), Error> {
        let _lock = self.lock_submission(submission)?;
        if self.stored_record(submission)?.is_none_or(|stored| stored.status.is_finished()) {
            return Ok(());
        }
        let Some(lock) = self.take_supervisor_lock(submission)? else { return Ok(()) };
        if passed.is_none() {
            observer.warn(format!("the new ranks of submission {} inherit this shell's variables", submission.name));
        }
        let log = open_lock_file(&self.state.submission_folder(&submission.name).join(SUPERVISOR_LOG))?;
        let spawner = ProcessSpawner { program: self.settings.program.clone(), state: self.state.clone() };
        let mut command = spawner.submission_supervisor(&submission.name, lock);
        command.stderr(Stdio::from(log));
        tokio::process::Command::from(command).spawn().map_err(Error::io("start", &spawner.program))?;
        Ok(())
    }

    async fn is_supervised(&self, submission: &Submission) -> bool {
        let Ok(_lock) = self.lock_submission(submission) else { return true };
        let is_free = matches!(self.take_supervisor_lock(submission), Ok(Some(_)));
        !is_free
    }

    async fn begin_supervising(&self, _submission: &Submission) -> CallerVariables {
        CallerVariables::of_this_process("")
    }
}
