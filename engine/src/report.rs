//! What an execution says about each stage.

use std::time::Duration;

use serde::Serialize;

use crate::failure::Failure;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    /// In a plan: would run.
    Ran,
    Cached,
    Failed,
    Skipped,
    /// In a plan: depends on a result that is not made yet.
    Undecided,
}

#[derive(Clone, Debug)]
pub struct Report {
    pub id: String,
    pub kind: &'static str,
    pub outcome: Outcome,
    pub reason: String,
    pub elapsed: Duration,
    pub failure: Option<Failure>,
    /// The stages that this one comes after, as positions in the list of reports. Empty until the execution ends.
    pub after: Vec<usize>,
}

pub trait Progress: Send + Sync {
    fn started(&self, _id: &str, _reason: &str) {}
    fn finished(&self, _report: &Report) {}
}
