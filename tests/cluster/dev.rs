//! `dev` on the cluster and in containers.

use serde_json::{Value, json};

use crate::containers::in_containers;
use crate::harness::dev::{self, Dev, change_workflow};
use crate::harness::reach::{Tmux, exec};
use crate::harness::{OnCluster, PROGRAM, Project, eventually};
use crate::unattended::act_as_account;
use crate::{assert_all_ended, base, rank_pods};

const BUSYBOX: &str = "{bases}/busybox:1";

fn with_storage(project: Project) -> OnCluster {
    let path = format!("/var/tmp/podwright-test-storage/{:x}", fastrand::u64(..));
    change_workflow(&project, |it| it["storage"] = json!({"hostPath": {"path": path, "type": "DirectoryOrCreate"}}));
    project.on_cluster()
}

fn pod_ids(cluster: &OnCluster) -> Vec<Value> {
    rank_pods(cluster).iter().map(|pod| pod["metadata"]["uid"].clone()).collect()
}

fn delete_pod(cluster: &OnCluster, rank: usize) {
    cluster.kubectl(&format!("delete pods -l podwright.io/rank={rank} --wait=false"));
}

#[test]
#[ignore = "needs the test cluster"]
fn edits_restart_the_gang_in_its_pods_and_ctrl_c_frees_them() {
    let cluster = with_storage(dev::project(BUSYBOX, json!({}), dev::STUBBORN));
    dev::check_loop(&cluster).interrupt();
    assert_all_ended(&cluster);
}

#[test]
#[ignore = "needs Podman and the test registry"]
fn edits_restart_the_gang_in_its_containers() {
    dev::check_loop(&in_containers(dev::project(BUSYBOX, json!({}), dev::STUBBORN))).interrupt();
}

#[test]
#[ignore = "slow; needs the test cluster"]
fn slow_after_200_random_edits_with_cuts_and_deleted_pods_each_rank_has_what_a_cold_build_has() {
    let cluster = dev::project(BUSYBOX, json!({}), dev::PRINT_TREE).on_cluster();
    dev::check_random_edits(&cluster, 200, |rank, _| delete_pod(&cluster, rank));
}

