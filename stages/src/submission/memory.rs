//! A backend in memory, for the simulation. Each call takes a random time, and during an outage it may fail before or
//! after its effect. It checks the rules of scheduling whenever a run is stored.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use podwright_launch::{
    Backend, CallerVariables, Error, ExecRequest, ExecSession, Fault, LastWrite, LineBuffer, Observer, Process, RankId,
    RankState, RankStatus, Run, RunFilter, RunHandle, RunRecord, RunState, RunStatus, Storage, StorageOptions,
    Submission, SubmissionRecord, SubmissionStore, SupervisorImage, Work,
};
use tokio::net::TcpStream;
use tokio_util::sync::CancellationToken;

pub(super) struct World {
    pub rng: fastrand::Rng,
    pub is_in_outage: bool,
    /// The jobs whose ranks exit with 1.
    pub failing: HashSet<String>,
    pub runs: BTreeMap<String, RunRecord>,
    /// Each run has one, under the run's name.
    pub ranks: BTreeMap<String, SimulatedRank>,
    pub submissions: BTreeMap<String, StoredSubmission>,
    /// The job of each run that was stored.
    pub starts: Vec<String>,
    /// A stage's panic would only fail the stage.
    pub broken_rules: Vec<String>,
}

pub(super) struct SimulatedRank {
    pub status: RankStatus,
    ticks_left: u32,
    fails: bool,
}

pub(super) struct StoredSubmission {
    pub record: SubmissionRecord,
    work: Work,
}

impl SimulatedRank {
    fn end(&mut self, exit_code: i32) {
        if self.status.alive {
            self.status.alive = false;
            self.status.exit_code = Some(exit_code);
            self.status.state = if exit_code == 0 { RankState::Succeeded } else { RankState::Failed(Fault::Exit) };
        }
    }
}

impl World {
    pub(super) fn tick(&mut self) {
        for rank in self.ranks.values_mut() {
            rank.ticks_left = rank.ticks_left.saturating_sub(1);
            if rank.ticks_left == 0 {
                rank.end(i32::from(rank.fails));
            }
        }
    }

    fn check_start(&mut self, run: &Run) {
        let job = &run.plan.job;
        if self.starts.contains(job) {
            self.broken_rules.push(format!("{job} started twice"));
        }
        for need in &run.plan.needs {
            let served = self.runs.values().find(|other| run.inputs.get(need) == Some(&other.run.output));
            if served.is_none_or(|record| record.status.state() != RunState::Succeeded) {
                self.broken_rules.push(format!("{job} started before {need} had succeeded"));
            }
        }
        let is_sibling = |other: &&RunRecord| other.run.plan.declared_name() == run.plan.declared_name();
        let live = self.runs.values().filter(is_sibling).filter(|other| !other.status.is_finished()).count();
        if run.plan.cell.as_ref().and_then(|cell| cell.max_parallel).is_some_and(|limit| live >= limit as usize) {
            self.broken_rules.push(format!("{job} started beside {live} other cells"));
        }
        self.starts.push(job.clone());
    }
}

#[derive(Clone)]
pub(super) struct Memory(pub Arc<Mutex<World>>);

fn unsupported<T>() -> Result<T, Error> {
    Err(Error::new("the simulation has no such thing", ""))
}

impl Memory {
    pub(super) fn new(rng: fastrand::Rng) -> Self {
        Self(Arc::new(Mutex::new(World {
            rng,
            is_in_outage: false,
            failing: HashSet::new(),
            runs: BTreeMap::new(),
            ranks: BTreeMap::new(),
            submissions: BTreeMap::new(),
            starts: Vec::new(),
            broken_rules: Vec::new(),
        })))
    }

    async fn delay(&self) {
        let turns = {
            let rng = &mut self.0.lock().rng;
            if rng.u8(..20) == 0 { rng.u32(1..60) } else { rng.u32(1..3) }
        };
        for _ in 0..turns {
            tokio::task::yield_now().await;
        }
    }

    async fn travel(&self) -> Result<(), Error> {
        self.delay().await;
        let mut world = self.0.lock();
        if world.is_in_outage && world.rng.bool() { Err(Error::transient("the server is away", "")) } else { Ok(()) }
    }

