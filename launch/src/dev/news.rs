//! What `dev` tells a warm gang, and what it hears back.

use std::sync::Arc;

use super::code::{FileEdit, ShapeCode};
use crate::error::Error;
use crate::plan::JobPlan;

pub enum Update {
    Edits(Vec<FileEdit>),
    /// The result of a whole pass. With `restart`, the gang restarts even if nothing has changed.
    Build {
        plan: Arc<JobPlan>,
        code: Vec<ShapeCode>,
        restart: bool,
    },
    /// For the rank that has the terminal.
    Input(Vec<u8>),
}

pub enum GangEvent {
    /// A file is no longer as it was built. The gang waits for a new build.
    Outdated,
    NeedsReplacing {
        reason: String,
        needs_copies: bool,
    },
    TakenOver,
    Failed(Error),
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct GangState {
    /// The last one that was started.
    pub attempt: u32,
    pub activity: GangActivity,
    pub reads_terminal: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum GangActivity {
    #[default]
    Starting,
    Running,
    /// No program runs, and none will until the user acts.
    Idle,
}
