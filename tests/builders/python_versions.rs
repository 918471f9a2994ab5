//! An image never gets another version of a package than pip or uv would install on its base.

use podwright_registry_mock::Registry;

use crate::harness::{Project, shell};
use crate::images::{Image, platforms, python_layer, tar};
use crate::package_index::{Indexes, MAIN, PRIVATE};
use crate::wheels::{Wheel, lock_project, on_python_base};
use crate::workspace::{printed, workflow};

/// The image's packages, as `name-version`.
#[track_caller]
pub(crate) fn installed(registry: &Registry, project: &Project) -> Vec<String> {
    let image = Image::pull(registry, &project.summary("build").images("job")[0]);
    let files = image.below("ws/app/.python/");
    files.into_iter().filter_map(|path| path.strip_suffix(".dist-info/METADATA")).map(str::to_owned).collect()
}

fn listing(indexes: &Indexes, registry: &Registry, settings: &str, requirements: &str, base: &[&str]) -> Project {
    let project = on_python_base(registry, indexes.project(settings), base);
    project.write("app/requirements.txt", requirements);
    project
}

fn torch_and_vision() -> [Wheel; 6] {
    [
        Wheel::new("torch", "2.5.1").needs("cuda"),
        Wheel::new("torch", "2.6.0").needs("cuda"),
        Wheel::new("cuda", "12"),
        Wheel::new("numpy", "2"),
        Wheel::new("torchvision", "0.20.1").needs("torch==2.5.1"),
        Wheel::new("torchvision", "0.21.0").needs("torch==2.6.0"),
    ]
}

#[test]
#[ignore = "needs uv and Python"]
fn a_dependency_with_no_wheel_is_built_and_causes_no_older_release() {
    let indexes = Indexes::start([Wheel::new("hydra", "0.11.3"), Wheel::new("hydra", "1.3.2").needs("antlr==4.9")]);
    indexes.add_source("antlr", "4.9", "py_modules=['antlr']", &[("antlr.py", "")]);
    for requirement in ["hydra", "hydra==1.3.2"] {
        let registry = Registry::start();
        let project = listing(&indexes, &registry, "python: {}", requirement, &[]);
        assert_eq!(installed(&registry, &project), ["antlr-4.9", "hydra-1.3.2"]);
    }
}

#[test]
#[ignore = "needs uv, Python and a C compiler"]
fn a_source_package_with_machine_code_is_refused_for_an_image_and_built_for_a_local_run() {
    let (indexes, registry) =
        (Indexes::start([Wheel::new("fast", "1"), Wheel::new("model", "1").native()]), Registry::start());
    let module = "#include <Python.h>\nstatic PyModuleDef module = {PyModuleDef_HEAD_INIT, \"fast\", \"compiled\", -1};\n\
        PyMODINIT_FUNC PyInit_fast(void) { return PyModule_Create(&module); }";
    indexes.add_source("fast", "2", "ext_modules=[Extension('fast', ['fast.c'])]", &[("fast.c", module)]);
    indexes.add_source("model", "1", "", &[]);
    let project = listing(&indexes, &registry, "python: {provided: [torch]}", "fast\nmodel", &["torch-2"]);
    let output = project.run("build").exits(1).says("needs fast==2, with no wheel");
    output.says("run: [\"pip install fast==2\"]").says("`provided: [torch, fast]`");
    assert_eq!(printed(project.write("app/main.py", "import fast; print(fast.__doc__)")), "compiled");
    project.write("app/requirements.txt", "model");
    assert_eq!(installed(&registry, &project), ["model-1"]);
}

