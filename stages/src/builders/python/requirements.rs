//! Reads from a requirements file what Podwright must know before uv runs: the local files that it names, its
//! indexes, and its pins. uv reads the file too, and reports what is wrong in it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use podwright_engine::Failure;
use podwright_spec::Source;

use super::package_name;
use crate::builders::tool::without_logins;

const COMMIT_ID_LENGTH: usize = 40;

#[derive(Default)]
pub(super) struct Requirements {
    /// This file and those that it includes.
    pub files: Vec<RequirementsFile>,
    /// Wheels, source archives and project folders, as written.
    pub local_packages: Vec<LocalPath>,
    pub find_links: Vec<LocalPath>,
    pub index_url: Option<String>,
    pub extra_index_urls: Vec<String>,
    pub trusted_hosts: Vec<String>,
    pub allows_prereleases: bool,
    /// The `--hash` values of each package that has any, as `sha256:HEX`.
    pub hashes: BTreeMap<String, BTreeSet<String>>,
    pub pinned: BTreeSet<String>,
    pub has_unpinned: bool,
}

pub(super) struct RequirementsFile {
    pub path: PathBuf,
    /// The text to give uv, if it cannot take the file as it is.
    pub rewritten: Option<String>,
}

pub(super) struct LocalPath {
    /// The folder of the file that names it.
    pub named_in: PathBuf,
    pub path: PathBuf,
}

impl Requirements {
    pub(super) fn read(file: &Path) -> Result<Self, Failure> {
        let mut requirements = Self::default();
        requirements.read_file(file)?;
        Ok(requirements)
    }

    fn read_file(&mut self, file: &Path) -> Result<(), Failure> {
        let real_path = file.canonicalize().ok();
        if real_path.is_some() && self.files.iter().any(|known| known.path.canonicalize().ok() == real_path) {
            return Ok(());
        }
        let source = Source::read(file).map_err(|problems| Failure::new(problems.to_string(), ""))?;
        let position = self.files.len();
        self.files.push(RequirementsFile { path: file.to_owned(), rewritten: None });

        let mut lines_for_uv = Vec::new();
        let mut is_rewritten = false;
        let text = source.text.replace("\\\n", " ");
        for line in text.lines() {
            let line = without_comment(line);
            let (option, value) = split_option(line);
            // pip clones an editable repository and uv refuses one. In an image it is an ordinary package.
            if matches!(option, "-e" | "--editable") && value.contains("git+") {
                is_rewritten = true;
                lines_for_uv.push(value);
            } else {
                lines_for_uv.push(line);
            }
            self.read_line(file, line)?;
        }
        if is_rewritten {
            self.files[position].rewritten = Some(lines_for_uv.join("\n"));
        }
        Ok(())
    }

    fn read_line(&mut self, file: &Path, line: &str) -> Result<(), Failure> {
        let folder = file.parent().unwrap_or(file);
        let local = |location: &str| -> Result<Option<LocalPath>, Failure> {
            match local_path(location) {
                Some(path) if path.is_absolute() => {
                    let fault = "names an absolute path, whose changes Podwright would not see";
                    let message = format!("{}: `{}` {fault}", file.display(), without_logins(line));
                    Err(Failure::misuse(message, "make it relative"))
                }
                path => Ok(path.map(|path| LocalPath { named_in: folder.to_owned(), path })),
            }
        };
        let (option, value) = split_option(line);
        match option {
            "-r" | "--requirement" | "-c" | "--constraint" => match local(value)? {
                Some(included) => self.read_file(&folder.join(included.path))?,
                None => self.has_unpinned = true,
            },
            "-f" | "--find-links" => self.find_links.extend(local(value)?),
            "-i" | "--index-url" => self.index_url = Some(value.to_owned()),
            "--extra-index-url" => self.extra_index_urls.push(value.to_owned()),
            "--trusted-host" => self.trusted_hosts.push(value.to_owned()),
            "--pre" => self.allows_prereleases = true,
            "" | "-e" | "--editable" if !value.is_empty() => {
                let requirement = Requirement::parse(value, !option.is_empty());
                if let Some(location) = requirement.location {
                    self.local_packages.extend(local(location)?);
                }
                self.note_pin(&requirement);
                self.note_hashes(&requirement, value);
            }
            _ => {}
        }
        Ok(())
    }

    fn note_pin(&mut self, requirement: &Requirement) {
        let is_pinned = match requirement.location {
            None => requirement.versions.contains("==") && !requirement.versions.contains('*'),
            Some(location) => local_path(location).is_some() || names_commit(location),
        };
        if is_pinned {
            self.pinned.extend(requirement.name.clone());
        } else {
            self.has_unpinned = true;
        }
    }

    fn note_hashes(&mut self, requirement: &Requirement, text: &str) {
        let Some(name) = &requirement.name else { return };
        for after_option in text.split("--hash").skip(1) {
            let hash = after_option.trim_start_matches('=').split_whitespace().next().unwrap_or_default();
            self.hashes.entry(name.clone()).or_default().insert(hash.to_lowercase());
        }
    }
}

/// `name==1`, `name @ LOCATION` or a bare `LOCATION`, without extras, markers and options.
struct Requirement<'a> {
    name: Option<String>,
    versions: &'a str,
    location: Option<&'a str>,
}

