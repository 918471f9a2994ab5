//! The part of a rank's log that has yet to reach the volume, in compressed segments.
//!
//! Its size is bounded: while the volume cannot be written, new segments are dropped, and the next says so.

use std::collections::VecDeque;
use std::sync::Arc;

use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::cursor::{note_line, stamp};
use crate::backends::kubernetes::record::compress;

const LARGEST_SEGMENT: usize = 1 << 20;
/// Well below the size at which a node rotates a log, so a new supervisor finds in the pod what this one has not written.
const DUE_BYTES: usize = 4 << 20;
/// Ends the name of a log's last segment.
const LAST: &str = "-last.gz";

/// A file of stamped lines. Names sort by time. Two supervisors' segments may overlap.
pub(super) struct Segment {
    pub name: String,
    pub packed: Vec<u8>,
    unpacked_bytes: usize,
}

pub(super) fn is_last_segment(name: &str) -> bool {
    name.ends_with(LAST)
}

#[derive(Default)]
pub(super) struct Spool {
    /// For the compressed segments together.
    limit: usize,
    open: Vec<u8>,
    first_line: Option<Timestamp>,
    latest_line: Timestamp,
    sealed: VecDeque<Arc<Segment>>,
    /// Whether the volume has a part of this log, or is about to.
    is_begun: bool,
    is_closed: bool,
}

impl Spool {
    pub(super) fn new(limit: usize) -> Self {
        Self { limit, ..Self::default() }
    }

    fn segment_bytes(&self) -> usize {
        LARGEST_SEGMENT.min(self.limit / 2)
    }

    /// Lines that share a time stay in one segment, since a reader tells overlaps by time.
    pub(super) fn begin_line(&mut self, time: Timestamp) {
        if self.open.len() >= self.segment_bytes() && time > self.latest_line {
            self.seal_or_drop();
        }
        self.first_line.get_or_insert(time);
        self.latest_line = self.latest_line.max(time);
    }

    pub(super) fn extend(&mut self, bytes: &[u8]) {
        if self.is_closed {
            return;
        }
        // A progress bar may be one endless line. Its rest becomes a line of its own, a moment later.
        if self.open.len() >= 2 * self.segment_bytes() {
            let is_mid_line = !self.open.ends_with(b"\n");
            if is_mid_line {
                self.open.push(b'\n');
            }
            self.seal_or_drop();
            self.latest_line += SignedDuration::from_nanos(1);
            self.first_line = Some(self.latest_line);
            if is_mid_line {
                self.open.extend(stamp(self.latest_line).as_bytes());
            }
        }
        self.open.extend(bytes);
    }

    fn packed_bytes(&self) -> usize {
        self.sealed.iter().map(|segment| segment.packed.len()).sum()
    }

    fn seal_or_drop(&mut self) {
        if self.packed_bytes() < self.limit {
            return self.seal(".gz");
        }
        let until = self.latest_line;
        self.open = note_line(&format!("has a gap up to {until:.0}: it could not be written to the volume")).into();
        self.first_line = None;
    }

    fn seal(&mut self, ending: &str) {
        let text = std::mem::take(&mut self.open);
        let first = self.first_line.take().unwrap_or(self.latest_line);
        let packed = compress(&text).0;
        let name = format!("{:020}-{}{ending}", first.as_nanosecond(), packed.len());
        self.sealed.push_back(Arc::new(Segment { name, packed, unpacked_bytes: text.len() }));
    }

    /// Takes no more. A log of which nothing has been due is forgotten, unless it `is_needed`.
    pub(super) fn close(&mut self, is_needed: bool, is_complete: bool) {
        if self.is_closed {
            return;
        }
        if !(is_needed || self.is_begun || self.is_due()) {
            *self = Self::default();
        } else if !self.open.is_empty() {
            self.seal(if is_complete { LAST } else { ".gz" });
        }
        self.is_closed = true;
    }

    pub(super) fn is_due(&self) -> bool {
        let unpacked_bytes: usize = self.sealed.iter().map(|segment| segment.unpacked_bytes).sum();
        !self.sealed.is_empty()
            && (self.is_closed || unpacked_bytes >= DUE_BYTES || self.packed_bytes() >= self.limit / 2)
    }

    pub(super) fn is_done(&self) -> bool {
        self.is_closed && self.sealed.is_empty()
    }

    /// Each stays here until it is known to be written.
    pub(super) fn segments_to_write(&mut self) -> Vec<Arc<Segment>> {
        self.is_begun |= !self.sealed.is_empty();
        self.sealed.iter().cloned().collect()
    }

    pub(super) fn note_written(&mut self, written: &Arc<Segment>) {
        self.sealed.retain(|segment| !Arc::ptr_eq(segment, written));
    }
}
