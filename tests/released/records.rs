//! Stored runs: `prepare` and `train` succeeded, `broken` failed twice, and `live` was in the first of two attempts.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::fixtures::{self, assert_has_fields, copy_folder, stored_json, stored_text};
use crate::harness::{OnCluster, Project, eventually};

const FINISHED_JOBS: [&str; 3] = ["prepare", "train", "broken"];

/// A project whose backend holds the stored runs.
struct StoredRuns<'a> {
    project: &'a Project,
    /// What the released version's `status --json` said of them.
    released: Value,
}

impl<'a> StoredRuns<'a> {
    fn new(project: &'a Project, backend: &str) -> Self {
        let home = project.outside("home").display().to_string();
        let text = stored_text(&format!("{backend}/status.json")).replace("/home/user", &home);
        Self { project, released: serde_json::from_str(&text).unwrap() }
    }

    /// The live run's processes are gone, as after a reboot.
    fn on_this_machine(project: &'a Project, backend: &str) -> Self {
        copy_folder(&fixtures::path(&format!("stored/{backend}/state")), &project.state());
        Self::new(project, backend)
    }

    /// Creates the jobs' objects again. Their pods run again, and so have their logs.
    fn on_cluster(cluster: &'a OnCluster, jobs: &[&str]) -> Self {
        cluster.run("build").ok();
        let objects = stored_json("kubernetes/objects.json");
        let mut uids = BTreeMap::new();
        for job in jobs {
            // A finished attempt's ConfigMap of files is gone, and its pods need one in order to run again.
            let mut stand_ins = BTreeSet::new();
            for object in objects.as_array().unwrap() {
                if object["metadata"]["labels"]["podwright.io/job"] != *job {
                    continue;
                }
                if *job != "live"
                    && let Some(name) = object["spec"]["volumes"][0]["configMap"]["name"].as_str()
                    && stand_ins.insert(name)
                {
                    cluster.kubectl(&format!("create configmap {name}"));
                }
                let mut object = object.clone();
                if let Some(owner) = object.pointer_mut("/metadata/ownerReferences/0") {
                    owner["uid"] = json!(uids[owner["name"].as_str().unwrap()]);
                }
                // Another test may hold that address.
                if let Some(address) = object.pointer_mut("/spec/clusterIP").filter(|address| **address != "None") {
                    *address = json!("");
                }
                cluster.write("../object.json", object.to_string());
                let uid = cluster.kubectl("create -f ../object.json -o jsonpath={.metadata.uid}");
                uids.insert(object["metadata"]["name"].as_str().unwrap().to_owned(), uid);
            }
            eventually("the pods of a stored run", || {
                let phases = cluster.kubectl(&format!("get pods -l podwright.io/job={job} -o jsonpath={{..phase}}"));
                let is_settled = !phases.contains("Pending") && (*job == "live" || !phases.contains("Running"));
                is_settled.then_some(())
            });
            for name in stand_ins {
                cluster.kubectl(&format!("delete configmap {name}"));
            }
        }
        Self::new(cluster, "kubernetes")
    }

    fn released_run(&self, job: &str) -> &Value {
        self.released["runs"].as_array().unwrap().iter().find(|run| run["job"] == job).unwrap()
    }

    fn name(&self, job: &str) -> &str {
        self.released_run(job)["run"].as_str().unwrap()
    }

    fn assert_they_open_whole(&self) {
        assert_has_fields(&self.project.summary("status").0, &self.released, "status", Value::eq);
        for job in FINISHED_JOBS {
            let mut released = self.released_run(job).clone();
            released.as_object_mut().unwrap().retain(|field, _| field != "job" && field != "workflow");
            let status = self.project.summary(&format!("status {}", self.name(job)));
            assert_has_fields(&status.0["jobs"][job], &released, job, Value::eq);
        }
        // They have no params, and the tables must do without.
        self.project.run("status --state failed").ok().says(self.name("broken")).never_says(self.name("train"));
        self.project.run(&format!("status {}", self.name("train"))).ok().says("command").says("started: ");
        let logs = |job: &str, flags: &str| self.project.run(&format!("logs {} {flags}", self.name(job))).ok();
        assert_eq!(logs("train", "").log("train/worker-1"), ["worker 1 of 2 read vocabulary"]);
        assert_eq!(logs("broken", "--attempt 1").log("broken/worker-0"), ["worker 0 of 1 fails in attempt 1"]);
        self.project.run(&format!("wait {}", self.name("train"))).ok();
        self.project.run(&format!("wait {}", self.name("broken"))).exits(1).says("exited with code 3");
    }

