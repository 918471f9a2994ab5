//! Runs that outlive their command, or that several machines share.

use std::path::Path;

use serde_json::json;

use crate::harness::{OnCluster, Project, REPOSITORY, eventually};
use crate::{IDLE, UNTIL_GO, assert_all_ended, go, rank_pods, script_job};

/// A machine with the cluster's address, and neither the workflow nor a cache.
pub(crate) fn stranger(cluster: &OnCluster) -> Project {
    let stranger = cluster.on_another_machine();
    std::fs::remove_file(stranger.path("podwright.yaml")).unwrap();
    stranger
}

#[test]
#[ignore = "needs the test cluster"]
fn two_cold_machines_at_once_share_one_run() {
    let cluster = script_job(json!({}), json!({"replicas": 2}), "sleep 2; echo done");
    let other = cluster.on_another_machine();
    let runs = [cluster.spawn("run --json"), other.spawn("run --json")]
        .map(|mut running| running.finish().ok().says("[job/rank-1] done").summary().run("job"));
    assert_eq!((&runs[0], rank_pods(&cluster).len()), (&runs[1], 2));
}

#[test]
#[ignore = "needs the test cluster"]
fn after_kill_9_the_same_command_attaches() {
    let cluster = script_job(json!({}), json!({}), &format!("echo up; {UNTIL_GO}; echo done"));
    cluster.spawn("run").wait_for("] up").signal("KILL").finish();
    cluster.spawn("run").wait_for("] up").signal("INT").finish().exits(130).says("is still running");
    let mut again = cluster.spawn("run");
    again.wait_for("attaching to");
    go(&cluster, &rank_pods(&cluster)[0]);
    assert_eq!(again.finish().ok().log("job/rank-0"), ["up", "done"]);
    assert_eq!(rank_pods(&cluster).len(), 1);
}

