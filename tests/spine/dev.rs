//! `dev` on the local backend.

use std::fs;

use serde_json::json;

use crate::harness::dev::{self, Dev, change_workflow};
use crate::harness::{Project, eventually, shell};
use crate::{is_alive, live_runs};

const SAY: &str = "echo \"says $(cat word) in $PODWRIGHT_ATTEMPT\"; echo agent $PPID; exec sleep 600";

fn saying(word: &str) -> Project {
    let project = dev::project("scratch", json!({}), SAY);
    project.write("code/word", word);
    project
}

#[test]
fn edits_restart_the_whole_gang_in_place_and_ctrl_c_frees_it() {
    let project = dev::project("scratch", json!({}), dev::STUBBORN);
    dev::check_loop(&project).interrupt();
    assert_eq!(live_runs(&project), [""; 0]);
}

#[test]
fn after_random_edits_cuts_and_kills_each_rank_has_what_a_cold_build_has() {
    let project = dev::project("scratch", json!({}), dev::PRINT_TREE);
    dev::check_random_edits(&project, 50, |_, agent| drop(shell(project.tool("sh").args(["-c", "kill -9 $0", agent]))));
}

#[test]
fn a_success_leaves_the_places_warm_until_they_are_idle_and_is_never_cached() {
    let project = dev::project("scratch", json!({}), "echo done $PODWRIGHT_ATTEMPT \"$@\"");
    let mut dev = Dev::start(&project, "job --idle 4s -- --fast");
    dev.wait_for("attempt 1 succeeded").press_enter().wait_for_both("done 2 --fast");
    dev.running.finish().ok().says("nothing has run or changed for 4s");
    let status = project.summary("status").0;
    assert_eq!(status["runs"][0]["state"], "cancelled");
    project.run("rerun job").exits(2).says("podwright dev");
    project.run("run -- --fast").ok().says("done 1 --fast");
}

#[test]
fn a_killed_dev_is_taken_up_again_and_frees_its_places_when_it_is_not() {
    let project = saying("one");
    project.write("code/old", "");
    let mut first = Dev::start(&project, "--idle 8s");
    first.wait_for_both("says one");
    project.write("code/added", "").write("code/word", "two");
    first.wait_for_both("says two").running.signal("KILL").finish();

    fs::remove_file(project.path("code/added")).unwrap();
    fs::remove_file(project.path("code/old")).unwrap();
    project.write("code/word", "one").replace("code/main.sh", "echo agent", "echo has $(ls); echo agent");
    let mut second = Dev::start(&project, "--idle 8s");
    second.wait_for("taking up the ranks").wait_for_both("has main.sh word\n");
    assert!(second.last(0, "says").unwrap().starts_with("one in "));
    let agent = first.last(0, "agent").unwrap();
    assert!(is_alive(&agent));

    let mut third = Dev::start(&project, "--idle 8s");
    second.running.finish().ok().says("another `dev` has taken up the ranks");
    project.write("code/word", "three");
    third.wait_for_both("says three").running.signal("KILL").finish();
    eventually("the places to be freed", || (live_runs(&project).is_empty() && !is_alive(&agent)).then_some(()));
    assert_eq!(project.summary("status").0["runs"][0]["state"], "cancelled");
}

#[test]
fn an_edit_arrives_although_its_event_is_lost() {
    let project = saying("one");
    // A write through another name sends no event for this one.
    fs::hard_link(project.path("code/word"), project.outside("word")).unwrap();
    let mut dev = Dev::start(&project, "");
    dev.wait_for_both("says one");
    project.write("../word", "two");
    dev.wait_for_both("says two");

    // While `dev` sleeps, more happens than the kernel's queue of events holds.
    dev.running.signal("STOP");
    for number in 0..10_000 {
        project.write(format!("code/noise{}", number % 2), "x");
    }
    project.write("code/new/word", "three").replace("code/main.sh", "cat word", "cat new/word");
    dev.running.signal("CONT");
    dev.wait_for_both("says three");
    project.write("code/new/word", "four");
    dev.wait_for_both("says four").interrupt();
}

#[test]
fn what_does_not_ship_and_an_editors_own_files_restart_nothing() {
    let project = saying("one");
    project.write("code/.gitignore", "*.log\nbuild/\n").write("code/build/notes.txt", "");
    change_workflow(&project, |workflow| workflow["workspaces"]["code"]["include"] = json!(["*.so"]));
    let mut dev = Dev::start(&project, "");
    dev.wait_for_both("says one in 1");
    project.write("code/.word.swp", "typing").write("code/train.log", "line").write("code/__pycache__/a.pyc", "");
    project.write("code/word", "one").write("notes.md", "");
    std::thread::sleep(std::time::Duration::from_secs(1));
    project.write("code/word", "two");
    dev.wait_for_both("says two in 2");
    project.write("code/build/fast.so", "");
    dev.wait_for_both("says two in 3").interrupt();
}

