//! The stages and the order among them.

use std::marker::PhantomData;
use std::sync::{Arc, OnceLock};

use futures::future::BoxFuture;
use petgraph::algo::{kosaraju_scc, toposort};
use petgraph::graph::{DiGraph, NodeIndex};

use crate::failure::Failure;
use crate::runner::{AnyOutput, FinishedStage, Runner};
use crate::stage::Stage;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StageIndex(pub(crate) NodeIndex);

/// Gives later stages a stage's output.
pub struct Handle<Output> {
    index: StageIndex,
    output: Arc<OnceLock<AnyOutput>>,
    output_type: PhantomData<fn() -> Output>,
}

impl<Output> Clone for Handle<Output> {
    fn clone(&self) -> Self {
        Self { index: self.index, output: Arc::clone(&self.output), output_type: PhantomData }
    }
}

impl<Output: Send + Sync + 'static> Handle<Output> {
    pub fn index(&self) -> StageIndex {
        self.index
    }

    /// Fails unless the stage has succeeded. A stage that comes after it can count on that.
    pub fn get(&self) -> Result<Arc<Output>, Failure> {
        let output = self.output.get().and_then(|output| Arc::clone(output).downcast().ok());
        output.ok_or_else(|| Failure::internal("a stage's output was read before it was made"))
    }
}

/// Starts a stage, whatever its type, under the given id.
pub(crate) type Start = Box<dyn FnOnce(Arc<Runner>, String) -> BoxFuture<'static, FinishedStage> + Send>;

pub(crate) struct Node {
    pub id: String,
    pub kind: &'static str,
    pub waits: bool,
    pub start: Option<Start>,
    pub output: Arc<OnceLock<AnyOutput>>,
}

#[derive(Default)]
pub struct Graph {
    pub(crate) nodes: DiGraph<Node, ()>,
}

impl Graph {
    /// `id` must be unique, and the same from one execution to the next.
    pub fn add<S: Stage>(
        &mut self,
        id: String,
        after: impl IntoIterator<Item = StageIndex>,
        stage: S,
    ) -> Handle<S::Output> {
        let output = Arc::default();
        let start: Start = Box::new(|runner, id| Box::pin(runner.run(stage, id)));
        let index = StageIndex(self.nodes.add_node(Node {
            id,
            kind: S::KIND,
            waits: S::WAITS,
            start: Some(start),
            output: Arc::clone(&output),
        }));
        for before in after {
            self.order(before, index);
        }
        Handle { index, output, output_type: PhantomData }
    }

    pub fn order(&mut self, before: StageIndex, after: StageIndex) {
        self.nodes.add_edge(before.0, after.0, ());
    }

    pub(crate) fn refuse_cycles(&self) -> Result<(), Failure> {
        let Err(cycle) = toposort(&self.nodes, None) else { return Ok(()) };
        let mut members =
            kosaraju_scc(&self.nodes).into_iter().find(|group| group.contains(&cycle.node_id())).unwrap_or_default();
        members.sort();
        let ids: Vec<&str> = members.iter().map(|&member| self.nodes[member].id.as_str()).collect();
        Err(Failure::misuse(
            format!("these stages wait for each other: {}", ids.join(", ")),
            "remove one of the dependencies",
        ))
    }
}
