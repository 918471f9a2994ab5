//! A real training, detached and with no failure to spare, meets what an ordinary cluster does in a week.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::{Value, json};

use crate::disruptions::{Outage, wait_until_ready};
use crate::harness::{OnCluster, Project, Summary, eventually};
use crate::kubectl_with;
use crate::restart_policy::evict;

const SEED: u64 = 13;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Event {
    Eviction,
    Preemption,
    Drain,
    PowerCut,
    ApiOutage,
    SupervisorDeleted,
}

const EVENTS: [(Event, usize); 6] = [
    (Event::Eviction, 7),
    (Event::Preemption, 5),
    (Event::Drain, 2),
    (Event::PowerCut, 1),
    (Event::ApiOutage, 2),
    (Event::SupervisorDeleted, 3),
];

/// A kubectl command that takes back a change to the whole cluster, also when the test fails.
struct Undo<'a>(&'a OnCluster, String);

impl Drop for Undo<'_> {
    fn drop(&mut self) {
        _ = self.0.kubectl_command().args(self.1.split(' ')).output();
    }
}

struct Training<'a> {
    cluster: &'a OnCluster,
    run: String,
    output: PathBuf,
    attempt: usize,
    /// The step from which this attempt began.
    first_step: u64,
    expected_causes: Vec<Value>,
}

impl Training<'_> {
    /// `status` only looks, so all that happens is the detached supervisor's doing.
    fn status(&self) -> Summary {
        let summary = self.cluster.summary(&format!("status {}", self.run));
        assert_ne!(summary.0["status"], "failed", "{:#}", summary.0["jobs"]["job"]["causes"]);
        summary
    }

    fn wait_until<T>(&self, what: &str, probe: impl Fn() -> Option<T>) -> T {
        eventually(what, || {
            probe().or_else(|| {
                self.status();
                std::thread::sleep(Duration::from_secs(1));
                None
            })
        })
    }

    fn wait_for_next_attempt(&mut self) {
        self.attempt += 1;
        let resumed = |rank: usize| {
            let text = fs::read_to_string(self.output.join(format!("resumed-{}-{rank}", self.attempt))).ok()?;
            text.strip_suffix('\n')?.parse::<u64>().ok()
        };
        let steps = self.wait_until("the next attempt's first step", || Some([resumed(0)?, resumed(1)?]));
        assert_eq!(steps[0], steps[1]);
        self.first_step = steps[0];
    }

    fn wait_for_supervisor(&self) {
        self.wait_until("a supervisor", || {
            let is_at_work = |pod: &Value| {
                pod["status"]["phase"] == "Running"
                    && ["deletionTimestamp", "finalizers"].iter().all(|field| pod["metadata"][field].is_null())
            };
            self.cluster.objects("pods -l podwright.io/supervisor").iter().any(is_at_work).then_some(())
        });
    }

    fn expect_restart(&mut self, reason: &str, rank: usize, node: &str) {
        self.expected_causes.push(json!([self.attempt, "disruption", reason, rank, node]));
        let earlier_step = self.first_step;
        self.wait_for_next_attempt();
        // A power cut leaves no time to save.
        assert_eq!(self.first_step > earlier_step, reason != "nodeLost", "a checkpoint was lost");
    }

    fn meet(&mut self, event: Event, rank: usize) {
        let cluster = self.cluster;
        let labels = format!("podwright.io/attempt={},podwright.io/rank={rank}", self.attempt);
        let pod = cluster.objects(&format!("pods -l {labels},podwright.io/run={}", self.run)).remove(0);
        let node = pod["spec"]["nodeName"].as_str().unwrap();
        eprintln!("attempt {} from step {}: {event:?}, rank {rank} on {node}", self.attempt, self.first_step);
        match event {
            Event::Eviction => {
                evict(cluster, &pod);
                self.expect_restart("evicted", rank, node);
            }
            Event::Preemption => {
                kubectl_with(cluster, "create -f -", &rival_of(&pod).to_string());
                self.expect_restart("preempted", rank, node);
                cluster.kubectl("delete pod rival");
            }
            Event::Drain => {
                let _uncordon = Undo(cluster, format!("uncordon {node}"));
                let own_pods = format!("--pod-selector podwright.io/run={}", self.run);
                cluster.kubectl(&format!("drain {node} --force --delete-emptydir-data {own_pods}"));
                self.expect_restart("evicted", rank, node);
            }
            Event::PowerCut => {
                let outage = Outage::begin(&format!("node {}", &node[4..]));
                self.expect_restart("nodeLost", rank, node);
                drop(outage);
                wait_until_ready(cluster, node);
            }
            Event::ApiOutage => {
                let _outages = [Outage::begin("api"), Outage::begin("api-for-nodes")];
                std::thread::sleep(Duration::from_secs(8));
            }
            Event::SupervisorDeleted => _ = cluster.kubectl("delete pods -l podwright.io/supervisor"),
        }
        eventually("the API server", || {
            cluster.kubectl_command().arg("version").output().ok().filter(|it| it.status.success())
        });
        self.wait_for_supervisor();
    }
}

