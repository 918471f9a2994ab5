//! Kueue is not installed. These tests do by hand, on the real cluster, what Kueue 0.19.2 was seen to do.

use serde_json::{Value, json};

use crate::gang_schedulers::queued;
use crate::harness::{OnCluster, Running, eventually, shell};
use crate::{IDLE, UNTIL_GO, create_cluster_wide, go, kubectl_with, rank_pods, script_job};

const CRD: &str = "workloads.kueue.x-k8s.io";
const GROUP_LABEL: &str = "kueue.x-k8s.io/pod-group-name";
const PRIORITY_LABEL: &str = "kueue.x-k8s.io/priority-class";

/// The stand-in for Kueue's CRD is the whole cluster's, so one test installs it and runs all that need it.
#[test]
#[ignore = "needs the test cluster"]
fn a_gang_under_kueue() {
    is_cancelled_with_its_workload();
    std::thread::scope(|scope| {
        scope.spawn(fails_in_a_queue_that_does_not_exist);
        scope.spawn(|| {
            says_why_it_waits_and_that_it_was_preempted();
            has_whichever_kind_of_priority_class_exists();
        });
        scope.spawn(is_supervised_by_its_command_while_its_supervisor_is_queued);
        is_warned_of_ungated_pods_and_early_finishers();
        says_that_its_supervisor_is_suspended();
    });
}

fn kueue_job(mut job: Value, pod: Value, script: &str) -> OnCluster {
    job["gang"] = json!({"scheduler": "kueue", "queue": "q"});
    script_job(job, json!({"replicas": 2, "pod": pod}), script)
}

