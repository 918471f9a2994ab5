//! A reader's place in a log, which lets it go on after a break with no line lost or doubled.
//!
//! A stream can only be resumed from a whole second. So each line is asked for with its time, and of what comes again,
//! as many bytes are skipped for each time as were passed on before. If nothing comes again, the log has been rotated:
//! a node serves only its newest file.

use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;

const LONGEST_STAMP: usize = 40;
/// In a copy of a log, begins a line that says where the copy has a gap. The rest completes "the log ...".
pub(super) const NOTE: &str = "podwright: the log ";

#[derive(Default)]
pub(super) struct Cursor {
    /// The bytes passed on for each time in the newest two seconds. Standard output and error may be out of order.
    passed: BTreeMap<Timestamp, usize>,
    /// Of those, the bytes that this stream has yet to repeat.
    repeats: BTreeMap<Timestamp, usize>,
    stamp: Vec<u8>,
    position: Position,
    /// The time of this stream's first line.
    stream_start: Option<Timestamp>,
    /// Lines before this have been passed on, or are not wanted.
    floor: Option<Timestamp>,
}

/// A line or a part of one, without its stamp.
pub(super) struct Piece<'a> {
    pub time: Timestamp,
    pub text: &'a [u8],
}

/// Where in a line the stream is.
#[derive(Clone, Copy, Default, PartialEq)]
enum Position {
    #[default]
    Stamp,
    Line(Timestamp),
    /// A line without a time is the kubelet's own complaint, not the rank's.
    KubeletMessage,
}

impl Cursor {
    /// Begins a new stream, and returns the time to ask for.
    pub(super) fn resume(&mut self) -> Option<Timestamp> {
        self.repeats = self.passed.clone();
        self.stamp.clear();
        self.position = Position::Stamp;
        self.stream_start = None;
        self.floor = self.floor.max(self.window_start());
        self.window_start()
    }

    /// For a stream that left out the log's start on purpose: later streams leave it out too.
    pub(super) fn skip_all_before_this_stream(&mut self) {
        self.floor = self.stream_start;
    }

    pub(super) fn stream_start(&self) -> Option<Timestamp> {
        self.stream_start
    }

    /// The time of the latest line that was passed on.
    pub(super) fn latest(&self) -> Option<Timestamp> {
        self.passed.last_key_value().map(|(time, _)| *time)
    }

    fn window_start(&self) -> Option<Timestamp> {
        Timestamp::from_second(self.latest()?.as_second() - 1).ok()
    }

    /// The new text among these bytes of the stream.
    pub(super) fn feed<'a>(&mut self, bytes: &'a [u8]) -> Vec<Piece<'a>> {
        let mut fresh = Vec::new();
        for mut piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            if self.position == Position::Stamp {
                let end = piece.iter().position(|byte| matches!(byte, b' ' | b'\n'));
                let (stamp, rest) = piece.split_at(end.map_or(piece.len(), |end| end + 1));
                self.stamp.extend_from_slice(stamp);
                if end.is_none() && self.stamp.len() <= LONGEST_STAMP {
                    continue;
                }
                self.position = parse_stamp(&self.stamp).map_or(Position::KubeletMessage, Position::Line);
                self.stamp.clear();
                piece = rest;
            }
            if let Position::Line(time) = self.position {
                self.stream_start.get_or_insert(time);
                let mut repeated = 0;
                if Some(time) < self.floor {
                    repeated = piece.len();
                } else if let Some(left) = self.repeats.get_mut(&time) {
                    repeated = piece.len().min(*left);
                    *left -= repeated;
                }
                if repeated < piece.len() {
                    fresh.push(Piece { time, text: &piece[repeated..] });
                }
                *self.passed.entry(time).or_default() += piece.len() - repeated;
            }
            if piece.ends_with(b"\n") || (piece.is_empty() && self.position == Position::KubeletMessage) {
                self.position = Position::Stamp;
            }
        }
        if let Some(start) = self.window_start() {
            self.passed = self.passed.split_off(&start);
        }
        fresh
    }
}

pub(super) fn stamp(time: Timestamp) -> String {
    format!("{time:.9} ")
}

pub(super) fn note_line(message: &str) -> String {
    format!("{NOTE}{message}\n")
}

pub(super) fn time_of_line(line: &[u8]) -> Option<Timestamp> {
    parse_stamp(line.split(|byte| *byte == b' ').next()?)
}

pub(super) fn without_stamps(pieces: &[Piece]) -> Vec<u8> {
    pieces.iter().flat_map(|piece| piece.text).copied().collect()
}

fn parse_stamp(stamp: &[u8]) -> Option<Timestamp> {
    str::from_utf8(stamp).ok()?.trim_end().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_break_at_any_byte_loses_and_doubles_nothing() {
        let lines = [
            (0, 1, "one"),
            (3, 5, "same"),
            (3, 5, "same"),
            (4, 2, ""),
            (3, 9, "late stderr"),
            (4, 7, "a b"),
            (9, 0, "last"),
        ];
        let log = |since: i64| -> Vec<u8> {
            let kept = lines.iter().filter(|(second, ..)| *second >= since);
            kept.flat_map(|(second, nanos, text)| {
                format!("1970-01-01T00:00:0{second}.00000000{nanos}Z {text}\n").into_bytes()
            })
            .collect()
        };
        let whole: String = lines.iter().map(|(.., text)| format!("{text}\n")).collect();
        for cut in 0..log(0).len() {
            let mut cursor = Cursor::default();
            let mut read = without_stamps(&cursor.feed(&log(0)[..cut]));
            let since = cursor.resume().map_or(0, Timestamp::as_second);
            log(since).chunks(7).for_each(|chunk| read.extend(without_stamps(&cursor.feed(chunk))));
            assert_eq!(String::from_utf8(read).unwrap(), whole, "cut at {cut}");
        }
    }
}
