//! What a local project's build backend reads and writes.

use podwright_registry_mock::Registry;

use crate::harness::{Project, shell};
use crate::package_index::Indexes;
use crate::python_projects::{forbid_uv, pyproject, script, started_by_script, tools};
use crate::python_versions::installed;
use crate::wheels::{Wheel, on_python_base};
use crate::workspace::printed;

fn commit_and_tag(project: &Project, tag: &str) {
    let commit = "git -c user.name=a -c user.email=a@b commit -q --allow-empty -m next";
    shell(project.tool("sh").args(["-c", &format!("git init -q && git add . && {commit} && git tag {tag}")]));
}

#[test]
#[ignore = "needs uv and Python"]
fn a_setup_py_is_run_again_when_a_file_that_it_read_changes() {
    let indexes = Indexes::start([Wheel::new("tool", "1"), Wheel::new("tool", "2")]);
    let setup = "from setuptools import setup\nexec(open('code/about.py').read())\n\
        setup(name='app', version=VERSION, packages=['app'], package_dir={'app': 'code'},\n\
        install_requires=open('needs.txt').read(), entry_points={'console_scripts': ['train = app.cli:main']})";
    for settings in ["python: {requirements: setup.py}", "python: {}"] {
        let mut project = started_by_script(&indexes, settings);
        project.write("app/requirements.txt", "-e .").write("app/setup.py", setup).write("app/needs.txt", "tool==1");
        project.write("app/code/__init__.py", "").write("app/code/about.py", "VERSION = '1.5'");
        assert_eq!(printed(project.write("app/code/cli.py", script("import tool", "tool.VERSION"))), "1.5 1");
        let summary = project.write("app/needs.txt", "tool==2").summary("run");
        assert_eq!(summary.reason("build:app:packages"), "needs.txt changed");
        assert_eq!(printed(project.replace("app/code/about.py", "1.5", "1.6")), "1.6 2");
        forbid_uv(&mut project);
        assert_eq!(printed(project.write("app/code/cli.py", script("", "'edited'"))), "1.6 edited");
    }
}

#[test]
#[ignore = "needs uv and Python"]
fn what_a_setup_py_reads_through_another_program_is_never_stale() {
    let indexes = Indexes::start([]);
    let project = indexes.project("python: {}");
    let setup = "import setuptools, subprocess\n\
        setuptools.setup(name='app', version=subprocess.check_output(['cat', 'VERSION'], text=True), py_modules=[])";
    project.write("app/setup.py", setup).write("app/main.py", script("", "") + "main()");
    for version in ["1", "2"] {
        assert_eq!(printed(project.write("app/VERSION", version)), version);
    }
}

#[test]
#[ignore = "needs uv and Python"]
fn a_file_that_was_generated_by_hand_never_seems_newer_than_its_edited_source() {
    let indexes = Indexes::start([]);
    let project = indexes.project("python: {}");
    // As Cython chooses between a .pyx and its .c.
    let setup = "import os, setuptools\n\
        texts = {name: open(name).read() for name in ['value.c', 'value.pyx']}\n\
        setuptools.setup(name='app', version=texts[max(texts, key=os.path.getmtime)], py_modules=[])";
    project.write("app/setup.py", setup).write("app/main.py", script("", "") + "main()");
    project.write("app/value.c", "1").set_age("app/value.c", 100);
    for version in ["2", "3", "4"] {
        assert_eq!(printed(project.write("app/value.pyx", version).set_age("app/value.pyx", 50)), version);
    }
}

#[test]
#[ignore = "needs uv and Python"]
fn dynamic_dependencies_are_never_taken_from_another_machines_build() {
    let (indexes, registry) = (tools(), Registry::start());
    let project =
        on_python_base(&registry, indexes.project("python: {requirements: pyproject.toml}, share: true"), &[]);
    let rest = "version = '1'\ndynamic = ['dependencies']\n[tool.setuptools]\npy-modules = []\n\
        dynamic.dependencies.file = 'needs.txt'";
    project.write("app/pyproject.toml", pyproject("app", 0, rest)).write("app/needs.txt", "tool");
    assert_eq!(installed(&registry, &project), ["tool-1"]);
    assert_eq!(installed(&registry, project.on_another_machine().write("app/needs.txt", "bulk")), ["bulk-1"]);
}

#[test]
#[ignore = "needs uv, Python and git"]
fn a_version_from_git_and_the_file_that_holds_it_reach_the_rank() {
    let indexes = Indexes::start([]);
    let project = indexes.project("python: {}");
    let rest = "dynamic = ['version']\n[tool.setuptools_scm]\nroot = '..'\nversion_file = 'src/app/_version.py'";
    project.write(
        "app/pyproject.toml",
        pyproject("app", 0, rest).replace("['setuptools']", "['setuptools', 'setuptools-scm']"),
    );
    project.write("app/src/app/__init__.py", "");
    project.write("app/main.py", script("import app._version", "app._version.version") + "main()");
    for version in ["1.2", "1.3"] {
        commit_and_tag(&project, &format!("v{version}"));
        assert_eq!(printed(&project), format!("{version} {version}"));
    }
    project.write("app/src/app/_version.py", "version = 'old'");
    project.write("app/src/app.egg-info/PKG-INFO", "Metadata-Version: 2.1\nName: app\nVersion: 0.1\n");
    project.run("run").ok().says("_version.py, but the older copy").says("PKG-INFO, but the older copy");
}

