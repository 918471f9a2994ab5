//! `exec`, `forward` and `download` in containers and on the cluster.

use serde_json::{Value, json};

use crate::containers::in_containers;
use crate::harness::reach::{self, launch, web_server};
use crate::harness::{OnCluster, Project, Running, eventually, shell};
use crate::unattended::act_as_account;
use crate::{base, create_cluster_wide, kubectl_with, rank_pods};

fn serving() -> Project {
    reach::project("{bases}/busybox:1", &web_server("httpd -p 127.0.0.1:8000"))
}

fn edit(project: &Project, change: impl FnOnce(&mut Value)) {
    let mut workflow: Value = serde_json::from_str(&project.read("podwright.yaml")).unwrap();
    change(&mut workflow);
    project.write("podwright.yaml", workflow.to_string());
}

fn host_path() -> Value {
    json!({"path": format!("/var/tmp/podwright-test-storage/{:x}", fastrand::u64(..)), "type": "DirectoryOrCreate"})
}

fn with_storage(project: Project, storage: Value) -> OnCluster {
    edit(&project, |workflow| workflow["storage"] = storage);
    project.on_cluster()
}

/// Its storage is a ReadWriteOnce claim on this folder.
fn with_claim(project: Project, host_path: Value) -> OnCluster {
    let cluster = with_storage(project, json!({"persistentVolumeClaim": {"claimName": "runs"}}));
    let size = json!({"storage": "1Gi"});
    let volume = json!({"accessModes": ["ReadWriteOnce"], "capacity": size, "hostPath": host_path});
    create_cluster_wide(&cluster, json!({"apiVersion": "v1", "kind": "PersistentVolume", "spec": volume}));
    let claim =
        json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": size}, "volumeName": cluster.namespace});
    let claim =
        json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "runs"}, "spec": claim});
    kubectl_with(&cluster, "create -f -", &claim.to_string());
    cluster
}

fn assert_no_storage_pod_is_left(cluster: &OnCluster) {
    eventually("the pod's removal", || cluster.objects("pods -l podwright.io/storage").is_empty().then_some(()));
}

#[test]
#[ignore = "needs Podman, tmux and the test registry"]
fn all_three_work_in_containers() {
    let project = in_containers(serving());
    let mut run = launch(&project);
    reach::check_exec(&project);
    reach::check_unread_input(&project, 12 << 20);
    reach::check_shell_in_terminal(&project);
    reach::check_forward(&project, &mut run);
    project.run("download job --to direct").ok().never_says("(supervisor)");
    reach::assert_output_arrived(&project, "direct");
    // Another user's private file is read from inside a container.
    reach::exec(&project, "", "chown 1234 \"$PODWRIGHT_OUTPUT/step 1/weights\"").ok();
    run.signal("INT").finish();
    project.run("download job --to copy").ok().says("(supervisor)");
    assert_eq!(shell(project.tool("podman").args(["images", "--quiet", "localhost/podwright/own"])), "");
    reach::assert_output_arrived(&project, "copy");
    reach::check_code(&project);
    project.run("gc --all").ok();
}

#[test]
#[ignore = "needs Podman and the test registry"]
fn forward_uses_python_or_the_containers_address_where_its_network_cannot_be_entered() {
    for (image, server) in [("debian", "python3 -m http.server --bind 127.0.0.1 8000 &"), ("busybox", "httpd -p 8000")]
    {
        let mut project = in_containers(reach::project(&base(image), &web_server(server)));
        // As with an engine in a virtual machine, the container's process is not on this machine.
        let engine = "#!/bin/bash\nexec podman \"${@//'{{.State.Pid}}'/0}\"\n";
        let engine = project.write_program("../far-podman", engine).outside("far-podman");
        let mut run = launch(project.set("PODWRIGHT_ENGINE", engine.display()));
        let (_forwarding, port) = reach::forward(&project, "8000");
        eventually("the server's answer", || {
            reach::ask(reach::connect(port), "GET /who HTTP/1.0\r\n\r\n").ends_with("rank 0 attempt 1\n").then_some(())
        });
        run.signal("INT").finish();
        project.run("gc --all").ok();
    }
}

