//! Ranks that fail.

use serde_json::json;

use crate::site::{OnSlurm, login, script_job};

#[test]
#[ignore = "needs the test Slurm"]
fn a_failure_restarts_the_gang_without_queueing_again() {
    let script = r#"
        echo attempt $PODWRIGHT_ATTEMPT; touch $PODWRIGHT_OUTPUT/$PODWRIGHT_RANK
        until [ -e $PODWRIGHT_OUTPUT/0 ]; do sleep 0.1; done
        case $PODWRIGHT_ATTEMPT$PODWRIGHT_RANK in 10) sleep 600 ;; 11) echo broken; exit 7 ;; esac"#;
    let site = script_job(json!({"restarts": {"failures": 1}, "spread": true}), json!({"replicas": 2}), script);
    let output = site.run("run --json").ok().says("exited with code 7");
    assert_eq!(output.log("job/rank-1"), ["attempt 1", "broken", "attempt 2"]);
    let job = &output.summary().0["jobs"]["job"];
    let cause = &job["causes"][0];
    assert_eq!([&cause["kind"], &cause["rank"], &cause["exitCode"]], [&json!("failure"), &json!(1), &json!(7)]);
    assert_eq!(login(&format!("squeue -h -t all -j {} -O RestartCnt:", job["slurmJob"])), "0");
    assert_eq!(site.jobs("all").len(), 1);
    site.run("logs job --attempt 1").ok().says("broken").never_says("attempt 2");
}

#[test]
#[ignore = "needs the test Slurm"]
fn a_helper_restarts_alone_and_nothing_outlives_its_rank() {
    let site = OnSlurm::new(
        r#"
version: 1
name: helpers
jobs:
  job:
    stopGrace: 1s
    defaults: {image: "{bases}/busybox:1"}
    roles:
      - {name: rank, command: "setsid sleep 86401 & until [ -e $PODWRIGHT_OUTPUT/again ]; do sleep 0.1; done"}
      - name: helper
        helper: true
        restarts: 1
        command: trap '' TERM; mkdir $PODWRIGHT_OUTPUT/once && exit 3; touch $PODWRIGHT_OUTPUT/again; sleep 86401
"#,
    );
    let summary = site.summary("run");
    assert_eq!((&summary.0["jobs"]["job"]["attempts"], &summary.ranks("job", "restarts")[1]), (&json!(1), &json!(1)));
    assert_eq!(summary.ranks("job", "exitCode"), [0, 137]);
    // The nodes' processes can all be seen from this machine.
    let commands =
        std::fs::read_dir("/proc").unwrap().filter_map(|it| std::fs::read(it.ok()?.path().join("cmdline")).ok());
    assert_eq!(commands.filter(|command| command == b"sleep\086401\0").count(), 0);
}

#[test]
#[ignore = "needs the test Slurm"]
fn a_stall_a_timeout_and_a_missing_program_are_named() {
    for (job, role, expected) in [
        (json!({"stallTimeout": "2s"}), json!({}), "stallTimeout of 2s"),
        (json!({"timeout": "2s"}), json!({}), "ran past the timeout of 2s"),
        (json!({"restarts": 2}), json!({"command": ["nowhere"]}), "there is no program \"nowhere\" on its PATH"),
        (json!({}), json!({"command": ["/etc/passwd"]}), "check the role's `command`"),
    ] {
        let site = script_job(job, role, "echo up; sleep 600").without_images();
        site.run("run").exits(1).says(expected);
        assert_eq!(site.status()["attempts"], 1);
        site.assert_no_job_is_left();
    }
}
