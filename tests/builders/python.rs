//! Python packages: in pods, in local runs, and beside those of the base.

use podwright_registry_mock::Registry;

use crate::harness::{Project, suite_setting};
use crate::images::{Image, platforms, python_layer, tar, two_platform_base};
use crate::wheels::{Wheel, lock_project, on_python_base, python_project, with_index};
use crate::workspace::{printed, pushing_to};

/// A console script that uses a native module, a `.pth` file's folder and the workspace's own code.
fn demanding_project() -> Project {
    let script = "import hooked, main; from fast import _speedups; print(_speedups.__doc__, hooked.WORD, main.WORD)";
    let fast = Wheel::new("fast", "1.0").native().script(script).needs("hooks");
    let hooks = Wheel::new("hooks", "1.0").file("hooks.pth", "extra\n").file("extra/hooked.py", "WORD = 'hooked'");
    let project = python_project("python: {}", "fast==1.0\n", [fast, hooks]);
    project.replace("podwright.yaml", "[python3, main.py]", "[fast]").write("app/main.py", "WORD = 'one'");
    project
}

#[test]
#[ignore = "needs uv, Python and the test cluster"]
fn a_native_wheel_its_console_script_and_pth_files_work_in_a_pod() {
    let project = demanding_project();
    project.replace("podwright.yaml", "scratch", "\"{bases}/debian:1\"");
    assert_eq!(printed(&project.on_cluster()), "native hooked one");
}

#[test]
#[ignore = "needs uv and Python"]
fn they_work_in_a_local_run_too_and_follow_an_edit_of_equal_length() {
    let project = demanding_project();
    assert_eq!(printed(&project), "native hooked one");
    assert_eq!(printed(project.replace("app/main.py", "one", "two")), "native hooked two");
}

#[test]
#[ignore = "needs uv and Python"]
fn exec_and_download_see_a_local_ranks_packages() {
    let project = demanding_project();
    let mut run = project.replace("podwright.yaml", "[fast]", "'echo $PODWRIGHT_RUN up; sleep 600'").spawn("run");
    let printed = run.wait_for(" up\n").printed();
    let name = printed.split(" up\n").next().unwrap().rsplit(' ').next().unwrap();
    assert_eq!(project.run(&format!("exec {name} -- fast")).ok().stdout, "native hooked one\n");
    run.signal("INT").finish();
    project.run(&format!("download {name} --code --list")).ok().says("ws/app/.python/").says("extra/hooked.py");
}

#[test]
#[ignore = "needs uv, Python and the test cluster"]
fn the_example_runs_in_a_pod() {
    let escape = "from html import escape\nfrom . import _speedups\n";
    let stand_in = Wheel::new("markupsafe", "3.0.2").native().file("markupsafe/__init__.py", escape);
    let cluster = with_index(Project::example("python"), [stand_in]).on_cluster();
    let output = cluster.run(&format!("run --set base={}/base/debian:1", suite_setting("REGISTRY"))).ok();
    assert_eq!(output.log("report/writer-0"), ["<p>rank 0: loss &lt; 0.1</p>"]);
}

#[test]
#[ignore = "needs uv and Python"]
fn wheels_are_chosen_for_the_images_platform_and_python() {
    let registry = Registry::start();
    let tags = ["cp39-cp39", "cp311-cp311"].into_iter().flat_map(|python| {
        ["manylinux_2_17", "manylinux_2_39"]
            .into_iter()
            .flat_map(move |glibc| ["x86_64", "aarch64"].map(|processor| format!("{python}-{glibc}_{processor}")))
    });
    let wheels = tags.map(|tag| Wheel::new("fast", "1.0").tag(&tag).file("fast/tag", &tag));
    let project = pushing_to(&registry, python_project("python: {}", "fast==1.0", wheels));
    let more = "        replicas: 2\n        overrides: [{index: 1, platform: linux/arm64}]\n";
    project.write("podwright.yaml", project.read("podwright.yaml") + more);
    let summary =
        project.summary(&format!("build --set base={}", two_platform_base(&registry, &[python_layer("3.9", &[])])));
    let tag = |rank: usize| Image::pull(&registry, &summary.images("job")[rank]).text("ws/app/.python/fast/tag");
    assert_eq!([tag(0), tag(1)], ["cp39-cp39-manylinux_2_17_x86_64", "cp39-cp39-manylinux_2_17_aarch64"]);
}

