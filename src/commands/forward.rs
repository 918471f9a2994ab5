//! Forwards a port on loopback to a rank. Each connection goes to whichever pod or process is that rank by then.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use podwright_engine::Failure;
use podwright_launch::{Backend, Delivery, RunRecord, capabilities};
use podwright_stages::Explain;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use super::exec::live_rank;
use super::find::find;
use crate::arguments::{ForwardFlags, Ports};
use crate::fatal::Fatal;
use crate::invocation::Invocation;
use crate::summary::Summary;

const READ_RECORD_EVERY: Duration = Duration::from_secs(2);
/// How long a connection is held while its rank starts.
const WAIT_FOR_RANK: Duration = Duration::from_secs(60);
const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// A browser that keeps trying must not fill the screen.
const WARN_EVERY: Duration = Duration::from_secs(10);

struct Target<'a> {
    backend: &'a dyn Backend,
    record: watch::Sender<RunRecord>,
    rank: usize,
    port: u16,
}

struct Listeners {
    ipv4: TcpListener,
    /// Some clients take `localhost` to mean this alone.
    ipv6: Option<TcpListener>,
    port: u16,
}

pub(super) async fn forward(invocation: &Invocation, flags: ForwardFlags, summary: &mut Summary) -> Result<(), Fatal> {
    let (backend, record) = find(invocation, &flags.name.run).await?;
    summary.describe_run(&record, &*backend);
    invocation.terminal.close();
    live_rank(&record, flags.rank)?;
    backend.check_forward().await.explained()?;
    let Ports { local, remote } = flags.ports;
    let subject = format!("port {remote} of rank {} ({})", flags.rank, record.run.gang().label(flags.rank));
    let shares_this_network = capabilities(record.run.gang().backend).delivery == Delivery::Files;
    let target = Target { backend: &*backend, record: watch::Sender::new(record), rank: flags.rank, port: remote };
    let announce = |line: String| {
        if invocation.json { invocation.terminal.progress(&line) } else { invocation.terminal.print(&(line + "\n")) }
    };
    if shares_this_network && local == remote {
        // Listening would take the port from the rank.
        announce(format!("127.0.0.1:{local} is {subject} already"));
        target.follow_run().await?;
    } else {
        let listeners = Listeners::bind(local).await?;
        announce(format!("127.0.0.1:{} is forwarded to {subject}", listeners.port));
        tokio::select! {
            ended = target.follow_run() => ended?,
            failure = target.serve(&listeners, invocation) => return Err(failure.into()),
        }
    }
    let record = target.record.borrow().clone();
    summary.describe_run(&record, &*backend);
    invocation.terminal.progress(&format!("run {} has ended", record.run.name));
    Ok(())
}

impl Listeners {
    async fn bind(port: u16) -> Result<Self, Failure> {
        let refused = |error: io::Error| {
            let hint = "choose another with LOCAL:PORT; 0:PORT takes any that is free";
            Failure::new(format!("cannot listen on 127.0.0.1:{port}: {error}"), hint)
        };
        let ipv4 = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await.map_err(refused)?;
        let port = ipv4.local_addr().map_err(refused)?.port();
        Ok(Self { ipv4, ipv6: TcpListener::bind((Ipv6Addr::LOCALHOST, port)).await.ok(), port })
    }

    async fn accept(&self) -> TcpStream {
        loop {
            let accepted = match &self.ipv6 {
                Some(ipv6) => {
                    tokio::select! { client = self.ipv4.accept() => client, client = ipv6.accept() => client }
                }
                None => self.ipv4.accept().await,
            };
            match accepted {
                Ok((client, _)) => return client,
                // As when there are too many open files, until some connections end.
                Err(_) => tokio::time::sleep(RETRY_PAUSE).await,
            }
        }
    }
}

impl Target<'_> {
    /// Keeps the record up to date, and returns when the run has ended.
    async fn follow_run(&self) -> Result<(), Failure> {
        let run = self.record.borrow().run.clone();
        while !self.record.borrow().status.is_finished() {
            tokio::time::sleep(READ_RECORD_EVERY).await;
            match self.backend.load(&run.name).await {
                Ok(Some(record)) if record.run.id == run.id => _ = self.record.send_replace(record),
                Ok(_) => break,
                Err(error) if error.is_transient() => {}
                Err(error) => return Err(error).explained(),
            }
        }
        Ok(())
    }

    /// Returns only when no connection can work.
    async fn serve(&self, listeners: &Listeners, invocation: &Invocation) -> Failure {
        let mut connections = FuturesUnordered::new();
        let mut warned_at: Option<Instant> = None;
        loop {
            tokio::select! {
                client = listeners.accept() => connections.push(self.carry(client)),
                Some(result) = connections.next() => match result {
                    Err(failure) if failure.is_misuse => return failure,
                    Err(failure) if warned_at.is_none_or(|time| time.elapsed() > WARN_EVERY) => {
                        warned_at = Some(Instant::now());
                        invocation.terminal.warning(&format!("{failure}; {}", failure.hint.as_deref().unwrap_or("")));
                    }
                    _ => {}
                },
            }
        }
    }

    async fn carry(&self, mut client: TcpStream) -> Result<(), Failure> {
        _ = client.set_nodelay(true);
        let began = Instant::now();
        loop {
            let RunRecord { run, status } = self.record.borrow().clone();
            match self.backend.forward(&run, status.rank_id(self.rank), self.port, &mut client).await {
                Err(error) if error.is_transient() && began.elapsed() < WAIT_FOR_RANK => {}
                result => return result.explained(),
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }
}