#[test]
#[ignore = "needs the test cluster"]
fn replace_and_cancel_end_live_runs_from_any_machine() {
    let cluster = script_job(json!({}), json!({"env": {"V": 1}}), &format!("echo up; {IDLE}"));
    let mut first = cluster.spawn("run");
    first.wait_for("] up");
    let mut second = cluster.replace("podwright.yaml", r#""V":1"#, r#""V":2"#).spawn("run --replace");
    first.finish().exits(1).says("was cancelled");
    second.wait_for("] up");
    let stranger = stranger(&cluster);
    let run = stranger.summary("status").0["runs"][1]["run"].as_str().unwrap().to_owned();
    stranger.run(&format!("status {run}")).ok().says("running");
    stranger.run(&format!("cancel {run}")).ok();
    second.finish().exits(1).says("was cancelled");
    assert_all_ended(&cluster);
}

/// Swaps the administrator for an account with these of the documented roles.
pub(crate) fn act_as_account(cluster: &mut OnCluster, roles: &[&str]) {
    cluster.kubectl(&format!("apply -f {}", Path::new(REPOSITORY).join("deploy/rbac.yaml").display()));
    cluster.kubectl("create serviceaccount ci");
    for role in roles {
        cluster.kubectl(&format!("create rolebinding {role} --role {role} --serviceaccount {}:ci", cluster.namespace));
    }
    let mut config: serde_json::Value = serde_json::from_str(&cluster.kubectl("config view --raw -o json")).unwrap();
    config["users"][0]["user"] = json!({"token": cluster.kubectl("create token ci")});
    let path = cluster.write("../account.json", config.to_string()).outside("account.json");
    cluster.project.set("KUBECONFIG", path.display());
}

pub(crate) fn restricted(job: serde_json::Value, script: &str) -> OnCluster {
    let container = json!({"name": "main", "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}}});
    let context = json!({"runAsNonRoot": true, "runAsUser": 1000, "seccompProfile": {"type": "RuntimeDefault"}});
    let cluster = script_job(
        job,
        json!({"replicas": 2, "pod": {"spec": {"securityContext": context, "containers": [container]}}}),
        script,
    );
    cluster.kubectl(&format!("label namespace {} pod-security.kubernetes.io/enforce=restricted", cluster.namespace));
    cluster
}

#[test]
#[ignore = "needs the test cluster"]
fn a_job_runs_with_the_least_rights_in_a_restricted_namespace() {
    let mut cluster = restricted(json!({}), "id -u; sleep 1");
    act_as_account(&mut cluster, &["podwright"]);
    cluster.run("run").ok().says("[job/rank-1] 1000");
    cluster.run("run --rerun --detach").exits(1).says("cannot create a ServiceAccount").says("cancelled");
    assert_all_ended(&cluster);
    cluster.run("gc --all").ok().says("removed 2 finished runs");
    eventually("the pods' removal", || rank_pods(&cluster).is_empty().then_some(()));

    cluster
        .replace("podwright.yaml", r#""roles""#, r#""framework":"mpi","roles""#)
        .run("run")
        .exits(1)
        .says("deploy/rbac.yaml");
    assert_all_ended(&cluster);
}

#[test]
#[ignore = "needs the test cluster"]
fn a_detached_run_restarts_even_after_its_supervisor_is_deleted() {
    let script = format!("echo up $PODWRIGHT_ATTEMPT; [ $PODWRIGHT_ATTEMPT = 2 ] || {{ {UNTIL_GO}; exit 1; }}");
    let mut cluster = restricted(json!({"restarts": 1}), &script);
    act_as_account(&mut cluster, &["podwright", "podwright-extras"]);
    let (run, stranger) = (cluster.summary("run --detach").run("job"), stranger(&cluster));
    // This only watches, so the restart is the supervisor's doing.
    let mut logs = stranger.spawn(&format!("logs {run} --follow --rank 1"));
    logs.wait_for("up 1");
    cluster.kubectl("delete pods -l podwright.io/supervisor");
    go(&cluster, &rank_pods(&cluster)[1]);
    assert_eq!(logs.finish().ok().log("job/rank-1"), ["up 1", "up 2"]);
    assert_eq!(stranger.summary(&format!("wait {run}")).0["jobs"]["job"]["attempts"], 2);
    cluster.kubectl("wait jobs --all --for=condition=complete --timeout=120s");
    assert_all_ended(&cluster);
}

#[test]
#[ignore = "needs the test cluster"]
fn of_resumes_from_several_machines_one_gets_the_folder() {
    let script = format!("ls $PODWRIGHT_OUTPUT; [ $V = 0 ] && exit 1; echo up; {IDLE}");
    let mut cluster = script_job(json!({}), json!({"env": {"V": "${{ params.v }}"}}), &script);
    act_as_account(&mut cluster, &["podwright"]);
    cluster.replace("podwright.yaml", r#""jobs""#, r#""params":{"v":0},"jobs""#);
    let failed = cluster.run("run --json").exits(1).summary().run("job");
    // In the second round the folder has an owner, which has ended.
    for values in [[1, 2, 3], [4, 5, 6]] {
        let machines = values.map(|value| (cluster.on_another_machine(), value));
        let mut commands = machines
            .each_ref()
            .map(|(machine, value)| machine.spawn(&format!("run --resume {failed} --set v={value}")));
        let has_settled = |text: String| text.contains("] up") || text.contains("is still writing");
        eventually("each command's start or refusal", || {
            commands.iter().all(|it| has_settled(it.printed())).then_some(())
        });
        let (winners, losers): (Vec<_>, Vec<_>) = commands.iter_mut().partition(|it| it.printed().contains("] up"));
        assert_eq!(winners.len(), 1);
        for loser in losers {
            loser.finish().exits(2);
        }
        for winner in winners {
            winner.signal("INT").finish().exits(130);
        }
    }
    cluster.run("gc --all").ok().says("removed 3 finished runs");
    eventually("the owner's removal", || (!cluster.kubectl("get configmaps -o name").contains("owner")).then_some(()));
}

#[test]
#[ignore = "needs the test cluster"]
fn replace_cancels_nothing_for_a_run_that_the_cluster_would_refuse() {
    let cluster = script_job(json!({}), json!({"env": {"V": 1}}), &format!("echo up; {IDLE}"));
    let mut live = cluster.spawn("run");
    live.wait_for("] up");
    let original = cluster.read("podwright.yaml");
    for (old, new, complaint) in [
        (r#""env""#, r#""pod":{"spec":{"priorityClassName":"absent"}},"env""#, "no PriorityClass"),
        (r#""jobs""#, r#""kubernetes":{"serviceAccount":"absent"},"jobs""#, "serviceAccount"),
    ] {
        cluster.write("podwright.yaml", original.replace(old, new));
        cluster.run("run --replace").exits(1).says(complaint).never_says("cancelling");
    }

    // A quota that only the live run fills is no reason to refuse.
    cluster.kubectl("create quota one --hard=pods=1");
    eventually("the quota's count", || cluster.objects("quota")[0].pointer("/status/used/pods").cloned());
    let mut next = cluster.write("podwright.yaml", original.replace(r#""V":1"#, r#""V":2"#)).spawn("run --replace");
    live.finish().exits(1).says("was cancelled");
    next.wait_for("] up").signal("INT").finish().exits(130);
}
