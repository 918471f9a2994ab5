//! Launches a gang of ranks and sees it to its end, as processes, containers or pods, under one supervisor.
//!
//! This crate serves the `podwright` program. Its items are not a stable interface.

mod backend;
mod claim;
mod error;
mod framework;
mod internal;
mod kubernetes;
mod logs;
mod machine;
mod names;
mod record;
mod supervisor;

pub use backend::{Backend, Filter, Hope, Observer, RankId, RankState, Seen};
pub use claim::{Claim, Request, claim, reusable};
pub use error::Error;
pub use internal::{INTERNAL_COMMAND, run_internal};
pub use kubernetes::{Cluster, render};
pub use logs::{LogFilter, print_logs};
pub use machine::{Engine, Machine};
pub use record::{Cause, Fault, Files, Gang, Git, Phase, Record, Run, Shape, State, Status, now};
pub use supervisor::{Attendance, SLIM_HOPE_WAIT, attend};
