//! Resolves packages that have no `uv.lock`, so that they fit those that the base provides.
//!
//! uv sees each provided package as a stub: a folder with the base's version and no dependencies. So `torchvision`
//! gets the release that was made for the base's `torch`, even if no index has that very `torch`.

use std::collections::BTreeMap;
use std::ffi::OsString;

use podwright_engine::Failure;

use super::indexes::EXTRA_INDEXES;
use super::interpreter::Interpreter;
use super::pylock::Pylock;
use super::run_steps_hint;
use super::uv::{LOCAL_BUILD_HINT, NETWORK_HINT, Uv, is_refusal};
use crate::builders::tool::{Finished, Stdout};

pub(super) struct Resolved {
    pub pylock: Pylock,
    /// As in `Notes`.
    pub wanted_versions: BTreeMap<String, Option<String>>,
}

/// Calls `uv pip compile`, as often as needed, on one set of requirements.
pub(super) struct Compiler<'a> {
    uv: &'a Uv<'a>,
    interpreter: &'a Interpreter,
    arguments: Vec<OsString>,
    /// For requirements that no versions meet.
    pub conflict_hint: String,
    pub uses_extra_indexes: bool,
}

impl<'a> Compiler<'a> {
    pub(super) fn new(uv: &'a Uv<'a>, interpreter: &'a Interpreter, arguments: Vec<OsString>) -> Self {
        let conflict_hint =
            format!("check the requirements that uv names: each needs a release for {}", interpreter.description);
        Self { uv, interpreter, arguments, conflict_hint, uses_extra_indexes: true }
    }

    /// `stubbed` packages have the base's version. `excluded` ones may have any.
    pub(super) async fn run(&self, stubbed: &[String], excluded: &[String]) -> Result<Finished, Failure> {
        let mut compile = self
            .uv
            .command(&["pip", "compile", "--format=pylock.toml"])?
            .args(&self.interpreter.uv_options)
            .args(&self.arguments);
        if self.uv.build.context.request.rebuild {
            // It asks the index again, and unlike `--refresh` is allowed offline.
            compile.command.arg("--upgrade");
        }
        if !self.uses_extra_indexes {
            compile.command.env_remove(EXTRA_INDEXES);
        }
        let mut constraints = String::new();
        for name in stubbed {
            let version = self.interpreter.installed_version(name).unwrap_or_default();
            let stub = format!("[project]\nname = {name:?}\nversion = {version:?}\n");
            self.uv.write_scratch(&format!("provided/{name}/pyproject.toml"), &stub)?;
            constraints += &format!("{name} @ {}\n", self.uv.scratch_url(&format!("provided/{name}")));
        }
        if !stubbed.is_empty() {
            compile.command.arg("--constraints").arg(self.uv.scratch_argument("provided.txt", &constraints)?);
        }
        if !excluded.is_empty() {
            compile.command.arg("--excludes").arg(self.uv.scratch_argument("excluded.txt", &excluded.join("\n"))?);
        }
        compile.run(Stdout::Captured).await
    }

    /// The lock of a run that had to succeed.
    pub(super) fn pylock(&self, finished: Finished) -> Result<Pylock, Failure> {
        let hint = if self.uv.a_backend_failed() {
            format!("if a source package cannot be built here, {}; {LOCAL_BUILD_HINT}", run_steps_hint("NAME"))
        } else if is_refusal(&finished) {
            self.conflict_hint.clone()
        } else {
            NETWORK_HINT.to_owned()
        };
        let mut pylock = Pylock::parse(&finished.or_fail(&hint)?.stdout)?;
        pylock.keep_those_for(&self.interpreter.markers);
        Ok(pylock)
    }
}

/// A provided package whose version the requirements refuse is left out all the same, and noted for a warning.
pub(super) async fn compile_around(compiler: &Compiler<'_>, provided: &[String]) -> Result<Resolved, Failure> {
    let (in_base, absent): (Vec<String>, Vec<String>) =
        provided.iter().cloned().partition(|name| compiler.interpreter.installed_version(name).is_some());
    let first = compiler.run(&in_base, &absent).await?;
    if in_base.is_empty() || !is_refusal(&first) {
        return Ok(Resolved { pylock: compiler.pylock(first)?, wanted_versions: BTreeMap::new() });
    }

    let all_but =
        |names: &[String]| -> Vec<String> { provided.iter().filter(|name| !names.contains(name)).cloned().collect() };
    let mut pylock = compiler.pylock(compiler.run(&[], provided).await?)?;
    let mut accepted = Vec::new();
    let mut wanted_versions = BTreeMap::new();
    for name in in_base {
        let candidates = [accepted.as_slice(), std::slice::from_ref(&name)].concat();
        let attempt = compiler.run(&candidates, &all_but(&candidates)).await?;
        if is_refusal(&attempt) {
            let from_index = compiler.pylock(compiler.run(&accepted, &all_but(&candidates)).await?).ok();
            let version = from_index.and_then(|lock| Some(lock.find(&name)?.version()?.to_owned()));
            wanted_versions.insert(name, version);
        } else {
            pylock = compiler.pylock(attempt)?;
            accepted = candidates;
        }
    }
    Ok(Resolved { pylock, wanted_versions })
}

/// The version that a lock has of each provided package.
pub(super) fn versions_in(pylock: &Pylock, provided: &[String]) -> BTreeMap<String, Option<String>> {
    let mut versions = BTreeMap::new();
    for name in provided {
        if let Some(version) = pylock.find(name).and_then(|package| package.version()) {
            versions.insert(name.clone(), Some(version.to_owned()));
        }
    }
    versions
}
