//! The run as its job's supervisor sees it. What it knows of the ranks is stored before any status that follows from it.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures::FutureExt;
use futures::future::{BoxFuture, Fuse};
use podwright_spec::Framework;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::REPORTING_LAG;
use super::allocation::Allocation;
use super::interruption::{Disruption, SignalCause, cause_of_signal, time_limit_nears};
use super::step::{Events, Step, StepEvent};
use crate::backend::{INTERNAL_COMMAND, RunHandle};
use crate::backends::machine::{choose_ports, log_reader};
use crate::backends::slurm::ledger::{EntryState, Placement, RankEntry, RankTable, SHARED_FOLDER};
use crate::backends::slurm::rank::{Ending, HEARTBEAT, RankTask, Report};
use crate::backends::slurm::root::{Root, io_error, replace_file};
use crate::backends::slurm::{RANK_TASK, scheduler};
use crate::error::Error;
use crate::framework::{self, mpi};
use crate::observer::Observer;
use crate::plan::SupervisorImage;
use crate::rank::{Blocker, Fault, LastWrite, Millis, RankId, RankState, RankStatus};
use crate::record::{RunRecord, RunStatus, now};
use crate::supervisor::SuperviseOptions;
use crate::values::InvalidValues;

/// Only a caller's request to cancel must be polled for.
const READ_STATUS_EVERY: Duration = Duration::from_millis(500);
/// Slurm itself takes five minutes to notice a dead node.
const UNREACHABLE_AFTER: Duration = HEARTBEAT.saturating_mul(7);

struct LiveStep {
    step: Step,
    /// Its entry in the table.
    position: usize,
    heard_at: Instant,
}

pub(super) struct JobRun {
    root: Root,
    program: PathBuf,
    record: RunRecord,
    allocation: Allocation,
    /// The values of `passEnv`.
    variables: BTreeMap<String, String>,
    table: RankTable,
    stored_table: RankTable,
    steps: HashMap<RankId, LiveStep>,
    sender: Events,
    events: mpsc::UnboundedReceiver<(RankId, StepEvent)>,
    sigterm: Signal,
    time_limit: Fuse<BoxFuture<'static, ()>>,
    /// Once this is set, no rank starts in this allocation.
    disruption: Option<Disruption>,
    cancel: CancellationToken,
    leave: CancellationToken,
}

impl JobRun {
    pub(super) fn open(
        root: Root,
        program: &Path,
        record: RunRecord,
        allocation: Allocation,
        variables: BTreeMap<String, String>,
        options: &SuperviseOptions,
    ) -> Result<Self, Error> {
        let mut table = root.read_table(&record.run.name)?.unwrap_or_default();
        let detail = format!("Slurm job {} lost {}, where its supervisor ran", table.job, table.supervisor_node);
        table.end_live_ranks(Fault::NodeLost, &detail);
        let table = RankTable {
            job: allocation.job,
            requeues: allocation.requeues,
            supervisor_node: std::env::var("SLURMD_NODENAME").unwrap_or_else(|_| scheduler::host_name()),
            is_closed: false,
            placement: None,
            ranks: table.ranks,
        };
        root.write_table(&record.run.name, &table)?;
        let (sender, events) = mpsc::unbounded_channel();
        let grace = Duration::from_secs(record.run.gang().policy.stop_grace_seconds);
        Ok(Self {
            sigterm: signal(SignalKind::terminate()).map_err(Error::io("start", program))?,
            time_limit: time_limit_nears(allocation.job, grace).boxed().fuse(),
            // A caller may have changed it until the table said that this supervisor is here.
            record: RunRecord { status: root.read_status(&record.run.name)?, ..record },
            root,
            program: program.to_owned(),
            allocation,
            variables,
            stored_table: table.clone(),
            table,
            steps: HashMap::new(),
            sender,
            events,
            disruption: None,
            cancel: options.cancel.clone(),
            leave: options.leave.clone(),
        })
    }

