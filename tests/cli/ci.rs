//! What a launch from CI leaves behind, and the examples for it.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{PROGRAM, Project, REPOSITORY, Running, shell};
use crate::running;

#[test]
fn github_actions_gets_a_page_for_each_result() {
    let mut project = running("echo '<b>|'; test ${{ params.word }} = file");
    let page = project.write("page.md", "earlier\n").path("page.md");
    project.set("GITHUB_STEP_SUMMARY", page.display()).run("validate").ok();
    assert_eq!(project.read("page.md"), "earlier\n");

    let run = project.summary("run").run("j");
    project.run("run --set word=other").exits(1);
    let page = project.read("page.md");
    for text in
        ["earlier\n### Podwright: w succeeded", &run, "| build:code | cached |", "w failed", "&#60;b&#62;&#124;"]
    {
        assert!(page.contains(text), "no {text:?} in {page}");
    }
}

#[test]
fn a_page_that_cannot_be_written_does_not_fail_the_job() {
    running("true").set("GITHUB_STEP_SUMMARY", "no/folder").run("run").ok().says("cannot write the step summary");
}

/// Makes the project a repository, and returns its git.
fn commit_all(project: &Project) -> impl Fn(&str) -> String {
    let git = |line: &str| {
        shell(project.tool("git").args(["-c", "user.name=a", "-c", "user.email=a@example.com"]).args(line.split(' ')))
    };
    for line in ["init -q", "add .", "commit -qm one"] {
        git(line);
    }
    git
}

#[test]
#[ignore = "needs git"]
fn a_run_records_its_commit_outside_every_key() {
    let project = running("true");
    let git = commit_all(&project);
    let build_and_run = "run --oci-layout ../images";
    let (first, commit) = (project.summary(build_and_run), git("rev-parse HEAD"));
    assert_eq!(first.0["jobs"]["j"]["git"], json!({"commit": commit, "dirty": false}));

    git("commit -q --allow-empty -m two");
    let second = project.write("unrelated", "").summary(build_and_run);
    assert_eq!((second.ran(), second.run("j"), second.digests("j")), (vec![], first.run("j"), first.digests("j")));
    let third = project.summary("run --rerun");
    assert_eq!(third.0["jobs"]["j"]["git"], json!({"commit": git("rev-parse HEAD"), "dirty": true}));
    project.run(&format!("status {}", first.run("j"))).ok().says(&format!("commit: {commit}\n"));
}

#[test]
#[ignore = "needs actionlint"]
fn actionlint_accepts_the_example_and_the_release_workflow() {
    let files = ["deploy/ci/github.yml", ".github/workflows/release.yml"].map(|file| Path::new(REPOSITORY).join(file));
    let output = Command::new("actionlint").args(files).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
}

#[test]
#[ignore = "needs check-jsonschema"]
fn the_gitlab_example_fits_gitlabs_schema() {
    let example = Path::new(REPOSITORY).join("deploy/ci/gitlab.yml");
    Running::start(Command::new("check-jsonschema").arg("--builtin-schema=vendor.gitlab-ci").arg(example))
        .finish()
        .ok();
}

#[test]
fn each_example_has_a_time_limit() {
    for (file, pointer) in [("gitlab.yml", "/train/timeout"), ("github.yml", "/jobs/train/timeout-minutes")] {
        let text = std::fs::read_to_string(Path::new(REPOSITORY).join("deploy/ci").join(file)).unwrap();
        assert!(serde_saphyr::from_str::<Value>(&text).unwrap().pointer(pointer).is_some(), "{file}");
    }
}

#[test]
#[ignore = "needs git and jq"]
fn each_example_cancels_the_runs_of_its_own_commit() {
    let examples = [("gitlab.yml", "/train/after_script"), ("github.yml", "/jobs/train/steps")];
    for (file, list) in examples {
        let text = std::fs::read_to_string(Path::new(REPOSITORY).join("deploy/ci").join(file)).unwrap();
        let example: Value = serde_saphyr::from_str(&text).unwrap();
        let last = example.pointer(list).unwrap().as_array().unwrap().last().unwrap();
        let script = last.get("run").unwrap_or(last).as_str().unwrap();

        let project = running("sleep 600");
        let git = commit_all(&project);
        let older = project.summary("run --detach").run("j");
        git("commit -q --allow-empty -m two");
        let (own, commit) = (project.summary("run --detach --rerun").run("j"), git("rev-parse HEAD"));
        let path = format!("{}:{}", Path::new(PROGRAM).parent().unwrap().display(), project.env["PATH"]);
        let variables =
            [("PATH", &*path), ("CI_JOB_STATUS", "canceled"), ("CI_COMMIT_SHA", &commit), ("GITHUB_SHA", &commit)];
        shell(project.tool("bash").envs(variables).args(["-e", "-o", "pipefail", "-c", script]));

        let is_cancelled = |run: &String| project.summary(&format!("status {run}")).0["status"] == "cancelled";
        let cancelled = [&older, &own].map(is_cancelled);
        project.run(&format!("cancel {older}")).ok();
        assert_eq!(cancelled, [false, true], "{file}");
    }
}
