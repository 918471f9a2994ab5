//! Users' text stays text, and their credentials stay theirs.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use serde_json::json;

use crate::harness::{AWKWARD_TEXT_JOB, assert_awkward_text_arrived, shell};
use crate::site::{OnSlurm, WAIT_FOR_GO, login, script_job};

const AWKWARD: &str = r#"a, b:c 'd' "e" $(false) `false` %j # \n"#;

#[test]
#[ignore = "needs the test Slurm"]
fn text_passes_through_ssh_sbatch_and_apptainer_unchanged() {
    let site = OnSlurm::new(&AWKWARD_TEXT_JOB.replace("007", "'007'")).with_own_root(AWKWARD);
    site.edit(|workflow| workflow["slurm"]["options"] = json!({"comment": AWKWARD}));
    assert_awkward_text_arrived(&site.run("run").ok());
    assert!(site.output().starts_with(&site.root));
    assert_eq!(login(&format!("squeue -h -t all -j {} -o %k", site.status()["slurmJob"])), AWKWARD);
    assert_awkward_text_arrived(&site.without_images().run("run").ok());
}

#[test]
#[ignore = "needs the test Slurm"]
fn a_passed_value_reaches_its_role_and_no_command_line_or_readable_file() {
    let secret = format!("secret{:x}", fastrand::u64(..));
    let script = format!("printf %s \"$TOKEN\" | wc -c; {WAIT_FOR_GO}; [ $PODWRIGHT_ATTEMPT = 2 ]");
    let role = json!({"replicas": 2, "overrides": [{"index": 0, "passEnv": ["TOKEN"]}]});
    let mut site = script_job(json!({"restarts": 1}), role, &script);
    let value = format!("{secret} {AWKWARD}\nmore");
    site.project.set("TOKEN", &value);
    let mut run = site.spawn("run");
    run.wait_for(&format!("rank-0] {}", value.len())).wait_for("rank-1] 0");

    for process in std::fs::read_dir("/proc").unwrap().flatten() {
        let command = std::fs::read(process.path().join("cmdline")).unwrap_or_default();
        assert!(!String::from_utf8_lossy(&command).contains(&secret));
    }
    let state = site.root.parent().unwrap().parent().unwrap();
    let places = [site.root.join("runs"), state.join("controller"), state.join("log"), site.outside("home")];
    let holders = || shell(Command::new("sh").args(["-c", "grep -rlsF \"$0\" \"$@\"; true", &secret]).args(&places));
    let file = holders();
    assert!(file.ends_with("/variables.json") && !file.contains('\n'), "{file}");
    assert_eq!(std::fs::metadata(&file).unwrap().permissions().mode() & 0o077, 0);

    site.go();
    let output = run.finish().ok().never_says(&secret);
    assert_eq!(output.log("job/rank-0"), vec![value.len().to_string(); 2]);
    site.assert_no_job_is_left();
    assert_eq!(holders(), "");
}

#[test]
#[ignore = "needs the test Slurm"]
fn a_variable_that_apptainer_would_lose_is_refused() {
    let site = script_job(json!({}), json!({"env": {"a.b": "1"}}), "true");
    site.run("run").exits(2).says("Apptainer cannot give a rank the variable a.b");
}
