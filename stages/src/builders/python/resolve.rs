//! Has uv turn a manifest into a `pylock.toml` for the target's Python.

use std::ffi::OsString;
use std::fs;

use podwright_engine::{At, Failure};
use podwright_spec::Python;
use toml::Value;

use super::interpreter::Interpreter;
use super::manifest::{Dependencies, Manifest};
use super::notes::{NeededProject, Notes};
use super::provided::{self, Compiler, Resolved};
use super::pylock::Pylock;
use super::pyproject::{PYPROJECT, Project};
use super::requirements::Requirements;
use super::uv::{LOCAL_BUILD_HINT, NETWORK_HINT, Uv, is_refusal};
use super::{package_name, poetry};
use crate::builders::sources::join_lexically;
use crate::builders::tool::Stdout;
use crate::explain::some_of;

pub(super) struct Resolution {
    /// The packages to install, without the provided ones and the local projects.
    pub pylock: Pylock,
    pub notes: Notes,
}

pub(super) async fn resolve(
    uv: &Uv<'_>,
    python: &Python,
    manifest: &Manifest,
    interpreter: &Interpreter,
) -> Result<Resolution, Failure> {
    let mut failure = match ask_uv(uv, python, manifest, interpreter).await {
        Ok(resolution) => return Ok(resolution),
        Err(failure) => manifest.damaged_file().unwrap_or(failure),
    };
    let has_choices = !python.extras.is_empty() || !python.groups.is_empty();
    if has_choices
        && manifest.own_project.as_ref().is_some_and(only_uv_can_check_choices)
        && !uv.a_backend_failed()
        && let Some(hint) = &mut failure.hint
    {
        *hint = format!("if uv names an extra or a group, correct `extras` or `groups`; otherwise {hint}");
    }
    Err(failure)
}

/// The names come from the build backend or from the workspace's members, or some exclude each other.
fn only_uv_can_check_choices(project: &Project) -> bool {
    !lists_its_choices(project) || project.has("tool.uv.conflicts")
}

fn lists_its_choices(project: &Project) -> bool {
    !project.has_dynamic_dependencies() && (project.has("project") || !project.is_workspace_root())
}

async fn ask_uv(
    uv: &Uv<'_>,
    python: &Python,
    manifest: &Manifest,
    interpreter: &Interpreter,
) -> Result<Resolution, Failure> {
    let provided: Vec<String> = python.provided.iter().map(|name| package_name(name)).collect();
    let compiler = |arguments| Compiler::new(uv, interpreter, arguments);
    let resolved = match (&manifest.dependencies, &manifest.own_project) {
        (Dependencies::RequirementsFile(requirements), _) => {
            let compiler = compiler(vec![uv.in_copy(&manifest.file).into()]);
            let mut resolved = provided::compile_around(&compiler, &provided).await?;
            obey_hashes(&mut resolved.pylock, requirements, manifest)?;
            resolved
        }
        (Dependencies::UvLock, Some(project)) => {
            check_choices(python, project)?;
            let mut arguments = choice_arguments(python);
            if let Some(member) = project.name().filter(|_| project.folder != manifest.folder) {
                arguments.push(format!("--package={member}").into());
            }
            let pruned = export(uv, &arguments, interpreter, &provided).await?;
            let whole =
                if provided.is_empty() { pruned.clone() } else { export(uv, &arguments, interpreter, &[]).await? };
            Resolved { pylock: pruned, wanted_versions: provided::versions_in(&whole, &provided) }
        }
        (Dependencies::Poetry { is_locked }, Some(project)) => {
            poetry::resolve(uv, python, project, interpreter, &provided, *is_locked).await?
        }
        (Dependencies::Unlocked, Some(project)) => {
            check_choices(python, project)?;
            provided::compile_around(&compiler(project_arguments(uv, python, project)?), &provided).await?
        }
        (Dependencies::Pylock, _) | (_, None) => {
            let file = uv.in_copy(&manifest.file);
            let mut pylock = Pylock::parse(&fs::read_to_string(&file).at("read", &manifest.file)?)?;
            pylock.keep_those_for(&interpreter.markers);
            Resolved { wanted_versions: provided::versions_in(&pylock, &provided), pylock }
        }
    };

    let Resolved { mut pylock, wanted_versions } = resolved;
    pylock.packages.retain(|package| !provided.contains(&package.name()));
    let mut projects = take_projects(&mut pylock, uv, manifest)?;
    projects.retain(|project| project.name.as_ref().is_none_or(|name| !provided.contains(name)));
    Ok(Resolution { pylock, notes: Notes { projects, wanted_versions, python: interpreter.version.to_string() } })
}

