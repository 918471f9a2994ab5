//! Reads a piece of a rank's log. The caller knows where it is, so a cut connection loses and repeats nothing.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use super::snapshot::poll_pause;
use crate::backends::machine::log_reader::start_of_last_lines;
use crate::backends::machine::log_times::TimesReader;
use crate::backends::slurm::protocol::{LogPiece, LogStart, Raw};

const PIECE_BYTES: u64 = 1 << 20;
const LONGEST_WAIT: Duration = Duration::from_secs(5);

pub(super) async fn read(path: &Path, from: LogStart, with_times: bool, waits: bool) -> io::Result<LogPiece> {
    let began = Instant::now();
    loop {
        // Opening the file makes a network file system look at it afresh.
        let file = match File::open(path) {
            // Such a file system may show another node's new file late.
            Err(error) if error.kind() == io::ErrorKind::NotFound && waits => {
                tokio::time::sleep(Duration::from_millis(500)).await;
                return Ok(LogPiece { parts: Vec::new(), end: 0, size: 0 });
            }
            opened => opened?,
        };
        let metadata = file.metadata()?;
        let size = metadata.len();
        let start = match from {
            LogStart::Offset(offset) => offset,
            LogStart::LastLines(count) => start_of_last_lines(&file, size, count)?,
        };
        if start < size || !waits || began.elapsed() >= LONGEST_WAIT {
            let times = if with_times { TimesReader::open(path, start) } else { None };
            return read_piece(&file, start, size, times);
        }
        tokio::time::sleep(poll_pause(metadata.modified()?.elapsed().unwrap_or(began.elapsed()))).await;
    }
}

fn read_piece(file: &File, start: u64, size: u64, mut times: Option<TimesReader>) -> io::Result<LogPiece> {
    let end = size.clamp(start, start + PIECE_BYTES);
    let mut parts = Vec::new();
    let mut position = start;
    while position < end {
        let growth = times.as_mut().map(|times| times.growth_past(position, file)).transpose()?;
        let mut bytes = vec![0; (growth.map_or(end, |growth| growth.size.min(end)) - position) as usize];
        file.read_exact_at(&mut bytes, position)?;
        position += bytes.len() as u64;
        parts.push((growth.map(|growth| growth.time), Raw(bytes)));
    }
    Ok(LogPiece { parts, end, size })
}
