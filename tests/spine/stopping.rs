//! A local rank that is told to stop gets SIGTERM, and its grace.

use crate::harness::Project;

/// `timeout` stands for a program that is no shell: it passes SIGTERM on, and waits. The saving needs its own child.
const PROGRAM: &str = "timeout --foreground 600 sh save.sh";

fn cancelled(command: &str, seconds_to_save: u32) -> Project {
    let role = serde_json::json!({"name": "rank", "image": "scratch", "workspaces": ["code"], "command": command});
    let project = Project::new(&format!(
        "{{version: 1, name: t, workspaces: {{code: {{path: code}}}}, jobs: {{job: {{roles: [{role}]}}}}}}"
    ));
    let save = format!("sleep {seconds_to_save}; echo saving; kill $! && touch $HOME/saved; exit");
    project.write("code/save.sh", format!("trap '{save}' TERM; sleep 600 & echo up; wait"));
    project.spawn("run").wait_for("] up").signal("INT").finish().exits(130).says("] saving");
    project
}

#[test]
fn a_save_of_several_seconds_ends_within_the_default_grace() {
    let project = cancelled(&format!("cd . && {PROGRAM}; touch $HOME/next"), 6);
    assert!(project.outside("home/saved").exists() && !project.outside("home/next").exists());
}

#[test]
fn a_program_is_reached_behind_a_pipe_or_a_second_shell() {
    for command in [format!("{PROGRAM} | grep --line-buffered . | tee log"), format!("sh -c '{PROGRAM}; true' & wait")]
    {
        assert!(cancelled(&command, 1).outside("home/saved").exists(), "{command}");
    }
}

#[test]
fn a_scripts_trap_runs_after_its_program_has_saved() {
    let project = cancelled(&format!("trap 'cp $HOME/saved $HOME/uploaded; exit' TERM; {PROGRAM} & wait"), 1);
    assert!(project.outside("home/uploaded").exists());
}

#[test]
fn a_program_is_told_once_its_launcher_has_ended() {
    // `find` ends at SIGTERM, and does not pass it on.
    let project = cancelled(&format!("find . -maxdepth 0 -exec {PROGRAM} ';'"), 1);
    assert!(project.outside("home/saved").exists());
}

#[test]
fn a_program_with_no_handler_does_not_wait_for_its_grace() {
    let project = Project::new(
        "{version: 1, name: t, jobs: {job: {stopGrace: 1h, roles: [{name: rank, image: scratch, command: 'echo up; sleep 6000; true'}]}}}",
    );
    let output = project.spawn("run --json").wait_for("] up").signal("INT").finish().exits(130);
    assert_eq!(output.summary().ranks("job", "exitCode"), [143]);
}

#[test]
fn cancelling_a_job_names_the_older_run_that_goes_on() {
    let project = Project::new(
        "{version: 1, name: w, params: {s: 600}, jobs: {job: {roles: [{name: r, image: scratch, command: [sleep, '${{ params.s }}']}]}}}",
    );
    let older = project.summary("run --detach").run("job");
    project.run("run --set s=0").ok();
    project.run("cancel job").ok().says("had already succeeded").says(&format!("`podwright cancel {older}`"));
    project.run(&format!("cancel {older}")).ok().says("is cancelled");
    project.run("cancel job").ok().never_says("warning");
}
