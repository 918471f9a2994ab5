//! Reads the Python builder's settings, and finds the file that lists a project's packages.

use std::path::Path;

use super::reader::Reader;
use crate::model::Python;
use crate::problem::Problem;
use crate::yaml::Entry;
use crate::{schema, values};

const PYPROJECT: &str = "pyproject.toml";
const REQUIREMENTS: &str = "requirements.txt";
const SETUP: &str = "setup.py";
const CONDA_FILES: [&str; 2] = ["environment.yml", "environment.yaml"];
/// Locks that are used only when `requirements` leads to them, each with the way to do that.
const OTHER_LOCKS: [(&str, &str); 4] = [
    ("poetry.lock", "set `requirements: pyproject.toml`"),
    ("pylock.toml", "set `requirements: pylock.toml`"),
    ("pdm.lock", "run `pdm export -f pylock -o pylock.toml`, and set `requirements: pylock.toml`"),
    ("Pipfile.lock", "run `pipenv requirements > locked.txt`, and set `requirements: locked.txt`"),
];

pub(super) fn read(reader: &mut Reader, entry: &Entry, folder: Option<&Path>) -> Python {
    let fields = reader.fields(&entry.node, schema::PYTHON, "`python`");
    let has = |file: &str| folder.is_some_and(|folder| folder.join(file).exists());
    let choice = fields.entry("extras").or(fields.entry("groups"));
    let named = reader.value(fields.get("requirements"), values::inner_path);
    let conda_file = CONDA_FILES.into_iter().find(|file| has(file));

    let requirements = if let Some(file) = &named {
        file.replace("uv.lock", PYPROJECT)
    } else if has(REQUIREMENTS) && choice.is_none() && !(has(PYPROJECT) && has("uv.lock")) {
        REQUIREMENTS.to_owned()
    } else {
        let found = [PYPROJECT, SETUP].into_iter().find(|file| has(file));
        found.or(conda_file).unwrap_or(REQUIREMENTS).to_owned()
    };

    if is_conda_file(&requirements) {
        let message = format!("{requirements} is a conda environment, which the Python builder cannot install");
        reader.fault(entry.key_span, message, conda_hint(&requirements));
    } else if let (None, Some(file)) = (&named, conda_file) {
        let message = format!("{file} is not read: the packages come from {requirements}");
        let hint = format!("if that is right, set `requirements: {requirements}`; otherwise {}", conda_hint(file));
        reader.warnings.push(Problem::at(entry.key_span, message, hint));
    }
    if let (None, Some(folder)) = (&named, folder)
        && let Some(UnreadLock { file, remedy }) = unread_lock(folder, &requirements)
    {
        let message = format!("{file} is not read: the packages come from {requirements}");
        let hint = format!("if that is right, set `requirements: {requirements}`; otherwise {remedy}");
        reader.warnings.push(Problem::at(entry.key_span, message, hint));
    }
    let is_project = [PYPROJECT, SETUP, "poetry.lock"].iter().any(|file| Path::new(&requirements).ends_with(file));
    if let Some(choice) = choice.filter(|_| !is_project && folder.is_some()) {
        let message = format!("`{}` chooses among a project's dependencies, and {requirements} is a list", choice.key);
        reader.fault(choice.key_span, message, "set `requirements: pyproject.toml`, or list `-e .[EXTRA]` in the file");
    }
    Python {
        requirements,
        is_named: named.is_some(),
        version: reader.value(fields.get("version"), values::python_version),
        provided: reader.values(fields.get("provided"), values::file_name),
        extras: reader.values(fields.get("extras"), values::file_name),
        groups: reader.values(fields.get("groups"), values::file_name),
    }
}

struct UnreadLock {
    file: &'static str,
    remedy: &'static str,
}

fn unread_lock(folder: &Path, requirements: &str) -> Option<UnreadLock> {
    let has = |file: &str| folder.join(file).exists();
    if requirements == PYPROJECT && (has("uv.lock") || has("poetry.lock")) {
        return None;
    }
    OTHER_LOCKS.into_iter().find(|(file, _)| has(file)).map(|(file, remedy)| UnreadLock { file, remedy })
}

pub(super) fn is_conda_file(file: &str) -> bool {
    file.ends_with(".yml") || file.ends_with(".yaml")
}

fn conda_hint(file: &str) -> String {
    format!(
        "remove `python`, and make the environment the role's base with `image: {{dockerfile: Dockerfile}}`, whose lines \
         are `FROM condaforge/miniforge3`, `COPY {file} .` and `RUN conda env update --name base --file {file}`"
    )
}
