//! Random DAGs through the real submission code and engine, with failures, outages, cancels, supervisors that crash and
//! supervisors that overlap. Each DAG is submitted twice, so the second time meets the first one's runs.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use async_trait::async_trait;
use fastrand::Rng;
use podwright_engine::{Failure, Progress, Store};
use podwright_launch::{
    Backend, JobPlan, Observer, RankStatus, Run, RunRecord, RunState, Submission, SubmissionStatus, SubmitRequest,
    Work, cancel_submission, decode_plan, outlast_outage, submit,
};
use podwright_spec::{Cell, Restarts};
use serde_json::Value;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::memory::Memory;
use super::supervise;

const SEEDS: u64 = 100;
/// After this many ticks nothing more goes wrong.
const TROUBLED_TICKS: u32 = 2_000;
const MOST_TICKS: u32 = 50_000;

struct Silent;

impl Progress for Silent {}

#[async_trait]
impl Observer for Silent {
    fn changed(&self, _: &RunRecord, _: &[RankStatus]) {}
    fn note(&self, _: String) {}
    fn warn(&self, _: String) {}
    fn wants_output(&self) -> bool {
        false
    }
    async fn output(&self, _: &Run, _: usize, _: Vec<u8>) {}
}

fn one_rank_plan() -> JobPlan {
    let record: Value = serde_json::from_str(include_str!("../../../tests/spine/record-v1.json")).unwrap();
    let mut plan = decode_plan(record["run"].to_string().as_bytes()).unwrap();
    plan.gang.shapes[0].settings.command = None;
    plan.gang.policy.timeout_seconds = None;
    plan.gang.policy.restarts = Restarts::Total(0);
    plan
}

fn random_plans(rng: &mut Rng) -> Vec<Arc<JobPlan>> {
    let model = one_rank_plan();
    let mut plans: Vec<Arc<JobPlan>> = Vec::new();
    for number in 0..rng.u32(1..6) {
        let earlier: Vec<String> = plans.iter().map(|plan| plan.job.clone()).collect();
        let max_parallel = rng.choice([None, Some(1), Some(2), Some(3)]).unwrap();
        let cell = |value: u32| Some(Cell { matrix: [("x".to_owned(), value.to_string())].into(), max_parallel });
        let cells = if rng.bool() { vec![None] } else { (0..rng.u32(2..7)).map(cell).collect() };
        for cell in cells {
            let job = cell.as_ref().map_or(format!("job{number}"), |cell| cell.name(&format!("sweep{number}")));
            let needs = earlier.iter().filter(|_| rng.u8(..5) == 0).cloned().collect();
            let fingerprint = Some(job.clone());
            plans.push(Arc::new(JobPlan { job, cell, needs, cache: rng.u8(..8) > 0, fingerprint, ..model.clone() }));
        }
    }
    plans
}

/// How often each trouble came, so that a simulation that has gone tame fails.
#[derive(Debug, Default)]
struct Tally {
    crashes: u32,
    overlaps: u32,
    cancels: u32,
    failures: usize,
    reuses: usize,
}

struct Simulation<'a> {
    seed: u64,
    rng: Rng,
    memory: Memory,
    backend: Arc<dyn Backend>,
    store: &'a Store,
    plans: Vec<Arc<JobPlan>>,
    tally: &'a mut Tally,
}

