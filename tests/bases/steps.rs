//! `image: {from, apt, run}`, with real engines.

use podwright_registry_mock::Registry;
use serde_json::{Value, json};

use crate::engines::{
    WithEngine, copy_busybox, engines, machine_without_engine, real_base, remove_engines, use_engine,
};
use crate::harness::{Project, eventually, shell};
use crate::images::{Image, writes};
use crate::{downloads, project};

/// No two runs of this step give the same layer.
const STAMP: &str = "cat /proc/sys/kernel/random/uuid > /stamp";

fn with_steps(registry: &Registry, engine: &str, image: Value) -> WithEngine {
    WithEngine::new(project(registry, &image.to_string(), ""), engine)
}

fn stamping(registry: &Registry) -> WithEngine {
    with_steps(registry, "podman", json!({"from": copy_busybox(registry, "parent", &[]), "run": [STAMP]}))
}

#[test]
#[ignore = "needs Podman, Buildah and the test registry"]
fn steps_run_as_root_as_typed_and_the_parents_configuration_is_kept() {
    for engine in engines() {
        let registry = Registry::start();
        let parent =
            copy_busybox(&registry, "parent", &["--user=1000:1000", "--entrypoint=/init", "--env=FROM=parent"]);
        let text = "cat > /text <<'END'\n$HOME \"é\" \\n `x` 'y'\nUSER nobody\nEND";
        let run = ["echo $(id -u) $FROM > /who; rm /bin/vi", "true", text];
        let project = with_steps(&registry, engine, json!({"from": parent, "run": run}));
        let image = project.summary("build").images("job").remove(0);
        let printed = project.printed_in(&image, "cat /who /text /ws/app/text; id -u; test ! -e /bin/vi");
        assert_eq!(printed, "0 parent\n$HOME \"é\" \\n `x` 'y'\nUSER nobody\nfirst\n1000", "{engine}");

        let digest = shell(project.tool("crane").args(["digest", &parent]));
        let (parent, image) = (
            Image::pull(&registry, &parent.replace("parent:1", &format!("parent@{digest}"))),
            Image::pull(&registry, &image),
        );
        assert_eq!(image.config["config"], parent.config["config"], "{engine}");
        assert!(image.layers.starts_with(&parent.layers), "{engine}");
    }
}

#[test]
#[ignore = "needs Podman, dpkg and the test registry"]
fn apt_installs_a_package_with_its_dependency_before_the_commands_run() {
    // The parent is made by Podwright too: the base with apt, and a package source in a folder.
    let registry = Registry::start();
    let maker = project(&registry, &real_base("apt"), "dest: /");
    let mut index = String::new();
    for (name, relations) in [("greeter", "Depends: words\nRecommends: extra\n"), ("words", ""), ("extra", "")] {
        let control = format!(
            "Package: {name}\nVersion: 1.0\nArchitecture: all\nMaintainer: tests\n{relations}Description: test\n"
        );
        maker.write(format!("{name}/DEBIAN/control"), &control).write(format!("{name}/opt/{name}"), name);
        let file = format!("app/debs/{name}.deb");
        maker.write(&file, "");
        shell(maker.tool("dpkg-deb").args(["--build", name, &file]));
        let bytes = std::fs::read(maker.path(&file)).unwrap();
        let sum = podwright_registry_mock::digest_of(&bytes).replace("sha256:", "");
        index += &format!("{control}Filename: ./{name}.deb\nSize: {}\nSHA256: {sum}\n\n", bytes.len());
    }
    maker.write("app/debs/Packages", index).write("app/etc/apt/sources.list", "deb [trusted=yes] file:/debs ./\n");
    let parent = maker.summary("build").images("job").remove(0);

    let project =
        with_steps(&registry, "podman", json!({"from": parent, "apt": ["greeter=1.0"], "run": ["ls /opt > /seen"]}));
    assert_eq!(project.built_image_prints("cat /seen; ls /var/lib/apt/lists"), "greeter\nwords");
    project
        .replace("podwright.yaml", "greeter=1.0", "absent")
        .run("build")
        .exits(1)
        .says("Unable to locate package absent");
    project
        .replace("podwright.yaml", &parent, &real_base("busybox"))
        .run("build")
        .exits(1)
        .says("has no apt-get: install");
}

