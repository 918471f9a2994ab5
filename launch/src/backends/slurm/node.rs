//! The step beside a node's ranks through which one caller reaches them all. It ends with that caller.

use std::sync::Arc;

use futures::FutureExt;
use tokio::net::TcpStream;
use tokio::sync::watch;

use super::protocol::{Access, Answer, GREETING, NodeRequest, RankProcess, StreamId, Terminal, pack};
use super::streams::Streams;
use super::{channel, entrance};
use crate::backends::machine::{exec, ports};
use crate::error::Error;
use crate::exec::ExecSession;
use crate::processes::kill_own_children;

pub(super) async fn serve() -> Result<(), Error> {
    // Daemons that a command leaves behind become this process's children.
    #[cfg(target_os = "linux")]
    let _ = rustix::process::set_child_subreaper(Some(rustix::process::getpid()));
    let streams = Arc::new(Streams::default());
    let result = channel::serve(GREETING, |request| answer(Arc::clone(&streams), request)).await;
    kill_own_children();
    result
}

async fn answer(streams: Arc<Streams>, request: NodeRequest) -> Answer {
    match request {
        NodeRequest::Ping => {}
        NodeRequest::Open { stream, access: Access::Port(port), .. } => {
            streams.insert(stream, connect(port).await?, None);
        }
        NodeRequest::Open { stream, rank, access: Access::Command { words, terminal } } => {
            run(&streams, stream, rank, &words, terminal).await?;
        }
        NodeRequest::Stream { stream, request } => return streams.answer(stream, request).await,
    }
    Ok(pack(&()))
}

async fn run(
    streams: &Streams,
    stream: StreamId,
    rank: RankProcess,
    words: &[String],
    terminal: Option<Terminal>,
) -> Result<(), Error> {
    let mut command = entrance::command(&rank, words).await?;
    let mut size = None;
    if let Some(terminal) = terminal {
        command.envs(terminal.name.map(|name| ("TERM", name)));
        size = Some(watch::Sender::new(terminal.size));
    }
    let session =
        exec::start(command, size.as_ref().map(watch::Sender::subscribe), move || entrance::is_running(&rank));
    streams.insert(stream, session, size);
    Ok(())
}

/// A rank has its node's network.
async fn connect(port: u16) -> Result<ExecSession, Error> {
    let server = TcpStream::connect(&ports::loopback(port)[..]).await;
    let server = server.map_err(|error| ports::unreachable(port, error))?;
    _ = server.set_nodelay(true);
    let (from_server, to_server) = server.into_split();
    Ok(ExecSession {
        stdin: Box::new(to_server),
        stdout: Box::new(from_server),
        stderr: Box::new(tokio::io::empty()),
        exit: std::future::ready(Ok(0)).boxed(),
    })
}
