"""From a saved file to every rank's first new line, in pods that stay: `dev` beside Tilt, and beside `run`."""

import json
import os
import queue
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from measure import FOLDER, MIB, Samples, heading, shell, workspace

from launch import BASE, REGISTRY, podwright, write_workflow

EDITS = 15
IDLE_SECONDS = 60
PROGRAM = "echo $(tail -n 1 /ws/code/train.py) from $(hostname); exec sleep 600"
# Tilt copies files with `tar`. This one then restarts the program, so the restart costs Tilt no step of its own.
TAR = '#!/bin/sh\n/bin/busybox tar "$@" && kill "$(cat /tmp/pid)"\n'
RESTARTING = f"trap exit TERM; while :; do sh -c '{PROGRAM}' & echo $! >/tmp/pid; wait; done"


class Watched:
    """A command whose lines are timed as they come."""

    def __init__(self, command: list[str], folder: Path, variables: dict[str, str] | None = None) -> None:
        self.process = subprocess.Popen(
            command,
            cwd=folder,
            env={**os.environ, **(variables or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.lines: queue.Queue[tuple[float, str]] = queue.Queue()
        threading.Thread(target=self.read, daemon=True).start()

    def read(self) -> None:
        for line in self.process.stdout or []:
            self.lines.put((time.perf_counter(), line))

    def wait_for(self, mark: str, ranks: int) -> float:
        """Returns when the last rank printed the mark."""
        hosts: set[str] = set()
        printed = ""
        while True:
            try:
                moment, line = self.lines.get(timeout=180)
            except queue.Empty:
                self.process.kill()
                sys.exit(f"{self.process.args!r} never printed {mark}:\n{printed}")
            printed += line
            hosts.update(re.findall(rf"{mark} from (\S+)", line))
            if len(hosts) == ranks:
                return moment

    def stop(self) -> None:
        self.process.send_signal(signal.SIGINT)
        self.process.wait()


def save(project: Path) -> str:
    mark = f"edit-{time.time_ns()}"
    (project / "code/train.py").write_text(f'print("step 0")\n# {mark}\n')
    return mark


def time_edits(tool: Watched, project: Path, ranks: int) -> Samples:
    samples = Samples()
    for number in range(EDITS + 2):
        time.sleep(1)
        began = time.perf_counter()
        seconds = tool.wait_for(save(project), ranks) - began
        # The first two warm up.
        if number >= 2:
            samples.seconds.append(seconds)
    return samples


def prepare(project: Path, ranks: int) -> str:
    write_workflow(project, {"replicas": ranks, "command": PROGRAM}, {"code": {"path": "code"}})
    return save(project)


def clear() -> None:
    shell("kubectl delete deployments,pods --all --grace-period=1")


def with_dev(project: Path, ranks: int, cost_lines: list[str] | None = None) -> Samples:
    """Adds to `cost_lines` what an edit sends, and what idling takes."""
    mark = prepare(project, ranks)
    tool = Watched(podwright(project, "dev"), project)
    tool.wait_for(mark, ranks)
    time.sleep(5)
    samples = time_edits(tool, project, ranks)
    if cost_lines is not None:
        cost_lines.extend(costs(tool, project, ranks))
    tool.stop()
    clear()
    return samples


def with_tilt(project: Path, ranks: int) -> Samples:
    mark = prepare(project, ranks)
    tools = project / "tilt/usr/local/bin"
    tools.mkdir(parents=True, exist_ok=True)
    (tools / "tar").write_text(TAR)
    (tools / "tar").chmod(0o755)
    path = {"name": "PATH", "value": "/usr/local/bin:/bin"}
    container = {"name": "main", "image": f"{REGISTRY}/tilt", "command": ["/bin/sh", "-c", RESTARTING], "env": [path]}
    labels = {"app": "tilt"}
    template = {"metadata": {"labels": labels}, "spec": {"containers": [container]}}
    spec = {"replicas": ranks, "selector": {"matchLabels": labels}, "template": template}
    deployment = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "r"}, "spec": spec}
    (project / "ranks.json").write_text(json.dumps(deployment))
    pack = "tar --transform s,^code,ws/code,S -cf - code -C tilt usr"
    (project / "Tiltfile").write_text(
        "allow_k8s_contexts(k8s_context())\n"
        "version_settings(check_updates=False)\n"
        f"custom_build('{REGISTRY}/tilt', '{pack} | crane append -b {BASE} -t $EXPECTED_REF -f -', ['code'],\n"
        "             skips_local_docker=True, disable_push=True, live_update=[sync('code', '/ws/code')])\n"
        "k8s_yaml('ranks.json')\n"
    )
    variables = {"HOME": f"{FOLDER}/tilt-home", "TILT_DISABLE_ANALYTICS": "1"}
    tool = Watched([f"{FOLDER}/tilt/bin/tilt", "up", "--stream", "--port=0"], project, variables)
    tool.wait_for(mark, ranks)
    time.sleep(5)
    samples = time_edits(tool, project, ranks)
    tool.stop()
    clear()
    return samples


def with_run(project: Path, ranks: int) -> Samples:
    prepare(project, ranks)
    samples = Samples()
    for number in range(6):
        began = time.perf_counter()
        mark = save(project)
        tool = Watched(podwright(project, "run"), project)
        seconds = tool.wait_for(mark, ranks) - began
        # The first brings the image to the nodes.
        if number:
            samples.seconds.append(seconds)
        tool.stop()
        clear()
    return samples


def rank_processes(task: str) -> list[Path]:
    """The nodes share this machine, so it sees the pods' processes."""
    found = shell(f"grep -lsaP 'internal\\x00{task}\\x00' /proc/[0-9]*/cmdline", check=False)
    folders = [Path(file).parent for file in found.split()]
    return [folder for folder in folders if b"PODWRIGHT_RUN=bench-" in (folder / "environ").read_bytes()]


def field(file: Path, name: str) -> int:
    return int(file.read_text().split(f"{name}:")[1].split()[0])


def cpu_seconds(process: Path) -> float:
    after_name = (process / "stat").read_text().rsplit(")", 1)[1].split()
    return (int(after_name[11]) + int(after_name[12])) / os.sysconf("SC_CLK_TCK")


def costs(tool: Watched, project: Path, ranks: int) -> list[str]:
    agent, stream = rank_processes("agent")[0], rank_processes("agent-stream")[0]
    before = field(stream / "io", "rchar")
    tool.wait_for(save(project), ranks)
    sent = field(stream / "io", "rchar") - before
    size = (project / "code/train.py").stat().st_size

    processes = {"the agent": agent, "its stream": stream, "dev": Path(f"/proc/{tool.process.pid}")}
    used = {name: cpu_seconds(process) for name, process in processes.items()}
    time.sleep(IDLE_SECONDS)
    lines = [f"An edit to a file of {size} bytes sends each rank {sent} bytes."]
    for name, process in processes.items():
        share = (cpu_seconds(process) - used[name]) / IDLE_SECONDS
        memory = field(process / "status", "VmRSS") * 1024 / MIB
        lines.append(f"Idle for {IDLE_SECONDS} s, {name} takes {share:.2%} of a core and {memory:.1f} MiB.")
    return lines


def row(case: str, tool: str, samples: Samples, reference: Samples | None = None, of: str = "dev's") -> None:
    ratio = f"{samples.median / reference.median:.1f}× {of}" if reference else ""
    print(f"| {case} | {tool} | {samples.times()} | {ratio} |", flush=True)


def main() -> None:
    os.environ["KUBECONFIG"] = os.environ["PODWRIGHT_TEST_KUBECONFIG"]
    heading("case", "tool", "median", "range", "")
    project = workspace(1)
    cost_lines: list[str] = []
    usual = with_dev(project, 4, cost_lines)
    row("one line, 4 ranks", "podwright dev", usual)
    row("one line, 4 ranks", "Tilt", with_tilt(project, 4), usual)
    row("one line, 4 ranks", "podwright run", with_run(project, 4), usual)
    sixteen = with_dev(project, 16)
    row("one line, 16 ranks", "podwright dev", sixteen)
    row("one line, 16 ranks", "Tilt", with_tilt(project, 16), sixteen)
    row("ten times the workspace, 4 ranks", "podwright dev", with_dev(workspace(10), 4), usual, "the usual")
    print("", *cost_lines, "", sep="\n")


if __name__ == "__main__":
    main()