#[test]
#[ignore = "needs the test cluster and tmux"]
fn exec_and_forward_work_with_the_documented_rights_and_name_a_missing_one() {
    let mut cluster = with_storage(serving(), json!({"hostPath": host_path()}));
    act_as_account(&mut cluster, &["podwright"]);
    let mut run = launch(&cluster);
    cluster.run("exec job -- true").exits(2).says("pods/exec").says("podwright-reach");
    cluster.run("forward job 0:8000").exits(2).says("pods/portforward").says("podwright-reach");

    let account = format!("{}:ci", cluster.namespace);
    cluster.kubectl(&format!("create rolebinding reach --role podwright-reach --serviceaccount {account}"));
    eventually("the right", || (cluster.run("exec job -- true").code == 0).then_some(()));
    reach::check_exec(&cluster);
    reach::check_shell_in_terminal(&cluster);
    reach::check_forward(&cluster, &mut run);
    run.signal("INT").finish();
}

#[test]
#[ignore = "needs the test cluster"]
fn exec_says_why_it_has_no_shell_or_no_rank() {
    let role =
        |name: &str| json!({"name": name, "image": "scratch", "workspaces": ["w"], "command": ["./sleep", "600"]});
    let mut roles = [role("bare"), role("waiting")];
    roles[1]["nodeSelector"] = json!({"no-such": "node"});
    let workflow =
        json!({"version": 1, "name": "test", "workspaces": {"w": {"path": "w"}}, "jobs": {"job": {"roles": roles}}});
    let project = Project::new(&workflow.to_string());
    project.write_program("w/sleep", std::fs::read("/bin/busybox").unwrap());
    let cluster = project.on_cluster();
    let mut run = cluster.spawn("run");
    run.wait_for("job/waiting-0 ");
    cluster.run("exec job --rank 1 -- true").exits(1).says("rank 1 (waiting-0)").says("has not started");
    eventually("rank 0's start", || (cluster.run("exec job -- ./sleep 0").code == 0).then_some(()));
    cluster.run("exec job").exits(1).says("has no shell");
    cluster.run("download job").exits(2).says("has no output folder");
    run.signal("INT").finish();
}

#[test]
#[ignore = "needs the test cluster"]
fn download_reads_roots_files_beside_a_live_rank_and_after_the_run() {
    let project = reach::project("{bases}/busybox:1", "");
    edit(&project, |workflow| workflow["jobs"]["job"]["roles"][0]["replicas"] = json!(1));
    let mut cluster = with_claim(project, host_path());
    cluster.kubectl(&format!("label namespace {} pod-security.kubernetes.io/enforce=baseline", cluster.namespace));
    act_as_account(&mut cluster, &["podwright", "podwright-reach"]);
    let mut run = cluster.spawn("run");
    run.wait_for("] up 1");

    // With no registry named, its image goes where the run's did.
    cluster.project.env.remove("PODWRIGHT_REGISTRY");
    let template = r#"{.spec.affinity..values[0]} {.metadata.ownerReferences[0].kind}{"\n"}"#;
    let mut watch = cluster.kubectl_command();
    watch.args(["get", "pods", "-l", "podwright.io/storage", "--watch", "-o", &format!("jsonpath={template}")]);
    let mut watch = Running::start(&mut watch);
    cluster.run("download job --to live").ok();
    reach::assert_output_arrived(&cluster, "live");
    let node = rank_pods(&cluster)[0]["spec"]["nodeName"].as_str().unwrap().to_owned();
    assert!(watch.wait_for("ConfigMap").printed().starts_with(&node), "{}", watch.printed());
    run.signal("INT").finish();

    // Now that root is refused, all but the private file can be read.
    let restricted = "pod-security.kubernetes.io/enforce=restricted";
    cluster.kubectl(&format!("label --overwrite namespace {} {restricted}", cluster.namespace));
    cluster.run("download job --to ended").exits(1).says("\"step 1/weights\": Permission denied");
    assert_eq!(cluster.read("ended/sum"), cluster.read("live/sum"));
    assert_no_storage_pod_is_left(&cluster);
    reach::check_code(&cluster);
}

