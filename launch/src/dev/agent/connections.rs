//! The agent's socket. Each connection sends heartbeats by itself, so a slow stop is not taken for a cut stream.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;

use futures::{SinkExt, StreamExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::codec::{FramedRead, FramedWrite};

use crate::dev::commands::FOLDER_VARIABLE;
use crate::dev::protocol::{Codec, Frame, HEARTBEAT, PATIENCE, Reply, Request};

const SOCKET: &str = "socket";
const REPLIES_QUEUED: usize = 64;

#[derive(Clone)]
pub(super) struct Caller(mpsc::Sender<Reply>);

pub(super) struct Incoming {
    pub caller: Caller,
    pub frame: Frame<Request>,
}

impl PartialEq for Caller {
    fn eq(&self, other: &Self) -> bool {
        self.0.same_channel(&other.0)
    }
}

/// A reply on a stream that is cut is lost. The next welcome says all that matters.
impl Caller {
    pub(super) async fn send(&self, reply: Reply) {
        _ = self.0.send(reply).await;
    }

    pub(super) fn send_if_free(&self, reply: Reply) {
        _ = self.0.try_send(reply);
    }

    pub(super) fn send_from_thread(&self, reply: Reply) {
        _ = self.0.blocking_send(reply);
    }
}

/// Calls `work` with the socket's name, in its folder: a socket's whole path may not be longer than about 100 bytes.
pub(super) fn at_socket<T>(work: impl FnOnce(&str) -> io::Result<T>) -> io::Result<T> {
    let folder = std::env::var_os(FOLDER_VARIABLE).ok_or_else(|| io::Error::other("it has no folder"))?;
    let working_dir = std::env::current_dir()?;
    fs::create_dir_all(&folder)?;
    std::env::set_current_dir(&folder)?;
    let result = work(SOCKET);
    std::env::set_current_dir(working_dir)?;
    result
}

pub(super) fn listen() -> io::Result<mpsc::Receiver<Incoming>> {
    let listener = at_socket(|name| {
        let listener = UnixListener::bind(name)?;
        fs::set_permissions(name, Permissions::from_mode(0o600))?;
        Ok(listener)
    })?;
    let (sender, receiver) = mpsc::channel(2);
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(serve(stream, sender.clone()));
        }
    });
    Ok(receiver)
}

async fn serve(stream: UnixStream, incoming: mpsc::Sender<Incoming>) {
    let (reader, writer) = stream.into_split();
    let (replies, mut to_send) = mpsc::channel(REPLIES_QUEUED);
    let caller = Caller(replies);
    let read = async {
        let mut frames = FramedRead::new(reader, Codec::<Request>::new());
        while let Ok(Some(Ok(frame))) = timeout(PATIENCE, frames.next()).await {
            _ = incoming.send(Incoming { caller: caller.clone(), frame }).await;
        }
    };
    let write = async {
        let mut frames = FramedWrite::new(writer, Codec::<Reply>::new());
        while let Some(reply) = timeout(HEARTBEAT, to_send.recv()).await.unwrap_or(Some(Reply::Heartbeat))
            && let Ok(Ok(())) = timeout(PATIENCE * 3, frames.send(Frame::Message(reply))).await
        {}
    };
    tokio::select! {
        () = read => {}
        () = write => {}
    }
}
