//! The builders, and what makes a build repeatable: keys, platforms, sharing, locks, plans and trimming.

#[path = "../harness/mod.rs"]
mod harness;

mod bases;
mod cargo;
mod cargo_inputs;
mod gc;
mod images;
mod lock;
mod nix;
mod plan;
mod platforms;
mod python;
mod python_inputs;
mod script;
mod sharing;
mod wheels;
mod workspace;
