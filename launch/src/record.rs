//! A run's record: what was launched, which never changes, and how far it has come. `stored` has its format on disk.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use crate::names::{shorten, with_suffix};
use crate::plan::{Gang, JobPlan};
use crate::rank::{Fault, Millis, RankState, RankStatus};

pub fn now() -> Millis {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as Millis)
}

#[derive(Clone, Debug)]
pub struct RunRecord {
    pub run: Arc<Run>,
    pub status: RunStatus,
}

/// One launch of a plan.
#[derive(Clone, Debug, PartialEq)]
pub struct Run {
    pub name: String,
    /// Random. It tells apart runs that had the same name before and after a `gc`.
    pub id: String,
    pub key: String,
    /// Counts the runs with this key.
    pub(crate) number: u32,
    pub created: Millis,
    pub plan: Arc<JobPlan>,
    /// The name of the output folder. A run that resumes another has that run's.
    pub output: String,
    /// The output folders of all jobs upstream, by job.
    pub inputs: BTreeMap<String, String>,
    /// The identity of each run that this one needs directly, by job.
    pub(crate) needed_runs: BTreeMap<String, String>,
    pub git: Option<Git>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Git {
    pub commit: String,
    pub dirty: bool,
}

impl Run {
    pub fn gang(&self) -> &Gang {
        &self.plan.gang
    }

    /// The run's name and id; a later run with the same name has another.
    pub(crate) fn identity(&self) -> String {
        format!("{} {}", self.name, self.id)
    }

    /// Whether its output folder was made by an earlier run.
    pub(crate) fn is_resumed(&self) -> bool {
        self.output != format!("{}-{}", self.name, self.id)
    }

    /// The name of one of an attempt's objects. It is new, so no DNS cache holds it and no rank of another attempt
    /// knows it.
    pub(crate) fn object_name(&self, attempt: u32, part: &str) -> String {
        // A Service's name must begin with a letter.
        let letter = if self.name.starts_with(|c: char| c.is_ascii_digit()) { "r" } else { "" };
        with_suffix(&format!("{letter}{}", self.name), &format!("{}-a{attempt}-{}", shorten(part, 28), self.id))
    }

    /// The name of a rank's pod or container.
    pub(crate) fn rank_name(&self, attempt: u32, rank: usize) -> String {
        self.object_name(attempt, &self.host_name(rank))
    }

    pub(crate) fn host_name(&self, rank: usize) -> String {
        let rank = &self.gang().ranks[rank];
        with_suffix(&rank.role, &rank.index.to_string())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct RunStatus {
    /// Grows with each change, so that the later of two copies is known.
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// A rank that does not exist has yet to be created.
    Creating,
    /// All ranks were created, so one that does not exist was deleted.
    Launched,
    /// The ranks are being stopped, and another attempt follows.
    Restarting,
    /// The ranks are being stopped, and the run then ends in this state.
    Stopping(RunState),
    Finished(RunState),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RunState {
    #[default]
    Pending,
    Running,
    Succeeded,
    Failed,
    Cancelled,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RankResult {
    pub node: Option<String>,
    pub exit_code: Option<i32>,
    pub succeeded: bool,
}

/// Why an attempt failed.
#[derive(Clone, Debug, PartialEq)]
pub struct Cause {
    pub attempt: u32,
    pub fault: Fault,
    pub rank: Option<usize>,
    pub node: Option<String>,
    pub exit_code: Option<i32>,
    pub detail: String,
    pub last_lines: Vec<String>,
}

impl Phase {
    pub fn is_stopping(self) -> bool {
        matches!(self, Self::Restarting | Self::Stopping(_))
    }
}

impl fmt::Display for RunState {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(match self {
            Self::Pending => "pending",
            Self::Running => "running",
            Self::Succeeded => "succeeded",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
        })
    }
}

impl Cause {
    pub fn describe(&self, gang: &Gang) -> String {
        let subject = match (self.rank.filter(|rank| *rank < gang.ranks.len()), &self.node) {
            (Some(rank), Some(node)) => format!("rank {rank} ({}) on {node}", gang.label(rank)),
            (Some(rank), None) => format!("rank {rank} ({})", gang.label(rank)),
            (None, _) => "the gang".to_owned(),
        };
        let limit = |seconds: Option<u64>| humantime::format_duration(Duration::from_secs(seconds.unwrap_or(0)));
        let event = match (self.fault, self.exit_code) {
            (Fault::Exit, Some(code)) => format!("exited with code {code}"),
            (Fault::Exit, None) => "failed".to_owned(),
            (Fault::OutOfMemory, _) => "ran out of memory".to_owned(),
            (Fault::Evicted, _) => "was evicted".to_owned(),
            (Fault::Deleted, _) => "was deleted".to_owned(),
            (Fault::NodeLost, _) => "lost its node".to_owned(),
            (Fault::CannotStart, _) => "cannot start".to_owned(),
            (Fault::Refused, _) => "was refused".to_owned(),
            (Fault::StartTimeout, _) => {
                format!("did not start within the startTimeout of {}", limit(gang.policy.start_timeout_seconds))
            }
            (Fault::Timeout, _) => format!("ran past the timeout of {}", limit(gang.policy.timeout_seconds)),
        };
        if self.detail.is_empty() {
            format!("{subject} {event}")
        } else {
            format!("{subject} {event}: {}", self.detail)
        }
    }
}

impl RunStatus {
    pub(crate) fn new(now: Millis) -> Self {
        Self {
            serial: 0,
            attempt: 1,
            phase: Phase::Creating,
            attempt_began: now,
            started: None,
            finished: None,
            causes: Vec::new(),
            ranks: BTreeMap::new(),
        }
    }

    pub fn state(&self) -> RunState {
        match self.phase {
            Phase::Finished(state) => state,
            _ if self.started.is_some() => RunState::Running,
            _ => RunState::Pending,
        }
    }

    /// Copies the nodes and exit codes of this attempt's ranks into the status.
    pub fn note_results<'a>(&mut self, ranks: impl IntoIterator<Item = &'a RankStatus>) {
        for rank in ranks {
            let result = self.ranks.entry(rank.id.rank).or_default();
            result.node = rank.node.clone().or(result.node.take());
            result.exit_code = rank.exit_code.or(result.exit_code);
            // A rank that is told to stop may exit with 0, which is no success.
            if rank.state == RankState::Succeeded && self.phase == Phase::Launched {
                result.succeeded = true;
            }
        }
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.phase, Phase::Finished(_))
    }
}
