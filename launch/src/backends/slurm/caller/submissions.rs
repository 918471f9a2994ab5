//! Submissions under the root. A supervisor is a small Slurm job, and uses this same store with no ssh.

use std::collections::BTreeMap;
use std::time::Duration;

use async_trait::async_trait;
use serde::de::DeserializeOwned;

use super::SlurmBackend;
use crate::backends::slurm::job::{own_job_id, requeue_before_time_limit};
use crate::backends::slurm::protocol::{
    Raw, Request, StoredSubmission, SubmissionRequest, SubmissionsRequest, SupervisorJob,
};
use crate::caller_variables::CallerVariables;
use crate::error::Error;
use crate::names;
use crate::observer::Observer;
use crate::stored::{decode_work, encode_submission, encode_submission_status, encode_work};
use crate::submission::{Submission, SubmissionRecord, SubmissionStore, Work, outlast_outage};

impl SlurmBackend {
    async fn ask_about<T: DeserializeOwned>(&self, it: &Submission, request: SubmissionRequest) -> Result<T, Error> {
        self.connection.call(Request::Submission { name: it.name.clone(), id: it.id.clone(), request }).await
    }
}

#[async_trait]
impl SubmissionStore for SlurmBackend {
    async fn list(&self, workflow: Option<&str>) -> Result<Vec<SubmissionRecord>, Error> {
        let request = SubmissionsRequest::List { workflow: workflow.map(str::to_owned) };
        let stored: Vec<StoredSubmission> = self.connection.call(Request::Submissions(request)).await?;
        Ok(stored.iter().filter_map(|stored| stored.decode().ok()).collect())
    }

    async fn load(&self, name: &str) -> Result<Option<SubmissionRecord>, Error> {
        if !names::is_name(name) {
            return Ok(None);
        }
        let request = SubmissionsRequest::Load { name: name.to_owned() };
        let stored: Option<StoredSubmission> = self.connection.call(Request::Submissions(request)).await?;
        stored.as_ref().map(StoredSubmission::decode).transpose()
    }

    async fn insert(&self, record: &SubmissionRecord, work: &Work) -> Result<bool, Error> {
        let record = StoredSubmission {
            name: record.submission.name.clone(),
            submission: Raw(encode_submission(&record.submission)),
            status: Raw(encode_submission_status(&record.status)),
        };
        self.connection
            .call(Request::Submissions(SubmissionsRequest::Insert { record, work: Raw(encode_work(work)) }))
            .await
    }

    async fn work(&self, submission: &Submission) -> Result<Option<Work>, Error> {
        let Raw(bytes) = self.ask_about(submission, SubmissionRequest::Work).await?;
        decode_work(&submission.name, &bytes).map(Some)
    }

    async fn swap_status(&self, record: &SubmissionRecord) -> Result<bool, Error> {
        let status = Raw(encode_submission_status(&record.status));
        self.ask_about(&record.submission, SubmissionRequest::SwapStatus(status)).await
    }

    async fn pause(&self) {
        tokio::time::sleep(Duration::from_millis(500)).await;
    }

    async fn remove(&self, submission: &Submission) -> Result<(), Error> {
        self.ask_about(submission, SubmissionRequest::Remove).await
    }

    /// Returns only once the job's id is known, since no one may come back to ask after a lost reply.
    async fn start_supervisor(
        &self,
        submission: &Submission,
        _work: &Work,
        passed: Option<&CallerVariables>,
        observer: &dyn Observer,
    ) -> Result<(), Error> {
        let mut variables = BTreeMap::new();
        for (name, value) in passed.into_iter().flat_map(CallerVariables::expose) {
            variables.insert(name.to_owned(), value.to_owned());
        }
        let start = || self.ask_about(submission, SubmissionRequest::StartSupervisor { variables: variables.clone() });
        loop {
            match outlast_outage(self, observer, start).await? {
                SupervisorJob::BeingSubmitted => self.pause().await,
                SupervisorJob::NotNeeded => return Ok(()),
                SupervisorJob::Live(id) => {
                    observer.note(format!("the supervisor of submission {} is Slurm job {id}", submission.name));
                    return Ok(());
                }
            }
        }
    }

    async fn is_supervised(&self, submission: &Submission) -> bool {
        self.ask_about(submission, SubmissionRequest::IsSupervised).await.unwrap_or(true)
    }

    async fn begin_supervising(&self, submission: &Submission) -> CallerVariables {
        let Ok(job) = own_job_id() else { return CallerVariables::default() };
        tokio::spawn(requeue_before_time_limit(job));
        loop {
            match self.ask_about(submission, SubmissionRequest::BeginSupervising { job }).await {
                Err(error) if error.is_transient() => self.pause().await,
                // A job that needs a variable then fails, and names it.
                variables => return CallerVariables::new(&variables.unwrap_or_default()),
            }
        }
    }
}
