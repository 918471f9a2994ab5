//! Drives `decide` through random histories: failures, lost nodes, stale views, crashes and two supervisors at once.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fastrand::Rng;

use super::decide::{Step, decide};
use super::view::View;
use crate::plan::{Gang, JobPlan};
use crate::rank::{Blocker, Fault, RankId, RankState, RankStatus};
use crate::record::{Phase, RunState, RunStatus};

fn gang(workers: usize, helpers: usize, restarts: u32) -> Gang {
    let mut gang = JobPlan::example(workers, helpers).gang;
    gang.policy.restarts = restarts;
    gang
}

struct World {
    gang: Gang,
    now: u64,
    status: RunStatus,
    pods: BTreeMap<RankId, RankStatus>,
    /// Ranks that were given up on, and may run on behind a silent node.
    abandoned: BTreeSet<RankId>,
    /// The attempts whose addresses exist.
    addresses: BTreeSet<u32>,
    /// Ranks that finished their work without being told to stop.
    completed: BTreeSet<RankId>,
    /// Ranks that were created while their attempt was the one on record.
    members: BTreeSet<RankId>,
    /// The attempts whose addresses a supervisor with an old record made again.
    revived: BTreeSet<u32>,
    past: Vec<BTreeMap<RankId, RankStatus>>,
}

#[derive(Default)]
struct Supervisor {
    status: Option<RunStatus>,
    ranks: BTreeMap<RankId, RankStatus>,
    fresh: bool,
    resources_deleted: Option<u32>,
    refused: Option<u32>,
    cancel: bool,
    /// Decided, and not yet carried out.
    pending: Option<Step>,
    done: bool,
}

impl World {
    fn change(&mut self, rng: &mut Rng, calm: bool) {
        self.now += rng.u64(0..4000);
        let Some(id) = rng.choice(self.pods.keys()).copied() else { return };
        let pod = self.pods.get_mut(&id).unwrap();
        let roll = if calm { 99 } else { rng.u32(0..100) };
        let next = match (pod.state, roll) {
            (RankState::Unreachable, 0..10) => RankState::Running,
            (RankState::Unreachable, _) => return,
            (_, 0..2) => return drop(self.pods.remove(&id)),
            _ if !pod.alive => return,
            _ if pod.stopping.is_some() => [RankState::Succeeded, RankState::Failed(Fault::Exit)][rng.usize(..2)],
            (RankState::Pending(_), 2..5) => {
                RankState::Pending([Blocker::ImagePull, Blocker::InvalidImage][rng.usize(..2)])
            }
            (RankState::Pending(Blocker::InvalidImage), _) => return,
            (RankState::Pending(_), _) => RankState::Running,
            (_, 2..10) => RankState::Failed([Fault::Exit, Fault::OutOfMemory, Fault::Evicted][rng.usize(..3)]),
            (_, 10..14) => RankState::Unreachable,
            (_, 60..) if !self.gang.is_auxiliary(id.rank) => {
                self.completed.insert(id);
                RankState::Succeeded
            }
            _ => return,
        };
        pod.state = next;
        pod.since = self.now;
        pod.alive = !matches!(next, RankState::Succeeded | RankState::Failed(_));
        self.past.push(self.pods.clone());
    }

