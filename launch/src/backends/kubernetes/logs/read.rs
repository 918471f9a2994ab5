//! Reads a pod's log across breaks and rotations, and says where lines may be missing.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use futures::AsyncReadExt;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::Timestamp;
use kube::api::LogParams;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::copy::LogCopy;
use super::cursor::{Cursor, Piece};
use super::excerpt::{self, params};
use super::replay::add_pieces;
use crate::backends::kubernetes::api::Cluster;
use crate::backends::kubernetes::objects::{LOG_START, MAIN_CONTAINER};
use crate::backends::kubernetes::pod_facts::PodFacts;
use crate::error::Error;
use crate::observer::LineBuffer;

/// A follow can stall without ending, as when the log is rotated.
const RECONNECT_WHEN_SILENT: Duration = Duration::from_secs(60);
/// A stream that has brought this many new bytes may be behind its writer, and may meet a rotation.
const BUSY_BYTES: usize = 1 << 18;
const RECONNECT_WHEN_BUSY_AND_SILENT: Duration = Duration::from_secs(3);
const LOOK_FOR_ROTATION_EVERY: Duration = Duration::from_secs(1);
/// How long the end of a log is tried for once its rank has ended.
const LAST_READ_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct LogReader<'a> {
    cluster: &'a Cluster,
    pod: &'a str,
    /// Cancelled once the rank has ended.
    ended: &'a CancellationToken,
    lines: Option<&'a mut LineBuffer>,
    copy: Option<&'a LogCopy>,
    cursor: &'a mut Cursor,
    has_read_anything: bool,
    /// When the log began, if a supervisor has noted that on the pod.
    log_start: Option<Timestamp>,
    /// When the newest file that is known of began.
    file_start: Option<Timestamp>,
    /// The starts of files that this reader has yet to reach.
    rotations_ahead: BTreeSet<Timestamp>,
}

fn broken(cause: &str) -> Error {
    Error::transient(format!("cannot read it: {cause}"), "try `podwright logs` later")
}

impl<'a> LogReader<'a> {
    pub(super) fn new(
        cluster: &'a Cluster,
        pod: &'a str,
        ended: &'a CancellationToken,
        cursor: &'a mut Cursor,
        lines: Option<&'a mut LineBuffer>,
        copy: Option<&'a LogCopy>,
    ) -> Self {
        let rotations_ahead = BTreeSet::new();
        Self {
            cluster,
            pod,
            ended,
            lines,
            copy,
            cursor,
            has_read_anything: false,
            log_start: None,
            file_start: None,
            rotations_ahead,
        }
    }

    pub(super) fn has_read_anything(&self) -> bool {
        self.has_read_anything
    }

    pub(super) async fn read_to_end(&mut self) -> Result<(), Error> {
        let result = self.read_streams().await;
        if let Some(copy) = self.copy {
            if result.is_err() {
                copy.note_early_end();
            }
            copy.finished.cancel();
        }
        result
    }

    async fn read_streams(&mut self) -> Result<(), Error> {
        if let Ok(Ok(pod)) = timeout(LAST_READ_TIMEOUT, self.cluster.api::<Pod>().get(self.pod)).await {
            self.log_start = PodFacts::from(pod).annotation(LOG_START).and_then(|time| time.parse().ok());
        }
        let mut failing_since = None;
        loop {
            // The last read does not follow, so it ends exactly where the log does.
            let is_last = self.ended.is_cancelled();
            // Nor does the first of a tail, whose lines are known only at the log's end.
            let is_for_tail = self.lines.as_ref().is_some_and(|lines| lines.tail().is_some());
            let follow = !is_last && !is_for_tail;
            let params = LogParams { follow, since_time: self.cursor.resume(), ..params(MAIN_CONTAINER) };
            match self.stream(&params).await {
                Ok(()) if is_last => return Ok(()),
                Ok(()) => {
                    if let Some(lines) = self.lines.as_mut().filter(|_| is_for_tail) {
                        lines.catch_up().await;
                        continue;
                    }
                }
                Err(error) if !error.is_transient() => return Err(error),
                Err(error)
                    if is_last && failing_since.get_or_insert_with(Instant::now).elapsed() > LAST_READ_TIMEOUT =>
                {
                    return Err(error);
                }
                Err(_) => sleep(Duration::from_millis(500)).await,
            }
            self.ended.run_until_cancelled(sleep(Duration::from_millis(500))).await;
        }
    }

