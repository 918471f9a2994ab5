//! The few files of a base whose text is kept: those that say which Python it has, and which packages.

use std::io::{self, Read};

const MAX_SMALL_FILE: u64 = 64 << 10;
const MAX_DATABASE: u64 = 32 << 20;

/// Which lines of a file are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Excerpt {
    Whole,
    /// The definition of `PY_VERSION` in `patchlevel.h`.
    PythonVersion,
    /// The `Name` and `Version` of a Python package.
    PackageHeaders,
    /// The entries for Python in the database of dpkg or apk.
    SystemPython,
}

impl Excerpt {
    pub(super) fn for_file(folder: &str, name: &str) -> Option<Self> {
        if name.starts_with(".wh.") {
            return None;
        }
        match (folder, name) {
            ("etc", "passwd") | (_, "pyvenv.cfg") => Some(Self::Whole),
            // pyenv keeps its choice in its root, which can have any name.
            (_, "version") if folder.matches('/').count() < 4 => Some(Self::Whole),
            // Model weights end in .pth too, but do not lie directly in site-packages.
            _ if name.ends_with(".pth") && folder.ends_with("-packages") => Some(Self::Whole),
            (_, "patchlevel.h") if folder.contains("include/python") => Some(Self::PythonVersion),
            (_, "METADATA") if folder.ends_with(".dist-info") => Some(Self::PackageHeaders),
            (_, "PKG-INFO") if folder.ends_with(".egg-info") || folder.ends_with("/EGG-INFO") => {
                Some(Self::PackageHeaders)
            }
            _ if name.ends_with(".egg-info") => Some(Self::PackageHeaders),
            ("var/lib/dpkg", "status") | ("lib/apk/db" | "usr/lib/apk/db", "installed") => Some(Self::SystemPython),
            // Distroless images have one file for each package.
            ("var/lib/dpkg/status.d", _) if name.starts_with("python3") => Some(Self::SystemPython),
            _ => None,
        }
    }

    pub(super) fn read(self, file: impl Read) -> io::Result<String> {
        let limit = if self == Self::SystemPython { MAX_DATABASE } else { MAX_SMALL_FILE };
        let mut bytes = Vec::new();
        file.take(limit).read_to_end(&mut bytes)?;
        let text = String::from_utf8_lossy(&bytes);
        let kept: Vec<&str> = match self {
            Self::Whole => return Ok(text.into_owned()),
            Self::PythonVersion => {
                text.lines().filter(|line| line.split_whitespace().nth(1) == Some("PY_VERSION")).collect()
            }
            Self::PackageHeaders => {
                let headers = text.lines().take_while(|line| !line.is_empty());
                headers.filter(|line| line.starts_with("Name:") || line.starts_with("Version:")).collect()
            }
            Self::SystemPython => python_entries(&text),
        };
        Ok(kept.join("\n"))
    }
}

/// The name line and then the version line of each package whose name begins with `python3`.
fn python_entries(database: &str) -> Vec<&str> {
    let mut kept = Vec::new();
    for entry in database.split("\n\n") {
        let name = entry.lines().find(|line| line.starts_with("Package: python3") || line.starts_with("P:python3"));
        let version = entry.lines().find(|line| line.starts_with("Version: ") || line.starts_with("V:"));
        if let (Some(name), Some(version)) = (name, version) {
            kept.extend([name, version]);
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_in_a_packages_description_is_not_kept() {
        let metadata = "Metadata-Version: 2.1\r\nName: torch\r\nVersion: 2.5.1\r\n\r\nVersion: 9\r\n";
        assert_eq!(Excerpt::PackageHeaders.read(metadata.as_bytes()).unwrap(), "Name: torch\nVersion: 2.5.1");
    }

    #[test]
    fn weights_and_whiteouts_are_not_read() {
        assert_eq!(Excerpt::for_file("usr/lib/python3.11/site-packages/model", "weights.pth"), None);
        assert_eq!(Excerpt::for_file("usr/lib/python3/dist-packages", ".wh.six.egg-info"), None);
    }
}
