//! Finds the Python that `python3` starts in a base, from the base's files and configuration alone.

mod packages;
mod pyenv;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use podwright_oci::{Contents, Image, Item};

use self::pyenv::Choice;
pub(crate) use self::pyenv::Pyenv;

/// The parts of an image's configuration that Python and pyenv obey.
pub(super) struct Settings {
    variables: BTreeMap<String, String>,
    /// A name or a number, perhaps with a group. Empty for root.
    user: String,
}

impl Settings {
    pub(super) fn of(image: &Image) -> Self {
        let mut variables = BTreeMap::from([("PATH".to_owned(), image.program_path().to_owned())]);
        for name in ["HOME", "PYENV_VERSION", "PYTHON_VERSION", "PYTHONNOUSERSITE", "PYTHONPATH", "PYTHONUSERBASE"] {
            if let Some(value) = image.variable(name) {
                variables.insert(name.to_owned(), value.to_owned());
            }
        }
        let config: serde_json::Value = serde_json::from_slice(image.config()).unwrap_or_default();
        Self { variables, user: config["config"]["User"].as_str().unwrap_or_default().to_owned() }
    }

    fn variable(&self, name: &str) -> Option<&str> {
        self.variables.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }
}

pub(super) struct Interpreter<'a> {
    contents: &'a Contents,
    settings: &'a Settings,
    /// The 11 of Python 3.11.
    minor: u32,
    /// Where Python itself is installed, relative to the root and free of links.
    prefix: PathBuf,
    virtualenv: Option<Virtualenv<'a>>,
}

struct Virtualenv<'a> {
    folder: PathBuf,
    /// The text of `pyvenv.cfg`.
    config: &'a str,
}

impl<'a> Virtualenv<'a> {
    /// Python looks beside the path by which it was started and one folder up, before it follows any link.
    fn around(contents: &'a Contents, program: &Path) -> Option<Self> {
        let bin = program.parent()?;
        let folder = bin.parent()?;
        let config = contents.text(&bin.join("pyvenv.cfg")).or_else(|| contents.text(&folder.join("pyvenv.cfg")))?;
        Some(Self { folder: folder.to_owned(), config })
    }

