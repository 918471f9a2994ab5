//! The stored form of a run's status.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::rank::Fault;
use crate::record::{Cause, Phase, RankResult, RunState, RunStatus};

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
    ranks: BTreeMap<usize, StoredRankResult>,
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

#[derive(Serialize, Deserialize)]
pub(crate) struct StoredFault(#[serde(with = "FaultWords")] pub Fault);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Fault", rename_all = "camelCase")]
enum FaultWords {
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

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredCause {
    attempt: u32,
    fault: StoredFault,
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

impl StoredStatus {
    pub(super) fn new(status: &RunStatus) -> Self {
        let phase = match status.phase {
            Phase::Creating => StoredPhase::Creating,
            Phase::Launched => StoredPhase::Launched,
            Phase::Restarting => StoredPhase::Stopping(None),
            Phase::Stopping(state) => StoredPhase::Stopping(Some(StoredState(state))),
            Phase::Finished(state) => StoredPhase::Finished(StoredState(state)),
        };
        let mut causes = Vec::new();
        for Cause { attempt, fault, rank, node, exit_code, detail, last_lines } in status.causes.clone() {
            causes.push(StoredCause { attempt, fault: StoredFault(fault), rank, node, exit_code, detail, last_lines });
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
            causes,
            ranks,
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
        let mut causes = Vec::new();
        for StoredCause { attempt, fault, rank, node, exit_code, detail, last_lines } in self.causes {
            causes.push(Cause { attempt, fault: fault.0, rank, node, exit_code, detail, last_lines });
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
            causes,
            ranks,
        }
    }
}