    async fn stream(&mut self, params: &LogParams) -> Result<(), Error> {
        let (give_up, mut silence) = if params.follow {
            (self.ended.clone(), RECONNECT_WHEN_SILENT)
        } else {
            (CancellationToken::new(), LAST_READ_TIMEOUT)
        };
        let api = self.cluster.api::<Pod>();
        let Some(opened) = give_up.run_until_cancelled(timeout(silence, api.log_stream(self.pod, params))).await else {
            return Ok(());
        };
        let mut reader = std::pin::pin!(match opened.map_err(|_| broken("its node does not answer"))? {
            Ok(reader) => reader,
            // The pod is gone, or its container never ran.
            Err(kube::Error::Api(status)) if matches!(status.code, 400 | 404) => return Ok(()),
            Err(error) => return Err(self.cluster.explain("read it", &error)),
        });

        // Unless the log has been rotated, the stream begins no later than this.
        let mut known_line = self.cursor.latest().or(self.log_start);
        let mut buffer = vec![0; 1 << 15];
        let mut is_empty = true;
        let mut fresh_bytes = 0;
        let mut bytes_at_last_look = 0;
        let mut last_look = Instant::now();
        loop {
            let is_busy = fresh_bytes >= BUSY_BYTES;
            if is_busy && params.follow {
                silence = RECONNECT_WHEN_BUSY_AND_SILENT;
            }
            // A stream that is behind may hold a rotated file open, which no later one can get. So it is read to its end.
            let read = tokio::select! {
                biased;
                read = timeout(silence, reader.read(&mut buffer)) => read,
                () = give_up.cancelled(), if !is_busy => return Ok(()),
            };
            let count = read.map_err(|_| broken("it stalled"))?.map_err(|error| broken(&error.to_string()))?;
            if count == 0 {
                break;
            }
            is_empty = false;
            let fresh = self.cursor.feed(&buffer[..count]);
            if let Some(start) = self.cursor.stream_start() {
                if known_line.take().is_some_and(|known| start > known) {
                    self.note_rotation(start);
                }
                self.file_start.get_or_insert(start);
            }
            fresh_bytes += fresh.iter().map(|piece| piece.text.len()).sum::<usize>();
            self.pass_on(&fresh).await;
            if fresh_bytes - bytes_at_last_look >= BUSY_BYTES && last_look.elapsed() > LOOK_FOR_ROTATION_EVERY {
                self.look_for_rotation().await;
                bytes_at_last_look = fresh_bytes;
                last_look = Instant::now();
            }
        }
        if fresh_bytes >= BUSY_BYTES {
            self.look_for_rotation().await;
        }
        if !params.follow {
            self.report_rotations_up_to(Timestamp::MAX);
            if is_empty && known_line.is_some() {
                self.report_gap("was rotated by its node after its last line, so lines may be missing");
            }
        }
        Ok(())
    }

    /// A follow goes on to the newest file with no sign, and skips any that came between.
    async fn look_for_rotation(&mut self) {
        if let Some(start) = excerpt::first_line_time(self.cluster, self.pod).await {
            self.note_rotation(start);
        }
    }

    fn note_rotation(&mut self, file_start: Timestamp) {
        if self.file_start.is_none_or(|known| file_start > known) {
            self.file_start = Some(file_start);
            self.rotations_ahead.insert(file_start);
        }
    }

    async fn pass_on(&mut self, pieces: &[Piece<'_>]) {
        let Some(latest) = self.cursor.latest() else { return };
        self.has_read_anything |= !pieces.is_empty();
        self.report_rotations_up_to(latest);
        if let Some(lines) = &mut self.lines {
            add_pieces(pieces, lines);
            lines.pass_on().await;
        }
        if let Some(copy) = self.copy {
            copy.push(pieces, self.log_start.or(self.file_start).unwrap_or(latest), latest);
        }
    }

    fn report_rotations_up_to(&mut self, time: Timestamp) {
        while let Some(start) = self.rotations_ahead.first().copied().filter(|start| *start <= time) {
            self.rotations_ahead.remove(&start);
            self.report_gap(&format!("was rotated by its node at {start:.0}, so lines before that may be missing"));
        }
    }

    fn report_gap(&mut self, message: &str) {
        let message = format!("has a gap: it {message}");
        if let Some(copy) = self.copy {
            copy.note_rotation(&message);
        }
        if let Some(lines) = &mut self.lines {
            lines.warn(&message);
        }
    }
}