    /// Leaves the job in the queue if the run goes on, and only then.
    pub(super) async fn close(mut self, is_orderly: bool) -> Result<(), Error> {
        let is_finished = self.record.status.is_finished();
        if is_orderly && !is_finished {
            self.table.is_closed = true;
            self.store_table();
        }
        match &self.disruption {
            Some(_) if is_finished => scheduler::cancel(self.allocation.job).await,
            Some(Disruption { is_requeued: false, .. }) if is_orderly => scheduler::requeue(self.allocation.job).await,
            _ => Ok(()),
        }
    }

    /// On a full disk the ranks must still be stopped. Each later call tries again.
    fn store_table(&mut self) {
        if self.table != self.stored_table && self.root.write_table(&self.record.run.name, &self.table).is_ok() {
            self.stored_table = self.table.clone();
        }
    }

    /// Makes the attempt's folder and chooses its ports, unless that is done.
    fn placement(&mut self, attempt: u32) -> Result<Placement, Error> {
        if let Some(placement) = self.table.placement.as_ref().filter(|placement| placement.attempt == attempt) {
            return Ok(placement.clone());
        }
        let run = &self.record.run;
        let has_servers = matches!(run.gang().policy.framework, Framework::Tensorflow | Framework::Mpi);
        let ports = choose_ports(if has_servers { 1 + run.gang().ranks.len() } else { 1 })?;
        let nodes = self.allocation.seats.iter().map(|seat| seat.node.clone()).collect();
        let placement = Placement { attempt, nodes, ports };
        let shared = self.root.attempt_folder(&run.name, attempt).join(SHARED_FOLDER);
        for folder in [&shared, &self.root.outputs().join(&run.output)] {
            fs::create_dir_all(folder).map_err(io_error("create", folder))?;
        }
        for (name, text) in framework::shared_files(run, &placement.addresses(&self.root, run)) {
            fs::write(shared.join(name), text).map_err(io_error("write to", &shared))?;
        }
        if run.gang().policy.framework == Framework::Mpi {
            let [(private_name, private), (public_name, public)] = mpi::keys()?;
            let known_hosts = format!("podwright {public}");
            for (name, text) in [(private_name, private), (public_name, public), ("known_hosts", known_hosts)] {
                replace_file(&shared.join(name), text.as_bytes())?;
            }
        }
        Ok(self.table.placement.insert(placement).clone())
    }

    fn start(&mut self, ranks: &[RankId]) {
        if let Some(disruption) = self.disruption.clone() {
            // A helper is due alone, and there is no room for it: the whole gang must move.
            if self.steps.is_empty() {
                self.leave.cancel()
            } else {
                self.disrupt(disruption)
            }
            return;
        }
        for &id in ranks {
            let mut entry = RankEntry::new(id, self.allocation.seats[id.rank].node.clone());
            match self.start_step(id) {
                Ok(step) => {
                    self.steps
                        .insert(id, LiveStep { step, position: self.table.ranks.len(), heard_at: Instant::now() });
                }
                Err(error) => {
                    entry.is_alive = false;
                    entry.fail(Fault::CannotStart, &format!("{error} ({})", error.hint));
                }
            }
            self.table.ranks.push(entry);
        }
        self.store_table();
    }

    fn start_step(&mut self, id: RankId) -> Result<Step, Error> {
        let placement = self.placement(id.attempt)?;
        let (run, seat) = (&self.record.run, &self.allocation.seats[id.rank]);
        let mut variables = self.variables.clone();
        variables.retain(|name, _| run.gang().shape(id.rank).settings.pass_env.contains(name));
        let task = RankTask { run: run.name.clone(), id, placement, gpus: seat.gpus, variables };
        let mut srun = seat.step(self.allocation.job, &run.gang().label(id.rank));
        srun.arg(&self.program).args([INTERNAL_COMMAND, RANK_TASK]).arg(self.root.path());
        let probe = seat.step(self.allocation.job, "probe");
        Step::start(srun, probe, &task, self.sender.clone())
            .map_err(|error| Error::new(format!("cannot run srun: {error}"), "it must be on the PATH of the nodes"))
    }