    async fn call<T>(&self, effect: impl FnOnce(&mut World) -> T) -> Result<T, Error> {
        self.travel().await?;
        let answer = effect(&mut self.0.lock());
        self.travel().await.map(|()| answer)
    }

    /// For calls after whose failure the real code waits by the clock.
    async fn sure_call<T>(&self, effect: impl FnOnce(&mut World) -> T) -> T {
        self.delay().await;
        let answer = effect(&mut self.0.lock());
        self.delay().await;
        answer
    }

    async fn handle(&self, record: RunRecord) -> Result<Box<dyn RunHandle>, Error> {
        let mut handle = MemoryRun { memory: self.clone(), record, rank: None };
        handle.refresh().await?;
        Ok(Box::new(handle))
    }
}

#[async_trait]
impl Backend for Memory {
    async fn list(&self, filter: RunFilter<'_>) -> Result<Vec<RunRecord>, Error> {
        let fits = |record: &&RunRecord| {
            filter.job.is_none_or(|job| job == record.run.plan.job || job == record.run.plan.declared_name())
        };
        let list = |world: &mut World| world.runs.values().filter(fits).cloned().collect();
        // A sweep remembers a failed listing for some seconds.
        if filter.job.is_some_and(|job| job.starts_with("sweep")) {
            Ok(self.sure_call(list).await)
        } else {
            self.call(list).await
        }
    }

    async fn load(&self, name: &str) -> Result<Option<RunRecord>, Error> {
        self.call(|world| world.runs.get(name).cloned()).await
    }

    async fn check(&self, _: &Run) -> Result<Vec<String>, Error> {
        self.call(|_| Vec::new()).await
    }

    async fn insert(&self, record: &RunRecord) -> Result<Option<Box<dyn RunHandle>>, Error> {
        let insert = |world: &mut World| {
            let is_free = !world.runs.contains_key(&record.run.name);
            if is_free {
                world.check_start(&record.run);
                world.runs.insert(record.run.name.clone(), record.clone());
            }
            is_free
        };
        if self.call(insert).await? { self.handle(record.clone()).await.map(Some) } else { Ok(None) }
    }

    async fn remove(&self, _: &RunRecord) -> Result<(), Error> {
        unsupported()
    }

    fn output_folder(&self, _: &Run) -> Option<String> {
        None
    }

    fn has_output(&self, _: &Run) -> bool {
        true
    }

    async fn output_owner(&self, _: &str) -> Result<Option<String>, Error> {
        unsupported()
    }

    async fn swap_output_owner(&self, _: &Run, _: Option<&str>) -> Result<bool, Error> {
        unsupported()
    }

    fn submissions(&self) -> &dyn SubmissionStore {
        self
    }

    async fn open(&self, record: RunRecord) -> Result<Box<dyn RunHandle>, Error> {
        self.travel().await?;
        self.handle(record).await
    }

    fn processes(&self, _: &Run, _: u32, _: &str) -> Result<Vec<Process>, Error> {
        unsupported()
    }

    fn storage(&self, _: &Run, _: StorageOptions) -> Result<Storage, Error> {
        unsupported()
    }

    async fn forward(&self, _: &Run, _: RankId, _: u16, _: &mut TcpStream) -> Result<(), Error> {
        unsupported()
    }

    async fn exec(&self, _: &Run, _: RankId, _: ExecRequest) -> Result<ExecSession, Error> {
        unsupported()
    }

    async fn read_log(&self, _: &Run, _: RankId, _: &CancellationToken, _: &mut LineBuffer) -> Result<(), Error> {
        unsupported()
    }

    async fn log_tail(&self, _: &Run, _: RankId) -> Vec<u8> {
        Vec::new()
    }
}

#[async_trait]
impl SubmissionStore for Memory {
    async fn list(&self, _: Option<&str>) -> Result<Vec<SubmissionRecord>, Error> {
        self.call(|world| world.submissions.values().map(|stored| stored.record.clone()).collect()).await
    }

    async fn load(&self, name: &str) -> Result<Option<SubmissionRecord>, Error> {
        self.call(|world| world.submissions.get(name).map(|stored| stored.record.clone())).await
    }

    async fn insert(&self, record: &SubmissionRecord, work: &Work) -> Result<bool, Error> {
        self.call(|world| {
            let stored = StoredSubmission { record: record.clone(), work: work.clone() };
            world.submissions.entry(record.submission.name.clone()).or_insert(stored).record.submission.id
                == record.submission.id
        })
        .await
    }

