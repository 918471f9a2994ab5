//! What the supervisor needs from a place where ranks run.

use std::time::Duration;

use async_trait::async_trait;
use tokio_util::sync::CancellationToken;

use crate::error::Error;
use crate::logs::Lines;
use crate::record::{Fault, Millis, Record, Run, Status};

/// How long a rank has between SIGTERM and SIGKILL, unless its `pod` says otherwise.
pub(crate) const GRACE: Duration = Duration::from_secs(5);
/// The detail of a rank that has its place and is being set up.
pub(crate) const STARTING: &str = "starting";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RankId {
    pub attempt: u32,
    pub rank: usize,
}

/// Whether what a rank waits for can be expected to come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hope {
    Good,
    Slim,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RankState {
    Waiting(Hope),
    Running,
    /// Its node has gone silent.
    Unreachable,
    Succeeded,
    Failed(Fault),
}

/// A rank, as its backend reports it.
#[derive(Clone, Debug, PartialEq)]
pub struct Seen {
    pub id: RankId,
    pub state: RankState,
    /// Why it waits or failed.
    pub detail: String,
    pub node: Option<String>,
    pub exit_code: Option<i32>,
    pub(crate) ended: Option<Millis>,
    /// Something of it runs, or may yet.
    pub(crate) alive: bool,
    /// If it has been told to stop: how long that may take.
    pub(crate) stopping: Option<Duration>,
    /// When this supervisor first saw it so.
    pub(crate) since: Millis,
}

impl Seen {
    pub(crate) fn new(id: RankId, state: RankState) -> Self {
        Self {
            id,
            state,
            detail: String::new(),
            node: None,
            exit_code: None,
            ended: None,
            alive: true,
            stopping: None,
            since: 0,
        }
    }

    /// Whether it waits only for what every rank does, for a moment.
    pub fn is_routine(&self) -> bool {
        self.state == RankState::Waiting(Hope::Good) && (self.detail.is_empty() || self.detail == STARTING)
    }

    pub(crate) fn has_started(&self) -> bool {
        matches!(self.state, RankState::Running | RankState::Unreachable) || self.exit_code.is_some()
    }
}

#[derive(Clone, Copy, Default)]
pub struct Filter<'a> {
    /// A workflow and one of its jobs.
    pub job: Option<(&'a str, &'a str)>,
    pub key: Option<&'a str>,
}

#[async_trait]
pub trait Observer: Send + Sync {
    fn changed(&self, record: &Record, ranks: &[Seen]);
    fn warn(&self, message: String);
    /// Whole lines, each ending in `\n` or `\r`.
    async fn output(&self, run: &Run, rank: usize, lines: Vec<u8>);
}

#[async_trait]
pub trait Backend: Send + Sync {
    /// Leaves out records that cannot be read.
    async fn list(&self, filter: Filter<'_>) -> Result<Vec<Record>, Error>;

    async fn load(&self, name: &str) -> Result<Option<Record>, Error>;

    /// Refuses a run that cannot work here, and returns warnings for one that can.
    async fn check(&self, run: &Run) -> Result<Vec<String>, Error>;

    /// Stores a new record. False if the name is taken.
    async fn insert(&self, record: &Record) -> Result<bool, Error>;

    /// Removes a finished run with its logs. Its output stays.
    async fn remove(&self, record: &Record) -> Result<(), Error>;

    /// The run's output folder, as its ranks name it or, on this machine, as the user does.
    fn output_folder(&self, run: &Run) -> Option<String>;

    /// False if the output is known to be gone.
    fn has_output(&self, run: &Run) -> bool;

    /// Leaves a supervisor behind. On Kubernetes it runs `image`, on nodes of the architecture if one is given.
    async fn detach(&self, record: &Record, image: Option<(&str, Option<&str>)>) -> Result<(), Error>;

    async fn open(&self, record: Record) -> Result<Box<dyn Site>, Error>;

    /// Reads a rank's log from its start, and goes on until `ended` is cancelled.
    async fn read_log(&self, run: &Run, id: RankId, ended: &CancellationToken, lines: &mut Lines) -> Result<(), Error>;

    /// The end of a rank's log, if it can be had quickly.
    async fn log_tail(&self, run: &Run, id: RankId) -> Vec<u8>;
}

/// One run at its backend. What it reports may lag behind, except just after `refresh`. Every action may be repeated,
/// by this supervisor or another.
#[async_trait]
pub trait Site: Send {
    fn record(&self) -> &Record;
    fn ranks(&self) -> Vec<Seen>;
    /// How much later than another's a rank's end may become known.
    fn lag(&self) -> Duration;

    /// Makes it known that the run has a supervisor, for as long as this lives.
    fn announce(&mut self) -> Result<(), Error> {
        Ok(())
    }

    /// Reads the record, then the ranks.
    async fn refresh(&mut self) -> Result<(), Error>;
    /// Returns when something may have changed, and within a second.
    async fn wait(&mut self) -> Result<(), Error>;

    /// Replaces the status, unless someone else has done so since it was read.
    async fn store(&mut self, status: Status) -> Result<(), Error>;
    /// Makes the attempt's addresses and then these ranks, stopping early if `cancel` is cancelled.
    async fn create(&mut self, ranks: &[usize], cancel: &CancellationToken) -> Result<(), Error>;
    async fn stop(&mut self, ranks: &[RankId]) -> Result<(), Error>;
    /// Gives up on ranks that cannot confirm their end.
    async fn abandon(&mut self, ranks: &[RankId]) -> Result<(), Error>;
    /// Takes away an attempt's addresses.
    async fn release(&mut self, attempt: u32) -> Result<(), Error>;
}
