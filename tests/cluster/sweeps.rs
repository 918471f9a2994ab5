//! Sweeps and values, in pods and in containers.

use std::fs::{self, File};
use std::process::{Child, Stdio};

use serde_json::{Value, json};

use crate::containers::in_containers;
use crate::harness::{OnCluster, Output, Project, eventually};
use crate::{base, script_job};

const TEXT: &str = "$(HOME) $$ é \"x\"";

/// Two cells that write values, and a job that prints one of them and the list of cells.
fn pipeline(pod: Value) -> Project {
    let train = json!({
        "name": "r", "image": base("busybox"), "pod": pod, "env": {"TEXT": TEXT},
        "command": "printf '\\357\\273\\277loss=${{ matrix.lr }}\\r\\n\\r\\ntext=%s' \"$TEXT\" >>$PODWRIGHT_VALUES",
    });
    let eval = json!({
        "name": "r", "image": base("busybox"),
        "command": ["sh", "-c", "echo \"$0\"; cat \"$1\"", "${{ jobs.train.values.text }}", "${{ jobs.train.cells }}"],
    });
    let jobs = json!({
        "train": {"matrix": {"lr": ["1e-3", "0.10"]}, "roles": [train]},
        "eval": {"needs": "train", "matrix": {"lr": "0.10"}, "roles": [eval]},
    });
    Project::new(&json!({"version": 1, "name": "test", "jobs": jobs}).to_string())
}

#[track_caller]
fn assert_values_arrived(output: &Output) {
    assert_eq!(output.summary().0["jobs"]["train[lr=1e-3]"]["values"], json!({"loss": "1e-3", "text": TEXT}));
    let log = output.log("eval[lr=0.10]/r-0");
    assert_eq!(log[0], TEXT);
    assert_eq!(serde_json::from_str::<Value>(log[1]).unwrap()[0]["values"]["loss"], "0.10");
}

#[test]
#[ignore = "needs the test cluster"]
fn values_need_no_storage_no_root_and_no_writable_image() {
    let context = json!({"runAsUser": 1234, "readOnlyRootFilesystem": true});
    let cluster =
        pipeline(json!({"spec": {"containers": [{"name": "main", "securityContext": context}]}})).on_cluster();
    assert_values_arrived(&cluster.run("run --json").ok());

    cluster.replace("podwright.yaml", "printf", "exit 1; printf").replace("podwright.yaml", "echo", "true; echo");
    let again = cluster.run("run eval --from train --json").ok();
    assert_eq!((again.summary().ran(), again.log("eval[lr=0.10]/r-0")[0]), (vec!["launch:eval[lr=0.10]"], TEXT));
    cluster.run("status eval").ok().says(&format!("from: train[lr=0.10]={}", again.summary().run("train[lr=0.10]")));
}

#[test]
#[ignore = "needs Podman and the test registry"]
fn values_come_out_of_a_container() {
    let project = in_containers(pipeline(Value::Null));
    assert_values_arrived(&project.run("run --json").ok());
    project.run("gc --all").ok();
}

#[test]
#[ignore = "needs the test cluster"]
fn values_that_the_kubelet_would_cut_are_an_error() {
    // Whole lines, so that what is left after a cut would read as good values.
    let script = "yes abcde=1 | head -n ${{ matrix.lines }} >$PODWRIGHT_VALUES; echo done >/dev/termination-log";
    let cluster = script_job(json!({"matrix": {"lines": [511, 600]}}), json!({}), script);
    let output = cluster.run("run --json").exits(1).says("job job[lines=600] failed").says("the limit of 4 KiB");
    assert_eq!(output.summary().0["jobs"]["job[lines=511]"]["values"], json!({"abcde": "1"}));

    let others = ["a", "b", "c"].map(|name| json!({"name": name, "image": base("busybox"), "command": ["true"]}));
    let role = json!({"pod": {"spec": {"containers": others}}});
    let cluster = script_job(json!({"matrix": {"lines": [400]}}), role, script);
    cluster.run("run").exits(1).says("reaches 3072 bytes, where Kubernetes cuts it in a pod with 4 containers");
}

/// `kubectl proxy`, which logs each request that it passes on.
struct LoggingProxy(Child);

impl LoggingProxy {
    fn start(cluster: &mut OnCluster) -> Self {
        let log = File::create(cluster.outside("proxy.log")).unwrap();
        let mut command = cluster.kubectl_command();
        command.args(["proxy", "--port=0", "-v=6"]).stdout(log.try_clone().unwrap()).stderr(Stdio::from(log));
        let proxy = Self(command.spawn().unwrap());
        let address = eventually("the proxy's start", || {
            let log = fs::read_to_string(cluster.outside("proxy.log")).unwrap();
            Some(log.split_once("Starting to serve on ")?.1.split_once('\n')?.0.to_owned())
        });
        let kubeconfig = json!({
            "current-context": "proxy",
            "contexts": [{"name": "proxy", "context": {"cluster": "proxy"}}],
            "clusters": [{"name": "proxy", "cluster": {"server": format!("http://{address}")}}],
        });
        let path = cluster.outside("kubeconfig");
        fs::write(&path, kubeconfig.to_string()).unwrap();
        cluster.project.set("KUBECONFIG", path.display());
        proxy
    }

    fn requests(&self, cluster: &OnCluster) -> Vec<String> {
        let log = fs::read_to_string(cluster.outside("proxy.log")).unwrap();
        let is_request = |line: &&str| line.contains("round_trippers") && line.contains(&cluster.namespace);
        log.lines().filter(is_request).map(str::to_owned).collect()
    }
}

impl Drop for LoggingProxy {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

#[test]
#[ignore = "needs the test cluster"]
fn cells_share_their_watches_and_one_request_finds_them_all_cached() {
    let mut cluster = script_job(json!({"matrix": {"seed": [1, 2, 3, 4, 5, 6]}, "maxParallel": 3}), json!({}), "true");
    let proxy = LoggingProxy::start(&mut cluster);
    assert_eq!(cluster.summary("run").results("launch"), ["ran"; 6]);
    let requests = proxy.requests(&cluster);
    let count = |kind: &str, is_watch: bool| {
        requests
            .iter()
            .filter(|line| {
                line.contains(&format!("/{kind}?")) && line.contains("GET") && line.contains("watch=true") == is_watch
            })
            .count()
    };
    // The records are listed once to look the cells up, and once as their watch begins.
    assert_eq!(
        [count("pods", true), count("configmaps", true), count("configmaps", false)],
        [1, 1, 2],
        "{requests:#?}"
    );

    assert_eq!(cluster.summary("run").results("launch"), ["cached"; 6]);
    assert_eq!(proxy.requests(&cluster)[requests.len()..].len(), 1, "{:#?}", proxy.requests(&cluster));
}
