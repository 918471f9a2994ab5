//! Which Python a pyenv shim runs.

use std::path::{Path, PathBuf};

use podwright_oci::Contents;

pub(super) enum Choice {
    /// With its folder below `versions`.
    Installed(PathBuf),
    /// The next Python on `PATH`.
    System,
    /// The shim fails.
    NotInstalled,
}

/// pyenv's root, if the program is one of its shims.
pub(super) fn root_of_shim(contents: &Contents, program: &Path) -> Option<PathBuf> {
    let real_program = contents.resolve(program)?;
    let shims = real_program.parent().filter(|folder| folder.ends_with("shims"))?;
    let root = shims.parent()?;
    contents.follow(&root.join("versions"))?;
    Some(root.to_owned())
}

/// `variable` is `PYENV_VERSION`, which wins over the file that `pyenv global` writes. Both may list several names.
pub(super) fn choice(contents: &Contents, root: &Path, variable: Option<&str>) -> Choice {
    let names: Vec<&str> = match variable {
        Some(names) => names.split(':').collect(),
        None => {
            let lines = contents.text(&root.join("version")).unwrap_or_default().lines();
            lines.filter_map(|line| line.split_whitespace().next()).filter(|name| !name.starts_with('#')).collect()
        }
    };
    let versions = root.join("versions");
    let installed = contents.names_in(&versions);
    for name in &names {
        if *name == "system" {
            return Choice::System;
        }
        // Python 2 has no `python3`, so the shim goes on to the next name.
        if let Some(found) = best_match(name, &installed).filter(|found| !found.starts_with("2.")) {
            return Choice::Installed(versions.join(found));
        }
    }
    if names.is_empty() { Choice::System } else { Choice::NotInstalled }
}

/// The version of that name, or else the newest release that begins with it: `3.11` stands for `3.11.9`.
fn best_match<'a>(name: &str, installed: &[&'a str]) -> Option<&'a str> {
    let mut newest: Option<(Vec<u32>, &str)> = None;
    for version in installed {
        if *version == name {
            return Some(version);
        }
        let Some(rest) = version.strip_prefix(&format!("{name}.")) else { continue };
        if let Ok(numbers) = rest.split('.').map(str::parse).collect() {
            newest = newest.max(Some((numbers, version)));
        }
    }
    newest.map(|(_, version)| version)
}