    fn setting(&self, name: &str) -> Option<&'a str> {
        for line in self.config.lines() {
            if let Some((key, value)) = line.split_once('=')
                && key.trim().eq_ignore_ascii_case(name)
            {
                return Some(value.trim());
            }
        }
        None
    }

    /// The module `venv` writes the first, and uv and virtualenv write the second.
    fn stated_version(&self) -> Option<Version> {
        Version::parse(self.setting("version").or_else(|| self.setting("version_info"))?)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Version {
    minor: u32,
    patch: Option<u32>,
}

impl Version {
    /// From a text that begins with `3.11` or `3.11.9`.
    fn parse(text: &str) -> Option<Self> {
        let numbers = text.strip_prefix("3.")?.split(|c: char| !c.is_ascii_digit() && c != '.').next()?;
        let mut numbers = numbers.split('.');
        let minor = numbers.next()?.parse().ok()?;
        Some(Self { minor, patch: numbers.next().and_then(|patch| patch.parse().ok()) })
    }
}

impl<'a> Interpreter<'a> {
    pub(super) fn find(contents: &'a Contents, settings: &'a Settings) -> Option<Self> {
        let program = program_on_path(contents, settings)?;
        let virtualenv = Virtualenv::around(contents, &program);
        let real_program = contents.resolve(&program)?;
        let mut prefix = real_program.parent()?.parent()?.to_owned();
        let mut minor = minor_in_name(real_program.file_name()?.to_str()?);
        // A virtualenv may hold a copy of the program in place of a link to it.
        if let Some(virtualenv) = &virtualenv
            && contents.resolve(&virtualenv.folder).as_ref() == Some(&prefix)
        {
            minor = minor.or(virtualenv.stated_version().map(|version| version.minor));
            if let Some(home) = virtualenv.setting("home") {
                prefix = contents.resolve(Path::new(home))?.parent()?.to_owned();
            }
        }
        let minor = minor.or_else(|| minor_of_library(contents, &prefix))?;
        Some(Self { contents, settings, minor, prefix, virtualenv })
    }

    /// As `3.11`.
    pub(super) fn version(&self) -> String {
        format!("3.{}", self.minor)
    }

    /// As `3.11.9`.
    pub(super) fn version_with_patch(&self) -> Option<String> {
        // What was installed with Python comes first. The last two may date from before an upgrade.
        let statements = [
            self.version_in_header(),
            self.version_in_conda(),
            self.version_in_system_database(),
            self.virtualenv.as_ref().and_then(Virtualenv::stated_version),
            self.settings.variable("PYTHON_VERSION").and_then(Version::parse),
        ];
        let mut matching = statements.into_iter().flatten().filter(|version| version.minor == self.minor);
        let patch = matching.find_map(|version| version.patch)?;
        Some(format!("3.{}.{patch}", self.minor))
    }

    fn version_in_header(&self) -> Option<Version> {
        let header = self.prefix.join(format!("include/python3.{}/patchlevel.h", self.minor));
        Version::parse(self.contents.text(&header)?.split('"').nth(1)?)
    }

    fn version_in_conda(&self) -> Option<Version> {
        let records = self.contents.names_in(&self.prefix.join("conda-meta"));
        records.into_iter().find_map(|name| Version::parse(name.strip_prefix("python-")?))
    }

    fn version_in_system_database(&self) -> Option<Version> {
        if self.prefix != Path::new("usr") {
            return None;
        }
        let package = format!("python3.{}-minimal", self.minor);
        let in_dpkg = format!("Package: {package}");
        let places = [
            ("var/lib/dpkg/status".to_owned(), in_dpkg.as_str()),
            (format!("var/lib/dpkg/status.d/{package}"), in_dpkg.as_str()),
            ("lib/apk/db/installed".to_owned(), "P:python3"),
        ];
        for (database, name_line) in places {
            let lines = self.contents.text(Path::new(&database)).unwrap_or_default().lines();
            if let Some(version_line) = lines.skip_while(|line| *line != name_line).nth(1) {
                return Version::parse(version_line.rsplit(':').next()?.trim());
            }
        }
        None
    }
}

/// The path by which Python is started: the first `python3` or `python` on `PATH`, or what a pyenv shim there runs.
fn program_on_path(contents: &Contents, settings: &Settings) -> Option<PathBuf> {
    for folder in settings.variable("PATH")?.split(':').map(Path::new) {
        let Some(program) = program_in(contents, folder) else { continue };
        let Some(pyenv) = Pyenv::of_shim(contents, &program) else { return Some(program) };
        match pyenv.choice(settings.variable("PYENV_VERSION")) {
            Choice::Installed(name) => return program_in(contents, &pyenv.versions_folder.join(name).join("bin")),
            Choice::NotInstalled => return None,
            Choice::System => {}
        }
    }
    None
}

/// The pyenv whose shim `python3` is, unless `PYENV_VERSION` keeps it from reading a `.python-version`.
pub(super) fn overridable_pyenv(contents: &Contents, settings: &Settings) -> Option<Pyenv> {
    if settings.variable("PYENV_VERSION").is_some() {
        return None;
    }
    let program = settings.variable("PATH")?.split(':').find_map(|folder| program_in(contents, Path::new(folder)))?;
    Pyenv::of_shim(contents, &program)
}

fn program_in(contents: &Contents, folder: &Path) -> Option<PathBuf> {
    let programs = [folder.join("python3"), folder.join("python")];
    programs.into_iter().find(|program| contents.follow(program).is_some())
}

fn minor_in_name(name: &str) -> Option<u32> {
    name.strip_prefix("python3.")?.parse().ok()
}

/// Python knows its own library by `os.py`. A folder without it may hold only the packages of another version.
fn minor_of_library(contents: &Contents, prefix: &Path) -> Option<u32> {
    let libraries = contents.resolve(&prefix.join("lib"))?;
    let mut first = None;
    for name in contents.names_in(&libraries) {
        let folder = libraries.join(name);
        if let (Some(minor), Some(Item::Folder(_))) = (minor_in_name(name), contents.get(&folder)) {
            if contents.follow(&folder.join("os.py")).is_some() {
                return Some(minor);
            }
            first = first.or(Some(minor));
        }
    }
    first
}