#[test]
#[ignore = "needs uv, Python and git"]
fn a_setup_py_can_ask_git_itself_and_only_then_does_a_commit_run_it_again() {
    let indexes = Indexes::start([]);
    let mut project = indexes.project("python: {}");
    let describe = "subprocess.check_output(['git', 'describe', '--tags', '--dirty'], text=True).strip()";
    let setup =
        format!("import setuptools, subprocess\nsetuptools.setup(name='app', version={describe}, py_modules=[])");
    project.write("app/setup.py", setup).write("app/main.py", script("", "") + "main()").write("elsewhere", "");
    for version in ["1.2", "1.3"] {
        commit_and_tag(&project, version);
        assert_eq!(printed(&project), version);
    }
    assert_eq!(printed(project.replace("app/setup.py", describe, "'2'")), "2");
    forbid_uv(&mut project);
    commit_and_tag(&project, "3");
    assert_eq!(printed(&project), "2");
}

#[test]
#[ignore = "needs uv and Python"]
fn a_setup_py_sees_the_files_above_its_project() {
    let indexes = Indexes::start([Wheel::new("tool", "1"), Wheel::new("tool", "2"), Wheel::new("tool", "3")]);
    let project = indexes.project("python: {}");
    let setup = "import pathlib, setuptools\npins = pathlib.Path('../common/pins.txt')\n\
        setuptools.setup(name='app', py_modules=[], install_requires=pins.read_text() if pins.exists() else 'tool')";
    project.write("app/setup.py", setup).write("app/main.py", "import tool; print(tool.VERSION)");
    assert_eq!(printed(&project), "3");
    for version in ["1", "2"] {
        assert_eq!(printed(project.write("common/pins.txt", format!("tool=={version}"))), version);
    }
    assert_eq!(project.summary("run").ran(), [""; 0]);
}

#[test]
#[ignore = "needs uv and Python"]
fn an_edit_to_a_script_that_uvs_backend_copies_is_never_stale() {
    let indexes = Indexes::start([]);
    let project = started_by_script(&indexes, "python: {}");
    let rest = "version = '1'\n[tool.uv.build-backend.data]\nscripts = 'bin'";
    project.write("app/pyproject.toml", pyproject("app", 3, rest)).write("app/src/app/__init__.py", "");
    for word in ["one", "two"] {
        assert_eq!(printed(project.write_program("app/bin/train", format!("#!/bin/sh\necho {word}"))), word);
    }
}

#[test]
#[ignore = "needs uv and Python"]
fn a_path_dependency_has_the_files_that_only_its_wheel_holds() {
    let indexes = Indexes::start([]);
    let mut project = indexes.project("python: {}");
    let included = "[tool.hatch.build.targets.wheel.force-include]\n'assets/word.py' = 'lib/word.py'";
    project.write("lib/pyproject.toml", pyproject("lib", 1, &format!("version = '1'\n{included}")));
    project
        .write("lib/lib/__init__.py", "")
        .write("app/requirements.txt", "../lib")
        .write("app/main.py", "import lib.word");
    for word in ["one", "two"] {
        assert_eq!(printed(project.write("lib/assets/word.py", format!("print('{word}')"))), word);
    }

    project.replace("lib/pyproject.toml", included, "");
    assert_eq!(printed(project.write("lib/lib/word.py", "print('three')")), "three");
    forbid_uv(&mut project);
    assert_eq!(printed(project.write("lib/lib/word.py", "print('four')")), "four");
}

#[test]
#[ignore = "needs uv and Python"]
fn no_package_or_sibling_hides_the_standard_library() {
    let indexes = Indexes::start([Wheel::new("dataclasses", "0.6")]);
    let project = indexes.project("python: {}");
    project.write("lib/pyproject.toml", pyproject("lib", 1, "version = '1'")).write("lib/lib/__init__.py", "");
    project.write("lib/colorsys.py", "").write("app/requirements.txt", "dataclasses\n-e ../lib");
    project.write(
        "app/main.py",
        "from dataclasses import field; from colorsys import rgb_to_hsv; import lib; print('ok')",
    );
    assert_eq!(printed(&project), "ok");
}

#[test]
#[ignore = "needs uv and Python"]
fn a_mistyped_extra_of_a_setup_py_gets_a_hint_about_extras() {
    let indexes = Indexes::start([]);
    let project = indexes.project("python: {extras: [gup]}");
    project.write(
        "app/setup.py",
        "import setuptools\nsetuptools.setup(name='app', py_modules=[], extras_require={'gpu': []})",
    );
    project.run("run").exits(1).says("gup").says("correct `extras` or `groups`");
}