    async fn work(&self, submission: &Submission) -> Result<Option<Work>, Error> {
        self.call(|world| world.submissions.get(&submission.name).map(|stored| stored.work.clone())).await
    }

    async fn swap_status(&self, record: &SubmissionRecord) -> Result<bool, Error> {
        self.call(|world| {
            let stored = &mut world.submissions.get_mut(&record.submission.name).unwrap().record.status;
            let is_next = stored.serial + 1 == record.status.serial;
            if is_next {
                let mut new_jobs = record.status.jobs.iter().filter(|(job, _)| !stored.jobs.contains_key(*job));
                if stored.is_cancelled() && new_jobs.any(|(_, progress)| !progress.has_ended()) {
                    world.broken_rules.push("a job began after the cancel".to_owned());
                }
                *stored = record.status.clone();
            }
            is_next
        })
        .await
    }

    async fn pause(&self) {
        for _ in 0..5 {
            self.delay().await;
        }
    }

    async fn remove(&self, _: &Submission) -> Result<(), Error> {
        unsupported()
    }

    /// The simulation starts them.
    async fn start_supervisor(
        &self,
        _: &Submission,
        _: &Work,
        _: Option<&CallerVariables>,
        _: &dyn Observer,
    ) -> Result<(), Error> {
        Ok(())
    }

    async fn is_supervised(&self, _: &Submission) -> bool {
        true
    }

    async fn begin_supervising(&self, _: &Submission) -> CallerVariables {
        CallerVariables::default()
    }
}

struct MemoryRun {
    memory: Memory,
    record: RunRecord,
    rank: Option<RankStatus>,
}

impl MemoryRun {
    /// The effect gets the run's name. What is then stored is read back.
    async fn act(&mut self, effect: impl FnOnce(&mut World, &String)) -> Result<(), Error> {
        let name = self.record.run.name.clone();
        let act = |world: &mut World| {
            effect(world, &name);
            (world.runs[&name].clone(), world.ranks.get(&name).map(|rank| rank.status.clone()))
        };
        (self.record, self.rank) = self.memory.sure_call(act).await;
        Ok(())
    }
}

#[async_trait]
impl RunHandle for MemoryRun {
    fn record(&self) -> &RunRecord {
        &self.record
    }

    fn ranks(&self) -> Vec<RankStatus> {
        self.rank.iter().cloned().collect()
    }

    fn reporting_lag(&self) -> Duration {
        Duration::ZERO
    }

    async fn refresh(&mut self) -> Result<(), Error> {
        self.act(|_, _| ()).await
    }

    async fn wait(&mut self) -> Result<(), Error> {
        self.refresh().await
    }

    async fn last_writes(&mut self, _: &[RankId]) -> BTreeMap<RankId, LastWrite> {
        BTreeMap::new()
    }

    async fn store(&mut self, status: RunStatus) -> Result<(), Error> {
        self.act(|world, name| {
            let stored = &mut world.runs.get_mut(name).unwrap().status;
            if stored.serial + 1 == status.serial {
                *stored = status;
            }
        })
        .await
    }

    async fn create(&mut self, ranks: &[RankId], _: &CancellationToken, _: &dyn Observer) -> Result<(), Error> {
        self.act(|world, name| {
            let rank = SimulatedRank {
                status: RankStatus::new(ranks[0], RankState::Running),
                ticks_left: world.rng.u32(1..150),
                fails: world.failing.contains(&world.runs[name].run.plan.job),
            };
            world.ranks.entry(name.clone()).or_insert(rank);
        })
        .await
    }

    async fn stop(&mut self, _: &[RankId]) -> Result<(), Error> {
        self.act(|world, name| world.ranks.get_mut(name).unwrap().end(143)).await
    }

    async fn abandon(&mut self, ranks: &[RankId]) -> Result<(), Error> {
        self.stop(ranks).await
    }

    async fn delete_attempt_resources(&mut self, _: u32) -> Result<(), Error> {
        Ok(())
    }

    async fn detach(&mut self, _: Option<&SupervisorImage>, _: &dyn Observer) -> Result<(), Error> {
        unsupported()
    }
}
