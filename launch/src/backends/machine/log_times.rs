//! When a rank wrote its lines. The rank writes straight to its log, and its keeper notes beside it how the log grows.
//!
//! Each entry is the log's size and the time of its last change, as two little-endian numbers of 8 bytes.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::UNIX_EPOCH;

use crate::rank::Millis;

const EXTENSION: &str = "times";
const ENTRY_BYTES: u64 = 16;

/// The log had this size at this time.
#[derive(Clone, Copy)]
pub(crate) struct Growth {
    pub size: u64,
    pub time: Millis,
}

impl Growth {
    fn of(log: &File) -> io::Result<Self> {
        let metadata = log.metadata()?;
        let time = metadata.modified()?.duration_since(UNIX_EPOCH).unwrap_or_default();
        Ok(Self { size: metadata.len(), time: time.as_millis() as Millis })
    }
}

pub(crate) struct TimesWriter {
    times: File,
    size: u64,
    entries: u64,
}

impl TimesWriter {
    /// Before the log exists, so that no reader finds a log without its times.
    pub(crate) fn create(log_path: &Path) -> io::Result<Self> {
        Ok(Self { times: File::create(log_path.with_extension(EXTENSION))?, size: 0, entries: 0 })
    }

    /// If the disk is full, these lines get the time of a later entry.
    pub(crate) fn note(&mut self, log: &File) {
        let Ok(Growth { size, time }) = Growth::of(log) else { return };
        let entry = [size.to_le_bytes(), time.to_le_bytes()];
        if size > self.size && self.times.write_all_at(entry.as_flattened(), self.entries * ENTRY_BYTES).is_ok() {
            self.size = size;
            self.entries += 1;
        }
    }
}

pub(crate) struct TimesReader {
    times: File,
    next_entry: u64,
    latest: Millis,
}

impl TimesReader {
    /// Reads from this position of the log on. `None` for a log of release 0.1.0, which kept no times.
    pub(crate) fn open(log_path: &Path, position: u64) -> Option<Self> {
        let mut this = Self { times: File::open(log_path.with_extension(EXTENSION)).ok()?, next_entry: 0, latest: 0 };
        let mut end = this.times.metadata().ok()?.len() / ENTRY_BYTES;
        while this.next_entry < end {
            let middle = this.next_entry.midpoint(end);
            if this.entry(middle)?.size <= position {
                this.next_entry = middle + 1;
            } else {
                end = middle;
            }
        }
        Some(this)
    }

    fn entry(&self, number: u64) -> Option<Growth> {
        let mut entry = [[0; 8]; 2];
        self.times.read_exact_at(entry.as_flattened_mut(), number * ENTRY_BYTES).ok()?;
        Some(Growth { size: u64::from_le_bytes(entry[0]), time: u64::from_le_bytes(entry[1]) })
    }

    /// The first growth past a position that has been read. Past the last entry, that is the log as it is now.
    pub(crate) fn growth_past(&mut self, position: u64, log: &File) -> io::Result<Growth> {
        let growth = loop {
            match self.entry(self.next_entry) {
                Some(entry) if entry.size <= position => self.next_entry += 1,
                Some(entry) => break entry,
                None => break Growth { size: u64::MAX, ..Growth::of(log)? },
            }
        };
        self.latest = self.latest.max(growth.time);
        Ok(Growth { time: self.latest, ..growth })
    }
}
