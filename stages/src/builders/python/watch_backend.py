"""Notes whether a build backend fails, and what a local project's backend reads. It runs as `sitecustomize`."""

from __future__ import annotations

import os
import sys
from typing import Any

_NOTES = os.path.dirname(os.path.abspath(__file__))
# The copy that backends work in, and the user's folder that it stands for.
_SOURCES = os.path.join(os.environ["PODWRIGHT_SOURCES"], "")
_ORIGINALS = os.environ["PODWRIGHT_ORIGINALS"]
# These read no source file, or in Python's case are watched too.
_HARMLESS_PROGRAMS = ("git", "hg", "uname", "python")
_PROGRAM_EVENTS = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn")
# What git answers to these does not change with a commit.
_GIT_WORDS_WITHOUT_HISTORY = {"--show-toplevel", "check-ignore", "ls-files", "--version"}


def _note(name: str, path: str = "") -> None:
    file = os.open(os.path.join(_NOTES, name), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.write(file, os.fsencode(path) + b"\0")
    os.close(file)


class _Watcher:
    def __init__(self, project: str) -> None:
        self.project = os.path.join(project, "")
        self.real_stat = os.stat
        self.seen_outside: set[str] = set()

    def start(self) -> None:
        sys.addaudithook(self.on_event)
        # `os.path.exists` raises no audit event.
        stat = self.stat
        for supported in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
            supported.add(stat)
        os.stat = stat

    def stat(self, path: Any, **options: Any) -> os.stat_result:
        if not isinstance(path, int) and options.get("dir_fd") is None:
            self.fetch_if_outside(os.path.abspath(os.fsdecode(path)))
        return self.real_stat(path, **options)

    def on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(arguments[0], int):
            name = os.fsdecode(arguments[0])
            for path in {os.path.abspath(name), os.path.realpath(name)}:
                if path.startswith(_SOURCES):
                    self.fetch_if_outside(path)
                    _note("read-git-history" if ".git" in path.split(os.sep) else "files-read", path)
        elif event in _PROGRAM_EVENTS:
            program = os.path.basename(str(arguments[0]))
            if event == "os.system" or not program.startswith(_HARMLESS_PROGRAMS):
                _note("ran-a-program")
            elif program == "git" and _GIT_WORDS_WITHOUT_HISTORY.isdisjoint(map(str, arguments[1])):
                _note("read-git-history")

    def fetch_if_outside(self, path: str) -> None:
        """Brings a file from above the project into the copy, as when a setup.py reads `../requirements.txt`."""
        is_outside = path.startswith(_SOURCES) and not path.startswith(self.project)
        if not is_outside or path in self.seen_outside or ".git" in path.split(os.sep):
            return
        self.seen_outside.add(path)
        _note("files-outside", path)
        original = os.path.join(_ORIGINALS, path[len(_SOURCES) :])
        if os.path.isfile(original) and not os.path.lexists(path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(original, "rb") as source, open(path, "wb") as copy:
                copy.write(source.read())


def _watch_exit() -> None:
    """The backend goes on in a child. uv's own exit code does not tell its failure from one of the network."""
    child = os.fork()
    if child == 0:
        return
    _, status = os.waitpid(child, 0)
    if not os.WIFEXITED(status):
        os._exit(128 + os.WTERMSIG(status))
    if os.WEXITSTATUS(status) != 0:
        _note("backend-failed")
    os._exit(os.WEXITSTATUS(status))


# A Python that the backend starts is no backend.
if "PODWRIGHT_IN_BACKEND" not in os.environ:
    os.environ["PODWRIGHT_IN_BACKEND"] = "1"
    _note("backend-ran")
    _watch_exit()
    # A backend runs in its project's folder, so any other is building somebody else's package.
    if os.path.join(os.getcwd(), "").startswith(_SOURCES):
        os.environ["PODWRIGHT_LOCAL_PROJECT"] = os.getcwd()
if "PODWRIGHT_LOCAL_PROJECT" in os.environ:
    _Watcher(os.environ["PODWRIGHT_LOCAL_PROJECT"]).start()
