//! Writes to stdout or stderr on a thread of its own, so that a reader who does not read (a pager) cannot keep the
//! command from supervising a run or from ending.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

/// A message is waited for this long. After that it stays in the queue, and the caller goes on.
const MESSAGE_WAIT: Duration = Duration::from_secs(1);
/// With more than this in the queue, a message is waited for like any other output.
const MOST_QUEUED_BYTES: usize = 1 << 20;
/// How long an interrupted command waits for the reader, in all.
const WAIT_AFTER_INTERRUPT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stream {
    Stdout,
    Stderr,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum WriteError {
    ReaderLeft,
    /// The command is interrupted, and has waited long enough.
    GaveUp,
}

pub(super) struct Output {
    stream: Stream,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    queue: VecDeque<Vec<u8>>,
    queued_bytes: usize,
    /// These two count texts since the start, so each text has a number to wait for.
    accepted: u64,
    written: u64,
    has_thread: bool,
    writing_since: Option<Instant>,
    interrupted_at: Option<Instant>,
    /// The time that finished writes have taken since the interrupt.
    waited: Duration,
    reader_left: bool,
}

impl State {
    /// The time spent on writing since the interrupt, with the write that is under way.
    fn waited_since_interrupt(&self) -> Option<Duration> {
        let interrupted_at = self.interrupted_at?;
        let current = self.writing_since.map_or(Duration::ZERO, |since| since.max(interrupted_at).elapsed());
        Some(self.waited + current)
    }

    fn has_given_up(&self) -> bool {
        self.waited_since_interrupt().is_some_and(|waited| waited >= WAIT_AFTER_INTERRUPT)
    }
}

impl Output {
    pub(super) fn new(stream: Stream) -> Arc<Self> {
        Arc::new(Self { stream, state: Mutex::default(), changed: Condvar::new() })
    }

    /// From now on, the wait for the reader is limited.
    pub(super) fn interrupt(&self) {
        self.state.lock().interrupted_at.get_or_insert_with(Instant::now);
        self.changed.notify_all();
    }

    /// Waits until the text is written, so a slow reader slows the source and nothing piles up.
    pub(super) fn write(self: &Arc<Self>, text: Vec<u8>) -> Result<(), WriteError> {
        let mut state = self.state.lock();
        if state.has_given_up() {
            return Err(WriteError::GaveUp);
        }
        let number = self.enqueue(&mut state, text);
        self.wait_for(&mut state, number)
    }

    /// For progress and warnings, whose caller may be supervising a run. Waits only briefly.
    pub(super) fn write_message(self: &Arc<Self>, text: Vec<u8>) {
        let mut state = self.state.lock();
        let number = self.enqueue(&mut state, text);
        if state.queued_bytes > MOST_QUEUED_BYTES {
            _ = self.wait_for(&mut state, number);
        }
        let deadline = state.writing_since.unwrap_or_else(Instant::now) + MESSAGE_WAIT;
        self.changed.wait_while_until(&mut state, |state| state.written < number, deadline);
    }

    /// Waits for the messages that are still in the queue.
    pub(super) fn flush(&self) {
        let mut state = self.state.lock();
        let number = state.accepted;
        _ = self.wait_for(&mut state, number);
    }

    fn enqueue(self: &Arc<Self>, state: &mut State, text: Vec<u8>) -> u64 {
        state.accepted += 1;
        if !state.has_thread {
            let output = Arc::clone(self);
            state.has_thread = std::thread::Builder::new().spawn(move || output.write_queue()).is_ok();
        }
        if state.has_thread {
            state.queued_bytes += text.len();
            state.queue.push_back(text);
            self.changed.notify_all();
        } else {
            // The error that says that no thread can be started must still be printed.
            state.reader_left |= self.write_now(&text).is_err();
            state.written += 1;
        }
        state.accepted
    }

    fn wait_for(&self, state: &mut MutexGuard<State>, number: u64) -> Result<(), WriteError> {
        while state.written < number {
            match state.waited_since_interrupt() {
                None => self.changed.wait(state),
                Some(waited) if waited >= WAIT_AFTER_INTERRUPT => return Err(WriteError::GaveUp),
                Some(waited) => _ = self.changed.wait_for(state, WAIT_AFTER_INTERRUPT - waited),
            }
        }
        if state.reader_left { Err(WriteError::ReaderLeft) } else { Ok(()) }
    }

    fn write_queue(&self) {
        let mut state = self.state.lock();
        loop {
            let Some(text) = state.queue.pop_front() else {
                self.changed.wait(&mut state);
                continue;
            };
            state.writing_since = Some(Instant::now());
            let result = MutexGuard::unlocked(&mut state, || self.write_now(&text));
            state.waited = state.waited_since_interrupt().unwrap_or_default();
            state.writing_since = None;
            state.reader_left |= result.is_err();
            state.queued_bytes -= text.len();
            state.written += 1;
            self.changed.notify_all();
        }
    }

    fn write_now(&self, text: &[u8]) -> io::Result<()> {
        match self.stream {
            Stream::Stderr => io::stderr().write_all(text),
            Stream::Stdout => {
                let mut stdout = io::stdout().lock();
                stdout.write_all(text)?;
                stdout.flush()
            }
        }
    }
}
