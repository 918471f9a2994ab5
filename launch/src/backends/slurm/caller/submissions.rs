//! This backend takes no submissions.

use async_trait::async_trait;

use super::SlurmBackend;
use crate::caller_variables::CallerVariables;
use crate::error::Error;
use crate::observer::Observer;
use crate::submission::{Submission, SubmissionRecord, SubmissionStore, Work};

fn refusal() -> Error {
    Error::misuse("the slurm backend does not support `submit`", "use `podwright run`")
}

#[async_trait]
impl SubmissionStore for SlurmBackend {
    async fn list(&self, _workflow: Option<&str>) -> Result<Vec<SubmissionRecord>, Error> {
        Ok(Vec::new())
    }

    async fn load(&self, _name: &str) -> Result<Option<SubmissionRecord>, Error> {
        Ok(None)
    }

    async fn insert(&self, _record: &SubmissionRecord, _work: &Work) -> Result<bool, Error> {
        Err(refusal())
    }

    async fn work(&self, _submission: &Submission) -> Result<Option<Work>, Error> {
        Err(refusal())
    }

    async fn swap_status(&self, _record: &SubmissionRecord) -> Result<bool, Error> {
        Err(refusal())
    }

    async fn pause(&self) {}

    async fn remove(&self, _submission: &Submission) -> Result<(), Error> {
        Err(refusal())
    }

    async fn start_supervisor(
        &self,
        _: &Submission,
        _: &Work,
        _: Option<&CallerVariables>,
        _: &dyn Observer,
    ) -> Result<(), Error> {
        Err(refusal())
    }

    async fn is_supervised(&self, _submission: &Submission) -> bool {
        false
    }

    async fn begin_supervising(&self, _submission: &Submission) -> CallerVariables {
        CallerVariables::default()
    }
}
