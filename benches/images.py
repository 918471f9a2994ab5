"""From sources to a pushed image: Podwright and its peers in turn, into one docker-registry on loopback."""

import hashlib
import http.client
import json
import random
import statistics
import subprocess
import sys
import tarfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from chart import draw
from measure import FOLDER, MIB, RUNS, Samples, edit, heading, mebibytes, shell, workspace
from tools import Buildah, BuildKit, Crane, Podwright, Tool

PORT, SLOW_PORT = 5101, 5102
HOST, SLOW_HOST = f"localhost:{PORT}", f"localhost:{SLOW_PORT}"
EDITED_FILES = 20
FIRST, EDIT, UNCHANGED, SLOW = "first build", "one line edited", "nothing changed", "one line edited, slow link"
ACCEPT = {"Accept": "application/vnd.oci.image.manifest.v1+json, application/vnd.docker.distribution.manifest.v2+json"}


def ask(method: str, path: str) -> bytes:
    connection = http.client.HTTPConnection("127.0.0.1", PORT)
    connection.request(method, f"/v2/{path}", headers=ACCEPT)
    return connection.getresponse().read()


def blobs(repository: str, image: str) -> list[tuple[str, int]]:
    """The layers, then the configuration."""
    manifest = json.loads(ask("GET", f"{repository}/manifests/{image}"))
    return [(blob["digest"], blob["size"]) for blob in [*manifest["layers"], manifest["config"]]]


class Contest:
    """One project, built again and again by each tool."""

    def __init__(self, project: Path) -> None:
        self.project = project
        self.results: dict[str, dict[Tool, Samples]] = defaultdict(lambda: defaultdict(Samples))
        self.repositories: dict[Tool, str] = {}
        self.last: dict[Tool, list[tuple[str, int]]] = {}
        self.sources = sorted(project.rglob("*.py"))
        self.random = random.Random(1)

    def build(self, case: str, tool: Tool, host: str = HOST) -> None:
        if case == FIRST:
            tool.forget(host)
            self.repositories[tool], self.last[tool] = f"r{time.time_ns()}", blobs("base", "1")
        repository, samples = self.repositories[tool], self.results[case][tool]
        # What one tool left for the disk to write must not slow the next.
        shell("sync")
        samples.time(tool.command(self.project, host, repository))
        before, now = self.last[tool], blobs(repository, tool.image(self.project, HOST, repository))
        kept = next((n for n, pair in enumerate(zip(before, now, strict=False)) if pair[0] != pair[1]), len(now))
        samples.sent.append(sum(size for digest, size in now if (digest, size) not in before))
        samples.unpacked.append(sum(size for _, size in now[kept:-1]))
        self.last[tool] = now

    def rounds(self, case: str, tools: list[Tool], count: int = RUNS, host: str = HOST) -> None:
        for _ in range(count):
            if case in (EDIT, SLOW):
                edit(self.random.choice(self.sources))
            for tool in tools:
                self.build(case, tool, host)

    def usual_cases(self, tools: list[Tool]) -> None:
        self.rounds(FIRST, tools)
        self.rounds(UNCHANGED, tools)
        self.rounds(EDIT, tools)

    def check_files(self, tool: Tool) -> None:
        repository = self.repositories[tool]
        image = tool.image(self.project, HOST, repository)
        name = f"{HOST}/{repository}{'@' if ':' in image else ':'}{image}"
        export = subprocess.Popen(["crane", "export", name, "-"], stdout=subprocess.PIPE)
        shipped = {}
        with tarfile.open(fileobj=export.stdout, mode="r|") as archive:
            for member in archive:
                if member.isfile() and member.name.startswith("ws/") and (file := archive.extractfile(member)):
                    shipped[self.project / member.name[3:]] = hashlib.sha256(file.read()).digest()
        files = (path for path in (self.project / "code").rglob("*") if path.is_file())
        if export.wait() or shipped != {path: hashlib.sha256(path.read_bytes()).digest() for path in files}:
            sys.exit(f"the image of {tool.name} does not hold the workspace's files")

    def fastest_peer(self, case: str) -> Tool:
        peers = (tool for tool in self.results[case] if not isinstance(tool, Podwright))
        return min(peers, key=lambda tool: self.results[case][tool].median)

    def report(self, ours: Tool, cases: list[str], suffix: str = "") -> None:
        for case in cases:
            for tool, samples in self.results[case].items():
                ratio = f"{samples.median / self.results[case][ours].median:.1f}×"
                sizes = f"{mebibytes(samples.sent)} | {mebibytes(samples.unpacked)} | {max(samples.memory) // MIB}"
                print(f"| {case}{suffix} | {tool.name} | {samples.times()} | {ratio} | {sizes} |", flush=True)