#[test]
#[ignore = "needs Podman, Buildah and the test registry"]
fn a_failed_step_shows_its_output_and_is_neither_cached_nor_shared() {
    for engine in engines() {
        let registry = Registry::start();
        let step = "echo $((6 * 7)) reasons >&2\nfalse\necho $((7 * 7)) more";
        let project = with_steps(&registry, engine, json!({"from": real_base("busybox"), "run": [step]}));
        for _ in 0..2 {
            project
                .run("build")
                .exits(1)
                .says("42 reasons")
                .never_says("49 more")
                .says(&format!("`{engine} build` failed"));
        }
        assert!(writes(&registry).iter().all(|request| !request.contains("manifests")), "{engine}");
    }
}

#[test]
#[ignore = "needs Podman and the test registry"]
fn a_second_machine_needs_no_engine_and_no_layer_and_an_edit_runs_no_step() {
    let registry = Registry::start();
    let mut project = stamping(&registry);
    let first = project.summary("build");
    let stage = first.ran().into_iter().find(|id| id.starts_with("build:base ")).unwrap();
    registry.clear_log();

    let other = machine_without_engine(&project);
    let mut plan = other.command("plan --backend container");
    assert!(shell(&mut plan).contains("found in the registry"));
    let second = other.summary("build");
    assert_eq!((second.images("job"), second.reason(stage)), (first.images("job"), "found in the registry"));
    assert_eq!(writes(&registry), [""; 0]);
    remove_engines(&mut project);
    let edited = [&*project, &other].map(|machine| machine.write("app/text", "second").summary("build"));
    for summary in &edited {
        assert_eq!(summary.ran(), ["build:app", "patch:job/main", "push:job/main"][..summary.ran().len()]);
        assert_eq!((summary.reason(stage), summary.images("job")), ("unchanged", edited[0].images("job")));
        assert!(summary.uploaded() < 5000);
    }
    let layers = Image::pull(&registry, &first.images("job")[0]).layers;
    assert!(layers.iter().all(|layer| downloads(&registry, layer) == 0));
}

#[test]
#[ignore = "needs Podman and the test registry"]
fn a_new_step_a_moved_tag_and_rebuild_each_build_again_but_a_pinned_tag_does_not() {
    let registry = Registry::start();
    let project = stamping(&registry);
    let stage = format!("build:base {}/parent:1 with steps", registry.host());
    let first = project.built_image_prints("cat /stamp");
    project.replace("podwright.yaml", &format!("{STAMP}\""), &format!("{STAMP}\", \"touch /more\""));
    assert_eq!(project.built_image_prints("cat /more /stamp"), first, "the engine still has the first step");
    assert_eq!(project.summary("build --rebuild").reason(&stage), "--rebuild");
    assert_ne!(project.built_image_prints("cat /stamp"), first);
    assert_eq!(machine_without_engine(&project).summary("build").images("job"), project.summary("build").images("job"));

    project.replace("podwright.yaml", STAMP, "echo ${MARK:-none} > /mark").run("lock").ok();
    copy_busybox(&registry, "parent", &["--env=MARK=moved"]);
    assert_eq!(project.summary("build --locked").reason(&stage), "`run` changed");
    assert_eq!(project.built_image_prints("cat /mark"), "none");
    project.run("lock --update").ok();
    assert!(project.summary("build").reason(&stage).contains("the image behind"));
    assert_eq!(project.built_image_prints("cat /mark"), "moved");
}

#[test]
#[ignore = "needs Podman and the test registry"]
fn a_lost_layer_comes_back_from_the_cache_the_registry_or_a_new_build() {
    let registry = Registry::start();
    let mut project = stamping(&registry);
    let repository = project.env.remove("PODWRIGHT_REGISTRY").unwrap();
    project.summary("build");
    let first = project.set("PODWRIGHT_REGISTRY", repository).summary("build").images("job");
    let mut other = machine_without_engine(&project);
    assert_eq!(other.summary("build").images("job"), first);
    let added = Image::pull(&registry, &first[0]).layers.remove(1);

    registry.remove("team", &added);
    other.run("build").exits(1).says("has lost one of its layers").says("install Docker");
    assert_eq!(project.summary("build").images("job"), first);
    std::fs::remove_dir_all(project.cache().join("v1/trees")).unwrap();
    assert_eq!(project.summary("build").images("job"), first);

    registry.remove("team", &added);
    use_engine(other.set("PATH", &project.env["PATH"]), "podman");
    let rebuilt = other.summary("build").images("job");
    assert_eq!(machine_without_engine(&project).summary("build").images("job"), rebuilt);
}

