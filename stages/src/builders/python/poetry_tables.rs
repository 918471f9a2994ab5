//! Turns the dependencies in Poetry's own tables into requirements for uv.
//!
//! Each table goes into a stand-in project, which Poetry's build backend translates. Unlike the real project, a stand-in
//! needs no source files, and can be built even if that is no package.

use std::collections::BTreeMap;
use std::ffi::OsString;

use pep508_rs::Requirement;
use podwright_engine::Failure;
use podwright_spec::Python;
use toml::{Table, Value};

use super::interpreter::Interpreter;
use super::package_name;
use super::pyproject::{POETRY_BUILD_SYSTEM, PYPROJECT, Project, items};
use super::uv::Uv;

/// Begins the name of each stand-in.
pub(super) const STAND_IN: &str = "podwright-poetry-dependencies";
/// The keys that say where a dependency comes from.
const ORIGINS: [&str; 4] = ["version", "path", "git", "url"];

pub(super) type ExtrasByPackage = BTreeMap<String, Vec<String>>;

/// The main dependencies, with the chosen extras and groups.
#[derive(Default)]
pub(super) struct ChosenDependencies {
    /// For the standard tables, which uv reads itself.
    standard_arguments: Vec<OsString>,
    stand_ins: Vec<StandIn>,
    /// The extras that the project asks of its dependencies.
    pub extras_by_package: ExtrasByPackage,
}

#[derive(Default)]
struct StandIn {
    dependencies: Table,
    extras: Table,
    chosen_extras: Vec<String>,
}

fn table_at(project: &Project, key: &str) -> Table {
    project.get(key).and_then(Value::as_table).cloned().unwrap_or_default()
}

fn unknown(project: &Project, kind: &str, name: &str) -> Failure {
    let message = format!("{} has no {kind} {name:?}", project.folder.join(PYPROJECT).display());
    Failure::misuse(message, format!("correct the name in `{kind}s`"))
}

impl ChosenDependencies {
    pub(super) fn read(python: &Python, project: &Project, interpreter: &Interpreter) -> Result<Self, Failure> {
        let mut chosen = Self::default();
        let mut main = StandIn { dependencies: table_at(project, "tool.poetry.dependencies"), ..StandIn::default() };
        // Since Poetry 2 the dependencies may be in the standard tables.
        if project.has("project.dependencies") || project.has("project.optional-dependencies") {
            chosen.standard_arguments.push(PYPROJECT.into());
            chosen.standard_arguments.extend(python.extras.iter().map(|extra| format!("--extra={extra}").into()));
            let requirements = standard_requirements(python, project, interpreter);
            for requirement in &requirements {
                let extras = chosen.extras_by_package.entry(requirement.name.to_string()).or_default();
                extras.extend(requirement.extras.iter().map(ToString::to_string));
            }
            chosen.stand_ins.push(refinements(&main.dependencies, &requirements));
        } else {
            main.extras = table_at(project, "tool.poetry.extras");
            main.chosen_extras.clone_from(&python.extras);
            for extra in &python.extras {
                if !main.extras.keys().any(|known| package_name(known) == package_name(extra)) {
                    return Err(unknown(project, "extra", extra));
                }
            }
        }
        if !project.has("project.dependencies") {
            chosen.stand_ins.push(main);
        }
        for group in &python.groups {
            chosen.add_group(project, group)?;
        }
        for stand_in in &mut chosen.stand_ins {
            stand_in.dependencies.remove("python");
            add_extras_of(&stand_in.dependencies, &mut chosen.extras_by_package);
        }
        chosen.stand_ins.retain(|stand_in| !stand_in.dependencies.is_empty());
        Ok(chosen)
    }

    fn add_group(&mut self, project: &Project, group: &str) -> Result<(), Failure> {
        let groups = table_at(project, "tool.poetry.group");
        let dependencies = if let Some(found) = groups.get(group).and_then(|group| group.get("dependencies")) {
            found.as_table().cloned().unwrap_or_default()
        } else if table_at(project, "dependency-groups").contains_key(group) {
            self.standard_arguments.push(format!("--group={group}").into());
            return Ok(());
        } else if group == "dev" && project.has("tool.poetry.dev-dependencies") {
            table_at(project, "tool.poetry.dev-dependencies")
        } else {
            return Err(unknown(project, "group", group));
        };
        self.stand_ins.push(StandIn { dependencies, ..StandIn::default() });
        Ok(())
    }

