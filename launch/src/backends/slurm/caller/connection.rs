//! Carries requests to the server, many at once. A connection that is cut is made again by the next request.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use serde::de::DeserializeOwned;
use tokio::sync::{Mutex, mpsc, oneshot};
use tokio_util::codec::{FramedRead, FramedWrite};

use super::ssh::{Session, Ssh};
use crate::backends::slurm::login::Server;
use crate::backends::slurm::protocol::{Answer, Numbered, PING_EVERY, Raw, Request, RunRequest, codec, pack, unpack};
use crate::backends::slurm::root::Root;
use crate::error::Error;
use crate::record::Run;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
/// A login node may ban an address that keeps trying.
const LONGEST_PAUSE: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub(super) enum Connection {
    /// On the cluster itself.
    Direct(Arc<Server>),
    Ssh(Arc<Remote>),
}

pub(super) struct Remote {
    ssh: Ssh,
    link: Mutex<Link>,
}

struct Link {
    calls: mpsc::UnboundedSender<Call>,
    outage: Option<Outage>,
}

struct Outage {
    error: Error,
    pause: Duration,
    tried_at: Instant,
}

struct Call {
    request: Arc<Request>,
    answer: oneshot::Sender<Answer>,
}

impl Connection {
    /// Also returns the root's whole path.
    pub(super) async fn through(ssh: Ssh) -> Result<(Self, Root), Error> {
        // Nothing shows yet that waiting would help.
        let session = ssh.start_server().await.map_err(|error| match error.is_transient() {
            true => Error::new(error.message, error.hint),
            false => error,
        })?;
        let root = session.root.clone();
        let remote = Arc::new(Remote { ssh, link: Mutex::new(Link { calls: carry(session), outage: None }) });
        tokio::spawn(keep_alive(Arc::downgrade(&remote)));
        Ok((Self::Ssh(remote), root))
    }

    /// `T` is what the request says that it is answered with.
    pub(super) async fn call<T: DeserializeOwned>(&self, request: Request) -> Result<T, Error> {
        let Raw(answer) = match self {
            // A task of its own, so that a caller that loses interest interrupts no `sbatch`.
            Self::Direct(server) => {
                let answered = tokio::spawn(Arc::clone(server).answer(request)).await;
                answered.map_err(|error| Error::new(error.to_string(), "report this"))??
            }
            Self::Ssh(remote) => remote.call(Arc::new(request)).await?,
        };
        unpack(&answer)
    }

    pub(super) async fn call_about<T: DeserializeOwned>(&self, run: &Run, request: RunRequest) -> Result<T, Error> {
        self.call(Request::Run { name: run.name.clone(), id: run.id.clone(), request }).await
    }
}

impl Remote {
    /// Tries twice, since Ctrl-C also ends ssh, and a run must then be cancelled.
    async fn call(&self, request: Arc<Request>) -> Answer {
        for _ in 0..2 {
            let (answer, answered) = oneshot::channel();
            _ = self.calls().await?.send(Call { request: Arc::clone(&request), answer });
            if let Ok(answer) = answered.await {
                return answer;
            }
        }
        Err(Error::transient(format!("the connection to {} was cut", self.ssh.host()), "run the command again"))
    }

    async fn calls(&self) -> Result<mpsc::UnboundedSender<Call>, Error> {
        let mut link = self.link.lock().await;
        if link.calls.is_closed() {
            if let Some(outage) = link.outage.as_ref().filter(|outage| outage.tried_at.elapsed() < outage.pause) {
                return Err(outage.error.clone());
            }
            match self.ssh.start_server().await {
                Ok(session) => *link = Link { calls: carry(session), outage: None },
                Err(error) => {
                    let pause = link.outage.as_ref().map_or(FIRST_PAUSE, |outage| LONGEST_PAUSE.min(outage.pause * 2));
                    link.outage = Some(Outage { error: error.clone(), pause, tried_at: Instant::now() });
                    return Err(error);
                }
            }
        }
        Ok(link.calls.clone())
    }
}

async fn keep_alive(remote: Weak<Remote>) {
    loop {
        tokio::time::sleep(PING_EVERY).await;
        let Some(remote) = remote.upgrade() else { return };
        _ = remote
            .link
            .lock()
            .await
            .calls
            .send(Call { request: Arc::new(Request::Ping), answer: oneshot::channel().0 });
    }
}

/// The sender is closed once the session has ended, and the calls that have no answer are dropped after that.
fn carry(Session { child, input, output, .. }: Session) -> mpsc::UnboundedSender<Call> {
    let (sender, mut calls) = mpsc::unbounded_channel::<Call>();
    tokio::spawn(async move {
        let _ssh = child;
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
        }
        calls.close();
    });
    sender
}
