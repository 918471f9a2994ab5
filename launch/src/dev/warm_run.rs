//! A run whose ranks are warm: its supervisor, and the task that keeps its gang on the latest code.

use std::sync::Arc;

use async_trait::async_trait;
use futures::FutureExt;
use futures::future::RemoteHandle;
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;

use super::code::{ImageState, ShapeCode};
use super::gang::{GangSetup, Sighting, drive};
use super::link::RankTerminal;
use super::news::{GangEvent, GangState, Update};
use crate::backend::Backend;
use crate::caller_variables::CallerVariables;
use crate::error::Error;
use crate::framework::check_upstream;
use crate::launch::{LaunchOptions, launch_and_wait};
use crate::logs::LogFilter;
use crate::lookup::look_up;
use crate::observer::{LogView, Observer};
use crate::plan::JobPlan;
use crate::rank::{Millis, RankStatus};
use crate::record::{Run, RunRecord};
use crate::request::RunRequest;
use crate::supervisor::{SuperviseOptions, supervise};

const OLD_LINES_SHOWN: usize = 10;

pub struct WarmOptions {
    pub backend: Arc<dyn Backend>,
    pub observer: Arc<dyn Observer>,
    pub variables: CallerVariables,
    /// When this `dev` began.
    pub session: Millis,
    pub terminal: Option<RankTerminal>,
    /// How many attempts earlier ranks have made.
    pub attempts: u32,
    /// By shape: what the ranks start with, and what they are to have.
    pub images: Arc<Vec<ImageState>>,
    pub code: Vec<ShapeCode>,
}

pub enum WarmEvent {
    Gang(GangEvent),
    StateChanged,
    /// The run is over, or cannot be supervised. Nothing may be asked of it afterwards.
    Ended(Result<RunRecord, Error>),
}

/// Dropping it leaves the ranks as they are.
pub struct WarmRun {
    /// What the ranks were launched with.
    pub plan: Arc<JobPlan>,
    pub images: Arc<Vec<ImageState>>,
    updates: mpsc::UnboundedSender<Update>,
    events: mpsc::UnboundedReceiver<GangEvent>,
    state: watch::Receiver<GangState>,
    cancel: CancellationToken,
    supervisor: RemoteHandle<Result<RunRecord, Error>>,
    gang: RemoteHandle<()>,
}

fn in_background<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> RemoteHandle<T> {
    let (task, handle) = work.remote_handle();
    tokio::spawn(task);
    handle
}

impl WarmRun {
    /// Refuses what a launch would, so that ranks are not given up for nothing.
    pub async fn check(backend: &dyn Backend, request: &RunRequest, variables: &CallerVariables) -> Result<(), Error> {
        let run = request.preview();
        variables.passed_to(&run.plan)?;
        check_upstream(&run)?;
        backend.check(&run).await?;
        backend.dry_run(&run).await
    }

    pub fn launch(request: RunRequest, options: WarmOptions) -> Self {
        let variables = options.variables.clone();
        let (backend, plan) = (Arc::clone(&options.backend), Arc::clone(&request.plan));
        Self::start(Arc::clone(&plan), plan, options, async move |observer, interrupt| {
            let lookup = look_up(&*backend, &request).await?;
            let options = LaunchOptions { observer, detach: false, interrupt, variables };
            Ok(launch_and_wait(&backend, &request, lookup, &options).await?.record)
        })
    }

    /// Takes the ranks of an earlier `dev`, and gives them `plan`.
    pub fn take_up(record: RunRecord, plan: Arc<JobPlan>, options: WarmOptions) -> Self {
        let backend = Arc::clone(&options.backend);
        Self::start(Arc::clone(&record.run.plan), plan, options, async move |observer, cancel| {
            let logs = Some(LogFilter {
                view: LogView { tail: Some(OLD_LINES_SHOWN), ..LogView::default() },
                ..LogFilter::default()
            });
            supervise(&backend, record, &SuperviseOptions { logs, cancel, ..SuperviseOptions::new(observer) }).await
        })
    }

    fn start<Supervision: Future<Output = Result<RunRecord, Error>> + Send + 'static>(
        launched: Arc<JobPlan>,
        plan: Arc<JobPlan>,
        WarmOptions { backend, observer, variables, session, terminal, attempts, images, code }: WarmOptions,
        supervise: impl FnOnce(Arc<dyn Observer>, CancellationToken) -> Supervision,
    ) -> Self {
        let (updates, to_take) = mpsc::unbounded_channel();
        let (sightings, to_see) = mpsc::unbounded_channel();
        let (to_report, events) = mpsc::unbounded_channel();
        let (to_publish, state) = watch::channel(GangState { attempt: attempts, ..GangState::default() });
        let with_terminal = terminal.as_ref().map(|terminal| terminal.rank);
        let relay = Arc::new(Relay { observer: Arc::clone(&observer), sightings, with_terminal });
        let cancel = CancellationToken::new();
        let supervisor = in_background(supervise(relay, cancel.clone()));
        let setup = GangSetup {
            backend,
            observer,
            variables,
            session,
            terminal,
            plan,
            images: Arc::clone(&images),
            code,
            events: to_report,
            state: to_publish,
        };
        let gang = in_background(drive(setup, to_take, to_see));
        Self { plan: launched, images, updates, events, state, cancel, supervisor, gang }
    }

    pub fn update(&self, update: Update) {
        _ = self.updates.send(update);
    }

    pub fn state(&self) -> GangState {
        *self.state.borrow()
    }

    /// Can be dropped and called again, without losing an event.
    pub async fn next_event(&mut self) -> WarmEvent {
        tokio::select! {
            biased;
            result = &mut self.supervisor => WarmEvent::Ended(result),
            Some(event) = self.events.recv() => WarmEvent::Gang(event),
            Ok(()) = self.state.changed() => WarmEvent::StateChanged,
        }
    }

    /// Cancels the run, and returns once its places are free.
    pub async fn free(self) -> Result<RunRecord, Error> {
        drop(self.gang);
        self.cancel.cancel();
        self.supervisor.await
    }
}

/// Tells the gang what the supervisor sees.
struct Relay {
    observer: Arc<dyn Observer>,
    sightings: mpsc::UnboundedSender<Sighting>,
    /// This rank's output comes through its stream, since a log holds back a prompt that ends no line.
    with_terminal: Option<usize>,
}

#[async_trait]
impl Observer for Relay {
    fn changed(&self, record: &RunRecord, ranks: &[RankStatus]) {
        self.observer.changed(record, ranks);
        _ = self.sightings.send(Sighting { record: record.clone(), ranks: ranks.to_vec() });
    }

    fn note(&self, message: String) {
        self.observer.note(message);
    }

    fn warn(&self, message: String) {
        self.observer.warn(message);
    }

    async fn output(&self, run: &Run, rank: usize, lines: Vec<u8>) {
        if self.with_terminal != Some(rank) {
            self.observer.output(run, rank, lines).await;
        }
    }
}
