//! The stored form of a run's status.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::rank::Fault;
use crate::record::{Cause, HelperRestart, Phase, RankResult, RunState, RunStatus};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct StoredStatus {
    serial: u64,
    attempt: u32,
    phase: StoredPhase,
    attempt_began: u64,
    started: Option<u64>,
    finished: Option<u64>,
    causes: Vec<StoredCause>,
    #[serde(skip_serializing_if = "Option::is_none")]
    disruptions: Option<u32>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    helper_restarts: BTreeMap<usize, StoredHelperRestart>,
    ranks: BTreeMap<usize, StoredRankResult>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    values: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum StoredPhase {
    Creating,
    Launched,
    /// With no state, another attempt follows.
    Stopping(Option<StoredState>),
    Finished(StoredState),
}

#[derive(Serialize, Deserialize)]
struct StoredState(#[serde(with = "StateWords")] RunState);

#[derive(Serialize, Deserialize)]
#[serde(remote = "RunState", rename_all = "lowercase")]
enum StateWords {
    Pending,
    Running,
    Succeeded,
    Failed,
    Cancelled,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct StoredFault(#[serde(with = "FaultWords")] pub Fault);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Fault", rename_all = "camelCase")]
enum FaultWords {
    Exit,
    InvalidValues,
    OutOfMemory,
    StorageLimit,
    Stalled,
    Evicted,
    Preempted,
    Rejected,
    Deleted,
    NodeLost,
    CannotStart,
    Refused,
    StartTimeout,
    Timeout,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredCause {
    attempt: u32,
    /// In a record of version 1, a word that release 0.1.0 knows.
    fault: StoredFault,
    /// A more exact word, where there is one.
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<StoredFault>,
    #[serde(skip_serializing_if = "Option::is_none")]
    at: Option<u64>,
    rank: Option<usize>,
    node: Option<String>,
    exit_code: Option<i32>,
    detail: String,
    last_lines: Vec<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredRankResult {
    node: Option<String>,
    exit_code: Option<i32>,
    succeeded: bool,
}

#[derive(Serialize, Deserialize)]
struct StoredHelperRestart {
    count: u32,
    began: u64,
    created: bool,
    cause: StoredCause,
}

impl StoredCause {
    fn new(cause: Cause) -> Self {
        let Cause { attempt, fault, at, rank, node, exit_code, detail, last_lines } = cause;
        let reason = (fault != fault.broadly()).then_some(StoredFault(fault));
        Self { attempt, fault: StoredFault(fault.broadly()), reason, at, rank, node, exit_code, detail, last_lines }
    }

    fn into_cause(self) -> Cause {
        let Self { attempt, fault, reason, at, rank, node, exit_code, detail, last_lines } = self;
        Cause { attempt, fault: reason.unwrap_or(fault).0, at, rank, node, exit_code, detail, last_lines }
    }
}

impl StoredStatus {
    pub(super) fn new(status: &RunStatus) -> Self {
        let phase = match status.phase {
            Phase::Creating => StoredPhase::Creating,
            Phase::Launched => StoredPhase::Launched,
            Phase::Restarting => StoredPhase::Stopping(None),
            Phase::Stopping(state) => StoredPhase::Stopping(Some(StoredState(state))),
            Phase::Finished(state) => StoredPhase::Finished(StoredState(state)),
        };
        let mut helper_restarts = BTreeMap::new();
        for (rank, HelperRestart { count, began, is_created, cause }) in status.helper_restarts.clone() {
            let cause = StoredCause::new(cause);
            helper_restarts.insert(rank, StoredHelperRestart { count, began, created: is_created, cause });
        }
        let mut ranks = BTreeMap::new();
        for (rank, RankResult { node, exit_code, succeeded }) in status.ranks.clone() {
            ranks.insert(rank, StoredRankResult { node, exit_code, succeeded });
        }
        Self {
            serial: status.serial,
            attempt: status.attempt,
            phase,
            attempt_began: status.attempt_began,
            started: status.started,
            finished: status.finished,
            causes: status.causes.iter().cloned().map(StoredCause::new).collect(),
            disruptions: Some(status.disruptions).filter(|count| *count > 0),
            helper_restarts,
            ranks,
            values: status.values.clone(),
        }
    }

    pub(super) fn into_status(self) -> RunStatus {
        let phase = match self.phase {
            StoredPhase::Creating => Phase::Creating,
            StoredPhase::Launched => Phase::Launched,
            StoredPhase::Stopping(None) => Phase::Restarting,
            StoredPhase::Stopping(Some(StoredState(state))) => Phase::Stopping(state),
            StoredPhase::Finished(StoredState(state)) => Phase::Finished(state),
        };
        let mut helper_restarts = BTreeMap::new();
        for (rank, StoredHelperRestart { count, began, created, cause }) in self.helper_restarts {
            helper_restarts
                .insert(rank, HelperRestart { count, began, is_created: created, cause: cause.into_cause() });
        }
        let mut ranks = BTreeMap::new();
        for (rank, StoredRankResult { node, exit_code, succeeded }) in self.ranks {
            ranks.insert(rank, RankResult { node, exit_code, succeeded });
        }
        RunStatus {
            serial: self.serial,
            attempt: self.attempt,
            phase,
            attempt_began: self.attempt_began,
            started: self.started,
            finished: self.finished,
            causes: self.causes.into_iter().map(StoredCause::into_cause).collect(),
            disruptions: self.disruptions.unwrap_or(0),
            helper_restarts,
            ranks,
            values: self.values,
        }
    }
}
