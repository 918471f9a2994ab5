//! Submissions, whose supervisor is in the cluster.

use serde_json::{Value, json};

use crate::containers::in_containers;
use crate::disruptions::Outage;
use crate::harness::{OnCluster, Project, Summary, eventually, shell};
use crate::unattended::{act_as_account, restricted, stranger};
use crate::{IDLE, UNTIL_GO, assert_all_ended, base, go, rank_pods, script_job};

const SUPERVISORS: &str = "pods -l podwright.io/supervisor";

fn name_in(summary: &Summary) -> String {
    summary.0["submission"].as_str().unwrap().to_owned()
}

/// The job or cell of each run in the namespace, sorted.
fn launched_jobs(project: &Project) -> Vec<String> {
    let status = project.summary("status").0;
    let runs = status["runs"].as_array().unwrap().iter();
    let mut jobs: Vec<String> = runs.map(|run| run["job"].as_str().unwrap().to_owned()).collect();
    jobs.sort();
    jobs
}

/// Waits until there are this many ranks, of which one runs, and returns that one.
fn running_pod(cluster: &OnCluster, count: usize) -> Value {
    eventually("a cell's pod", || {
        let pods = rank_pods(cluster);
        let running =
            pods.iter().find(|pod| pod.pointer("/status/containerStatuses/0/state/running").is_some()).cloned();
        running.filter(|_| pods.len() == count)
    })
}

