//! The ranks' logs: from their pods while those last, and from what a supervisor saw after that.

mod copy;
mod cursor;
mod excerpt;
mod keeper;
mod read;
mod replay;
mod saved;

use tokio_util::sync::CancellationToken;

pub(super) use self::copy::LogCopies;
use self::copy::NOTE;
use self::cursor::{Cursor, without_stamps};
pub(super) use self::excerpt::{LastLine, last_line};
pub(super) use self::keeper::LogKeeper;
use self::read::LogReader;
use self::replay::replay;
pub(super) use self::saved::delete as delete_saved;
use super::api::Cluster;
use crate::error::Error;
use crate::observer::LineBuffer;
use crate::rank::RankId;
use crate::record::Run;

/// A tail that began among lines which share a time could not be resumed, so it begins well before those that are shown.
const TAIL_MARGIN: usize = 200;

/// Follows the log until `ended` is cancelled.
pub(super) async fn read(
    cluster: &Cluster,
    copies: &LogCopies,
    run: &Run,
    id: RankId,
    ended: &CancellationToken,
    lines: &mut LineBuffer,
) -> Result<(), Error> {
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
    }
    // Only a reader that begins at the start can fill the supervisor's copy.
    let copy = Some(copies.find_or_add(run, id)).filter(|copy| cursor.latest().is_none() && copy.claim());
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
pub(super) async fn read_saved(cluster: &Cluster, run: &Run, id: RankId, lines: &mut LineBuffer) -> bool {
    let Some(text) = saved::load(cluster, run, id).await else { return false };
    let mut cursor = Cursor::default();
    if lines.tail().is_some() && fill_tail(without_first_notes(&text), &mut cursor, lines).await {
        return true;
    }
    replay(&text, &mut cursor, lines).await;
    true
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

pub(super) async fn tail(cluster: &Cluster, copies: &LogCopies, run: &Run, id: RankId) -> Vec<u8> {
    const COPIED_BYTES: usize = 1 << 18;
    let pod = run.instance_name(id);
    if let Some(text) = excerpt::tail(cluster, &pod).await.filter(|text| !text.is_empty()) {
        return text;
    }
    let copied = copies.find(&pod).map(|copy| copy.transcript().text).unwrap_or_default();
    let mut text = without_stamps(&Cursor::default().feed(&copied));
    text.split_off(text.len().saturating_sub(COPIED_BYTES))
}
