//! What local ranks get, and when a launch is cached.

use serde_json::{Value, json};

use crate::harness::{AWKWARD_TEXT_JOB, Project, assert_awkward_text_arrived};
use crate::{is_alive, script_job};

#[test]
fn each_rank_gets_its_variables_and_a_copy_of_its_own() {
    let script = "echo $PODWRIGHT_ROLE $PODWRIGHT_INDEX $PODWRIGHT_RANK $PODWRIGHT_SIZE $PODWRIGHT_ATTEMPT $PODWRIGHT_LEADER
        cat $PODWRIGHT_HOSTS; echo $PODWRIGHT_RANK >>note; cat note; echo $PODWRIGHT_RUN >$PODWRIGHT_OUTPUT/$PODWRIGHT_RANK";
    let project = script_job("", 2, script);
    let output = project.run("run --json").ok().says("base images are not used");
    assert_eq!(output.log("job/rank-1"), ["rank 1 1 2 1 127.0.0.1", "0 rank 127.0.0.1", "1 rank 127.0.0.1", "1"]);
    let summary = output.summary();
    let written =
        std::fs::read_to_string(format!("{}/0", summary.0["jobs"]["job"]["output"].as_str().unwrap())).unwrap();
    assert_eq!(written.trim(), summary.run("job"));
    assert_eq!(summary.ranks("job", "exitCode"), [0, 0]);
    assert!(!project.path("code/note").exists());
}

#[test]
fn text_reaches_the_process_as_typed() {
    assert_awkward_text_arrived(&Project::new(&AWKWARD_TEXT_JOB.replace("{bases}", "unused")).run("run").ok());
}

#[test]
fn a_launch_is_cached_until_something_that_it_depends_on_changes() {
    let project = script_job("", 1, "true");
    let first = project.summary("run").run("job");
    let again = project.summary("run");
    assert_eq!((again.results("launch"), again.run("job")), (vec!["cached"], first.clone()));
    assert_eq!(project.summary("run --rerun").run("job"), format!("{}2", first.strip_suffix('1').unwrap()));
    assert_eq!(project.summary("run --set tag=1").reason("launch:job"), "rank-0's command changed");
    project.write("code/main.sh", "true # edited");
    assert_eq!(project.summary("run --set tag=1").reason("launch:job"), "rank-0's files changed");
}

#[test]
fn a_failed_or_uncached_job_is_launched_again() {
    let failing = script_job("", 1, "exit 1");
    failing.run("run").exits(1);
    assert_eq!(failing.run("run --json").exits(1).summary().run("job").rsplit('-').next(), Some("2"));
    let uncached = script_job("cache: false,", 1, "true");
    uncached.summary("run");
    assert_eq!(uncached.summary("run").reason("launch:job"), "`cache: false`");
}

#[test]
fn outputs_are_handed_along_needs() {
    let project = Project::new(
        "version: 1\nname: test\njobs:
  use: {needs: [make], roles: [{name: r, image: scratch, command: [cat, '${{ jobs.make.output }}/made']}]}
  make: {roles: [{name: r, image: scratch, command: 'echo $PODWRIGHT_RUN >${{ output }}/made'}]}
  other: {roles: [{name: r, image: scratch, command: 'false'}]}",
    );
    let output = project.run("run use --json").ok();
    assert_eq!(output.log("use/r-0"), [output.summary().run("make")]);
    assert_eq!(project.summary("run use --rerun").ran(), ["launch:use"]);
    project.summary("run make --rerun");
    assert_eq!(project.summary("run use").reason("launch:use"), "the run of job make changed");
}

#[test]
fn gpus_become_distinct_devices() {
    let mut project = script_job("defaults: {resources: {gpu: 2}},", 2, "echo $CUDA_VISIBLE_DEVICES");
    let output = project.set("CUDA_VISIBLE_DEVICES", "4,5,6,7").run("run").ok();
    assert_eq!([output.log("job/rank-0"), output.log("job/rank-1")], [["4,5"], ["6,7"]]);
    project.set("CUDA_VISIBLE_DEVICES", "0,1").run("run --rerun").exits(2).says("asks for 4 GPUs, and 2 can be used");
}

#[test]
fn no_process_outlives_the_run() {
    let project = script_job("", 1, "sleep 600 & echo $!; setsid env -i sleep 600 & echo $!");
    let output = project.run("run").ok();
    let children = output.log("job/rank-0");
    assert!(children.len() == 2 && !children.iter().any(|pid| is_alive(pid)), "{children:?}");
}

