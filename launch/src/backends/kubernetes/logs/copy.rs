//! Copies in memory of the ends of logs, since a log goes with its pod or its node.
//!
//! Each line of a copy begins with its time, as the node gives it, or with `NOTE`.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::cursor::Piece;
use super::excerpt::to_millis;
use crate::rank::{Millis, RankId};
use crate::record::Run;

/// Begins a line that says where a copy has a gap. The rest completes "the log ...".
pub(super) const NOTE: &str = "podwright: the log ";
pub(super) const ENDS_EARLY: &str = "may end early: it could not be read to its end";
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
            let copy = Arc::new(LogCopy { limit, ..LogCopy::default() });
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
    has_gap: bool,
}

impl Contents {
    fn is_mid_line(&self) -> bool {
        self.text.back().is_some_and(|byte| *byte != b'\n')
    }

    fn add(&mut self, bytes: &[u8]) {
        self.text.extend(bytes);
        self.bytes_read += bytes.len();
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
                contents.add(format!("{:.9} ", piece.time).as_bytes());
            }
            contents.add(piece.text);
        }
        let excess = contents.text.len().saturating_sub(self.limit);
        contents.text.drain(..excess);
        contents.first_line.get_or_insert(first_line);
        contents.last_line = Some(last_line);
    }

    pub(super) fn note_gap(&self, message: &str) {
        let mut contents = self.contents.lock();
        let line_end = if contents.is_mid_line() { "\n" } else { "" };
        contents.add(format!("{line_end}{NOTE}{message}\n").as_bytes());
        contents.has_gap = true;
    }

    /// The time of its first line, once the log is long enough that it may be rotated.
    pub(super) fn start_of_long_log(&self) -> Option<Timestamp> {
        let contents = self.contents.lock();
        contents.first_line.filter(|_| contents.bytes_read >= LONG_LOG_BYTES || contents.has_gap)
    }

    pub(super) fn last_write(&self) -> Option<Millis> {
        self.contents.lock().last_line.map(to_millis)
    }

    pub(super) fn transcript(&self) -> Transcript {
        let contents = self.contents.lock();
        let text = Vec::from(contents.text.clone());
        Transcript { lacks_start: contents.bytes_read > text.len(), text }
    }
}
