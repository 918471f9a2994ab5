//! Cargo's configuration files, as far as they can change a program.

use std::fs;
use std::path::{Path, PathBuf};

use podwright_engine::{At, Failure};
use toml::{Table, Value};

use crate::builders::cached::WorkspaceBuild;
use crate::builders::tool;

/// These say how to reach the network or how Cargo talks. They hold credentials, and differ from machine to machine.
const UNKEYED: [&str; 12] = [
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
const MOST_FILES: usize = 100;

pub(super) struct Config {
    pub home: PathBuf,
    /// The nearest first.
    tables: Vec<Table>,
    variables: String,
}

pub(super) fn read_toml(path: &Path) -> Result<Table, Failure> {
    fs::read_to_string(path).at("read", path)?.parse().map_err(|error: toml::de::Error| {
        // The error's own text quotes the file, which may hold a token.
        let text = fs::read(path).unwrap_or_default();
        let line =
            text.iter().take(error.span().map_or(0, |span| span.start)).filter(|byte| **byte == b'\n').count() + 1;
        Failure::new(format!("{}, line {line}: {}", path.display(), error.message()), "`cargo check` shows the place")
    })
}

impl Config {
    pub(super) fn read(build: &WorkspaceBuild) -> Result<Self, Failure> {
        let variables = tool::environment(build);
        let home = variables
            .get("CARGO_HOME")
            .map_or_else(|| Path::new(variables.get("HOME").map_or("/", String::as_str)).join(".cargo"), PathBuf::from);
        let mut folders: Vec<PathBuf> = build.workspace.path.ancestors().map(|folder| folder.join(".cargo")).collect();
        folders.retain(|folder| *folder != home);
        folders.push(home.clone());
        let mut config = Self { home, tables: Vec::new(), variables: format!("{:?}", build.variables()) };
        for folder in folders {
            ["config", "config.toml"].iter().try_for_each(|name| config.add(&folder.join(name)))?;
        }
        Ok(config)
    }

    fn add(&mut self, path: &Path) -> Result<(), Failure> {
        if !path.is_file() || self.tables.len() > MOST_FILES {
            return Ok(());
        }
        let mut table = read_toml(path)?;
        let patches = table
            .get("patch")
            .and_then(Value::as_table)
            .into_iter()
            .flat_map(Table::values)
            .filter_map(Value::as_table);
        if table.contains_key("paths") || patches.flat_map(Table::values).any(|patch| patch.get("path").is_some()) {
            let message = format!(
                "{} replaces a dependency with a local folder, whose changes Podwright would not see",
                path.display()
            );
            return Err(Failure::misuse(message, "move that to `[patch]` in Cargo.toml"));
        }
        table.retain(|name, _| !UNKEYED.contains(&name));
        if let Some(Value::Table(build)) = table.get_mut("build") {
            build.retain(|name, _| {
                !matches!(name, "jobs" | "target-dir" | "build-dir" | "rustc-wrapper" | "incremental")
            });
        }
        table.retain(|_, value| value.as_table().is_none_or(|inner| !inner.is_empty()));
        let included = table.get("include").and_then(Value::as_array).cloned().unwrap_or_default();
        self.tables.push(table);
        let mut names = included.iter().filter_map(|entry| entry.get("path").unwrap_or(entry).as_str());
        names.try_for_each(|name| self.add(&path.with_file_name(name)))
    }

    pub(super) fn keyed(&self) -> impl Iterator<Item = String> {
        self.tables.iter().filter(|table| !table.is_empty()).map(Table::to_string)
    }

    pub(super) fn text(&self, path: &[&str]) -> Option<&str> {
        let (first, rest) = path.split_first()?;
        self.tables
            .iter()
            .find_map(|table| rest.iter().try_fold(table.get(*first)?, |value, key| value.get(*key))?.as_str())
    }

    /// Such a program may not run on another processor than this machine's.
    pub(super) fn is_tuned_to_machine(&self) -> bool {
        self.keyed().chain([self.variables.clone()]).any(|text| text.contains("=native"))
    }
}
