//! What a stage is. It reads its inputs in one step and works in another; the engine locks it and stores its record.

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

    /// As the summary shows it, such as `build`.
    const KIND: &'static str;
    /// Raised whenever the same inputs would give another output.
    const REVISION: u32;
    /// True for a stage that mostly waits, such as a launch. It does not count against the parallelism, and the engine
    /// takes no lock for it. So it must prevent a second run itself, and end by itself when the execution is cancelled.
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

    /// After a miss, returns once the stage may start. Until then it is not reported as started, and it is skipped if
    /// the execution is cancelled. Never called in a plan.
    fn wait_for_turn(
        &self,
        _key: StageKey,
        _facts: &mut Self::Facts,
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
    /// With `None` nothing is stored, so the stage runs again next time.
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
    /// With `None`, the stages that come after are undecided.
    pub output: Option<Output>,
    /// As in `Produced`.
    pub found: Option<String>,
}
