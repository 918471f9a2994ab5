//! Runs a graph: independent stages in parallel, stages with equal keys once, and no stage that needs a failed one.

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures::FutureExt;
use parking_lot::Mutex;
use petgraph::Direction::{Incoming, Outgoing};
use petgraph::graph::NodeIndex;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::failure::Failure;
use crate::graph::Graph;
use crate::history::History;
use crate::key::StageKey;
use crate::report::{Outcome, Progress, Report};
use crate::runner::{FinishedStage, Runner, StageResult};
use crate::store::Store;

/// Bounds the memory that a very wide graph takes. Stages that wait do not count: they may wait for one not yet started.
const MOST_STARTED: usize = 1024;

pub struct Execution {
    /// With a read-only store nothing runs, and the reports are a plan.
    pub store: Store,
    /// To say why a stage runs, it is compared with the last execution that had the same scope.
    pub scope: String,
    pub parallelism: usize,
    pub progress: Arc<dyn Progress>,
    pub cancel: CancellationToken,
}

impl Execution {
    /// One report for each distinct stage, in the order in which they were added.
    pub async fn run(self, graph: Graph) -> Result<Vec<Report>, Failure> {
        graph.refuse_cycles()?;
        let runner = Arc::new(Runner {
            history: History::open(&self.store, &self.scope),
            slots: Semaphore::new(self.parallelism.max(1)),
            results: Mutex::default(),
            store: self.store,
            progress: self.progress,
            cancel: self.cancel,
        });
        let mut scheduler = Scheduler::new(graph, Arc::clone(&runner));
        scheduler.start_ready_stages();
        while let Some(joined) = scheduler.running.join_next().await {
            let (node, finished) = joined.map_err(Failure::internal)?;
            scheduler.finish(node, finished);
            scheduler.start_ready_stages();
        }
        runner.history.save().await;
        Ok(scheduler.into_reports())
    }
}

struct Scheduler {
    graph: Graph,
    runner: Arc<Runner>,
    /// One for each node of the graph.
    states: Vec<StageState>,
    ready: Vec<NodeIndex>,
    running: JoinSet<(NodeIndex, FinishedStage)>,
    /// How many of the running stages count against `MOST_STARTED`.
    working: usize,
}

#[derive(Default)]
struct StageState {
    unfinished_dependencies: usize,
    /// The result that the stage gets without starting, because a dependency has no output.
    blocked: Option<StageResult>,
    report: Option<Report>,
    key: Option<StageKey>,
}

impl Scheduler {
    fn new(graph: Graph, runner: Arc<Runner>) -> Self {
        let mut states = Vec::with_capacity(graph.nodes.node_count());
        let mut ready = Vec::new();
        for node in graph.nodes.node_indices() {
            let unfinished_dependencies = graph.nodes.neighbors_directed(node, Incoming).count();
            if unfinished_dependencies == 0 {
                ready.push(node);
            }
            states.push(StageState { unfinished_dependencies, ..StageState::default() });
        }
        // The list is taken from its end, and stages should start in the order in which they were added.
        ready.reverse();
        Self { graph, runner, states, ready, running: JoinSet::new(), working: 0 }
    }

    fn start_ready_stages(&mut self) {
        while self.working < MOST_STARTED
            && let Some(node) = self.ready.pop()
        {
            self.working += usize::from(!self.graph.nodes[node].waits);
            let start = self.graph.nodes[node].start.take();
            if let Some(result) = self.states[node.index()].blocked.take() {
                self.running.spawn(async move { (node, FinishedStage::without_key(result)) });
            } else if let Some(start) = start {
                let work = start(Arc::clone(&self.runner), self.graph.nodes[node].id.clone());
                self.running.spawn(async move {
                    let finished = AssertUnwindSafe(work).catch_unwind().await.unwrap_or_else(|_| {
                        FinishedStage::without_key(StageResult::failed(Failure::internal("a stage panicked")))
                    });
                    (node, finished)
                });
            }
        }
    }

    fn finish(&mut self, node: NodeIndex, finished: FinishedStage) {
        let FinishedStage { result, key, is_duplicate, elapsed } = finished;
        self.working -= usize::from(!self.graph.nodes[node].waits);
        let id = std::mem::take(&mut self.graph.nodes[node].id);
        for next in self.graph.nodes.neighbors_directed(node, Outgoing) {
            let state = &mut self.states[next.index()];
            // A failure says more than a plan's "undecided", so it replaces that.
            let has_reason = state.blocked.as_ref().is_some_and(|blocked| blocked.outcome != Outcome::Undecided);
            if result.output.is_none() && !has_reason {
                state.blocked = Some(blocked_by(&id, &result));
            }
            state.unfinished_dependencies -= 1;
            if state.unfinished_dependencies == 0 {
                self.ready.push(next);
            }
        }

        let StageResult { outcome, reason, output, failure } = result;
        let stage = &self.graph.nodes[node];
        if let Some(output) = output {
            _ = stage.output.set(output);
        }
        let report = Report { id, kind: stage.kind, outcome, reason, elapsed, failure, after: Vec::new() };
        if !is_duplicate {
            self.runner.progress.finished(&report);
        }
        let state = &mut self.states[node.index()];
        state.report = Some(report);
        state.key = key;
    }

    /// Stages with one key are reported as the first of them, whichever happened to do the work.
    fn into_reports(self) -> Vec<Report> {
        let mut reports: Vec<Report> = Vec::new();
        let mut position_of_key = HashMap::new();
        let mut position_of_node = Vec::new();
        for state in self.states {
            let position = match state.key {
                Some(key) => *position_of_key.entry(key).or_insert(reports.len()),
                None => reports.len(),
            };
            position_of_node.push(position);
            if position == reports.len() {
                reports.extend(state.report);
            }
        }
        for edge in self.graph.nodes.raw_edges() {
            reports[position_of_node[edge.target().index()]].after.push(position_of_node[edge.source().index()]);
        }
        for report in &mut reports {
            report.after.sort_unstable();
            report.after.dedup();
        }
        reports
    }
}

/// The result of a stage whose dependency `id` has no output.
fn blocked_by(id: &str, dependency: &StageResult) -> StageResult {
    match dependency.outcome {
        Outcome::Failed => StageResult::without_output(Outcome::Skipped, format!("{id} failed")),
        Outcome::Skipped | Outcome::Undecided => dependency.clone(),
        Outcome::Ran | Outcome::Cached => {
            StageResult::without_output(Outcome::Undecided, format!("depends on the result of {id}"))
        }
    }
}
