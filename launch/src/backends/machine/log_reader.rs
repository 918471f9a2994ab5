//! Reads and follows a rank's log file.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use tokio_util::sync::CancellationToken;

use super::log_times::TimesReader;
use crate::observer::LineBuffer;
use crate::rank::{LastWrite, Millis};

const BUFFER_BYTES: usize = 1 << 16;

/// Follows the log until `ended` is cancelled.
pub(super) async fn read(
    path: &Path,
    poll_interval: Duration,
    ended: &CancellationToken,
    lines: &mut LineBuffer,
) -> io::Result<()> {
    let file = File::open(path)?;
    let size_at_start = file.metadata()?.len();
    let mut position = match lines.tail() {
        Some(count) => start_of_last_lines(&file, size_at_start, count)?,
        None => 0,
    };
    let mut times = None;
    if lines.view().timestamps {
        times = TimesReader::open(path, position);
        if times.is_none() {
            lines.warn("has no times: an older Podwright wrote it");
        }
    }
    let mut buffer = vec![0; BUFFER_BYTES];
    // Fixed once the rank has ended or the caller has seen enough, so that a flood cannot keep this going.
    let mut end = None;
    while end.is_none_or(|end| position < end) {
        if end.is_none() && ended.is_cancelled() {
            end = Some(file.metadata()?.len());
        }
        if end.is_none() && position >= size_at_start {
            lines.catch_up().await;
        }
        let count = file.read_at(&mut buffer, position)?;
        let mut unread = &buffer[..count];
        while !unread.is_empty() {
            let growth = times.as_mut().map(|times| times.growth_past(position, &file)).transpose()?;
            let length = growth.map_or(u64::MAX, |growth| growth.size - position).min(unread.len() as u64);
            let (text, rest) = unread.split_at(length as usize);
            lines.add(growth.map(|growth| growth.time), text);
            position += length;
            unread = rest;
        }
        if count > 0 {
            lines.pass_on().await;
        } else if end.is_some() {
            break;
        } else {
            ended.run_until_cancelled(tokio::time::sleep(poll_interval)).await;
        }
    }
    Ok(())
}

/// The end of the log, or nothing if it cannot be read.
pub(crate) fn tail(path: &Path) -> Vec<u8> {
    const TAIL_BYTES: i64 = 1 << 18;
    let mut tail = Vec::new();
    if let Ok(mut file) = File::open(path) {
        // This fails for a shorter log, which is then read from its start.
        _ = file.seek(SeekFrom::End(-TAIL_BYTES));
        _ = file.take(TAIL_BYTES as u64).read_to_end(&mut tail);
    }
    tail
}

pub(crate) fn last_write(path: &Path) -> Option<LastWrite> {
    // Opening the file makes a network file system look at it afresh.
    let log = File::open(path).ok()?.metadata().ok()?;
    let at = log.modified().ok()?.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_millis() as Millis;
    Some(if log.len() == 0 { LastWrite::NoLine { started: at } } else { LastWrite::Line(at) })
}

/// The start of a line that at least `count` whole lines follow, or of the log.
pub(crate) fn start_of_last_lines(file: &File, size: u64, count: usize) -> io::Result<u64> {
    let mut buffer = vec![0; BUFFER_BYTES];
    let mut line_ends = 0;
    let mut end = size;
    while end > 0 {
        let start = end.saturating_sub(BUFFER_BYTES as u64);
        let block = &mut buffer[..(end - start) as usize];
        file.read_exact_at(block, start)?;
        for (offset, _) in block.iter().enumerate().rev().filter(|(_, byte)| **byte == b'\n') {
            if line_ends == count {
                return Ok(start + offset as u64 + 1);
            }
            line_ends += 1;
        }
        end = start;
    }
    Ok(0)
}
