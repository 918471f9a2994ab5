//! A run's record: what was launched, which never changes, and how far it has come.
//!
//! Users keep these, so every later release must read them. A new field needs a default; any other change needs a new
//! version and a migration.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use podwright_spec::{Framework, Policy, Rank, Settings};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::backend::{RankState, Seen};
use crate::error::Error;

pub(crate) const VERSION: u32 = 1;

/// Milliseconds since 1970.
pub(crate) type Millis = u64;

pub fn now() -> Millis {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as Millis)
}

#[derive(Clone, Debug)]
pub struct Record {
    pub run: Arc<Run>,
    pub status: Status,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Run {
    pub(crate) version: u32,
    pub name: String,
    /// Tells apart runs that had the same name before and after a `gc`.
    pub id: String,
    pub workflow: String,
    pub job: String,
    pub key: String,
    pub(crate) number: u32,
    pub created: Millis,
    /// The name of the output folder. A run that resumes another has that run's.
    pub output: String,
    pub git: Option<Git>,
    pub gang: Gang,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Git {
    pub commit: String,
    pub dirty: bool,
}

/// Everything that decides what the ranks do.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Gang {
    pub backend: podwright_spec::Backend,
    pub policy: Policy,
    pub ranks: Vec<Rank>,
    pub shapes: Vec<Shape>,
    /// The output folders of the jobs that came before, by job.
    pub inputs: BTreeMap<String, String>,
    pub storage: Option<Value>,
    pub service_account: Option<String>,
    pub image_pull_secrets: Vec<String>,
    /// The program that runs containers.
    pub engine: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Shape {
    pub settings: Settings,
    pub image: Option<String>,
    pub architecture: Option<String>,
    /// What a local rank has in place of an image.
    pub files: Option<Files>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Files {
    /// Names a folder that is laid out as the image's root would be.
    pub id: String,
    /// Folders in it to put first in variables such as `PATH`.
    pub search_paths: BTreeMap<String, Vec<String>>,
}

impl Gang {
    pub fn shape(&self, rank: usize) -> &Shape {
        &self.shapes[self.ranks[rank].shape]
    }

    /// `role-index`, as in the prefix of its output.
    pub fn label(&self, rank: usize) -> String {
        format!("{}-{}", self.ranks[rank].role, self.ranks[rank].index)
    }

    /// Whether the gang can succeed while this rank still runs.
    pub(crate) fn only_serves(&self, rank: usize) -> bool {
        self.ranks[rank].helper || (self.policy.framework == Framework::Mpi && rank > 0)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    /// Grows with each change, so that of two views the later is known.
    pub(crate) serial: u64,
    pub attempt: u32,
    pub phase: Phase,
    pub(crate) attempt_began: Millis,
    /// When a rank was first seen to run.
    pub started: Option<Millis>,
    pub finished: Option<Millis>,
    /// One for each attempt that failed.
    pub causes: Vec<Cause>,
    /// What is known of this attempt's ranks, by rank.
    pub ranks: BTreeMap<usize, RankResult>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Phase {
    /// A rank that does not exist is yet to be made.
    Creating,
    /// A rank that does not exist was deleted.
    Launched,
    /// Ends in this state, or with `None` in another attempt.
    Stopping(Option<State>),
    Finished(State),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    #[default]
    Pending,
    Running,
    Succeeded,
    Failed,
    Cancelled,
}

impl std::fmt::Display for State {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.pad(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RankResult {
    pub node: Option<String>,
    pub exit_code: Option<i32>,
    pub succeeded: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Fault {
    Exit,
    OutOfMemory,
    Evicted,
    Deleted,
    NodeLost,
    CannotStart,
    Refused,
    StartTimeout,
    Timeout,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Cause {
    pub attempt: u32,
    pub fault: Fault,
    pub rank: Option<usize>,
    pub node: Option<String>,
    pub exit_code: Option<i32>,
    pub detail: String,
    pub last_lines: Vec<String>,
}

impl Cause {
    pub fn describe(&self, gang: &Gang) -> String {
        let who = self.rank.filter(|rank| *rank < gang.ranks.len()).map_or_else(
            || "the gang".to_owned(),
            |rank| {
                format!(
                    "rank {rank} ({}){}",
                    gang.label(rank),
                    self.node.as_ref().map_or(String::new(), |node| format!(" on {node}"))
                )
            },
        );
        let limit =
            |seconds: Option<u64>| humantime::format_duration(std::time::Duration::from_secs(seconds.unwrap_or(0)));
        let what = match (self.fault, self.exit_code) {
            (Fault::Exit, Some(code)) => format!("exited with code {code}"),
            (Fault::Exit, None) => "failed".to_owned(),
            (Fault::OutOfMemory, _) => "ran out of memory".to_owned(),
            (Fault::Evicted, _) => "was evicted".to_owned(),
            (Fault::Deleted, _) => "was deleted".to_owned(),
            (Fault::NodeLost, _) => "was cut off: node lost".to_owned(),
            (Fault::CannotStart, _) => "cannot start".to_owned(),
            (Fault::Refused, _) => "was refused".to_owned(),
            (Fault::StartTimeout, _) => {
                format!("did not start within the startTimeout of {}", limit(gang.policy.start_timeout_seconds))
            }
            (Fault::Timeout, _) => format!("ran past the timeout of {}", limit(gang.policy.timeout_seconds)),
        };
        if self.detail.is_empty() { format!("{who} {what}") } else { format!("{who} {what}: {}", self.detail) }
    }
}

impl Status {
    pub(crate) fn new(now: Millis) -> Self {
        let (causes, ranks) = (Vec::new(), BTreeMap::new());
        Self {
            serial: 0,
            attempt: 1,
            phase: Phase::Creating,
            attempt_began: now,
            started: None,
            finished: None,
            causes,
            ranks,
        }
    }

    pub fn state(&self) -> State {
        match self.phase {
            Phase::Finished(state) => state,
            _ if self.started.is_some() => State::Running,
            _ => State::Pending,
        }
    }

    /// Takes in what is seen of this attempt's ranks.
    pub fn note_results<'a>(&mut self, ranks: impl IntoIterator<Item = &'a Seen>) {
        for seen in ranks {
            let result = self.ranks.entry(seen.id.rank).or_default();
            result.node = seen.node.clone().or(result.node.take());
            result.exit_code = seen.exit_code.or(result.exit_code);
            // A rank that is told to stop may exit with 0.
            result.succeeded |= seen.state == RankState::Succeeded && self.phase == Phase::Launched;
        }
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.phase, Phase::Finished(_))
    }
}

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    // These types have no map whose keys JSON cannot hold.
    serde_json::to_vec(value).unwrap_or_default()
}

pub(crate) fn decode<T: DeserializeOwned>(name: &str, bytes: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(bytes).map_err(|error| damaged(name, &error.to_string()))
}

fn damaged(name: &str, detail: &str) -> Error {
    Error::new(format!("the record of run {name} is damaged: {detail}"), "launch the job anew")
}

impl Run {
    pub(crate) fn decode(name: &str, bytes: &[u8]) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let Versioned { version } = decode(name, bytes)?;
        if version > VERSION {
            return Err(Error::new(
                format!("run {name} has a record of version {version}"),
                "upgrade Podwright to read it",
            ));
        }
        let run: Self = decode(name, bytes)?;
        let is_whole =
            !run.gang.ranks.is_empty() && run.gang.ranks.iter().all(|rank| rank.shape < run.gang.shapes.len());
        let is_safe = run.name == name && crate::names::is_name(&run.output);
        if is_whole && is_safe { Ok(run) } else { Err(damaged(name, "its parts do not agree")) }
    }
}
