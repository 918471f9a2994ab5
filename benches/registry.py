"""The benchmark's docker-registry, with two bases, on loopback and behind a slow link."""

import http.client
import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from measure import FOLDER, shell

PORT, SLOW_PORT = 5101, 5102
HOST, SLOW_HOST = f"localhost:{PORT}", f"localhost:{SLOW_PORT}"
ACCEPT = {"Accept": "application/vnd.oci.image.manifest.v1+json, application/vnd.docker.distribution.manifest.v2+json"}


def blobs(repository: str, image: str) -> list[tuple[str, int]]:
    """The layers, then the configuration."""
    connection = http.client.HTTPConnection("127.0.0.1", PORT)
    connection.request("GET", f"/v2/{repository}/manifests/{image}", headers=ACCEPT)
    manifest = json.load(connection.getresponse())
    return [(blob["digest"], blob["size"]) for blob in [*manifest["layers"], manifest["config"]]]


def start(stack: ExitStack) -> None:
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