    /// The ranks that still run count as failed from now on, whatever they exit with.
    fn disrupt(&mut self, disruption: Disruption) {
        for live in self.steps.values() {
            let entry = &mut self.table.ranks[live.position];
            if entry.state != EntryState::Unreachable {
                entry.disrupted_at = entry.disrupted_at.or(Some(now()));
                entry.fail(disruption.fault, &disruption.detail);
            }
        }
        let is_requeued = disruption.is_requeued;
        self.disruption.get_or_insert(disruption).is_requeued |= is_requeued;
    }

    /// `rank` is the one whose keeper got the signal, unless this process did.
    async fn on_signal(&mut self, rank: Option<RankId>) {
        if self.cancel.is_cancelled() || (rank.is_some() && self.disruption.is_some()) {
            return;
        }
        match cause_of_signal(self.allocation.job, self.allocation.requeues).await {
            SignalCause::Disruption(disruption) => self.disrupt(disruption),
            SignalCause::Cancellation => self.cancel.cancel(),
            SignalCause::Stray if rank.is_some() => {}
            SignalCause::Stray => {
                self.disrupt(Disruption::new(Fault::Evicted, "its supervisor got SIGTERM".to_owned()))
            }
        }
    }

    async fn on_event(&mut self, id: RankId, event: StepEvent) {
        let began = now();
        if matches!(event, StepEvent::Reported(Report::Signalled)) {
            self.on_signal(Some(id)).await;
        }
        let Some(live) = self.steps.get_mut(&id) else { return };
        let last_heard = began.saturating_sub(live.heard_at.elapsed().as_millis() as Millis);
        live.heard_at = Instant::now();
        let entry = &mut self.table.ranks[live.position];
        if entry.state == EntryState::Unreachable && !matches!(event, StepEvent::Vanished { .. }) {
            (entry.state, entry.disrupted_at) = (EntryState::Running, None);
        }
        match event {
            StepEvent::Reported(Report::Started { pid, folder }) => {
                entry.folder = Some(folder);
                entry.pid = Some(pid);
                if entry.state == EntryState::Starting {
                    entry.state = EntryState::Running;
                }
            }
            StepEvent::Reported(Report::Signalled) => {
                entry.is_stopping = true;
                entry.disrupted_at = Some(began);
                entry.fail(Fault::Evicted, "its step got SIGTERM");
            }
            StepEvent::Reported(Report::Alive | Report::Ended(_)) => {}
            StepEvent::Ended { ending, is_out_of_memory } => {
                note_ending(entry, ending, is_out_of_memory);
                self.steps.remove(&id);
            }
            StepEvent::Vanished { is_node_up, is_out_of_memory, said } => {
                entry.is_alive = false;
                entry.disrupted_at = entry.disrupted_at.or(Some(last_heard));
                if !is_node_up {
                    self.lose_node_of(id);
                } else if is_out_of_memory {
                    entry.fail(Fault::OutOfMemory, "");
                } else if entry.pid.is_none() {
                    entry.fail(Fault::CannotStart, &format!("{said} (all nodes must share `slurm.root`)"));
                } else {
                    entry.fail(Fault::Evicted, &format!("its step was killed: {said}"));
                }
                self.steps.remove(&id);
            }
        }
    }

    /// The other ranks are left to the supervisor's rule, so that this one is blamed.
    fn lose_node_of(&mut self, id: RankId) {
        let Some(live) = self.steps.remove(&id) else { return };
        let entry = &mut self.table.ranks[live.position];
        entry.is_alive = false;
        entry.fail(Fault::NodeLost, "");
        let detail = format!("Slurm job {} lost {}", self.allocation.job, entry.node);
        self.disruption.get_or_insert(Disruption::new(Fault::Evicted, detail));
    }

    async fn catch_up(&mut self) -> Result<(), Error> {
        self.record.status = self.root.read_status(&self.record.run.name)?;
        while let Ok((id, event)) = self.events.try_recv() {
            self.on_event(id, event).await;
        }
        for live in self.steps.values() {
            let (entry, silence) = (&mut self.table.ranks[live.position], live.heard_at.elapsed());
            if entry.state == EntryState::Running && silence > UNREACHABLE_AFTER {
                entry.state = EntryState::Unreachable;
                entry.disrupted_at = Some(now().saturating_sub(silence.as_millis() as Millis));
            }
        }
        self.store_table();
        Ok(())
    }
}