#[test]
#[ignore = "needs uv, Python and git"]
fn a_requirement_from_git_is_installed_even_if_it_is_called_editable() {
    let indexes = Indexes::start([]);
    let repository = Project::empty();
    repository
        .write("setup.py", "from setuptools import setup\nsetup(name='cloned', version='3', py_modules=['cloned'])");
    let commit = "git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm first";
    shell(repository.write("cloned.py", "").tool("sh").args(["-c", commit]));
    let url = format!("git+file://{}", repository.root().display());
    for requirement in [format!("cloned @ {url}"), format!("-e {url}#egg=cloned")] {
        let registry = Registry::start();
        assert_eq!(installed(&registry, &listing(&indexes, &registry, "python: {}", &requirement, &[])), ["cloned-3"]);
    }
}

#[test]
#[ignore = "needs uv and Python"]
fn packages_are_chosen_to_fit_the_version_that_the_base_provides() {
    let (indexes, registry) = (Indexes::start(torch_and_vision()), Registry::start());
    let project = listing(&indexes, &registry, "python: {provided: [torch]}", "torchvision", &["torch-2.5.1+cu124"]);
    project.run("build").ok().never_says("warning");
    assert_eq!(installed(&registry, &project), ["torchvision-0.20.1"]);
    registry.put_image("python", "1", platforms()[0], &[python_layer("3.11", &["torch-2.6.0"])]);
    assert_eq!(installed(&registry, &project), ["torchvision-0.21.0"]);
}

#[test]
#[ignore = "needs uv and Python"]
fn a_provided_package_that_the_project_pins_to_an_index_still_has_the_bases_version() {
    let (indexes, registry) = (Indexes::start(torch_and_vision()), Registry::start());
    indexes.add("cpu", [Wheel::new("torch", "2.6.0+cpu")]);
    let project = on_python_base(&registry, indexes.project("python: {provided: [torch]}"), &["torch-2.5.1"]);
    let manifest = format!(
        "[project]\nname = 'app'\nversion = '1'\ndependencies = ['torch', 'torchvision']\n\
         [tool.uv.sources]\ntorch = {{index = 'cpu'}}\n[[tool.uv.index]]\nname = 'cpu'\nurl = '{}'\nexplicit = true",
        indexes.url("cpu")
    );
    assert_eq!(installed(&registry, project.write("app/pyproject.toml", manifest)), ["torchvision-0.20.1"]);
}

#[test]
#[ignore = "needs uv and Python"]
fn a_requirement_that_refuses_a_provided_version_gets_a_warning_with_both() {
    let (indexes, registry) = (Indexes::start(torch_and_vision()), Registry::start());
    let (settings, base) = ("python: {provided: [numpy, torch]}", ["numpy-1.26", "torch-2.5.1"]);
    let project = listing(&indexes, &registry, settings, "numpy>=2\ntorchvision", &base);
    for _ in 0..2 {
        project.run("build").ok().says("asks for numpy 2, but gets numpy 1.26").never_says("asks for torch");
    }
    assert_eq!(installed(&registry, &project), ["torchvision-0.20.1"]);
}

#[test]
#[ignore = "needs uv and Python"]
fn a_lock_with_another_version_than_the_base_provides_gets_a_warning_with_both() {
    let (indexes, registry) = (Indexes::start(torch_and_vision()), Registry::start());
    let project = on_python_base(&registry, indexes.project("python: {provided: [torch]}"), &["torch-2.5.1"]);
    lock_project(&project, "app", "dependencies = ['torchvision']");
    for machine in [&project, &project, &project.on_another_machine()] {
        machine.run("build").ok().says("asks for torch 2.6.0, but gets torch 2.5.1");
    }
    assert_eq!(installed(&registry, &project), ["torchvision-0.21.0"]);
    registry.put_image("python", "1", platforms()[0], &[python_layer("3.11", &["torch-2.6.0+cu124"])]);
    project.run("build").ok().never_says("warning");
}

#[test]
#[ignore = "needs uv and Python"]
fn the_hint_for_hidden_packages_keeps_what_was_provided() {
    let (indexes, registry) = (Indexes::start(torch_and_vision()), Registry::start());
    let project = listing(&indexes, &registry, "python: {provided: [torch]}", "numpy", &["numpy-1", "torch-2.5.1"]);
    project.run("build").ok().says("`provided: [torch, numpy]`");
}

