"""Has tools build one project in turn, and keeps what each build cost."""

import hashlib
import random
import subprocess
import sys
import tarfile
import time
from collections import defaultdict
from pathlib import Path

from measure import MIB, RUNS, Samples, edit, mebibytes, shell
from registry import HOST, blobs
from tools import Podwright, Tool

FIRST, EDIT, UNCHANGED, SLOW = "first build", "one line edited", "nothing changed", "one line edited, slow link"


class Contest:
    def __init__(self, project: Path) -> None:
        self.project = project
        self.results: dict[str, dict[Tool, Samples]] = defaultdict(lambda: defaultdict(Samples))
        self.repositories: dict[Tool, str] = {}
        self.images: dict[Tool, str] = {}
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
        self.images[tool] = tool.image(samples.time(tool.command(self.project, host, repository)))
        before, now = self.last[tool], blobs(repository, self.images[tool])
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
        for case in (FIRST, UNCHANGED, EDIT):
            self.rounds(case, tools)
        for tool in tools:
            self.check_files(tool)

    def check_files(self, tool: Tool) -> None:
        repository, image = self.repositories[tool], self.images[tool]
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