    /// Writes the stand-ins, and returns the files and options for `uv pip compile`.
    pub(super) fn arguments(&self, uv: &Uv) -> Result<Vec<OsString>, Failure> {
        let mut requirements = String::new();
        for (position, stand_in) in self.stand_ins.iter().enumerate() {
            let name = format!("{STAND_IN}-{position}");
            stand_in.write(uv, &name)?;
            requirements += &format!("{name}[{}] @ {}\n", stand_in.chosen_extras.join(","), uv.scratch_url(&name));
        }
        let mut arguments = self.standard_arguments.clone();
        arguments.push(uv.write_scratch("poetry.txt", &requirements)?.into());
        Ok(arguments)
    }
}

impl StandIn {
    fn write(&self, uv: &Uv, name: &str) -> Result<(), Failure> {
        let (mut dependencies, extras) = (self.dependencies.clone(), self.extras.clone());
        for (_, dependency) in dependencies.iter_mut() {
            for alternative in alternatives(dependency) {
                if let Some(Value::String(path)) = alternative.get_mut("path") {
                    *path = uv.folder.join(&path).display().to_string();
                }
            }
        }
        let manifest = toml::toml! {
            [tool.poetry]
            name = name
            version = "0"
            description = ""
            authors = []
            dependencies = dependencies
            extras = extras
        };
        uv.write_scratch(&format!("{name}/{PYPROJECT}"), &format!("{manifest}\n{POETRY_BUILD_SYSTEM}"))?;
        uv.write_scratch(&format!("{name}/{}.py", name.replace('-', "_")), "")?;
        Ok(())
    }
}

/// A dependency is a version, a table, or a list of tables for different systems.
fn alternatives(dependency: &mut Value) -> impl Iterator<Item = &mut Table> {
    let all = match dependency {
        Value::Array(all) => all.as_mut_slice(),
        single => std::slice::from_mut(single),
    };
    all.iter_mut().filter_map(Value::as_table_mut)
}

/// The requirements in the standard tables that apply to this system.
fn standard_requirements(python: &Python, project: &Project, interpreter: &Interpreter) -> Vec<Requirement> {
    let mut listed = items(project.get("project.dependencies")).to_vec();
    for (extra, requirements) in &table_at(project, "project.optional-dependencies") {
        if python.extras.iter().any(|chosen| package_name(chosen) == package_name(extra)) {
            listed.extend_from_slice(items(Some(requirements)));
        }
    }
    let mut requirements: Vec<Requirement> = listed.iter().filter_map(|text| text.as_str()?.parse().ok()).collect();
    requirements.retain(|requirement| requirement.marker.evaluate(&interpreter.markers, &[]));
    requirements
}

/// Beside the standard tables, an entry in Poetry's own adds no package, but says where one comes from.
fn refinements(dependencies: &Table, requirements: &[Requirement]) -> StandIn {
    let mut stand_in = StandIn::default();
    for (name, dependency) in dependencies {
        if !requirements.iter().any(|requirement| requirement.name.as_ref() == package_name(name)) {
            continue;
        }
        let mut dependency = dependency.clone();
        for alternative in alternatives(&mut dependency) {
            alternative.remove("optional");
            if !ORIGINS.iter().any(|key| alternative.contains_key(*key)) {
                alternative.insert("version".to_owned(), "*".into());
            }
        }
        stand_in.dependencies.insert(name.clone(), dependency);
    }
    stand_in
}

/// Adds the extras that a table of dependencies asks for.
pub(super) fn add_extras_of(dependencies: &Table, extras: &mut ExtrasByPackage) {
    for (name, dependency) in dependencies {
        for alternative in items(Some(dependency)) {
            let asked = items(alternative.get("extras")).iter().filter_map(Value::as_str);
            extras.entry(package_name(name)).or_default().extend(asked.map(str::to_owned));
        }
    }
}
