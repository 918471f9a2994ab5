//! Poetry's projects and locks, made by Poetry itself.

use podwright_registry_mock::Registry;

use crate::harness::{Project, shell};
use crate::images::Image;
use crate::package_index::{Indexes, MAIN};
use crate::python_versions::installed;
use crate::wheels::{Wheel, on_python_base};
use crate::workspace::printed;

const BUILD_SYSTEM: &str = "[build-system]\nrequires = ['poetry-core']\nbuild-backend = 'poetry.core.masonry.api'\n";

/// The default index is the project's primary source, so that Poetry asks no other host.
fn lock(project: &Project, indexes: &Indexes, tables: &str) {
    let source = format!("[[tool.poetry.source]]\nname = 'main'\nurl = '{}'\n", indexes.url(MAIN));
    project.write("app/pyproject.toml", format!("{tables}\n{source}{BUILD_SYSTEM}"));
    let mut poetry = project.tool("poetry");
    poetry.env("POETRY_VIRTUALENVS_CREATE", "false").env("POETRY_KEYRING_ENABLED", "false");
    shell(poetry.args(["lock", "--directory", "app"]));
}

fn first_releases() -> Indexes {
    let indexes = Indexes::start(["inner", "gpu", "lint", "torch"].map(|name| Wheel::new(name, "1.0")));
    indexes.add(MAIN, [Wheel::new("tool", "1.0").needs("inner")]);
    indexes
}

#[test]
#[ignore = "needs uv, Python and Poetry"]
fn the_lock_decides_the_versions_in_both_of_poetrys_layouts() {
    let group = "[tool.poetry.group.lint.dependencies]\nlint = '*'";
    let layouts = [
        "[tool.poetry]\npackage-mode = false\nextras.gpu = ['gpu']\n\
         [tool.poetry.dependencies]\npython = '^3.8'\ntool = '^1.0'\ngpu = {version = '*', optional = true}",
        "[project]\nname = 'app'\nversion = '1'\nrequires-python = '>=3.8'\ndependencies = ['tool (>=1.0,<2)']\n\
         optional-dependencies.gpu = ['gpu']\n[tool.poetry]\npackage-mode = false",
    ];
    for layout in layouts {
        let (indexes, registry) = (first_releases(), Registry::start());
        let project = on_python_base(&registry, indexes.project("python: {}"), &[]);
        lock(&project, &indexes, &format!("{layout}\n{group}"));
        indexes.add(MAIN, ["tool", "inner", "gpu", "lint"].map(|name| Wheel::new(name, "1.5")));
        assert_eq!(installed(&registry, &project), ["inner-1.0", "tool-1.0"]);
        assert_eq!(project.on_another_machine().summary("build").reason("build:app:packages"), "found in the registry");
        project.replace("podwright.yaml", "python: {}", "python: {extras: [gpu], groups: [lint]}");
        assert_eq!(installed(&registry, &project), ["gpu-1.0", "inner-1.0", "lint-1.0", "tool-1.0"]);

        let with_more = project.replace("app/pyproject.toml", "lint = '*'", "torch = '*'").run("build");
        with_more.exits(1).says("torch 1.0 is needed, and is not in poetry.lock").says("`poetry lock`");
        project
            .replace("app/pyproject.toml", "torch = '*'", "lint = '^1.5'")
            .run("build")
            .exits(1)
            .says("`poetry lock`");
    }
}

#[test]
#[ignore = "needs uv, Python and Poetry"]
fn each_file_comes_from_its_locked_source_and_has_its_locked_hash() {
    let (indexes, registry) = (first_releases(), Registry::start());
    let copied = Wheel::new("inner", "1.0").file("inner/copied", "");
    indexes.add("cpu", [Wheel::new("torch", "1.0+cpu").needs("inner"), copied]);
    let project = on_python_base(&registry, indexes.project("python: {}, share: false"), &["torch-0.9"]);
    let tables = format!(
        "[tool.poetry]\npackage-mode = false\n[tool.poetry.dependencies]\npython = '^3.8'\n\
         torch = {{version = '*', source = 'cpu'}}\n[[tool.poetry.source]]\nname = 'cpu'\nurl = '{}'\npriority = 'explicit'",
        indexes.url("cpu")
    );
    lock(&project, &indexes, &tables);
    assert_eq!(installed(&registry, &project), ["inner-1.0", "torch-1.0+cpu"]);
    let image = Image::pull(&registry, &project.summary("build").images("job")[0]);
    assert_eq!(image.below("ws/app/.python/inner/"), ["__init__.py"]);

    indexes.add(MAIN, [Wheel::new("inner", "1.0").file("inner/swapped", "")]);
    project.on_another_machine().run("build").exits(1).says("no file of inner 1.0 for this platform has a hash");
    project.replace("podwright.yaml", "python: {}", "python: {provided: [torch]}");
    project.run("build").ok().says("asks for torch 1.0+cpu, but gets torch 0.9");
}

