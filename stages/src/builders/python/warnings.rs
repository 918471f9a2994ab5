//! Warns where the packages may not be those that the user expects.

use std::path::Path;

use pep508_rs::pep440_rs::Version;
use podwright_engine::{Failure, Tree};
use podwright_spec::{Builder, Python};

use super::install::dist_info_package;
use super::manifest::{Manifest, UV_LOCK};
use super::notes::Notes;
use super::pyproject::{PYPROJECT, Project};
use super::{InstalledPackages, package_name, provided_with};
use crate::base::Base;
use crate::builders::cached::WorkspaceBuild;
use crate::builders::{Piece, tool};
use crate::context::Context;

/// Variables with which pip or uv would choose other versions. A builder does not inherit them.
const RESOLVER_VARIABLES: [&str; 7] = [
    "PIP_CONSTRAINT",
    "UV_CONSTRAINT",
    "UV_OVERRIDE",
    "UV_EXCLUDE_NEWER",
    "UV_RESOLUTION",
    "UV_PRERELEASE",
    "UV_TORCH_BACKEND",
];

/// For what seems to decide the versions, and does not.
pub(super) fn unused_inputs(build: &WorkspaceBuild, python: &Python, manifest: &Manifest) -> Vec<String> {
    let workspace = &build.workspace.name;
    let mut warnings = Vec::new();
    if let Some(lock) = &manifest.leftover_lock {
        warnings.push(format!(
            "workspace {workspace:?} does not use {}: it is from Poetry 1, and the project has no [tool.poetry]; \
             delete it, or run `poetry lock`",
            lock.display()
        ));
    }
    if manifest.is_locked() {
        return warnings;
    }
    if !python.is_named && is_member_of_locked_workspace(&build.workspace.path) {
        let file = &python.requirements;
        warnings.push(format!(
            "workspace {workspace:?} takes its packages from {file}, and not from its uv workspace's {UV_LOCK}; \
             set `requirements: {PYPROJECT}`, or `requirements: {file}` if that is right"
        ));
    }
    let passed = tool::environment(build);
    for (name, value) in &build.context.request.environment {
        if RESOLVER_VARIABLES.contains(&name.as_str()) && !value.is_empty() && !passed.contains_key(name) {
            warnings.push(format!(
                "{name} does not apply to workspace {workspace:?}, whose packages must not depend on who builds it; \
                 put the setting in its requirements or in `[tool.uv]`"
            ));
        }
    }
    warnings
}

fn is_member_of_locked_workspace(folder: &Path) -> bool {
    folder.join(PYPROJECT).exists()
        && Project::read(folder).workspace_root().is_some_and(|root| root.folder.join(UV_LOCK).exists())
}

/// Called for each image and not for each build, because one build serves all bases that have the same Python.
pub(crate) async fn warn_about_packages(context: &Context, base: &Base, piece: &Piece) -> Result<(), Failure> {
    let name = &piece.to.workspace;
    let builder = context.request.workflow.workspaces.get(name).and_then(|workspace| workspace.builder.as_ref());
    let (Some(Builder::Python(python)), Some(system)) = (builder, base.system(context).await?) else { return Ok(()) };
    let place = format!("base {}", base.name);
    for warning in provided_warnings(name, python, &piece.tree, &place, &system.packages) {
        context.warn(warning);
    }
    let hidden = hidden_packages(&piece.tree, &system.packages);
    if !hidden.is_empty() {
        let setting = provided_with(&python.provided, &hidden);
        context.warn(format!(
            "workspace {name:?} ships packages that hide those of {place}; to use the base's, set {setting}"
        ));
    }
    Ok(())
}

/// For each provided package that `place` lacks, or has in another version than the workspace asks for.
pub(super) fn provided_warnings(
    workspace: &str,
    python: &Python,
    packages: &Tree,
    place: &str,
    installed: &InstalledPackages,
) -> Vec<String> {
    let wanted_versions = Notes::read(packages).unwrap_or_default().wanted_versions;
    let mut warnings = Vec::new();
    for name in python.provided.iter().map(|name| package_name(name)) {
        let wanted = match wanted_versions.get(&name) {
            Some(Some(version)) => format!("{name} {version}"),
            _ => format!("another {name}"),
        };
        match (installed.get(&name), wanted_versions.get(&name)) {
            (None, _) => {
                warnings
                    .push(format!("workspace {workspace:?} takes {name} as provided, but {place} does not have it"));
            }
            (Some(Some(present)), Some(Some(version))) if is_same_release(present, version) => {}
            (Some(Some(present)), Some(_)) => warnings.push(format!(
                "workspace {workspace:?} asks for {wanted}, but gets {name} {present} from {place}; \
                 ask for that version in your requirements or lock, or remove {name} from `provided`"
            )),
            _ => {}
        }
    }
    warnings
}

/// `2.5.1+cpu` and `2.5.1+cu124` are builds of one release, and the base's build is what `provided` is for.
fn is_same_release(one: &str, other: &str) -> bool {
    let release = |text: &str| text.parse().ok().map(Version::without_local);
    release(one) == release(other)
}

fn hidden_packages(packages: &Tree, in_base: &InstalledPackages) -> Vec<String> {
    let mut hidden = Vec::new();
    for entry in packages.entries().iter().filter(|entry| entry.path.parent() == Some(Path::new(""))) {
        hidden.extend(dist_info_package(&entry.path.to_string_lossy()).filter(|name| in_base.contains_key(name)));
    }
    hidden
}
