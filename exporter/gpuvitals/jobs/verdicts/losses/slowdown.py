"""Notices that every rank has become slower than it was, though nothing else explains it.

It looks for the moment that best divides the last hour into shorter steps before and longer ones
after. Comparing with the best time so far would not do: among many, some are always lucky.
"""

from __future__ import annotations

import math
import statistics
from collections import deque
from itertools import accumulate
from typing import NamedTuple

from gpuvitals.jobs.verdicts.losses.slices import Slice
from gpuvitals.jobs.verdicts.rules import Rules

_MAX_POINTS = 160  # Beyond that, the older ones are merged in pairs.
_FEWEST_BEFORE, _FEWEST_AFTER = 4, 9  # Slices.
_LEAST_RATIO = 0.05


class Point(NamedTuple):
    slices: int
    step: float
    communication: float  # In one step.
    first_step: int
    at: float


class Slowdown(NamedTuple):
    before: float  # Seconds a step.
    now: float
    communication_grown: float
    since_step: int
    seconds: float  # For which it has lasted.


class SlowdownDetector:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._points: list[Point] = []
        self._last_steps: deque[float] = deque(maxlen=3)
        self._changes: deque[float] = deque(maxlen=_MAX_POINTS)

    def add(self, part: Slice) -> None:
        step = max(part.plain_step, 1e-6)
        if self._last_steps:
            self._changes.append(abs(math.log(step / self._last_steps[-1])))
        self._last_steps.append(step)
        # The median of three leaves out a single long pause.
        step, first = statistics.median_low(self._last_steps), part.last_step - part.steps + 1
        points = [p for p in self._points if p.at > part.ended_at - self._rules.baseline_seconds]
        points.append(Point(1, step, part.communication / part.steps, first, part.ended_at))
        if len(points) > _MAX_POINTS:
            older = range(len(points) - 4 * _FEWEST_AFTER)
            at = min(older, key=lambda index: points[index].slices + points[index + 1].slices)
            points[at : at + 2] = [_merged(*points[at : at + 2])]
        self._points = points

    def slowdown(self) -> Slowdown | None:
        points = self._points
        if (split := self._split()) is None:
            return None
        earlier, latest = points[:split], points[-_FEWEST_AFTER:]
        before = statistics.median(point.step for point in earlier)
        now = statistics.median(point.step for point in latest)
        if before > now * (1 - _LEAST_RATIO):
            return None
        # An earlier slowdown that has ended may have drawn the split to its own start.
        fast = [i for i, point in enumerate(points[:-_FEWEST_AFTER]) if point.step <= before]
        onset = points[max(split, max(fast, default=0) + 1)]
        grown = statistics.median(point.communication for point in latest)
        grown -= statistics.median(point.communication for point in earlier)
        return Slowdown(before, now, grown, onset.first_step, points[-1].at - onset.at)

    def _split(self) -> int | None:
        """The index of the first slower point, if the difference is beyond chance."""
        points = self._points
        if len(points) < _FEWEST_BEFORE + _FEWEST_AFTER:
            return None
        counts = list(accumulate(point.slices for point in points))
        sums = list(accumulate(point.slices * math.log(point.step) for point in points))

        def strength(split: int) -> float:
            before, after = counts[split - 1], counts[-1] - counts[split - 1]
            growth = (sums[-1] - sums[split - 1]) / after - sums[split - 1] / before
            return growth / math.sqrt(1 / before + 1 / after)

        best = max(range(_FEWEST_BEFORE, len(points) - _FEWEST_AFTER + 1), key=strength)
        # The median change from one slice to the next is about their standard deviation.
        noise = statistics.median(self._changes)
        is_recent = strength(best) < strength(len(points) - _FEWEST_AFTER + 1)
        if is_recent or strength(best) <= self._rules.standard_errors * noise:
            return None
        return best


def _merged(first: Point, second: Point) -> Point:
    slices = first.slices + second.slices
    return first._replace(
        slices=slices,
        step=(first.step * first.slices + second.step * second.slices) / slices,
    )
