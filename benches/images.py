"""From sources to a pushed image: Podwright and its peers in turn, into one docker-registry on loopback."""

import statistics
from contextlib import ExitStack

import registry
from chart import draw
from contest import EDIT, FIRST, SLOW, UNCHANGED, Contest
from measure import FOLDER, RUNS, heading, shell, workspace
from tools import Buildah, BuildKit, Crane, Podwright, Tool

CLOSE_RUNS = 20
OURS, EIGHT = Podwright(), Podwright(roles=8)


def start_peers(stack: ExitStack) -> list[Tool]:
    peers, buildkit = [Crane(piped=False), Crane(piped=True), Buildah()], BuildKit()
    if daemon := buildkit.start():
        stack.callback(daemon.wait)
        stack.callback(daemon.terminate)
        return [*peers, buildkit]
    print(f"Docker does not start here; see {FOLDER}/docker.log.\n")
    return peers


def floors(contest: Contest) -> tuple[float, float]:
    """The seconds of a bare walk, and of the requests that show an image to be whole."""
    repository = contest.repositories[OURS]
    paths = [f"{repository}/blobs/{digest}" for digest, _ in contest.last[OURS]]
    paths += ["base/manifests/1", f"{repository}/manifests/{contest.images[OURS]}"]
    program = "cargo bench --locked --quiet --bench floors --"
    walk = shell(f"{program} walk {contest.project}/code")
    return float(walk), float(shell(f"{program} ask {registry.PORT} {' '.join(paths)}"))


def target(what: str, figure: float, bound: float, at_least: bool = False, unit: str = "×") -> None:
    is_met = figure >= bound if at_least else figure <= bound
    wanted = f"{'at least' if at_least else 'at most'} {bound}{unit}"
    print(f"| {what} | {wanted} | {figure:.2f}{unit} | {'met' if is_met else '**missed**'} |")


def judge(usual: Contest, large: Contest, heavy: Contest, floor: float) -> None:
    def own(contest: Contest, case: str, tool: Tool = OURS) -> float:
        return contest.results[case][tool].median

    def speed(contest: Contest, case: str, what: str, bound: float) -> None:
        peer = contest.fastest_peer(case)
        target(f"{what}: faster than {peer.name}", own(contest, case, peer) / own(contest, case), bound, at_least=True)

    def sent(case: str) -> float:
        ours, peers = (statistics.median(usual.results[case][tool].sent) for tool in (OURS, usual.fastest_peer(case)))
        return ours / peers

    print()
    heading("what", "target", "measured", "")
    for case, bound in ((FIRST, 1.5), (EDIT, 8), (UNCHANGED, 15), (SLOW, 8)):
        speed(usual, case, case, bound)
    target(f"{FIRST}: the image's size against that peer's", sent(FIRST), 1.05)
    target(f"{EDIT}: bytes sent against that peer's", 100 * sent(EDIT), 10, unit="%")
    target(f"{UNCHANGED}: against a bare walk plus the round trips", own(usual, UNCHANGED) / floor, 2)
    for case in (FIRST, EDIT, UNCHANGED):
        target(f"{case}: 8 roles against one", own(usual, case, EIGHT) / own(usual, case), 1.3)
    for case in (FIRST, EDIT, UNCHANGED):
        target(f"{case}: ten times the size against the usual", own(large, case) / own(usual, case), 11)
    speed(large, EDIT, f"{EDIT}, ten times the size", 8)
    for what, contest in (("ten times the size", large), ("one 4 GiB file", heavy)):
        peak = max(max(tools[OURS].memory) for tools in contest.results.values())
        target(f"peak memory, {what}", peak / 1e6, 200, unit=" MB")


def main(stack: ExitStack) -> None:
    registry.start(stack)
    peers = start_peers(stack)

    heading("case", "tool", "median", "range", "against ours", "MiB sent", "MiB unpacked again", "peak MiB")
    usual = Contest(workspace(1))
    usual.usual_cases([OURS, EIGHT, *peers])
    walk, requests = floors(usual)
    # The ratios that are judged rest on more runs, against the one peer that was fastest.
    for case in (UNCHANGED, FIRST, EDIT):
        usual.rounds(case, [OURS, EIGHT, usual.fastest_peer(case)], CLOSE_RUNS - RUNS)
    rival = usual.fastest_peer(EDIT)
    usual.rounds("warming up", [OURS, rival], 1, registry.SLOW_HOST)
    usual.rounds(SLOW, [OURS, rival], host=registry.SLOW_HOST)
    cases = [FIRST, EDIT, UNCHANGED, SLOW]
    usual.report(OURS, cases)
    bars = {case: {tool.name: samples.median for tool, samples in usual.results[case].items()} for case in cases}
    (FOLDER / "chart.svg").write_text(draw(bars))

    large = Contest(workspace(10))
    large.usual_cases([OURS, rival])
    large.report(OURS, [FIRST, EDIT, UNCHANGED], ", ten times the size")

    heavy = Contest(FOLDER / "heavy")
    shell(f"mkdir -p {heavy.project}/code && head -c 4G /dev/urandom >{heavy.project}/code/weights")
    heavy.build(FIRST, OURS)
    heavy.report(OURS, [FIRST], ", one 4 GiB file of noise, once")

    judge(usual, large, heavy, walk + requests)
    print(f"\nFloors: a bare parallel walk takes {walk:.3f} s, and the registry's answers {requests:.3f} s.\n")
    shell(f"cd {FOLDER} && rm -rf heavy size-10 registry podwright-cache-* layer.tar")


if __name__ == "__main__":
    with ExitStack() as resources:
        main(resources)
