//! What supervisors spool, as a reader gets it back.

use std::io::Read;
use std::sync::Arc;

use async_trait::async_trait;
use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;

use super::copy::LogCopies;
use super::cursor::{Cursor, Piece};
use super::replay::replay;
use super::spool::{Segment, is_last_segment};
use crate::observer::{LineBuffer, Observer};
use crate::plan::JobPlan;
use crate::rank::{RankId, RankStatus};
use crate::record::{Run, RunRecord};
use crate::request::RunRequest;

#[derive(Default)]
struct Printed {
    text: Mutex<Vec<u8>>,
    warnings: Mutex<Vec<String>>,
}

#[async_trait]
impl Observer for Printed {
    fn changed(&self, _: &RunRecord, _: &[RankStatus]) {}
    fn note(&self, _: String) {}
    fn warn(&self, message: String) {
        self.warnings.lock().push(message);
    }
    async fn output(&self, _: &Run, _: usize, lines: Vec<u8>) {
        self.text.lock().extend(lines);
    }
}

/// So many ranks that each has 16 KiB.
fn run() -> Run {
    let mut plan = JobPlan::example(4096, 0);
    plan.gang.storage = Some(serde_json::json!({}));
    RunRequest::new(Arc::new(plan), "0".repeat(64), Default::default()).preview()
}

/// One supervisor sees these pieces, and can write to the volume only before the positions that `can_write` takes.
fn supervise(
    pieces: &[Piece],
    is_after_rotation: bool,
    sees_end: bool,
    can_write: impl Fn(usize) -> bool,
) -> Vec<Arc<Segment>> {
    let copy = LogCopies::default().find_or_add(&run(), RankId::new(1, 0));
    let spool = copy.spool().unwrap();
    let mut written = Vec::new();
    let mut write = || {
        let mut spool = spool.lock();
        if spool.is_due() {
            for segment in spool.segments_to_write() {
                spool.note_written(&segment);
                written.push(segment);
            }
        }
    };
    if is_after_rotation {
        copy.note_rotation("has a gap: it was rotated");
    }
    for (position, piece) in pieces.iter().enumerate() {
        if can_write(position) {
            write();
        }
        copy.push(std::slice::from_ref(piece), piece.time, piece.time);
    }
    if sees_end {
        copy.close_spool(false);
        write();
    }
    written
}

async fn read(mut segments: Vec<Arc<Segment>>) -> (String, Vec<String>) {
    segments.sort_by_key(|segment| segment.name.clone());
    let printed = Arc::new(Printed::default());
    let mut lines = LineBuffer::new(Arc::clone(&printed) as _, Arc::new(run()), 0);
    let mut cursor = Cursor::default();
    for segment in &segments {
        let mut text = Vec::new();
        flate2::read::GzDecoder::new(&segment.packed[..]).read_to_end(&mut text).unwrap();
        assert!(text.len() < 17 << 10);
        replay(&text, &mut cursor, &mut lines).await;
    }
    assert!(segments.iter().any(|segment| is_last_segment(&segment.name)));
    let text = String::from_utf8(printed.text.lock().clone()).unwrap();
    (text, printed.warnings.lock().clone())
}

fn random_lines(count: usize) -> Vec<String> {
    let mut random = fastrand::Rng::with_seed(1);
    (0..count).map(|number| format!("{number} {:x}\n", random.u128(..))).collect()
}

/// Three lines share each time.
fn pieces(lines: &[String]) -> Vec<Piece<'_>> {
    let time = |number: usize| Timestamp::from_millisecond(1_000_000 + 7 * (number / 3) as i64).unwrap();
    lines.iter().enumerate().map(|(number, line)| Piece { time: time(number), text: line.as_bytes() }).collect()
}

#[tokio::test]
async fn overlapping_supervisors_lose_and_double_nothing() {
    let lines = random_lines(6000);
    let pieces = pieces(&lines);
    for takeover in [0, 1500, 2997] {
        let mut segments = supervise(&pieces[..4000], false, false, |_| true);
        segments.extend(supervise(&pieces[takeover..], takeover > 0, true, |_| true));
        assert_eq!(read(segments).await, (lines.concat(), Vec::new()), "from line {takeover}");
    }
}

#[tokio::test]
async fn what_no_supervisor_saw_or_could_write_is_said_to_be_a_gap() {
    let lines = random_lines(6000);
    let pieces = pieces(&lines);
    let mut with_rotation = supervise(&pieces[..2000], false, false, |_| true);
    with_rotation.extend(supervise(&pieces[3000..], true, true, |_| true));
    let with_outage = supervise(&pieces, false, true, |position| !(1000..3000).contains(&position));
    for (segments, cause) in [(with_rotation, "it was rotated"), (with_outage, "could not be written to the volume")] {
        let (text, warnings) = read(segments).await;
        assert!(text.starts_with(&lines[..1000].concat()) && text.ends_with(&lines[3000..].concat()));
        assert!(!text.contains(&lines[2500]));
        assert!(warnings.len() == 1 && warnings[0].contains(cause), "{warnings:?}");
    }
}

#[tokio::test]
async fn an_endless_line_is_broken_and_keeps_all_its_text() {
    let mut draws: Vec<String> = random_lines(3000).iter().map(|line| line.replace('\n', "\r")).collect();
    draws.push("\n".to_owned());
    let time = Timestamp::from_second(1000).unwrap();
    let pieces: Vec<Piece> = draws.iter().map(|draw| Piece { time, text: draw.as_bytes() }).collect();
    let (text, _) = read(supervise(&pieces, false, true, |_| true)).await;
    assert_eq!(text.replace('\n', ""), draws[..3000].concat());
}

#[test]
fn a_short_log_stays_off_the_volume() {
    assert!(supervise(&pieces(&random_lines(200)), false, true, |_| true).is_empty());
}
