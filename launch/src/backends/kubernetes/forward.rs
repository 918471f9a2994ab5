//! Carries one connection to a pod's port. The node makes it from inside the pod, so the server may be on loopback.
//!
//! kube's `Portforwarder` is not used. It drops the answer to a client that has closed only its sending side, and it
//! never pings.

use std::time::Duration;

use futures::{Sink, SinkExt, Stream, StreamExt};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio_tungstenite::tungstenite::{self, Message};
use tokio_util::sync::CancellationToken;

use super::api::Cluster;
use super::exec::{PING_EVERY, message};
use crate::error::Error;

const DATA: u8 = 0;
const ERROR: u8 = 1;
/// The protocol cannot tell the pod that the client has sent all, so the connection then ends after this much silence.
const LINGER: Duration = Duration::from_secs(15);

pub(super) async fn carry(cluster: &Cluster, pod: &str, port: u16, client: &mut TcpStream) -> Result<(), Error> {
    let connection = cluster.upgrade("pods/portforward", pod, |pods| pods.portforward(pod, &[port])).await?;
    let (sink, messages) = connection.into_stream().split();
    let (from_client, to_client) = client.split();
    let has_sent_all = CancellationToken::new();
    let sending = async {
        _ = send(from_client, sink).await;
        has_sent_all.cancel();
        std::future::pending().await
    };
    let complaint = tokio::select! {
        complaint = receive(messages, to_client, &has_sent_all) => complaint,
        never = sending => never,
    };
    match complaint {
        Some(cause) => {
            Err(Error::new(format!("cannot reach port {port}: {cause}"), "check that the rank listens there"))
        }
        None => Ok(()),
    }
}

async fn send(
    mut client: ReadHalf<'_>,
    mut sink: impl Sink<Message, Error = tungstenite::Error> + Unpin,
) -> tungstenite::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    loop {
        match tokio::time::timeout(PING_EVERY, client.read(&mut buffer)).await {
            Ok(Ok(0) | Err(_)) => return Ok(()),
            Ok(Ok(count)) => sink.send(message(DATA, &buffer[..count])).await?,
            Err(_) => sink.send(Message::Ping(Vec::new().into())).await?,
        }
    }
}

/// Returns the node's complaint, if it made one before the server had sent anything.
async fn receive(
    mut messages: impl Stream<Item = tungstenite::Result<Message>> + Unpin,
    mut client: WriteHalf<'_>,
    has_sent_all: &CancellationToken,
) -> Option<String> {
    // Each channel begins with the port's number.
    let mut has_begun = [false; 2];
    let mut has_answered = false;
    loop {
        let linger = async {
            has_sent_all.cancelled().await;
            tokio::time::sleep(LINGER).await;
        };
        let message = tokio::select! { message = messages.next() => message?.ok()?, () = linger => return None };
        let Message::Binary(bytes) = message else { continue };
        match bytes.split_first() {
            Some((&channel @ (DATA | ERROR), _)) if !has_begun[usize::from(channel)] => {
                has_begun[usize::from(channel)] = true;
            }
            Some((&DATA, data)) => {
                has_answered = true;
                client.write_all(data).await.ok()?;
            }
            Some((&ERROR, text)) => return (!has_answered).then(|| String::from_utf8_lossy(text).into_owned()),
            _ => {}
        }
    }
}
