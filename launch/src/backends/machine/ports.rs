//! Connects to a server that a rank has on this machine.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use tokio::net::TcpStream;

use crate::error::Error;

pub(crate) fn loopback(port: u16) -> [SocketAddr; 2] {
    [(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()]
}

pub(crate) fn unreachable(port: u16, cause: impl std::fmt::Display) -> Error {
    Error::new(format!("cannot reach port {port}: {cause}"), "check that the rank listens there")
}

pub(crate) async fn carry(client: &mut TcpStream, server: io::Result<TcpStream>, port: u16) -> Result<(), Error> {
    let mut server = server.map_err(|error| unreachable(port, error))?;
    _ = server.set_nodelay(true);
    // Either side may end the connection as it likes.
    _ = tokio::io::copy_bidirectional(client, &mut server).await;
    Ok(())
}
