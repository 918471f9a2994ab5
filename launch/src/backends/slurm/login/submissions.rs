//! Answers the requests about submissions.

use std::sync::Arc;

use super::submission_folder::SubmissionFolder;
use super::supervisor_job::note_beginning;
use super::variables::read_variables;
use super::{Server, blocking};
use crate::backends::slurm::protocol::{Answer, Raw, StoredSubmission, SubmissionRequest, SubmissionsRequest, pack};
use crate::stored::{decode_submission, decode_submission_status};

impl Server {
    pub(super) async fn answer_about_submissions(self: Arc<Self>, request: SubmissionsRequest) -> Answer {
        Ok(match request {
            SubmissionsRequest::List { workflow } => {
                pack(&blocking(move || Ok(self.list_submissions(workflow.as_deref()))).await?)
            }
            SubmissionsRequest::Load { name } => pack(&SubmissionFolder::new(&self.root, &name).read_stored()?),
            SubmissionsRequest::Insert { record, work } => {
                pack(&blocking(move || SubmissionFolder::insert(&self.root, &record, &work.0)).await?)
            }
        })
    }

    pub(super) async fn answer_about_submission(
        self: Arc<Self>,
        name: &str,
        id: &str,
        request: SubmissionRequest,
    ) -> Answer {
        let folder = SubmissionFolder::new(&self.root, name);
        // It may have been removed, and a new one have taken its name.
        let Some(record) = folder.read_record()?.filter(|record| record.submission.id == id) else {
            return match request {
                SubmissionRequest::Remove => Ok(pack(&())),
                SubmissionRequest::SwapStatus(_) => Ok(pack(&false)),
                _ => Err(folder.removed()),
            };
        };
        Ok(match request {
            SubmissionRequest::Work => pack(&Raw(folder.read_work_file()?)),
            SubmissionRequest::SwapStatus(status) => {
                pack(&folder.swap_status(&decode_submission_status(name, &status.0)?).await?)
            }
            SubmissionRequest::Remove => pack(&blocking(move || self.root.discard(&folder.path)).await?),
            SubmissionRequest::StartSupervisor { variables } => {
                pack(&self.start_supervisor(&folder, record, variables).await?)
            }
            SubmissionRequest::IsSupervised => pack(&self.is_supervised(&folder).await?),
            SubmissionRequest::BeginSupervising { job } => {
                note_beginning(&folder, job)?;
                pack(&read_variables(&folder.variables_file())?)
            }
        })
    }

    /// Leaves out records that cannot be read.
    fn list_submissions(&self, workflow: Option<&str>) -> Vec<StoredSubmission> {
        let mut records = Vec::new();
        for folder in SubmissionFolder::all(&self.root) {
            if let Ok(Some(stored)) = folder.read_stored()
                && let Ok(submission) = decode_submission(&stored.name, &stored.submission.0)
                && workflow.is_none_or(|workflow| workflow == submission.workflow)
            {
                records.push(stored);
            }
        }
        records
    }
}
