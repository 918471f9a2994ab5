//! Local runs that outlive, or are shared between, commands.

use crate::harness::{Project, eventually, shell};
use crate::{WAIT_FOR_GO, go, script_job};

fn waiting(then: &str) -> Project {
    script_job("", 2, &format!("echo up $1; {WAIT_FOR_GO}; {then}"))
}

fn state(project: &Project, run: &str) -> String {
    project.summary(&format!("status {run}")).0["status"].as_str().unwrap().to_owned()
}

#[test]
fn a_detached_run_can_be_followed_and_waited_for() {
    let project = waiting("echo done");
    let run = project.summary("run --detach").run("job");
    let mut logs = project.spawn(&format!("logs {run} --follow --rank 1"));
    logs.wait_for("[job/rank-1] up");
    project.run("status").ok().says(&run);
    go(&project);
    assert_eq!(logs.finish().ok().stdout, "[job/rank-1] up 0\n[job/rank-1] done\n");
    assert_eq!(project.summary(&format!("wait {run}")).ranks("job", "exitCode"), [0, 0]);
}

#[test]
fn a_run_can_be_cancelled() {
    let project = waiting("");
    let run = project.summary("run --detach").run("job");
    project.run(&format!("cancel {run}")).ok();
    assert_eq!(state(&project, &run), "cancelled");
    project.run(&format!("wait {run}")).exits(1);
    project.run("wait ../no-such").exits(2).says("there is no run");
}

#[test]
fn after_kill_9_the_same_command_attaches() {
    let project = waiting("echo done");
    project.spawn("run").wait_for("[job/rank-0] up").signal("KILL").finish();
    let mut again = project.spawn("run --json");
    again.wait_for("attaching to");
    go(&project);
    let output = again.finish().ok();
    assert_eq!(output.log("job/rank-0"), ["up 0", "done"]);
    assert!(output.summary().run("job").ends_with("-1"));
}

#[test]
fn a_failure_stops_a_gang_whose_command_was_killed() {
    let project = waiting("[ $PODWRIGHT_RANK = 0 ] && exit 7; sleep 600");
    project.spawn("run").wait_for("[job/rank-0] up").wait_for("[job/rank-1] up").signal("KILL").finish();
    go(&project);
    eventually("the run's failure", || (project.summary("status").0["runs"][0]["state"] == "failed").then_some(()));
}

#[test]
fn an_interrupt_only_detaches_from_a_run_that_was_joined() {
    let project = waiting("");
    let run = project.summary("run --detach").run("job");
    project.spawn("run").wait_for("] up").signal("INT").finish().exits(130).says("is still running");
    go(&project);
    project.run(&format!("wait {run}")).ok();
}

#[test]
fn replace_cancels_the_other_live_runs() {
    let project = waiting("");
    let old = project.summary("run --detach").run("job");
    let new = project.summary("run --detach --replace --set tag=1").run("job");
    assert_eq!(state(&project, &old), "cancelled");
    go(&project);
    project.run(&format!("wait {new}")).ok();
}

#[test]
fn resume_takes_over_an_output_folder() {
    let project = script_job("", 1, "ls $PODWRIGHT_OUTPUT; touch $PODWRIGHT_OUTPUT/checkpoint; exit $((1 - $1))");
    let failed = project.run("run --json").exits(1).summary().run("job");
    project.run("run --set tag=1").ok().never_says("checkpoint");
    project.run(&format!("run --set tag=1 --resume {failed}")).ok().says("[job/rank-0] checkpoint");
}

#[test]
fn commands_that_start_together_share_one_run() {
    let project = script_job("", 1, "echo launched >>$HOME/launches");
    let mut commands: Vec<_> = (0..4).map(|_| project.spawn("run --json")).collect();
    assert!(commands.iter_mut().all(|command| command.finish().ok().summary().run("job").ends_with("-1")));
    assert_eq!(std::fs::read_to_string(project.outside("home/launches")).unwrap(), "launched\n");
}

#[test]
fn a_success_is_not_reused_once_another_run_has_taken_its_output() {
    let project = script_job("", 1, "echo $1 >$PODWRIGHT_OUTPUT/result");
    let first = project.summary("run").run("job");
    project.summary(&format!("run --set tag=1 --resume {first}"));
    assert_eq!(project.summary("run --set tag=1").results("launch"), ["cached"]);
    assert_eq!(project.summary("run").results("launch"), ["ran"]);
    assert_eq!(project.summary("run").results("launch"), ["cached"]);
}

#[test]
fn gc_removes_read_only_folders_and_leaves_the_cluster_alone_beside_a_workflow_with_no_name() {
    let project = script_job("", 1, "mkdir kept && touch kept/file && chmod 555 kept");
    project.summary("run");
    project.run("gc --all").ok().says("removed 1 finished run");
    project
        .replace("podwright.yaml", "name: test\n", "")
        .run("gc --all --backend kubernetes")
        .exits(2)
        .says("`name`")
        .never_says("from the cache");
}

#[test]
fn restarts_keep_the_variables_and_gpus_of_the_launch_whoever_supervises() {
    let script = format!(
        "echo $PODWRIGHT_RANK $CUDA_VISIBLE_DEVICES $TOKEN >>$HOME/seen; echo up; {WAIT_FOR_GO}
        until [ $(wc -l <$HOME/seen) -ge $((2 * PODWRIGHT_ATTEMPT)) ]; do sleep 0.02; done; [ $PODWRIGHT_ATTEMPT = 4 ]"
    );
    for is_detached in [true, false] {
        let mut project = script_job("restarts: 3, defaults: {resources: {gpu: 1}},", 2, &script);
        project.set("CUDA_VISIBLE_DEVICES", "6,7").set("TOKEN", "launchers-secret");
        if is_detached {
            project.summary("run --detach");
        } else {
            project.spawn("run").wait_for("rank-0] up").wait_for("rank-1] up").signal("KILL").finish();
        }
        let mut attached = project.set("CUDA_VISIBLE_DEVICES", "0,1").set("TOKEN", "watchers").spawn("run");
        attached.wait_for("attaching to");
        go(&project);
        attached.finish().ok().never_says("this shell's variables");

        let seen = shell(project.tool("sort").arg("-u").arg(project.outside("home/seen")));
        assert_eq!(seen, "0 6 launchers-secret\n1 7 launchers-secret");
        let grep = project.tool("grep").args(["-r", "launchers-secret"]).arg(project.state()).status().unwrap();
        assert_eq!(grep.code(), Some(1));
    }
}
