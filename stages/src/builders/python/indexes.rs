//! Which package indexes uv asks. They are in the key, because another index has other files under the same names.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use podwright_engine::Key;
use toml::Value;

use super::manifest::{Dependencies, Manifest};
use super::pyproject::{Project, items};
use super::requirements::Requirements;
use crate::builders::tool::without_logins;

const DEFAULT_INDEX: &str = "UV_DEFAULT_INDEX";
pub(super) const EXTRA_INDEXES: &str = "UV_EXTRA_INDEX_URL";
const STRATEGY: &str = "UV_INDEX_STRATEGY";
const KEYED: [&str; 6] = [DEFAULT_INDEX, "UV_INDEX_URL", "UV_INDEX", EXTRA_INDEXES, "UV_FIND_LINKS", STRATEGY];

/// The variables that uv runs with. Indexes are passed as variables since a URL may hold a login, which a command line
/// would show to the machine's other users.
pub(super) struct Indexes {
    pub variables: BTreeMap<String, String>,
}

impl Indexes {
    /// `variables` are the builder's.
    pub(super) fn new(mut variables: BTreeMap<String, String>, manifest: &Manifest) -> Self {
        variables.retain(|name, value| !(value.is_empty() && KEYED.contains(&name.as_str())));
        let mut indexes = Self { variables };
        match (&manifest.dependencies, &manifest.own_project) {
            (Dependencies::RequirementsFile(requirements), _) => indexes.follow_pip(requirements),
            (Dependencies::Poetry { .. }, Some(project)) => indexes.follow_poetry(project),
            _ => {}
        }
        indexes
    }

    fn follow_pip(&mut self, requirements: &Requirements) {
        let has_default = self.variables.contains_key(DEFAULT_INDEX) || self.variables.contains_key("UV_INDEX_URL");
        if let Some(url) = &requirements.index_url {
            self.set_default(self.expand(url));
        } else if let Some(url) = self.variables.get("PIP_INDEX_URL").filter(|url| !has_default && !url.is_empty()) {
            self.set_default(url.clone());
        }
        let from_caller = self.variables.get("PIP_EXTRA_INDEX_URL").cloned().unwrap_or_default();
        for url in requirements.extra_index_urls.iter().map(String::as_str).chain(from_caller.split_whitespace()) {
            self.add_extra(&self.expand(url));
        }
        for host in &requirements.trusted_hosts {
            self.append("UV_INSECURE_HOST", host);
        }
        if requirements.allows_prereleases {
            self.variables.insert("UV_PRERELEASE".to_owned(), "allow".to_owned());
        }
    }

    /// In Poetry a primary source takes the default index's place.
    fn follow_poetry(&mut self, project: &Project) {
        let mut has_primary = false;
        for source in items(project.get("tool.poetry.source")) {
            let priority = source.get("priority").and_then(Value::as_str).unwrap_or("primary");
            let is_first_primary = matches!(priority, "primary" | "default") && !has_primary;
            has_primary |= is_first_primary;
            match source.get("url").and_then(Value::as_str) {
                Some(url) if is_first_primary => self.set_default(url.to_owned()),
                Some(url) => self.add_extra(url),
                // A source with no URL is the default index.
                None => {}
            }
        }
    }

    fn set_default(&mut self, url: String) {
        self.variables.remove("UV_INDEX_URL");
        self.variables.insert(DEFAULT_INDEX.to_owned(), url);
    }

    /// pip takes the best version of all indexes, where uv would stop at the first index that has the name.
    fn add_extra(&mut self, url: &str) {
        self.append(EXTRA_INDEXES, url);
        self.variables.entry(STRATEGY.to_owned()).or_insert_with(|| "unsafe-best-match".to_owned());
    }

    fn append(&mut self, name: &str, item: &str) {
        let list = self.variables.entry(name.to_owned()).or_default();
        *list = format!("{list} {item}").trim_start().to_owned();
    }

    /// Replaces `${NAME}`, as pip does in a requirements file.
    fn expand(&self, text: &str) -> String {
        let mut text = text.to_owned();
        for (name, value) in &self.variables {
            text = text.replace(&format!("${{{name}}}"), value);
        }
        text
    }

    pub(super) fn add_to(&self, key: &mut Key) {
        for name in KEYED {
            let value = self.variables.get(name).map_or("", String::as_str);
            key.add(name, without_credentials(value));
        }
        let settings = self.settings_files().into_iter().map(|file| fs::read_to_string(file).unwrap_or_default());
        key.add_list("uv's settings on this machine", settings.map(|text| without_credentials(&text)));
    }

    fn settings_files(&self) -> [PathBuf; 2] {
        let home = PathBuf::from(self.variables.get("HOME").map_or("/", String::as_str));
        let configuration = self.variables.get("XDG_CONFIG_HOME").map_or(home.join(".config"), PathBuf::from);
        [configuration.join("uv/uv.toml"), "/etc/uv/uv.toml".into()]
    }
}

/// Two people with their own logins, or with none in the URL, use the same index.
fn without_credentials(text: &str) -> String {
    without_logins(text).replace("[hidden]@", "")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn following_pip(variables: &[(&str, &str)], requirements: Requirements) -> BTreeMap<String, String> {
        let variables = variables.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        let mut indexes = Indexes { variables };
        indexes.follow_pip(&requirements);
        indexes.variables
    }

    #[test]
    fn the_files_index_wins_over_uvs_variable_and_that_over_pips() {
        let both = [("UV_DEFAULT_INDEX", "uv"), ("PIP_INDEX_URL", "pip"), ("NAME", "file")];
        let with_index = Requirements { index_url: Some("${NAME}".to_owned()), ..Requirements::default() };
        assert_eq!(following_pip(&both, with_index)[DEFAULT_INDEX], "file");
        assert_eq!(following_pip(&both, Requirements::default())[DEFAULT_INDEX], "uv");
        assert_eq!(following_pip(&both[1..], Requirements::default())[DEFAULT_INDEX], "pip");
    }

    #[test]
    fn extra_indexes_compete_unless_the_user_chose_a_strategy() {
        let extra = || Requirements { extra_index_urls: vec!["file".to_owned()], ..Requirements::default() };
        let variables = following_pip(&[("PIP_EXTRA_INDEX_URL", "pip")], extra());
        assert_eq!([&variables[EXTRA_INDEXES], &variables[STRATEGY]], ["file pip", "unsafe-best-match"]);
        assert_eq!(following_pip(&[(STRATEGY, "first-index")], extra())[STRATEGY], "first-index");
    }
}
