//! Carries one connection to a container's port, by the first way that this machine allows:
//!
//! 1. Root on Linux connects from inside the container's network.
//! 2. The image's Python relays it, which also works where the engine is rootless or in a virtual machine.
//! 3. The container's address is used, which does not reach a server on its loopback.

use std::process::Stdio;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::engine::ContainerEngine;
use super::exec;
use crate::backends::machine::ports::{carry, unreachable};
use crate::error::Error;
use crate::exec::{ExecRequest, not_running};
use crate::rank::RankId;
use crate::record::Run;

const RELAY: &str = include_str!("relay.py");
const CONNECTED: u8 = b'+';
const REFUSED: u8 = b'-';
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) async fn forward(run: &Run, id: RankId, port: u16, client: &mut TcpStream) -> Result<(), Error> {
    let format = "--format={{.State.Pid}} {{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}";
    let facts = ContainerEngine::of(run).run(&["container", "inspect", format, &run.instance_name(id)]).await;
    let Some((pid, address)) = facts.as_ref().ok().and_then(|facts| facts.split_once(' ')) else {
        return Err(not_running(run, id, "has no container"));
    };
    if let Some(server) = connect_inside(run, pid, port).await {
        return carry(client, server, port).await;
    }
    if let Some(result) = relay(run, id, port, client).await {
        return result;
    }
    let server = tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect((address, port))).await;
    carry(client, server.unwrap_or_else(|elapsed| Err(elapsed.into())), port).await.map_err(|error| Error {
        hint: "let the server listen on 0.0.0.0, or give the image a python3, which can reach any server".to_owned(),
        ..error
    })
}

/// `None` if this process may not enter that network.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
async fn connect_inside(run: &Run, pid: &str, port: u16) -> Option<std::io::Result<TcpStream>> {
    use std::os::fd::AsRawFd;

    let network = std::fs::File::open(format!("/proc/{pid}/ns/net")).ok()?;
    // An engine in a virtual machine names a process of that machine.
    let variables = std::fs::read(format!("/proc/{pid}/environ")).ok()?;
    let marker = format!("PODWRIGHT_RUN={}", run.name);
    variables.split(|byte| *byte == 0).find(|variable| *variable == marker.as_bytes())?;

    let (sender, connected) = tokio::sync::oneshot::channel();
    let connect = move || {
        // SAFETY: the call takes an open descriptor and a flag, and moves only this thread, which ends here.
        if unsafe { libc::setns(network.as_raw_fd(), libc::CLONE_NEWNET) } == 0 {
            _ = sender.send(std::net::TcpStream::connect(&crate::backends::machine::ports::loopback(port)[..]));
        }
    };
    std::thread::Builder::new().spawn(connect).ok()?;
    Some(connected.await.ok()?.and_then(|server| {
        server.set_nonblocking(true)?;
        TcpStream::from_std(server)
    }))
}

#[cfg(not(target_os = "linux"))]
async fn connect_inside(_run: &Run, _pid: &str, _port: u16) -> Option<std::io::Result<TcpStream>> {
    None
}

/// `None` if the image has no Python.
async fn relay(run: &Run, id: RankId, port: u16, client: &mut TcpStream) -> Option<Result<(), Error>> {
    let words = ["python3", "-I", "-S", "-c", RELAY, &port.to_string()].map(str::to_owned).to_vec();
    let mut command = tokio::process::Command::from(exec::command(run, id, &ExecRequest::new(words)));
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true);
    let mut child = command.spawn().ok()?;
    let (mut to_server, mut from_server) = (child.stdin.take()?, child.stdout.take()?);
    match from_server.read_u8().await.ok()? {
        CONNECTED => {}
        REFUSED => return Some(Err(unreachable(port, "the connection is refused"))),
        _ => return None,
    }
    let (mut from_client, mut to_client) = client.split();
    let sending = async move {
        _ = tokio::io::copy(&mut from_client, &mut to_server).await;
        drop(to_server);
        std::future::pending::<()>().await;
    };
    tokio::select! {
        _ = tokio::io::copy(&mut from_server, &mut to_client) => {}
        () = sending => {}
    }
    _ = to_client.shutdown().await;
    Some(Ok(()))
}
