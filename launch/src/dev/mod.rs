//! Warm ranks. Each one's first process is an agent, which keeps the rank's place while its program comes and goes.
//!
//! The ordinary supervisor looks after the agents. The caller updates their files, and restarts their programs together.

mod agent;
mod code;
pub(crate) mod commands;
mod gang;
mod in_place;
mod link;
mod member;
mod news;
mod programs;
mod protocol;
mod warm_run;

pub(crate) use self::agent::run_task;
pub use self::code::{FileEdit, Foundation, ImagePath, ImageState, Item, ItemKind, ShapeCode, Shipped, is_editor_file};
pub use self::in_place::why_not_in_place;
pub use self::link::RankTerminal;
pub use self::news::{GangActivity, GangEvent, GangState, Update};
pub use self::warm_run::{WarmEvent, WarmOptions, WarmRun};
