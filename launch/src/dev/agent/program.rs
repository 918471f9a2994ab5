//! Starts and stops the rank's program. Orphans become this process's children, so when it has none, nothing is left.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pty_process::Size;
use pty_process::blocking::Pty;
use rustix::process::{Pid, Signal, WaitOptions, kill_process_group};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;

use super::connections::Caller;
use crate::dev::protocol::{Program, ProgramState, Reply};
use crate::exec::{NOT_FOUND, NOT_RUNNABLE};
use crate::processes::{kill_own_children, terminate};

/// The end of a process that is not this one's child sends no signal.
const LOOK_EVERY: Duration = Duration::from_millis(10);
const KILLED_WITHIN: Duration = Duration::from_secs(60);

pub(super) struct Runner {
    program: Program,
    attempt: u32,
    state: ProgramState,
    /// The program's first process, until all that it started are gone.
    first: Option<Pid>,
    sigchld: tokio::signal::unix::Signal,
    terminal: Option<Terminal>,
    size: Size,
    viewer: Arc<Mutex<Option<Caller>>>,
}

struct Terminal {
    pty: Arc<Pty>,
    input: mpsc::Sender<Vec<u8>>,
}

impl Runner {
    pub(super) fn new() -> io::Result<Self> {
        #[cfg(target_os = "linux")]
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        Ok(Self {
            program: Program::default(),
            attempt: 0,
            state: ProgramState::Stopped,
            first: None,
            sigchld: signal(SignalKind::child())?,
            terminal: None,
            size: Size::new(24, 80),
            viewer: Arc::default(),
        })
    }

    pub(super) fn attempt(&self) -> u32 {
        self.attempt
    }

    pub(super) fn state(&self) -> ProgramState {
        self.state
    }

    pub(super) fn define(&mut self, program: Program) {
        self.program = program;
    }

    /// Those that the program has on top of the agent's.
    pub(super) fn variables(&self) -> BTreeMap<String, String> {
        let mut variables = self.program.variables.clone();
        variables.insert("PODWRIGHT_ATTEMPT".to_owned(), self.attempt.to_string());
        variables
    }

    /// Returns an exit code if the program cannot be started.
    pub(super) fn start(&mut self, attempt: u32) -> Option<i32> {
        self.attempt = attempt;
        match self.spawn() {
            Ok(child) => {
                self.first = Some(Pid::from_child(&child));
                self.state = ProgramState::Running;
                None
            }
            Err(error) => {
                let name = self.program.command.first().map_or("", String::as_str);
                let message = format!("podwright: cannot run {name:?}: {error}\n");
                _ = io::stderr().write_all(message.as_bytes());
                if let Some(viewer) = self.viewer.lock().as_ref().filter(|_| self.program.has_terminal) {
                    viewer.send_if_free(Reply::Output(message.into_bytes()));
                }
                let code = if error.kind() == io::ErrorKind::NotFound { NOT_FOUND } else { NOT_RUNNABLE };
                self.state = ProgramState::Exited(code);
                Some(code)
            }
        }
    }

    fn spawn(&mut self) -> io::Result<Child> {
        let no_command = || io::Error::new(io::ErrorKind::NotFound, "neither the role nor its image has a command");
        let (name, arguments) = self.program.command.split_first().ok_or_else(no_command)?;
        let mut command = Command::new(name);
        command.args(arguments).envs(self.variables());
        if !self.program.has_terminal {
            return command.stdin(Stdio::null()).process_group(0).spawn();
        }
        let (pty, program_end) = pty_process::blocking::open().map_err(io::Error::other)?;
        _ = pty.resize(self.size);
        let child = pty_process::blocking::Command::from(command).spawn(program_end).map_err(|error| match error {
            pty_process::Error::Io(error) => error,
            other => io::Error::other(other),
        })?;
        self.terminal = Some(Terminal::serve(pty, Arc::clone(&self.viewer)));
        Ok(child)
    }

    /// Collects the children that have ended. Returns whether any is left.
    fn reap(&mut self) -> bool {
        loop {
            match rustix::process::wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if Some(pid) == self.first => {
                    let by_signal = || 128 + status.terminating_signal().unwrap_or(0);
                    self.state = ProgramState::Exited(status.exit_status().unwrap_or_else(by_signal));
                }
                Ok(Some(_)) => {}
                Ok(None) => return true,
                Err(_) => return false,
            }
        }
    }

    /// Waits for the program to end by itself. Call `clean_up` next.
    pub(super) async fn exited(&mut self) -> i32 {
        loop {
            self.reap();
            if let (Some(_), ProgramState::Exited(code)) = (self.first, self.state) {
                return code;
            }
            self.sigchld.recv().await;
        }
    }

    pub(super) async fn stop(&mut self) -> io::Result<()> {
        if let Some(first) = self.first {
            let terminating = terminate(first.as_raw_pid() as u32);
            if terminating.is_none() {
                _ = kill_process_group(first, Signal::TERM);
            }
            let grace = Duration::from_secs(self.program.stop_grace_seconds);
            let began = Instant::now();
            // A launcher may end at once, while the program that it ran is saving its work.
            while self.reap()
                && began.elapsed() < grace
                && (self.state == ProgramState::Running || terminating.as_ref().is_some_and(|it| !it.is_finished()))
            {
                _ = timeout(LOOK_EVERY, self.sigchld.recv()).await;
            }
            self.clean_up().await?;
            self.state = ProgramState::Stopped;
        }
        Ok(())
    }

    /// Kills what the program has left behind.
    pub(super) async fn clean_up(&mut self) -> io::Result<()> {
        let Some(first) = self.first else { return Ok(()) };
        _ = kill_process_group(first, Signal::KILL);
        let began = Instant::now();
        while self.reap() {
            if began.elapsed() > KILLED_WITHIN {
                return Err(io::Error::other("a process of the last attempt does not end, even after SIGKILL"));
            }
            kill_own_children();
            _ = timeout(LOOK_EVERY, self.sigchld.recv()).await;
        }
        self.first = None;
        self.terminal = None;
        Ok(())
    }

    pub(super) fn show_terminal_to(&self, viewer: Caller) {
        *self.viewer.lock() = Some(viewer);
    }

    pub(super) fn type_in(&self, bytes: Vec<u8>) {
        if let Some(terminal) = &self.terminal {
            _ = terminal.input.send(bytes);
        }
    }

    pub(super) fn resize(&mut self, rows: u16, columns: u16) {
        self.size = Size::new(rows, columns);
        if let Some(terminal) = &self.terminal {
            _ = terminal.pty.resize(self.size);
        }
    }
}

impl Terminal {
    /// The output goes to the rank's log as well as to the viewer.
    fn serve(pty: Pty, viewer: Arc<Mutex<Option<Caller>>>) -> Self {
        let pty = Arc::new(pty);
        let (reader, writer) = (Arc::clone(&pty), Arc::clone(&pty));
        std::thread::spawn(move || {
            let mut buffer = [0; 1 << 13];
            while let Ok(count @ 1..) = (&*reader).read(&mut buffer) {
                _ = io::stderr().write_all(&buffer[..count]);
                let current = viewer.lock().clone();
                if let Some(viewer) = current {
                    viewer.send_from_thread(Reply::Output(buffer[..count].to_vec()));
                }
            }
        });
        let (input, typed) = mpsc::channel::<Vec<u8>>();
        std::thread::spawn(move || typed.iter().try_for_each(|bytes| (&*writer).write_all(&bytes)));
        Self { pty, input }
    }
}
