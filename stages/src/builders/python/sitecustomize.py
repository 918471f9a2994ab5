"""Makes this folder behave like site-packages: it comes after the standard library, and its .pth files run."""

import importlib.machinery
import os
import site
import sys


def _position(folder: str) -> int:
    return [os.path.abspath(entry) for entry in sys.path].index(folder)


def _run_next_sitecustomize(here: str) -> None:
    """This file hides the next one of its name: another workspace's, or the base's."""
    later = [entry for entry in sys.path[_position(here) :] if os.path.abspath(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", later)
    if spec and spec.loader:
        # importlib.util would import modules that a package here may still be hiding.
        module = type(sys)("sitecustomize")
        module.__file__ = spec.origin
        spec.loader.exec_module(module)


def _put_standard_library_before(here: str) -> None:
    """Otherwise an old backport, such as `dataclasses`, would take the real module's place."""
    standard_library = os.path.dirname(os.__file__)
    for entry in sys.path[_position(here) :]:
        if entry == standard_library or os.path.basename(entry) == "lib-dynload":
            sys.path.remove(entry)
            sys.path.insert(_position(here), entry)


_here = os.path.dirname(os.path.abspath(__file__))
_run_next_sitecustomize(_here)
_put_standard_library_before(_here)
site.addsitedir(_here)
