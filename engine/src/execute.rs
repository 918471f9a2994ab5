//! Runs a graph: independent stages side by side, stages with equal keys once, and nothing after a failure that needs it.

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use parking_lot::Mutex;
use petgraph::Direction::{Incoming, Outgoing};
use petgraph::graph::NodeIndex;
use serde::Serialize;
use tokio::sync::{OnceCell, Semaphore, SemaphorePermit};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::failure::Failure;
use crate::graph::{AnyOutput, Graph};
use crate::history::History;
use crate::key::{Key, StageKey};
use crate::stage::{Lookup, Stage};
use crate::store::Store;

/// Keeps the memory of a very wide graph in proportion to the work under way.
const MOST_STARTED: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    /// In a plan: would run.
    Ran,
    Cached,
    Failed,
    Skipped,
    /// In a plan: depends on a result that is not made yet.
    Undecided,
}

#[derive(Clone, Debug)]
pub struct Report {
    pub id: String,
    pub kind: &'static str,
    pub outcome: Outcome,
    pub reason: String,
    pub elapsed: Duration,
    pub failure: Option<Failure>,
    /// The positions of the reports of the stages that this one comes after. Empty until the execution ends.
    pub after: Vec<usize>,
}

pub trait Progress: Send + Sync {
    fn started(&self, _id: &str, _reason: &str) {}
    fn finished(&self, _report: &Report) {}
}

pub struct Execution {
    /// With a store that is only read, nothing runs: the reports are a plan.
    pub store: Store,
    /// Executions with the same scope are compared to say why a stage runs.
    pub scope: String,
    pub parallelism: usize,
    pub progress: Arc<dyn Progress>,
    pub cancel: CancellationToken,
}

pub(crate) struct Shared {
    execution: Execution,
    history: History,
    slots: Semaphore,
    by_key: Mutex<HashMap<StageKey, Arc<OnceCell<Verdict>>>>,
}

#[derive(Clone)]
struct Verdict {
    outcome: Outcome,
    reason: String,
    output: Option<AnyOutput>,
    failure: Option<Failure>,
}

impl Verdict {
    fn new(outcome: Outcome, reason: impl Into<String>, output: Option<AnyOutput>) -> Self {
        Self { outcome, reason: reason.into(), output, failure: None }
    }

    fn failed(failure: Failure) -> Self {
        let reason = failure.message.lines().next().unwrap_or_default().to_owned();
        Self { outcome: Outcome::Failed, reason, output: None, failure: Some(failure) }
    }

    fn interrupted() -> Self {
        Self::new(Outcome::Skipped, "interrupted", None)
    }
}

pub(crate) struct Settled {
    verdict: Verdict,
    key: Option<StageKey>,
    /// Another stage with the same key did the work.
    merged: bool,
    elapsed: Duration,
}

impl Settled {
    fn keyless(verdict: Verdict) -> Self {
        Self { verdict, key: None, merged: false, elapsed: Duration::ZERO }
    }
}

impl Execution {
    /// One report for each distinct stage, in the order in which they were added.
    pub async fn run(self, mut graph: Graph) -> Result<Vec<Report>, Failure> {
        graph.refuse_cycles()?;
        let shared = Arc::new(Shared {
            history: History::open(&self.store, &self.scope),
            slots: Semaphore::new(self.parallelism.max(1)),
            by_key: Mutex::default(),
            execution: self,
        });
        let nodes = &mut graph.nodes;
        let mut waiting: Vec<usize> =
            nodes.node_indices().map(|node| nodes.neighbors_directed(node, Incoming).count()).collect();
        let mut ready: Vec<NodeIndex> = nodes.node_indices().rev().filter(|node| waiting[node.index()] == 0).collect();
        // Why a stage cannot start: the first verdict upstream that left no output.
        let mut blocked: Vec<Option<Verdict>> = vec![None; waiting.len()];
        let mut finished: Vec<Option<(Report, Option<StageKey>)>> = vec![None; waiting.len()];
        let mut running = JoinSet::new();
        loop {
            while running.len() < MOST_STARTED
                && let Some(node) = ready.pop()
            {
                match (blocked[node.index()].take(), nodes[node].start.take()) {
                    (None, Some(start)) => {
                        let work = AssertUnwindSafe(start(Arc::clone(&shared), nodes[node].id.clone())).catch_unwind();
                        let panicked = |_| Settled::keyless(Verdict::failed(Failure::internal("a stage panicked")));
                        running.spawn(work.map(move |settled| (node, settled.unwrap_or_else(panicked))))
                    }
                    (verdict, _) => running
                        .spawn(async move { (node, Settled::keyless(verdict.unwrap_or_else(Verdict::interrupted))) }),
                };
            }
            let Some(joined) = running.join_next().await else { break };
            let (node, Settled { verdict, key, merged, elapsed }) = joined.map_err(Failure::internal)?;
            let (id, kind) = (std::mem::take(&mut nodes[node].id), nodes[node].kind);
            for next in nodes.neighbors_directed(node, Outgoing) {
                let known = &mut blocked[next.index()];
                if verdict.output.is_none() && known.as_ref().is_none_or(|known| known.outcome == Outcome::Undecided) {
                    *known = Some(blocked_by(&id, &verdict));
                }
                waiting[next.index()] -= 1;
                ready.extend((waiting[next.index()] == 0).then_some(next));
            }
            let Verdict { outcome, reason, output, failure } = verdict;
            output.into_iter().for_each(|output| _ = nodes[node].output.set(output));
            let report = Report { id, kind, outcome, reason, elapsed, failure, after: Vec::new() };
            if !merged {
                shared.execution.progress.finished(&report);
            }
            finished[node.index()] = Some((report, key));
        }
        shared.history.save().await;
        Ok(merge_reports(&graph, finished.into_iter().flatten()))
    }
}

