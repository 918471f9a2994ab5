//! Drives `decide` through random histories: crashes, disruptions, stalls, stale views, and two supervisors that die.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fastrand::Rng;
use podwright_spec::Restarts;

use super::decide::{Step, decide};
use super::restarts::has_own_restarts_left;
use super::stall::note_writes;
use super::view::{Silence, View};
use crate::plan::{Gang, JobPlan};
use crate::rank::{Blocker, Fault, FaultKind, LastWrite, Millis, RankId, RankState, RankStatus};
use crate::record::{Cause, Phase, RunState, RunStatus};

const LAG: Millis = 1000;
const STALL_TIMEOUT: Millis = 20_000;
const NODE_NOTICED_AFTER: Millis = 30_000;
const FATAL_CODE: i32 = 2;

fn random_gang(rng: &mut Rng) -> Gang {
    let mut gang = JobPlan::example(rng.usize(1..4), rng.usize(0..2)).gang;
    gang.policy.restarts = match rng.u32(0..3) {
        0 => Restarts::Total(rng.u32(0..3)),
        _ => Restarts::ByKind {
            failures: rng.u32(0..3),
            disruptions: rng.u32(0..4),
            fatal_exit_codes: [FATAL_CODE].into(),
        },
    };
    gang.policy.stall_timeout_seconds = rng.bool().then_some(STALL_TIMEOUT / 1000);
    for helper in gang.ranks.iter_mut().filter(|rank| rank.helper) {
        helper.restarts = rng.u32(0..3);
    }
    gang
}

/// What really befell an attempt, which no supervisor is told.
#[derive(Clone, Copy, Debug, Default)]
struct Truth {
    /// When a rank first crashed of its own accord.
    crashed_at: Option<Millis>,
    /// From when on the signs allow for a disruption.
    disrupted_from: Option<Millis>,
    /// A rank was evicted or lost power, so its peers may die of that.
    has_lost_a_peer: bool,
    hung_at: Option<Millis>,
    /// A supervisor with an old record made a rank again, which wipes out the sign of its disruption.
    is_blurred: bool,
}

impl Truth {
    fn disrupt(&mut self, from: Millis) {
        self.disrupted_from = Some(self.disrupted_from.map_or(from, |earlier| earlier.min(from)));
    }
}

struct World {
    gang: Gang,
    now: u64,
    status: RunStatus,
    pods: BTreeMap<RankId, RankStatus>,
    /// By attempt.
    truths: BTreeMap<u32, Truth>,
    /// When each rank's node lost power. It looks as it did until that is noticed.
    power_cuts: BTreeMap<RankId, Millis>,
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
    silences: BTreeMap<RankId, Silence>,
    silences_read_at: Option<Millis>,
    cancel: bool,
    /// Decided, and not yet carried out.
    pending: Option<Step>,
    done: bool,
}

impl World {
    fn notice_power_cuts(&mut self) {
        for (id, cut_at) in &self.power_cuts {
            if let Some(pod) = self.pods.get_mut(id).filter(|pod| pod.state == RankState::Running)
                && self.now >= cut_at + NODE_NOTICED_AFTER
            {
                pod.state = RankState::Unreachable;
                pod.disrupted_at = Some(*cut_at);
                pod.since = self.now;
            }
        }
    }

