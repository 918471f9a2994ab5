//! An output folder has one live owner. A new folder is its first run's; a run that resumes must claim it.
//!
//! The claim comes after the record is stored and before any rank is created. So an owner that has no record has ended.

use crate::backend::Backend;
use crate::error::Error;
use crate::record::{Run, RunRecord};

pub(crate) fn output_in_use(output: &str, owner: &Run) -> Error {
    Error::misuse(
        format!("cannot resume: run {} is still writing to the output folder {output}", owner.name),
        "add --replace to cancel it first",
    )
}

/// A run that loses the claim is removed, since it must not count as the folder's last writer.
pub(crate) async fn claim_output(backend: &dyn Backend, record: &RunRecord) -> Result<(), Error> {
    let run = &record.run;
    loop {
        let owner = backend.output_owner(&run.output).await?;
        if let Some(owner) = &owner {
            if *owner == run.identity() {
                return Ok(());
            }
            if let Some(live) = live_run(backend, owner).await? {
                // Another supervisor of this run may have removed it already.
                _ = backend.remove(record).await;
                return Err(output_in_use(&run.output, &live.run));
            }
        }
        if backend.swap_output_owner(run, owner.as_deref()).await? {
            return Ok(());
        }
    }
}

async fn live_run(backend: &dyn Backend, identity: &str) -> Result<Option<RunRecord>, Error> {
    let name = identity.split(' ').next().unwrap_or_default();
    let record = backend.load(name).await?;
    Ok(record.filter(|record| record.run.identity() == identity && !record.status.is_finished()))
}
