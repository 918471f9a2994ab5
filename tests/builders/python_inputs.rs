//! What is in the key of a workspace's Python packages, and what is not.

use podwright_registry_mock::Registry;

use crate::harness::{Project, shell};
use crate::images::{noise, platforms, python_layer, received};
use crate::wheels::{Wheel, lock_project, on_python_base, python_project};
use crate::workspace::{Change, check_changes, printed, stand_in, touch, upgrade, workflow};

const PACKAGES: &str = "build:app:packages";

fn wheels() -> [Wheel; 3] {
    [Wheel::new("tool", "1").needs("inner"), Wheel::new("tool", "2").needs("inner"), Wheel::new("inner", "1")]
}

#[test]
#[ignore = "needs uv and Python"]
fn a_source_edit_uploads_under_10_kb() {
    let registry = Registry::start();
    let wheel = Wheel::new("bulk", "1").file("bulk/data", noise(200_000));
    let project = on_python_base(&registry, python_project("python: {}", "bulk==1", [wheel]), &[]);
    assert!(project.summary("build").uploaded() > 100_000);
    registry.clear_log();
    let edited = project.write("app/main.py", "print('edited')").summary("build");
    assert!(edited.uploaded() > 0 && received(&registry) < 10_000, "{}", received(&registry));
}

#[test]
#[ignore = "needs uv and Python"]
fn each_input_rebuilds_and_nothing_else_does() {
    let registry = Registry::start();
    let project = python_project("python: {}, env: {MODE: a}", "tool==1\n-r more/base.txt\n", wheels());
    let mut project = on_python_base(&registry, project, &["inner-1"]);
    registry.put_image("python", "newer", platforms()[0], &[python_layer("3.12", &[])]);
    registry.put_image("python", "alike", platforms()[0], &[python_layer("3.12", &["other-1"])]);
    project.write("app/more/base.txt", "");
    let changes: &[Change] = &[
        ("a pin", |p| _ = p.replace("app/requirements.txt", "==1", "==2"), Some("requirements.txt changed")),
        ("an included file", |p| _ = p.write("app/more/base.txt", "inner==1"), Some("more/base.txt changed")),
        ("a variable", |p| _ = p.replace("podwright.yaml", "MODE: a", "MODE: b"), Some("variable MODE changed")),
        ("provided", |p| _ = p.replace("podwright.yaml", "n: {}", "n: {provided: [inner]}"), Some("`provided`")),
        ("uv", |p| upgrade(p, "uv", "--version"), Some("uv's version changed")),
        ("the base's Python", |p| _ = p.replace("podwright.yaml", "python:1", "python:newer"), Some("the Python")),
        ("a base with that Python", |p| _ = p.replace("podwright.yaml", ":newer", ":alike"), None),
        ("a source", |p| _ = p.write("app/main.py", "print()"), None),
        ("another variable", |p| _ = p.set("OTHER", "1"), None),
        ("an mtime", |p| touch(p, "app/requirements.txt"), None),
    ];
    check_changes(&mut project, "build", PACKAGES, changes);
}

#[test]
#[ignore = "needs uv and Python"]
fn only_wholly_pinned_packages_are_shared() {
    for (requirements, result) in [("tool==1\ninner==1", "cached"), ("tool==1", "ran"), ("tool\ninner", "ran")] {
        let registry = Registry::start();
        let project = on_python_base(&registry, python_project("python: {}", requirements, wheels()), &[]);
        let (first, second) = (project.summary("build"), project.on_another_machine().summary("build"));
        assert_eq!(second.results("build"), ["ran", result], "{requirements}");
        assert_eq!(second.images("job"), first.images("job"));
    }
}

#[test]
#[ignore = "needs uv and Python"]
fn uv_lock_decides_the_versions_and_a_stale_one_is_refused() {
    let project = python_project("python: {}", "", [Wheel::new("tool", "1"), Wheel::new("linter", "1")]);
    lock_project(&project, "app", "dependencies = [\"tool\"]\n[dependency-groups]\ndev = [\"linter\"]\n");
    project.write("app/main.py", "import importlib.util as u, tool; print(tool.VERSION, u.find_spec('linter'))");
    Wheel::new("tool", "2").write(&project.outside("index"));
    assert_eq!(printed(&project), "1 None");
    shell(project.tool("uv").args(["lock", "--upgrade", "--project", "app"]));
    assert_eq!(project.summary("run").reason(PACKAGES), "uv.lock changed");
    assert_eq!(printed(&project), "2 None");
    project.replace("app/pyproject.toml", "[\"tool\"]", "[\"tool<2\"]").run("run").exits(1).says("`uv lock`");
}