    fn change(&mut self, rng: &mut Rng, calm: bool) {
        self.now += rng.u64(0..4000);
        self.notice_power_cuts();
        let now = self.now;
        let Some(id) = rng.choice(self.pods.keys()).copied().filter(|id| !self.power_cuts.contains_key(id)) else {
            return;
        };
        let pod = self.pods.get_mut(&id).unwrap();
        let truth = self.truths.entry(id.attempt).or_default();
        let is_needed = self.status.is_current(id) && !has_own_restarts_left(&self.gang, &self.status, id.rank);
        let is_launched = self.status.phase == Phase::Launched;
        let roll = if calm { 99 } else { rng.u32(0..100) };
        let next = match (pod.state, roll) {
            (RankState::Unreachable, 0..10) => RankState::Running,
            (RankState::Unreachable, _) => return,
            (_, 0..2) => {
                truth.disrupt(0);
                return drop(self.pods.remove(&id));
            }
            _ if !pod.alive => return,
            _ if pod.stopping.is_some() => [RankState::Succeeded, RankState::Failed(Fault::Exit)][rng.usize(..2)],
            (RankState::Pending(_), 2..5) => {
                RankState::Pending([Blocker::ImagePull, Blocker::InvalidImage][rng.usize(..2)])
            }
            (RankState::Pending(Blocker::InvalidImage), _) => return,
            (RankState::Pending(_), _) => RankState::Running,
            (_, 2..10) => {
                pod.exit_code = Some([1, 1, FATAL_CODE][rng.usize(..3)]);
                if is_needed || self.gang.is_fatal(Fault::Exit, pod.exit_code) {
                    truth.crashed_at.get_or_insert(now);
                }
                RankState::Failed([Fault::Exit, Fault::OutOfMemory][rng.usize(..2)])
            }
            (_, 10..18) => {
                truth.disrupt(now);
                truth.has_lost_a_peer |= is_needed && is_launched;
                if roll < 13 {
                    self.power_cuts.insert(id, now);
                    return;
                }
                pod.disrupted_at = Some(now);
                pod.exit_code = Some([0, 143, FATAL_CODE][rng.usize(..3)]);
                RankState::Failed([Fault::Evicted, Fault::Preempted][rng.usize(..2)])
            }
            (_, 18..21) => {
                truth.disrupt(now);
                pod.disrupted_at = Some(now);
                RankState::Unreachable
            }
            (_, 21..26) if self.gang.policy.stall_timeout_seconds.is_some() => {
                truth.hung_at.get_or_insert(now);
                return;
            }
            (_, 26..) if truth.has_lost_a_peer => {
                pod.exit_code = Some(1);
                RankState::Failed(Fault::Exit)
            }
            (_, 60..) if !self.gang.is_auxiliary(id.rank) && truth.hung_at.is_none() => {
                self.completed.insert(id);
                RankState::Succeeded
            }
            _ => return,
        };
        pod.state = next;
        pod.since = now;
        pod.alive = !matches!(next, RankState::Succeeded | RankState::Failed(_));
        pod.ended_at = (!pod.alive).then_some(now);
        self.past.push(self.pods.clone());
    }

    fn truth(&self, attempt: u32) -> Truth {
        self.truths.get(&attempt).copied().unwrap_or_default()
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
            Step::ReadLastWrites(mut ids) => {
                ids.retain(|id| !self.power_cuts.contains_key(id) && (calm || rng.u32(0..5) > 0));
                let write = |id: RankId| (id, LastWrite::Line(self.truth(id.attempt).hung_at.unwrap_or(self.now)));
                note_writes(&mut supervisor.silences, ids.into_iter().map(write).collect(), self.now);
                supervisor.silences_read_at = Some(self.now);
            }
            Step::Create(_) if !calm && rng.u32(0..40) == 0 => supervisor.refused = Some(known.attempt),
            Step::Create(ranks) => {
                let is_current = self.status.serial == known.serial;
                self.addresses.insert(known.attempt);
                if !is_current {
                    self.revived.insert(known.attempt);
                }
                // Sometimes only a part of the gang is made before something else happens.
                for id in ranks.into_iter().take(rng.usize(1..6)) {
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
                            self.power_cuts.remove(&id);
                            self.truths.entry(id.attempt).or_default().is_blurred = true;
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
        for (rank, restart) in &self.status.helper_restarts {
            assert!(restart.count <= self.gang.ranks[*rank].restarts, "a helper restarted too often");
        }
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
                needed.all(|rank| self.completed.contains(&RankId::new(attempt, rank))),
                "a failed gang is called a success"
            );
        }
    }

