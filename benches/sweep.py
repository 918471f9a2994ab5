"""A sweep of 1,000 cells against one of 100, on the test cluster's API server.

No pod is scheduled: this script reports each as succeeded, as a kubelet would. So the times are Podwright's and the API
server's, and not those of starting containers. `sweep.py CELLS PARALLEL` runs a smaller sweep.
"""

import http.client
import json
import os
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from measure import FOLDER, MIB, RUNS, Samples, heading, shell, workspace

REGISTRY = os.environ.get("PODWRIGHT_TEST_REGISTRY", "")
PROXY_LOG = FOLDER / "sweep-proxy.log"
KUBECONFIG = FOLDER / "sweep-kubeconfig"
ENDED = {"name": "main", "state": {"terminated": {"exitCode": 0, "message": "loss=0.5\n"}}}
SUCCEEDED = {
    "phase": "Succeeded",
    "conditions": [{"type": "PodReadyToStartContainers", "status": "True"}],
    "containerStatuses": [ENDED],
}


def start_proxy(stack: ExitStack) -> str:
    """Podwright reaches the cluster through `kubectl proxy`, which logs each request."""
    log = stack.enter_context(PROXY_LOG.open("w"))
    proxy = subprocess.Popen(["kubectl", "proxy", "--port=0", "-v=6"], stdout=subprocess.PIPE, stderr=log, text=True)
    stack.callback(proxy.terminate)
    address = next(iter(proxy.stdout or [])).split()[-1]
    contexts = [{"name": "proxy", "context": {"cluster": "proxy"}}]
    clusters = [{"name": "proxy", "cluster": {"server": f"http://{address}"}}]
    KUBECONFIG.write_text(json.dumps({"current-context": "proxy", "contexts": contexts, "clusters": clusters}))
    return address


def end_pods(address: str, namespace: str) -> None:
    pods = f"/api/v1/namespaces/{namespace}/pods"
    watch, patches = http.client.HTTPConnection(address), http.client.HTTPConnection(address)
    watch.request("GET", f"{pods}?watch=1&resourceVersion=0")
    try:
        for line in watch.getresponse():
            event = json.loads(line)
            if event["type"] == "ADDED":
                path = f"{pods}/{event['object']['metadata']['name']}/status"
                kind = {"Content-Type": "application/merge-patch+json"}
                patches.request("PATCH", path, json.dumps({"status": SUCCEEDED}), kind)
                patches.getresponse().read()
    except (OSError, http.client.HTTPException):
        return  # The proxy has ended.


def requests(namespace: str) -> list[str]:
    return [
        line for line in PROXY_LOG.read_text().splitlines() if f"/namespaces/{namespace}/" in line and "url=" in line
    ]


def count_watches(namespace: str) -> int:
    """The server ends a watch after five minutes. The request that resumes it differs only in its version."""
    urls = [line.split('url="')[1].split('"')[0] for line in requests(namespace) if "watch=true" in line]
    return len({url.split("&resourceVersion=")[0] for url in urls})


def write_workflow(project: Path, cells: int, parallel: int) -> None:
    role = {
        "name": "r",
        "image": f"{REGISTRY}/base/busybox:1",
        "workspaces": ["code"],
        "command": ["train", "${{ matrix.seed }}"],
        "pod": {"spec": {"schedulerName": "none"}},
    }
    job = {"matrix": {"seed": list(range(cells))}, "maxParallel": parallel, "roles": [role]}
    workflow = {"version": 1, "name": "bench", "workspaces": {"code": {"path": "code"}}, "jobs": {"j": job}}
    (project / "podwright.yaml").write_text(json.dumps(workflow))


def count(summary: dict[str, Any], kind: str, result: str) -> int:
    return sum(stage["kind"] == kind and stage["result"] == result for stage in summary["stages"])


def sweep(stack: ExitStack, address: str, project: Path, cells: int, parallel: int) -> Samples:
    """Prints the rows of one size, and returns the samples of its cached runs."""
    namespace = f"bench-sweep-{cells}-{time.time_ns() % 100_000}"
    shell(f"kubectl create namespace {namespace} && rm -rf {FOLDER}/sweep-cache")
    stack.callback(shell, f"kubectl delete namespace {namespace} --wait=false")
    shell(f"kubectl wait --for=create --namespace {namespace} serviceaccount/default")
    threading.Thread(target=end_pods, args=(address, namespace), daemon=True).start()
    write_workflow(project, cells, parallel)
    command = ["env", f"KUBECONFIG={KUBECONFIG}", os.environ["PODWRIGHT"], "run", "--json", "--backend=kubernetes"]
    command += [f"--file={project}", f"--namespace={namespace}", f"--registry={REGISTRY}/{namespace}"]
    command += [f"--cache-dir={FOLDER}/sweep-cache"]

    first = Samples()
    summary = json.loads(first.time(command))
    watches = count_watches(namespace)
    work = ", ".join(f"{count(summary, kind, 'ran')} {kind}" for kind in ("build", "push", "launch"))
    print(f"| {cells} cells, first run | {first.times()} | {first.memory[0] // MIB} | {work}; {watches} watches |")

    cached = Samples()
    before = len(requests(namespace))
    for _ in range(RUNS):
        if count(json.loads(cached.time(command)), "launch", "cached") != cells:
            sys.exit("not every cell was cached")
    each = f"requests to the API server: {(len(requests(namespace)) - before) / RUNS:.0f}"
    print(f"| {cells} cells, all cached | {cached.times()} | {max(cached.memory) // MIB} | {each} |", flush=True)
    return cached


def main(cells: int = 1000, parallel: int = 32) -> None:
    os.environ["KUBECONFIG"] = os.environ["PODWRIGHT_TEST_KUBECONFIG"]
    project = workspace(1)
    heading("case", "median", "range", "peak MiB", "")
    with ExitStack() as stack:
        address = start_proxy(stack)
        small = sweep(stack, address, project, max(cells // 10, 1), parallel)
        large = sweep(stack, address, project, cells, parallel)
    print(f"\nCached, the large sweep takes {large.median / small.median:.1f}× the time of the small one.\n")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
