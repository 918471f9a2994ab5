//! Pinned bases, and launching an old run again.

use podwright_registry_mock::Registry;

use crate::harness::{Project, shell, suite_setting};
use crate::images::{Image, base};
use crate::workspace::{pushing_to, workflow};

fn on_base(base: &str) -> Project {
    let project = Project::new(&workflow("", "[cat, text]").replace("scratch", &format!("\"{base}\"")));
    project.write("app/text", "old text\n");
    project
}

#[test]
fn the_lock_keeps_the_old_base_until_it_is_updated() {
    let registry = Registry::start();
    let project = pushing_to(&registry, on_base(&base(&registry, "base", &[("marker", "old")])));
    let marker = |project: &Project| Image::pull(&registry, &project.summary("build").images("job")[0]).text("marker");
    project.run("build --locked").exits(2).says("does not pin").says("run `podwright lock`");
    assert_eq!(marker(&project), "old");
    assert!(!project.path("podwright.lock").exists());

    project.run("lock").ok().says("pinned");
    let lock = project.read("podwright.lock");
    base(&registry, "base", &[("marker", "new")]);
    project.write("app/text", "new text").run("lock").ok().says("kept");
    project.run("build --locked").ok();
    assert_eq!([marker(&project), marker(&project.on_another_machine())], ["old", "old"]);
    assert_eq!(project.read("podwright.lock"), lock);

    project.run("lock --update").ok();
    assert_eq!(marker(&project), "new");
}

#[test]
fn a_pinned_base_that_is_cached_needs_no_registry() {
    let registry = Registry::start();
    let project = on_base(&base(&registry, "base", &[("marker", "")]));
    project.run("lock").ok();
    project.summary("build");
    registry.clear_log();
    assert_eq!((project.summary("build --locked").ran().len(), registry.requests().len()), (0, 0));
}

#[test]
fn a_failed_update_leaves_the_lock_and_other_params_keep_their_pins() {
    let registry = Registry::start();
    let project = on_base(&base(&registry, "first", &[("marker", "")]));
    project.run("lock").ok();
    project.run(&format!("lock --set base={}", base(&registry, "second", &[("marker", "")]))).ok();
    let lock = project.read("podwright.lock");
    assert!(lock.contains("/first:1") && lock.contains("/second:1"), "{lock}");
    project.run(&format!("lock --update --set base={}/absent:1", registry.host())).exits(1).says("absent");
    assert_eq!(project.read("podwright.lock"), lock);
}

/// People commit these files, so every later version must read this one.
#[test]
fn a_lock_of_version_1_opens() {
    let golden = include_str!("podwright-v1.lock");
    let registry = Registry::start();
    let digest = registry.put_image("team/base", "old", "linux/amd64", &[]);
    let golden =
        golden.replace("localhost:1", &registry.host()).replace(&format!("sha256:{}", "1".repeat(64)), &digest);
    let name = format!("{}/team/base:1", registry.host());
    let project = on_base(&name);
    project.write("podwright.lock", &golden).run("build --locked").ok();
    assert_eq!(project.summary("lock").0["bases"][name], digest);
    assert_eq!(project.read("podwright.lock"), golden);
}

#[test]
fn a_damaged_or_newer_lock_is_refused() {
    let project = on_base("scratch");
    let cases = [
        ("<<<<<<< HEAD", "restore it"),
        (r#"{"version": 1, "bases": {"a": "sha256:12"}}"#, "restore it"),
        (r#"{"version": 2, "other": []}"#, "upgrade Podwright"),
    ];
    for (text, remedy) in cases {
        for line in ["build", "lock --update"] {
            project.write("podwright.lock", text).run(line).exits(2).says("podwright.lock").says(remedy);
        }
    }
}

#[test]
fn a_local_rerun_has_the_old_files_and_builds_nothing() {
    let project = on_base("scratch");
    let run = project.summary("run").run("job");
    project.write("app/text", "new text\n").summary("run");
    let output = project.run(&format!("rerun {run} --json")).ok();
    assert_eq!(output.log("job/main-0"), ["old text"]);
    assert_ne!(output.summary().run("job"), run);
    assert!(output.summary().stages("build").is_empty());
}

#[test]
#[ignore = "needs the test cluster"]
fn rerun_launches_the_old_digests_after_the_tag_and_the_sources_change() {
    let cluster = on_base("scratch").on_cluster();
    let tag = format!("{}-base:1", cluster.env["PODWRIGHT_REGISTRY"]);
    let move_tag = |marker: &str| {
        let from = format!("{}/base/busybox:1", suite_setting("REGISTRY"));
        shell(cluster.tool("crane").args(["mutate", &from, "--env", &format!("MARKER={marker}"), "--tag", &tag]));
    };
    cluster.replace("podwright.yaml", "scratch", &tag).replace(
        "podwright.yaml",
        "[cat, text]",
        "echo $MARKER $(cat text)",
    );
    move_tag("old");
    cluster.run("lock").ok();
    let first = cluster.summary("run");

    move_tag("new");
    cluster.write("app/text", "new text");
    assert_eq!(cluster.run("run --locked").ok().log("job/main-0"), ["old new text"]);

    let mut elsewhere = Project::empty();
    elsewhere.env.extend(cluster.env.clone().into_iter().filter(|(name, _)| name != "HOME"));
    let output = elsewhere.run(&format!("rerun {} --json", first.run("job"))).ok();
    assert_eq!(output.log("job/main-0"), ["old old text"]);
    assert_eq!(output.summary().images("job"), first.images("job"));
    assert_ne!(output.summary().run("job"), first.run("job"));
}
