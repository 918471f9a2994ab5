//! What a backend offers for submissions: a store of their records, and a place for their supervisors.

use async_trait::async_trait;

use super::record::{Submission, SubmissionRecord, Work};
use crate::caller_variables::CallerVariables;
use crate::error::Error;
use crate::observer::Observer;

#[async_trait]
pub trait SubmissionStore: Send + Sync {
    /// Leaves out records that cannot be read.
    async fn list(&self, workflow: Option<&str>) -> Result<Vec<SubmissionRecord>, Error>;

    async fn load(&self, name: &str) -> Result<Option<SubmissionRecord>, Error>;

    /// Stores a new record and then its work. False if another submission has the name.
    async fn insert(&self, record: &SubmissionRecord, work: &Work) -> Result<bool, Error>;

    /// `None` until all of it is stored.
    async fn work(&self, submission: &Submission) -> Result<Option<Work>, Error>;

    /// Replaces the status, atomically. False unless the stored one is the one before it, by its serial.
    async fn swap_status(&self, record: &SubmissionRecord) -> Result<bool, Error>;

    /// Returns when it is worth loading a record again, and within a second.
    async fn pause(&self);

    /// Removes a finished submission. Its runs stay.
    async fn remove(&self, submission: &Submission) -> Result<(), Error>;

    /// Starts a supervisor that outlives this process, unless there is one. `passed` has the variables that the plans
    /// take from the caller. Without them, those of an earlier supervisor are used where the backend has kept them.
    async fn start_supervisor(
        &self,
        submission: &Submission,
        work: &Work,
        passed: Option<&CallerVariables>,
        observer: &dyn Observer,
    ) -> Result<(), Error>;

    /// False if it is known that no supervisor runs, and that none will start by itself.
    async fn is_supervised(&self, submission: &Submission) -> bool;

    /// A supervisor calls this when it starts. It gets the variables that the plans take from the caller.
    async fn begin_supervising(&self, submission: &Submission) -> CallerVariables;

    /// A supervisor calls this when the submission has ended.
    async fn end_supervising(&self, _submission: &Submission) {}
}
