//! A rank's status, as its backend reports it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::values::{InvalidValues, Values};

/// Milliseconds since 1970.
pub(crate) type Millis = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RankId {
    pub attempt: u32,
    pub rank: usize,
    /// How often this helper has restarted alone in this attempt. For any other rank, 0.
    pub restart: u32,
}

/// When a rank last wrote to its log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LastWrite {
    Line(Millis),
    /// Its log is empty: it has written nothing, or the log has just been rotated.
    NoLine {
        started: Millis,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RankState {
    Pending(Blocker),
    Running,
    /// Its node has stopped reporting.
    Unreachable,
    Succeeded,
    Failed(Fault),
}

/// What a pending rank is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blocker {
    /// The scheduler has not looked at it yet.
    Scheduling,
    /// The scheduler has found no node so far, or a queue holds it back.
    Unschedulable,
    /// It has a node, and is being set up.
    Starting,
    /// Its image is being downloaded.
    Pulling,
    /// An init container runs, or its network cannot be set up yet.
    Setup,
    /// A volume is slow to mount.
    VolumeMount,
    /// Pulling its image has failed, and is being retried.
    ImagePull,
    /// A Secret, ConfigMap or claim is missing, or the container cannot be created.
    Configuration,
    /// The image's name is invalid, or pulling it is forbidden.
    InvalidImage,
    /// It asks for more than the scheduler will ever give.
    OverLimit,
}

/// Whether a blocker can be expected to clear by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recovery {
    Likely,
    Unlikely,
    Impossible,
}

/// Why a rank, or a whole gang, failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Exit,
    /// Rank 0 exited with 0, and its `$PODWRIGHT_VALUES` is malformed or too large.
    InvalidValues,
    OutOfMemory,
    /// It was evicted for passing its own limit on disk space.
    StorageLimit,
    /// No rank wrote a line for the `stallTimeout`.
    Stalled,
    Evicted,
    /// A scheduler or a queue gave its place to something else.
    Preempted,
    /// The node that it was scheduled to would not run it.
    Rejected,
    Deleted,
    NodeLost,
    CannotStart,
    /// The backend refused to create the ranks.
    Refused,
    StartTimeout,
    Timeout,
}

/// Whose doing a fault is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultKind {
    Failure,
    /// The cluster's.
    Disruption,
    Stall,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RankStatus {
    pub id: RankId,
    pub state: RankState,
    /// The backend's own words for why it is pending or has failed. Only for showing.
    pub detail: String,
    pub node: Option<String>,
    pub exit_code: Option<i32>,
    /// Only rank 0 has any, once it has succeeded.
    pub(crate) values: Values,
    pub(crate) ended_at: Option<Millis>,
    /// For a rank that is disrupted or unreachable, the earliest moment at which that may have begun, if it is known.
    pub(crate) disrupted_at: Option<Millis>,
    /// Whether any of its processes runs, or may still start.
    pub alive: bool,
    /// It wrote a log, although no exit code shows that it ran: its keeper was killed, or its machine rebooted.
    pub(crate) left_log: bool,
    /// Its grace period, once it has been told to stop.
    pub(crate) stopping: Option<Duration>,
    /// When this supervisor first saw it in this state.
    pub(crate) since: Millis,
    /// How long, before `since`, this supervisor saw it held up by blockers that are unlikely to clear.
    pub(crate) blocked_for: Duration,
}

impl RankId {
    pub fn new(attempt: u32, rank: usize) -> Self {
        Self { attempt, rank, restart: 0 }
    }
}

impl Blocker {
    pub fn recovery(self) -> Recovery {
        match self {
            Self::Scheduling
            | Self::Unschedulable
            | Self::Starting
            | Self::Pulling
            | Self::Setup
            | Self::VolumeMount => Recovery::Likely,
            Self::ImagePull | Self::Configuration => Recovery::Unlikely,
            Self::InvalidImage | Self::OverLimit => Recovery::Impossible,
        }
    }

    /// Whether every rank passes through this, for a moment.
    pub fn is_routine(self) -> bool {
        matches!(self, Self::Scheduling | Self::Starting)
    }
}

impl Fault {
    pub fn kind(self) -> FaultKind {
        match self {
            Self::Evicted | Self::Preempted | Self::Rejected | Self::Deleted | Self::NodeLost => FaultKind::Disruption,
            Self::Stalled => FaultKind::Stall,
            Self::Exit
            | Self::InvalidValues
            | Self::OutOfMemory
            | Self::StorageLimit
            | Self::CannotStart
            | Self::Refused
            | Self::StartTimeout
            | Self::Timeout => FaultKind::Failure,
        }
    }

    /// The fault as release 0.1.0 named it, which records and summaries still do.
    pub fn broadly(self) -> Self {
        match self {
            Self::Preempted | Self::Rejected | Self::StorageLimit => Self::Evicted,
            Self::InvalidValues => Self::Exit,
            other => other,
        }
    }

    /// Whether another attempt may end differently.
    pub(crate) fn is_worth_a_restart(self) -> bool {
        !matches!(self, Self::InvalidValues | Self::CannotStart | Self::Refused | Self::StartTimeout | Self::Timeout)
    }
}

impl RankStatus {
    pub fn new(id: RankId, state: RankState) -> Self {
        Self {
            id,
            state,
            detail: String::new(),
            node: None,
            exit_code: None,
            values: Values::new(),
            ended_at: None,
            disrupted_at: None,
            alive: true,
            left_log: false,
            stopping: None,
            since: 0,
            blocked_for: Duration::ZERO,
        }
    }

    /// For a rank that has exited with 0. Only rank 0's file counts.
    pub(crate) fn take_values(&mut self, read: impl FnOnce() -> Result<Values, InvalidValues>) {
        if self.id.rank != 0 {
            return;
        }
        match read() {
            Ok(values) => self.values = values,
            Err(InvalidValues(detail)) => {
                self.state = RankState::Failed(Fault::InvalidValues);
                self.detail = detail;
            }
        }
    }

    /// Whether it waits for something that is unlikely to come.
    pub(crate) fn is_blocked(&self) -> bool {
        matches!(self.state, RankState::Pending(blocker) if blocker.recovery() == Recovery::Unlikely)
    }

    pub(crate) fn has_log(&self) -> bool {
        self.has_started() || self.left_log
    }

    pub(crate) fn has_started(&self) -> bool {
        matches!(self.state, RankState::Running | RankState::Unreachable) || self.exit_code.is_some()
    }
}
