"""Times commands, and prints tables of the results."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

FOLDER = Path(os.environ.get("BENCH_FOLDER", "/var/tmp/podwright-bench"))
RUNS = 5
MIB = 1 << 20


def shell(command: str, check: bool = True) -> str:
    done = subprocess.run(["bash", "-o", "pipefail", "-c", command], capture_output=True, text=True)
    if check and done.returncode:
        sys.exit(f"{command}\n{done.stderr}")
    return done.stdout.strip()


def workspace(copies: int) -> Path:
    """A project folder whose `code` is the benchmark's sources, as they are before any edit."""
    project = FOLDER / f"size-{copies}"
    shell(f"rm -rf {project} && {Path(__file__).parent}/workspace {project}/code {copies} && sync")
    return project


def edit(file: Path) -> None:
    with file.open("a") as out:
        out.write(f"# edited at {time.time_ns()}\n")


@dataclass
class Samples:
    seconds: list[float] = field(default_factory=list)
    memory: list[int] = field(default_factory=list)
    sent: list[int] = field(default_factory=list)
    unpacked: list[int] = field(default_factory=list)

    def time(self, command: list[str]) -> None:
        with tempfile.TemporaryFile() as log:
            began = time.perf_counter()
            process = subprocess.Popen(command, stdout=log, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
            self.seconds.append(time.perf_counter() - began)
            self.memory.append(usage.ru_maxrss * 1024)
            if status:
                log.seek(0)
                sys.exit(f"{command}\n{log.read().decode()}")

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def times(self) -> str:
        return f"{self.median:.3f} s | {min(self.seconds):.3f}–{max(self.seconds):.3f}"


def mebibytes(sizes: list[int]) -> str:
    return f"{statistics.median(sizes) / MIB:.2f}" if sizes else ""


def heading(*columns: str) -> None:
    print(f"| {' | '.join(columns)} |\n|{' --- |' * len(columns)}", flush=True)
