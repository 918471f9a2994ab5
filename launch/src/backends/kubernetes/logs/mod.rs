//! The ranks' logs: from their pods while those last, and from what a supervisor saw after that.

mod copy;
mod cursor;
mod excerpt;
mod keeper;
mod read;
mod saved;

use tokio_util::sync::CancellationToken;

pub(super) use self::copy::LogCopies;
pub(super) use self::excerpt::{LastLine, last_line};
pub(super) use self::keeper::LogKeeper;
use self::read::LogReader;
pub(super) use self::saved::{delete as delete_saved, load as load_saved};
use super::api::Cluster;
use crate::error::Error;
use crate::observer::LineBuffer;
use crate::rank::RankId;
use crate::record::Run;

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
    let copy = Some(copies.find_or_add(run, id)).filter(|copy| copy.claim());
    let mut reader = LogReader::new(cluster, &pod, ended, Some(&mut *lines), copy.as_deref());
    let result = reader.read_to_end().await;
    if !reader.has_read_anything()
        && let Some(text) = saved::load(cluster, run, id).await
    {
        lines.push(&text).await;
        return Ok(());
    }
    result
}

pub(super) async fn tail(cluster: &Cluster, copies: &LogCopies, run: &Run, id: RankId) -> Vec<u8> {
    const COPIED_BYTES: usize = 1 << 18;
    let pod = run.instance_name(id);
    if let Some(text) = excerpt::tail(cluster, &pod).await.filter(|text| !text.is_empty()) {
        return text;
    }
    let mut text = copies.find(&pod).map(|copy| copy.transcript().text).unwrap_or_default();
    text.split_off(text.len().saturating_sub(COPIED_BYTES))
}