#[test]
#[ignore = "needs uv and Python"]
fn the_bases_packages_are_never_hidden_in_silence_and_can_be_left_out() {
    for is_locked in [false, true] {
        let registry = Registry::start();
        let wheels = [
            Wheel::new("model", "1").needs("torch"),
            Wheel::new("torch", "2.5").needs("cuda"),
            Wheel::new("cuda", "1"),
        ];
        let project = on_python_base(&registry, python_project("python: {}", "model", wheels), &["Torch-2.5"]);
        if is_locked {
            lock_project(&project, "app", "dependencies = [\"model\"]");
        }
        for _ in 0..2 {
            project.run("build").ok().says("hide those of base").says("`provided: [torch]`");
        }
        project.replace("podwright.yaml", "python: {}", "python: {provided: [torch]}");
        let summary = project.run("build --json").ok().never_says("warning").summary();
        let image = Image::pull(&registry, &summary.images("job")[0]);
        assert!(
            image
                .below("ws/app/.python/")
                .iter()
                .all(|path| path.starts_with("model") || ["podwright.json", "sitecustomize.py"].contains(path))
        );
        assert_eq!(image.text("ws/app/.python/model/__init__.py"), "VERSION = \"1\"");
        project
            .replace("podwright.yaml", "[torch]", "[torch, model]")
            .run("build")
            .ok()
            .says("takes model as provided");
    }
}

#[test]
#[ignore = "needs uv and Python"]
fn a_base_with_another_python_or_none_is_refused() {
    let registry = Registry::start();
    let project = on_python_base(&registry, python_project("python: {version: '3.10'}", "", []), &[]);
    project.run("build").exits(1).says("asks for Python 3.10").says("has 3.11").says("version: \"3.11\"");
    project.run("build --set base=scratch").exits(1).says("has none on its PATH");
    project.replace("podwright.yaml", "3.10", "3.11").run("build").ok();
}

#[test]
#[ignore = "needs uv and Python"]
fn no_bytecode_ships_and_nothing_names_this_machine() {
    let registry = Registry::start();
    let wheel = Wheel::new("tool", "1").script("pass").file("tool/__pycache__/cli.cpython-311.pyc", "stale");
    let project = on_python_base(&registry, python_project("python: {}, share: false", "tool==1", [wheel]), &[]);
    let images = project.write("app/__pycache__/main.cpython-311.pyc", "stale").summary("build").images("job");
    let image = Image::pull(&registry, &images[0]);
    assert!(image.files.keys().all(|path| !path.ends_with(".pyc")), "{:?}", image.files.keys());
    assert!(image.text("ws/app/.python/bin/tool").starts_with("#!/usr/bin/env python3\n"));
    assert_eq!(project.on_another_machine().summary("build").images("job"), images);
}

#[test]
#[ignore = "needs uv and Python"]
fn wheels_suit_the_bases_c_library() {
    let registry = Registry::start();
    let cases = [
        ("lib/libc.so.6", "GLIBC_2.27", "manylinux_2_17"),
        ("lib/libc.so.6", "GLIBC_2.41", "manylinux_2_39"),
        ("lib/ld-musl-any.so.1", "", "musllinux_1_2"),
    ];
    let wheel = |kind| Wheel::new("fast", "1").tag(&format!("py3-none-{kind}_{}", std::env::consts::ARCH));
    let wheels = cases.map(|(.., kind)| wheel(kind).file("fast/kind", kind));
    let project = on_python_base(&registry, python_project("python: {}", "fast==1", wheels), &[]);
    for (library, contents, kind) in cases {
        registry.put_image("python", "1", platforms()[0], &[python_layer("3.11", &[]), tar(&[(library, contents)])]);
        let image = Image::pull(&registry, &project.summary("build").images("job")[0]);
        assert_eq!(image.text("ws/app/.python/fast/kind"), kind);
    }
}

#[test]
#[ignore = "needs uv and Python"]
fn a_base_too_large_to_read_needs_a_version_and_gets_a_warning() {
    let registry = Registry::start();
    let mut project =
        on_python_base(&registry, python_project("python: {}", "tool==1", [Wheel::new("tool", "1")]), &[]);
    project.set("PODWRIGHT_INSPECT_LIMIT", 1).run("build").exits(2).says("set `version`");
    project.replace("podwright.yaml", "python: {}", "python: {version: '3.11'}");
    project.run("build").ok().says("whether shipped packages hide its own");
}

#[test]
#[ignore = "needs uv, Python and the test cluster"]
fn bytecode_from_an_earlier_image_is_not_taken_for_fresh() {
    // The second run imports its edited module beside the first run's bytecode, as it would on a kept volume.
    let main = "import base64, os, sys\nos.makedirs('__pycache__', exist_ok=True)\n\
        path = f'__pycache__/word.{sys.implementation.cache_tag}.pyc'\n\
        open(path, 'wb').write(base64.b64decode(open('kept').read()))\n\
        import word\nprint(word.WORD, base64.b64encode(open(path, 'rb').read()).decode())";
    let project = python_project("python: {}", "", []);
    project.write("app/main.py", main).write("app/word.py", "WORD = 'one'").write("app/kept", "");
    project.replace("podwright.yaml", "scratch", "\"{bases}/debian:1\"");
    let cluster = project.on_cluster();
    let first = printed(&cluster);
    cluster.write("app/kept", first.strip_prefix("one ").unwrap()).replace("app/word.py", "one", "two");
    assert!(printed(&cluster).starts_with("two "));
}