impl<'a> Requirement<'a> {
    fn parse(text: &'a str, is_editable: bool) -> Self {
        let text = text.split(';').next().unwrap_or(text);
        let text = text.split(" --").next().unwrap_or(text).trim().trim_matches(['"', '\'']);
        let end_of_name = text.find(|c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c)).unwrap_or(text.len());
        let (name, rest) = text.split_at(end_of_name);
        let rest = match rest.trim_start().strip_prefix('[').and_then(|extras| extras.split_once(']')) {
            Some((_extras, after)) => after.trim(),
            None => rest.trim(),
        };
        if let Some(location) = rest.strip_prefix('@') {
            return Self { name: Some(package_name(name)), versions: "", location: Some(location.trim()) };
        }
        if is_editable || is_archive(text) || text.starts_with('.') || text.contains('/') || text.starts_with("file:") {
            let location = text.split('[').next().unwrap_or(text);
            return Self { name: name_in_location(location), versions: "", location: Some(location) };
        }
        Self { name: Some(package_name(name)), versions: rest, location: None }
    }
}

/// Whether the file is a wheel or a source archive.
pub(super) fn is_archive(name: &str) -> bool {
    [".whl", ".tar.gz", ".tgz", ".tar.bz2", ".zip"].iter().any(|suffix| name.ends_with(suffix))
}

fn name_in_location(location: &str) -> Option<String> {
    if let Some((_, egg)) = location.split_once("egg=") {
        return egg.split('&').next().map(package_name);
    }
    let wheel = location.rsplit('/').next().filter(|file| file.ends_with(".whl"))?;
    wheel.split('-').next().map(package_name)
}

fn names_commit(url: &str) -> bool {
    let revision = url.split('#').next().unwrap_or(url).rsplit('@').next().unwrap_or_default();
    url.starts_with("git+") && revision.len() == COMMIT_ID_LENGTH && revision.chars().all(|c| c.is_ascii_hexdigit())
}

/// The path that a location stands for, or `None` for a remote URL.
pub(super) fn local_path(location: &str) -> Option<PathBuf> {
    let location = location.split('#').next().unwrap_or(location);
    for project_root in ["file:///${PROJECT_ROOT}", "file://${PROJECT_ROOT}", "${PROJECT_ROOT}", "{root:uri}"] {
        if let Some(rest) = location.strip_prefix(project_root) {
            return Some(format!(".{rest}").into());
        }
    }
    match location.strip_prefix("file:") {
        Some(path) => Some(path.into()),
        None if location.contains("://") || location.starts_with("${") => None,
        None => Some(location.into()),
    }
}

fn without_comment(line: &str) -> &str {
    let mut end = line.len();
    for (position, _) in line.match_indices('#') {
        if position == 0 || line[..position].ends_with(char::is_whitespace) {
            end = position;
            break;
        }
    }
    line[..end].trim()
}

/// A line's option, which is empty for a requirement, and its value.
fn split_option(line: &str) -> (&str, &str) {
    let (option, value) = if line.starts_with("--") {
        line.split_once([' ', '\t', '=']).unwrap_or((line, ""))
    } else if line.starts_with('-') {
        line.split_at(line.floor_char_boundary(2))
    } else {
        return ("", line);
    };
    (option, value.trim_start_matches([' ', '\t', '=']).trim_matches(['"', '\'']))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Requirements {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("requirements.txt"), text).unwrap();
        Requirements::read(&folder.path().join("requirements.txt")).unwrap()
    }

    #[test]
    fn local_packages_are_found_however_they_are_written() {
        let cases = [
            ("-e .", "."),
            ("-e.[gpu]", "."),
            ("--editable=lib # ours", "lib"),
            ("-e file:.#egg=app", "."),
            (".[a,b] ; python_version > '3'", "."),
            ("lib[fast] @ ../lib", "../lib"),
            ("lib @ file:///${PROJECT_ROOT}/lib", "./lib"),
            ("a-1-py3-none-any.whl --hash=sha256:00", "a-1-py3-none-any.whl"),
        ];
        for (line, path) in cases {
            let found: Vec<PathBuf> = read(line).local_packages.into_iter().map(|local| local.path).collect();
            assert_eq!(found, [Path::new(path)], "{line}");
        }
        assert!(read("a>=1\nb @ https://index.test/b.whl\ngit+ssh://git@host.test/c@v1").local_packages.is_empty());
    }

    #[test]
    fn only_an_exact_version_or_a_commit_is_a_pin() {
        let commit = "0123456789abcdef0123456789abcdef01234567";
        for line in ["My_Tool[x] == 1 ; os_name == 'posix'", &format!("my.tool @ git+https://host.test/t@{commit}")] {
            let requirements = read(line);
            assert!(!requirements.has_unpinned && requirements.pinned.contains("my-tool"), "{line}");
        }
        for line in ["tool", "tool==1.*", "tool ; os_name == 'posix'", "tool @ git+https://host.test/t@main"] {
            assert!(read(line).has_unpinned, "{line}");
        }
    }

    #[test]
    fn hashes_are_read_across_continued_lines() {
        let requirements = read("tool==1 \\\r\n    --hash=sha256:AA \\\r\n    --hash sha256:bb\r\n    # via app\r\n");
        assert_eq!(Vec::from_iter(&requirements.hashes["tool"]), ["sha256:aa", "sha256:bb"]);
    }

    #[test]
    fn a_file_that_includes_itself_is_read_once() {
        assert_eq!(read("-r ./requirements.txt").files.len(), 1);
    }
}