fn note_ending(entry: &mut RankEntry, ending: Ending, is_out_of_memory: bool) {
    entry.is_alive = false;
    entry.ended_at = Some(ending.at);
    entry.exit_code = ending.code;
    match (ending.code, ending.values) {
        (None, _) => entry.fail(Fault::CannotStart, &ending.detail),
        (Some(0), Err(InvalidValues(detail))) => entry.fail(Fault::InvalidValues, &detail),
        (Some(0), Ok(values)) if entry.state == EntryState::Running => {
            entry.state = EntryState::Succeeded;
            entry.values = values;
        }
        (Some(_), _) if is_out_of_memory => entry.fail(Fault::OutOfMemory, ""),
        (Some(_), _) => entry.fail(Fault::Exit, &ending.detail),
    }
}

#[async_trait]
impl RunHandle for JobRun {
    fn record(&self) -> &RunRecord {
        &self.record
    }

    /// A caller marks a run as launched once its job is queued. `reconcile` starts those ranks.
    fn ranks(&self) -> Vec<RankStatus> {
        let due = self.table.due_ranks(&self.record).into_iter();
        let mut ranks = self.table.statuses(&self.record.run);
        if self.record.status.phase == crate::record::Phase::Launched {
            ranks.extend(due.map(|id| RankStatus::new(id, RankState::Pending(Blocker::Starting))));
        }
        ranks
    }

    fn reporting_lag(&self) -> Duration {
        REPORTING_LAG
    }

    async fn refresh(&mut self) -> Result<(), Error> {
        self.catch_up().await
    }

    async fn wait(&mut self) -> Result<(), Error> {
        tokio::select! {
            Some((id, event)) = self.events.recv() => self.on_event(id, event).await,
            _ = self.sigterm.recv() => self.on_signal(None).await,
            () = &mut self.time_limit => self.disrupt(Disruption::time_limit(self.allocation.job)),
            () = tokio::time::sleep(READ_STATUS_EVERY) => {}
        }
        self.catch_up().await
    }

    async fn last_writes(&mut self, ranks: &[RankId]) -> BTreeMap<RankId, LastWrite> {
        let write = |id| log_reader::last_write(&self.root.rank_log(&self.record.run.name, id));
        ranks.iter().filter_map(|&id| Some((id, write(id)?))).collect()
    }

    async fn store(&mut self, status: RunStatus) -> Result<(), Error> {
        self.store_table();
        self.root.swap_status(&self.record.run.name, &status)?;
        self.record.status = self.root.read_status(&self.record.run.name)?;
        Ok(())
    }

    async fn reconcile(&mut self, _observer: &dyn Observer) -> Result<(), Error> {
        let due = self.table.due_ranks(&self.record);
        if !due.is_empty() {
            self.start(&due);
        }
        Ok(())
    }

    async fn create(&mut self, ranks: &[RankId], _: &CancellationToken, _: &dyn Observer) -> Result<(), Error> {
        self.start(ranks);
        if self.disruption.is_some() { self.wait().await } else { Ok(()) }
    }

    async fn stop(&mut self, ranks: &[RankId]) -> Result<(), Error> {
        for live in ranks.iter().filter_map(|id| self.steps.get(id)) {
            live.step.ask_to_stop();
            self.table.ranks[live.position].is_stopping = true;
        }
        self.store_table();
        Ok(())
    }

    /// Its processes may still hold their GPUs, so the allocation is given up too.
    async fn abandon(&mut self, ranks: &[RankId]) -> Result<(), Error> {
        for &id in ranks {
            self.lose_node_of(id);
        }
        self.store_table();
        Ok(())
    }

    async fn delete_attempt_resources(&mut self, attempt: u32) -> Result<(), Error> {
        _ = fs::remove_file(self.root.attempt_folder(&self.record.run.name, attempt).join(SHARED_FOLDER).join("key"));
        Ok(())
    }

    async fn detach(&mut self, _image: Option<&SupervisorImage>, _observer: &dyn Observer) -> Result<(), Error> {
        Ok(())
    }
}
