//! The first process of a warm rank. It opens no port: `dev` starts a second process beside it, which joins a Unix socket.

mod connections;
mod mounts;
mod program;
mod tasks;
mod workspaces;

use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep_until};

use self::connections::{Caller, Incoming};
use self::program::Runner;
use self::workspaces::Workspaces;
use super::commands::{AGENT_TASK, COPY_TASK, ENTER_TASK, REVISION, STREAM_TASK};
use super::protocol::{Frame, Reply, Request, Welcome};
use crate::error::Error;
use crate::rank::Millis;

/// However short the idle time, `dev` gets this long to find a new rank.
const FIRST_CALL_WITHIN: Duration = Duration::from_secs(60);
const TERMINATED: i32 = 128 + libc::SIGTERM;

/// `None` if the task is none of a warm rank's. A task that succeeds ends the process.
pub(crate) fn run_task(words: &[OsString]) -> Option<Error> {
    let (task, arguments) = words.split_first()?;
    let result = match task.to_str()? {
        AGENT_TASK => run_agent(arguments),
        STREAM_TASK => tasks::stream(arguments),
        ENTER_TASK => tasks::enter(arguments),
        COPY_TASK => tasks::copy(arguments),
        _ => return None,
    };
    match result {
        Ok(exit_code) => std::process::exit(exit_code),
        Err(error) => Some(Error::new(format!("the agent of `dev` failed: {error}"), "")),
    }
}

fn run_agent(arguments: &[OsString]) -> io::Result<i32> {
    let other_release = || io::Error::other("it is of another release than the `podwright` that launched it");
    let [revision, root, idle_seconds, copies @ ..] = arguments else { return Err(other_release()) };
    if revision != REVISION {
        return Err(other_release());
    }
    let idle = Duration::from_secs(idle_seconds.to_string_lossy().parse().map_err(io::Error::other)?);
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let runner = Runner::new()?;
        let workspaces = Workspaces::new(Path::new(root), copies)?;
        Agent { runner, workspaces, caller: None, session: 0 }.serve(idle).await
    })
}

struct Agent {
    runner: Runner,
    workspaces: Workspaces,
    /// The connection that said hello last. Requests on any other are dropped.
    caller: Option<Caller>,
    session: Millis,
}

impl Agent {
    async fn serve(mut self, idle: Duration) -> io::Result<i32> {
        let mut sigterm = signal(SignalKind::terminate())?;
        let mut incoming = connections::listen()?;
        let mut deadline = Instant::now() + idle.max(FIRST_CALL_WITHIN);
        let exit_code = loop {
            tokio::select! {
                biased;
                _ = sigterm.recv() => break TERMINATED,
                Some(message) = incoming.recv() => {
                    if self.receive(message).await? {
                        deadline = Instant::now() + idle;
                    }
                }
                code = self.runner.exited() => {
                    self.runner.clean_up().await?;
                    self.reply(Reply::Exited { attempt: self.runner.attempt(), code }).await;
                }
                () = sleep_until(deadline) => break 0,
            }
        };
        self.runner.stop().await?;
        Ok(exit_code)
    }

    async fn reply(&self, reply: Reply) {
        if let Some(caller) = &self.caller {
            caller.send(reply).await;
        }
    }

    /// Returns whether the frame came from the `dev` that has this rank.
    async fn receive(&mut self, Incoming { caller, frame }: Incoming) -> io::Result<bool> {
        match frame {
            Frame::Message(Request::AskVariables) => caller.send(Reply::Variables(self.runner.variables())).await,
            Frame::Message(Request::Hello { session }) if session < self.session => caller.send(Reply::TakenOver).await,
            Frame::Message(Request::Hello { session }) => self.welcome(caller.clone(), session).await,
            _ if self.caller.as_ref() != Some(&caller) => {}
            Frame::Message(request) => self.obey(request).await?,
            Frame::Data(data) => self.workspaces.write(&data),
        }
        Ok(self.caller == Some(caller))
    }

    async fn welcome(&mut self, caller: Caller, session: Millis) {
        if let Some(old) = self.caller.take().filter(|_| session > self.session) {
            old.send_if_free(Reply::TakenOver);
        }
        self.session = session;
        self.workspaces.abandon_update();
        let welcome = Welcome {
            attempt: self.runner.attempt(),
            state: self.runner.state(),
            changes: self.workspaces.changes(),
            address: std::env::var("PODWRIGHT_POD_IP").ok(),
        };
        caller.send(Reply::Welcome(welcome)).await;
        self.runner.show_terminal_to(caller.clone());
        self.caller = Some(caller);
    }

    async fn obey(&mut self, request: Request) -> io::Result<()> {
        match request {
            Request::Stop => self.runner.stop().await?,
            Request::Remove { path, was_folder } => self.workspaces.remove(path, was_folder),
            Request::Put { path, item } => self.workspaces.put(path, item),
            Request::EndOfFile => self.workspaces.end_file(),
            Request::Commit => {
                let reply = self.workspaces.commit().map_or(Reply::Ready, Reply::Rejected);
                self.reply(reply).await;
            }
            Request::Define(program) => self.runner.define(program),
            Request::Start { attempt } => {
                self.runner.stop().await?;
                if let Some(code) = self.runner.start(attempt) {
                    self.reply(Reply::Exited { attempt, code }).await;
                }
            }
            Request::Input(bytes) => self.runner.type_in(bytes),
            Request::Resize { rows, columns } => self.runner.resize(rows, columns),
            Request::Hello { .. } | Request::Heartbeat | Request::AskVariables => {}
        }
        Ok(())
    }
}
