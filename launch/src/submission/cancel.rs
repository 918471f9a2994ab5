//! Ends a submission. It needs no supervisor, and is safe to repeat.

use std::collections::HashSet;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};

use super::record::{Submission, SubmissionPhase, SubmissionRecord, SubmissionStatus};
use super::store::SubmissionStore;
use crate::backend::Backend;
use crate::error::Error;
use crate::launch::cancel_run;
use crate::observer::Observer;
use crate::record::{RunState, now};

const CANCELS_AT_ONCE: usize = 64;

/// Applies the change to the latest status, and returns the record as it then is.
pub(super) async fn change_status(
    store: &dyn SubmissionStore,
    submission: &Submission,
    change: impl Fn(&mut SubmissionStatus),
) -> Result<SubmissionRecord, Error> {
    loop {
        let Some(mut record) = store.load(&submission.name).await?.filter(|it| it.submission.id == submission.id)
        else {
            return Err(Error::new(format!("submission {} was deleted", submission.name), "submit it again"));
        };
        let before = record.status.clone();
        change(&mut record.status);
        if before.is_finished() || record.status == before {
            return Ok(SubmissionRecord { status: before, ..record });
        }
        record.status.serial += 1;
        if store.swap_status(&record).await? {
            return Ok(record);
        }
    }
}

/// The runs that serve other live submissions.
pub(super) async fn shared_runs(store: &dyn SubmissionStore, own: &Submission) -> Result<HashSet<String>, Error> {
    let mut runs = HashSet::new();
    for SubmissionRecord { submission, status } in store.list(Some(&own.workflow)).await? {
        if submission.name != own.name && status.phase == SubmissionPhase::Running {
            runs.extend(status.runs().map(str::to_owned));
        }
    }
    Ok(runs)
}

/// No job begins after this. Returns once the submission's runs have ended, apart from those that serve another.
pub async fn cancel_submission(
    backend: &Arc<dyn Backend>,
    submission: &Submission,
    observer: &Arc<dyn Observer>,
) -> Result<SubmissionRecord, Error> {
    let store = backend.submissions();
    let record = change_status(store, submission, |status| status.phase = SubmissionPhase::Cancelling).await?;
    let mut live = Vec::new();
    for (job, progress) in &record.status.jobs {
        if let Some(run) = progress.run.clone().filter(|_| !progress.has_ended()) {
            live.push((job.clone(), run));
        }
    }
    let shared = &shared_runs(store, submission).await?;
    let ends = stream::iter(live).map(|(job, run)| async move {
        let state = match backend.load(&run).await? {
            Some(record) if !record.status.is_finished() && shared.contains(&run) => {
                observer.note(format!("run {run} is left running, since another submission needs it"));
                None
            }
            Some(record) => Some(cancel_run(backend, record, observer).await?.status.state()),
            // A supervisor that is storing it just now cancels it too.
            None => None,
        };
        Ok::<_, Error>((job, state))
    });
    let ends: Vec<(String, Option<RunState>)> = ends.buffer_unordered(CANCELS_AT_ONCE).try_collect().await?;
    change_status(store, submission, |status| {
        for (job, state) in &ends {
            if let (Some(progress), Some(state)) = (status.jobs.get_mut(job), state) {
                progress.state = *state;
            }
        }
        status.phase = SubmissionPhase::Finished(RunState::Cancelled);
        status.finished = Some(now());
    })
    .await
}
