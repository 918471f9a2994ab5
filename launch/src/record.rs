//! A run's record: what was launched, which never changes, and how far it has come. `stored` has its format on disk.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use podwright_spec::Matrix;

use crate::names::{shorten, with_suffix};
use crate::plan::{Gang, JobPlan};
use crate::rank::{Fault, Millis, RankId, RankState, RankStatus};
use crate::values::Values;

/// Avoiding every node that was ever blamed would, in a long run, avoid them all.
const NODES_AVOIDED: usize = 3;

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
    /// The runs of all jobs upstream, by job.
    pub upstream: BTreeMap<String, UpstreamRun>,
    pub git: Option<Git>,
}

/// A finished run that another builds on.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct UpstreamRun {
    pub name: String,
    pub matrix: Matrix,
    pub values: Values,
    /// Whether `--from` chose it.
    pub stood_in: bool,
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

    /// The name of a rank's pod or container. A helper has a new one each time it restarts alone.
    pub fn instance_name(&self, id: RankId) -> String {
        match id.restart {
            0 => self.rank_name(id.attempt, id.rank),
            restart => self.object_name(id.attempt, &format!("{}-r{restart}", self.host_name(id.rank))),
        }
    }

    /// The name of a rank's first pod or container in an attempt, and of its Service.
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
    pub serial: u64,
    pub attempt: u32,
    pub phase: Phase,
    pub(crate) attempt_began: Millis,
    /// When a rank was first seen to run.
    pub started: Option<Millis>,
    pub finished: Option<Millis>,
    /// One for each attempt that ended badly.
    pub causes: Vec<Cause>,
    /// How many of the earlier attempts were disrupted. The others failed.
    pub(crate) disruptions: u32,
    /// The helpers that have restarted alone in this attempt, by rank.
    pub helper_restarts: BTreeMap<usize, HelperRestart>,
    /// What is known of this attempt's ranks, by rank.
    pub ranks: BTreeMap<usize, RankResult>,
    /// What rank 0 of this attempt wrote to `$PODWRIGHT_VALUES`, once it has succeeded.
    pub values: Values,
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

/// A helper's latest restart.
#[derive(Clone, Debug, PartialEq)]
pub struct HelperRestart {
    /// 1 for its first.
    pub count: u32,
    /// When it is to be created, after any back-off.
    pub(crate) began: Millis,
    /// Once this is set, a helper that does not exist was deleted.
    pub(crate) is_created: bool,
    pub cause: Cause,
}

/// Why an attempt, or a helper that restarted alone, ended badly.
#[derive(Clone, Debug, PartialEq)]
pub struct Cause {
    pub attempt: u32,
    pub fault: Fault,
    /// When the rank ended, its disruption began or the gang fell silent, if that is known.
    pub(crate) at: Option<Millis>,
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
            (None, _) => "the run".to_owned(),
        };
        let limit = |seconds: Option<u64>| humantime::format_duration(Duration::from_secs(seconds.unwrap_or(0)));
        let event = match (self.fault, self.exit_code) {
            (Fault::Exit, Some(code)) => format!("exited with code {code}"),
            (Fault::Exit, None) => "failed".to_owned(),
            (Fault::InvalidValues, _) => "wrote an invalid $PODWRIGHT_VALUES file".to_owned(),
            (Fault::OutOfMemory, _) => "ran out of memory".to_owned(),
            (Fault::StorageLimit, _) => "exceeded its limit on disk space".to_owned(),
            (Fault::Stalled, _) => format!(
                "fell silent first, and no rank wrote a line for the stallTimeout of {}",
                limit(gang.policy.stall_timeout_seconds)
            ),
            (Fault::Evicted, _) => "was evicted".to_owned(),
            (Fault::Preempted, _) => "was preempted".to_owned(),
            (Fault::Rejected, _) => "was refused by its node".to_owned(),
            (Fault::Deleted, _) => "was deleted".to_owned(),
            (Fault::NodeLost, _) => "lost its node".to_owned(),
            (Fault::CannotStart, _) => "cannot start".to_owned(),
            (Fault::Refused, _) => "could not be launched".to_owned(),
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
            disruptions: 0,
            helper_restarts: BTreeMap::new(),
            ranks: BTreeMap::new(),
            values: Values::new(),
        }
    }

    pub fn state(&self) -> RunState {
        match self.phase {
            Phase::Finished(state) => state,
            _ if self.started.is_some() => RunState::Running,
            _ => RunState::Pending,
        }
    }

    /// The instance of this rank that counts now.
    pub fn rank_id(&self, rank: usize) -> RankId {
        let restart = self.helper_restarts.get(&rank).map_or(0, |restart| restart.count);
        RankId { attempt: self.attempt, rank, restart }
    }

    /// False for a rank of another attempt, and for a helper that has been replaced.
    pub fn is_current(&self, id: RankId) -> bool {
        id == self.rank_id(id.rank)
    }

    /// When the wait for this rank's start began.
    pub(crate) fn began(&self, rank: usize) -> Millis {
        self.helper_restarts.get(&rank).map_or(self.attempt_began, |restart| restart.began)
    }

    /// Whether the run got going before this rank was made. Its image and settings have then worked, so what holds the
    /// rank up is worth waiting for.
    pub fn is_restart(&self, rank: usize) -> bool {
        self.started.is_some_and(|started| started < self.began(rank))
    }

    /// The nodes that were blamed last, the latest first. New ranks prefer others.
    pub fn nodes_to_avoid(&self) -> Vec<&str> {
        let mut restarts: Vec<&HelperRestart> = self.helper_restarts.values().collect();
        restarts.sort_by_key(|restart| restart.began);
        let causes = self.causes.iter().chain(restarts.into_iter().map(|restart| &restart.cause));
        let mut nodes = Vec::new();
        for node in causes.rev().filter_map(|cause| cause.node.as_deref()) {
            if nodes.len() < NODES_AVOIDED && !nodes.contains(&node) {
                nodes.push(node);
            }
        }
        nodes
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
                self.values.extend(rank.values.clone());
            }
        }
    }

    pub(crate) fn has_succeeded(&self, rank: usize) -> bool {
        self.ranks.get(&rank).is_some_and(|result| result.succeeded)
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.phase, Phase::Finished(_))
    }
}
