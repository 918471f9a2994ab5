"""From a saved file to three running ranks on the test Slurm: `run` and `dev`, beside rsync and beside Apptainer."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from measure import FOLDER, Samples, heading, shell, workspace

STATE = Path(os.environ.get("SLURM_STATE", ""))
HOME = STATE / "home"
BASE = f"{os.environ.get('PODWRIGHT_TEST_REGISTRY')}/base/debian:1"
RANKS = 3
EDITS = 15
IMAGE_BUILDS = 3
# In one of the large layers, so that the edit is not the cheapest kind.
EDITED = "part1/transformers/trainer.py"
# Each tool's ranks say in this file which edit they have, so that one clock times them all.
MARKS = HOME / "marks/seen"
PROGRAM = f"tail -n 1 {EDITED} >>{MARKS}"
SSH = f"ssh -oControlMaster=auto -oControlPersist=10m -S {FOLDER}/ssh"
SBATCH = f"{SSH} login sbatch --output=/dev/null --nodes={RANKS} --ntasks={RANKS} --chdir=code job.sh"


def save(project: Path) -> str:
    mark = f"# edit-{time.time_ns()}"
    with (project / "code" / EDITED).open("a") as out:
        out.write(f"{mark}\n")
    return mark


def wait_for(mark: str) -> None:
    deadline = time.monotonic() + 600
    while MARKS.read_text().count(mark) < RANKS:
        if time.monotonic() > deadline:
            sys.exit(f"the ranks never saw {mark}")
        time.sleep(0.002)


def time_edit(project: Path, launch: Callable[[str], list[str]]) -> float:
    # Slurm schedules once a second, and no tool may keep the same place in that second.
    time.sleep(2 + random.random())
    began = time.perf_counter()
    mark = save(project)
    with subprocess.Popen(launch(mark), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        wait_for(mark)
        seconds = time.perf_counter() - began
        if process.wait():
            sys.exit(f"{process.args!r}\n{process.communicate()[1].decode()}")
    return seconds


def podwright(project: Path, command: str) -> list[str]:
    return [os.environ["PODWRIGHT"], command, f"--file={project}", f"--cache-dir={FOLDER}/slurm-cache"]


def prepare() -> Path:
    project = workspace(1)
    volume = {"hostPath": {"path": str(MARKS.parent)}, "mountPath": str(MARKS.parent)}
    role = {"name": "r", "replicas": RANKS, "image": BASE, "workspaces": ["code"], "volumes": [volume]}
    job = {"spread": True, "roles": [{**role, "command": PROGRAM}]}
    workflow = {"version": 1, "name": "bench", "backend": "slurm", "slurm": {"host": "login"}, "jobs": {"j": job}}
    (project / "podwright.yaml").write_text(json.dumps({**workflow, "workspaces": {"code": {"path": "code"}}}))
    shell(f"{SSH} login 'mkdir -p marks code && touch {MARKS}'")
    (HOME / "job.sh").write_text(f"#!/bin/sh\nsrun sh -c '{PROGRAM}'\n")
    # The image's job never opens it, since a SIF file cannot be mounted here. So its time is a lower bound.
    (HOME / "image.sh").write_text(f'#!/bin/sh\nsrun sh -c "echo \\"$1\\" >>{MARKS}"\n')
    shell(f"apptainer build --force --sandbox --no-https --disable-cache {project}/base docker://{BASE}")
    (project / "image.def").write_text(
        f"Bootstrap: localimage\nFrom: {project}/base\n%files\n{project}/code /ws/code\n"
    )
    return project


def with_dev(project: Path) -> Samples:
    samples = Samples()
    mark = save(project)
    with subprocess.Popen(podwright(project, "dev"), stdin=subprocess.DEVNULL, stdout=sys.stderr) as process:
        try:
            wait_for(mark)
            for _ in range(EDITS + 1):
                time.sleep(1)
                began = time.perf_counter()
                wait_for(save(project))
                samples.seconds.append(time.perf_counter() - began)
        finally:
            process.send_signal(signal.SIGINT)
    del samples.seconds[0]
    return samples


def print_target(what: str, target: str, ratio: float, is_met: bool) -> None:
    print(f"| {what} | {target} | {ratio:.2f}× | {'met' if is_met else '**missed**'} |")


def main() -> None:
    os.environ["PATH"] = f"{STATE}/bin:{os.environ['PATH']}:{os.environ['SLURM_APPTAINER']}/bin"
    os.environ["XDG_STATE_HOME"] = str(FOLDER / "state")
    project = prepare()
    rsync = f"rsync -a --delete -e '{SSH}' {project}/code/ login:code/"

    def run_podwright(_mark: str) -> list[str]:
        return podwright(project, "run")

    def run_plainly(_mark: str) -> list[str]:
        return ["sh", "-c", f"{rsync} && {SBATCH}"]

    def run_image(mark: str) -> list[str]:
        build = f"apptainer --silent build --force {project}/image.sif {project}/image.def"
        copy = f"{SSH} login 'cat >image.sif' <{project}/image.sif"
        return ["sh", "-c", f"{build} && {copy} && {SBATCH.replace('job.sh', 'image.sh')} \"'{mark}'\""]

    ours, plain, image = Samples(), Samples(), Samples()
    for number in range(EDITS + 1):
        for samples, launch in ((ours, run_podwright), (plain, run_plainly)):
            seconds = time_edit(project, launch)
            # The first round sends everything.
            if number > 0:
                samples.seconds.append(seconds)
    for _ in range(IMAGE_BUILDS):
        image.seconds.append(time_edit(project, run_image))
    warm = with_dev(project)

    heading("from an edit to three running ranks", "median", "range")
    print(f"| podwright run, in Apptainer | {ours.times()} |")
    print(f"| podwright dev, in Apptainer | {warm.times()} |")
    print(f"| rsync and sbatch, with no container | {plain.times()} |")
    print(f"| apptainer build, copy and sbatch | {image.times()} |\n")
    heading("what", "target", "measured", "")
    ratio = image.median / ours.median
    print_target("run: faster than rebuilding the image", "at least 10×", ratio, ratio >= 10)
    ratio = ours.median / plain.median
    print_target("run: its time against rsync and sbatch", "at most 1.5×", ratio, ratio <= 1.5)
    ratio = plain.median / warm.median
    print_target("dev: faster than rsync and sbatch", "at least 3×", ratio, ratio >= 3)


if __name__ == "__main__":
    main()
