//! This backend does not reach into ranks.

use tokio::net::TcpStream;

use super::SlurmBackend;
use crate::error::Error;
use crate::exec::{ExecRequest, ExecSession};
use crate::rank::RankId;
use crate::record::Run;
use crate::storage::{Storage, StorageOptions};

fn refusal(command: &str) -> Error {
    Error::misuse(format!("the slurm backend does not support `{command}`"), "use ssh")
}

impl SlurmBackend {
    pub(super) fn open_storage(&self, _run: &Run, _options: StorageOptions) -> Result<Storage, Error> {
        Err(refusal("download"))
    }

    pub(super) async fn carry(
        &self,
        _run: &Run,
        _id: RankId,
        _port: u16,
        _client: &mut TcpStream,
    ) -> Result<(), Error> {
        Err(refusal("forward"))
    }

    pub(super) async fn enter(&self, _run: &Run, _id: RankId, _request: ExecRequest) -> Result<ExecSession, Error> {
        Err(refusal("exec"))
    }
}
