"""Runs the .pth files of shipped packages, which Python does not do for a folder on PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import site
import sys


def _customize() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    site.addsitedir(here)
    # This file hides the next one of its name: another workspace's, or the base's.
    folders = [os.path.abspath(folder) for folder in sys.path]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", folders[folders.index(here) + 1 :])
    if spec and spec.loader and os.path.dirname(spec.origin or "") != here:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


_customize()