#[test]
#[ignore = "needs uv and Python"]
fn each_locked_file_comes_from_the_index_that_the_lock_names() {
    let from = |index: &str, name: &str| Wheel::new(name, "1").file(&format!("{name}/from"), index);
    let (indexes, registry) = (Indexes::start([from(MAIN, "jinja"), from(MAIN, "kernels")]), Registry::start());
    indexes
        .add("cpu", [from("cpu", "torch").needs("jinja"), from("cpu", "jinja")])
        .add("page", [from("page", "kernels")]);
    let project = on_python_base(&registry, indexes.project("python: {}"), &[]);
    let rest = format!(
        "dependencies = ['torch', 'kernels']\n[tool.uv.sources]\ntorch = {{index = 'cpu'}}\nkernels = {{index = 'page'}}\n\
         [[tool.uv.index]]\nname = 'cpu'\nurl = '{}'\nexplicit = true\n\
         [[tool.uv.index]]\nname = 'page'\nurl = '{}'\nexplicit = true\nformat = 'flat'",
        indexes.url("cpu"),
        indexes.flat_url("page")
    );
    lock_project(&project, "app", &rest);
    let image = Image::pull(&registry, &project.summary("build").images("job")[0]);
    let origins = ["torch", "jinja", "kernels"].map(|name| image.text(&format!("ws/app/.python/{name}/from")));
    assert_eq!(origins, ["cpu", MAIN, "page"]);
}

#[test]
#[ignore = "needs uv and Python"]
fn a_requirements_files_indexes_are_asked_as_pip_asks_them() {
    let indexes = Indexes::start([Wheel::new("torch", "2"), Wheel::new("jinja", "3"), Wheel::new("jinja", "4rc1")]);
    indexes.add("cpu", [Wheel::new("torch", "2+cpu"), Wheel::new("jinja", "1")]);
    let cpu = indexes.url("cpu");
    let cases = [
        (format!("--extra-index-url {cpu}\ntorch\njinja>=2"), ["jinja-3", "torch-2+cpu"]),
        (format!("--extra-index-url={cpu}\n--pre\ntorch\njinja"), ["jinja-4rc1", "torch-2+cpu"]),
        (format!("-i {cpu}\ntorch\njinja"), ["jinja-1", "torch-2+cpu"]),
    ];
    for (requirements, expected) in cases {
        let registry = Registry::start();
        assert_eq!(installed(&registry, &listing(&indexes, &registry, "python: {}", &requirements, &[])), expected);
    }
}

#[test]
#[ignore = "needs uv and Python"]
fn another_index_is_a_rebuild_and_another_login_is_not() {
    let (indexes, registry) = (Indexes::start([]), Registry::start());
    indexes.add("cpu", [Wheel::new("torch", "2+cpu")]).add("cuda", [Wheel::new("torch", "2+cu124")]);
    let mut project = listing(&indexes, &registry, "python: {}", "torch==2", &[]);
    assert_eq!(installed(&registry, project.set("UV_DEFAULT_INDEX", indexes.url("cpu"))), ["torch-2+cpu"]);
    let summary = project.set("UV_DEFAULT_INDEX", indexes.url("cuda")).summary("build");
    assert_eq!(summary.reason("build:app:packages"), "UV_DEFAULT_INDEX changed");
    assert_eq!(installed(&registry, &project), ["torch-2+cu124"]);
    project.set("UV_DEFAULT_INDEX", indexes.url("cuda").replace("//", "//me:other@"));
    assert_eq!(project.summary("build").results("build"), ["cached", "cached"]);

    project.env.remove("UV_DEFAULT_INDEX");
    for (index, expected) in [("cpu", "torch-2+cpu"), ("cuda", "torch-2+cu124")] {
        project.write("../home/.config/uv/uv.toml", format!("index-url = '{}'", indexes.url(index)));
        assert_eq!(installed(&registry, &project), [expected]);
    }
}

