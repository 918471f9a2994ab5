//! Single decisions of the supervisor's rule.

use std::collections::BTreeMap;
use std::time::Duration;

use podwright_spec::Restarts;

use super::decide::{Step, decide};
use super::stall::note_writes;
use super::view::{Silence, View};
use crate::plan::{Dev, Gang, JobPlan};
use crate::rank::{Blocker, Fault, LastWrite, Millis, RankId, RankState, RankStatus};
use crate::record::{Phase, RunState, RunStatus};

struct Scene {
    gang: Gang,
    status: RunStatus,
    ranks: Vec<RankStatus>,
    silences: BTreeMap<RankId, Silence>,
}

impl Scene {
    /// All ranks run. Only disruptions restart them.
    fn new(size: usize) -> Self {
        let mut gang = JobPlan::example(size, 0).gang;
        gang.policy.restarts = Restarts::ByKind { failures: 0, disruptions: 10, fatal_exit_codes: [].into() };
        let running = |rank| RankStatus {
            node: Some(format!("node{rank}")),
            ..RankStatus::new(RankId::new(1, rank), RankState::Running)
        };
        Self {
            gang,
            status: RunStatus { phase: Phase::Launched, started: Some(0), ..RunStatus::new(0) },
            ranks: (0..size).map(running).collect(),
            silences: BTreeMap::new(),
        }
    }

    fn end(&mut self, rank: usize, fault: Fault, code: i32, at: Millis) {
        let rank = &mut self.ranks[rank];
        rank.state = RankState::Failed(fault);
        rank.exit_code = Some(code);
        rank.ended_at = Some(at);
        rank.alive = false;
    }

    fn disrupt(&mut self, rank: usize, state: RankState, at: Millis) {
        self.ranks[rank].state = state;
        self.ranks[rank].disrupted_at = Some(at);
    }

    fn read(&mut self, now: Millis, writes: &[LastWrite]) {
        let ids = self.ranks.iter().map(|rank| rank.id);
        note_writes(&mut self.silences, ids.zip(writes.iter().copied()).collect(), now);
    }

    fn step(&self, now: Millis) -> Step {
        let view = View {
            ranks: &self.ranks,
            fresh: true,
            resources_deleted: false,
            refusal: None,
            create_error: Some("the quota is full"),
            silences: &self.silences,
            silences_read_at: None,
            cancel: false,
            lag: Duration::from_secs(1),
            now,
        };
        decide(&self.gang, &self.status, &view)
    }

    #[track_caller]
    fn store(&mut self, now: Millis) {
        let Step::Store(status) = self.step(now) else { panic!("{:?}", self.step(now)) };
        self.status = status;
    }

    /// Stores the cause that is found, and returns its fault and rank.
    #[track_caller]
    fn blame(&mut self, now: Millis) -> (Fault, Option<usize>) {
        self.store(now);
        (self.status.causes[0].fault, self.status.causes[0].rank)
    }
}

#[test]
fn ranks_that_died_of_a_peer_are_not_blamed() {
    let blamed = |ends: &[(Fault, i32, Millis)]| {
        let mut scene = Scene::new(ends.len());
        for (rank, &(fault, code, at)) in ends.iter().enumerate() {
            scene.end(rank, fault, code, at);
        }
        scene.blame(9000).1
    };
    assert_eq!(blamed(&[(Fault::Exit, 1, 5000), (Fault::Exit, 1, 3000), (Fault::Exit, 7, 4000)]), Some(1));
    assert_eq!(blamed(&[(Fault::Exit, 1, 3000), (Fault::Exit, 7, 3000)]), Some(1));
    assert_eq!(blamed(&[(Fault::Exit, 1, 2000), (Fault::OutOfMemory, 137, 3000)]), Some(1));
}

#[test]
fn of_a_crash_and_an_eviction_the_earlier_is_the_cause() {
    for (evicted_at, expected) in [(2000, (Fault::Evicted, Some(1))), (8000, (Fault::Exit, Some(0)))] {
        let mut scene = Scene::new(2);
        scene.end(0, Fault::Exit, 1, 5000);
        scene.disrupt(1, RankState::Failed(Fault::Evicted), evicted_at);
        assert_eq!(scene.blame(9000), expected);
    }
}

#[test]
fn a_dead_node_that_is_noticed_late_turns_a_failure_into_a_restart_elsewhere() {
    let mut scene = Scene::new(2);
    scene.end(0, Fault::Exit, 1, 5000);
    assert_eq!(scene.blame(9000), (Fault::Exit, Some(0)));
    assert_eq!(scene.status.phase, Phase::Stopping(RunState::Failed));

    scene.ranks[1].stopping = Some(Duration::from_secs(1));
    assert_eq!(scene.step(60_000), Step::Wait);
    scene.disrupt(1, RankState::Unreachable, 4000);
    assert_eq!(scene.blame(64_000), (Fault::NodeLost, Some(1)));
    assert_eq!((scene.status.phase, scene.status.nodes_to_avoid()), (Phase::Restarting, vec!["node1"]));
}

