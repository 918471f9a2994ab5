//! `plan` says what would run and why, and changes nothing.

use podwright_registry_mock::Registry;

use crate::harness::{Project, Summary, shell};
use crate::images::{base, writes};
use crate::workspace::{pushing_to, workflow};

const SCRIPT: &str = "script: {command: [cp, text, made], outputs: [made]}, env: {MODE: a}, share: true";

/// Plans, and checks that the project, the home and the cache are as they were.
#[track_caller]
pub(crate) fn plan(project: &Project, flags: &str) -> Summary {
    let listing = || {
        let files = shell(project.tool("find").args(["..", "-type", "f", "-exec", "cksum", "{}", "+"]));
        files + &shell(project.tool("ls").args(["-lRA", "--full-time", ".."]))
    };
    let before = listing();
    let summary = project.summary(&format!("plan {flags}"));
    assert_eq!(listing(), before);
    summary
}

#[test]
fn plan_names_the_file_or_the_setting_that_changed() {
    let project = Project::new(&workflow(SCRIPT, "[cat, made]"));
    let cold = plan(project.write("app/text", "one"), "");
    assert_eq!((cold.reason("build:app"), cold.results("launch")), ("first run", vec!["undecided"]));
    project.summary("run");
    let warm = plan(&project, "");
    assert_eq!([warm.results("build"), warm.results("launch")], [["cached"], ["cached"]]);

    assert_eq!(plan(&project, "--rebuild").reason("build:app"), "--rebuild");
    assert_eq!(plan(project.write("app/text", "two"), "").reason("build:app"), "text changed");
    project.run("plan").ok().says("build:app").says("text changed");
    project.write("app/text", "one").replace("podwright.yaml", "MODE: a", "MODE: b");
    assert_eq!(plan(&project, "").reason("build:app"), "variable MODE changed");
    project.replace("podwright.yaml", "MODE: b", "MODE: a").replace("podwright.yaml", "[cat,", "[ls,");
    let relaunch = plan(&project, "");
    assert_eq!(relaunch.ran(), ["launch:job"]);
    assert!(relaunch.reason("launch:job").contains("command"), "{relaunch:?}");
}

#[test]
fn plan_names_the_base_that_moved_and_writes_no_image() {
    let registry = Registry::start();
    let name = base(&registry, "base", &[("marker", "old")]);
    let project = pushing_to(&registry, Project::new(&workflow("", "[cat, text]")));
    let flags = format!("--set base={name} --oci-layout images");
    project.write("app/text", "").summary(&format!("run {flags}"));
    base(&registry, "base", &[("marker", "new")]);
    registry.clear_log();
    let summary = plan(&project, &flags);
    assert_eq!(summary.reason(&format!("resolve:{name}")), format!("the image behind {name} changed"));
    assert_eq!((summary.results("patch"), writes(&registry)), (vec!["ran"], vec![]));
}

#[test]
#[ignore = "needs the test cluster"]
fn plan_changes_nothing_in_the_registry_or_the_cluster() {
    let registry = Registry::start();
    let mut cluster = Project::new(&workflow(SCRIPT, "[cat, made]")).on_cluster();
    cluster.project.set("PODWRIGHT_REGISTRY", format!("{}/team", registry.host())).write("app/text", "one");
    assert_eq!(plan(&cluster, "").results("push"), ["undecided"]);
    assert_eq!(writes(&registry), [""; 0]);

    cluster.summary("build");
    registry.clear_log();
    let built = plan(&cluster, "");
    assert_eq!((built.results("push"), built.ran()), (vec!["cached"], vec!["launch:job"]));
    assert_eq!(plan(&cluster.on_another_machine(), "").reason("build:app"), "found in the registry");
    assert_eq!(writes(&registry), [""; 0]);
    assert_eq!(cluster.kubectl("get pods,services,configmaps -l podwright.io/run -o name"), "");
}
