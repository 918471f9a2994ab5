//! `gc` trims the cache and removes finished runs, and harms nothing that is in use.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{Project, eventually, shell};
use crate::images::noise;
use crate::workspace::{printed, workflow};

fn copying() -> Project {
    let project = Project::new(&workflow("script: {command: [cp, text, made], outputs: [made]}", "[wc, -c, made]"));
    project.write("app/text", "one");
    project
}

fn cache_size(project: &Project) -> usize {
    shell(project.tool("find").arg(project.cache()).args(["-type", "f", "-size", "+1", "-exec", "cat", "{}", "+"]))
        .len()
}

fn age_the_cache(project: &Project) {
    shell(project.tool("find").arg(project.cache()).args(["-exec", "touch", "-h", "-t", "200102030405", "{}", "+"]));
}

fn removed_runs(project: &Project, flags: &str) -> Value {
    project.summary(&format!("gc {flags}")).0["removedRuns"].clone()
}

#[test]
fn what_was_not_used_for_long_goes_and_what_was_stays() {
    let project = copying();
    project.summary("build");
    project.write("app/text", "two").summary("build");
    project.summary("gc");
    age_the_cache(&project);
    assert_eq!(project.summary("build").results("build"), ["cached"]);
    project.summary("gc --older-than 7d");
    assert_eq!(project.summary("build").results("build"), ["cached"]);
    assert_eq!(project.write("app/text", "one").summary("build").results("build"), ["ran"]);
}

#[test]
fn the_cache_is_trimmed_to_a_size_and_a_dry_run_only_counts() {
    let project = copying();
    let first = project.write("app/text", noise(200_000)).summary("build");
    let before = cache_size(&project);
    assert!(project.summary("gc --max-size 100Ki --dry-run").0["removedBytes"].as_u64().unwrap() > 200_000);
    assert_eq!(cache_size(&project), before);
    project.summary("gc --max-size 100Ki");
    assert!(cache_size(&project) <= 100 << 10);
    assert_eq!(project.summary("build").digests("job"), first.digests("job"));
}

#[test]
fn local_runs_go_by_age_or_by_size_the_oldest_first() {
    let project = copying();
    project.replace("podwright.yaml", "[wc, -c, made]", "[cat, made]").write("app/text", noise(60_000));
    let runs = [(); 3].map(|()| project.summary("run --rerun").run("job"));
    assert_eq!(removed_runs(&project, "--older-than 1h"), json!([]));
    assert_eq!(removed_runs(&project, "--max-size 1 --dry-run"), json!(runs));
    let by_size = removed_runs(&project, "--max-size 150Ki");
    assert!(by_size[0] == runs[0] && !by_size.as_array().unwrap().contains(&json!(runs[2])), "{by_size}");
    project.run("status").ok().never_says(&runs[0]).says(&runs[2]);
    eventually("a run's ageing", || {
        removed_runs(&project, "--older-than 1s").to_string().contains(&runs[2]).then_some(())
    });
    project.run("status").ok().never_says(&runs[2]);
}

#[test]
fn a_running_build_and_a_live_run_are_not_harmed() {
    let wait = |gate: &str| format!("touch $GATES/at-{gate}; until test -e $GATES/{gate}; do sleep 0.02; done");
    let script = format!("script: {{command: '{}; cp text made', outputs: [made]}}, passEnv: [GATES]", wait("build"));
    let mut project = Project::new(&workflow(&script, &format!("'{}; cat made'", wait("run"))));
    let gates = project.outside("gates");
    fs::create_dir(&gates).unwrap();
    project.write("podwright.yaml", project.read("podwright.yaml") + &format!("        env: {{GATES: {gates:?}}}\n"));
    project.set("GATES", gates.display()).write("app/text", "whole\n");
    let mut running = project.spawn("run --oci-layout images");
    for gate in ["build", "run"] {
        eventually(gate, || gates.join(format!("at-{gate}")).exists().then_some(()));
        assert_eq!(removed_runs(&project, "--all"), json!([]));
        fs::write(gates.join(gate), "").unwrap();
    }
    assert_eq!(running.finish().ok().log("job/main-0"), ["whole"]);
    project.summary("gc --all");
    assert_eq!(printed(&project), "whole");
}

#[test]
#[ignore = "needs the test cluster"]
fn finished_runs_leave_the_cluster_and_live_ones_stay() {
    let project = copying();
    project.replace("podwright.yaml", "scratch", "\"{bases}/busybox:1\"");
    let cluster = project.on_cluster();
    let finished = cluster.summary("run").run("job");
    cluster.replace("podwright.yaml", "[wc, -c, made]", "'trap exit TERM; echo started; sleep 600 & wait'");
    let mut live = cluster.spawn("run");
    live.wait_for("] started");
    assert_eq!(removed_runs(&cluster, "--older-than 1h"), json!([]));
    assert_eq!(removed_runs(&cluster, "--older-than 1s"), json!([finished]));
    let objects = || cluster.kubectl("get pods,services,configmaps -o name");
    eventually("the removal of the run's objects", || (!objects().contains(&finished)).then_some(()));
    assert_eq!(cluster.objects("pods")[0]["status"]["phase"], "Running");
    live.signal("INT").finish().exits(130);
}
