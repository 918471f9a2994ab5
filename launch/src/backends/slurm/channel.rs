//! Requests and their answers on a child's standard streams, many at once. One channel leads through ssh to the login
//! node, and others lead from there through `srun` to nodes.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin, ChildStdout};
use tokio::sync::{Mutex, mpsc, oneshot};
use tokio_util::codec::{FramedRead, FramedWrite};
use tokio_util::sync::CancellationToken;

use super::protocol::{Answer, Numbered, PING_EVERY, codec, pack, unpack};
use crate::error::Error;

/// Dropping it ends the child.
pub(super) struct Channel<R> {
    calls: mpsc::UnboundedSender<Call<R>>,
    cut: CancellationToken,
}

struct Call<R> {
    request: Arc<R>,
    answer: oneshot::Sender<Answer>,
}

impl<R: Serialize + Send + Sync + 'static> Channel<R> {
    /// For a child that has greeted.
    pub(super) fn open(child: Child, input: ChildStdin, output: BufReader<ChildStdout>) -> Arc<Self> {
        let (sender, mut calls) = mpsc::unbounded_channel::<Call<R>>();
        let cut = CancellationToken::new();
        let channel = Arc::new(Self { calls: sender, cut: cut.clone() });
        tokio::spawn(async move {
            let _child = child;
            let waiting = parking_lot::Mutex::new(HashMap::new());
            let send = async {
                let mut frames = FramedWrite::new(input, codec());
                let mut number = 0;
                while let Some(Call { request, answer }) = calls.recv().await {
                    number += 1;
                    waiting.lock().insert(number, answer);
                    if frames.send(Bytes::from(pack(&Numbered { number, message: &*request }).0)).await.is_err() {
                        return;
                    }
                }
            };
            let receive = async {
                let mut frames = FramedRead::new(output, codec());
                while let Some(Ok(frame)) = frames.next().await
                    && let Ok(Numbered::<Answer> { number, message }) = unpack(&frame)
                {
                    if let Some(answer) = waiting.lock().remove(&number) {
                        _ = answer.send(message);
                    }
                }
            };
            tokio::select! {
                () = send => {}
                () = receive => {}
                () = cut.cancelled() => {}
            }
            // Before the waiting calls are dropped, so that their callers find the channel closed.
            calls.close();
        });
        channel
    }

    /// The request is sent even if its answer is not waited for. `None` if the channel has closed before that came.
    pub(super) fn call(&self, request: Arc<R>) -> impl Future<Output = Option<Answer>> + use<R> {
        let (answer, answered) = oneshot::channel();
        _ = self.calls.send(Call { request, answer });
        async { answered.await.ok() }
    }

    pub(super) fn is_closed(&self) -> bool {
        self.calls.is_closed()
    }

    pub(super) fn close(&self) {
        self.cut.cancel();
    }
}

/// The child's end. It prints the greeting as a line, and answers until its input ends or falls silent.
pub(super) async fn serve<R, F>(greeting: &str, answer: impl Fn(R) -> F) -> Result<(), Error>
where
    R: DeserializeOwned,
    F: Future<Output = Answer> + Send + 'static,
{
    let mut output = tokio::io::stdout();
    if output.write_all(format!("\n{greeting}\n").as_bytes()).await.is_err() || output.flush().await.is_err() {
        return Ok(());
    }
    let answers = Arc::new(Mutex::new(FramedWrite::new(output, codec())));
    let mut requests = FramedRead::new(tokio::io::stdin(), codec());
    while let Ok(Some(Ok(frame))) = tokio::time::timeout(PING_EVERY * 5, requests.next()).await {
        let Numbered { number, message } = unpack(&frame)?;
        let (answering, answers) = (answer(message), Arc::clone(&answers));
        tokio::spawn(async move {
            let answer = Numbered { number, message: answering.await };
            _ = answers.lock().await.send(Bytes::from(pack(&answer).0)).await;
        });
    }
    Ok(())
}
