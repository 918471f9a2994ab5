//! The run's supervisor inside its job. A failure restarts the ranks in the same allocation; a disruption gives the
//! allocation back, and the same job waits for another.

mod allocation;
mod handle;
mod interruption;
mod step;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use self::allocation::Allocation;
pub(super) use self::allocation::{Seat, own_job_id, seats};
use self::handle::JobRun;
pub(super) use self::interruption::requeue_before_time_limit;
use super::caller::SlurmBackend;
use super::login::Server;
use super::root::{Root, removed};
use crate::backend::Backend;
use crate::error::Error;
use crate::observer::Observer;
use crate::supervisor::{SuperviseOptions, supervise_handle};

pub(super) const REPORTING_LAG: Duration = Duration::from_millis(500);

pub(super) async fn supervise(
    root: Root,
    program: &Path,
    run: &str,
    observer: &Arc<dyn Observer>,
) -> Result<(), Error> {
    let record = root.read_record(run)?.ok_or_else(|| removed(run))?;
    let allocation = Allocation::of_this_job(record.run.gang()).await?;
    if record.status.is_finished() || !root.confirm_job(run, allocation.job)? {
        return Ok(());
    }
    let server = Server::open(root.clone(), program)?;
    let variables = server.passed_variables(run)?;
    let backend: Arc<dyn Backend> = Arc::new(SlurmBackend::direct(server));
    let options = SuperviseOptions::new(Arc::clone(observer));
    let mut handle = JobRun::open(root, program, record, allocation, variables, &options)?;
    let result = supervise_handle(&backend, &mut handle, &options).await;
    handle.close(result.is_ok()).await?;
    result
}
