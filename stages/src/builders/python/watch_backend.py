"""Notes whether a build backend fails, and which of a project's files it reads. It runs as `sitecustomize`."""

from __future__ import annotations

import os
import sys
from typing import Any

_NOTES = os.path.dirname(os.path.abspath(__file__))
_SOURCES = os.path.join(os.environ["PODWRIGHT_SOURCES"], "")
# These read no source file, or in Python's case are watched too.
_HARMLESS_PROGRAMS = ("git", "hg", "uname", "python")
_PROGRAM_EVENTS = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn")


def _open_note(name: str) -> int:
    return os.open(os.path.join(_NOTES, name), os.O_WRONLY | os.O_CREAT | os.O_APPEND)


def _watch_project() -> None:
    files_read = _open_note("files-read")

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(arguments[0], int):
            name = os.fsdecode(arguments[0])
            for path in {os.path.abspath(name), os.path.realpath(name)}:
                if path.startswith(_SOURCES):
                    os.write(files_read, os.fsencode(path) + b"\0")
        elif event in _PROGRAM_EVENTS:
            program = os.path.basename(str(arguments[0]))
            if event == "os.system" or not program.startswith(_HARMLESS_PROGRAMS):
                os.close(_open_note("ran-a-program"))

    sys.addaudithook(on_event)


def _watch_exit() -> None:
    """The backend goes on in a child. uv's own exit code does not tell its failure from one of the network."""
    child = os.fork()
    if child == 0:
        return
    _, status = os.waitpid(child, 0)
    if not os.WIFEXITED(status):
        os._exit(128 + os.WTERMSIG(status))
    if os.WEXITSTATUS(status) != 0:
        os.close(_open_note("backend-failed"))
    os._exit(os.WEXITSTATUS(status))


# A Python that the backend starts is no backend.
if "PODWRIGHT_IN_BACKEND" not in os.environ:
    os.environ["PODWRIGHT_IN_BACKEND"] = "1"
    os.close(_open_note("backend-ran"))
    _watch_exit()
    # A backend runs in its project's folder, so any other is building somebody else's package.
    if os.path.join(os.getcwd(), "").startswith(_SOURCES):
        os.environ["PODWRIGHT_IN_LOCAL_PROJECT"] = "1"
if "PODWRIGHT_IN_LOCAL_PROJECT" in os.environ:
    _watch_project()
