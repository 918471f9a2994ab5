//! Follows a rank's log, across any cut of the connection.

use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::connection::Connection;
use crate::backends::slurm::protocol::{LogPiece, LogStart, Raw, RunRequest};
use crate::error::Error;
use crate::observer::LineBuffer;
use crate::rank::RankId;
use crate::record::Run;

const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// Once the rank has ended, someone is waiting for the command to.
const TRIES_AFTER_END: u32 = 60;

pub(super) async fn read(
    connection: &Connection,
    run: &Run,
    rank: RankId,
    ended: &CancellationToken,
    lines: &mut LineBuffer,
) -> Result<(), Error> {
    let mut from = lines.tail().map_or(LogStart::Offset(0), LogStart::LastLines);
    let mut size_at_start = None;
    // Fixed once the rank has ended or the caller has seen enough, so that a flood cannot keep this going.
    let mut final_size = None;
    let mut tries = 0;
    loop {
        let waits = !ended.is_cancelled();
        let request = RunRequest::ReadLog { rank, from, with_times: lines.view().timestamps, waits };
        let answer = tokio::select! {
            answer = connection.call_about::<LogPiece>(run, request) => answer,
            () = ended.cancelled(), if waits => continue,
        };
        let piece = match answer {
            Err(error) if error.is_transient() && tries < TRIES_AFTER_END => {
                tries += u32::from(!waits);
                tokio::time::sleep(RETRY_PAUSE).await;
                continue;
            }
            answer => answer?,
        };
        for (time, Raw(text)) in &piece.parts {
            lines.add(*time, text);
        }
        lines.pass_on().await;
        from = LogStart::Offset(piece.end);
        if !waits && (piece.end >= *final_size.get_or_insert(piece.size) || piece.parts.is_empty()) {
            return Ok(());
        }
        if waits && piece.end >= *size_at_start.get_or_insert(piece.size) {
            lines.catch_up().await;
        }
    }
}