#[test]
#[ignore = "needs git"]
fn with_the_files_of_git_a_file_in_a_folder_that_was_empty_arrives() {
    let project = dev::project("scratch", json!({}), "echo has $(cat new/inner/word); exec sleep 600");
    change_workflow(&project, |workflow| workflow["workspaces"]["code"]["files"] = json!("git"));
    shell(project.tool("git").arg("init"));
    fs::create_dir_all(project.path("code/new/inner")).unwrap();
    let mut dev = Dev::start(&project, "");
    dev.wait_for_both("has\n");
    project.write("code/new/inner/word", "it");
    dev.wait_for_both("has it").interrupt();
}

#[test]
fn an_edit_runs_only_its_own_builder_and_a_failed_build_leaves_the_gang_running() {
    let project = Project::new(
        "{version: 1, name: test, workspaces: {tool: {path: tool, cargo: {}}, code: {path: code}}, jobs: {job: {roles: [
           {name: rank, image: scratch, workspaces: [code, tool], command: [sh, main.sh]},
           {name: other, image: scratch, workspaces: [code], command: 'echo other has $(ls /dev/null ..); exec sleep 600'}]}}}",
    );
    project.write("code/main.sh", "echo pid $$; tool; exec sleep 600").cargo_program("tool", "fn main() { broken }");
    let mut dev = Dev::start(&project, "");
    dev.wait_for("to try again");
    project.write("tool/src/main.rs", "fn main() { println!(\"built one\") }");
    dev.wait_for("built one");
    let program = dev.last(0, "pid").unwrap();

    project.write("tool/src/main.rs", "fn main() { misspelt }");
    dev.wait_for("misspelt").wait_for("the ranks are left as they are");
    assert!(is_alive(&program));
    project.write("tool/src/main.rs", "fn main() { println!(\"built two\") }");
    dev.wait_for("built two").wait_for("/ws/tool/bin/tool changed");

    let builds = dev.running.printed().matches("build:tool").count();
    project.replace("code/main.sh", "tool;", "echo again $(tool);");
    dev.wait_for("again built two").never_said("other has /dev/null ..: code tool").never_said("replacing");
    assert_eq!(dev.running.printed().matches("build:tool").count(), builds);
    dev.interrupt();
}

#[test]
fn a_fix_that_is_saved_while_the_build_is_still_failing_is_built() {
    let project = saying("one");
    let (has_read, is_saved) = (project.outside("has-read"), project.outside("is-saved"));
    let script = format!(
        "cp state built; touch {}; until [ -e {} ]; do sleep 0.05; done; grep mended built",
        has_read.display(),
        is_saved.display()
    );
    change_workflow(project.write("tool/state", "broken"), |workflow| {
        let builder = json!({"command": ["sh", "-c", script], "outputs": ["built"]});
        workflow["workspaces"]["tool"] = json!({"path": "tool", "script": builder});
        workflow["jobs"]["job"]["roles"][0]["workspaces"] = json!(["code", "tool"]);
    });
    let mut dev = Dev::start(&project, "");
    eventually("the build", || has_read.exists().then_some(()));
    project.write("tool/state", "mended").write("../is-saved", "");
    dev.wait_for("to try again").wait_for_both("says one").interrupt();
}

#[test]
fn the_jobs_that_it_needs_run_once_and_cancel_ends_it() {
    let project = saying("one");
    change_workflow(&project, |workflow| {
        let prepare =
            json!({"name": "rank", "image": "scratch", "workspaces": ["code"], "command": "cp word $PODWRIGHT_OUTPUT"});
        workflow["jobs"]["prepare"] = json!({"roles": [prepare]});
        workflow["jobs"]["job"]["needs"] = json!(["prepare"]);
        workflow["jobs"]["job"]["roles"][0]["env"] = json!({"DATA": "${{ jobs.prepare.output }}"});
    });
    project.replace("code/main.sh", "cat word", "cat word $DATA/word");
    project.run("dev").exits(2).says("takes one job");
    project.run("dev job --stdin 2").exits(2).says("has no rank 2");
    let mut dev = Dev::start(&project, "job");
    dev.wait_for_both("says oneone");
    project.write("code/word", "two");
    dev.wait_for_both("says twoone");
    project.run("cancel job").ok();
    dev.running.finish().exits(1).says("was cancelled");
}
