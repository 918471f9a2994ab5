//! Errors, exit statuses, and the summary after a failure.

use insta::assert_snapshot;
use serde_json::json;

use crate::harness::Project;
use crate::running;

const MISTAKES: &str = "\
version: 1
name: resnet
jobs:
  train:
    timeout: 12
    defaults: {image: scratch, command: [train]}
    roles:
      - name: worker
        replicas: 3
        Env: {A: 1}
        overrides:
          - index: 3
      - name: worker
        node: a
        node: b
";

#[test]
fn every_mistake_is_shown_with_its_line_and_a_hint_before_any_work() {
    let project = Project::new(MISTAKES);
    let output = project.run("run").exits(2);
    assert_snapshot!(output.stderr, @r#"
    error: "12" is not a duration of 1s or more
      ┌─ podwright.yaml:5:14
    5 │     timeout: 12
      │              ^^
    hint: give a unit, as in 90s, 10m, 1h30m or 2d

    error: a role has no key `Env`
       ┌─ podwright.yaml:10:9
    10 │         Env: {A: 1}
       │         ^^^
    hint: did you mean `env`?

    error: role "worker" has 3 replicas, so there is no index 3
       ┌─ podwright.yaml:12:20
    12 │           - index: 3
       │                    ^
    hint: indexes run from 0 to 2

    error: there are two roles named "worker"
       ┌─ podwright.yaml:13:15
    13 │       - name: worker
       │               ^^^^^^
    hint: to give single ranks of a role other settings, use `overrides`; or give the roles different names

    error: the key `node` is repeated
       ┌─ podwright.yaml:15:9
    15 │         node: b
       │         ^^^^
    hint: keep one; to give single ranks of a role other settings, use `overrides`
    "#);
    assert!(output.stdout.is_empty() && !project.cache().exists() && !project.state().exists());
}

#[test]
fn a_place_after_wide_characters_or_at_the_files_end_is_shown() {
    Project::new("# 日本語 é\nversion: 1\nname: Né\njobs: {}\n").run("validate").exits(2).says("podwright.yaml:3:7");
    Project::new("version: 1\nname: [é").run("validate").exits(2).says("not valid YAML").says("podwright.yaml:2:");
}

#[test]
fn a_wrong_call_exits_with_2_and_still_gives_a_summary() {
    let project = running("true");
    for (line, cause) in [
        ("run --no-such-flag", "--no-such-flag"),
        ("run --backend cloud", "cloud"),
        ("run k", "there is no job \"k\""),
        ("run -f other.yaml", "there is no other.yaml"),
        ("run --set wrod=1", "did you mean `word`?"),
        ("run --set word", "has no `=`"),
        ("build --registry UPPER/Case", "UPPER/Case"),
        ("status nothing", "there is no run"),
    ] {
        assert_eq!(project.run(line).exits(2).says(cause).stdout, "");
        let summary = project.run(&format!("{line} --json")).exits(2).summary().0;
        assert_eq!((&summary["version"], &summary["status"]), (&json!(1), &json!("failed")));
        assert!(summary["error"].as_str().unwrap().contains(cause), "{summary}");
    }
}

#[test]
fn a_failed_rank_exits_with_1_and_is_in_the_summary() {
    let output = running("echo out of memory; exit 7").run("run --json").exits(1);
    let summary = output.summary();
    assert_eq!(output.log("j/x-0"), ["out of memory"]);
    assert_eq!((&summary.0["status"], &summary.0["jobs"]["j"]["state"]), (&json!("failed"), &json!("failed")));
    assert_eq!((summary.ranks("j", "exitCode"), summary.results("launch")), (vec![json!(7)], vec!["failed"]));
    output.says(&format!("podwright logs {} --rank 0", summary.run("j")));
}

#[test]
fn a_failed_build_exits_with_1_and_skips_the_launch() {
    let project = running("true");
    project.replace("podwright.yaml", "path: code", "path: code, script: {command: 'echo no >&2; exit 3', outputs: o}");
    let summary = project.run("run --json").exits(1).summary();
    assert_eq!((summary.results("build"), summary.results("launch")), (vec!["failed"], vec!["skipped"]));
    assert_eq!(summary.0["status"], "failed");
}

#[test]
fn an_interrupt_exits_with_130_and_the_summary_says_cancelled() {
    for signal in ["INT", "TERM"] {
        let project = running("echo ready; exec sleep 600");
        let summary = project.spawn("run --json").wait_for("] ready").signal(signal).finish().exits(130).summary().0;
        assert_eq!([&summary["status"], &summary["jobs"]["j"]["state"]], ["cancelled"; 2]);
    }
}
