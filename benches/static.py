"""From sources to a pushed image: the static program of a wheel, the one that Cargo built, and the fastest peer."""

import sys
from contextlib import ExitStack

import registry
from contest import EDIT, FIRST, UNCHANGED, Contest
from measure import FOLDER, heading, shell, workspace
from tools import Crane, Podwright, StaticPodwright

RUNS = 20


def main(stack: ExitStack) -> None:
    registry.start(stack)
    static, own, peer = StaticPodwright(), Podwright(), Crane(piped=True)
    contest = Contest(workspace(1))
    cases = [FIRST, UNCHANGED, EDIT]
    for case in cases:
        contest.rounds(case, [static, own, peer], RUNS)
        if contest.images[static] != contest.images[own]:
            sys.exit(f"{case}: the two programs made different images")
    contest.check_files(static)

    heading("case", "tool", "median", "range", "against the static one", "MiB sent", "MiB unpacked again", "peak MiB")
    contest.report(static, cases)
    shell(f"cd {FOLDER} && rm -rf registry podwright-cache-*")


if __name__ == "__main__":
    with ExitStack() as resources:
        main(resources)