#[test]
#[ignore = "needs uv and Python"]
fn a_local_wheel_that_changes_under_its_name_is_installed_again() {
    for requirements in ["./wheels/tool-1-py3-none-any.whl", "--find-links wheels\ntool==1"] {
        let project = python_project("python: {}", requirements, []);
        project.write("app/main.py", "import tool.word").write("app/wheels/.gitignore", "*");
        for word in ["one", "two"] {
            Wheel::new("tool", "1").file("tool/word.py", format!("print('{word}')")).write(&project.path("app/wheels"));
            assert_eq!(printed(&project), word);
        }
    }
}

#[test]
#[ignore = "needs uv and Python"]
fn the_local_wheels_and_folders_that_uv_lock_names_are_found() {
    let mut project = Project::new(&workflow("python: {requirements: deps/uv.lock}", "[python3, main.py]"));
    project
        .set("UV_OFFLINE", 1)
        .write("app/main.py", "import inner, library, single; print(inner.VERSION, single.VERSION)");
    Wheel::new("inner", "1").write(&project.path("wheels"));
    Wheel::new("single", "2").write(&project.path("app/deps"));
    project
        .write("library/src/library.py", "")
        .write("library/pyproject.toml", "[project]\nname = \"library\"\nversion = \"1\"\ndependencies = [\"inner\"]");
    let rest = "dependencies = [\"library\", \"single\"]\n[tool.uv]\nno-index = true\nfind-links = [\"../../wheels\"]\n\
        [tool.uv.sources]\nlibrary = { path = \"../../library\", editable = true }\n\
        single = { path = \"single-2-py3-none-any.whl\" }\n";
    lock_project(&project, "app/deps", rest);
    // With no index the library's build backend is not to be had. Its files and dependencies still ship.
    assert_eq!(project.run("run").ok().says("ships library without installing it").log("job/main-0"), ["1 2"]);
}

#[test]
#[ignore = "needs uv and Python"]
fn an_upgrade_that_installs_other_files_does_not_double_a_live_run() {
    let mut project = python_project("python: {}", "tool", [Wheel::new("tool", "1")]);
    project.write("app/main.py", "import time; time.sleep(300)");
    let live = project.summary("run --detach").run("job");
    Wheel::new("tool", "2").write(&project.outside("index"));
    upgrade(&mut project, "uv", "--version");
    let upgraded = project.summary("run --detach");
    let rebuilt = project.summary("run --detach --rebuild --replace").run("job");
    project.run(&format!("cancel {rebuilt}")).ok();
    assert!(upgraded.ran().contains(&PACKAGES));
    assert_eq!(upgraded.run("job"), live);
    assert_ne!(rebuilt, live);
}

#[test]
#[ignore = "needs Python"]
fn an_old_uv_is_refused_with_the_version_that_is_needed() {
    let mut project = python_project("python: {}", "", []);
    stand_in(&mut project, "uv", "echo uv 0.5.1");
    project.run("run").exits(1).says("needs uv 0.9.8 or later, and this is 0.5.1");
}

#[test]
fn a_lock_that_is_not_read_gets_a_warning_unless_the_file_to_read_is_named() {
    for lock in ["app/poetry.lock", "app/pdm.lock", "app/Pipfile.lock", "app/pylock.toml"] {
        let project = python_project("python: {}", "", []);
        project.write("app/pyproject.toml", "");
        project.run("validate").ok().never_says("warning");
        project.write(lock, "").run("validate").ok().says("is not read: the packages come from requirements.txt");
        project.replace("podwright.yaml", "python: {}", "python: {requirements: requirements.txt}");
        project.run("validate").ok().never_says("warning");
    }
}

#[test]
#[ignore = "needs uv and Python"]
fn a_variable_that_would_choose_other_versions_gets_a_warning() {
    let mut project = python_project("python: {}", "", []);
    project.set("UV_CONSTRAINT", "pins.txt").run("run").ok().says("UV_CONSTRAINT does not apply");
}

#[test]
#[ignore = "needs uv and Python"]
fn a_uv_workspaces_unread_lock_gets_a_warning_only_in_its_members() {
    const WARNING: &str = "from requirements.txt, and not from its uv workspace's uv.lock";
    let project = python_project("python: {}", "", []);
    project.write("uv.lock", "").write("app/pyproject.toml", "[project]\nname = 'app'\nversion = '1'");
    project.write("pyproject.toml", "[tool.uv.workspace]\nmembers = ['other']").run("run").ok().never_says(WARNING);
    project.write("pyproject.toml", "[tool.uv]\nworkspace = {members = ['a*']}").run("run").ok().says(WARNING);
    project.replace("podwright.yaml", "python: {}", "python: {requirements: requirements.txt}");
    project.run("run").ok().never_says(WARNING);
}