    /// The key of `train` holds the identity of the stored run of `prepare`.
    fn assert_successes_are_cached(&self) {
        let summary = self.project.summary("run train");
        assert_eq!(summary.results("launch"), ["cached", "cached"]);
        assert_eq!(summary.run("prepare"), self.name("prepare"));
        assert_eq!(summary.run("train"), self.name("train"));
    }

    fn assert_a_rerun_reads_the_stored_output(&self) {
        let output = self.project.run(&format!("rerun {} --json", self.name("train"))).ok();
        assert_eq!(output.log("train/worker-0"), ["worker 0 of 2 read vocabulary"]);
        assert_eq!(output.summary().run("train"), format!("{}-2", self.name("train").strip_suffix("-1").unwrap()));
    }

    /// The first attempt's rank is gone, so whoever supervises starts the second from the record.
    fn assert_the_live_run_restarts_under(&self, command: &str) {
        let summary = self.project.summary(command);
        assert_eq!(summary.run("live"), self.name("live"));
        assert_eq!(summary.0["jobs"]["live"]["attempts"], 2);
        let logs = self.project.run(&format!("logs {}", self.name("live"))).ok();
        assert_eq!(logs.log("live/worker-0"), ["worker 0 of 1 is in attempt 2"]);
    }

    fn assert_the_live_run_is_cancelled(&self) {
        assert_eq!(self.project.summary(&format!("cancel {}", self.name("live"))).0["status"], "cancelled");
    }

    fn assert_gc_removes_them(&self) {
        let summary = self.project.summary("gc --all");
        for run in self.released["runs"].as_array().unwrap() {
            assert!(summary.0["removedRuns"].as_array().unwrap().contains(&run["run"]), "{summary:?}");
        }
        assert_eq!(self.project.summary("status").0["runs"], json!([]));
    }
}

#[test]
fn local_records_open_whole() {
    let project = fixtures::project("records.yaml");
    let runs = StoredRuns::on_this_machine(&project, "local");
    runs.assert_they_open_whole();
    runs.assert_successes_are_cached();
    runs.assert_a_rerun_reads_the_stored_output();
    runs.assert_the_live_run_is_cancelled();
    runs.assert_gc_removes_them();
}

#[test]
fn wait_takes_over_a_live_local_run() {
    let project = fixtures::project("records.yaml");
    let runs = StoredRuns::on_this_machine(&project, "local");
    runs.assert_the_live_run_restarts_under(&format!("wait {}", runs.name("live")));
}

#[test]
fn run_attaches_to_a_live_local_run() {
    let project = fixtures::project("records.yaml");
    StoredRuns::on_this_machine(&project, "local").assert_the_live_run_restarts_under("run live");
}

/// One test, since the stored runs' containers and image have fixed names in the one engine.
#[test]
#[ignore = "needs Podman"]
fn container_records_open_whole() {
    // Loads the image that the stored runs name.
    fixtures::in_containers("records.yaml").run("run prepare").ok();

    let project = fixtures::in_containers("records.yaml");
    let runs = StoredRuns::on_this_machine(&project, "container");
    runs.assert_the_live_run_restarts_under(&format!("wait {}", runs.name("live")));

    let project = fixtures::in_containers("records.yaml");
    let runs = StoredRuns::on_this_machine(&project, "container");
    runs.assert_they_open_whole();
    runs.assert_successes_are_cached();
    runs.assert_a_rerun_reads_the_stored_output();
    runs.assert_the_live_run_is_cancelled();
    runs.assert_gc_removes_them();
}

#[test]
#[ignore = "needs the test cluster"]
fn cluster_records_open_whole() {
    let cluster = fixtures::on_cluster("records.yaml");
    let runs = StoredRuns::on_cluster(&cluster, &["prepare", "train", "broken", "live"]);
    runs.assert_they_open_whole();
    let logs = cluster.run(&format!("logs {}", runs.name("live"))).ok();
    assert_eq!(logs.log("live/worker-0"), ["worker 0 of 1 is in attempt 1"]);
    runs.assert_successes_are_cached();
    runs.assert_a_rerun_reads_the_stored_output();
    runs.assert_the_live_run_is_cancelled();
    runs.assert_gc_removes_them();
}

#[test]
#[ignore = "needs the test cluster"]
fn run_attaches_to_a_live_cluster_run() {
    let cluster = fixtures::on_cluster("records.yaml");
    let runs = StoredRuns::on_cluster(&cluster, &["live"]);
    cluster.kubectl("delete pods --all");
    runs.assert_the_live_run_restarts_under("run live");
}