    fn check_cause(&self, cause: &Cause) {
        let truth = self.truth(cause.attempt);
        match cause.fault {
            _ if truth.is_blurred => {}
            Fault::Exit | Fault::OutOfMemory => {
                assert!(truth.crashed_at.is_some(), "a disruption is taken for a failure: {cause:?}, {truth:?}");
            }
            Fault::Stalled => assert!(truth.hung_at.is_some(), "a gang that writes is taken for stalled"),
            fault if fault.kind() == FaultKind::Disruption => {
                // One lag for the order of exits, and one between an exit and a disruption.
                let latest = truth.crashed_at.map_or(Millis::MAX, |at| at + 2 * LAG);
                let is_possible = truth.disrupted_from.is_some_and(|from| from <= latest);
                assert!(is_possible, "a crash is taken for a disruption: {cause:?}, {truth:?}");
            }
            _ => {}
        }
    }

    /// No budget is passed, and a run gives up only when that of its last cause is used up.
    fn check_budgets(&self) {
        let status = &self.status;
        let is_disruption = |cause: &Cause| cause.fault.kind() == FaultKind::Disruption;
        let is_fatal = |cause: &Cause| {
            let has_fatal_codes = matches!(self.gang.policy.restarts, Restarts::ByKind { .. });
            has_fatal_codes && !is_disruption(cause) && cause.exit_code == Some(FATAL_CODE)
        };
        let restarted = &status.causes[..status.attempt as usize - 1];
        assert!(!restarted.iter().any(is_fatal), "the gang restarted after a fatal exit code");
        let disrupted = restarted.iter().filter(|cause| is_disruption(cause)).count() as u32;
        let left = |for_disruption: bool| match self.gang.policy.restarts {
            Restarts::Total(limit) => limit.checked_sub(restarted.len() as u32),
            Restarts::ByKind { disruptions, .. } if for_disruption => disruptions.checked_sub(disrupted),
            Restarts::ByKind { failures, .. } => failures.checked_sub(restarted.len() as u32 - disrupted),
        };
        assert!(left(true).is_some() && left(false).is_some(), "too many restarts");
        if let Some(last) = status.causes.last().filter(|_| status.state() == RunState::Failed)
            && last.fault.is_worth_a_restart()
            && !is_fatal(last)
        {
            assert_eq!(left(is_disruption(last)), Some(0), "a run gave up with restarts left");
        }
    }
}

fn history(seed: u64) -> RunStatus {
    let mut rng = Rng::with_seed(seed);
    let mut world = World {
        gang: random_gang(&mut rng),
        now: 0,
        status: RunStatus::new(0),
        pods: BTreeMap::new(),
        truths: BTreeMap::new(),
        power_cuts: BTreeMap::new(),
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
                        create_error: None,
                        silences: &supervisor.silences,
                        silences_read_at: supervisor.silences_read_at,
                        cancel: supervisor.cancel,
                        lag: Duration::from_millis(LAG),
                        now: world.now,
                    };
                    supervisor.pending = Some(decide(&world.gang, status, &view));
                }
            },
        }
        world.check();
        if supervisors.iter().all(|supervisor| supervisor.done) {
            for cause in &world.status.causes {
                world.check_cause(cause);
            }
            world.check_budgets();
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
    let helper_restarted =
        |status: &&RunStatus| status.state() == RunState::Succeeded && !status.helper_restarts.is_empty();
    assert!(endings.iter().filter(helper_restarted).count() > 20, "too few helpers restarted alone");
    for fault in [
        Fault::Exit,
        Fault::Stalled,
        Fault::Preempted,
        Fault::Deleted,
        Fault::NodeLost,
        Fault::CannotStart,
        Fault::Refused,
    ] {
        assert!(
            endings.iter().flat_map(|status| &status.causes).any(|cause| cause.fault == fault),
            "{fault:?} never occurred"
        );
    }
}
