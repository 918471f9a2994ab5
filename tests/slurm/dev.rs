//! `dev`, which keeps its allocation.

use serde_json::json;

use crate::disruptions::Restore;
use crate::harness::dev::{self, Dev};
use crate::harness::reach::{Tmux, exec};
use crate::harness::{PROGRAM, Running};
use crate::site::{OnSlurm, control, login};

const SAY: &str = "echo \"says $(cat word) in $PODWRIGHT_ATTEMPT\"; exec sleep 600";

fn site(script: &str) -> OnSlurm {
    OnSlurm::of(dev::project("{bases}/busybox:1", json!({}), script))
}

fn check_loop(site: &OnSlurm) {
    let mut dev = dev::check_loop(site);
    // Five attempts were in the first. New `resources` took the second.
    assert_eq!(site.jobs("all").len(), 2);
    site.run("download job --code --to ran").ok();
    assert_eq!((site.read("ran/ws/code/word").as_str(), site.path("ran").read_dir().unwrap().count()), ("three", 1));
    dev.interrupt();
    site.assert_no_job_is_left();
}

#[test]
#[ignore = "needs the test Slurm"]
fn slow_edits_restart_the_gang_in_its_allocation() {
    check_loop(&site(dev::STUBBORN));
}

#[test]
#[ignore = "needs the test Slurm"]
fn so_they_do_without_images() {
    check_loop(&site(dev::STUBBORN).without_images());
}

#[test]
#[ignore = "needs the test Slurm"]
fn slow_after_random_edits_cuts_and_kills_each_rank_has_what_a_cold_build_has() {
    let site = site(dev::PRINT_TREE);
    dev::check_random_edits(&site, 20, |rank, agent| {
        _ = exec(&site, &format!("--rank {rank}"), &format!("kill -9 {agent}"))
    });
    assert_eq!(site.jobs("all").len(), 1);
}

#[test]
#[ignore = "needs the test Slurm"]
fn slow_a_killed_dev_is_taken_up_in_the_same_job_which_ends_once_it_is_idle() {
    let site = site(SAY).without_images();
    site.write("code/word", "one");
    let mut first = Dev::start(&site, "--idle 15s");
    first.wait_for_both("says one in 1");
    assert_eq!(site.reaching_steps(), 1, "the ranks share a node");
    first.running.signal("KILL").finish();

    site.write("code/word", "two");
    let mut second = Dev::start(&site, "--idle 15s");
    second.wait_for("taking up the ranks").wait_for_both("says two in 2").running.signal("KILL").finish();
    site.assert_no_job_is_left();
    assert_eq!((site.status()["state"].as_str(), site.jobs("all").len()), (Some("cancelled"), 1));
}

#[test]
#[ignore = "needs the test Slurm"]
fn slow_edits_made_during_a_cut_of_ssh_or_a_requeue_arrive() {
    let site = site(SAY).without_images();
    site.write("code/word", "one");
    let mut dev = Dev::start(&site, "");
    dev.wait_for_both("says one");

    let restore = Restore("start-login".to_owned());
    control("stop-login");
    site.write("code/word", "two");
    dev.wait_for("/ws/code/word changed");
    drop(restore);
    dev.wait_for_both("says two");

    let jobs = site.jobs("running");
    login(&format!("scontrol requeue {}", jobs[0]));
    dev.wait_for("is being replaced");
    site.write("code/word", "three");
    dev.wait_for_both("says three");
    assert_eq!(site.jobs("all"), jobs);
    dev.interrupt();
    site.assert_no_job_is_left();
}

#[test]
#[ignore = "needs the test Slurm"]
fn slow_a_node_that_loses_power_moves_the_gang_and_ends_a_command_there() {
    let site = site(SAY).without_images();
    site.edit(|workflow| workflow["jobs"]["job"]["spread"] = json!(true)).write("code/word", "one");
    let mut dev = Dev::start(&site, "");
    dev.wait_for_both("says one");
    let node = exec(&site, "--rank 1", "hostname").ok().stdout.trim().replace("node", "");
    let mut command = Running::start(site.command("exec job --rank 1 -- sh -c").arg("echo asleep; sleep 600"));
    command.wait_for("asleep");

    let _restore = Restore(format!("start-node {node}"));
    control(&format!("stop-node {node}"));
    site.write("code/word", "two");
    command.finish().exits(1).says(&format!("the connection to node{node} was cut"));
    dev.wait_for_both("says two");
    assert_eq!(site.jobs("all").len(), 1);
    dev.interrupt();
}

#[test]
#[ignore = "needs the test Slurm and tmux"]
fn slow_a_rank_in_apptainer_gets_the_terminal() {
    let site = site("[ $PODWRIGHT_RANK = 0 ] || { [ -t 0 ] && printf 'name? '; read name; echo hello $name; }");
    let tmux = Tmux(&site);
    let script = "trap : INT; \"$0\" dev --stdin 1; echo code $?; sleep 600";
    tmux.run(&["new-session", "-d", "-x", "120", "-y", "60", "sh", "-c", script, PROGRAM]);
    tmux.wait_for("name?");
    tmux.run(&["send-keys", "world", "Enter"]);
    tmux.wait_for("hello world\nattempt 1 succeeded");
    tmux.run(&["send-keys", "C-c"]);
    tmux.wait_for("code 130");
    site.assert_no_job_is_left();
}
