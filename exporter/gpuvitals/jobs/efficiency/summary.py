"""One set of signals that stands for several ranks' in the job's figures.

A relay sends it in place of each rank's own, which are the largest part of a rank. The figures
use only means, and the most that any rank has, so they come out the same.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from operator import add, itemgetter
from statistics import fmean

from gpuvitals.jobs.efficiency.model import StepParts
from gpuvitals.jobs.verdicts.state import RankState, Signals

# Where ranks do different things at one time, the first of these counts.
ACTIVITIES = ("compile", "checkpoint", "evaluation", "startup", "training")
ACTIVITY_KEYS = tuple(f"{activity}_seconds" for activity in ACTIVITIES)
PARTS, UNITS = StepParts.__struct_fields__, ("samples", "tokens")
FIRST_STEP, REPLICAS = "first_step_seconds", "data_parallel_size"
_AVERAGED = (*(f"{part}_seconds" for part in PARTS), *UNITS)
_NEEDED = frozenset((*ACTIVITY_KEYS, FIRST_STEP))
_figures = itemgetter(*ACTIVITY_KEYS)


def summarise(signals: Sequence[Signals]) -> Signals | None:
    """None for ranks that have made no step, or that do not all report the same things."""
    first = signals[0]
    is_alike = all(
        s.keys() == first.keys() and s.get(REPLICAS) == first.get(REPLICAS) for s in signals
    )
    if not (is_alike and first.keys() >= _NEEDED):
        return None
    most = [0.0, *most_seconds_through(signals)]
    summary = {key: b - a for key, (a, b) in zip(ACTIVITY_KEYS, pairwise(most), strict=True)}
    summary[FIRST_STEP] = most[-1] - max(map(seconds_since_first_step, signals))
    summary |= {key: fmean(each[key] for each in signals) for key in _AVERAGED if key in first}
    return summary | ({REPLICAS: first[REPLICAS]} if REPLICAS in first else {})


def most_seconds_through(signals: Iterable[Signals]) -> list[float]:
    """For each activity, the most that any rank has spent in it and in those before it."""
    rows = list(map(_figures, signals))
    sums, most = [0.0] * len(rows), []
    for column in zip(*rows, strict=True):
        sums = list(map(add, sums, [seconds if seconds > 0 else 0.0 for seconds in column]))
        most.append(max(sums))
    return most


def distinct(ranks: Sequence[RankState]) -> list[tuple[Signals, int]]:
    """Each set of signals once, with the number of ranks that it stands for."""
    signals = [rank.signals for rank in ranks]
    by_id = dict(zip(map(id, signals), signals, strict=True))
    return [(by_id[key], count) for key, count in Counter(map(id, signals)).items()]


def seconds_since_first_step(signals: Signals) -> float:
    wall = sum(filter(None, map(signals.get, ACTIVITY_KEYS)))
    return max(wall - signals.get(FIRST_STEP, wall), 0.0)
