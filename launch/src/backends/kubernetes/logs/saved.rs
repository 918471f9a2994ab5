//! An attempt's logs, saved in a few ConfigMaps of the run. Any machine can read them, and they go with the record.
//!
//! They are in the cluster's database, so their size is bounded: a log that does not fit loses its start, and says so.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::DeleteParams;
use serde::de::IgnoredAny;
use serde_json::json;

use super::copy::Transcript;
use super::cursor::note_line;
use crate::backends::kubernetes::api::Cluster;
use crate::backends::kubernetes::objects::{CONFIG_MAP_LIMIT, object};
use crate::backends::kubernetes::record::{UNPACKED_LIMIT, compress};
use crate::error::Error;
use crate::rank::RankId;
use crate::record::Run;

const MAPS_FOR_AN_ATTEMPT: usize = 4;
/// One more, which is written while the attempt still has live ranks.
pub(super) const FIRST_LOST_MAP: usize = MAPS_FOR_AN_ATTEMPT;
pub(super) const ATTEMPTS_KEPT: u32 = 20;
/// The rest of a ConfigMap is for its keys.
const BYTES_IN_A_MAP: usize = CONFIG_MAP_LIMIT - (64 << 10);

fn map_name(run: &Run, attempt: u32, map: usize) -> String {
    // A role's name has no dot, so this is no rank's.
    format!("{}.logs-{map}", run.object_name(attempt, "saved"))
}

fn key(id: RankId) -> String {
    format!("{}-{}.gz", id.rank, id.restart)
}

struct Packed {
    bytes: ByteString,
    lacks_start: bool,
}

/// Compresses as much of the log's end as fits, in whole lines.
fn pack(transcript: &Transcript, limit: usize) -> Packed {
    let mut text = &transcript.text[..];
    let mut lacks_start = transcript.lacks_start;
    loop {
        let mut notes = String::new();
        if lacks_start {
            text = &text[text.iter().position(|byte| *byte == b'\n').map_or(0, |end| end + 1)..];
            notes = note_line("has a gap: only its end was saved");
        }
        let packed = compress(&[notes.as_bytes(), text].concat());
        if packed.0.len() <= limit || text.is_empty() {
            return Packed { bytes: packed, lacks_start };
        }
        let share_that_fits = 0.95 * limit as f64 / packed.0.len() as f64;
        text = &text[text.len() - (text.len() as f64 * share_that_fits) as usize..];
        lacks_start = true;
    }
}

/// Short logs go first, so that the long ones share what those leave.
fn pack_all(mut logs: Vec<(RankId, Transcript)>) -> BTreeMap<RankId, Packed> {
    logs.sort_by_key(|(_, transcript)| transcript.text.len());
    let mut packed = BTreeMap::new();
    let mut free = BYTES_IN_A_MAP;
    for (position, (id, transcript)) in logs.iter().enumerate() {
        let log = pack(transcript, free / (logs.len() - position));
        free = free.saturating_sub(log.bytes.0.len());
        packed.insert(*id, log);
    }
    packed
}

/// Returns the ranks whose logs did not fit. Of two supervisors' copies, the first stays.
pub(super) async fn save(
    cluster: &Cluster,
    run: &Run,
    owner: &ConfigMap,
    attempt: u32,
    logs: Vec<(RankId, Transcript)>,
) -> Result<BTreeSet<RankId>, Error> {
    let mut maps: BTreeMap<usize, Vec<(RankId, Transcript)>> = BTreeMap::new();
    for (id, transcript) in logs {
        maps.entry(id.rank % MAPS_FOR_AN_ATTEMPT).or_default().push((id, transcript));
    }
    let mut cut = BTreeSet::new();
    for (map, logs) in maps {
        cut.extend(save_map(cluster, run, owner, attempt, map, logs).await?);
    }
    // With `storage`, the first attempts' stay, and only later ones, which are all on the volume too, are deleted.
    let kept_for_good = if run.gang().storage.is_some() { ATTEMPTS_KEPT } else { 0 };
    if attempt > kept_for_good + ATTEMPTS_KEPT {
        delete(cluster, run, attempt - ATTEMPTS_KEPT).await?;
    }
    Ok(cut)
}

pub(super) async fn save_map(
    cluster: &Cluster,
    run: &Run,
    owner: &ConfigMap,
    attempt: u32,
    map: usize,
    logs: Vec<(RankId, Transcript)>,
) -> Result<BTreeSet<RankId>, Error> {
    let packed = tokio::task::spawn_blocking(|| pack_all(logs)).await.unwrap_or_default();
    let data: BTreeMap<String, &ByteString> = packed.iter().map(|(id, log)| (key(*id), &log.bytes)).collect();
    let body = json!({"immutable": true, "binaryData": data});
    let object = object(run, "v1", "ConfigMap", &map_name(run, attempt, map), body);
    cluster.create::<IgnoredAny>(object, Some(owner)).await?;
    Ok(packed.iter().filter(|(_, log)| log.lacks_start).map(|(id, _)| *id).collect())
}

pub(crate) async fn delete(cluster: &Cluster, run: &Run, attempt: u32) -> Result<(), Error> {
    for map in (0..MAPS_FOR_AN_ATTEMPT.min(run.gang().ranks.len())).chain([FIRST_LOST_MAP]) {
        cluster.delete("v1", "ConfigMap", &map_name(run, attempt, map), &DeleteParams::default()).await?;
    }
    Ok(())
}

pub(super) async fn load(cluster: &Cluster, run: &Run, id: RankId) -> Option<Vec<u8>> {
    let api = cluster.api::<ConfigMap>();
    for map in [id.rank % MAPS_FOR_AN_ATTEMPT, FIRST_LOST_MAP] {
        let name = map_name(run, id.attempt, map);
        let map = cluster.call("read a saved log", || api.get_opt(&name)).await.ok()?;
        if let Some(packed) = map.and_then(|map| map.binary_data?.remove(&key(id))) {
            return unpack(&packed);
        }
    }
    None
}

fn unpack(packed: &ByteString) -> Option<Vec<u8>> {
    let mut text = Vec::new();
    flate2::read::GzDecoder::new(&packed.0[..]).take(UNPACKED_LIMIT).read_to_end(&mut text).ok()?;
    Some(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_that_does_not_fit_keeps_its_end_and_says_so() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut log = |lines: usize| {
            let text: String = (0..lines).map(|_| format!("{:032x}\n", random.u128(..))).collect();
            Transcript { text: text.into_bytes(), ..Transcript::default() }
        };
        let logs = vec![(RankId::new(1, 0), log(80_000)), (RankId::new(1, 4), log(10))];
        let packed = pack_all(logs.clone());
        let size: usize = packed.values().map(|log| log.bytes.0.len()).sum();
        assert!((BYTES_IN_A_MAP * 9 / 10..=BYTES_IN_A_MAP).contains(&size), "{size}");

        assert_eq!(unpack(&packed[&logs[1].0].bytes).unwrap(), logs[1].1.text);
        let long = String::from_utf8(unpack(&packed[&logs[0].0].bytes).unwrap()).unwrap();
        let (note, end) = long.split_once('\n').unwrap();
        assert!(note.contains("only its end was saved") && end.len() % 33 == 0);
        assert!(logs[0].1.text.ends_with(end.as_bytes()));
        assert!(packed.values().map(|log| log.lacks_start).eq([true, false]));
    }
}
