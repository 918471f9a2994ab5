//! What a stage is. It looks at the world in one step and works in another; only the engine hashes, locks and commits.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::failure::Failure;
use crate::key::{Key, StageKey};

pub trait Stage: Send + Sync + 'static {
    /// What `observe` saw. All of it that can affect the output must be in the key.
    type Facts: Send + Sync;
    /// What is stored under the key.
    type Record: Serialize + DeserializeOwned + Send;
    type Output: Send + Sync + 'static;

    const KIND: &'static str;
    /// Raised whenever the same inputs would give another output.
    const REVISION: u32;
    /// The stage mostly waits, guards itself against running twice, and ends by itself when the execution is
    /// cancelled. It takes no slot and no lock.
    const WAITS: bool = false;

    /// Work with effects that cannot wait for the key, such as uploading new files while they are first hashed.
    /// It is called before `observe`, and never in a plan.
    fn prepare(&mut self) -> impl Future<Output = Result<(), Failure>> + Send {
        async { Ok(()) }
    }

    /// Reads the inputs and adds them to the key. It uploads, publishes and cancels nothing.
    fn observe(&self, key: &mut Key) -> impl Future<Output = Result<Self::Facts, Failure>> + Send;

    /// Checks that an earlier result still holds, and changes nothing outside `facts`. What it leaves in `facts` reaches
    /// `run`, `plan` or `after_hit`. It is called again if another process stores a record in the meantime.
    fn lookup(
        &self,
        key: StageKey,
        facts: &mut Self::Facts,
        record: Option<Self::Record>,
    ) -> impl Future<Output = Result<Lookup<Self::Output>, Failure>> + Send;

    /// The effects that a cached result needs too, such as publishing it. Never called in a plan.
    fn after_hit(
        &self,
        _key: StageKey,
        _facts: Self::Facts,
        _output: &Self::Output,
    ) -> impl Future<Output = Result<(), Failure>> + Send {
        async { Ok(()) }
    }

    fn run(
        &self,
        key: StageKey,
        facts: Self::Facts,
    ) -> impl Future<Output = Result<Produced<Self::Output, Self::Record>, Failure>> + Send;

    /// What `run` would do, as far as that is known without changing anything.
    fn plan(
        &self,
        _key: StageKey,
        _facts: Self::Facts,
    ) -> impl Future<Output = Result<Planned<Self::Output>, Failure>> + Send {
        async { Ok(Planned { output: None, found: None }) }
    }
}

pub enum Lookup<Output> {
    Hit(Output),
    /// The engine finds the reason, by comparing keys.
    Miss,
    MissBecause(String),
}

pub struct Produced<Output, Record> {
    pub output: Output,
    /// `None` leaves no trace, so that the stage runs again.
    pub record: Option<Record>,
    /// Where the result was found, if no work was needed after all.
    pub found: Option<String>,
}

impl<Output, Record> Produced<Output, Record> {
    pub fn new(output: Output, record: Option<Record>) -> Self {
        Self { output, record, found: None }
    }
}

pub struct Planned<Output> {
    pub output: Option<Output>,
    pub found: Option<String>,
}