#[test]
#[ignore = "needs uv and Python"]
fn a_login_in_a_requirements_file_is_used_and_kept_nowhere() {
    let (indexes, registry) = (Indexes::start([]), Registry::start());
    indexes.add(PRIVATE, [Wheel::new("inhouse", "1")]);
    let requirements = format!("--extra-index-url {}\ninhouse", indexes.url(PRIVATE).replace("//", "//me:${TOKEN}@"));
    let mut project = listing(&indexes, &registry, "python: {}, passEnv: [TOKEN]", &requirements, &[]);
    project.set("TOKEN", "secret-password").run("build --verbose").ok().never_says("secret-password");
    assert_eq!(installed(&registry, &project), ["inhouse-1"]);
    let search = project.tool("grep").args(["-rl", "secret-password"]).arg(project.cache()).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&search.stdout), "");
}

#[test]
#[ignore = "needs uv and Python"]
fn a_file_with_another_hash_than_the_requirements_list_is_refused() {
    let (indexes, registry) = (Indexes::start([Wheel::new("tool", "1")]), Registry::start());
    let requirements = format!("tool==1 \\\n  --hash=sha256:{}", indexes.hash(MAIN, "tool-1-py3-none-any.whl"));
    let project = listing(&indexes, &registry, "python: {}, share: false", &requirements, &[]);
    assert_eq!(installed(&registry, &project), ["tool-1"]);
    indexes.add(MAIN, [Wheel::new("tool", "1").file("tool/more", "")]);
    project.on_another_machine().run("build").exits(1).says("no file of tool for this platform has a hash");
}

#[test]
#[ignore = "needs uv and Python"]
fn extras_and_groups_ship_only_when_they_are_chosen() {
    let indexes = Indexes::start(["core", "gpu", "train", "lint"].map(|name| Wheel::new(name, "1")));
    let rest = "dependencies = ['core']\noptional-dependencies.gpu = ['gpu']\n\
        [dependency-groups]\ntrain = ['train']\nlint = ['lint']\n[tool.uv]\ndefault-groups = ['lint']";
    for is_locked in [true, false] {
        let registry = Registry::start();
        let project = on_python_base(&registry, indexes.project("python: {}"), &[]);
        lock_project(&project, "app", rest);
        if !is_locked {
            std::fs::remove_file(project.path("app/uv.lock")).unwrap();
        }
        assert_eq!(installed(&registry, &project), ["core-1"]);
        project.replace("podwright.yaml", "python: {}", "python: {extras: [gpu], groups: [train]}");
        assert_eq!(installed(&registry, &project), ["core-1", "gpu-1", "train-1"]);
        let misspelt = project.replace("podwright.yaml", "[train]", "[trian]").run("build");
        misspelt.exits(2).says("has no group \"trian\"").says("its groups are lint, train");
    }
}

#[test]
#[ignore = "needs uv and Python"]
fn a_python_that_the_project_excludes_gets_a_warning() {
    let indexes = Indexes::start([Wheel::new("tool", "1")]);
    for is_locked in [true, false] {
        let registry = Registry::start();
        let project = on_python_base(&registry, indexes.project("python: {}"), &[]);
        registry.put_image("python", "1", platforms()[0], &[python_layer("3.7", &[])]);
        lock_project(&project, "app", "dependencies = ['tool']");
        if !is_locked {
            std::fs::remove_file(project.path("app/uv.lock")).unwrap();
        }
        for _ in 0..2 {
            project.run("build").ok().says("app needs Python >=3.8, but workspace \"app\" runs on 3.7");
        }
    }
}

