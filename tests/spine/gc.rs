//! `gc` beside live workflows, with output folders, and on a full disk.

use std::path::Path;

use serde_json::json;

use crate::harness::{PROGRAM, Project, Running};
use crate::{WAIT_FOR_GO, go, live_runs, script_job};

const PREPARE: &str = "prepare: {roles: [{name: r, image: scratch, command: 'echo data >$PODWRIGHT_OUTPUT/file'}]}";

#[test]
fn what_a_live_run_builds_on_stays() {
    let project = Project::new(&format!(
        "version: 1\nname: test\njobs:\n  {PREPARE}
  train: {{needs: [prepare], roles: [{{name: r, image: scratch, command: '{WAIT_FOR_GO}; cat ${{{{ jobs.prepare.output }}}}/file'}}]}}"
    ));
    let train = project.summary("run --detach").run("train");
    project.run("gc --all --outputs").ok().says("kept 1 finished run that live workflows need");
    assert_eq!(project.summary("run --detach").run("train"), train);
    assert_eq!(live_runs(&project), std::slice::from_ref(&train));
    go(&project);
    project.run(&format!("wait {train}")).ok();
    project.run("gc --all").ok().says("removed 2 finished runs");
}

#[test]
fn what_a_job_that_is_not_launched_yet_needs_stays() {
    let project = Project::new(&format!(
        "version: 1\nname: test\nworkspaces: {{code: {{path: code}}}}\njobs:\n  {PREPARE}
  slow: {{needs: [prepare], roles: [{{name: r, image: scratch, command: 'echo up; {WAIT_FOR_GO}'}}]}}
  beside: {{roles: [{{name: r, image: scratch, command: 'echo more >$PODWRIGHT_OUTPUT/file'}}]}}
  train:
    needs: [slow, beside]
    roles: [{{name: r, image: scratch, workspaces: [code], command: [cat, file, '${{{{ jobs.beside.output }}}}/file']}}]"
    ));
    project.write("code/file", "code\n").summary("run beside");
    let mut running = project.spawn("run");
    running.wait_for("] up");
    assert_eq!(project.summary("gc --all --outputs").0["removedRuns"], json!([]));
    go(&project);
    assert_eq!(running.finish().ok().log("train/r-0"), ["code", "more"]);
}

#[test]
fn the_run_that_a_live_run_resumed_stays() {
    let project = script_job("", 1, &format!("[ $1 = 0 ] && exit 1; {WAIT_FOR_GO}"));
    let failed = project.run("run --json").exits(1).summary().run("job");
    let resume = format!("run --detach --resume {failed} --set tag=1");
    let live = project.summary(&resume).run("job");
    project.run("gc --all").ok();
    assert_eq!(project.summary(&resume).run("job"), live);
    go(&project);
    project.run(&format!("wait {live}")).ok();
}

#[test]
fn a_unit_with_two_readings_is_given_the_one_that_loses_nothing() {
    let project = script_job("", 1, "echo weights >$PODWRIGHT_OUTPUT/checkpoint");
    project.run("run").ok();
    project.run("gc --max-size 500m").ok().says("removed 0 finished runs");
    project.run("gc --older-than 0.001M --outputs").ok().says("as months").says("removed 0 finished runs");
    project.run("gc --max-size 20 --dry-run").ok().says("is 20 bytes").says("would keep 1 output folder");
    project.run("gc --older-than 0m").ok().never_says("warning").says("removed 1 finished run");
}

#[test]
fn output_folders_are_named_before_and_when_they_are_removed() {
    let project = script_job("", 1, "echo weights >$PODWRIGHT_OUTPUT/checkpoint");
    let folder = project.summary("run").0["jobs"]["job"]["output"].as_str().unwrap().to_owned();
    let dry_run = project.run("gc --all --outputs --dry-run --json").ok();
    assert_eq!(dry_run.summary().0["removedOutputs"], json!([folder]));
    dry_run.says(&format!("would remove the output folder {folder}"));
    project.run("gc --all").ok().says("kept 1 output folder");
    assert!(Path::new(&folder).join("checkpoint").exists());
    project.run("gc --outputs").ok().says(&format!("removed the output folder {folder}"));
    assert!(!Path::new(&folder).exists());
    assert_eq!(project.state().join("files").read_dir().unwrap().count(), 0);
}

/// Rank 0 fills the disk and goes on trying, so that no byte that is freed stays free.
fn on_a_disk_that_a_rank_fills(commands: &str) -> crate::harness::Output {
    let mut project = script_job(
        "restarts: 1,",
        2,
        "echo $$ >$HOME/pid$PODWRIGHT_RANK
        [ $PODWRIGHT_RANK = 1 ] && { until [ -e $HOME/fail ]; do sleep 0.02; done; exit 7; }
        until [ -e $HOME/pid1 ]; do sleep 0.02; done
        while :; do cat /dev/zero >>$PODWRIGHT_OUTPUT/big 2>/dev/null; touch $HOME/full; sleep 0.01; done",
    );
    let disk = project.outside("disk");
    std::fs::create_dir(&disk).unwrap();
    project.set("XDG_STATE_HOME", disk.display());
    let script = format!(
        r#"mount -t tmpfs -o size=2m none $XDG_STATE_HOME || exit 9
        "$0" run --detach
        run=$(ls $XDG_STATE_HOME/podwright/runs)
        until [ -e $HOME/full ]; do sleep 0.02; done
        {commands}
        for rank in 0 1; do kill -0 $(cat $HOME/pid$rank) 2>/dev/null && exit 8; done
        "$0" status $run && "$0" gc --all --outputs && head -c 1800000 /dev/zero >$XDG_STATE_HOME/room"#
    );
    Running::start(project.tool("unshare").args(["-rm", "sh", "-c", &script, PROGRAM])).finish()
}

#[test]
#[ignore = "needs root or user namespaces, to mount a tmpfs"]
fn on_a_full_disk_a_gang_is_cancelled_and_gc_frees_the_disk() {
    on_a_disk_that_a_rank_fills(r#""$0" cancel $run"#).ok().says("is cancelled");
}

#[test]
#[ignore = "needs root or user namespaces, to mount a tmpfs"]
fn on_a_full_disk_a_failure_stops_the_gang_and_is_recorded() {
    let output = on_a_disk_that_a_rank_fills(r#"touch $HOME/fail; "$0" wait $run"#).ok();
    output.says("attempt 1: rank 1 (rank-1) exited with code 7").says("No space left");
}
