//! The packages that a base's Python sees: those in the folders that it puts on `sys.path`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::Interpreter;

/// A package's name as indexes compare it: in lower case, with one `-` for each run of `-`, `_` and `.`.
fn normalized_name(name: &str) -> String {
    let words: Vec<&str> = name.split(['-', '_', '.']).filter(|word| !word.is_empty()).collect();
    words.join("-").to_lowercase()
}

struct Package {
    name: String,
    version: Option<String>,
}

impl Interpreter<'_> {
    /// Of two packages with one name, the one that `import` finds first.
    pub(in crate::base) fn packages(&self) -> BTreeMap<String, Option<String>> {
        let mut packages = BTreeMap::new();
        for folder in self.import_path() {
            for name in self.contents.names_in(&folder) {
                if let Some(package) = self.package_at(&folder, name) {
                    packages.entry(package.name).or_insert(package.version);
                }
            }
        }
        packages
    }

    fn import_path(&self) -> Vec<PathBuf> {
        let from_variable = self.settings.variable("PYTHONPATH").unwrap_or_default().split(':');
        let mut path: Vec<PathBuf> =
            from_variable.filter(|folder| folder.starts_with('/')).map(PathBuf::from).collect();
        for site in self.site_folders() {
            path.push(site.clone());
            for file in self.contents.names_in(&site).into_iter().filter(|name| name.ends_with(".pth")) {
                for line in self.contents.text(&site.join(file)).unwrap_or_default().lines() {
                    if !line.trim().is_empty() && !line.starts_with('#') && !line.starts_with("import ") {
                        path.push(site.join(line.trim_end()));
                    }
                }
            }
        }
        path
    }

    /// In the order of Python's module `site`.
    fn site_folders(&self) -> Vec<PathBuf> {
        let mut folders = Vec::new();
        if let Some(virtualenv) = &self.virtualenv {
            folders.extend(self.site_packages_in(&virtualenv.folder));
            let sees_the_system = virtualenv.setting("include-system-site-packages");
            if sees_the_system.is_some_and(|value| !value.eq_ignore_ascii_case("true")) {
                return folders;
            }
        }
        if let Some(user_base) = self.user_base() {
            folders.extend(self.site_packages_in(&user_base));
        }
        // Distributions patch `site` in their own Python, so that pip installs below /usr/local.
        let is_distribution_python = self.prefix == Path::new("usr");
        let has = |path: &str| self.contents.follow(Path::new(path)).is_some();
        if is_distribution_python && (has("etc/debian_version") || has("usr/lib/python3/dist-packages")) {
            folders.push(format!("usr/local/lib/python3.{}/dist-packages", self.minor).into());
            folders.push("usr/lib/python3/dist-packages".into());
            folders.push(format!("usr/lib/python3.{}/dist-packages", self.minor).into());
            return folders;
        }
        if is_distribution_python && has("etc/system-release") {
            folders.extend(self.site_packages_in(Path::new("usr/local")));
        }
        folders.extend(self.site_packages_in(&self.prefix));
        folders
    }

    fn site_packages_in(&self, prefix: &Path) -> [PathBuf; 2] {
        ["lib64", "lib"].map(|lib| prefix.join(format!("{lib}/python3.{}/site-packages", self.minor)))
    }

    /// Where `pip install --user` installs, for the image's user.
    fn user_base(&self) -> Option<PathBuf> {
        if self.settings.variable("PYTHONNOUSERSITE").is_some() {
            return None;
        }
        if let Some(folder) = self.settings.variable("PYTHONUSERBASE") {
            return Some(folder.into());
        }
        let home = self.settings.variable("HOME").or_else(|| self.home_in_passwd())?;
        Some(Path::new(home).join(".local"))
    }

    fn home_in_passwd(&self) -> Option<&str> {
        let user = self.settings.user.split(':').next().filter(|user| !user.is_empty()).unwrap_or("0");
        for line in self.contents.text(Path::new("etc/passwd"))?.lines() {
            if let [name, _, id, _, _, home, ..] = line.split(':').collect::<Vec<_>>()[..]
                && (name == user || id == user)
            {
                return Some(home);
            }
        }
        None
    }

    /// The metadata wins over the folder's name, which old tools write without the version, or with `_` for `+`.
    fn package_at(&self, folder: &Path, entry: &str) -> Option<Package> {
        let stem = match entry {
            "EGG-INFO" => folder.file_name()?.to_str()?.strip_suffix(".egg")?,
            _ => entry.strip_suffix(".dist-info").or_else(|| entry.strip_suffix(".egg-info"))?,
        };
        // pip renames a package so while it removes it, and leaves it there if it is interrupted.
        if stem.starts_with('~') {
            return None;
        }
        let path = folder.join(entry);
        let files = [path.join("METADATA"), path.join("PKG-INFO"), path];
        let metadata = files.iter().find_map(|file| self.contents.text(file)).unwrap_or_default();
        let header = |name: &str| metadata.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        let mut in_stem = stem.split('-');
        let (name_in_stem, version_in_stem) = (in_stem.next(), in_stem.next());
        Some(Package {
            name: normalized_name(header("Name:").or(name_in_stem)?),
            version: header("Version:").or(version_in_stem).map(str::to_owned),
        })
    }
}
