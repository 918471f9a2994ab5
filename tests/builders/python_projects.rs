//! Local Python projects: the workspace's own, and its siblings in a uv workspace or by a path.

use podwright_registry_mock::Registry;

use crate::harness::{Project, shell};
use crate::images::{Image, noise, received};
use crate::package_index::{Indexes, MAIN};
use crate::python_versions::installed;
use crate::wheels::{Wheel, on_python_base};
use crate::workspace::{printed, stand_in};

const BACKENDS: [(&str, &str); 4] = [
    ("setuptools", "setuptools.build_meta"),
    ("hatchling", "hatchling.build"),
    ("poetry-core", "poetry.core.masonry.api"),
    ("uv_build>=0.8,<1", "uv_build"),
];

pub(crate) fn pyproject(name: &str, backend: usize, rest: &str) -> String {
    let (requirement, module) = BACKENDS[backend];
    format!(
        "[build-system]\nrequires = ['{requirement}']\nbuild-backend = '{module}'\n[project]\nname = '{name}'\n{rest}"
    )
}

/// A script that prints its project's version, and then these expressions.
pub(crate) fn script(imports: &str, expressions: &str) -> String {
    format!(
        "{imports}\nfrom importlib.metadata import version\ndef main():\n    print(version('app'), {expressions})\n"
    )
}

pub(crate) fn started_by_script(indexes: &Indexes, settings: &str) -> Project {
    let project = indexes.project(settings);
    project.replace("podwright.yaml", "[python3, main.py]", "[train]");
    project
}

/// From here on, uv may only tell its version.
pub(crate) fn forbid_uv(project: &mut Project) {
    stand_in(project, "uv", "[ \"$1\" = --version ] || exit 9\nexec \"$real\" \"$@\"");
}

/// The members are `app` and `lib`, and `other`, which `app` does not need. The root is no project.
pub(crate) fn uv_workspace(indexes: &Indexes) -> Project {
    let project = started_by_script(indexes, "python: {}");
    let app = "version = '1.5'\nrequires-python = '>=3.8'\ndependencies = ['lib']\nscripts.train = 'app.cli:main'";
    project
        .write(
            "pyproject.toml",
            "[tool.uv.workspace]\nmembers = ['app', 'libs/*']\n[tool.uv.sources]\nlib.workspace = true",
        )
        .write("app/pyproject.toml", pyproject("app", 3, app))
        .write("app/src/app/__init__.py", "")
        .write("app/src/app/cli.py", script("import lib.word, tool", "tool.VERSION, lib.word.WORD"))
        .write("libs/lib/pyproject.toml", pyproject("lib", 0, "version = '1'\ndependencies = ['tool']"))
        .write("libs/lib/lib/__init__.py", "")
        .write("libs/lib/lib/word.py", "WORD = 'one'")
        .write("libs/other/pyproject.toml", pyproject("other", 1, "version = '1'\ndependencies = ['bulk']"))
        .write("libs/other/other/__init__.py", "");
    shell(project.tool("uv").arg("lock"));
    project
}

pub(crate) fn tools() -> Indexes {
    Indexes::start([Wheel::new("tool", "1").file("tool/data", noise(200_000)), Wheel::new("bulk", "1")])
}

#[test]
#[ignore = "needs uv and Python"]
fn the_project_is_installed_by_every_backend_and_an_edit_runs_no_uv() {
    let indexes = tools();
    for (backend, folder) in [(0, "src/app"), (0, "app"), (1, "app"), (2, "src/app"), (3, "src/app")] {
        let mut project = started_by_script(&indexes, "python: {}");
        let rest = "version = '1.5'\ndependencies = ['tool']\nscripts.train = 'app.cli:main'";
        project
            .write("app/pyproject.toml", pyproject("app", backend, rest))
            .write(format!("app/{folder}/__init__.py"), "");
        project.write(format!("app/{folder}/cli.py"), script("import tool", "tool.VERSION, 'one'"));
        assert_eq!(printed(&project), "1.5 1 one", "{backend} {folder}");
        forbid_uv(&mut project);
        project.write(format!("app/{folder}/word.py"), "WORD = 'two'");
        project.write(format!("app/{folder}/cli.py"), script("from .word import WORD", "WORD"));
        assert_eq!(printed(&project), "1.5 two");
    }
}

