//! A submission's files under the root.

use std::fs;
use std::path::PathBuf;

use crate::backends::machine::children;
use crate::backends::slurm::files::{publish, read_file, replace_file};
use crate::backends::slurm::ledger::Claims;
use crate::backends::slurm::protocol::{Raw, StoredSubmission};
use crate::backends::slurm::root::{Root, status_register};
use crate::backends::slurm::scheduler;
use crate::error::Error;
use crate::names::is_name;
use crate::stored::{decode_work, encode_submission_status};
use crate::submission::{SubmissionRecord, SubmissionStatus, Work};

const SUBMISSION_FILE: &str = "submission.json";
const WORK_FILE: &str = "work.json";

pub(super) struct SubmissionFolder {
    pub name: String,
    pub path: PathBuf,
}

impl SubmissionFolder {
    pub(super) fn new(root: &Root, name: &str) -> Self {
        Self { name: name.to_owned(), path: root.submissions().join(name) }
    }

    pub(super) fn all(root: &Root) -> Vec<Self> {
        children(&root.submissions()).into_iter().map(|child| Self { name: child.name, path: child.path }).collect()
    }

    /// Of its supervisor's job.
    pub(super) fn claims(&self) -> Claims {
        Claims::new(self.path.clone())
    }

    /// What the supervisor prints.
    pub(super) fn log(&self) -> PathBuf {
        self.path.join("job.log")
    }

    /// The values of `passEnv`, which only the user can read. It is removed when the submission ends.
    pub(super) fn variables_file(&self) -> PathBuf {
        self.path.join("variables.json")
    }

    pub(super) fn removed(&self) -> Error {
        Error::new(format!("submission {} was deleted", self.name), "submit it again")
    }

    pub(super) fn read_stored(&self) -> Result<Option<StoredSubmission>, Error> {
        if !is_name(&self.name) {
            return Ok(None);
        }
        let Some(submission) = read_file(&self.path.join(SUBMISSION_FILE))? else { return Ok(None) };
        let Some(status) = status_register(self.path.clone()).read()? else { return Ok(None) };
        Ok(Some(StoredSubmission { name: self.name.clone(), submission: Raw(submission), status: Raw(status.bytes) }))
    }

    pub(super) fn read_record(&self) -> Result<Option<SubmissionRecord>, Error> {
        self.read_stored()?.as_ref().map(StoredSubmission::decode).transpose()
    }

    pub(super) fn read_work_file(&self) -> Result<Vec<u8>, Error> {
        read_file(&self.path.join(WORK_FILE))?.ok_or_else(|| self.removed())
    }

    pub(super) fn read_work(&self) -> Result<Work, Error> {
        decode_work(&self.name, &self.read_work_file()?)
    }

    /// False unless the stored status is the one before it.
    pub(super) async fn swap_status(&self, status: &SubmissionStatus) -> Result<bool, Error> {
        let is_stored = status_register(self.path.clone()).write(status.serial, &encode_submission_status(status))?;
        if is_stored && status.is_finished() {
            _ = fs::remove_file(self.variables_file());
            // Failing that, the supervisor ends by itself as soon as it starts.
            if let Some(id) = self.claims().read().ok().flatten().and_then(|claim| claim.id) {
                _ = scheduler::cancel_if_pending(id).await;
            }
        }
        Ok(is_stored)
    }

    /// False if another submission has the name.
    pub(super) fn insert(root: &Root, record: &StoredSubmission, work: &[u8]) -> Result<bool, Error> {
        let draft = root.new_draft()?;
        replace_file(&draft.0.join(SUBMISSION_FILE), &record.submission.0)?;
        replace_file(&draft.0.join(WORK_FILE), work)?;
        status_register(draft.0.clone()).write(0, &record.status.0)?;
        let place = Self::new(root, &record.name).path;
        // The same request may have stored it before a cut.
        Ok(publish(&draft.0, &place)?
            || read_file(&place.join(SUBMISSION_FILE))?.is_some_and(|stored| stored == record.submission.0))
    }
}
