//! What a submission's supervisor writes: a line with its time for each event, and none of the ranks' output.

use std::io::Write;

use async_trait::async_trait;
use podwright_engine::{Progress, Report};
use podwright_launch::{Observer, RankStatus, Run, RunRecord, now};

use super::phrases::outcome_word;
use super::printable;
use crate::summary::timestamp;

pub(crate) struct SupervisorLog;

fn write_line(text: &str) {
    _ = writeln!(std::io::stderr(), "{} {}", timestamp(now()), printable(text));
}

impl Progress for SupervisorLog {
    fn started(&self, id: &str, reason: &str) {
        write_line(&format!("{id}: {reason}"));
    }

    fn finished(&self, report: &Report) {
        write_line(&format!("{}: {} ({})", report.id, outcome_word(report.outcome, false), report.reason));
    }
}

#[async_trait]
impl Observer for SupervisorLog {
    fn changed(&self, _: &RunRecord, _: &[RankStatus]) {}

    fn note(&self, message: String) {
        write_line(&message);
    }

    fn warn(&self, message: String) {
        write_line(&format!("warning: {message}"));
    }

    fn wants_output(&self) -> bool {
        false
    }

    async fn output(&self, _: &Run, _: usize, _: Vec<u8>) {}
}
