//! Runs a command in a pod, over the API server's WebSocket channels.
//!
//! kube's `AttachedProcess` is not used. It reads nothing while it sends, so a command such as `cat` blocks for ever on
//! a large input; it loses the exit code of a command that leaves input unread; and it pings only once a minute, which
//! is when load balancers cut a quiet stream.

use std::future;
use std::time::Duration;

use futures::{FutureExt, Sink, SinkExt, Stream, StreamExt};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Status;
use kube::api::AttachParams;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio::sync::watch;
use tokio_tungstenite::tungstenite::{self, Message};

use super::api::Cluster;
use super::objects::MAIN_CONTAINER;
use super::pod_facts::PodFacts;
use super::rank_status::blocker_and_detail;
use super::server_messages::exit_code_of_failed_start;
use crate::error::Error;
use crate::exec::{ExecRequest, ExecSession, TerminalSize, not_running};
use crate::rank::RankId;
use crate::record::Run;

const BUFFER_BYTES: usize = 256 << 10;
pub(super) const PING_EVERY: Duration = Duration::from_secs(15);

// The first byte of each message.
const STDIN: u8 = 0;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
const STATUS: u8 = 3;
const RESIZE: u8 = 4;
const CLOSE: u8 = 255;

/// The name of the rank's pod.
pub(super) async fn running_pod(cluster: &Cluster, run: &Run, id: RankId) -> Result<String, Error> {
    let name = run.instance_name(id);
    let api = cluster.api::<Pod>();
    let Some(pod) = cluster.call("read a Pod", || api.get_opt(&name)).await?.map(PodFacts::from) else {
        return Err(not_running(run, id, "has no pod"));
    };
    if pod.is_main_running() {
        return Ok(name);
    }
    if pod.has_main_run() || pod.has_final_phase() {
        return Err(not_running(run, id, "has ended"));
    }
    let (_, detail) = blocker_and_detail(&pod);
    let state = if detail.is_empty() { "has not started".to_owned() } else { format!("has not started: {detail}") };
    Err(not_running(run, id, &state))
}

/// Runs the command in the pod's `main` container.
pub(super) async fn start(cluster: &Cluster, pod: &str, request: ExecRequest) -> Result<ExecSession, Error> {
    let has_terminal = request.terminal.is_some();
    let params = AttachParams::default().container(MAIN_CONTAINER).stdin(true).stderr(!has_terminal).tty(has_terminal);
    let connection = cluster.upgrade("pods/exec", pod, |pods| pods.exec(pod, &request.command, &params)).await?;
    let can_close_stdin = connection.supports_stream_close();
    let (sink, messages) = connection.into_stream().split();
    let (stdin, input) = duplex(BUFFER_BYTES);
    let (stdout, stdout_writer) = duplex(BUFFER_BYTES);
    let (stderr, stderr_writer) = duplex(BUFFER_BYTES);
    let pod = pod.to_owned();
    let session = async move {
        let sending = async {
            // Sending fails once the command has ended, and its status may still be on the way.
            _ = send(sink, input, request.terminal, can_close_stdin).await;
            future::pending().await
        };
        tokio::select! {
            exit_code = receive(messages, stdout_writer, stderr_writer, &pod) => exit_code,
            never = sending => never,
        }
    };
    let (task, exit) = session.remote_handle();
    tokio::spawn(task);
    let exit = exit.boxed();
    Ok(ExecSession { stdin: Box::new(stdin), stdout: Box::new(stdout), stderr: Box::new(stderr), exit })
}

pub(super) fn message(channel: u8, bytes: &[u8]) -> Message {
    Message::binary([&[channel], bytes].concat())
}

async fn next_size(terminal: &mut Option<watch::Receiver<TerminalSize>>) -> TerminalSize {
    if let Some(size) = terminal
        && size.changed().await.is_ok()
    {
        return *size.borrow_and_update();
    }
    future::pending().await
}

async fn send(
    mut sink: impl Sink<Message, Error = tungstenite::Error> + Unpin,
    mut input: DuplexStream,
    mut terminal: Option<watch::Receiver<TerminalSize>>,
    can_close_stdin: bool,
) -> tungstenite::Result<()> {
    if let Some(size) = &mut terminal {
        size.mark_changed();
    }
    let mut buffer = vec![0; BUFFER_BYTES];
    let mut has_input = true;
    loop {
        let next = tokio::select! {
            biased;
            size = next_size(&mut terminal) => {
                message(RESIZE, json!({"Width": size.columns, "Height": size.rows}).to_string().as_bytes())
            }
            count = input.read(&mut buffer), if has_input => match count? {
                0 => {
                    has_input = false;
                    // Before Kubernetes 1.30, input ends only with the connection, which would lose the output.
                    if !can_close_stdin {
                        continue;
                    }
                    message(CLOSE, &[STDIN])
                }
                count => message(STDIN, &buffer[..count]),
            },
            () = tokio::time::sleep(PING_EVERY) => Message::Ping(Vec::new().into()),
        };
        sink.send(next).await?;
    }
}

async fn receive(
    mut messages: impl Stream<Item = tungstenite::Result<Message>> + Unpin,
    mut stdout: DuplexStream,
    mut stderr: DuplexStream,
    pod: &str,
) -> Result<i32, Error> {
    while let Some(Ok(message)) = messages.next().await {
        let Message::Binary(bytes) = message else { continue };
        // A write fails only if the caller has dropped that stream.
        match bytes.split_first() {
            Some((&STDOUT, output)) => _ = stdout.write_all(output).await,
            Some((&STDERR, output)) => _ = stderr.write_all(output).await,
            Some((&STATUS, status)) if !status.is_empty() => {
                let status: Status = serde_json::from_slice(status).unwrap_or_default();
                if let Some(exit_code) = exit_code(&status) {
                    return Ok(exit_code);
                }
                let reason = status.message.unwrap_or_default();
                let Some(exit_code) = exit_code_of_failed_start(&reason) else {
                    return Err(Error::transient(format!("cannot run a command in pod {pod}: {reason}"), "try again"));
                };
                _ = stderr.write_all(format!("{reason}\n").as_bytes()).await;
                return Ok(exit_code);
            }
            _ => {}
        }
    }
    Err(Error::transient(
        format!("the connection to pod {pod} was cut before the command ended"),
        "the command may still be running there, or may have ended with much of its input unread",
    ))
}

fn exit_code(status: &Status) -> Option<i32> {
    if status.status.as_deref() == Some("Success") {
        return Some(0);
    }
    let mut causes = status.details.as_ref()?.causes.iter().flatten();
    causes.find(|cause| cause.reason.as_deref() == Some("ExitCode"))?.message.as_ref()?.parse().ok()
}
