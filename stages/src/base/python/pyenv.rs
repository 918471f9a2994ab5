//! Which Python a pyenv shim runs.

use std::path::{Path, PathBuf};

use podwright_oci::Contents;
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Pyenv {
    /// The folder that holds one folder for each installed version.
    pub(super) versions_folder: PathBuf,
    installed: Vec<String>,
    /// The text of the file that `pyenv global` writes.
    global_file: String,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Choice<'a> {
    Installed(&'a str),
    /// The next Python on `PATH`.
    System,
    /// The shim fails.
    NotInstalled,
}

impl Pyenv {
    /// `None` if the program is not one of pyenv's shims.
    pub(super) fn of_shim(contents: &Contents, program: &Path) -> Option<Self> {
        let real_program = contents.resolve(program)?;
        let root = real_program.parent().filter(|folder| folder.ends_with("shims"))?.parent()?;
        let versions_folder = root.join("versions");
        contents.follow(&versions_folder)?;
        Some(Self {
            installed: contents.names_in(&versions_folder).into_iter().map(str::to_owned).collect(),
            global_file: contents.text(&root.join("version")).unwrap_or_default().to_owned(),
            versions_folder,
        })
    }

    /// `variable` is `PYENV_VERSION`, which wins over any file.
    pub(super) fn choice(&self, variable: Option<&str>) -> Choice<'_> {
        match variable {
            Some(names) => self.choose_among(&names.split(':').collect::<Vec<_>>()),
            None => self.choose_among(&names_in_file(&self.global_file)),
        }
    }

    /// What goes wrong where a `.python-version` has this text. `None` if the shim runs the same Python as elsewhere.
    pub(crate) fn effect_of_local_file(&self, text: &str) -> Option<String> {
        let names = names_in_file(text);
        let (local, global) = (self.choose_among(&names), self.choice(None));
        if names.is_empty() || local == global {
            return None;
        }
        let usual = match global {
            Choice::Installed(name) => name,
            Choice::System | Choice::NotInstalled => "the system's Python",
        };
        let problem =
            if local == Choice::NotInstalled { "which pyenv does not have" } else { "which pyenv would start" };
        Some(format!("names {}, {problem}, but the packages are for {usual}", names.join(" ").escape_debug()))
    }

    fn choose_among(&self, names: &[&str]) -> Choice<'_> {
        for name in names {
            if *name == "system" {
                return Choice::System;
            }
            // Python 2 has no `python3`, so the shim goes on to the next name.
            if let Some(found) = best_match(name, &self.installed).filter(|found| !found.starts_with("2.")) {
                return Choice::Installed(found);
            }
        }
        if names.is_empty() { Choice::System } else { Choice::NotInstalled }
    }
}

fn names_in_file(text: &str) -> Vec<&str> {
    text.lines().filter_map(|line| line.split_whitespace().next()).filter(|name| !name.starts_with('#')).collect()
}

/// The version of that name, or else the newest release that begins with it: `3.11` stands for `3.11.9`.
fn best_match<'a>(name: &str, installed: &'a [String]) -> Option<&'a str> {
    let mut newest: Option<(Vec<u32>, &str)> = None;
    for version in installed.iter().map(String::as_str) {
        if version == name {
            return Some(version);
        }
        let Some(rest) = version.strip_prefix(&format!("{name}.")) else { continue };
        if let Ok(numbers) = rest.split('.').map(str::parse).collect() {
            newest = newest.max(Some((numbers, version)));
        }
    }
    newest.map(|(_, version)| version)
}