/// Moves the local projects out of the lock, and adds the manifest's own project if it is a package.
fn take_projects(pylock: &mut Pylock, uv: &Uv, manifest: &Manifest) -> Result<Vec<NeededProject>, Failure> {
    let mut projects = Vec::new();
    for package in &pylock.packages {
        let Some(directory) = package.directory() else { continue };
        let Some(folder) = uv.original(&join_lexically(&uv.folder, directory)) else {
            let (name, path) = (package.name(), directory.display());
            let message = format!("{name} comes from the absolute path {path}, whose changes Podwright would not see");
            return Err(Failure::misuse(message, "make it relative"));
        };
        let (name, folder) = (Some(package.name()), uv.sources.label(&folder));
        projects.push(NeededProject { name, folder, is_editable: package.is_editable() });
    }
    pylock.packages.retain(|package| package.directory().is_none());

    if let Some(own) = manifest.own_project.as_ref().filter(|own| own.is_package()) {
        let folder = uv.sources.label(&own.folder);
        let is_listed = projects.iter().any(|project| project.folder == folder);
        if !is_listed && !matches!(manifest.dependencies, Dependencies::UvLock) {
            projects.push(NeededProject { name: own.name(), folder, is_editable: true });
        }
    }
    Ok(projects)
}

async fn export(
    uv: &Uv<'_>,
    arguments: &[OsString],
    interpreter: &Interpreter,
    prune: &[String],
) -> Result<Pylock, Failure> {
    let export = uv
        .command(&["export", "--locked", "--no-default-groups", "--format=pylock.toml"])?
        .args(arguments)
        .args(prune.iter().map(|name| format!("--prune={name}")));
    let finished = export.run(Stdout::Captured).await?;
    let hint = if uv.a_backend_failed() {
        LOCAL_BUILD_HINT.to_owned()
    } else if is_refusal(&finished) {
        "`uv lock` brings uv.lock up to date; run it with the index settings that this command has".to_owned()
    } else {
        format!("uv needs a Python that the project accepts (`uv python install` gets one); {NETWORK_HINT}")
    };
    let mut pylock = Pylock::parse(&finished.or_fail(&hint)?.stdout)?;
    pylock.keep_those_for(&interpreter.markers);
    Ok(pylock)
}

fn choice_arguments(python: &Python) -> Vec<OsString> {
    let extras = python.extras.iter().map(|extra| format!("--extra={extra}"));
    let groups = python.groups.iter().map(|group| format!("--group={group}"));
    extras.chain(groups).map(OsString::from).collect()
}

/// What makes `uv pip compile` resolve what `uv sync` would.
fn project_arguments(uv: &Uv, python: &Python, project: &Project) -> Result<Vec<OsString>, Failure> {
    let mut arguments = choice_arguments(python);
    // A root that is no project stands for all of its members.
    let mut members = String::new();
    if project.has("project") || (project.has("build-system") && !project.has_setup_py()) {
        arguments.push(PYPROJECT.into());
    } else if project.has_setup_py() {
        arguments.push("setup.py".into());
    } else {
        for member in project.members() {
            if Project::read(&project.folder.join(&member)).is_package() {
                members += &format!("-e ./{}\n", member.display());
            } else {
                arguments.push(uv.folder.join(member).join(PYPROJECT).into());
            }
        }
        arguments.push(uv.write_scratch("members.txt", &members)?.into());
    }
    Ok(arguments)
}

/// Refuses an extra or a group that the project does not have, and names those that it has.
fn check_choices(python: &Python, project: &Project) -> Result<(), Failure> {
    if !lists_its_choices(project) {
        return Ok(());
    }
    let names_under = |key: &str| -> Vec<String> {
        project.get(key).and_then(Value::as_table).into_iter().flatten().map(|(name, _)| package_name(name)).collect()
    };
    let mut groups = names_under("dependency-groups");
    if project.has("tool.uv.dev-dependencies") {
        groups.push("dev".to_owned());
    }
    let extras = names_under("project.optional-dependencies");
    for (kind, chosen, known) in [("extra", &python.extras, extras), ("group", &python.groups, groups)] {
        if let Some(unknown) = chosen.iter().find(|name| !known.contains(&package_name(name))) {
            let message = format!("{} has no {kind} {unknown:?}", project.folder.join(PYPROJECT).display());
            let hint = if known.is_empty() {
                format!("it has no {kind}s: remove `{kind}s`")
            } else {
                format!("its {kind}s are {}", some_of(&known))
            };
            return Err(Failure::misuse(message, hint));
        }
    }
    Ok(())
}

/// `uv pip compile` passes over `--hash`, which pip obeys.
fn obey_hashes(pylock: &mut Pylock, requirements: &Requirements, manifest: &Manifest) -> Result<(), Failure> {
    for package in &mut pylock.packages {
        let name = package.name();
        if let Some(hashes) = requirements.hashes.get(&name)
            && package.directory().is_none()
            && !package.keep_files_with(hashes)
        {
            let message =
                format!("no file of {name} for this platform has a hash that {} lists", manifest.file.display());
            return Err(Failure::new(message, "check that the index is the one that the hashes were made from"));
        }
    }
    Ok(())
}
