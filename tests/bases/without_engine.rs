//! What works, and what is said, where no container engine is installed.

use podwright_registry_mock::Registry;

use crate::engines::remove_engines;
use crate::harness::Project;
use crate::images::{base, writes};
use crate::project;

fn with_steps(registry: &Registry) -> Project {
    let parent = base(registry, "parent", &[("marker", "one")]);
    let mut project = project(registry, &format!("{{from: '{parent}', apt: [ffmpeg], run: ['touch /made']}}"), "");
    remove_engines(&mut project);
    project
}

#[test]
fn the_error_says_what_to_install() {
    let registry = Registry::start();
    let mut project = with_steps(&registry);
    let output = project.run("build").exits(1).says("parent:1 with steps").says("install Docker, Podman or Buildah");
    output.says("buildah: not installed").says(&format!("shares the base in {}/team", registry.host()));
    project.set("PODWRIGHT_ENGINE", "nerdctl").run("build").exits(1).says("nerdctl: not installed");
}

#[test]
fn a_plan_needs_no_engine_and_publishes_nothing() {
    let registry = Registry::start();
    let plan = with_steps(&registry).summary("plan --backend container");
    assert_eq!((plan.results("build"), plan.results("patch")), (vec!["ran", "ran"], vec!["undecided"]));
    assert_eq!(writes(&registry), [""; 0]);
}

#[test]
fn a_local_run_says_that_steps_are_not_applied() {
    let registry = Registry::start();
    for image in ["{from: scratch, run: ['false']}", "{dockerfile: Dockerfile}"] {
        let project = project(&registry, image, "");
        let output = project.write("Dockerfile", "FROM scratch\nRUN false\n").run("run").ok().says("are not applied");
        assert_eq!(output.log("job/main-0"), ["first"]);
    }
    project(&registry, "scratch", "").run("run").ok().never_says("not applied");
}

#[test]
fn the_lock_covers_from_and_every_image_that_a_dockerfile_needs() {
    let registry = Registry::start();
    let project = with_steps(&registry);
    project.run("build --locked").exits(2).says("does not pin").says("parent:1");
    project.run("lock").ok();
    assert!(project.read("podwright.lock").contains("/parent:1\""));
    project.run("plan --locked --backend container").ok();

    let [first, tools] = ["first", "tools"].map(|name| base(&registry, name, &[("marker", name)]));
    let project = crate::project(&registry, &format!("{{dockerfile: Dockerfile, args: {{BASE: '{first}'}}}}"), "");
    let unused = format!("{}/absent:1", registry.host());
    project.write("Dockerfile", format!("ARG BASE\nFROM {unused}\nFROM $BASE\nCOPY --from={tools} /marker /tool\n"));
    project.run("build --locked").exits(2).says(&format!("does not pin {first}, {tools}"));
    project.run("lock").ok();
    let lock: serde_json::Value = serde_json::from_str(&project.read("podwright.lock")).unwrap();
    assert_eq!(lock["bases"].as_object().unwrap().keys().collect::<Vec<_>>(), [&first, &tools]);
}

#[test]
fn a_mistake_in_a_dockerfile_or_its_ignore_file_is_named_with_its_line() {
    let registry = Registry::start();
    let mut project = project(&registry, "{dockerfile: docker/Dockerfile, context: .}", "");
    remove_engines(&mut project);
    project
        .write("docker/Dockerfile", "ARG BASE\nFROM $BASE\n")
        .run("build")
        .exits(2)
        .says("docker/Dockerfile:2")
        .says("`args`");
    project.write("docker/Dockerfile", "FROM scratch\nCOPY app /app\n").write(".dockerignore", "ok\n[open\n");
    project.run("build").exits(2).says(".dockerignore:2");
}