#[test]
#[ignore = "needs uv and Python"]
fn a_member_gets_the_roots_lock_and_its_siblings_code() {
    let (indexes, registry) = (tools(), Registry::start());
    let mut project = on_python_base(&registry, uv_workspace(&indexes), &[]);
    indexes.add(MAIN, [Wheel::new("tool", "2")]);
    assert_eq!(printed(&project), "1.5 1 one");
    project.run("build").ok().never_says("warning");
    assert_eq!(installed(&registry, &project), ["tool-1"]);
    let images = project.summary("build").images("job");
    assert_eq!(project.on_another_machine().summary("build").images("job"), images);
    let image = Image::pull(&registry, &images[0]);
    let here = project.outside("").display().to_string();
    assert!(image.files.values().all(|contents| !String::from_utf8_lossy(contents).contains(&here)));

    forbid_uv(&mut project);
    registry.clear_log();
    project.replace("libs/lib/lib/word.py", "one", "two");
    assert!(project.summary("build").uploaded() > 0 && received(&registry) < 10_000, "{}", received(&registry));
    assert_eq!(printed(&project), "1.5 1 two");
    assert_eq!(project.write("libs/other/other/more.py", "").summary("build").ran(), [""; 0]);
}

#[test]
#[ignore = "needs uv, Python and the test cluster"]
fn a_member_and_its_sibling_work_in_a_pod() {
    let indexes = tools();
    let project = uv_workspace(&indexes);
    project.replace("podwright.yaml", "scratch", "\"{bases}/debian:1\"");
    assert_eq!(printed(&project.on_cluster()), "1.5 1 one");
}

#[test]
#[ignore = "needs uv and Python"]
fn a_root_that_is_no_project_gets_all_members_with_or_without_a_lock() {
    let indexes = tools();
    let project = uv_workspace(&indexes);
    project.replace("podwright.yaml", "path: app", "path: .");
    project.write("app/src/app/cli.py", script("import bulk, lib.word, other", "bulk.VERSION, lib.word.WORD"));
    assert_eq!(printed(&project), "1.5 1 one");
    std::fs::remove_file(project.path("uv.lock")).unwrap();
    assert_eq!(printed(&project), "1.5 1 one");
}

#[test]
#[ignore = "needs uv and Python"]
fn a_member_with_no_lock_gets_its_sibling_and_a_new_member_makes_the_lock_stale() {
    let indexes = tools();
    let project = uv_workspace(&indexes);
    assert_eq!(printed(&project), "1.5 1 one");
    project.write("libs/new/pyproject.toml", pyproject("new", 1, "version = '1'"));
    project.run("run").exits(1).says("`uv lock` brings");
    std::fs::remove_file(project.path("uv.lock")).unwrap();
    assert_eq!(printed(&project), "1.5 1 one");
}

#[test]
#[ignore = "needs uv and Python"]
fn a_project_that_cannot_be_built_is_a_warning_if_it_is_the_workspaces_own_and_else_an_error() {
    let indexes = tools();
    let mut project = indexes.project("python: {}");
    project.write("app/pyproject.toml", pyproject("app", 1, "version = '1'\ndependencies = ['tool']"));
    project.write("app/main.py", "import tool; print(tool.VERSION)");
    assert_eq!(project.run("run").ok().says("ships app without installing it").log("job/main-0"), ["1"]);
    project.write("app/requirements.txt", "-e .").run("run").exits(1).says("cannot install app").says("`inputs` adds");

    std::fs::remove_file(project.path("app/requirements.txt")).unwrap();
    forbid_uv(&mut project);
    project.write("app/main.py", "").run("run").ok().says("ships app without installing it");
}

#[test]
#[ignore = "needs uv, Python and a C compiler"]
fn a_project_with_machine_code_is_not_installed_into_an_image_in_silence() {
    let (indexes, registry) = (Indexes::start([]), Registry::start());
    let project = on_python_base(&registry, indexes.project("python: {}"), &[]);
    let setup =
        "from setuptools import *\nsetup(name='app', py_modules=[], ext_modules=[Extension('fast', ['fast.c'])])";
    project.write("app/setup.py", setup).write("app/fast.c", "int answer(void) { return 42; }");
    project.run("build").ok().says("ships app without installing it").says("has compiled code");
    project.write("app/main.py", "import ctypes, glob; print(ctypes.CDLL(glob.glob('./fast*.so')[0]).answer())");
    assert_eq!(printed(&project), "42");
    assert_eq!(printed(project.replace("app/fast.c", "42", "43")), "43");
    let library = "import sysconfig; print('fast' + sysconfig.get_config_var('EXT_SUFFIX'), end='')";
    let library = shell(project.tool("python3").args(["-c", library]));
    project.write(format!("app/{library}"), "built by hand").run("run").says(".so, but the older copy");
    std::fs::remove_file(project.path("app").join(library)).unwrap();
    project.write("app/requirements.txt", "-e .").run("build").exits(1).says("has compiled code").says("run:");
}
