//! Opens streams: to a folder, which is served here, or to a rank, through one step on its node for all of them.

use std::collections::HashMap;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::Command;
use tokio::time::timeout;

use super::Server;
use crate::backend::INTERNAL_COMMAND;
use crate::backends::slurm::NODE_TASK;
use crate::backends::slurm::channel::Channel;
use crate::backends::slurm::job::{Seat, seats};
use crate::backends::slurm::ledger::EntryState;
use crate::backends::slurm::protocol::{
    Answer, GREETING, NodeRequest, PING_EVERY, RankProcess, StreamId, StreamRequest, StreamTarget, pack,
};
use crate::backends::slurm::root::removed;
use crate::backends::slurm::streams::Streams;
use crate::error::Error;
use crate::exec::not_running;
use crate::last_lines::last_lines;
use crate::rank::RankId;
use crate::storage::serve_folder;

const NODE_ANSWERS_WITHIN: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Reach {
    own_streams: Streams,
    /// The step that has each of the other streams.
    routes: Mutex<HashMap<StreamId, NodeStep>>,
    /// Each is locked while its step starts.
    steps: Mutex<HashMap<JobNode, Arc<tokio::sync::Mutex<Option<NodeStep>>>>>,
}

#[derive(PartialEq, Eq, Hash)]
struct JobNode {
    job: u64,
    requeues: u32,
    node: String,
}

#[derive(Clone)]
struct NodeStep {
    node: String,
    channel: Arc<Channel<NodeRequest>>,
}

impl Server {
    pub(super) async fn open_stream(&self, stream: StreamId, target: StreamTarget) -> Answer {
        match target {
            StreamTarget::Folder(folder) => self.reach.own_streams.insert(stream, serve_folder(folder)?, None),
            StreamTarget::Rank { name, id, rank, access } => {
                let (step, rank) = self.find_rank(&name, &id, rank).await?;
                step.call(NodeRequest::Open { stream, rank, access }).await?;
                self.reach.routes.lock().insert(stream, step);
            }
        }
        Ok(pack(&()))
    }

    pub(super) async fn answer_about_stream(&self, stream: StreamId, request: StreamRequest) -> Answer {
        let route = match request {
            StreamRequest::Close => self.reach.routes.lock().remove(&stream),
            _ => self.reach.routes.lock().get(&stream).cloned(),
        };
        match route {
            Some(step) => step.call(NodeRequest::Stream { stream, request }).await,
            None => self.reach.own_streams.answer(stream, request).await,
        }
    }

    async fn find_rank(&self, name: &str, run_id: &str, id: RankId) -> Result<(NodeStep, RankProcess), Error> {
        let run = self.root.read_run(name)?.filter(|run| run.id == run_id).ok_or_else(|| removed(name))?;
        let table = self.snapshot(name).await?.table;
        let entry = table.ranks.iter().find(|entry| entry.id() == id);
        let Some(entry) = entry.filter(|entry| entry.state != EntryState::Starting) else {
            return Err(not_running(&run, id, "has not started"));
        };
        let (EntryState::Running, Some(pid), Some(folder), Some(placement)) =
            (entry.state, entry.pid, entry.folder.clone(), &table.placement)
        else {
            let state = if entry.state == EntryState::Unreachable { "does not answer" } else { "has ended" };
            return Err(not_running(&run, id, state));
        };
        let seat = seats(run.gang(), &placement.nodes).swap_remove(id.rank);
        let place = JobNode { job: table.job, requeues: table.requeues, node: seat.node.clone() };
        let slot = Arc::clone(self.reach.steps.lock().entry(place).or_default());
        let mut slot = slot.lock().await;
        let step = match slot.as_ref().filter(|step| !step.channel.is_closed()) {
            Some(step) => step.clone(),
            None => slot.insert(NodeStep::start(self.node_command(&seat, table.job), seat.node).await?).clone(),
        };
        Ok((step, RankProcess { pid, folder }))
    }

    fn node_command(&self, seat: &Seat, job: u64) -> Command {
        let mut srun = seat.step(job, "reach");
        // Slurm would otherwise hold back what ends no line.
        srun.arg("--unbuffered").arg(&self.program).args([INTERNAL_COMMAND, NODE_TASK]).arg(self.root.path());
        srun.env_remove("TERM").stdin(Stdio::piped());
        srun
    }
}

impl NodeStep {
    async fn start(mut srun: Command, node: String) -> Result<Self, Error> {
        let cannot_run = |error| Error::new(format!("cannot run srun: {error}"), "it must be on the login node's PATH");
        let mut child = srun.spawn().map_err(cannot_run)?;
        let (Some(input), Some(output), Some(mut errors)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            return Err(Error::new("srun has no pipes", "report this"));
        };
        let complaints = tokio::spawn(async move {
            let mut said = Vec::new();
            _ = errors.read_to_end(&mut said).await;
            said
        });
        let mut output = BufReader::new(output);
        let greeted = async {
            let mut lines = (&mut output).split(b'\n');
            // A site's task prolog may print lines of its own.
            while lines.next_segment().await.ok()?? != GREETING.as_bytes() {}
            Some(())
        };
        if timeout(NODE_ANSWERS_WITHIN, greeted).await.ok().flatten().is_none() {
            drop(child);
            let said = timeout(Duration::from_secs(1), complaints).await.ok().and_then(Result::ok).unwrap_or_default();
            let cause = last_lines(&said).pop().unwrap_or_else(|| "it does not answer".to_owned());
            return Err(Error::transient(format!("cannot start a step on {node}: {cause}"), "see `podwright status`"));
        }
        let channel = Channel::open(child, input, output);
        tokio::spawn(close_when_silent(Arc::clone(&channel)));
        Ok(Self { node, channel })
    }

    async fn call(&self, request: NodeRequest) -> Answer {
        self.channel.call(Arc::new(request)).await.unwrap_or_else(|| {
            Err(Error::transient(format!("the connection to {} was cut", self.node), "see `podwright status`"))
        })
    }
}

/// srun waits for a dead node until Slurm gives that up.
async fn close_when_silent(channel: Arc<Channel<NodeRequest>>) {
    loop {
        tokio::time::sleep(PING_EVERY).await;
        if timeout(NODE_ANSWERS_WITHIN, channel.call(Arc::new(NodeRequest::Ping))).await.ok().flatten().is_none() {
            return channel.close();
        }
    }
}