    fn act(&mut self, supervisor: &mut Supervisor, step: Step, rng: &mut Rng, calm: bool) {
        let known = supervisor.status.clone().unwrap();
        let was_just_refreshed = std::mem::take(&mut supervisor.fresh);
        match step {
            Step::Store(status) if self.status.serial == known.serial => {
                assert!(!self.status.is_finished(), "a finished run changed");
                self.status = status;
                supervisor.status = Some(self.status.clone());
            }
            Step::Store(_) => supervisor.status = Some(self.status.clone()),
            Step::Refresh => {
                supervisor.status = Some(self.status.clone());
                supervisor.ranks = self.pods.clone();
                supervisor.fresh = true;
            }
            Step::Create(_) if !calm && rng.u32(0..40) == 0 => supervisor.refused = Some(known.attempt),
            Step::Create(ranks) => {
                let is_current = self.status.serial == known.serial;
                self.addresses.insert(known.attempt);
                if !is_current {
                    self.revived.insert(known.attempt);
                }
                // Sometimes only a part of the gang is made before something else happens.
                for rank in ranks.into_iter().take(rng.usize(1..6)) {
                    let id = RankId { attempt: known.attempt, rank };
                    if !self.pods.contains_key(&id) {
                        self.pods.insert(
                            id,
                            RankStatus {
                                since: self.now,
                                ..RankStatus::new(id, RankState::Pending(Blocker::Starting))
                            },
                        );
                        if is_current {
                            self.members.insert(id);
                        } else {
                            self.members.remove(&id);
                        }
                    }
                    supervisor.ranks.insert(id, self.pods[&id].clone());
                }
            }
            Step::Stop(ids) => {
                for id in ids {
                    if let Some(pod) = self.pods.get_mut(&id).filter(|pod| pod.stopping.is_none()) {
                        pod.stopping = Some(Duration::from_secs(5));
                        pod.since = self.now;
                    }
                    match self.pods.get(&id) {
                        Some(pod) => supervisor.ranks.insert(id, pod.clone()),
                        None => supervisor.ranks.remove(&id),
                    };
                }
            }
            Step::Abandon(ids) => {
                for id in ids {
                    if self.pods.remove(&id).is_some_and(|pod| pod.alive) {
                        self.abandoned.insert(id);
                    }
                    supervisor.ranks.remove(&id);
                }
            }
            Step::DeleteAttemptResources => {
                self.addresses.remove(&known.attempt);
                supervisor.resources_deleted = Some(known.attempt);
                supervisor.fresh = was_just_refreshed;
            }
            Step::Wait => {
                let age = if calm { 0 } else { rng.usize(0..6) };
                supervisor.ranks = if age == 0 {
                    self.pods.clone()
                } else {
                    self.past.iter().rev().nth(age).cloned().unwrap_or_default()
                };
                supervisor.status = Some(if calm || rng.bool() { self.status.clone() } else { known });
            }
            Step::Done => supervisor.done = true,
        }
    }

    fn check(&self) {
        let attempt = self.status.attempt;
        assert!(attempt <= self.gang.policy.restarts + 1, "too many restarts");
        for pod in self.pods.values().filter(|pod| pod.alive && self.members.contains(&pod.id)) {
            assert_eq!(pod.id.attempt, attempt, "ranks of two attempts run together");
            assert!(!self.status.is_finished(), "a rank outlives its run");
        }
        for id in self.abandoned.iter().filter(|id| id.attempt < attempt && !self.revived.contains(&id.attempt)) {
            assert!(!self.addresses.contains(&id.attempt), "an abandoned rank was not cut off");
        }
        if self.status.state() == RunState::Succeeded {
            let mut needed = (0..self.gang.ranks.len()).filter(|rank| !self.gang.is_auxiliary(*rank));
            assert!(
                needed.all(|rank| self.completed.contains(&RankId { attempt, rank })),
                "a failed gang is called a success"
            );
        }
    }
}

