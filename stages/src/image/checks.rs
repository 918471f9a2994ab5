//! Refuses an image whose built programs could not start, and warns of packages that hide the base's.

use std::collections::HashSet;
use std::fs::File;
use std::path::Path;

use podwright_engine::{EntryKind, Failure};
use podwright_oci::{Contents, Executable};

use super::base::{Base, glibc};
use super::placement::Placement;
use crate::builders::{Piece, package_name};
use crate::context::Context;
use crate::explain::some_of;

/// The warnings, and whether everything could be checked.
pub(super) async fn check(
    context: &Context,
    base: &Base,
    pieces: &[(&Piece, &Placement)],
) -> Result<(Vec<String>, bool), Failure> {
    let (mut warnings, mut is_complete) = (Vec::new(), true);
    let ships = |path: &str| {
        let inside =
            |placement: &Placement| Path::new(path.trim_start_matches('/')).strip_prefix(placement.root()).ok();
        pieces.iter().any(|(piece, placement)| {
            inside(placement).is_some_and(|path| {
                path.ancestors().any(|above| {
                    piece.tree.find(above).is_some_and(|entry| above == path || entry.kind != EntryKind::Folder)
                })
            })
        })
    };
    for (piece, _) in pieces.iter().filter(|(piece, _)| piece.has_built_programs) {
        for entry in
            piece.tree.entries().iter().filter(|entry| matches!(entry.kind, EntryKind::File { executable: true, .. }))
        {
            let Some(executable) = File::open(piece.tree.root().join(&entry.path)).ok().and_then(Executable::read)
            else {
                continue;
            };
            let subject = format!("{} of workspace {:?}", entry.path.display(), piece.to.workspace);
            check_architecture(&subject, &executable, base)?;
            if executable.loader.as_deref().is_none_or(ships) {
                continue;
            }
            match base.contents(context, false).await? {
                Some(contents) => warnings.extend(check_libraries(&subject, &executable, base, &contents, pieces)?),
                None => {
                    warnings.push(base.too_large_to_check(&format!("whether {subject} can run on it")));
                    is_complete = false;
                }
            }
        }
    }
    for (piece, _) in pieces.iter().filter(|(piece, _)| piece.are_python_packages()) {
        match base.system(context).await? {
            Some(system) => warnings.extend(shadowed(piece, &system.packages, base)),
            None => is_complete = false,
        }
    }
    Ok((warnings, is_complete))
}

fn check_architecture(subject: &str, executable: &Executable, base: &Base) -> Result<(), Failure> {
    let platform = base.image.platform();
    if executable.architecture == platform.architecture
        || (executable.architecture, platform.architecture.as_str()) == ("386", "amd64")
    {
        return Ok(());
    }
    let message = format!("{subject} is built for {}, but base {} is {platform}", executable.architecture, base.name);
    let hint = "build for that target (a script gets it in PODWRIGHT_PLATFORM; Cargo's follows unless `target` is set), or choose another `platform` or base";
    Err(Failure::new(message, hint))
}

fn check_libraries(
    subject: &str,
    executable: &Executable,
    base: &Base,
    contents: &Contents,
    pieces: &[(&Piece, &Placement)],
) -> Result<Option<String>, Failure> {
    let refuse = |need: String| {
        let hint =
            "link it statically (`static: true` for Cargo), or choose a base with a glibc as new as this machine's";
        Err(Failure::new(format!("{subject} cannot start on base {}: it needs {need}", base.name), hint))
    };
    if let Some(loader) = executable.loader.as_ref().filter(|loader| contents.follow(Path::new(loader)).is_none()) {
        return refuse(format!("the loader {loader}, which the base lacks"));
    }
    if let Some((needed, present)) = executable.glibc.zip(glibc(contents)).filter(|(needed, present)| needed > present)
    {
        return refuse(format!("glibc {needed}, and the base has {present}"));
    }
    let shipped =
        pieces.iter().flat_map(|(piece, _)| piece.tree.entries()).filter_map(|entry| entry.path.file_name()?.to_str());
    let present: HashSet<&str> =
        contents.iter().filter_map(|(path, _)| path.rsplit('/').next()).chain(shipped).collect();
    let missing: Vec<&String> = executable.libraries.iter().filter(|name| !present.contains(name.as_str())).collect();
    // A GPU's driver libraries are mounted only when the container starts.
    let (drivers, others): (Vec<&String>, Vec<&String>) =
        missing.iter().partition(|name| name.starts_with("libcuda.") || name.starts_with("libnvidia"));
    if !others.is_empty() {
        return refuse(format!("{}, which the base lacks", some_of(&others)));
    }
    Ok((!drivers.is_empty()).then(|| format!("{subject} needs {}, so it starts only with a GPU", some_of(&drivers))))
}

fn shadowed(piece: &Piece, in_base: &[String], base: &Base) -> Option<String> {
    let in_base: HashSet<String> =
        in_base.iter().map(|folder| package_name(folder.split('-').next().unwrap_or(folder))).collect();
    let installed = piece
        .tree
        .entries()
        .iter()
        .filter_map(|entry| entry.path.to_str().filter(|path| !path.contains('/'))?.strip_suffix(".dist-info"));
    let names: Vec<String> = installed
        .filter_map(|folder| folder.split('-').next())
        .map(package_name)
        .filter(|name| in_base.contains(name))
        .collect();
    let advice = format!("to use the base's, set `provided: [{}]`", names.join(", "));
    (!names.is_empty()).then(|| {
        format!("workspace {:?} ships packages that hide those of base {}; {advice}", piece.to.workspace, base.name)
    })
}