#[test]
#[ignore = "needs Podman and the test registry"]
fn credentials_reach_neither_the_log_nor_the_image_nor_the_cache() {
    let registry = Registry::start();
    let step = "echo https://me:hunter2hunter2@index.test/simple; env > /seen";
    let mut project = with_steps(&registry, "podman", json!({"from": real_base("busybox"), "run": [step]}));
    project.set("HF_TOKEN", "callers-own-token").set("https_proxy", "");
    let output = project.run("build -v --json").ok().says("[hidden]@index.test").never_says("hunter2");
    let image = Image::pull(&registry, &output.summary().images("job")[0]);
    assert!(!image.config.to_string().contains("hunter2") && !image.text("seen").contains("callers-own-token"));
    assert_eq!(project.tool("grep").args(["-rq", "hunter2"]).arg(project.cache()).status().unwrap().code(), Some(1));
}

#[test]
#[ignore = "needs Podman, Buildah and the test registry"]
fn an_interrupt_stops_the_step() {
    for engine in ["podman", "buildah"] {
        let registry = Registry::start();
        let seconds = fastrand::u32(100_000..1_000_000);
        let step = format!("echo $((6 * 7)) started; sleep {seconds}");
        let project = with_steps(&registry, engine, json!({"from": real_base("busybox"), "run": [step]}));
        project.spawn("build -v").wait_for("42 started").signal("INT").finish().exits(130);
        let is_running =
            || project.tool("pgrep").args(["-f", &format!("sleep {seconds}")]).output().unwrap().status.success();
        eventually("the step's end", || (!is_running()).then_some(()));
        // Podman leaves its working container mounted, which would keep the test's folder from being removed.
        shell(project.tool("buildah").args(["rm", "--all"]));
    }
}

#[test]
#[ignore = "needs Podman, uv and the test registry"]
fn python_builds_see_the_python_and_the_packages_that_steps_install() {
    let registry = Registry::start();
    let install = "touch /bin/python3.12; ln -s python3.12 /bin/python3; mkdir -p /lib/python3.12/site-packages/torch-2.5.1.dist-info";
    let image = json!({"from": real_base("busybox"), "run": [install]});
    let project = project(&registry, &image.to_string(), "python: {version: '3.12', provided: [torch]}");
    let project = WithEngine::new(project, "podman");
    let first = project.write("app/requirements.txt", "").run("build --json").ok().never_says("warning").summary();

    registry.clear_log();
    let mut other = project.on_another_machine();
    assert_eq!(other.set("PODWRIGHT_ENGINE", "false").summary("build").images("job"), first.images("job"));
    let added = Image::pull(&registry, &first.images("job")[0]).layers.remove(1);
    assert_eq!(downloads(&registry, &added), 0);
    project.replace("podwright.yaml", "python3.12", "python3.13").run("build").exits(1).says("has 3.13");
}

#[test]
#[ignore = "needs Podman and the test registry"]
fn the_container_backend_runs_a_base_with_steps_with_no_registry() {
    let registry = Registry::start();
    let mut project =
        with_steps(&registry, "podman", json!({"from": real_base("busybox"), "run": ["echo stepped > /made"]}));
    project.env.remove("PODWRIGHT_REGISTRY");
    project.replace("podwright.yaml", "[cat, text]", "[cat, text, /made]");
    assert_eq!(project.run("run --backend container").ok().log("job/main-0"), ["first", "stepped"]);
}

#[test]
#[ignore = "needs Podman and the test cluster"]
fn a_machine_with_no_engine_launches_the_job_on_the_cluster() {
    let role = json!({"name": "main", "image": {"from": "{bases}/busybox:1", "run": [STAMP]}, "workspaces": ["app"], "command": ["cat", "text", "/stamp"]});
    let workflow = json!({"version": 1, "name": "steps", "workspaces": {"app": {"path": "app"}}, "jobs": {"job": {"roles": [role]}}});
    let mut cluster = Project::new(&workflow.to_string()).on_cluster();
    use_engine(&mut cluster.project, "podman");
    let built = cluster.write("app/text", "first\n").summary("build").images("job");

    let other = machine_without_engine(&cluster);
    let first = other.run("run --json").ok();
    assert_eq!(first.summary().images("job"), built);
    let stamp = first.log("job/main-0")[1].to_string();
    assert_eq!(stamp.len(), 36);
    assert_eq!(other.write("app/text", "second\n").run("run").ok().log("job/main-0"), ["second", &stamp]);
}