impl Simulation<'_> {
    async fn submit(&self, rerun: &BTreeSet<String>) -> Arc<Submission> {
        let work = Work { plans: self.plans.clone(), rerun: rerun.clone(), replace: false };
        let request = SubmitRequest { workflow: self.plans[0].workflow.clone(), work, ..SubmitRequest::default() };
        let (observer, interrupt): (Arc<dyn Observer>, _) = (Arc::new(Silent), CancellationToken::new());
        let submit = async || submit(&self.backend, &request, &observer, &interrupt).await.unwrap().record.submission;
        if !rerun.is_empty() {
            return submit().await;
        }
        let (one, other) = tokio::join!(submit(), submit());
        assert_eq!(one, other, "seed {}", self.seed);
        one
    }

    fn start_supervisor(&self, submission: &Submission) -> JoinHandle<Result<(), Failure>> {
        let (backend, name, store) = (Arc::clone(&self.backend), submission.name.clone(), self.store.clone());
        tokio::spawn(async move { supervise(&backend, &name, &store, &Arc::new(Silent)).await })
    }

    fn start_cancel(&self, submission: &Arc<Submission>) -> JoinHandle<()> {
        let (backend, submission) = (Arc::clone(&self.backend), Arc::clone(submission));
        tokio::spawn(async move {
            let observer: Arc<dyn Observer> = Arc::new(Silent);
            let cancel = || cancel_submission(&backend, &submission, &observer);
            outlast_outage(backend.submissions(), &Silent, cancel).await.unwrap();
        })
    }

    /// Returns whether it was told to cancel.
    async fn run_to_end(&mut self, submission: &Arc<Submission>) -> bool {
        let cancel_at = (self.rng.u8(..4) == 0).then(|| self.rng.u32(..700));
        let mut cancel = None;
        let mut supervisors = vec![self.start_supervisor(submission)];
        let mut replacement_at = None;
        for tick in 0.. {
            assert!(tick < MOST_TICKS, "seed {}: it never ends: {:#?}", self.seed, self.status(submission));
            tokio::task::yield_now().await;
            self.memory.0.lock().tick();
            let is_troubled = tick < TROUBLED_TICKS;
            if self.rng.u8(..100) == 0 {
                self.memory.0.lock().is_in_outage = is_troubled && self.rng.u8(..3) == 0;
            }
            if cancel_at == Some(tick) {
                cancel = Some(self.start_cancel(submission));
                self.tally.cancels += 1;
            }
            if let Some(position) = supervisors.iter().position(JoinHandle::is_finished) {
                supervisors.swap_remove(position).await.unwrap().unwrap();
            }
            if is_troubled && !supervisors.is_empty() && self.rng.u8(..150) == 0 {
                supervisors.swap_remove(self.rng.usize(..supervisors.len())).abort();
                replacement_at = Some(tick + self.rng.u32(1..100));
                self.tally.crashes += 1;
            }
            let overlaps = is_troubled && supervisors.len() == 1 && self.rng.u32(..400) == 0;
            self.tally.overlaps += u32::from(overlaps);
            if replacement_at.take_if(|at| *at == tick).is_some() || overlaps {
                supervisors.push(self.start_supervisor(submission));
            }
            if supervisors.is_empty() && replacement_at.is_none() && cancel.as_ref().is_none_or(JoinHandle::is_finished)
            {
                break;
            }
        }
        self.memory.0.lock().is_in_outage = false;
        let Some(cancel) = cancel else { return false };
        cancel.await.unwrap();
        true
    }

    fn status(&self, submission: &Submission) -> SubmissionStatus {
        self.memory.0.lock().submissions[&submission.name].record.status.clone()
    }

    /// `earlier` has the jobs that have a success to reuse. Returns those that have one afterwards.
    async fn round(&mut self, earlier: &HashSet<String>) -> HashSet<String> {
        let jobs = self.plans.iter().map(|plan| plan.job.clone());
        let failing: HashSet<String> = jobs.clone().filter(|_| self.rng.u8(..8) == 0).collect();
        let rerun: BTreeSet<String> = jobs.filter(|_| self.rng.u8(..25) == 0).collect();
        self.memory.0.lock().failing = failing.clone();
        let submission = self.submit(&rerun).await;
        let was_told_to_cancel = self.run_to_end(&submission).await;

        let status = self.status(&submission);
        let context = format!("seed {}: {status:#?}", self.seed);
        let mut world = self.memory.0.lock();
        let starts = std::mem::take(&mut world.starts);
        assert_eq!(world.broken_rules, [""; 0], "{context}");
        assert!(status.is_finished() && (was_told_to_cancel || !status.is_cancelled()), "{context}");
        assert!(world.runs.values().all(|record| record.status.is_finished()), "{context}");
        assert!(world.ranks.values().all(|rank| !rank.status.alive), "{context}");

        // What `run` would have done, had nothing gone wrong but the jobs themselves.
        let mut succeeded = HashSet::new();
        let mut reused = HashSet::new();
        for plan in &self.plans {
            let job = &plan.job;
            let is_ready = plan.needs.iter().all(|need| succeeded.contains(need));
            let is_unchanged = earlier.contains(job) && plan.needs.iter().all(|need| reused.contains(need));
            let is_reused = is_ready && is_unchanged && plan.cache && !rerun.contains(job);
            let is_started = is_ready && !is_reused;
            if is_reused {
                reused.insert(job.clone());
            }
            if is_reused || (is_started && !failing.contains(job)) {
                succeeded.insert(job.clone());
            }
            assert!(is_started || !starts.contains(job), "{job} started; {context}");
            if !status.is_cancelled() {
                let state = if succeeded.contains(job) { RunState::Succeeded } else { RunState::Failed };
                assert_eq!(starts.contains(job), is_started, "{job}; {context}");
                assert_eq!(status.jobs.get(job).map(|it| it.state), is_ready.then_some(state), "{job}; {context}");
            }
        }
        if !status.is_cancelled() {
            assert_eq!(status.state() == RunState::Succeeded, succeeded.len() == self.plans.len(), "{context}");
        }
        self.tally.reuses += reused.len();
        self.tally.failures += status.jobs.values().filter(|job| job.state == RunState::Failed).count();
        let successes = world.runs.values().filter(|record| record.status.state() == RunState::Succeeded);
        successes.map(|record| record.run.plan.job.clone()).collect()
    }
}

#[tokio::test]
async fn no_job_starts_twice_or_too_early_or_past_its_limit_and_every_submission_ends() {
    let seeds = std::env::var("PODWRIGHT_TEST_SEEDS").map_or(SEEDS, |count| count.parse().unwrap());
    let scratch = tempfile::tempdir().unwrap();
    let store = Store::open(scratch.path()).unwrap();
    let mut tally = Tally::default();
    for seed in 0..seeds {
        let mut rng = Rng::with_seed(seed);
        // Runs' ids come from this thread's generator.
        fastrand::seed(seed);
        let memory = Memory::new(rng.fork());
        let plans = random_plans(&mut rng);
        let backend = Arc::new(memory.clone());
        let mut simulation = Simulation { seed, rng, memory, backend, store: &store, plans, tally: &mut tally };
        let successes = simulation.round(&HashSet::new()).await;
        simulation.round(&successes).await;
    }
    let Tally { crashes, overlaps, cancels, failures, reuses } = tally;
    assert!(crashes > 100 && overlaps > 30 && cancels > 20 && failures > 30 && reuses > 100, "{tally:?}");
}
