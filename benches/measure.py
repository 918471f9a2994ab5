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

    def time(self, command: list[str]) -> str:
        """Returns what the command printed."""
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as log:
            began = time.perf_counter()
            # A child of this process would be charged with Python's own memory.
            status = subprocess.call(["time", "--format=\n%M", *command], stdout=out, stderr=log)
            self.seconds.append(time.perf_counter() - began)
            out.seek(0)
            log.seek(0)
            if status:
                sys.exit(f"{command}\n{log.read()}")
            self.memory.append(int(log.read().split()[-1]) * 1024)
            return out.read()

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def times(self) -> str:
        return f"{self.median:.3f} s | {min(self.seconds):.3f}–{max(self.seconds):.3f}"


def mebibytes(sizes: list[int]) -> str:
    return f"{statistics.median(sizes) / MIB:.2f}" if sizes else ""


def heading(*columns: str) -> None:
    print(f"| {' | '.join(columns)} |\n|{' --- |' * len(columns)}", flush=True)
