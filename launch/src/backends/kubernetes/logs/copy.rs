//! Copies in memory of the ends of logs, since a log goes with its pod or its node.
//!
//! Each line of a copy begins with its time, as the node gives it, or is a note of a gap.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::cursor::{Piece, note_line, stamp};
use super::excerpt::to_millis;
use super::spool::Spool;
use crate::rank::{Millis, RankId};
use crate::record::Run;

const BYTES_FOR_A_GANG: usize = 64 << 20;
const MOST_BYTES_FOR_A_RANK: usize = 16 << 20;
/// A shorter log is far from the size at which a node rotates it.
const LONG_LOG_BYTES: usize = 1 << 18;

/// The copies that are in use, by pod. Through this, a command that both prints and supervises reads each log once.
#[derive(Clone, Default)]
pub(crate) struct LogCopies {
    copies: Arc<Mutex<HashMap<String, Weak<LogCopy>>>>,
}

impl LogCopies {
    pub(super) fn find(&self, pod: &str) -> Option<Arc<LogCopy>> {
        self.copies.lock().get(pod)?.upgrade()
    }

    pub(super) fn find_or_add(&self, run: &Run, id: RankId) -> Arc<LogCopy> {
        let mut copies = self.copies.lock();
        let entry = copies.entry(run.instance_name(id)).or_default();
        entry.upgrade().unwrap_or_else(|| {
            let limit = MOST_BYTES_FOR_A_RANK.min(BYTES_FOR_A_GANG / run.gang().ranks.len());
            let spool = run.gang().storage.as_ref().map(|_| Arc::new(Mutex::new(Spool::new(limit))));
            let contents = Mutex::new(Contents { spool, ..Contents::default() });
            let copy = Arc::new(LogCopy { limit, contents, ..LogCopy::default() });
            *entry = Arc::downgrade(&copy);
            copy
        })
    }
}

#[derive(Default)]
pub(super) struct LogCopy {
    limit: usize,
    contents: Mutex<Contents>,
    has_reader: AtomicBool,
    /// Cancelled when its reader has stopped.
    pub finished: CancellationToken,
}

#[derive(Default)]
struct Contents {
    text: VecDeque<u8>,
    bytes_read: usize,
    first_line: Option<Timestamp>,
    last_line: Option<Timestamp>,
    was_rotated: bool,
    ends_early: bool,
    /// With `storage`, all of the text goes here too.
    spool: Option<Arc<Mutex<Spool>>>,
}

impl Contents {
    fn is_mid_line(&self) -> bool {
        self.text.back().is_some_and(|byte| *byte != b'\n')
    }

    fn add(&mut self, bytes: &[u8]) {
        self.text.extend(bytes);
        self.bytes_read += bytes.len();
        if let Some(spool) = &self.spool {
            spool.lock().extend(bytes);
        }
    }

    fn begin_line(&mut self, time: Timestamp) {
        if let Some(spool) = &self.spool {
            spool.lock().begin_line(time);
        }
        self.add(stamp(time).as_bytes());
    }

    fn add_note(&mut self, message: &str) {
        if self.is_mid_line() {
            self.add(b"\n");
        }
        self.add(note_line(message).as_bytes());
    }
}

/// A log, or its end.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Transcript {
    pub text: Vec<u8>,
    pub lacks_start: bool,
}

impl LogCopy {
    /// True for the first caller only, who then fills it.
    pub(super) fn claim(&self) -> bool {
        !self.has_reader.swap(true, Ordering::Relaxed)
    }

    pub(super) fn push(&self, pieces: &[Piece], first_line: Timestamp, last_line: Timestamp) {
        let mut contents = self.contents.lock();
        for piece in pieces {
            if !contents.is_mid_line() {
                contents.begin_line(piece.time);
            }
            contents.add(piece.text);
        }
        let excess = contents.text.len().saturating_sub(self.limit);
        contents.text.drain(..excess);
        contents.first_line.get_or_insert(first_line);
        contents.last_line = Some(last_line);
    }

    pub(super) fn note_rotation(&self, message: &str) {
        let mut contents = self.contents.lock();
        contents.add_note(message);
        contents.was_rotated = true;
    }

    /// The volume gets no note of this, since another supervisor may write the rest there.
    pub(super) fn note_early_end(&self) {
        self.contents.lock().ends_early = true;
    }

    pub(super) fn spool(&self) -> Option<Arc<Mutex<Spool>>> {
        self.contents.lock().spool.clone()
    }

    /// Of a rotated log an earlier supervisor may have put the start on the volume, so the rest goes there too.
    pub(super) fn close_spool(&self, is_needed: bool) {
        let contents = self.contents.lock();
        if let Some(spool) = &contents.spool {
            spool.lock().close(is_needed || contents.was_rotated, !contents.ends_early);
        }
    }

    /// The time of its first line, once the log is long enough that it may be rotated.
    pub(super) fn start_of_long_log(&self) -> Option<Timestamp> {
        let contents = self.contents.lock();
        contents.first_line.filter(|_| contents.bytes_read >= LONG_LOG_BYTES || contents.was_rotated)
    }

    pub(super) fn last_write(&self) -> Option<Millis> {
        self.contents.lock().last_line.map(to_millis)
    }

    pub(super) fn transcript(&self) -> Transcript {
        let contents = self.contents.lock();
        let mut text = Vec::from(contents.text.clone());
        let lacks_start = contents.bytes_read > text.len();
        if contents.ends_early && !text.is_empty() {
            if contents.is_mid_line() {
                text.push(b'\n');
            }
            text.extend(note_line("may end early: it could not be read to its end").as_bytes());
        }
        Transcript { lacks_start, text }
    }
}
