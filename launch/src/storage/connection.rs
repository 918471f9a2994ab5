//! One connection to a storage's server. Requests may be sent ahead, and are answered in order.

use std::io;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, RemoteHandle};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::protocol::{CHUNK_BYTES, GREETING, HEARTBEAT, Reply, Request, buffer_for, decode, encode};
use crate::error::Error;
use crate::exec::{ByteReader, ByteWriter, ExecSession};

const LONGEST_SILENCE: Duration = Duration::from_secs(90);

pub(super) struct Connection {
    requests: mpsc::UnboundedSender<Vec<u8>>,
    replies: BufReader<ByteReader>,
    _sending: RemoteHandle<()>,
    _session: BoxFuture<'static, Result<i32, Error>>,
}

pub(super) fn broken(cause: impl std::fmt::Display) -> Error {
    Error::transient(format!("the connection to the storage broke: {cause}"), "run the command again")
}

pub(super) fn out_of_turn() -> Error {
    broken("its server answered out of turn")
}

async fn send_requests(mut requests: mpsc::UnboundedReceiver<Vec<u8>>, mut output: ByteWriter) -> io::Result<()> {
    loop {
        match timeout(HEARTBEAT, requests.recv()).await {
            Ok(Some(bytes)) => output.write_all(&bytes).await?,
            Ok(None) => return Ok(()),
            Err(_) => output.write_all(&encode(&Request::Heartbeat)?).await?,
        }
    }
}

impl Connection {
    pub(super) async fn new(ExecSession { stdin, stdout, stderr, exit }: ExecSession) -> Result<Self, Error> {
        let mut replies = BufReader::with_capacity(CHUNK_BYTES, stdout);
        let mut greeting = [0; GREETING.len()];
        match timeout(LONGEST_SILENCE, replies.read_exact(&mut greeting)).await.map_err(broken)? {
            Ok(_) if greeting == GREETING => {}
            Ok(_) => {
                let hint = "set `kubernetes.supervisorImage` to an image of this release, or leave it out";
                return Err(Error::new("the storage's server is of another release of Podwright", hint));
            }
            Err(_) => {
                let mut complaint = String::new();
                _ = stderr.take(4096).read_to_string(&mut complaint).await;
                return Err(broken(format!("its server exited with {}: {}", exit.await?, complaint.trim())));
            }
        }
        let (requests, queue) = mpsc::unbounded_channel();
        let (task, sending) = send_requests(queue, stdin).map(drop).remote_handle();
        tokio::spawn(task);
        Ok(Self { requests, replies, _sending: sending, _session: exit })
    }

    /// A request that cannot be sent shows as a broken reply.
    pub(super) fn send(&self, request: &Request, bytes: &[u8]) -> Result<(), Error> {
        _ = self.requests.send([&encode(request).map_err(broken)?, bytes].concat());
        Ok(())
    }

    pub(super) async fn reply(&mut self) -> Result<Reply, Error> {
        loop {
            let length = timeout(LONGEST_SILENCE, self.replies.read_u32()).await.map_err(broken)?.map_err(broken)?;
            match decode(&self.bytes(length).await?).map_err(broken)? {
                Reply::Heartbeat => {}
                reply => return Ok(reply),
            }
        }
    }

    pub(super) async fn bytes(&mut self, length: u32) -> Result<Vec<u8>, Error> {
        let mut bytes = buffer_for(length).map_err(broken)?;
        timeout(LONGEST_SILENCE, self.replies.read_exact(&mut bytes)).await.map_err(broken)?.map_err(broken)?;
        Ok(bytes)
    }
}
