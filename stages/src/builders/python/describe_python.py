"""Prints, as one line of JSON, what this Python is, and its versions of the packages that the arguments name."""

import sys

# The working directory is the user's, and its modules could hide those below.
sys.path = [folder for folder in sys.path if folder]


def _describe() -> None:
    import json
    import platform

    packages = {}
    for name in sys.argv[1:]:
        import importlib.metadata

        for distribution in importlib.metadata.distributions(name=name):
            packages[name] = distribution.version
            break
    description = {
        "version": ".".join(str(number) for number in sys.version_info[:3]),
        "implementation": platform.python_implementation(),
        "machine": platform.machine(),
        "libc": " ".join(platform.libc_ver()),
        "packages": packages,
    }
    print(json.dumps(description))


_describe()
