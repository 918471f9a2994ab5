//! Reads a pod's log across breaks, with no line lost or doubled.
//!
//! A stream can only be resumed from a whole second. So each line is asked for with its time, and of what comes again,
//! as many bytes are skipped for each time as were passed on before.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use futures::AsyncReadExt;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::Timestamp;
use kube::api::LogParams;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::api::Cluster;
use super::objects::MAIN_CONTAINER;
use crate::error::Error;
use crate::observer::LineBuffer;
use crate::rank::Millis;

/// A follow can stall without ending, as when the log is rotated.
const RECONNECT_WHEN_SILENT: Duration = Duration::from_secs(60);
/// How long the end of a log is tried for once its rank has ended.
const LAST_READ_TIMEOUT: Duration = Duration::from_secs(10);
const LONGEST_STAMP: usize = 40;

#[derive(Default)]
struct Cursor {
    /// The bytes passed on for each time in the newest two seconds. Standard output and error may be out of order.
    passed: BTreeMap<Timestamp, usize>,
    /// Of those, the bytes that this stream has yet to repeat.
    repeats: BTreeMap<Timestamp, usize>,
    stamp: Vec<u8>,
    position: Position,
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
    fn resume(&mut self) -> Option<Timestamp> {
        self.repeats = self.passed.clone();
        self.stamp.clear();
        self.position = Position::Stamp;
        self.window_start()
    }

    fn window_start(&self) -> Option<Timestamp> {
        Timestamp::from_second(self.passed.last_key_value()?.0.as_second() - 1).ok()
    }

    /// The new text among these bytes of the stream.
    fn feed(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut fresh = Vec::with_capacity(bytes.len());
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
                let mut repeated = 0;
                if let Some(left) = self.repeats.get_mut(&time) {
                    repeated = piece.len().min(*left);
                    *left -= repeated;
                }
                fresh.extend_from_slice(&piece[repeated..]);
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

fn parse_stamp(stamp: &[u8]) -> Option<Timestamp> {
    str::from_utf8(stamp).ok()?.trim_end().parse().ok()
}

fn params() -> LogParams {
    LogParams { container: Some(MAIN_CONTAINER.to_owned()), timestamps: true, ..LogParams::default() }
}

pub(super) async fn read(
    cluster: &Cluster,
    pod: &str,
    ended: &CancellationToken,
    lines: &mut LineBuffer,
) -> Result<(), Error> {
    let mut cursor = Cursor::default();
    let mut failing_since = None;
    loop {
        // The last read does not follow, so it ends exactly where the log does.
        let is_last = ended.is_cancelled();
        let params = LogParams { follow: !is_last, since_time: cursor.resume(), ..params() };
        match stream(cluster, pod, &params, ended, &mut cursor, lines).await {
            Ok(()) if is_last => return Ok(()),
            Ok(()) => {}
            Err(error) if !error.is_transient() => return Err(error),
            Err(error) if is_last && failing_since.get_or_insert_with(Instant::now).elapsed() > LAST_READ_TIMEOUT => {
                return Err(error);
            }
            Err(_) => sleep(Duration::from_millis(500)).await,
        }
        ended.run_until_cancelled(sleep(Duration::from_millis(500))).await;
    }
}

async fn stream(
    cluster: &Cluster,
    pod: &str,
    params: &LogParams,
    ended: &CancellationToken,
    cursor: &mut Cursor,
    lines: &mut LineBuffer,
) -> Result<(), Error> {
    let broken = |cause: &str| Error::transient(format!("cannot read it: {cause}"), "try `podwright logs` later");
    let (give_up, silence) = if params.follow {
        (ended.clone(), RECONNECT_WHEN_SILENT)
    } else {
        (CancellationToken::new(), LAST_READ_TIMEOUT)
    };
    let api = cluster.api::<Pod>();
    let Some(opened) = give_up.run_until_cancelled(timeout(silence, api.log_stream(pod, params))).await else {
        return Ok(());
    };
    let mut reader = std::pin::pin!(match opened.map_err(|_| broken("its node does not answer"))? {
        Ok(reader) => reader,
        // The pod is gone, or its container never ran.
        Err(kube::Error::Api(status)) if matches!(status.code, 400 | 404) => return Ok(()),
        Err(error) => return Err(cluster.explain("read it", &error)),
    });
    let mut buffer = vec![0; 1 << 15];
    while let Some(read) = give_up.run_until_cancelled(timeout(silence, reader.read(&mut buffer))).await {
        match read.map_err(|_| broken("it stalled"))?.map_err(|error| broken(&error.to_string()))? {
            0 => break,
            count => lines.push(&cursor.feed(&buffer[..count])).await,
        }
    }
    Ok(())
}

pub(super) async fn tail(cluster: &Cluster, pod: &str, count: i64, timestamps: bool) -> Vec<u8> {
    let params = LogParams { tail_lines: Some(count), timestamps, limit_bytes: Some(1 << 20), ..params() };
    let mut bytes = Vec::new();
    let read = async {
        std::pin::pin!(cluster.api::<Pod>().log_stream(pod, &params).await.ok()?).read_to_end(&mut bytes).await.ok()
    };
    _ = timeout(Duration::from_secs(2), read).await;
    bytes
}

pub(super) async fn last_written(cluster: &Cluster, pod: &str) -> Option<Millis> {
    let line = tail(cluster, pod, 1, true).await;
    parse_stamp(line.split(|byte| *byte == b' ').next()?)?.as_millisecond().try_into().ok()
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
            let mut read = cursor.feed(&log(0)[..cut]);
            let since = cursor.resume().map_or(0, Timestamp::as_second);
            log(since).chunks(7).for_each(|chunk| read.extend(cursor.feed(chunk)));
            assert_eq!(String::from_utf8(read).unwrap(), whole, "cut at {cut}");
        }
    }
}