#[test]
fn a_gang_that_cannot_be_created_ends_at_its_start_timeout() {
    let mut scene = Scene { status: RunStatus::new(0), ranks: Vec::new(), ..Scene::new(1) };
    assert_eq!(scene.step(899_000), Step::Create(vec![RankId::new(1, 0)]));
    assert_eq!(scene.blame(900_000), (Fault::StartTimeout, Some(0)));
    assert_eq!(scene.status.phase, Phase::Stopping(RunState::Failed));
    assert_eq!(scene.status.causes[0].detail, "it could not be created: the quota is full");
}

#[test]
fn only_time_without_progress_counts_against_a_first_start() {
    let pending = |blocker| {
        let mut scene = Scene::new(1);
        scene.ranks[0].state = RankState::Pending(blocker);
        scene.ranks[0].blocked_for = Duration::from_secs(20);
        scene
    };
    assert_eq!(pending(Blocker::Pulling).step(600_000), Step::Wait);
    assert_eq!(pending(Blocker::ImagePull).step(9000), Step::Wait);
    assert_eq!(pending(Blocker::ImagePull).blame(10_000).0, Fault::CannotStart);

    let mut restart = pending(Blocker::ImagePull);
    restart.status.attempt_began = 1;
    assert_eq!(restart.step(600_000), Step::Wait);
    assert_eq!(restart.blame(901_000).0, Fault::StartTimeout);
}

/// Rank 1 is a helper that may restart alone.
fn with_helper() -> Scene {
    let mut scene = Scene::new(2);
    scene.gang.ranks[1].helper = true;
    scene.gang.ranks[1].restarts = 3;
    scene
}

#[test]
fn a_peer_that_dies_of_a_helpers_disruption_uses_no_failure() {
    let mut both_at_once = with_helper();
    both_at_once.disrupt(1, RankState::Failed(Fault::Evicted), 2000);
    both_at_once.end(0, Fault::Exit, 1, 3000);
    assert_eq!(both_at_once.blame(9000), (Fault::Evicted, Some(1)));

    for (exit_at, expected) in [(20_000, (Fault::Evicted, Some(1))), (600_000, (Fault::Exit, Some(0)))] {
        let mut scene = with_helper();
        scene.disrupt(1, RankState::Failed(Fault::Evicted), 2000);
        scene.store(2000);
        scene.ranks[1] = RankStatus::new(scene.status.rank_id(1), RankState::Running);
        scene.store(5000);
        scene.end(0, Fault::Exit, 1, exit_at);
        assert_eq!(scene.blame(exit_at + 2000), expected);
    }
}

#[test]
fn a_helper_that_keeps_crashing_waits_longer_each_time() {
    let mut scene = with_helper();
    for (restart, backoff) in [(1, 1000), (2, 2000), (3, 4000)] {
        let crashed_at = Millis::from(restart) * 10_000;
        let id = RankId { attempt: 1, rank: 1, restart };
        scene.end(1, Fault::Exit, 4, crashed_at);
        scene.store(crashed_at);
        assert_eq!(scene.step(crashed_at + backoff - 1), Step::Wait);
        assert_eq!(scene.step(crashed_at + backoff), Step::Create(vec![id]));
        scene.ranks[1] = RankStatus::new(id, RankState::Running);
        scene.store(crashed_at + backoff);
    }
}

fn with_stall_timeout(size: usize) -> Scene {
    let mut scene = Scene::new(size);
    scene.gang.policy.stall_timeout_seconds = Some(60);
    scene
}

#[test]
fn a_stall_needs_every_log_and_names_the_rank_that_fell_silent_first() {
    let mut scene = with_stall_timeout(3);
    scene.read(70_000, &[LastWrite::Line(9000), LastWrite::Line(2000)]);
    assert!(matches!(scene.step(70_000), Step::ReadLastWrites(_)));
    scene.read(71_000, &[LastWrite::Line(9000), LastWrite::Line(2000), LastWrite::Line(20_000)]);
    assert_eq!(scene.step(79_000), Step::Wait);
    assert!(matches!(scene.step(80_000), Step::ReadLastWrites(_)));
    scene.read(80_000, &[LastWrite::Line(9000), LastWrite::Line(2000), LastWrite::Line(20_000)]);
    assert_eq!(scene.blame(80_000), (Fault::Stalled, Some(1)));
}

#[test]
fn a_log_that_was_just_rotated_is_no_stall() {
    let mut scene = with_stall_timeout(1);
    scene.read(500_000, &[LastWrite::NoLine { started: 0 }]);
    assert_eq!(scene.step(500_000), Step::Wait);
    scene.read(560_000, &[LastWrite::NoLine { started: 0 }]);
    assert_eq!(scene.blame(560_000), (Fault::Stalled, Some(0)));
}

#[test]
fn warm_ranks_that_are_all_lost_at_once_are_replaced_and_have_not_succeeded() {
    let mut scene = Scene::new(2);
    scene.gang = JobPlan::example(2, 0).into_warm(Dev { idle_seconds: 60, shapes: Vec::new() }).gang;
    for rank in 0..2 {
        scene.end(rank, Fault::Preempted, 143, 1_000);
    }
    while let Step::Store(status) = scene.step(60_000) {
        assert_eq!(status.phase, Phase::Launched);
        scene.status = status;
    }
    let replacements = (0..2).map(|rank| RankId { attempt: 1, rank, restart: 1 }).collect();
    assert_eq!(scene.step(600_000), Step::Create(replacements));
}
