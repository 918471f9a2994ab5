//! What is stored of a run's Slurm job: which job it is, and what its supervisor has seen of the ranks.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::register::Register;
use super::root::{Root, decode, encode, read_file, replace_file};
use super::uses_apptainer;
use crate::error::Error;
use crate::framework::{Addresses, Peer, SHARED_MOUNT, STORAGE_MOUNT};
use crate::rank::{Blocker, Fault, Millis, RankId, RankState, RankStatus};
use crate::record::{Phase, Run, RunRecord};
use crate::stored::StoredFault;
use crate::values::Values;

/// The folder below an attempt's that holds the files which all its ranks read.
pub(super) const SHARED_FOLDER: &str = "shared";

/// The right to be the run's job. It is claimed before `sbatch` is called, and the first id that is written to it holds.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct JobClaim {
    #[serde(skip)]
    pub serial: u64,
    pub id: Option<u64>,
    pub claimed_at: Millis,
    /// The Podwright that the batch script starts.
    pub program: PathBuf,
}

/// Only the job's supervisor writes this.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct RankTable {
    pub job: u64,
    /// How often Slurm had requeued the job when this supervisor started.
    pub requeues: u32,
    pub supervisor_node: String,
    /// The supervisor has left.
    pub is_closed: bool,
    /// Of the latest attempt.
    pub placement: Option<Placement>,
    /// Of all attempts.
    pub ranks: Vec<RankEntry>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Placement {
    pub attempt: u32,
    /// For each rank.
    pub nodes: Vec<String>,
    /// The leader's, then for frameworks with a server in each rank, those.
    pub ports: Vec<u16>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum EntryState {
    #[default]
    Starting,
    Running,
    Unreachable,
    Succeeded,
    Failed(StoredFault),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct RankEntry {
    pub attempt: u32,
    pub rank: usize,
    pub restart: u32,
    pub node: String,
    pub state: EntryState,
    pub detail: String,
    /// Its first process on the node, once it has one, and so a log.
    pub pid: Option<u32>,
    /// Its keeper's folder on the node, from then on.
    pub folder: Option<PathBuf>,
    pub is_alive: bool,
    pub is_stopping: bool,
    pub exit_code: Option<i32>,
    pub ended_at: Option<Millis>,
    pub disrupted_at: Option<Millis>,
    pub values: Values,
}

/// The claims in a run's folder, or in a submission's. The latest counts.
pub(super) struct Claims(Register);

impl Claims {
    pub(super) fn new(folder: PathBuf) -> Self {
        Self(Register::new(folder, "job"))
    }

    pub(super) fn read(&self) -> Result<Option<JobClaim>, Error> {
        let Some(latest) = self.0.read()? else { return Ok(None) };
        Ok(Some(JobClaim { serial: latest.serial, ..decode(&self.0.path(latest.serial), &latest.bytes)? }))
    }

    pub(super) fn write(&self, claim: &JobClaim) -> Result<bool, Error> {
        self.0.write(claim.serial, &encode(claim))
    }

    /// Both the caller of `sbatch` and the job itself do this. False if another job has the claim.
    pub(super) fn confirm(&self, id: u64) -> Result<bool, Error> {
        while let Some(claim) = self.read()? {
            if let Some(holder) = claim.id {
                return Ok(holder == id);
            }
            self.write(&JobClaim { serial: claim.serial + 1, id: Some(id), ..claim })?;
        }
        Ok(false)
    }
}

impl Root {
    pub(super) fn claims(&self, run: &str) -> Claims {
        Claims::new(self.run_folder(run))
    }

    pub(super) fn read_claim(&self, run: &str) -> Result<Option<JobClaim>, Error> {
        self.claims(run).read()
    }

    pub(super) fn confirm_job(&self, run: &str, id: u64) -> Result<bool, Error> {
        self.claims(run).confirm(id)
    }

    fn table_file(&self, run: &str) -> PathBuf {
        self.run_folder(run).join("ranks.json")
    }

    pub(super) fn read_table(&self, run: &str) -> Result<Option<RankTable>, Error> {
        let path = self.table_file(run);
        read_file(&path)?.map(|bytes| decode(&path, &bytes)).transpose()
    }

    pub(super) fn write_table(&self, run: &str, table: &RankTable) -> Result<(), Error> {
        replace_file(&self.table_file(run), &encode(table))
    }
}

impl Placement {
    pub(super) fn addresses(&self, root: &Root, run: &Run) -> Addresses {
        let port = |position: usize| self.ports.get(position).copied().unwrap_or(0);
        let leader = self.nodes.first().cloned().unwrap_or_default();
        let mut peers = Vec::new();
        for (rank, node) in self.nodes.iter().enumerate() {
            peers.push(Peer { host: node.clone(), port: port(rank + 1) });
        }
        let (mut shared, mut storage) = (SHARED_MOUNT.to_owned(), STORAGE_MOUNT.to_owned());
        if !uses_apptainer(run.gang()) {
            shared = root.attempt_folder(&run.name, self.attempt).join(SHARED_FOLDER).display().to_string();
            storage = root.outputs().display().to_string();
        }
        Addresses {
            attempt: self.attempt,
            leader_for_itself: leader.clone(),
            leader,
            port: port(0),
            hosts: self.nodes.clone(),
            peers,
            shared,
            storage: Some(storage),
            is_one_host: false,
            has_node_networks: true,
        }
    }
}

impl RankTable {
    /// For ranks whose supervisor is gone. Slurm ends a job's steps with the job.
    pub(super) fn end_live_ranks(&mut self, fault: Fault, detail: &str) {
        for entry in self.ranks.iter_mut().filter(|entry| entry.is_alive) {
            entry.is_alive = false;
            if entry.state == EntryState::Unreachable {
                entry.fail(Fault::NodeLost, "");
            } else if fault == Fault::NodeLost && entry.node != self.supervisor_node {
                // Later than the rank whose node it was, so that that one is blamed.
                entry.disrupted_at = entry.disrupted_at.or(Some(1));
                entry.fail(Fault::Evicted, detail);
            } else {
                entry.fail(fault, detail);
            }
        }
    }

    pub(super) fn statuses(&self, run: &Run) -> Vec<RankStatus> {
        let grace = Duration::from_secs(run.gang().policy.stop_grace_seconds);
        self.ranks.iter().map(|entry| entry.status(grace)).collect()
    }

    /// The ranks that the record counts on, and that no supervisor has started.
    pub(super) fn due_ranks(&self, RunRecord { run, status }: &RunRecord) -> Vec<RankId> {
        if !matches!(status.phase, Phase::Creating | Phase::Launched) {
            return Vec::new();
        }
        let mut is_due = vec![true; run.gang().ranks.len()];
        for entry in self.ranks.iter().filter(|entry| status.is_current(entry.id())) {
            if let Some(is_due) = is_due.get_mut(entry.rank) {
                *is_due = false;
            }
        }
        // A helper's restart may be waiting for its back-off.
        let is_held_back = |rank: usize| status.helper_restarts.get(&rank).is_some_and(|restart| !restart.is_created);
        (0..is_due.len()).filter(|&rank| is_due[rank] && !is_held_back(rank)).map(|rank| status.rank_id(rank)).collect()
    }
}

impl RankEntry {
    pub(super) fn new(RankId { attempt, rank, restart }: RankId, node: String) -> Self {
        Self { attempt, rank, restart, node, is_alive: true, ..Self::default() }
    }

    pub(super) fn id(&self) -> RankId {
        RankId { attempt: self.attempt, rank: self.rank, restart: self.restart }
    }

    /// The first outcome stands.
    pub(super) fn fail(&mut self, fault: Fault, detail: &str) {
        if !matches!(self.state, EntryState::Failed(_) | EntryState::Succeeded) {
            self.state = EntryState::Failed(StoredFault(fault));
            detail.clone_into(&mut self.detail);
        }
    }

    fn status(&self, grace: Duration) -> RankStatus {
        let state = match self.state {
            EntryState::Starting => RankState::Pending(Blocker::Starting),
            EntryState::Running => RankState::Running,
            EntryState::Unreachable => RankState::Unreachable,
            EntryState::Succeeded => RankState::Succeeded,
            EntryState::Failed(StoredFault(fault)) => RankState::Failed(fault),
        };
        RankStatus {
            detail: self.detail.clone(),
            node: Some(self.node.clone()),
            exit_code: self.exit_code,
            values: self.values.clone(),
            ended_at: self.ended_at,
            disrupted_at: self.disrupted_at,
            alive: self.is_alive,
            left_log: self.pid.is_some(),
            stopping: (self.is_alive && self.is_stopping).then_some(grace),
            ..RankStatus::new(self.id(), state)
        }
    }
}
