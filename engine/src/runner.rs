//! Takes one stage through its steps: observe, look up, and on a miss lock, run and store the record.

use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{OnceCell, Semaphore};
use tokio_util::sync::CancellationToken;

use crate::failure::Failure;
use crate::history::History;
use crate::key::{Key, StageKey};
use crate::report::{Outcome, Progress};
use crate::stage::{Lookup, Stage};
use crate::store::Store;

pub(crate) type AnyOutput = Arc<dyn Any + Send + Sync>;

/// Shared by all stages of one execution.
pub(crate) struct Runner {
    pub store: Store,
    pub progress: Arc<dyn Progress>,
    pub cancel: CancellationToken,
    pub history: History,
    /// Limits how many stages work at once.
    pub slots: Semaphore,
    /// Of the stages with one key, the first does the work and the others take its result.
    pub results: Mutex<HashMap<StageKey, Arc<OnceCell<StageResult>>>>,
}

#[derive(Clone)]
pub(crate) struct StageResult {
    pub outcome: Outcome,
    pub reason: String,
    /// Without one, the stages that come after cannot start.
    pub output: Option<AnyOutput>,
    pub failure: Option<Failure>,
}

impl StageResult {
    pub(crate) fn without_output(outcome: Outcome, reason: impl Into<String>) -> Self {
        Self { outcome, reason: reason.into(), output: None, failure: None }
    }

    pub(crate) fn failed(failure: Failure) -> Self {
        let reason = failure.message.lines().next().unwrap_or_default().to_owned();
        Self { outcome: Outcome::Failed, reason, output: None, failure: Some(failure) }
    }

    pub(crate) fn interrupted() -> Self {
        Self::without_output(Outcome::Skipped, "interrupted")
    }

    /// A miss still counts as cached if the stage `found` its result elsewhere.
    fn of_miss<Output: Any + Send + Sync>(reason: String, found: Option<String>, output: Option<Output>) -> Self {
        let outcome = if found.is_some() { Outcome::Cached } else { Outcome::Ran };
        let output = output.map(|output| Arc::new(output) as AnyOutput);
        Self { outcome, reason: found.unwrap_or(reason), output, failure: None }
    }
}

pub(crate) struct FinishedStage {
    pub result: StageResult,
    /// `None` if the stage ended before its key was known.
    pub key: Option<StageKey>,
    /// Another stage with the same key did the work.
    pub is_duplicate: bool,
    pub elapsed: Duration,
}

impl FinishedStage {
    pub(crate) fn without_key(result: StageResult) -> Self {
        Self { result, key: None, is_duplicate: false, elapsed: Duration::ZERO }
    }
}

impl Runner {
    pub(crate) async fn run<S: Stage>(self: Arc<Self>, mut stage: S, id: String) -> FinishedStage {
        let mut slot = if S::WAITS { None } else { self.slots.acquire().await.ok() };
        let started = Instant::now();
        let mut key = Key::new(S::KIND, S::REVISION);
        let facts = match self.cancel.run_until_cancelled(self.observe(&mut stage, &mut key)).await {
            Some(Ok(facts)) => facts,
            Some(Err(failure)) => return FinishedStage::without_key(StageResult::failed(failure)),
            None => return FinishedStage::without_key(StageResult::interrupted()),
        };

        let digest = key.digest();
        let shared_result = Arc::clone(self.results.lock().entry(digest).or_default());
        // The map holds one reference and this stage another. With a third, this stage will only wait.
        if Arc::strong_count(&shared_result) > 2 {
            slot = None;
        }
        let mut is_duplicate = true;
        let result = shared_result.get_or_init(async || {
            is_duplicate = false;
            let work = self.look_up_or_run(&stage, &id, &key, digest, facts);
            let ended = if S::WAITS { Some(work.await) } else { self.cancel.run_until_cancelled(work).await };
            match ended {
                Some(Ok(result)) => result,
                Some(Err(failure)) => StageResult::failed(failure),
                None => StageResult::interrupted(),
            }
        });
        let result = result.await.clone();
        drop(slot);

        if result.output.is_some() {
            self.history.remember(id, key, digest);
        }
        FinishedStage { result, key: Some(digest), is_duplicate, elapsed: started.elapsed() }
    }

    fn is_plan(&self) -> bool {
        self.store.is_read_only()
    }

    async fn observe<S: Stage>(&self, stage: &mut S, key: &mut Key) -> Result<S::Facts, Failure> {
        if !self.is_plan() {
            stage.prepare().await?;
        }
        stage.observe(key).await
    }

    async fn look_up_or_run<S: Stage>(
        &self,
        stage: &S,
        id: &str,
        key: &Key,
        digest: StageKey,
        mut facts: S::Facts,
    ) -> Result<StageResult, Failure> {
        let parse = |bytes: &Option<Vec<u8>>| serde_json::from_slice::<S::Record>(bytes.as_ref()?).ok();
        let stored = self.store.get_bytes(digest.0);
        let reason = match stage.lookup(digest, &mut facts, parse(&stored)).await? {
            Lookup::Hit(output) => return self.finish_hit(stage, digest, facts, output).await,
            Lookup::Miss => self.history.explain(id, key, digest),
            Lookup::MissBecause(reason) => reason,
        };
        if self.is_plan() {
            let planned = stage.plan(digest, facts).await?;
            return Ok(StageResult::of_miss(reason, planned.found, planned.output));
        }

        self.cancel.run_until_cancelled(stage.wait_for_turn(digest, &mut facts)).await.transpose()?;
        // A cancellation ends the stages before this one, and so may be what gave it its turn.
        if self.cancel.is_cancelled() {
            return Ok(StageResult::interrupted());
        }
        self.progress.started(id, &reason);
        let _lock = if S::WAITS { None } else { Some(self.store.lock(digest.0).await?) };
        // Another process may have done the work while this one waited for the lock.
        let stored_now = self.store.get_bytes(digest.0);
        if stored_now != stored
            && let Lookup::Hit(output) = stage.lookup(digest, &mut facts, parse(&stored_now)).await?
        {
            return self.finish_hit(stage, digest, facts, output).await;
        }
        // If the run fails or returns no record, the old record must not be used again.
        self.store.forget(digest.0);
        let produced = stage.run(digest, facts).await?;
        if let Some(record) = produced.record {
            self.store.put(digest.0, &record)?;
        }
        Ok(StageResult::of_miss(reason, produced.found, Some(produced.output)))
    }

    async fn finish_hit<S: Stage>(
        &self,
        stage: &S,
        key: StageKey,
        facts: S::Facts,
        output: S::Output,
    ) -> Result<StageResult, Failure> {
        if !self.is_plan() {
            stage.after_hit(key, facts, &output).await?;
        }
        Ok(StageResult { output: Some(Arc::new(output)), ..StageResult::without_output(Outcome::Cached, "unchanged") })
    }
}
