//! How a local gang ends: failures, restarts, limits and interrupts.

use serde_json::json;

use crate::harness::Project;
use crate::{is_alive, script_job};

/// Holds each rank until all of this attempt have come this far.
const BARRIER: &str = "cd $PODWRIGHT_OUTPUT; touch $PODWRIGHT_ATTEMPT-$PODWRIGHT_RANK
    until [ $(ls | grep -c ^$PODWRIGHT_ATTEMPT-) = $PODWRIGHT_SIZE ]; do sleep 0.02; done";

#[test]
fn the_first_failure_stops_the_gang_and_is_named() {
    let project = script_job(
        "",
        3,
        &format!("echo $$; {BARRIER}; if [ $PODWRIGHT_RANK = 1 ]; then echo boom; exit 7; fi; sleep 600"),
    );
    let output = project.run("run --json").exits(1).says("rank 1 (rank-1) exited with code 7").says("  | boom");
    assert!(!is_alive(output.log("job/rank-2")[0]));
    let summary = output.summary();
    assert_eq!((&summary.0["jobs"]["job"]["cause"]["rank"], &summary.0["status"]), (&json!(1), &json!("failed")));
    assert_eq!(
        project.run(&format!("logs {} --rank 2", summary.run("job"))).ok().stdout,
        format!("[job/rank-2] {}\n", output.log("job/rank-2")[0])
    );
}

#[test]
fn a_rank_that_ignores_sigterm_is_killed() {
    let project = script_job(
        "stopGrace: 1s,",
        2,
        &format!("trap '' TERM; {BARRIER}; [ $PODWRIGHT_RANK = 0 ] && exit 1; sleep 600"),
    );
    assert_eq!(project.run("run --json").exits(1).summary().ranks("job", "exitCode"), [1, 137]);
}

#[test]
fn the_whole_gang_restarts_with_its_output_kept() {
    let script = format!(
        "echo attempt $PODWRIGHT_ATTEMPT sees $(ls $PODWRIGHT_OUTPUT | grep ^1-1); {BARRIER}; [ $PODWRIGHT_ATTEMPT$PODWRIGHT_RANK != 11 ]"
    );
    let project = script_job("restarts: 2,", 2, &script);
    let summary =
        project.run("run --json").ok().says("restarting the gang").says("[job/rank-0] attempt 2 sees 1-1").summary();
    assert_eq!(summary.0["jobs"]["job"]["attempts"], 2);
    project
        .run(&format!("logs {} --attempt 1 --role rank", summary.run("job")))
        .ok()
        .says("attempt 1")
        .never_says("attempt 2");
}

#[test]
fn restarts_are_bounded() {
    assert_eq!(
        script_job("restarts: 2,", 1, "exit 3").run("run --json").exits(1).summary().0["jobs"]["job"]["attempts"],
        3
    );
}

#[test]
fn a_timeout_ends_the_run_without_a_restart() {
    let output = script_job("timeout: 1s, restarts: 3,", 1, "trap 'exit 0' TERM; sleep 600 & wait").run("run --json");
    assert_eq!(output.exits(1).says("ran past the timeout of 1s").summary().0["jobs"]["job"]["attempts"], 1);
}

fn with_helper(helper: &str, main: &str) -> Project {
    let roles = json!([{"name": "helper", "helper": true, "command": helper}, {"name": "main", "command": main}]);
    Project::new(
        &json!({"version": 1, "name": "t", "jobs": {"job": {"defaults": {"image": "scratch"}, "roles": roles}}})
            .to_string(),
    )
}

#[test]
fn a_helper_is_stopped_after_success_and_its_failure_counts() {
    let output = with_helper(&format!("echo $$; {BARRIER}; sleep 600"), BARRIER).run("run").ok();
    assert!(!is_alive(output.log("job/helper-0")[0]));
    with_helper("exit 4", "sleep 600").run("run").exits(1).says("rank 1 (helper-0) exited with code 4");
}

#[test]
fn a_missing_program_is_named() {
    let project = Project::new(
        "{version: 1, name: t, jobs: {j: {restarts: 5, roles: [{name: r, image: scratch, command: [no-such]}]}}}",
    );
    project.run("run").exits(1).says("cannot start: there is no program \"no-such\"").never_says("restarting");
}

#[test]
fn an_interrupt_cancels_the_run() {
    for signal in ["INT", "TERM"] {
        let project = script_job("", 1, "sleep 600 & echo $!; echo up; wait");
        let output = project.spawn("run --json").wait_for("] up").signal(signal).finish().exits(130);
        assert!(!is_alive(output.log("job/rank-0")[0]));
        assert_eq!(
            (&output.summary().0["status"], &output.summary().0["jobs"]["job"]["state"]),
            (&json!("cancelled"), &json!("cancelled"))
        );
    }
}

#[test]
fn a_rank_whose_keeper_is_killed_fails_and_leaves_nothing() {
    let project = script_job("", 1, "echo $$ >$HOME/pid; kill -KILL $PPID; sleep 600");
    project.run("run").exits(1).says("the Podwright process that watched it was killed");
    let pid = std::fs::read_to_string(project.outside("home/pid")).unwrap();
    crate::harness::eventually("the rank's end", || (!is_alive(pid.trim())).then_some(()));
}
