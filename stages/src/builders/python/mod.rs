//! The Python builder. The image gets what `uv sync --locked` or `pip install -r` would install on its base.
//!
//! uv resolves every kind of dependency list into a `pylock.toml`, which two stages then install:
//!
//! - `packages` installs what comes from an index, a URL or a wheel file. It is large and seldom changes.
//! - `projects` installs the local projects, as editable installs do: their metadata and scripts, which point at the
//!   shipped source files. So an edit to those files needs neither stage.

mod checkout;
mod editable;
mod indexes;
mod install;
mod interpreter;
mod manifest;
mod notes;
mod packages;
mod poetry;
mod poetry_tables;
mod portable;
mod project_files;
mod projects;
mod provided;
mod pylock;
mod pyproject;
mod requirements;
mod resolve;
mod uv;
mod warnings;
mod wheel;

use std::collections::BTreeMap;

pub(crate) use self::manifest::may_name_projects;
pub(super) use self::projects::Projects;
pub(crate) use self::warnings::warn_about_packages;

/// By name, with the version where the package states one.
type InstalledPackages = BTreeMap<String, Option<String>>;

/// The one spelling of a package's name (PEP 503).
fn package_name(name: &str) -> String {
    let name = name.to_lowercase();
    let words: Vec<&str> = name.split(['-', '_', '.']).filter(|word| !word.is_empty()).collect();
    words.join("-")
}

/// How to add to a base what uv cannot install from outside it.
fn run_steps_hint(requirement: &str) -> String {
    format!("install it in the base, with `image: {{from: BASE, run: [\"pip install {requirement}\"]}}`")
}

/// The `provided` setting with more names, ready to paste.
fn provided_with(provided: &[String], more: &[String]) -> String {
    format!("`provided: [{}]`", [provided, more].concat().join(", "))
}
