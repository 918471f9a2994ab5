//! The container backend, on a real Podman.

use crate::base;
use crate::harness::{AWKWARD_TEXT_JOB, Project, assert_awkward_text_arrived, shell, suite_setting};

pub(crate) fn in_containers(mut project: Project) -> Project {
    // Podman's default limits on files and processes may be above what this machine lets it set.
    let configuration =
        project.write("../containers.conf", "[containers]\ndefault_ulimits = []\n").outside("containers.conf");
    project.set("CONTAINERS_CONF", configuration.display()).set("PODWRIGHT_BACKEND", "container");
    project.write(
        "podwright.yaml",
        project.read("podwright.yaml").replace("{bases}", &format!("{}/base", suite_setting("REGISTRY"))),
    );
    project
}

#[track_caller]
fn assert_nothing_left(project: &Project, run: &str) {
    for listing in [&["ps", "--all"][..], &["network", "ls"]] {
        assert_eq!(
            shell(
                project
                    .tool("podman")
                    .args(listing)
                    .args(["--quiet", &format!("--filter=label=podwright.io/run={run}")])
            ),
            ""
        );
    }
}

#[test]
#[ignore = "needs Podman"]
fn ranks_reach_each_other_with_no_registry() {
    let project = in_containers(Project::example("quickstart"));
    let summary = project.run("run --json").ok().says("2 workers counted 23 words").summary();
    assert_eq!(summary.stages("push").len(), 0);
    assert_nothing_left(&project, &summary.run("count"));
    project.run("gc --all").ok();
    assert!(!project.tool("podman").args(["image", "exists", &summary.images("count")[0]]).status().unwrap().success());
}

#[test]
#[ignore = "needs Podman and the test registry"]
fn an_edit_loads_only_the_changed_layers_and_limits_apply() {
    let project = in_containers(Project::new(
        "{version: 1, name: edit, workspaces: {w: {path: w}}, jobs: {job: {roles: [{name: rank, image: '{bases}/busybox:1', workspaces: [w],
          resources: {memory: 64Mi, cpu: 500m}, command: 'cat file; cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes; touch $PODWRIGHT_OUTPUT/made'}]}}}",
    ));
    project.write("w/file", format!("first {}\n", fastrand::u64(..))).run("run").ok().says("] 67108864");
    let output = project.write("w/file", format!("second {}\n", fastrand::u64(..))).run("run -v --json").ok();
    let summary = output.says("] second").says("loading 1 of 2 layers").never_says("loading 2 of 2").summary();
    assert!(std::path::Path::new(summary.0["jobs"]["job"]["output"].as_str().unwrap()).join("made").exists());
    project.run("gc --all").ok();
}

#[test]
#[ignore = "needs Podman and the test registry"]
fn text_reaches_the_process_as_typed() {
    assert_awkward_text_arrived(&in_containers(Project::new(AWKWARD_TEXT_JOB)).run("run").ok());
}

#[test]
#[ignore = "needs Podman and the test registry"]
fn an_interrupt_leaves_nothing_behind() {
    let project = in_containers(Project::new(
        "{version: 1, name: idle, jobs: {job: {roles: [{name: rank, replicas: 2, image: '{bases}/busybox:1', command: 'echo up; sleep 600'}]}}}",
    ));
    let output =
        project.spawn("run --json").wait_for("rank-0] up").wait_for("rank-1] up").signal("INT").finish().exits(130);
    assert_nothing_left(&project, &output.summary().run("job"));
}

#[test]
#[ignore = "slow; needs Podman and the test registry"]
fn slow_mpi_runs_in_containers() {
    in_containers(Project::example("mpi"))
        .run(&format!("run --set base={}", base("mpi")))
        .ok()
        .says("sum 150 from 5 processes on 3 hosts");
}