#[test]
#[ignore = "needs the test cluster"]
fn download_reads_the_ranks_private_files_in_a_restricted_namespace_once_their_pods_are_gone() {
    let project = reach::project("{bases}/busybox:1", "");
    let container = json!({"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}});
    let user = json!({"runAsNonRoot": true, "runAsUser": 1000, "seccompProfile": {"type": "RuntimeDefault"}});
    let spec = json!({"securityContext": user, "containers": [{"name": "main", "securityContext": container}]});
    edit(&project, |workflow| workflow["jobs"]["job"]["roles"][0]["pod"] = json!({"spec": spec}));
    // The test cluster's nodes share this machine's /var/tmp.
    let volume = host_path();
    shell(project.tool("mkdir").args(["-p", "-m", "777", volume["path"].as_str().unwrap()]));
    let mut cluster = with_claim(project, volume);
    cluster.kubectl(&format!("label namespace {} pod-security.kubernetes.io/enforce=restricted", cluster.namespace));
    act_as_account(&mut cluster, &["podwright", "podwright-reach"]);
    launch(&cluster).signal("INT").finish();
    cluster.kubectl("delete pods -l podwright.io/rank");
    cluster.run("download job --to copy").ok().never_says("root");
    reach::assert_output_arrived(&cluster, "copy");

    edit(&cluster, |workflow| workflow["kubernetes"] = json!({"supervisorImage": base("busybox")}));
    cluster.run("download job --list").exits(1).says("must have this release's podwright");

    cluster.kubectl("delete rolebinding podwright-reach");
    eventually("the right's loss", || Some(cluster.run("download job --list")).filter(|output| output.code == 2))
        .says("pods/exec");
    assert_no_storage_pod_is_left(&cluster);
}

#[test]
#[ignore = "slow; needs the test cluster"]
fn slow_a_download_survives_its_pod_and_a_killed_one_leaves_none_running() {
    let project = reach::project("{bases}/busybox:1", "truncate -s 512M large;");
    let cluster = with_storage(project, json!({"hostPath": host_path()}));
    launch(&cluster).signal("INT").finish();
    cluster.kubectl("delete pods -l podwright.io/rank");
    let wait_for_bytes = |bytes: u64| {
        eventually("a part of the copy", || {
            let mut files = cluster.path("copy").read_dir().ok()?.flatten();
            files.find(|file| file.metadata().is_ok_and(|it| it.len() > bytes))
        })
    };
    let mut download = cluster.spawn("download job --to copy");
    wait_for_bytes(8 << 20);
    download.signal("KILL").finish();
    let has_ended = |pod: &Value| pod["status"]["phase"] == "Succeeded";
    eventually("the pod's end", || has_ended(&cluster.objects("pods")[0]).then_some(()));

    let mut download = cluster.spawn("download job --to copy --json");
    wait_for_bytes(wait_for_bytes(8 << 20).metadata().unwrap().len() + (8 << 20));
    cluster.kubectl("delete pods -l podwright.io/storage --wait=false");
    let received = download.finish().ok().says("resuming the copy").summary().0["download"]["bytes"].as_u64();
    assert!(received.unwrap() < 512 << 20);
    assert_eq!(cluster.path("copy/large").metadata().unwrap().len(), 512 << 20);
    reach::assert_output_arrived(&cluster, "copy");
    assert_no_storage_pod_is_left(&cluster);
}