#[test]
#[ignore = "needs the test cluster"]
fn it_works_on_scratch_under_the_restricted_level_with_a_read_only_root() {
    let security = json!({"runAsNonRoot": true, "runAsUser": 1234, "seccompProfile": {"type": "RuntimeDefault"}});
    let confined =
        json!({"allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}});
    let pod =
        json!({"spec": {"securityContext": security, "containers": [{"name": "main", "securityContext": confined}]}});
    let role = json!({"workspaces": ["code", "tool"], "command": ["tool"], "pod": pod});
    let project = dev::project("scratch", role, "one");
    change_workflow(&project, |it| it["workspaces"]["tool"] = json!({"path": "tool", "cargo": {"static": true}}));
    project.cargo_program("tool", r#"fn main() { println!("old {}", std::fs::read_to_string("main.sh").unwrap()) }"#);
    let cluster = project.on_cluster();
    cluster.kubectl(&format!("label namespace {} pod-security.kubernetes.io/enforce=restricted", cluster.namespace));
    let mut dev = Dev::start(&cluster, "");
    dev.wait_for_both("old one");
    let pods = pod_ids(&cluster);
    cluster.write("code/main.sh", "two");
    dev.wait_for_both("old two");
    cluster.replace("tool/src/main.rs", "old", "new");
    dev.wait_for_both("new two");
    assert_eq!(pod_ids(&cluster), pods);
    dev.interrupt();
}

#[test]
#[ignore = "needs Podman and the test registry"]
fn in_a_container_the_images_own_user_and_command_serve() {
    let project = dev::project(BUSYBOX, json!({"replicas": 1}), "echo \"$1 $(id -u) one\"");
    let dockerfile = format!("FROM {}\nUSER 1234\nENTRYPOINT [\"sh\", \"main.sh\"]\nCMD [\"user\"]\n", base("busybox"));
    change_workflow(project.write("Dockerfile", dockerfile), |it| {
        let role = it["jobs"]["job"]["roles"][0].as_object_mut().unwrap();
        role.remove("command");
        role["image"] = json!({"dockerfile": "Dockerfile"});
    });
    let project = in_containers(project);
    let mut dev = Dev::start(&project, "");
    dev.wait_for("user 1234 one");
    project.replace("code/main.sh", "one", "two");
    dev.wait_for("user 1234 two").never_said("replacing");
    project.replace("Dockerfile", "1234", "4321");
    dev.wait_for("because rank-0's base changed").wait_for("user 4321 two").interrupt();
}

#[test]
#[ignore = "needs the test cluster"]
fn a_volume_is_left_alone_and_a_file_of_the_base_comes_back() {
    let volume = json!({"mountPath": "/bin/data", "emptyDir": {}});
    let script = "echo mine > data/file; echo has $(readlink yes || cat yes) $(cat data/file) $PODWRIGHT_ATTEMPT";
    let project = dev::project(BUSYBOX, json!({"replicas": 1, "volumes": [volume]}), script);
    change_workflow(&project, |it| it["workspaces"]["code"]["dest"] = json!("/bin"));
    project.write("code/data/file", "hidden");
    let cluster = project.on_cluster();
    let mut dev = Dev::start(&cluster, "");
    dev.wait_for("has busybox mine 1");
    cluster.replace("code/main.sh", "echo mine > data/file;", "");
    dev.wait_for("has busybox mine 2");
    std::fs::remove_file(cluster.path("code/data/file")).unwrap();
    dev.wait_for("has busybox mine 3");
    cluster.write("code/yes", "other");
    dev.wait_for("has other mine 4");
    std::fs::remove_file(cluster.path("code/yes")).unwrap();
    dev.wait_for("because the base has its own /bin/yes").wait_for("has busybox 5").interrupt();
}

#[test]
#[ignore = "needs the test cluster"]
fn a_deleted_pod_is_replaced_alone_and_pods_that_no_dev_takes_up_end() {
    let cluster = dev::project(BUSYBOX, json!({}), "echo says one; exec sleep 600").on_cluster();
    let mut first = Dev::start(&cluster, "--idle 15s");
    first.wait_for_both("says one");
    let pods = pod_ids(&cluster);
    first.running.signal("KILL").finish();

    cluster.replace("code/main.sh", "one", "two $PODWRIGHT_ATTEMPT");
    let mut second = Dev::start(&cluster, "--idle 15s");
    second.wait_for("taking up the ranks").wait_for_both("says two 2");
    assert_eq!(pod_ids(&cluster), pods);
    delete_pod(&cluster, 1);
    second.wait_for_both("says two 3");
    assert_eq!(pod_ids(&cluster)[0], pods[0]);
    assert!(exec(&cluster, "", "cat /proc/net/tcp /proc/net/tcp6 | grep -c ' 0A '").stdout == "0\n", "a port is open");

    second.running.signal("KILL").finish();
    let has_ended = |pod: &Value| pod["status"]["phase"] == "Succeeded";
    eventually("the pods' end", || rank_pods(&cluster).iter().all(has_ended).then_some(()));
    assert_eq!(cluster.summary("status").0["runs"][0]["state"], "cancelled");
}

#[test]
#[ignore = "needs the test cluster"]
fn a_rank_that_turns_out_not_to_be_allowed_to_write_gets_copies() {
    let powerless = json!({"name": "main", "securityContext": {"capabilities": {"drop": ["ALL"]}}});
    let project = dev::project(BUSYBOX, json!({"pod": {"spec": {"containers": [powerless]}}}), "echo says one");
    change_workflow(&project, |it| it["workspaces"]["code"]["owner"] = json!("1234:1234"));
    let cluster = project.on_cluster();
    let mut dev = Dev::start(&cluster, "");
    dev.wait_for_both("says one");
    cluster.replace("code/main.sh", "one", "two");
    dev.wait_for("may not write /ws/code/main.sh").wait_for_both("says two");
    let pods = pod_ids(&cluster);
    cluster.replace("code/main.sh", "two", "three");
    dev.wait_for_both("says three");
    assert_eq!(pod_ids(&cluster), pods);
    dev.interrupt();
}

#[test]
#[ignore = "needs the test cluster"]
fn a_program_that_runs_out_of_memory_runs_again_only_after_an_edit() {
    let greedy = "echo says $PODWRIGHT_ATTEMPT; sleep 1; awk 'BEGIN { s = \"x\"; while (1) s = s s }'";
    let role = json!({"replicas": 1, "resources": {"memory": "64Mi"}});
    let cluster = dev::project(BUSYBOX, role, greedy).on_cluster();
    let mut dev = Dev::start(&cluster, "");
    dev.wait_for("says 1").wait_for("attempt 1 failed");
    eventually("a warm rank", || (exec(&cluster, "", "true").code == 0).then_some(()));
    cluster.write("code/main.sh", "echo mended in $PODWRIGHT_ATTEMPT");
    dev.wait_for("mended in 2").never_said("says 2").interrupt();
}

#[test]
#[ignore = "needs the test cluster"]
fn a_missing_right_is_named_and_no_pod_is_left() {
    let mut cluster = dev::project(BUSYBOX, json!({}), "echo never").on_cluster();
    act_as_account(&mut cluster, &["podwright"]);
    cluster.run("dev").exits(2).says("pods/exec").says("podwright-reach");
    assert_all_ended(&cluster);
}

/// With no gang scheduler on the test cluster, its pods go to the default one.
#[test]
#[ignore = "needs the test cluster and the schedulers' CRDs"]
fn slow_under_a_gang_scheduler_edits_keep_the_group_and_a_lost_pod_makes_a_new_one() {
    const CRD: &str = "podgroups.scheduling.x-k8s.io";
    let project = dev::project(BUSYBOX, json!({}), "echo says one; exec sleep 600");
    let gang = json!({"scheduler": "coscheduling", "schedulerName": "default-scheduler"});
    change_workflow(&project, |it| it["jobs"]["job"]["gang"] = gang);
    let cluster = project.on_cluster();
    let file = format!("{}/crds/coscheduling-podgroups.yaml", crate::harness::suite_setting("SHARED"));
    cluster.kubectl(&format!("apply -f {file}"));
    cluster.kubectl(&format!("wait --for=condition=Established crd/{CRD}"));
    let groups = || cluster.kubectl(&format!("get {CRD} -o name"));
    let mut dev = Dev::start(&cluster, "");
    dev.wait_for_both("says one");
    let first = groups();
    cluster.replace("code/main.sh", "one", "two $PODWRIGHT_ATTEMPT");
    dev.wait_for_both("says two 2");
    assert_eq!(groups(), first);
    delete_pod(&cluster, 1);
    dev.wait_for_both("says two 3");
    assert!(groups() != first && groups().lines().count() == 1);
    dev.interrupt();
}

#[test]
#[ignore = "slow; needs the test cluster"]
fn slow_torchrun_on_two_images_takes_ten_edits_in_the_same_pods() {
    let cluster = Project::example("torch").on_cluster();
    cluster.replace("trainer/train.py", "has weights", "after edit 0 has weights");
    let mut dev = Dev::start(&cluster, &format!("--set base={}", base("torch")));
    let mut pods = Vec::new();
    for edit in 0..=10 {
        for process in 0..3 {
            dev.wait_for(&format!("process {process} of 3 after edit {edit} has weights"));
        }
        if edit == 0 {
            pods = pod_ids(&cluster);
        }
        // Every other edit comes while the group is still at work.
        if edit % 2 == 0 {
            dev.wait_for(&format!("attempt {} succeeded", edit + 1));
        }
        if edit < 10 {
            cluster.replace("trainer/train.py", &format!("edit {edit} "), &format!("edit {} ", edit + 1));
        }
    }
    assert_eq!(pod_ids(&cluster), pods);
    let images = rank_pods(&cluster).into_iter().map(|pod| pod["spec"]["containers"][0]["image"].clone());
    let images: Vec<Value> = images.collect();
    assert_ne!(images[0], images[1]);
    // The bare word is no sign: torchrun prints it when its peers are stopped.
    for attempt in 1..=11 {
        dev.never_said(&format!("attempt {attempt} failed"));
    }
    dev.never_said("attempt 12").interrupt();
}

fn sums_again_after_an_edit(example: &str, job: &str, file: &str, sum: &str) {
    let cluster = Project::example(example).on_cluster();
    let mut dev = Dev::start(&cluster, &format!("{job} --set base={}", base(example)));
    dev.wait_for(&format!("] sum {sum}")).wait_for("attempt 1 succeeded");
    cluster.replace(file, "f\"sum ", "f\"again ");
    dev.wait_for(&format!("] again {sum}")).wait_for("attempt 2 succeeded").never_said("replacing").interrupt();
}

#[test]
#[ignore = "slow; needs the test cluster"]
fn slow_mpi_jax_and_tensorflow_form_their_groups_again() {
    sums_again_after_an_edit("mpi", "sum", "code/total.py", "150 from 5 processes on 3 hosts");
    sums_again_after_an_edit("jax", "sum", "code/total.py", "6");
    sums_again_after_an_edit("tensorflow", "mirrored", "code/mirrored.py", "6");
}

#[test]
#[ignore = "needs the test cluster and tmux"]
fn in_a_terminal_it_shows_the_live_view_and_gives_rank_1_a_debugger() {
    let project = dev::project("{bases}/debian:1", json!({"command": ["python3", "main.py"]}), "");
    let program =
        "import os\nrank = int(os.environ['PODWRIGHT_RANK'])\nif rank == 1:\n    breakpoint()\nprint('past', rank)\n";
    project.write("code/main.py", program.replace("breakpoint()", "pass"));
    let cluster = project.on_cluster();
    let tmux = Tmux(&cluster);
    let script = "a=$(stty -g); trap : INT; \"$0\" dev; echo back in the shell; read go; \"$0\" dev --stdin 1; echo code $?; [ $a = $(stty -g) ] && echo restored; sleep 600";
    tmux.run(&["new-session", "-d", "-x", "120", "-y", "60", "sh", "-c", script, PROGRAM]);
    tmux.wait_for("starting test-job-");
    tmux.wait_for("attempt 1 succeeded");
    assert!(!tmux.run(&["capture-pane", "-p"]).contains("starting test-job-"));
    tmux.run(&["send-keys", "Enter"]);
    tmux.wait_for("attempt 2 succeeded");
    tmux.run(&["send-keys", "C-c"]);
    tmux.wait_for("back in the shell");

    cluster.write("code/main.py", program);
    tmux.run(&["send-keys", "Enter"]);
    tmux.wait_for("(Pdb)");
    tmux.run(&["send-keys", "p rank + 41", "Enter"]);
    tmux.wait_for("(Pdb) p rank + 41\n42\n(Pdb)");
    tmux.run(&["send-keys", "c", "Enter"]);
    tmux.wait_for("(Pdb) c\npast 1\nattempt 1 succeeded");
    tmux.run(&["send-keys", "C-c"]);
    tmux.wait_for("code 130\nrestored");
}