#[test]
#[ignore = "needs the test cluster"]
fn two_machines_submit_at_once_and_a_replaced_supervisor_launches_each_job_once() {
    let script = format!("echo key $KEY | tr a-z A-Z; {UNTIL_GO}; [ -e /dev/shm/good ]");
    let mut cluster = restricted(json!({"matrix": {"x": [1, 2]}, "maxParallel": 1}), &script);
    cluster.replace("podwright.yaml", r#""replicas":2"#, r#""passEnv":["KEY"]"#);
    cluster.project.set("KEY", "sesame");
    act_as_account(&mut cluster, &["podwright", "podwright-extras"]);
    let other = cluster.on_another_machine();
    let names = [cluster.spawn("submit --json"), other.spawn("submit --json")]
        .map(|mut running| name_in(&running.finish().ok().summary()));
    assert_eq!((&names[0], cluster.objects("jobs").len()), (&names[1], 1));

    // The first cell fails, and the supervisor is replaced while the second runs.
    go(&cluster, &running_pod(&cluster, 1));
    let second = running_pod(&cluster, 2);
    cluster.kubectl(&format!("delete {SUPERVISORS}"));
    let pod = second["metadata"]["name"].as_str().unwrap();
    cluster.kubectl(&format!("exec {pod} -- touch /dev/shm/good /dev/shm/go"));

    let mut stranger = stranger(&cluster);
    stranger.env.remove("KEY");
    let waited = stranger.run(&format!("wait {} --json", names[0])).exits(1).says("exited with code 1").summary();
    let mut results = waited.results("launch");
    results.sort_unstable();
    assert_eq!(
        (results, launched_jobs(&stranger)),
        (vec!["failed", "ran"], vec!["job[x=1]".into(), "job[x=2]".into()])
    );
    assert!(["job[x=1]", "job[x=2]"].iter().any(|cell| waited.ranks(cell, "pod") == [pod]), "{waited:?}");
    assert_eq!(stranger.run(&format!("logs {}", names[0])).ok().log("job[x=2]/rank-0"), ["KEY SESAME"]);
    cluster.kubectl("wait jobs --all --for=condition=complete --timeout=120s");
    assert!(!cluster.kubectl("get pods,jobs -o json").contains("sesame"));
    assert_all_ended(&cluster);

    cluster.run("gc --all").ok().says("removed 1 finished submission");
    eventually("the removal of all that it owned", || {
        cluster.kubectl("get jobs,pods -o name").is_empty().then_some(())
    });
}

#[test]
#[ignore = "needs the test cluster"]
fn a_thousand_cells_are_stored_and_cancelled() {
    // Text that does not compress, so that the plans need several ConfigMaps.
    let mut rng = fastrand::Rng::with_seed(1);
    let filler: Vec<String> = (0..400).map(|_| format!("{:06x}${{{{ matrix.x }}}}", rng.u32(..1 << 24))).collect();
    let job = json!({"matrix": {"x": Vec::from_iter(0..1000)}, "maxParallel": 1});
    let cluster = script_job(job, json!({"env": {"FILLER": filler.concat()}}), IDLE);
    let flags = format!("--backend kubernetes --namespace {}", cluster.namespace);
    let submitted = cluster.run(&format!("submit --json {flags}")).ok();
    let name = name_in(&submitted.summary());
    submitted.says(&format!("`podwright wait {name} {flags}`"));
    assert!(cluster.objects("configmaps -l podwright.io/submission").len() > 2);
    running_pod(&cluster, 1);

    let cancelled = stranger(&cluster).summary(&format!("cancel {name}")).0;
    let jobs = cancelled["jobs"].as_object().unwrap();
    assert!(jobs.len() == 1000 && jobs.values().all(|job| job["state"] == "cancelled"));
    cluster.kubectl("wait jobs --all --for=condition=complete --timeout=120s");
    assert_eq!(launched_jobs(&cluster).len(), 1);
    assert_all_ended(&cluster);
}

#[test]
#[ignore = "needs the test cluster"]
fn a_submission_that_can_have_no_supervisor_is_cancelled() {
    let mut cluster = script_job(json!({}), json!({}), "true");
    act_as_account(&mut cluster, &["podwright"]);
    cluster.run("submit").exits(1).says("cannot create a ServiceAccount").says("deploy/rbac.yaml");
    assert_eq!(cluster.summary("status").0["submissions"][0]["state"], "cancelled");
}

#[test]
#[ignore = "needs the test cluster"]
fn a_run_whose_pods_ended_with_no_one_watching_is_not_shown_as_running() {
    let cluster = script_job(json!({}), json!({}), &format!("echo up $PODWRIGHT_OUTPUT; {UNTIL_GO}"));
    let launched = cluster.spawn("run").wait_for("] up").signal("KILL").finish();
    let pod = &rank_pods(&cluster)[0];
    go(&cluster, pod);
    cluster.kubectl("wait pods -l podwright.io/rank --for=jsonpath={.status.phase}=Succeeded --timeout=120s");
    assert_eq!(cluster.summary("status").0["runs"][0]["state"], "succeeded");
    let status = cluster.run("status job").ok().never_says("running").says(pod["metadata"]["name"].as_str().unwrap());
    let output = launched.log("job/rank-0")[0].replacen("up", "output:", 1);
    status.says(&output).says(&format!("image: {}", pod["spec"]["containers"][0]["image"].as_str().unwrap()));
}

#[test]
#[ignore = "needs Podman"]
fn gc_leaves_the_image_of_a_submitted_job_that_has_not_begun() {
    let project = in_containers(Project::new(
        "version: 1\nname: submitted\nworkspaces: {code: {path: code}}\njobs:
  first: {roles: [{name: rank, image: '{bases}/busybox:1', command: 'until [ -e $PODWRIGHT_OUTPUT/go ]; do sleep 0.1; done'}]}
  other: {roles: [{name: rank, image: '{bases}/busybox:1', workspaces: [code], command: [cat, text]}]}
  last: {needs: [first], roles: [{name: rank, image: '{bases}/busybox:1', workspaces: [code], command: [cat, text]}]}\n",
    ));
    // A finished run with the image of `last`, whose removal would take the image with it.
    let other = project.write("code/text", "still here").summary("run other");
    let name = name_in(&project.summary("submit last"));
    assert_eq!(project.summary("gc --all").0["removedRuns"], json!([other.run("other")]));
    let output = eventually("the first job's folder", || {
        let status = project.summary(&format!("status {name}")).0;
        status["jobs"]["first"]["output"].as_str().map(std::path::PathBuf::from).filter(|folder| folder.exists())
    });
    std::fs::write(output.join("go"), "").unwrap();
    assert!(project.summary(&format!("wait {name}")).ranks("last", "container")[0].is_string());
    assert_eq!(project.run("logs last").ok().log("last/rank-0"), ["still here"]);
    project.run("gc --all").ok();
    assert_eq!(shell(project.tool("podman").args(["images", "--quiet", "localhost/podwright/submitted"])), "");
}

#[test]
#[ignore = "needs the test cluster"]
fn slow_a_submission_outlives_an_outage_of_the_api_server() {
    let cluster = script_job(json!({"matrix": {"x": [1, 2]}, "maxParallel": 1}), json!({}), "sleep 5");
    let name = name_in(&cluster.summary("submit"));
    running_pod(&cluster, 1);
    let outage = Outage::begin("api-for-nodes");
    // Until a call has used up its own retries.
    std::thread::sleep(std::time::Duration::from_secs(23));
    drop(outage);
    assert_eq!(cluster.summary(&format!("wait {name}")).results("launch"), ["ran", "ran"]);
    assert_eq!(launched_jobs(&cluster), ["job[x=1]", "job[x=2]"]);
}

#[test]
#[ignore = "needs the test cluster"]
fn slow_the_pipeline_finds_the_best_rate_with_its_caller_gone_and_its_supervisor_deleted() {
    let cluster = Project::example("pipeline").on_cluster();
    let folder = format!("/var/tmp/podwright-test-storage/{}", cluster.namespace);
    let storage = json!({"hostPath": {"path": folder, "type": "DirectoryOrCreate"}});
    cluster.replace("podwright.yaml", "{persistentVolumeClaim: {claimName: outputs}}", &storage.to_string());
    let submit = format!("submit --set base={}", base("torch"));
    let caller = cluster.on_another_machine();
    let name = name_in(&caller.summary(&submit));
    drop(caller);

    // Halfway: `prepare` and at least one training have ended, and the third training is launched.
    eventually("the third training", || (rank_pods(&cluster).len() >= 4).then_some(()));
    let supervisor = cluster.kubectl(&format!("get {SUPERVISORS} -o name"));
    cluster.kubectl(&format!("delete {supervisor} --grace-period=1"));
    let stranger = stranger(&cluster);
    assert_eq!(stranger.summary(&format!("status {name}")).0["status"], "running");
    stranger.run(&format!("wait {name}")).ok().says("loss").never_says("has no supervisor");

    let first = stranger.summary(&format!("status {name}"));
    let value =
        |summary: &Summary, job: &str, key: &str| summary.0["jobs"][job]["values"][key].as_str().unwrap().to_owned();
    let loss = |rate: &str| value(&first, &format!("train[lr={rate}]"), "loss").parse::<f64>().unwrap();
    assert!(["0.0001", "0.003", "30"].iter().all(|rate| loss(rate).is_nan() || loss(rate) > loss("0.1")), "{first:?}");
    assert_eq!(value(&first, "pick", "lr"), "0.1");
    assert!(value(&first, "evaluate", "accuracy").parse::<f64>().unwrap() > 0.9, "{first:?}");
    let winner = first.0["jobs"]["train[lr=0.1]"]["output"].as_str().unwrap();
    stranger.run("logs evaluate").ok().says(&format!("with {winner}/model.pt"));
    assert_eq!(launched_jobs(&stranger).len(), 7);

    cluster.replace("podwright.yaml", "0.1, 30]", "0.1, 30, 0.03]");
    let second = cluster.summary(&format!("wait {}", name_in(&cluster.summary(&submit))));
    assert_eq!(second.ran(), ["launch:train[lr=0.03]", "launch:pick", "launch:evaluate"]);
    assert_eq!((value(&second, "pick", "lr"), launched_jobs(&stranger).len()), ("0.1".to_owned(), 10));
    assert_all_ended(&cluster);
}
