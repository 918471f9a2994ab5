"""Prints a line of HTML, escaped by a package that the base image does not have."""

import os

from markupsafe import escape  # type: ignore[import-not-found, unused-ignore]


def main() -> None:
    print(f"<p>rank {os.environ['PODWRIGHT_RANK']}: {escape('loss < 0.1')}</p>")


if __name__ == "__main__":
    main()
