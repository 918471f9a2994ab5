//! Finds the files that Python requirements read, and which packages they pin.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use podwright_engine::Failure;
use podwright_spec::Source;

use crate::builders::cached::WorkspaceBuild;
use crate::builders::sources::Sources;
use crate::builders::tool::without_logins;

/// The one spelling of a package's name.
pub(crate) fn package_name(name: &str) -> String {
    name.to_lowercase().replace(['_', '.'], "-")
}

#[derive(Default)]
pub(super) struct Requirements {
    pub pinned: BTreeSet<String>,
    pub has_unpinned: bool,
    read: Vec<PathBuf>,
}

impl Requirements {
    /// Adds the file to `sources`, with the files and folders that it names.
    pub(super) fn read(&mut self, build: &WorkspaceBuild, sources: &mut Sources, file: &Path) -> Result<(), Failure> {
        if self.read.iter().any(|known| known == file) {
            return Ok(());
        }
        self.read.push(file.to_owned());
        sources.add_path(build, file)?;
        let text =
            Source::read(file).map_err(|problems| Failure::new(problems.to_string(), ""))?.text.replace("\\\n", " ");
        let folder = file.parent().unwrap_or(file);
        for line in text
            .lines()
            .map(|line| line.split(" #").next().unwrap_or(line).trim())
            .filter(|line| !line.starts_with('#'))
        {
            let refuse = |fault: &str, hint: &str| {
                Err(Failure::misuse(format!("{}: `{}` {fault}", file.display(), without_logins(line)), hint))
            };
            let (option, value) = match line.split_once([' ', '\t', '=']) {
                _ if line.is_empty() => continue,
                Some((option, value)) if line.starts_with("--") => (option, value.trim()),
                _ if line.starts_with('-') && !line.starts_with("--") => line.split_at(line.floor_char_boundary(2)),
                _ if line.starts_with('-') => continue,
                _ => ("", line.rsplit('@').next().unwrap_or(line)),
            };
            let value = value.trim().split([' ', ';']).next().unwrap_or_default();
            let is_path = !value.contains("://")
                && (!option.is_empty() || value.contains('/') || value.starts_with('.') || value.ends_with(".whl"));
            match option {
                "-e" | "--editable" => {
                    return refuse("is an editable install", "ship that code as a workspace: its files are importable");
                }
                "-r" | "--requirement" | "-c" | "--constraint" | "-f" | "--find-links" | "" => {}
                _ => continue,
            }
            if value.starts_with('/') || value.starts_with("file:") {
                return refuse("names an absolute path, whose changes Podwright would not see", "make it relative");
            }
            if is_path && matches!(option, "-r" | "--requirement" | "-c" | "--constraint") {
                let included = sources.join(folder, Path::new(value));
                self.read(build, sources, &included)?;
            } else if is_path {
                for base in [folder, &build.workspace.path] {
                    let path = sources.join(base, Path::new(value.split('[').next().unwrap_or(value)));
                    sources.add_path(build, &path)?;
                }
                let wheel = value.rsplit('/').next().filter(|name| name.ends_with(".whl"));
                self.pinned.extend(wheel.and_then(|name| name.split('-').next()).map(package_name));
            } else if option.is_empty() {
                self.note(line);
            }
        }
        Ok(())
    }

    fn note(&mut self, line: &str) {
        let requirement = line.split(';').next().unwrap_or(line);
        let name =
            requirement.split(|c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c)).next().unwrap_or_default();
        if requirement.contains("==") && !requirement.contains(['*', '@']) {
            self.pinned.insert(package_name(name));
        } else {
            self.has_unpinned = true;
        }
    }
}
