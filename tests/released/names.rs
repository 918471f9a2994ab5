//! A workflow's run names and image digests. Were one to move, a retried CI job would start a second training.

use serde_json::{Value, json};

use crate::fixtures::{self, assert_has_fields, stored_json};
use crate::harness::{Project, shell};

#[track_caller]
fn assert_names_are_the_released_ones(project: &Project, backend: &str) {
    let released = stored_json(&format!("{backend}/names.json"));
    let released = released.as_object().unwrap();
    let jobs: Vec<&str> = released.keys().map(String::as_str).collect();
    // Some of these runs fail, but each has a name.
    let output = project.run(&format!("run --json {}", jobs.join(" ")));
    let summary = output.summary();
    for (job, expected) in released {
        let today = json!({"run": summary.0["jobs"][job]["run"], "images": summary.ranks(job, "image")});
        assert_eq!(&today, expected, "{}", output.stderr);
    }
}

#[test]
fn local_runs_keep_their_names() {
    assert_names_are_the_released_ones(&fixtures::project("settings.yaml"), "local");
}

#[test]
#[ignore = "needs Podman"]
fn container_runs_keep_their_names() {
    let project = fixtures::in_containers("settings.yaml");
    assert_names_are_the_released_ones(&project, "container");
    project.run("gc --all").ok();
}

#[test]
#[ignore = "needs the test cluster"]
fn cluster_runs_keep_their_names() {
    assert_names_are_the_released_ones(&fixtures::on_cluster("settings.yaml"), "kubernetes");
}

#[test]
fn images_keep_their_digests() {
    let summary = fixtures::project("settings.yaml").summary("build --oci-layout ../images");
    for (job, digests) in stored_json("digests.json").as_object().unwrap() {
        assert_eq!(&json!(summary.digests(job)), digests, "job {job}");
    }
}

#[test]
#[ignore = "needs git"]
fn a_summary_has_every_released_field() {
    let project = fixtures::project("records.yaml");
    for line in ["init", "add .", "-c user.name=user -c user.email=user@example.com commit --message=first"] {
        shell(project.tool("git").args(line.split(' ')));
    }
    let is_same_type =
        |today: &Value, released: &Value| std::mem::discriminant(today) == std::mem::discriminant(released);
    assert_has_fields(&project.summary("run train").0, &stored_json("local/summary.json"), "summary", is_same_type);
}
