//! The caller's end of a stream. It stays with the server that it was opened at, so no request of it is sent twice:
//! a command never runs a second time, and a cut connection is the stream's end.

use futures::FutureExt;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio::sync::{oneshot, watch};
use tokio_util::sync::CancellationToken;

use super::connection::{Connection, Line};
use crate::backends::slurm::protocol::{
    Output, Raw, Request, STREAM_BUFFER_BYTES, StreamId, StreamRequest, StreamTarget,
};
use crate::error::Error;
use crate::exec::{ExecSession, TerminalSize};

struct Stream {
    line: Line,
    id: StreamId,
}

/// What the session is joined to.
struct Ends {
    stdin: DuplexStream,
    stdout: DuplexStream,
    stderr: DuplexStream,
    size: Option<watch::Receiver<TerminalSize>>,
    exit: oneshot::Sender<Result<i32, Error>>,
}

pub(super) async fn open(
    connection: &Connection,
    target: StreamTarget,
    size: Option<watch::Receiver<TerminalSize>>,
) -> Result<ExecSession, Error> {
    let stream = Stream { line: connection.line().await?, id: StreamId(fastrand::u64(..)) };
    let (stdin, stdin_end) = duplex(STREAM_BUFFER_BYTES);
    let (stdout, stdout_end) = duplex(STREAM_BUFFER_BYTES);
    let (stderr, stderr_end) = duplex(STREAM_BUFFER_BYTES);
    let (exit_end, exit) = oneshot::channel();
    let ends = Ends { stdin: stdin_end, stdout: stdout_end, stderr: stderr_end, size, exit: exit_end };
    let (tell_opened, opened) = oneshot::channel();
    let abandoned = CancellationToken::new();
    let while_wanted = abandoned.clone().drop_guard();
    // A task of its own, so that the server's end is closed however early the caller loses interest.
    tokio::spawn(async move {
        let result = stream.line.call::<()>(Request::Open { stream: stream.id, target }).await;
        let is_open = result.is_ok();
        _ = tell_opened.send(result);
        if is_open {
            abandoned.run_until_cancelled(stream.carry(ends)).await;
            _ = stream.ask::<()>(StreamRequest::Close).await;
        }
    });
    let vanished = |_| Error::new("a stream's task has vanished", "report this");
    opened.await.map_err(vanished)??;
    let exit = async move {
        let _while_wanted = while_wanted;
        exit.await.map_err(vanished)?
    };
    Ok(ExecSession { stdin: Box::new(stdin), stdout: Box::new(stdout), stderr: Box::new(stderr), exit: exit.boxed() })
}

impl Stream {
    async fn ask<T: DeserializeOwned>(&self, request: StreamRequest) -> Result<T, Error> {
        self.line.call(Request::Stream { stream: self.id, request }).await
    }

    /// Returns once the process and its outputs have ended.
    async fn carry(&self, Ends { stdin, stdout, stderr, size, exit }: Ends) {
        let sending = async {
            tokio::join!(self.send(stdin), self.follow(size));
            std::future::pending().await
        };
        // The exit code comes last, so that output that was cut short is never taken for whole.
        let receiving = async {
            let (stdout, stderr, code) = tokio::join!(
                self.receive(Output::Stdout, stdout),
                self.receive(Output::Stderr, stderr),
                self.ask::<i32>(StreamRequest::Wait)
            );
            _ = exit.send(stdout.and(stderr).and(code));
        };
        tokio::select! {
            () = receiving => {}
            never = sending => never,
        }
    }

    async fn send(&self, mut stdin: DuplexStream) {
        loop {
            let mut bytes = Vec::with_capacity(STREAM_BUFFER_BYTES);
            let Ok(1..) = stdin.read_buf(&mut bytes).await else { break };
            let Ok(true) = self.ask::<bool>(StreamRequest::Write(Raw(bytes))).await else { break };
        }
        _ = self.ask::<()>(StreamRequest::EndInput).await;
    }

    async fn follow(&self, size: Option<watch::Receiver<TerminalSize>>) {
        let Some(mut size) = size else { return };
        while size.changed().await.is_ok() {
            let new_size = *size.borrow_and_update();
            _ = self.ask::<()>(StreamRequest::Resize(new_size)).await;
        }
    }

    async fn receive(&self, output: Output, mut reader: DuplexStream) -> Result<(), Error> {
        loop {
            let Raw(bytes) = self.ask(StreamRequest::Read(output)).await?;
            if bytes.is_empty() {
                return Ok(());
            }
            // An output that has been dropped must not hold the process up.
            _ = reader.write_all(&bytes).await;
        }
    }
}
