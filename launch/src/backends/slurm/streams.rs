//! A server's sessions, whose bytes travel as requests. So any number of them share one channel, where an ssh
//! connection holds only ten sessions and each `srun` is work for Slurm's controller.

use std::collections::HashMap;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, DuplexStream};
use tokio::sync::{Mutex, watch};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::protocol::{Answer, Output, Raw, STREAM_BUFFER_BYTES, StreamId, StreamRequest, pack};
use crate::error::Error;
use crate::exec::{ByteReader, ByteWriter, ExecSession, TerminalSize};

#[derive(Default)]
pub(super) struct Streams(parking_lot::Mutex<HashMap<StreamId, Arc<Stream>>>);

/// Dropping it ends its session.
struct Stream {
    input: Mutex<Option<ByteWriter>>,
    stdout: Mutex<DuplexStream>,
    stderr: Mutex<DuplexStream>,
    exit: Shared<BoxFuture<'static, Result<i32, Error>>>,
    size: Option<watch::Sender<TerminalSize>>,
    /// Ends the requests that wait.
    closed: CancellationToken,
    _reading: JoinSet<()>,
}

/// Reads on while an answer travels, so that the next one is full however long the way is.
fn read_ahead(output: ByteReader, tasks: &mut JoinSet<()>) -> Mutex<DuplexStream> {
    let (buffered, mut buffer) = tokio::io::duplex(STREAM_BUFFER_BYTES);
    tasks.spawn(async move {
        _ = tokio::io::copy_buf(&mut BufReader::with_capacity(1 << 16, output), &mut buffer).await;
    });
    Mutex::new(buffered)
}

impl Streams {
    pub(super) fn insert(&self, id: StreamId, session: ExecSession, size: Option<watch::Sender<TerminalSize>>) {
        let mut tasks = JoinSet::new();
        let stream = Stream {
            input: Mutex::new(Some(session.stdin)),
            stdout: read_ahead(session.stdout, &mut tasks),
            stderr: read_ahead(session.stderr, &mut tasks),
            exit: session.exit.shared(),
            size,
            closed: CancellationToken::new(),
            _reading: tasks,
        };
        self.0.lock().insert(id, Arc::new(stream));
    }

    pub(super) async fn answer(&self, id: StreamId, request: StreamRequest) -> Answer {
        let closed = || Error::transient("the stream is closed", "run the command again");
        let stream = match request {
            StreamRequest::Close => self.0.lock().remove(&id),
            _ => self.0.lock().get(&id).cloned(),
        };
        let stream = stream.ok_or_else(closed)?;
        stream.closed.run_until_cancelled(stream.answer(request)).await.ok_or_else(closed)?
    }
}

impl Stream {
    async fn answer(&self, request: StreamRequest) -> Answer {
        match request {
            StreamRequest::Write(Raw(bytes)) => {
                let is_written = match &mut *self.input.lock().await {
                    Some(input) => input.write_all(&bytes).await.is_ok(),
                    None => false,
                };
                return Ok(pack(&is_written));
            }
            StreamRequest::Read(output) => {
                let output = match output {
                    Output::Stdout => &self.stdout,
                    Output::Stderr => &self.stderr,
                };
                let mut bytes = Vec::with_capacity(STREAM_BUFFER_BYTES);
                _ = output.lock().await.read_buf(&mut bytes).await;
                return Ok(pack(&Raw(bytes)));
            }
            StreamRequest::Wait => return Ok(pack(&self.exit.clone().await?)),
            StreamRequest::EndInput => *self.input.lock().await = None,
            StreamRequest::Resize(new_size) => {
                if let Some(size) = &self.size {
                    size.send_replace(new_size);
                }
            }
            StreamRequest::Close => self.closed.cancel(),
        }
        Ok(pack(&()))
    }
}
