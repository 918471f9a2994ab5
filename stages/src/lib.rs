//! Resolve, build, patch, push and launch as engine stages, and the lowering of a workflow to a graph of them.
//!
//! This crate serves the `podwright` program. Its items are not a stable interface.

mod base;
mod blobs;
mod builders;
mod context;
mod dev;
mod dev_pass;
mod explain;
mod git;
mod image;
mod launch;
mod lock_file;
mod lower;
mod once;
mod process;
mod programs;
mod request;
mod session;
mod submission;
mod unusable_files;

pub use dev::{DevHost, DevOptions, DevOutcome, develop};
pub use explain::Explain;
pub use launch::unpack_code;
pub use launch::{Schedule, failure_of, shown_params};
pub use lock_file::{Pin, lock};
pub use lower::execute;
pub use lower::push_own_program;
pub use programs::ProgramSearch;
pub use request::{Goal, JobResult, Launching, Outcome, Reporter, Request, Transfer, check_image, check_repository};
pub use session::Session;
pub use submission::run_submission_task;
