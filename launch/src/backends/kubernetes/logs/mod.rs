//! The ranks' logs: from their pods while those last, and from what a supervisor saw after that.

mod archiver;
mod copy;
mod cursor;
mod excerpt;
mod keeper;
mod read;
mod replay;
mod saved;
mod spool;
#[cfg(test)]
mod tests;
mod volume;

use tokio_util::sync::CancellationToken;

use self::copy::LogCopies;
use self::cursor::{Cursor, NOTE, without_stamps};
pub(super) use self::excerpt::{LastLine, last_line};
pub(super) use self::keeper::LogKeeper;
use self::read::LogReader;
use self::replay::replay;
pub(super) use self::saved::delete as delete_saved;
pub(super) use self::volume::supervisor_rule;
use self::volume::{Found, ImageFinder, VolumeReader};
use super::api::Cluster;
use crate::backend::BackendSettings;
use crate::error::Error;
use crate::observer::LineBuffer;
use crate::rank::RankId;
use crate::record::Run;

/// A tail that began among lines which share a time could not be resumed, so it begins well before those that are shown.
const TAIL_MARGIN: usize = 200;

/// What one command's readers and supervisors share.
pub(super) struct SharedLogs {
    cluster: Cluster,
    copies: LogCopies,
    images: ImageFinder,
    volume: VolumeReader,
}

impl SharedLogs {
    pub(super) fn new(cluster: Cluster, settings: &BackendSettings) -> Self {
        Self {
            cluster,
            copies: LogCopies::default(),
            images: ImageFinder::new(settings),
            volume: VolumeReader::default(),
        }
    }

    /// Follows the log until `ended` is cancelled.
    pub(super) async fn read(
        &self,
        run: &Run,
        id: RankId,
        ended: &CancellationToken,
        lines: &mut LineBuffer,
    ) -> Result<(), Error> {
        let cluster = &self.cluster;
        let pod = run.instance_name(id);
        let mut cursor = Cursor::default();
        if let Some(count) = lines.tail()
            && let Some(text) = excerpt::last_lines(cluster, &pod, count.saturating_add(TAIL_MARGIN)).await
            && fill_tail(&text, &mut cursor, lines).await
        {
            if ended.is_cancelled() {
                return Ok(());
            }
            lines.catch_up().await;
        } else {
            let found = self.volume.read(cluster, run, id, &mut cursor, lines).await;
            // Following may take days, and needs no pod.
            if !ended.is_cancelled() {
                self.volume.close().await;
            }
            if found == Found::Whole {
                return Ok(());
            }
        }
        // A command that both prints and supervises reads each log once.
        let is_from_start = lines.view().tail.is_none() && !lines.view().with_archive;
        let copy = Some(self.copies.find_or_add(run, id)).filter(|copy| is_from_start && copy.claim());
        let mut reader = LogReader::new(cluster, &pod, ended, &mut cursor, Some(&mut *lines), copy.as_deref());
        let result = reader.read_to_end().await;
        if !reader.has_read_anything()
            && let Some(text) = saved::load(cluster, run, id).await
        {
            replay(&text, &mut cursor, lines).await;
            return Ok(());
        }
        result
    }

    /// For a rank whose pod is gone. False if nothing was saved.
    pub(super) async fn read_saved(&self, run: &Run, id: RankId, lines: &mut LineBuffer) -> bool {
        let end = saved::load(&self.cluster, run, id).await;
        let mut cursor = Cursor::default();
        if let Some(text) = &end
            && lines.tail().is_some()
            && fill_tail(without_first_notes(text), &mut cursor, lines).await
        {
            return true;
        }
        match (self.volume.read(&self.cluster, run, id, &mut cursor, lines).await, end) {
            (Found::Whole, _) => {}
            (_, Some(text)) => replay(&text, &mut cursor, lines).await,
            (Found::Start, None) => lines.warn("may end early: no supervisor saw its end"),
            (Found::Nothing, None) => return false,
        }
        true
    }

    pub(super) async fn close(&self) {
        self.volume.close().await;
    }

    pub(super) async fn tail(&self, run: &Run, id: RankId) -> Vec<u8> {
        const COPIED_BYTES: usize = 1 << 18;
        let pod = run.instance_name(id);
        if let Some(text) = excerpt::tail(&self.cluster, &pod).await.filter(|text| !text.is_empty()) {
            return text;
        }
        let copied = self.copies.find(&pod).map(|copy| copy.transcript().text).unwrap_or_default();
        without_stamps(&Cursor::default().feed(&copied[copied.len().saturating_sub(COPIED_BYTES)..]))
    }
}

fn without_first_notes(text: &[u8]) -> &[u8] {
    let notes = text.split_inclusive(|byte| *byte == b'\n').take_while(|line| line.starts_with(NOTE.as_bytes()));
    &text[notes.map(<[u8]>::len).sum()..]
}

/// Whether this end of a log has all the lines that the tail wants. If not, nothing is changed.
async fn fill_tail(text: &[u8], cursor: &mut Cursor, lines: &mut LineBuffer) -> bool {
    replay(text, cursor, lines).await;
    if lines.is_tail_full() && cursor.latest().is_some() {
        cursor.skip_all_before_this_stream();
        return true;
    }
    lines.start_again();
    *cursor = Cursor::default();
    false
}
