//! Cargo's configuration files, as far as they can change a program.

use std::fs;
use std::path::{Path, PathBuf};

use podwright_engine::{At, Failure};
use toml::{Table, Value};

use crate::builders::cached::WorkspaceBuild;
use crate::builders::tool;

/// These tables cannot change a program. They hold credentials, and differ from machine to machine.
const UNKEYED_TABLES: [&str; 12] = [
    "net",
    "http",
    "registry",
    "registries",
    "source",
    "credential-alias",
    "term",
    "alias",
    "cargo-new",
    "install",
    "doc",
    "cache",
];
const UNKEYED_BUILD_SETTINGS: [&str; 5] = ["jobs", "target-dir", "build-dir", "rustc-wrapper", "incremental"];
/// Ends a loop of `include`s.
const MOST_FILES: usize = 100;

pub(super) struct Config {
    /// `CARGO_HOME`.
    pub home: PathBuf,
    /// One for each file, the nearest first.
    tables: Vec<Table>,
    /// The values of the workspace's `env` and `passEnv`.
    variable_values: Vec<String>,
}

pub(super) fn read_toml(path: &Path) -> Result<Table, Failure> {
    let text = fs::read_to_string(path).at("read", path)?;
    text.parse().map_err(|error: toml::de::Error| {
        // The error's own text quotes the file, which may hold a token.
        let offset = error.span().map_or(0, |span| span.start);
        let line = text.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1;
        Failure::new(format!("{}, line {line}: {}", path.display(), error.message()), "`cargo check` shows the place")
    })
}

/// The tables inside a table, such as those of `[patch]`.
pub(super) fn inner_tables(table: Option<&Value>) -> impl Iterator<Item = &Table> {
    table.and_then(Value::as_table).into_iter().flat_map(Table::values).filter_map(Value::as_table)
}

impl Config {
    pub(super) fn read(build: &WorkspaceBuild) -> Result<Self, Failure> {
        let environment = tool::environment(build);
        let home = match environment.get("CARGO_HOME") {
            Some(home) => PathBuf::from(home),
            None => Path::new(environment.get("HOME").map_or("/", String::as_str)).join(".cargo"),
        };
        let mut folders: Vec<PathBuf> = build.workspace.path.ancestors().map(|folder| folder.join(".cargo")).collect();
        // Cargo reads its home last, wherever that is.
        folders.retain(|folder| *folder != home);
        folders.push(home.clone());
        let mut config = Self { home, tables: Vec::new(), variable_values: build.variables().into_values().collect() };
        for folder in folders {
            config.add_file(&folder.join("config"))?;
            config.add_file(&folder.join("config.toml"))?;
        }
        Ok(config)
    }

    fn add_file(&mut self, path: &Path) -> Result<(), Failure> {
        if !path.is_file() || self.tables.len() > MOST_FILES {
            return Ok(());
        }
        let table = read_toml(path)?;
        if has_local_override(&table) {
            let message = format!(
                "{} replaces a dependency with a local folder, whose changes Podwright would not see",
                path.display()
            );
            return Err(Failure::misuse(message, "move that to `[patch]` in Cargo.toml"));
        }
        let includes = table.get("include").and_then(Value::as_array).cloned().unwrap_or_default();
        self.tables.push(without_unkeyed(table));
        for include in includes {
            // It is a path, or a table with one.
            if let Some(name) = include.get("path").unwrap_or(&include).as_str() {
                self.add_file(&path.with_file_name(name))?;
            }
        }
        Ok(())
    }

    /// Each file's settings that can change a program, without its comments and layout.
    pub(super) fn key_parts(&self) -> impl Iterator<Item = String> {
        self.tables.iter().filter(|table| !table.is_empty()).map(Table::to_string)
    }

    /// The text at this path of keys, from the nearest file that sets it.
    pub(super) fn text(&self, path: &[&str]) -> Option<&str> {
        let (first, rest) = path.split_first()?;
        self.tables.iter().find_map(|table| {
            let mut value = table.get(*first)?;
            for key in rest {
                value = value.get(*key)?;
            }
            value.as_str()
        })
    }

    /// Whether a flag such as `target-cpu=native` is set. The program may then not run on another processor.
    pub(super) fn is_tuned_to_machine(&self) -> bool {
        self.key_parts().chain(self.variable_values.iter().cloned()).any(|text| text.contains("=native"))
    }
}

fn has_local_override(config: &Table) -> bool {
    let mut patches = inner_tables(config.get("patch")).flat_map(Table::values);
    config.contains_key("paths") || patches.any(|patch| patch.get("path").is_some())
}

fn without_unkeyed(mut config: Table) -> Table {
    config.retain(|name, _| !UNKEYED_TABLES.contains(&name));
    if let Some(Value::Table(build)) = config.get_mut("build") {
        build.retain(|name, _| !UNKEYED_BUILD_SETTINGS.contains(&name));
    }
    config.retain(|_, value| value.as_table().is_none_or(|inner| !inner.is_empty()));
    config
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(text: &str) -> Table {
        text.parse().unwrap()
    }

    #[test]
    fn only_settings_that_can_change_a_program_are_keyed() {
        assert_eq!(without_unkeyed(table("registry.token = 'secret'\nbuild.jobs = 2")), Table::new());
        assert_eq!(without_unkeyed(table("build = {jobs = 2, rustflags = ['-g']}")), table("build.rustflags = ['-g']"));
    }

    #[test]
    fn a_patch_is_a_local_override_only_with_a_path() {
        assert!(has_local_override(&table("patch.crates-io.log.path = '../log'")));
        assert!(has_local_override(&table("paths = ['../log']")));
        assert!(!has_local_override(&table("patch.crates-io.log.git = 'https://example.com/log'")));
    }
}
