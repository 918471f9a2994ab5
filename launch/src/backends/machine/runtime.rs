//! What differs between the backends on this machine: how a rank's process is started.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use async_trait::async_trait;
use tokio::net::TcpStream;

use super::allocation::Allocation;
use super::rank_folder::{RankFolder, Task};
use super::state::StateFolder;
use crate::error::Error;
use crate::exec::ExecRequest;
use crate::framework::Addresses;
use crate::rank::RankId;
use crate::record::{Run, RunRecord};
use crate::storage::Storage;

/// The folder below an attempt's that holds the files which all its ranks read.
pub(crate) const SHARED_FOLDER: &str = "shared";

#[async_trait]
pub(crate) trait Runtime: Send + Sync {
    /// See `RunHandle::reporting_lag`.
    fn reporting_lag(&self) -> Duration;

    /// Refuses a run that cannot start.
    async fn check(&self, state: &StateFolder, run: &Run) -> Result<(), Error>;

    /// Names what the job asks for that matters to its program, and that this runtime does not give it.
    fn unapplied_settings(&self, run: &Run) -> Vec<&'static str>;

    fn addresses(&self, state: &StateFolder, run: &Run, allocation: &Allocation) -> Addresses;

    /// Adds to an attempt's folder before it appears. The run's output folder exists by then.
    fn prepare_attempt(&self, _state: &StateFolder, _run: &Run, _draft: &Path) -> Result<(), Error> {
        Ok(())
    }

    /// Creates what the attempt's ranks share, and returns a task for each of these ranks.
    async fn tasks(
        &self,
        state: &StateFolder,
        run: &Run,
        allocation: &Allocation,
        ranks: &[RankId],
    ) -> Result<Vec<Task>, Error>;

    /// The command on this machine that starts a further process in a running rank's place.
    async fn exec_command(
        &self,
        run: &Run,
        id: RankId,
        folder: &RankFolder,
        request: &ExecRequest,
    ) -> Result<Command, Error>;

    /// See `Backend::has_private_output`.
    fn has_private_output(&self, _state: &StateFolder, _run: &Run) -> bool {
        false
    }

    fn storage(&self, state: &StateFolder, _run: &Run, _image: Option<String>) -> Storage {
        Storage::of_folder(state.outputs())
    }

    /// See `Backend::forward`.
    async fn forward(&self, run: &Run, id: RankId, port: u16, client: &mut TcpStream) -> Result<(), Error>;

    /// Removes what is left of a rank that did not exit with 0.
    async fn remove_rank(&self, _run: &Run, _id: RankId) {}

    /// Removes what the attempt's ranks shared.
    async fn delete_attempt_resources(&self, _state: &StateFolder, _run: &Run, _attempt: u32) {}

    /// Removes what only this run used. `remaining` reads the records of the other runs.
    async fn clean_up_after(&self, _run: &Run, _remaining: &(dyn Fn() -> Vec<RunRecord> + Sync)) {}
}
