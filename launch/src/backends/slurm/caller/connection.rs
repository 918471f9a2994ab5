//! Carries requests to the server, many at once. A connection that is cut is made again by the next request.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use tokio::sync::Mutex;

use super::ssh::{Session, Ssh};
use crate::backends::slurm::channel::Channel;
use crate::backends::slurm::login::Server;
use crate::backends::slurm::protocol::{Answer, PING_EVERY, Raw, Request, RunRequest, unpack};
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
    calls: Arc<Channel<Request>>,
    outage: Option<Outage>,
}

struct Outage {
    error: Error,
    pause: Duration,
    tried_at: Instant,
}

/// The way to the server that answers now. Once cut, it stays so.
pub(super) enum Line {
    Direct(Connection),
    Ssh { remote: Arc<Remote>, calls: Arc<Channel<Request>> },
}

impl Line {
    pub(super) async fn call<T: DeserializeOwned>(&self, request: Request) -> Result<T, Error> {
        match self {
            Self::Direct(connection) => connection.call(request).await,
            Self::Ssh { remote, calls } => unpack(&calls.call(Arc::new(request)).await.ok_or_else(|| remote.cut())??.0),
        }
    }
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

    pub(super) async fn line(&self) -> Result<Line, Error> {
        Ok(match self {
            Self::Direct(_) => Line::Direct(self.clone()),
            Self::Ssh(remote) => Line::Ssh { remote: Arc::clone(remote), calls: remote.calls().await? },
        })
    }

    pub(super) async fn call_about<T: DeserializeOwned>(&self, run: &Run, request: RunRequest) -> Result<T, Error> {
        self.call(Request::Run { name: run.name.clone(), id: run.id.clone(), request }).await
    }
}

impl Remote {
    /// Tries twice, since Ctrl-C also ends ssh, and a run must then be cancelled.
    async fn call(&self, request: Arc<Request>) -> Answer {
        for _ in 0..2 {
            if let Some(answer) = self.calls().await?.call(Arc::clone(&request)).await {
                return answer;
            }
        }
        Err(self.cut())
    }

    fn cut(&self) -> Error {
        Error::transient(format!("the connection to {} was cut", self.ssh.host()), "run the command again")
    }

    async fn calls(&self) -> Result<Arc<Channel<Request>>, Error> {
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
        Ok(Arc::clone(&link.calls))
    }
}

async fn keep_alive(remote: Weak<Remote>) {
    loop {
        tokio::time::sleep(PING_EVERY).await;
        let Some(remote) = remote.upgrade() else { return };
        drop(remote.link.lock().await.calls.call(Arc::new(Request::Ping)));
    }
}

fn carry(Session { child, input, output, .. }: Session) -> Arc<Channel<Request>> {
    Channel::open(child, input, output)
}
