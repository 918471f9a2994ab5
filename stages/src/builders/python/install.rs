//! Installs a `pylock.toml` into a folder, and refuses what was compiled for this machine and is meant for an image.

use std::fs;
use std::path::Path;

use podwright_engine::Failure;
use podwright_spec::Python;

use super::interpreter::Interpreter;
use super::pylock::{Package, Pylock};
use super::uv::{NETWORK_HINT, Uv};
use super::{package_name, provided_with, run_steps_hint};
use crate::builders::Target;
use crate::builders::tool::{Finished, Stdout};

pub(super) async fn install(
    uv: &Uv<'_>,
    python: &Python,
    interpreter: &Interpreter,
    pylock: &Pylock,
    target: &Path,
) -> Result<(), Failure> {
    // uv takes a wheel of a known path from its cache, even if the file has changed. `--reinstall` implies `--refresh`,
    // which uv refuses by name when it is offline.
    let has_local_wheels = uv.sources.entries().any(|entry| entry.path.extension().is_some_and(|kind| kind == "whl"));
    let is_fresh = has_local_wheels || uv.build.context.request.rebuild;
    let options: &[&str] = if is_fresh { &["--reinstall"] } else { &[] };
    let finished = run(uv, interpreter, pylock, target, options).await?;
    if !finished.status.success() {
        let hint = if uv.ran_a_backend() {
            let (steps, provided) = (run_steps_hint("NAME"), provided_with(&python.provided, &["NAME".to_owned()]));
            format!("if a source package cannot be built here for the base, {steps}, and set {provided}")
        } else {
            format!("each package needs a file for {}, with its locked hash; {NETWORK_HINT}", interpreter.description)
        };
        return Err(finished.failure(&hint));
    }
    if matches!(uv.build.target, Target::Image(_)) {
        refuse_compiled_here(uv, python, interpreter, pylock, target).await?;
    }
    Ok(())
}

async fn run(
    uv: &Uv<'_>,
    interpreter: &Interpreter,
    pylock: &Pylock,
    target: &Path,
    options: &[&str],
) -> Result<Finished, Failure> {
    let file = pylock.write_in(&uv.folder)?;
    let install = uv.command(&["pip", "install", "--link-mode=copy"])?.args(options).args(&interpreter.uv_options);
    install.args([Path::new("--target"), target, Path::new("--requirements"), file.path()]).run(Stdout::Shown).await
}

/// Machine code from a source package is linked against this machine's libraries, so it may not run on the base.
async fn refuse_compiled_here(
    uv: &Uv<'_>,
    python: &Python,
    interpreter: &Interpreter,
    pylock: &Pylock,
    target: &Path,
) -> Result<(), Failure> {
    let native = native_packages(target);
    let suspects: Vec<&Package> =
        pylock.packages.iter().filter(|package| package.has_source() && native.contains(&package.name())).collect();
    if suspects.is_empty() || have_fitting_wheels(uv, interpreter, &suspects, target).await? {
        return Ok(());
    }
    let (mut names, mut requirements) = (Vec::new(), Vec::new());
    for package in suspects {
        if !have_fitting_wheels(uv, interpreter, &[package], target).await? {
            let version = package.version().filter(|_| package.is_from_index());
            requirements.push(version.map_or(package.name(), |version| format!("{}=={version}", package.name())));
            names.push(package.name());
        }
    }
    let requirements = requirements.join(" ");
    let message = format!(
        "workspace {:?} needs {requirements}, with no wheel for {}; compiled on this machine, it may not run on the base",
        uv.build.workspace.name, interpreter.description
    );
    let hint = format!("{}, and set {}", run_steps_hint(&requirements), provided_with(&python.provided, &names));
    Err(Failure::new(message, hint))
}

/// An installed package does not tell whether it was built here: some published wheels carry a local build's tags inside.
/// uv prefers a wheel that fits, so it is asked whether there is one.
async fn have_fitting_wheels(
    uv: &Uv<'_>,
    interpreter: &Interpreter,
    packages: &[&Package],
    target: &Path,
) -> Result<bool, Failure> {
    let Some(wheels) = packages.iter().map(|package| package.only_wheels()).collect() else { return Ok(false) };
    let finished = run(uv, interpreter, &Pylock::of(wheels), target, &["--dry-run", "--quiet"]).await?;
    Ok(finished.status.success())
}

/// The installed packages that are for one platform, or hold a shared library.
pub(super) fn native_packages(target: &Path) -> Vec<String> {
    let mut names = Vec::new();
    for entry in fs::read_dir(target).into_iter().flatten().flatten() {
        let Some(name) = dist_info_package(&entry.file_name().to_string_lossy()) else { continue };
        let read = |file: &str| fs::read_to_string(entry.path().join(file)).unwrap_or_default();
        let is_for_a_platform = read("WHEEL").lines().any(|line| line.starts_with("Tag:") && !line.ends_with("-any"));
        let has_library = read("RECORD").lines().any(|line| line.split(',').next().is_some_and(is_shared_library));
        if is_for_a_platform || has_library {
            names.push(name);
        }
    }
    names
}

pub(super) fn is_shared_library(path: &str) -> bool {
    path.ends_with(".so") || path.contains(".so.") || path.ends_with(".dylib")
}

/// The package that a `.dist-info` folder describes.
pub(super) fn dist_info_package(folder: &str) -> Option<String> {
    folder.strip_suffix(".dist-info")?.split('-').next().map(package_name)
}
