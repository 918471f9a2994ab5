//! Refuses an image whose built programs could not start on its base.

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::Path;

use podwright_engine::{EntryKind, Failure};
use podwright_oci::{Contents, Executable, Platform};
use podwright_spec::Builder;

use super::placement::Placement;
use crate::base::Base;
use crate::builders::Piece;
use crate::context::Context;
use crate::explain::some_of;

pub(super) struct Findings {
    pub warnings: Vec<String>,
    /// False if a check was skipped because the base is too large to read.
    pub is_complete: bool,
}

/// A built program, with the words that name it in a message.
struct Program {
    subject: String,
    executable: Executable,
}

pub(super) async fn check(
    context: &Context,
    base: &Base,
    pieces: &[(&Piece, &Placement)],
) -> Result<Findings, Failure> {
    let mut findings = Findings { warnings: Vec::new(), is_complete: true };
    for program in built_programs(pieces) {
        check_architecture(&program, &base.name, &base.image.platform())?;
        // A static program needs nothing from the base, and neither does one that brings its own loader, as Nix's do.
        if program.executable.loader.as_deref().is_none_or(|loader| is_shipped(loader, pieces)) {
            continue;
        }
        match base.contents_for_check(context).await? {
            Some(contents) => findings.warnings.extend(check_libraries(&program, &base.name, &contents, pieces)?),
            None => {
                findings.warnings.push(base.too_large_to_check(&format!("whether {} can run on it", program.subject)));
                findings.is_complete = false;
            }
        }
    }
    for (piece, _) in pieces {
        let Some(text) = python_version_file(context, piece) else { continue };
        let Some(system) = base.system(context).await? else {
            findings.is_complete = false;
            continue;
        };
        if let Some(effect) = system.pyenv.and_then(|pyenv| pyenv.effect_of_local_file(&text)) {
            findings.warnings.push(format!(
                "base {} uses pyenv, and the .python-version of workspace {:?} {effect}; leave that file out with `exclude`, or set PYENV_VERSION in the base",
                base.name, piece.to.workspace
            ));
        }
    }
    Ok(findings)
}

/// The text of a `.python-version` at the top of a Python workspace, as `uv init` writes one.
fn python_version_file(context: &Context, piece: &Piece) -> Option<String> {
    let workspace = context.request.workflow.workspaces.get(&piece.to.workspace)?;
    if !matches!(workspace.builder, Some(Builder::Python(_))) {
        return None;
    }
    let entry = piece.tree.find(Path::new(".python-version"))?;
    fs::read_to_string(piece.tree.root().join(&entry.path)).ok()
}

fn built_programs(pieces: &[(&Piece, &Placement)]) -> Vec<Program> {
    let mut programs = Vec::new();
    for (piece, _) in pieces.iter().filter(|(piece, _)| piece.has_built_programs) {
        for entry in piece.tree.entries() {
            if matches!(entry.kind, EntryKind::File { executable: true, .. })
                && let Ok(file) = File::open(piece.tree.root().join(&entry.path))
                && let Some(executable) = Executable::read(file)
            {
                let subject = format!("{} of workspace {:?}", entry.path.display(), piece.to.workspace);
                programs.push(Program { subject, executable });
            }
        }
    }
    programs
}

/// Whether a workspace has this absolute path, or a link on the way to it.
fn is_shipped(path: &str, pieces: &[(&Piece, &Placement)]) -> bool {
    let path = Path::new(path.trim_start_matches('/'));
    for (piece, placement) in pieces {
        let Ok(inside) = path.strip_prefix(placement.root()) else { continue };
        for ancestor in inside.ancestors() {
            if piece.tree.find(ancestor).is_some_and(|entry| ancestor == inside || entry.kind != EntryKind::Folder) {
                return true;
            }
        }
    }
    false
}

fn check_architecture(program: &Program, base: &str, platform: &Platform) -> Result<(), Failure> {
    let built_for = program.executable.architecture;
    if built_for == platform.architecture || (built_for == "386" && platform.architecture == "amd64") {
        return Ok(());
    }
    let message = format!("{} is built for {built_for}, but base {base} is {platform}", program.subject);
    let hint = "build for that target (a script gets it in PODWRIGHT_PLATFORM; Cargo's follows unless `target` is set), or choose another `platform` or base";
    Err(Failure::new(message, hint))
}

/// Returns a warning if only a GPU driver's libraries are missing.
fn check_libraries(
    program: &Program,
    base: &str,
    contents: &Contents,
    pieces: &[(&Piece, &Placement)],
) -> Result<Option<String>, Failure> {
    let Program { subject, executable } = program;
    let cannot_start = |need: String| {
        let hint =
            "link it statically (`static: true` for Cargo), or choose a base with a glibc as new as this machine's";
        Failure::new(format!("{subject} cannot start on base {base}: it needs {need}"), hint)
    };
    if let Some(loader) = &executable.loader
        && contents.follow(Path::new(loader)).is_none()
    {
        return Err(cannot_start(format!("the loader {loader}, which the base lacks")));
    }
    if let (Some(needed), Some(present)) = (executable.glibc, contents.glibc())
        && needed > present
    {
        return Err(cannot_start(format!("glibc {needed}, and the base has {present}")));
    }

    let mut file_names: HashSet<&str> = contents.iter().filter_map(|(path, _)| path.rsplit('/').next()).collect();
    for (piece, _) in pieces {
        file_names.extend(piece.tree.entries().iter().filter_map(|entry| entry.path.file_name()?.to_str()));
    }
    let missing = executable.libraries.iter().filter(|name| !file_names.contains(name.as_str()));
    // A GPU's driver libraries are mounted only when the container starts.
    let (drivers, others): (Vec<&String>, Vec<&String>) =
        missing.partition(|name| name.starts_with("libcuda.") || name.starts_with("libnvidia"));
    if !others.is_empty() {
        return Err(cannot_start(format!("{}, which the base lacks", some_of(&others))));
    }
    if drivers.is_empty() {
        return Ok(None);
    }
    Ok(Some(format!("{subject} needs {}, so it starts only with a GPU", some_of(&drivers))))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn program(architecture: &'static str, libraries: &[&str]) -> Program {
        let libraries = libraries.iter().map(|name| name.to_string()).collect();
        Program {
            subject: "app".to_owned(),
            executable: Executable { architecture, libraries, ..Executable::default() },
        }
    }

    #[test]
    fn only_amd64_also_runs_another_architecture() {
        let runs = |built_for, on| check_architecture(&program(built_for, &[]), "base", &Platform::parse(on)).is_ok();
        assert!(runs("arm64", "linux/arm64") && runs("386", "linux/amd64"));
        assert!(!runs("amd64", "linux/arm64") && !runs("386", "linux/arm64"));
    }

    #[test]
    fn a_missing_driver_is_a_warning_and_any_other_library_an_error() {
        let check = |libraries| check_libraries(&program("amd64", libraries), "base", &Contents::default(), &[]);
        assert!(check(&["libcuda.so.1"]).unwrap().unwrap().contains("only with a GPU"));
        assert!(check(&["libcuda.so.1", "libcudart.so.12"]).unwrap_err().message.contains("needs libcudart.so.12,"));
    }
}
