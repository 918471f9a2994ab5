"""Podwright and its peers. Each puts a project's `code` at /ws/code on a base, and pushes that as `REPOSITORY:1`."""

import json
import os
import subprocess
import time
from pathlib import Path

from measure import FOLDER, shell


class Tool:
    name = ""

    def forget(self, host: str) -> None:
        """Empties the tool's cache, all but the base."""

    def command(self, project: Path, host: str, repository: str) -> list[str]:
        raise NotImplementedError

    def image(self, printed: str) -> str:
        """The tag or digest that a command pushed."""
        return "1"


class Podwright(Tool):
    def __init__(self, roles: int = 1) -> None:
        self.program = os.environ["PODWRIGHT"]
        self.roles = roles
        self.name = "podwright" if roles == 1 else f"podwright, {roles} roles on 2 bases"
        self.cache = FOLDER / f"podwright-cache-{roles}"

    def forget(self, host: str) -> None:
        shell(f"rm -rf {self.cache}")

    def command(self, project: Path, host: str, repository: str) -> list[str]:
        bases = [f"{host}/base:1", f"{host}/base:2"]
        roles = [{"name": f"r{n}", "image": bases[n % 2], "workspaces": ["code"]} for n in range(self.roles)]
        workflow = {
            "version": 1,
            "name": "b",
            "workspaces": {"code": {"path": "code"}},
            "jobs": {"j": {"roles": roles}},
        }
        (project / "podwright.yaml").write_text(json.dumps(workflow))
        flags = [f"--file={project}", f"--registry={host}/{repository}", f"--cache-dir={self.cache}"]
        return [self.program, "build", *flags]

    def image(self, printed: str) -> str:
        return printed.splitlines()[0].split("@")[1]


class StaticPodwright(Podwright):
    def __init__(self) -> None:
        super().__init__()
        self.program = os.environ["BENCH_STATIC"]
        self.name = "podwright, static"
        self.cache = FOLDER / "podwright-cache-static"


class Crane(Tool):
    def __init__(self, piped: bool) -> None:
        self.piped = piped
        self.name = "tar into crane" if piped else "tar, then crane"

    def command(self, project: Path, host: str, repository: str) -> list[str]:
        tar = f"tar -C {project} --transform s,^,ws/,S -cf"
        append = f"crane append -b {host}/base:1 -t {host}/{repository}:1 -f"
        layer = FOLDER / "layer.tar"
        return ["sh", "-c", f"{tar} - code | {append} -" if self.piped else f"{tar} {layer} code && {append} {layer}"]


def dockerfile(project: Path, host: str) -> str:
    (project / "Dockerfile").write_text(f"FROM {host}/base:1\nCOPY . /ws/code\n")
    return f"-f {project}/Dockerfile {project}/code"


class Buildah(Tool):
    name = "buildah"
    program = f"buildah --root {FOLDER}/buildah --runroot {FOLDER}/buildah-run --storage-driver overlay"

    def forget(self, host: str) -> None:
        shell(f"{self.program} rmi --all --force && {self.program} pull --tls-verify=false {host}/base:1")

    def command(self, project: Path, host: str, repository: str) -> list[str]:
        tag = f"{host}/{repository}:1"
        build = f"{self.program} build --layers --tls-verify=false -t {tag} {dockerfile(project, host)}"
        return ["sh", "-c", f"{build} && {self.program} push --tls-verify=false {tag}"]


class BuildKit(Tool):
    name = "Docker with BuildKit"
    program = f"DOCKER_BUILDKIT=1 {FOLDER}/docker/usr/bin/docker -H unix://{FOLDER}/docker.sock"

    def start(self) -> "subprocess.Popen[bytes] | None":
        """A daemon of the benchmark's own, if one can run here."""
        (FOLDER / "daemon.json").write_text("{}")
        places = {"data-root": "docker-data", "exec-root": "docker-run", "pidfile": "docker.pid"}
        flags = [f"--{flag}={FOLDER}/{name}" for flag, name in places.items()]
        flags += [f"--config-file={FOLDER}/daemon.json", f"--host=unix://{FOLDER}/docker.sock"]
        flags += ["--bridge=none", "--iptables=false", "--ip-forward=false"]
        with (FOLDER / "docker.log").open("w") as log:
            daemon = subprocess.Popen([f"{FOLDER}/docker/usr/sbin/dockerd", *flags], stdout=log, stderr=log)
        for _ in range(60):
            if shell(f"{self.program} info >/dev/null && echo up", check=False):
                return daemon
            if daemon.poll() is not None:
                break
            time.sleep(0.5)
        daemon.terminate()
        return None

    def forget(self, host: str) -> None:
        shell(f"{self.program} system prune --all --force && {self.program} pull {host}/base:1")

    def command(self, project: Path, host: str, repository: str) -> list[str]:
        tag = f"{host}/{repository}:1"
        return ["sh", "-c", f"{self.program} build -t {tag} {dockerfile(project, host)} && {self.program} push {tag}"]