/// A pod of a higher priority that needs this pod's node, and cannot share it with this pod.
fn rival_of(pod: &Value) -> Value {
    let term =
        json!({"labelSelector": {"matchLabels": pod["metadata"]["labels"]}, "topologyKey": "kubernetes.io/hostname"});
    let spec = json!({
        "nodeSelector": {"kubernetes.io/hostname": pod["spec"]["nodeName"]},
        "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}},
        "terminationGracePeriodSeconds": 0,
        "containers": [{"name": "main", "image": crate::base("pause")}],
    });
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "rival"}, "spec": spec})
}

fn output_folder(storage: &Path, summary: &Summary) -> PathBuf {
    storage.join(Path::new(summary.0["jobs"]["job"]["output"].as_str().unwrap()).file_name().unwrap())
}

fn weights(output: &Path) -> [String; 2] {
    [0, 1].map(|rank| fs::read_to_string(output.join(format!("weights-{rank}"))).unwrap())
}

#[test]
#[ignore = "slow; needs the test cluster to itself"]
fn slow_a_training_meets_twenty_disruptions_and_ends_with_the_same_weights() {
    // The nodes share this machine's /var/tmp.
    let storage = tempfile::tempdir_in("/var/tmp").unwrap();
    let low = format!("low-{:x}", fastrand::u32(..));
    let role = json!({
        "name": "rank", "replicas": 2, "image": "{bases}/torch:1", "workspaces": ["code"],
        "command": "python3 train.py && echo done", "env": {"PACED": "${{ params.paced }}"},
    });
    let job = json!({
        "framework": "torch", "spread": true, "priorityClass": low, "stallTimeout": "10m",
        "restarts": {"failures": 0, "disruptions": 20}, "roles": [role],
    });
    let workflow = json!({
        "version": 1, "name": "soak", "params": {"paced": "yes"}, "storage": {"hostPath": {"path": storage.path()}},
        "workspaces": {"code": {"path": "code"}}, "jobs": {"job": job},
    });
    let cluster = Project::new(&workflow.to_string()).on_cluster();
    cluster.write("code/train.py", include_str!("soak.py"));
    cluster.kubectl(&format!("create priorityclass {low} --value=-10"));
    let _remove_class = Undo(&cluster, format!("delete priorityclass {low}"));
    let undisturbed = weights(&output_folder(storage.path(), &cluster.summary("run --set paced=no")));

    let launch = cluster.summary("run --detach");
    let mut training = Training {
        cluster: &cluster,
        run: launch.run("job"),
        output: output_folder(storage.path(), &launch),
        attempt: 0,
        first_step: 0,
        expected_causes: Vec::new(),
    };
    training.wait_for_next_attempt();
    let mut rng = fastrand::Rng::with_seed(SEED);
    let mut events: Vec<Event> = EVENTS.iter().flat_map(|&(event, count)| vec![event; count]).collect();
    rng.shuffle(&mut events);
    assert_eq!(events.len(), 20);
    for event in events {
        training.meet(event, rng.usize(..2));
    }
    fs::write(training.output.join("hurry"), "").unwrap();
    let end = training
        .wait_until("the training's end", || Some(training.status()).filter(|it| it.0["status"] == "succeeded"));

    assert_eq!(weights(&training.output), undisturbed);
    let mut causes = Vec::new();
    for cause in end.0["jobs"]["job"]["causes"].as_array().unwrap() {
        causes.push(json!(["attempt", "kind", "reason", "rank", "node"].map(|field| &cause[field])));
    }
    assert_eq!(causes, training.expected_causes);
}
