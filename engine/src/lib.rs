//! A cached DAG of stages, with the store and the file snapshots that it rests on.
//!
//! The rule: a hit returns what a successful run produced from exactly these inputs, and a miss is always allowed.
//! This crate serves the `podwright` program. Its items are not a stable interface.

mod digest;
mod disk;
mod execute;
mod failure;
mod graph;
mod history;
mod key;
mod report;
mod runner;
mod snapshot;
mod stage;
mod store;

pub use digest::{Digest, Hasher};
pub use disk::disk_usage;
pub use execute::Execution;
pub use failure::{At, Failure, blocking};
pub use graph::{Graph, Handle, StageIndex};
pub use key::{Key, StageKey};
pub use report::{Outcome, Progress, Report};
pub use snapshot::{Entry, EntryKind, IGNORE_FILES, Layout, PathList, Rules, Scan, Selection, Stat, Tree};
pub use stage::{Lookup, Planned, Produced, Stage};
pub use store::{Folder, Lock, Store, Trimmed};
