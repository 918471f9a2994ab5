//! Launches a job's plan as a gang of ranks and supervises it to its end: as processes, containers or pods.
//!
//! This crate serves the `podwright` program. Its items are not a stable interface.

mod backend;
mod backends;
mod bundle;
mod caller_variables;
mod describe;
mod dev;
mod error;
mod exec;
mod folders;
mod framework;
mod internal;
mod last_lines;
mod launch;
mod logs;
mod lookup;
mod names;
mod needed;
mod observer;
mod output_owner;
mod plan;
mod processes;
mod rank;
mod record;
mod request;
mod retention;
mod shell;
mod storage;
mod stored;
mod submission;
mod supervisor;
mod values;

pub use backend::{
    Backend, BackendSettings, BatchJob, Capabilities, Delivery, INTERNAL_COMMAND, Manifests, OwnImageSource,
    ProgramFinder, RunFilter, RunHandle,
};
pub use backends::{
    ContainerEngine, GcGuard, StateFolder, WorkflowLock, capabilities, connect, make_read_only, render,
};
pub use bundle::{Bundle, BundleBase, BundleStore, Parts, StoredCode};
pub use caller_variables::CallerVariables;
pub use dev::{
    FileEdit, Foundation, GangActivity, GangEvent, GangState, ImagePath, ImageState, Item, ItemKind, RankTerminal,
    ShapeCode, Shipped, Update, WarmEvent, WarmOptions, WarmRun, is_editor_file, why_not_in_place,
};
pub use error::Error;
pub use exec::{ByteReader, ByteWriter, ExecRequest, ExecSession, NOT_FOUND, NOT_RUNNABLE, TerminalSize, show_lines};
pub use framework::Process;
pub use internal::{SubmissionTask, run_internal};
pub use launch::{LaunchOptions, LaunchOutcome, cancel_run, launch_and_wait, replace_other_runs};
pub use logs::{LogFilter, print_logs};
pub use lookup::{Decision, LaunchReason, RunLookup, SweepListing, SweepRuns, look_up};
pub use needed::NeededRuns;
pub use observer::{LineBuffer, LogView, Observer};
pub use plan::{Dev, DevShape, Files, Gang, JobPlan, Payload, Shape, SharedPackages, SlurmSetup, SupervisorImage};
pub use rank::{Blocker, Fault, FaultKind, LastWrite, RankId, RankState, RankStatus, Recovery};
pub use record::{Cause, Git, HelperRestart, Phase, Run, RunRecord, RunState, RunStatus, UpstreamRun, now};
pub use request::RunRequest;
pub use retention::{SweepOptions, Swept, runs_still_needed};
pub use storage::{Destination, Download, Downloaded, Entry, EntryKind, Storage, StorageOptions};
pub use stored::{decode_plan, encode_plan};
pub use submission::{
    JobProgress, Ledger, Pass, Submission, SubmissionPhase, SubmissionRecord, SubmissionStatus, SubmissionStore,
    SubmitRequest, Submitted, Work, cancel_submission, outlast_outage, submit, supervise_submission,
};
pub use supervisor::{RECOVERY_TIMEOUT, SuperviseOptions, as_it_stands, supervise};
pub use values::Values;