fn history(seed: u64) -> RunStatus {
    let mut rng = Rng::with_seed(seed);
    let mut world = World {
        gang: gang(rng.usize(1..4), rng.usize(0..2), rng.u32(0..3)),
        now: 0,
        status: RunStatus::new(0),
        pods: BTreeMap::new(),
        abandoned: BTreeSet::new(),
        addresses: BTreeSet::new(),
        completed: BTreeSet::new(),
        members: BTreeSet::new(),
        revived: BTreeSet::new(),
        past: Vec::new(),
    };
    let mut supervisors = [Supervisor::default(), Supervisor::default()];
    for turn in 0..3000 {
        // Faults stop at some point, or no history could be sure to end.
        let calm = turn > 300;
        let supervisor = &mut supervisors[rng.usize(..2)];
        match rng.u32(0..1000) {
            0..300 => world.change(&mut rng, calm),
            300..320 if !calm => *supervisor = Supervisor::default(),
            320 if !calm => supervisor.cancel = true,
            _ if supervisor.done => {}
            _ => match supervisor.pending.take() {
                Some(step) => world.act(supervisor, step, &mut rng, calm),
                None => {
                    if supervisor.status.is_none() {
                        supervisor.status = Some(world.status.clone());
                        supervisor.ranks = world.pods.clone();
                    }
                    let status = supervisor.status.as_ref().unwrap();
                    let view = View {
                        ranks: &supervisor.ranks.values().cloned().collect::<Vec<_>>(),
                        fresh: supervisor.fresh,
                        resources_deleted: supervisor.resources_deleted == Some(status.attempt),
                        refusal: (supervisor.refused == Some(status.attempt)).then_some("quota"),
                        cancel: supervisor.cancel,
                        lag: Duration::from_secs(1),
                        now: world.now,
                    };
                    supervisor.pending = Some(decide(&world.gang, status, &view));
                }
            },
        }
        world.check();
        if supervisors.iter().all(|supervisor| supervisor.done) {
            return world.status;
        }
    }
    panic!("history {seed} does not end: {:?}", world.status);
}

#[test]
fn ten_thousand_histories_keep_the_rules_and_end() {
    let endings: Vec<RunStatus> = (0..10_000).map(history).collect();
    for state in [RunState::Succeeded, RunState::Failed, RunState::Cancelled] {
        let restarted = endings.iter().filter(|status| status.state() == state && status.attempt > 1).count();
        assert!(restarted > 20, "only {restarted} histories restarted and ended as {state}");
    }
    for fault in [Fault::Exit, Fault::Deleted, Fault::NodeLost, Fault::CannotStart, Fault::Refused] {
        assert!(
            endings.iter().flat_map(|status| &status.causes).any(|cause| cause.fault == fault),
            "{fault:?} never occurred"
        );
    }
}

fn blamed(ranks: &[(RankState, Option<i32>, u64)]) -> Option<usize> {
    let statuses = ranks.iter().enumerate().map(|(rank, &(state, exit_code, ended))| RankStatus {
        exit_code,
        ended_at: Some(ended),
        ..RankStatus::new(RankId { attempt: 1, rank }, state)
    });
    let ranks: Vec<RankStatus> = statuses.collect();
    let view = View {
        ranks: &ranks,
        fresh: true,
        resources_deleted: false,
        refusal: None,
        cancel: false,
        lag: Duration::from_secs(1),
        now: 9000,
    };
    match decide(&gang(ranks.len(), 0, 0), &RunStatus { phase: Phase::Launched, ..RunStatus::new(0) }, &view) {
        Step::Store(status) => status.causes[0].rank,
        other => panic!("{other:?}"),
    }
}

#[test]
fn ranks_that_died_of_a_peer_are_not_blamed() {
    let exit = |code, ended| (RankState::Failed(Fault::Exit), Some(code), ended);
    assert_eq!(blamed(&[exit(1, 5000), exit(1, 3000), exit(7, 4000)]), Some(1));
    assert_eq!(blamed(&[exit(1, 3000), exit(7, 3000)]), Some(1));
    assert_eq!(blamed(&[exit(1, 2000), (RankState::Failed(Fault::OutOfMemory), Some(137), 3000)]), Some(1));
}

#[test]
fn a_gang_that_cannot_be_created_ends_at_its_start_timeout() {
    let at = |now| View {
        ranks: &[],
        fresh: false,
        resources_deleted: false,
        refusal: None,
        cancel: false,
        lag: Duration::ZERO,
        now,
    };
    assert_eq!(decide(&gang(1, 0, 1), &RunStatus::new(0), &at(899_000)), Step::Create(vec![0]));
    let step = decide(&gang(1, 0, 1), &RunStatus::new(0), &at(900_000));
    assert!(matches!(step, Step::Store(status) if status.phase == Phase::Stopping(RunState::Failed)));
}