#[test]
#[ignore = "needs uv, Python, Poetry and git"]
fn the_project_a_path_dependency_and_a_locked_commit_are_installed() {
    let indexes = first_releases();
    let project = indexes.project("python: {}");
    let package = |name: &str| format!("[tool.poetry]\nname = '{name}'\nversion = '2.5'\n");
    project.write("lib/pyproject.toml", package("lib") + "dependencies.tool = '*'\n" + BUILD_SYSTEM);
    project.write("lib/lib/__init__.py", "WORD = 'sibling'");
    let repository = Project::empty();
    let commit = |word: &str| {
        repository
            .write("pyproject.toml", package("cloned") + BUILD_SYSTEM)
            .write("cloned.py", format!("WORD = '{word}'"));
        let line = "git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm next";
        shell(repository.tool("sh").args(["-c", line]));
    };
    commit("locked");
    let rest = format!(
        "scripts.train = 'app:main'\n[tool.poetry.dependencies]\npython = '^3.8'\n\
         lib = {{path = '../lib', develop = true}}\ncloned = {{git = 'file://{}'}}",
        repository.root().display()
    );
    let main = "import cloned, lib, tool, importlib.metadata as m\n\
        def main(): print(m.version('app'), lib.WORD, cloned.WORD, tool.VERSION)";
    project.write("app/app/__init__.py", main).replace("podwright.yaml", "[python3, main.py]", "[train]");
    lock(&project, &indexes, &(package("app") + &rest));
    commit("newer");
    assert_eq!(printed(&project), "2.5 sibling locked 1.0");
    std::fs::remove_file(project.path("app/poetry.lock")).unwrap();
    assert_eq!(printed(&project), "2.5 sibling newer 1.0");
}

#[test]
#[ignore = "needs uv, Python, Poetry and git"]
fn origins_in_poetrys_table_and_every_extra_that_is_asked_for_are_kept() {
    let indexes = first_releases();
    indexes.add(MAIN, [Wheel::new("lib", "9"), Wheel::new("cloned", "9")]);
    let project = indexes.project("python: {groups: [more]}");
    let package = |name: &str, extras: &str| {
        format!("[project]\nname = '{name}'\nversion = '2'\noptional-dependencies = {{{extras}}}\n{BUILD_SYSTEM}")
    };
    project.write("lib/pyproject.toml", package("lib", "")).write("lib/lib.py", "VERSION = 'path'");
    let repository = Project::empty();
    repository
        .write("pyproject.toml", package("cloned", "a = ['gpu'], b = ['lint']"))
        .write("cloned.py", "VERSION = 'git'");
    let commit = "git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm first";
    shell(repository.tool("sh").args(["-c", commit]));
    let git = format!("git = 'file://{}'", repository.root().display());
    let tables = format!(
        "[project]\nname = 'app'\nversion = '1'\nrequires-python = '>=3.8'\ndependencies = ['lib', 'cloned[a]']\n\
         [tool.poetry]\npackage-mode = false\ndependencies.lib.path = '../lib'\ndependencies.cloned = {{{git}}}\n\
         group.more.dependencies.cloned = {{{git}, extras = ['b']}}"
    );
    lock(&project, &indexes, &tables);
    project.write("app/main.py", "import cloned, gpu, lib, lint; print(lib.VERSION, cloned.VERSION)");
    assert_eq!(printed(&project), "path git");
    std::fs::remove_file(project.path("app/poetry.lock")).unwrap();
    assert_eq!(printed(&project), "path git");
}

#[test]
#[ignore = "needs uv and Python"]
fn a_project_that_names_no_backend_is_installed_as_poetry_would() {
    let indexes = first_releases();
    let project = indexes.project("python: {}");
    project.write("app/pyproject.toml", "[tool.poetry]\nname = 'app'\nversion = '1'\nscripts.train = 'app:main'");
    project.write("app/app/__init__.py", "def main(): print('ok')").replace(
        "podwright.yaml",
        "[python3, main.py]",
        "[train]",
    );
    assert_eq!(printed(&project), "ok");
}

#[test]
#[ignore = "needs uv and Python"]
fn a_lock_that_is_left_from_poetry_1_is_named_and_not_used() {
    let indexes = first_releases();
    let project = indexes.project("python: {}");
    project.write("app/pyproject.toml", "[project]\nname = 'app'\nversion = '1'\ndependencies = ['tool']");
    project.write("app/poetry.lock", "[metadata]\nlock-version = \"2.0\"\n").write("app/main.py", "import tool");
    project.run("run").ok().says("it is from Poetry 1");
}