fn blocked_by(id: &str, verdict: &Verdict) -> Verdict {
    match verdict.outcome {
        Outcome::Failed => Verdict::new(Outcome::Skipped, format!("{id} failed"), None),
        Outcome::Skipped | Outcome::Undecided => verdict.clone(),
        Outcome::Ran | Outcome::Cached => {
            Verdict::new(Outcome::Undecided, format!("depends on the result of {id}"), None)
        }
    }
}

/// Stages with one key are reported as the first of them, whichever happened to do the work.
fn merge_reports(graph: &Graph, finished: impl Iterator<Item = (Report, Option<StageKey>)>) -> Vec<Report> {
    let mut reports: Vec<Report> = Vec::new();
    let mut by_key = HashMap::new();
    let mut positions = Vec::new();
    for (report, key) in finished {
        let position = key.map_or(reports.len(), |key| *by_key.entry(key).or_insert(reports.len()));
        positions.push(position);
        reports.extend((position == reports.len()).then_some(report));
    }
    for edge in graph.nodes.raw_edges() {
        reports[positions[edge.target().index()]].after.push(positions[edge.source().index()]);
    }
    for report in &mut reports {
        report.after.sort_unstable();
        report.after.dedup();
    }
    reports
}

pub(crate) async fn settle<S: Stage>(mut stage: S, shared: Arc<Shared>, id: String) -> Settled {
    let cancel = &shared.execution.cancel;
    let mut slot = shared.slot::<S>().await;
    let started = Instant::now();
    let mut key = Key::new(S::KIND, S::REVISION);
    let observe = async {
        if !shared.execution.store.is_read_only() {
            stage.prepare().await?;
        }
        stage.observe(&mut key).await
    };
    let facts = match cancel.run_until_cancelled(observe).await {
        Some(Ok(facts)) => facts,
        Some(Err(failure)) => return Settled::keyless(Verdict::failed(failure)),
        None => return Settled::keyless(Verdict::interrupted()),
    };
    let digest = key.digest();
    let cell = Arc::clone(shared.by_key.lock().entry(digest).or_default());
    if Arc::strong_count(&cell) > 2 {
        // Waiting for a twin takes no slot.
        slot = None;
    }
    let mut merged = true;
    let work = cell.get_or_init(async || {
        merged = false;
        let work = shared.decide(&stage, &id, &key, digest, facts);
        let result = if S::WAITS { Some(work.await) } else { cancel.run_until_cancelled(work).await };
        result.unwrap_or_else(|| Ok(Verdict::interrupted())).unwrap_or_else(Verdict::failed)
    });
    let verdict = work.await.clone();
    drop(slot);
    if verdict.output.is_some() {
        shared.history.note(id, key, digest);
    }
    Settled { verdict, key: Some(digest), merged, elapsed: started.elapsed() }
}

impl Shared {
    async fn slot<S: Stage>(&self) -> Option<SemaphorePermit<'_>> {
        if S::WAITS { None } else { self.slots.acquire().await.ok() }
    }

    async fn decide<S: Stage>(
        &self,
        stage: &S,
        id: &str,
        key: &Key,
        digest: StageKey,
        mut facts: S::Facts,
    ) -> Result<Verdict, Failure> {
        let store = &self.execution.store;
        let erase = |output: S::Output| Arc::new(output) as AnyOutput;
        let parse = |bytes: &Option<Vec<u8>>| serde_json::from_slice::<S::Record>(bytes.as_ref()?).ok();
        let ended = |found: Option<String>, reason, output| match found {
            Some(place) => Ok(Verdict::new(Outcome::Cached, place, output)),
            None => Ok(Verdict::new(Outcome::Ran, reason, output)),
        };

        let stored = store.get_bytes(digest.0);
        let reason = match stage.lookup(digest, &mut facts, parse(&stored)).await? {
            Lookup::Hit(output) => return self.finish_hit(stage, digest, facts, output).await,
            Lookup::Miss => self.history.explain(id, key, digest),
            Lookup::MissBecause(reason) => reason,
        };
        if store.is_read_only() {
            let planned = stage.plan(digest, facts).await?;
            return ended(planned.found, reason, planned.output.map(erase));
        }
        self.execution.progress.started(id, &reason);
        let _lock = if S::WAITS { None } else { Some(store.lock(digest.0).await?) };
        // Another process may have done the work while this one waited for the lock.
        let newer = store.get_bytes(digest.0);
        if newer != stored
            && let Lookup::Hit(output) = stage.lookup(digest, &mut facts, parse(&newer)).await?
        {
            return self.finish_hit(stage, digest, facts, output).await;
        }
        // A run that fails or leaves no record must not let an older record stand.
        store.forget(digest.0);
        let produced = stage.run(digest, facts).await?;
        if let Some(record) = produced.record {
            store.put(digest.0, &record)?;
        }
        ended(produced.found, reason, Some(erase(produced.output)))
    }

    async fn finish_hit<S: Stage>(
        &self,
        stage: &S,
        key: StageKey,
        facts: S::Facts,
        output: S::Output,
    ) -> Result<Verdict, Failure> {
        if !self.execution.store.is_read_only() {
            stage.after_hit(key, facts, &output).await?;
        }
        Ok(Verdict::new(Outcome::Cached, "unchanged", Some(Arc::new(output))))
    }
}