/// What Kueue's webhook adds to each pod.
fn gate() -> Value {
    json!({"spec": {"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]}})
}

fn name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap()
}

fn launch(cluster: &OnCluster, line: &str) -> (Running, Vec<Value>) {
    let running = cluster.spawn(line);
    (running, eventually("the pods", || Some(rank_pods(cluster)).filter(|pods| pods.len() == 2)))
}

fn create_workload(cluster: &OnCluster, metadata: Value, kind: &str, reason: &str, message: &str) {
    let status = json!({"conditions": [{"type": kind, "status": "False", "reason": reason, "message": message}]});
    let workload =
        json!({"apiVersion": "kueue.x-k8s.io/v1beta2", "kind": "Workload", "metadata": metadata, "status": status});
    kubectl_with(cluster, "create -f -", &workload.to_string());
}

fn stop_as_kueue(cluster: &OnCluster, pod: &Value, reason: &str, message: &str) {
    let condition = json!({"type": "TerminationTarget", "status": "True", "reason": reason, "message": message});
    let patch = json!({"status": {"conditions": [condition]}}).to_string();
    shell(cluster.kubectl_command().args(["patch", "pod", name(pod), "--subresource=status", "-p", &patch]));
    cluster.kubectl(&format!("delete pod {} --wait=false", name(pod)));
}

fn group_of(pod: &Value) -> Value {
    json!({"name": pod["metadata"]["labels"][GROUP_LABEL]})
}

fn is_cancelled_with_its_workload() {
    let mut pod = gate();
    pod["metadata"] = json!({"finalizers": ["kueue.x-k8s.io/managed"]});
    let cluster = kueue_job(json!({}), pod, IDLE);
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let stand_in = json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": CRD, "annotations": {"api-approved.kubernetes.io": "unapproved"}},
        "spec": {
            "group": "kueue.x-k8s.io",
            "scope": "Namespaced",
            "names": {"kind": "Workload", "plural": "workloads"},
            "versions": [{"name": "v1beta2", "served": true, "storage": true, "schema": schema}],
        },
    });
    let install = || drop(kubectl_with(&cluster, "create -f -", &stand_in.to_string()));
    queued(&cluster, CRD, install, || {
        let pod = rank_pods(&cluster).remove(0);
        assert_eq!(pod["metadata"]["labels"]["kueue.x-k8s.io/queue-name"], "q");
        assert_eq!(pod["metadata"]["annotations"]["kueue.x-k8s.io/pod-group-total-count"], "2");
        create_workload(&cluster, group_of(&pod), "QuotaReserved", "Pending", "insufficient unused quota");
    });
    // Kueue would now take its finalizers away.
    for pod in cluster.kubectl("get pods -o name").lines() {
        cluster.kubectl(&format!(r#"patch {pod} --type=merge -p {{"metadata":{{"finalizers":null}}}}"#));
    }
}

fn fails_in_a_queue_that_does_not_exist() {
    let cluster = kueue_job(json!({}), gate(), IDLE);
    let (mut running, pods) = launch(&cluster, "run");
    create_workload(&cluster, group_of(&pods[0]), "QuotaReserved", "Inadmissible", "LocalQueue q doesn't exist");
    running.finish().exits(1).says("cannot start: Kueue: LocalQueue q doesn't exist");
    assert_eq!(cluster.objects(CRD).len(), 0);
}

fn says_why_it_waits_and_that_it_was_preempted() {
    let cluster = kueue_job(json!({}), gate(), &format!("trap 'exit 0' TERM; echo up; {IDLE}"));
    let (mut running, pods) = launch(&cluster, "run --json");
    create_workload(&cluster, group_of(&pods[0]), "QuotaReserved", "Pending", "insufficient unused quota for cpu");
    running.wait_for("waiting: Kueue: insufficient unused quota for cpu");
    let run = pods[0]["metadata"]["labels"]["podwright.io/run"].as_str().unwrap();
    cluster.run(&format!("status {run}")).ok().says("insufficient unused quota for cpu");
    for pod in &pods {
        cluster.kubectl(&format!(r#"patch pod {} --type=merge -p {{"spec":{{"schedulingGates":null}}}}"#, name(pod)));
    }
    running.wait_for("rank-0] up").wait_for("rank-1] up");

    for pod in &pods {
        stop_as_kueue(&cluster, pod, "WorkloadEvictedDueToPreempted", "urgent");
    }
    let output = running.finish().exits(1).says("was preempted: WorkloadEvictedDueToPreempted: urgent");
    let summary = output.never_says("does not manage").summary();
    assert_eq!(summary.0["jobs"]["job"]["causes"][0]["kind"], "disruption");
}

fn has_whichever_kind_of_priority_class_exists() {
    let mut cluster = kueue_job(json!({"priorityClass": "CLASS"}), gate(), IDLE);
    cluster.replace("podwright.yaml", "CLASS", &cluster.namespace);
    let class = json!(cluster.namespace);
    let named_as = |cluster: &OnCluster| {
        let (mut running, pods) = launch(cluster, "run");
        running.signal("INT").finish().exits(130);
        [pods[0]["spec"]["priorityClassName"].clone(), pods[0]["metadata"]["labels"][PRIORITY_LABEL].clone()]
    };
    // This account may not read Kueue's classes, so a name that is no PriorityClass is taken for one of them.
    crate::unattended::act_as_account(&mut cluster, &["podwright", "podwright-extras"]);
    assert_eq!(named_as(&cluster), [Value::Null, class.clone()]);
    create_cluster_wide(&cluster, json!({"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "value": -5}));
    assert_eq!(named_as(&cluster), [class, Value::Null]);
}

fn is_warned_of_ungated_pods_and_early_finishers() {
    let script = format!("trap 'exit 0' TERM; [ $PODWRIGHT_RANK$PODWRIGHT_ATTEMPT != 01 ] || {{ {IDLE}; }}");
    let cluster = kueue_job(json!({"restarts": {"failures": 0}}), json!({}), &script);
    let (mut running, pods) = launch(&cluster, "run --json");
    create_workload(&cluster, group_of(&pods[0]), "PodsReady", "WaitForRecovery", "At least one pod has failed");
    running.wait_for("Kueue does not manage these pods").wait_for("PodIntegrationCountSucceededPodsAsReady");

    // Kueue evicts only the pods that still run. That this one then exits with 0 must not end the run as a success.
    stop_as_kueue(&cluster, &pods[0], "WorkloadEvictedDueToPodsReadyTimeout", "Exceeded the PodsReady timeout");
    let job = running.finish().ok().summary().0["jobs"]["job"].take();
    assert_eq!((&job["attempts"], &job["causes"][0]["kind"]), (&json!(2), &json!("disruption")));
    assert!(job["causes"][0]["detail"].as_str().unwrap().contains("PodIntegrationCountSucceededPodsAsReady"));
}

/// The supervisor's Job is made first, as a default queue's webhook would have left it.
fn says_that_its_supervisor_is_suspended() {
    let cluster = kueue_job(json!({}), gate(), IDLE);
    let (mut attached, pods) = launch(&cluster, "run");
    let labels = &pods[0]["metadata"]["labels"];
    let id = labels["podwright.io/id"].as_str().unwrap();
    let job_name = format!("{}-supervisor-a0-{id}", labels["podwright.io/run"].as_str().unwrap());
    let container = json!({"name": "main", "image": crate::base("busybox"), "command": ["true"]});
    let template = json!({"metadata": {"labels": {"podwright.io/supervisor": id}}, "spec": {"restartPolicy": "Never", "containers": [container]}});
    let metadata = json!({"name": job_name, "labels": {"kueue.x-k8s.io/queue-name": "default"}});
    let job = json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": {"suspend": true, "template": template}});
    let uid = kubectl_with(&cluster, "create -o jsonpath={.metadata.uid} -f -", &job.to_string());
    let metadata = json!({"name": "of-job", "labels": {"kueue.x-k8s.io/job-uid": uid}});
    create_workload(&cluster, metadata, "QuotaReserved", "Pending", "no cpu left");

    let mut detaching = cluster.spawn("run --detach");
    detaching.wait_for("its Job is suspended until Kueue admits it to the queue default (Kueue: no cpu left)");
    cluster.kubectl(&format!(r#"patch job {job_name} -p {{"spec":{{"suspend":false}}}}"#));
    detaching.finish().ok();
    attached.signal("INT").finish().exits(130);
}

/// Answers as Kueue's webhook does with `manageJobsWithoutQueueName`, once its certificate has been written.
const SUSPENDING_WEBHOOK: &str = r#"
import base64, http.server, json, os, ssl, time
class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        patch = base64.b64encode(b'[{"op": "add", "path": "/spec/suspend", "value": true}]').decode()
        review["response"] = {"uid": review.pop("request")["uid"], "allowed": True, "patchType": "JSONPatch", "patch": patch}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(review).encode())
while not os.path.exists("/tmp/ready"):
    time.sleep(0.1)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("/tmp/both.pem")
server = http.server.ThreadingHTTPServer(("", 8443), Handler)
server.socket = context.wrap_socket(server.socket, server_side=True)
server.serve_forever()
"#;

fn suspend_new_jobs(cluster: &OnCluster) {
    let container =
        json!({"name": "main", "image": crate::base("debian"), "command": ["python3", "-c", SUSPENDING_WEBHOOK]});
    let spec = json!({"terminationGracePeriodSeconds": 0, "containers": [container]});
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "webhook"}, "spec": spec});
    kubectl_with(cluster, "create -f -", &pod.to_string());
    cluster.kubectl("wait pod webhook --for=condition=ready --timeout=300s");
    let address = cluster.kubectl("get pod webhook -o jsonpath={.status.podIP}");
    let line = format!(
        "req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=webhook -addext subjectAltName=IP:{address}"
    );
    shell(cluster.tool("openssl").args(line.split(' ')));
    kubectl_with(
        cluster,
        "exec -i webhook -- tee /tmp/both.pem",
        &(cluster.read("key.pem") + &cluster.read("cert.pem")),
    );
    cluster.kubectl("exec webhook -- touch /tmp/ready");

    let authority = shell(cluster.tool("base64").args(["-w0", "cert.pem"]));
    let webhook = json!({
        "name": "queue.podwright.test",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "clientConfig": {"url": format!("https://{address}:8443/"), "caBundle": authority},
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": cluster.namespace}},
        "rules": [{"apiGroups": ["batch"], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["jobs"]}],
    });
    let kind = "MutatingWebhookConfiguration";
    create_cluster_wide(
        cluster,
        json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "webhooks": [webhook]}),
    );
    let probe = "create job probe --image=probe --dry-run=server -o jsonpath={.spec.suspend}";
    eventually("the webhook", || {
        (cluster.kubectl_command().args(probe.split(' ')).output().unwrap().stdout == b"true").then_some(())
    });
}

fn is_supervised_by_its_command_while_its_supervisor_is_queued() {
    let job = json!({"restarts": 1, "gang": {"scheduler": "kueue", "queue": "q"}});
    let cluster = script_job(job, json!({}), &format!("[ $PODWRIGHT_ATTEMPT = 2 ] || exit 1; {UNTIL_GO}"));
    suspend_new_jobs(&cluster);
    let mut detaching = cluster.spawn("run --detach");
    detaching.wait_for("until Kueue admits it to the queue q").wait_for("this command supervises run");
    let restarted = eventually("the restart", || {
        rank_pods(&cluster).into_iter().nth(1).filter(|pod| pod["status"]["phase"] == "Running")
    });
    let supervisor = cluster.objects("jobs").remove(0);
    let resources = &supervisor["spec"]["template"]["spec"]["containers"][0]["resources"];
    assert_eq!(resources["requests"], json!({"cpu": "0", "memory": "0"}));

    cluster.kubectl(&format!(r#"patch job {} -p {{"spec":{{"suspend":false}}}}"#, name(&supervisor)));
    detaching.finish().ok();
    go(&cluster, &restarted);
    cluster.kubectl("wait jobs --all --for=condition=complete --timeout=300s");
    assert_eq!(cluster.summary("status job").0["jobs"]["job"]["state"], "succeeded");
}

#[test]
#[ignore = "slow; needs the test cluster"]
fn slow_a_run_outlasts_any_wait_of_its_supervisor_in_a_queue() {
    // Longer than a supervisor that is in no queue gets for its start.
    let cluster = script_job(json!({}), json!({}), "sleep 130");
    suspend_new_jobs(&cluster);
    let output = cluster.run("run --detach --json").ok().says("its Job is suspended").never_says("cancelled");
    assert_eq!(output.summary().0["jobs"]["job"]["state"], "succeeded");
}