def start_registry(stack: ExitStack) -> None:
    storage = {"filesystem": {"rootdirectory": f"{FOLDER}/registry"}}
    log = {"level": "error", "accesslog": {"disabled": True}}
    settings = {"version": "0.1", "log": log, "storage": storage, "http": {"addr": f"127.0.0.1:{PORT}", "secret": "s"}}
    (FOLDER / "registry.yml").write_text(json.dumps(settings))
    shell(f"rm -rf {FOLDER}/registry")
    link = [sys.executable, f"{Path(__file__).parent}/slow_link.py", str(SLOW_PORT), str(PORT)]
    for command in (["docker-registry", "serve", f"{FOLDER}/registry.yml"], link):
        stack.callback(subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).terminate)
    shell(f"curl -s --retry 20 --retry-connrefused --retry-delay 1 --noproxy '*' {HOST}/v2/")
    for tag, program in ((1, "busybox"), (2, "dash")):
        shell(f"tar -C /usr -cf {FOLDER}/base.tar bin/{program}")
        shell(f"crane append --oci-empty-base -f {FOLDER}/base.tar -t {HOST}/base:{tag}")
        shell(f"crane mutate {HOST}/base:{tag} --set-platform linux/$(dpkg --print-architecture) --cmd sh")


def floor(contest: Contest, ours: Tool) -> tuple[float, float]:
    """A bare walk, and the requests that show an image to be whole, side by side."""
    walk = float(shell(f"cargo bench --locked --quiet --bench floors -- walk {contest.project}/code"))
    repository = contest.repositories[ours]
    paths = [f"{repository}/blobs/{digest}" for digest, _ in contest.last[ours]]
    paths += ["base/manifests/1", f"{repository}/manifests/{ours.image(contest.project, HOST, repository)}"]
    times = []
    with ThreadPoolExecutor(4) as pool:
        for _ in range(RUNS):
            began = time.perf_counter()
            list(pool.map(lambda path: ask("HEAD", path), paths))
            times.append(time.perf_counter() - began)
    return walk, statistics.median(times)


def main(stack: ExitStack) -> None:
    start_registry(stack)
    ours, eight, buildkit = Podwright(), Podwright(roles=8), BuildKit()
    eight.name = "podwright, 8 roles on 2 bases"
    peers = [Crane(piped=False), Crane(piped=True), Buildah()]
    if daemon := buildkit.start():
        stack.callback(daemon.wait)
        stack.callback(daemon.terminate)
        peers.append(buildkit)
    else:
        print(f"Docker does not start here; see {FOLDER}/docker.log.\n")

    heading("case", "tool", "median", "range", "against ours", "MiB sent", "MiB unpacked again", "peak MiB")
    usual = Contest(workspace(1))
    usual.usual_cases([ours, eight, *peers])
    for tool in [ours, *peers]:
        usual.check_files(tool)
    # The cases that take long are run only against the peer that was fastest at an edit.
    rival = usual.fastest_peer(EDIT)
    usual.rounds(EDIT, [ours, eight, rival], EDITED_FILES - RUNS)
    usual.rounds("warming up", [ours, rival], 1, SLOW_HOST)
    usual.rounds(SLOW, [ours, rival], host=SLOW_HOST)
    cases = [FIRST, EDIT, UNCHANGED, SLOW]
    usual.report(ours, cases)
    bars = {case: {tool.name: samples.median for tool, samples in usual.results[case].items()} for case in cases}
    (FOLDER / "chart.svg").write_text(draw(bars))
    walk, requests = floor(usual, ours)

    large = Contest(workspace(10))
    large.rounds(FIRST, [ours])
    large.build(FIRST, rival)
    del large.results[FIRST][rival]
    large.rounds(UNCHANGED, [ours])
    large.rounds(EDIT, [ours, rival])
    large.check_files(ours)
    large.report(ours, [FIRST, EDIT, UNCHANGED], ", ten times the size")

    heavy = Contest(FOLDER / "heavy")
    shell(f"mkdir -p {heavy.project}/code && head -c 4G /dev/urandom >{heavy.project}/code/weights")
    heavy.build(FIRST, ours)
    heavy.report(ours, [FIRST], ", one 4 GiB file of noise, once")
    print(f"\nFloors: a bare parallel walk takes {walk:.3f} s, and the registry's answers {requests:.3f} s.\n")
    shell(f"cd {FOLDER} && rm -rf heavy size-10 registry podwright-cache-* layer.tar")


if __name__ == "__main__":
    with ExitStack() as resources:
        main(resources)
