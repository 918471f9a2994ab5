//! The builders, and what makes a build repeatable: keys, platforms, sharing, locks, plans and trimming.

#[path = "../harness/mod.rs"]
mod harness;

mod bases;
mod cargo;
mod cargo_inputs;
mod dev;
mod gc;
mod images;
mod lock;
mod nix;
mod package_index;
mod plan;
mod platforms;
mod programs;
mod python;
mod python_backends;
mod python_inputs;
mod python_poetry;
mod python_projects;
mod python_versions;
mod release;
mod script;
mod shared_packages;
mod sharing;
mod stand_in_program;
mod wheels;
mod workspace;