fn variables(framework: &str, roles: &str, names: &str) -> crate::harness::Output {
    let command = format!(
        "echo {names}; touch $PODWRIGHT_OUTPUT/$PODWRIGHT_RANK; until [ $(ls $PODWRIGHT_OUTPUT | wc -l) = $PODWRIGHT_SIZE ]; do sleep 0.02; done"
    );
    let job = format!(
        "{{framework: {framework}, defaults: {{image: scratch, command: {}}}, roles: {roles}}}",
        json!(command)
    );
    Project::new(&format!("{{version: 1, name: t, jobs: {{j: {job}}}}}")).run("run").ok()
}

#[test]
fn torch_counts_processes_and_leaves_helpers_out() {
    let roles = "[{name: h, helper: true}, {name: a}, {name: b, replicas: 2, processes: 2, overrides: [{index: 1, env: {RANK: own}}]}]";
    let output =
        variables("torch", roles, "$PODWRIGHT_RANK: $RANK $WORLD_SIZE $PET_NNODES $PET_NODE_RANK $PET_NPROC_PER_NODE");
    let logs = ["j/a-0", "j/b-0", "j/b-1", "j/h-0"].map(|rank| output.log(rank)[0]);
    assert_eq!(logs, ["0: 0 5 3 0 1", "1: 1 5 3 1 2", "2: own 5 3 2 2", "3:"]);
}

#[test]
fn tensorflow_tasks_each_have_a_port() {
    let output = variables(
        "tensorflow",
        "[{name: ps, helper: true}, {name: chief}, {name: worker, replicas: 2}]",
        "\"$TF_CONFIG\"",
    );
    let config: Value = serde_json::from_str(output.log("j/worker-1")[0]).unwrap();
    assert_eq!(config["task"], json!({"type": "worker", "index": 1}));
    let addresses = config["cluster"].as_object().unwrap().values().flat_map(|task| task.as_array().unwrap());
    assert_eq!(addresses.map(Value::to_string).collect::<std::collections::HashSet<_>>().len(), 4);
}

#[test]
fn rerun_uses_the_recorded_files() {
    let project = script_job("", 1, "echo old");
    let run = project.summary("run").run("job");
    project.write("code/main.sh", "echo new").run(&format!("rerun {run}")).ok().says("[job/rank-0] old");
}

#[test]
fn a_record_of_version_1_opens() {
    let project = Project::empty();
    let folder = project.state().join("runs/old-train-0123abcd-1");
    std::fs::create_dir_all(&folder).unwrap();
    let record: Value = serde_json::from_str(include_str!("record-v1.json")).unwrap();
    ["run", "status"]
        .iter()
        .for_each(|part| std::fs::write(folder.join(format!("{part}.json")), record[part].to_string()).unwrap());
    project
        .run("status old-train-0123abcd-1")
        .ok()
        .says("rank 0 (worker-0) on n1 exited with code 7")
        .says("commit: abc (dirty)");

    std::fs::write(folder.join("run.json"), r#"{"version": 3}"#).unwrap();
    project.run("status old-train-0123abcd-1").exits(1).says("upgrade Podwright");
}

#[test]
fn the_images_entrypoint_is_said_not_to_apply() {
    let output = script_job("defaults: {entrypoint: image},", 1, "echo ran").run("run").ok();
    output.says("the local backend does not apply `entrypoint: image`").says("] ran");
}

#[test]
#[ignore = "slow; needs Linux"]
fn slow_200_idle_ranks_use_little_cpu() {
    let project = script_job("", 200, "echo $PPID >>$HOME/keepers; exec sleep 600");
    let mut running = project.spawn("run");
    let mut processes = crate::harness::eventually("every rank's start", || {
        let keepers = std::fs::read_to_string(project.outside("home/keepers")).ok()?;
        (keepers.lines().count() == 200).then(|| keepers.lines().map(str::to_owned).collect::<Vec<_>>())
    });
    let stat_field = |pid: &str, number: usize| -> u64 {
        let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
        stat.split(' ').nth(number - 1).unwrap().parse().unwrap()
    };
    let command = stat_field(&processes[0], 4);
    processes.push(command.to_string());
    // User and system time, in hundredths of a second.
    let cpu_time = || processes.iter().map(|pid| stat_field(pid, 14) + stat_field(pid, 15)).sum::<u64>();
    let before = cpu_time();
    std::thread::sleep(std::time::Duration::from_secs(10));
    let percent = (cpu_time() - before) / 10;
    running.signal("INT").finish().exits(130);
    println!("{percent}% of a core");
    assert!(percent < 25, "{percent}% of a core");
}
