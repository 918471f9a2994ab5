"""Reports of failed training jobs, made from templates. Each template's kind of fault is its label."""

import random
from dataclasses import dataclass

_PLACES = ["rank 0", "rank 7", "the evaluator", "the second worker", "a pod on the new node", "the last replica"]
_TIMES = ["at the first step", "after an hour", "during evaluation", "just after the restart", "overnight"]
_FAULTS = {
    "memory": ["ran out of memory", "could not allocate a tensor", "was killed for using too much RAM"],
    "network": ["lost its connection", "timed out waiting for its peers", "could not resolve the leader's name"],
    "data": ["read a damaged shard", "found no files in the data folder", "met a row with a missing column"],
}
LABELS = list(_FAULTS)


@dataclass(frozen=True)
class Report:
    text: str
    label: int


def reports(seed: int) -> list[Report]:
    """Every report, shuffled."""
    made = [
        Report(f"{place} {fault} {time}", label)
        for label, faults in enumerate(_FAULTS.values())
        for fault in faults
        for place in _PLACES
        for time in _TIMES
    ]
    random.Random(seed).shuffle(made)
    return made
