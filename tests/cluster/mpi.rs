//! MPI on clusters and images that differ from the example's: other networks, other rights, MPICH, and a stop.

use serde_json::{Value, json};

use crate::harness::{OnCluster, Project, eventually};
use crate::rank_pods;

/// Two pods on two nodes. `defaults` holds more of their keys.
fn mpi_job(image: &str, mut defaults: Value, script: &str) -> OnCluster {
    defaults["image"] = json!(format!("{{bases}}/{image}:1"));
    defaults["workspaces"] = json!(["code"]);
    let roles = json!([
        {"name": "launcher", "command": "mpirun python3 main.py", "env": {"OWN": "first"}},
        {"name": "worker", "env": {"OWN": "second"}},
    ]);
    let job = json!({"framework": "mpi", "spread": true, "timeout": "5m", "defaults": defaults, "roles": roles});
    let workflow = json!({"version": 1, "name": "mpi", "workspaces": {"code": {"path": "code"}}, "jobs": {"j": job}});
    let project = Project::new(&workflow.to_string());
    project.write("code/main.py", script);
    project.on_cluster()
}

/// Takes longer than the second that Open MPI's own stop allows. A child stands for a data loader.
const SAVES_ON_SIGTERM: &str = r#"
import os, signal, subprocess, time

child = subprocess.Popen(["sleep", "600"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
stops = []
signal.signal(signal.SIGTERM, lambda *_: stops.append(1))
os.write(1, f"{os.environ['OWN']} is ready\n".encode())
while not stops:
    time.sleep(0.1)
time.sleep(3)
os.write(1, f"{os.environ['OWN']} saved, and its child is {'gone' if child.poll() else 'alive'}\n".encode())
child.kill()
"#;

fn saves_when_cancelled(image: &str) {
    let cluster = mpi_job(image, json!({}), SAVES_ON_SIGTERM);
    let output = cluster.spawn("run").wait_for("first is ready").wait_for("second is ready").signal("INT").finish();
    output.says("first saved, and its child is alive").says("second saved, and its child is alive");
}

#[test]
#[ignore = "needs the test cluster"]
fn open_mpis_processes_on_every_pod_get_sigterm_and_time_to_save() {
    saves_when_cancelled("mpi");
}

#[test]
#[ignore = "slow; needs the test cluster"]
fn slow_mpichs_processes_on_every_pod_get_sigterm_and_time_to_save() {
    saves_when_cancelled("mpich");
}

const ALL_END_WHEN_ONE_IS_STOPPED: &str = r#"
import signal, time
from mpi4py import MPI

stops = []
signal.signal(signal.SIGTERM, lambda *_: stops.append(1))
MPI.COMM_WORLD.barrier()
print("ready")
while not MPI.COMM_WORLD.allreduce(len(stops)):
    time.sleep(0.2)
"#;

#[test]
#[ignore = "needs the test cluster"]
fn processes_that_exit_with_zero_because_a_worker_was_deleted_are_no_success() {
    let cluster = mpi_job("mpi", json!({}), ALL_END_WHEN_ONE_IS_STOPPED);
    // With no supervisor, only rank 0's own exit code can tell.
    cluster.spawn("run").wait_for("ready").signal("KILL").finish();
    cluster.kubectl("delete pods -l podwright.io/rank=1 --wait=false");
    eventually("rank 0's end", || (rank_pods(&cluster)[0]["status"]["phase"] != "Running").then_some(()));
    assert!(cluster.kubectl("logs -l podwright.io/rank=0").contains("was stopped before the command ended"));
    cluster.run("run").exits(1).says("rank 1 (worker-0)");
}

/// Debian builds mpi4py only for Open MPI. The numbers are MPICH's handles.
const MPICH_SUM: &str = r#"
import ctypes, os, socket
WORLD, INT, SUM = 0x44000000, 0x4C000405, 0x58000003
mpi = ctypes.CDLL("libmpich.so.12")
mpi.MPI_Init(None, None)
own, total = ctypes.c_int(10 + int(os.environ["PODWRIGHT_RANK"])), ctypes.c_int()
mpi.MPI_Allreduce(ctypes.byref(own), ctypes.byref(total), 1, INT, SUM, WORLD)
names = sorted(name for _, name in socket.if_nameindex())
os.write(1, f"{os.environ['OWN']} has sum {total.value}, and eth0: {'eth0' in names}\n".encode())
mpi.MPI_Finalize()
"#;

#[test]
#[ignore = "slow; needs the test cluster"]
fn slow_mpich_sums_with_each_pods_own_variables_a_locked_root_and_no_eth0() {
    let rename = "gateway=$(ip route | awk '/^default/ {print $3}') && ip link set eth0 down && \
                  ip link set eth0 name net1 && ip link set net1 up && ip route add default via $gateway";
    let container = json!({
        "name": "rename", "image": "{bases}/busybox:1", "command": ["sh", "-c", rename],
        "securityContext": {"capabilities": {"add": ["NET_ADMIN"]}},
    });
    let cluster = mpi_job("mpich", json!({"pod": {"spec": {"initContainers": [container]}}}), MPICH_SUM);
    cluster.run("run").ok().says("first has sum 21, and eth0: False").says("second has sum 21, and eth0: False");
}

#[test]
#[ignore = "slow; needs the test cluster"]
fn slow_open_mpi_runs_on_the_nodes_own_network() {
    let script = "import os; from mpi4py import MPI; os.write(1, f'sum {MPI.COMM_WORLD.allreduce(1)}\\n'.encode())";
    let defaults = json!({"pod": {"spec": {"hostNetwork": true, "dnsPolicy": "ClusterFirstWithHostNet"}}, "env": {"OMPI_MCA_btl_tcp_if_include": "eth0"}});
    mpi_job("mpi", defaults, script).run("run").ok().says("sum 2");
}

#[test]
#[ignore = "needs the test cluster"]
fn a_root_sshd_without_sys_chroot_is_named() {
    let main = json!({"name": "main", "securityContext": {"capabilities": {"drop": ["SYS_CHROOT"]}}});
    let cluster = mpi_job("mpi", json!({"pod": {"spec": {"containers": [main]}}}), "");
    cluster.run("run").exits(1).says("| podwright: as root, sshd needs the capabilities SETGID, SETUID and SYS_CHROOT");
}
