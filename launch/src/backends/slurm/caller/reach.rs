//! `exec`, `forward` and `download`, each as a stream.

use std::path::PathBuf;

use async_trait::async_trait;
use tokio::io::{AsyncWriteExt, BufReader, copy_buf};
use tokio::net::TcpStream;

use super::connection::Connection;
use super::{SlurmBackend, stream};
use crate::backends::slurm::protocol::{Access, StreamTarget, Terminal};
use crate::error::Error;
use crate::exec::{ExecRequest, ExecSession};
use crate::rank::RankId;
use crate::record::Run;
use crate::storage::{Storage, StorageHost};

const COPY_BYTES: usize = 1 << 16;

struct RemoteFolder {
    connection: Connection,
    path: PathBuf,
}

#[async_trait]
impl StorageHost for RemoteFolder {
    async fn start_server(&mut self) -> Result<ExecSession, Error> {
        stream::open(&self.connection, StreamTarget::Folder(self.path.clone()), None).await
    }
}

fn at_rank(run: &Run, rank: RankId, access: Access) -> StreamTarget {
    StreamTarget::Rank { name: run.name.clone(), id: run.id.clone(), rank, access }
}

impl SlurmBackend {
    pub(super) fn open_storage(&self, path: PathBuf) -> Storage {
        Storage::new(RemoteFolder { connection: self.connection.clone(), path })
    }

    pub(super) async fn carry(&self, run: &Run, id: RankId, port: u16, client: &mut TcpStream) -> Result<(), Error> {
        let ExecSession { stdin: mut to_server, stdout: from_server, exit: _kept_open, .. } =
            stream::open(&self.connection, at_rank(run, id, Access::Port(port)), None).await?;
        let (from_client, mut to_client) = client.split();
        let sending = async move {
            _ = copy_buf(&mut BufReader::with_capacity(COPY_BYTES, from_client), &mut to_server).await;
            drop(to_server);
            std::future::pending::<()>().await;
        };
        let mut from_server = BufReader::with_capacity(COPY_BYTES, from_server);
        tokio::select! {
            _ = copy_buf(&mut from_server, &mut to_client) => {}
            () = sending => {}
        }
        _ = to_client.shutdown().await;
        Ok(())
    }

    pub(super) async fn enter(&self, run: &Run, id: RankId, request: ExecRequest) -> Result<ExecSession, Error> {
        let size = request.terminal;
        let terminal = size.as_ref().map(|size| Terminal { name: std::env::var("TERM").ok(), size: *size.borrow() });
        stream::open(&self.connection, at_rank(run, id, Access::Command { words: request.command, terminal }), size)
            .await
    }
}