#[test]
#[ignore = "needs uv and Python"]
fn the_bases_patch_version_and_glibc_choose_the_files() {
    let tagged = |glibc: &str| format!("py3-none-manylinux_2_{glibc}_{}", std::env::consts::ARCH);
    let wheels = ["28", "31", "32"].map(|glibc| Wheel::new("fast", "1").tag(&tagged(glibc)).file("fast/glibc", glibc));
    let (indexes, registry) = (Indexes::start(wheels), Registry::start());
    let project = listing(&indexes, &registry, "python: {}", "fast ; python_full_version == '3.11.4'", &[]);
    let files = [
        ("lib/libc.so.6", "GLIBC_2.30\0GNU C Library (Debian GLIBC 2.31-13) stable release version 2.31.\n"),
        ("include/python3.11/patchlevel.h", "#define PY_VERSION \"3.11.4\"\n"),
    ];
    registry.put_image("python", "1", platforms()[0], &[python_layer("3.11", &[]), tar(&files)]);
    let image = Image::pull(&registry, &project.summary("build").images("job")[0]);
    assert_eq!(image.text("ws/app/.python/fast/glibc"), "31");
}

#[test]
#[ignore = "needs uv and Python"]
fn each_kind_of_failure_has_its_own_hint() {
    let (indexes, registry) =
        (Indexes::start([Wheel::new("mac", "1").tag("py3-none-macosx_11_0_arm64")]), Registry::start());
    indexes.add_source("broken", "1", "install_requires=__import__('torch')", &[]);
    let project = listing(&indexes, &registry, "python: {}", "absent==1", &[]);
    project.run("build").exits(1).says("absent").says("each needs a release for Python 3.11 on").never_says("run:");
    project.write("app/requirements.txt", "broken").run("build").exits(1).says("No module named 'torch'").says("run:");
    project.write("app/requirements.txt", "/a-1-py3-none-any.whl").run("build").exits(2).says("make it relative");

    lock_project(&project, "app", "dependencies = ['mac']");
    project.run("build").exits(1).says("`mac`").says("each package needs a file for Python 3.11 on");
    project.replace("app/pyproject.toml", "['mac']", "[]").run("build").exits(1).says("`uv lock` brings");
    project
        .replace("app/uv.lock", "version = 1", "<<<<<<< HEAD")
        .run("build")
        .exits(1)
        .says("uv.lock: ")
        .says("line 1");

    std::fs::remove_file(project.path("app/uv.lock")).unwrap();
    project.write("app/requirements.txt", "mac");
    drop(indexes);
    project.run("build").exits(1).says("if uv could not reach an index");
}

#[test]
#[ignore = "needs uv and Python"]
fn a_users_own_pylock_is_installed() {
    let (indexes, registry) = (Indexes::start([Wheel::new("tool", "1")]), Registry::start());
    let project = listing(&indexes, &registry, "python: {requirements: pylock.toml}", "tool", &[]);
    shell(project.tool("uv").args(["pip", "compile", "app/requirements.txt", "--output-file", "app/pylock.toml"]));
    indexes.add(MAIN, [Wheel::new("tool", "2")]);
    assert_eq!(installed(&registry, &project), ["tool-1"]);
}

#[test]
#[ignore = "needs uv, Python and the real package index"]
fn slow_the_real_hydra_and_torchvision_get_their_right_versions() {
    let registry = Registry::start();
    let project = Project::new(&workflow("python: {provided: [torch]}", "[python3]"));
    let project = on_python_base(&registry, project, &["torch-2.5.1+cu124"]);
    let packages = installed(&registry, project.write("app/requirements.txt", "hydra-core\ntorchvision\n"));
    assert!(packages.iter().any(|package| package.starts_with("hydra_core-1.3.")), "{packages:?}");
    assert!(packages.contains(&"torchvision-0.20.1".to_owned()), "{packages:?}");
    assert!(!packages.iter().any(|package| package.starts_with("torch-") || package.starts_with("nvidia")));
}
