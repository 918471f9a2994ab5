"""From a saved file to running ranks, on the test cluster."""

import json
import os
import subprocess
import time
from pathlib import Path
from typing import Any

from measure import FOLDER, MIB, RUNS, Samples, edit, heading, shell, workspace

REGISTRY = os.environ.get("PODWRIGHT_TEST_REGISTRY", "")
BASE = f"{REGISTRY}/base/busybox:1"
IDLE = ["sh", "-c", "trap exit TERM; sleep 600 & wait"]


def podwright(project: Path, *words: str) -> list[str]:
    flags = [f"--file={project}", f"--registry={REGISTRY}/bench", f"--cache-dir={FOLDER}/launch-cache"]
    return [os.environ["PODWRIGHT"], *words, "--backend=kubernetes", *flags]


def write_workflow(project: Path, role: dict[str, Any], workspaces: dict[str, Any]) -> None:
    role = {"name": "r", "image": BASE, "command": IDLE, "workspaces": list(workspaces), **role}
    workflow = {"version": 1, "name": "bench", "workspaces": workspaces, "jobs": {"j": {"roles": [role]}}}
    project.mkdir(exist_ok=True)
    (project / "podwright.yaml").write_text(json.dumps(workflow))


def until_four_run(command: list[str], running: Samples, created: Samples) -> None:
    """One watch, begun beforehand, times both tools."""
    template = 'jsonpath={.metadata.name} {.status.phase}{"\\n"}'
    watch = subprocess.Popen(["kubectl", "get", "pods", "--watch-only", "-o", template], stdout=subprocess.PIPE)
    time.sleep(1)
    phases: dict[bytes, bytes] = {}
    began = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    for line in watch.stdout or []:
        name, phase = line.split()
        if name not in phases and len(phases) == 3:
            created.seconds.append(time.perf_counter() - began)
        phases[name] = phase
        if list(phases.values()).count(b"Running") == 4:
            break
    running.seconds.append(time.perf_counter() - began)
    watch.terminate()
    process.terminate()
    process.wait()
    shell("kubectl delete pods --all --grace-period=1")


def edit_to_running() -> None:
    project = workspace(1)
    write_workflow(project, {"replicas": 4}, {"code": {"path": "code"}})
    spec = {"restartPolicy": "Never", "containers": [{"name": "main", "image": "IMAGE", "command": IDLE}]}
    pods = [{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": f"r{n}"}, "spec": spec} for n in range(4)]
    (project / "pods.json").write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": pods}))
    push = f"tar -C {project} --transform s,^,ws/,S -cf - code | crane append -b {BASE} -t {REGISTRY}/crane:1 -f -"
    peer = ["sh", "-c", f'sed "s,IMAGE,$({push}),g" {project}/pods.json | kubectl apply -f -']
    tools = {"podwright": podwright(project, "run"), "crane, then kubectl apply": peer}
    results = {name: (Samples(), Samples()) for name in tools}
    sources = sorted(project.rglob("*.py"))
    for number in range(RUNS + 1):
        edit(sources[number * len(sources) // (RUNS + 1)])
        for name, command in tools.items():
            # The first round brings the images to the nodes.
            until_four_run(command, *(results[name] if number else (Samples(), Samples())))
    for name, (running, created) in results.items():
        share = f"{created.median:.3f} s until the pods exist, {created.median / running.median:.0%} of it"
        print(f"| edit to four running ranks | {name} | {running.times()} | {share} |", flush=True)


def late_leader() -> None:
    project = FOLDER / "torch"
    shell(f"rm -rf {project} && cp -r {Path(__file__).parent.parent}/workflows/torch {project}")
    file = project / "podwright.yaml"
    wait = json.dumps({"spec": {"initContainers": [{"name": "late", "image": BASE, "command": ["sleep", "3"]}]}})
    file.write_text(file.read_text().replace("- name: master\n", f"- name: master\n        pod: {wait}\n"))
    command = podwright(project, "run", "--rerun", "--set=processes=2", f"--set=base={REGISTRY}/base/torch:1")
    samples = Samples()
    Samples().time(command)
    for _ in range(3):
        samples.time(command)
    print(f"| torchrun, 1+2+2 processes, rank 0 is 3 s late | podwright | {samples.times()} | 3 runs |", flush=True)
    shell("kubectl delete configmaps -l podwright.io/key --cascade=foreground")


def thousand_pods() -> None:
    project = FOLDER / "thousand"
    write_workflow(project, {"replicas": 1000, "pod": {"spec": {"schedulerName": "none"}}}, {})
    objects = json.loads(shell(" ".join(podwright(project, "render", "--json"))))["objects"]
    (project / "objects.json").write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))
    ours, kubectl, record = Samples(), Samples(), 0
    clear = "kubectl delete --raw '/api/v1/namespaces/default/{}?labelSelector=podwright.io/run'"
    for _ in range(3):
        began = time.perf_counter()
        process = subprocess.Popen(podwright(project, "run"), stderr=subprocess.PIPE)
        next(line for line in process.stderr or [] if line.endswith(b": 1000 ranks\n"))
        ours.seconds.append(time.perf_counter() - began)
        process.terminate()
        ours.memory.append(os.wait4(process.pid, 0)[2].ru_maxrss * 1024)
        record = len(shell("kubectl get configmaps -l podwright.io/key -o jsonpath={.items[0].binaryData}"))
        kubectl.time(["kubectl", "create", "-f", f"{project}/objects.json"])
        for kind in ("pods", "services", "configmaps"):
            shell(clear.format(kind))
    note = f"3 runs; peak {max(ours.memory) // MIB} MiB; a record of {record // 1024} KiB"
    print(f"| create 1,000 pods | podwright | {ours.times()} | {note} |")
    print(f"| create 1,000 pods | kubectl create | {kubectl.times()} | {kubectl.median / ours.median:.1f}× ours |\n")


if __name__ == "__main__":
    os.environ["KUBECONFIG"] = os.environ["PODWRIGHT_TEST_KUBECONFIG"]
    heading("case", "tool", "median", "range", "")
    edit_to_running()
    late_leader()
    thousand_pods()
