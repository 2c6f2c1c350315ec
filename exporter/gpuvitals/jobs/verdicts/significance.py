"""Whether a rank's lateness is more than uneven steps would give by chance."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from gpuvitals.jobs.verdicts.pace import spread
from gpuvitals.jobs.verdicts.rules import Rules
from gpuvitals.jobs.verdicts.state import StepStats
from gpuvitals.probe.collectives.sampling import BURST_STEPS

_PEERS = 7  # Of a large group, so many stand for the rest.
_FEWEST_STEPS = 6  # Nodes are sampled at different moments, so their windows differ a little.
_LEAST_OF_MEDIAN = 0.75  # By chance, a whole burst stays above this share under once in a million.
_STEPS_AFTER_JUMP = (5, 6, 7)  # The first is enough to move a window's median.
_JUMP_OVER_NOISE = 8


class Reference:
    """The members of one group, to compare any of them with."""

    def __init__(self, paces: Sequence[StepStats], rules: Rules) -> None:
        self._rules = rules
        # Among more ranks, a larger difference turns up by chance.
        self._errors = rules.standard_errors * math.sqrt(max(math.log(len(paces), 4), 1))
        by_wait = sorted(paces, key=lambda pace: pace.wait.median)
        first = max(len(paces) // 2 - _PEERS // 2, 0)
        self._typical = [
            (pace, dict(pace.wait_by_step())) for pace in by_wait[first : first + _PEERS]
        ]

    def is_steadily_later(self, own: StepStats) -> bool:
        return self._step_by_step(own) or self._in_the_long_run(own)

    def _step_by_step(self, own: StepStats) -> bool:
        """Comparing within each step cancels what slows all ranks at once."""
        peers = [waits for pace, waits in self._typical if pace is not own]
        gaps = [
            statistics.median(theirs) - wait
            for number, wait in own.wait_by_step()
            if (theirs := [waits[number] for waits in peers if number in waits])
        ]
        # A peer that times fewer steps shares some from before our window. And a whole burst may
        # be the last timing for long, so two disturbed steps in it must not hide a straggler.
        burst = gaps[-BURST_STEPS:]
        return (
            self._is_steady(gaps[-own.steps :])
            or self._is_steady(burst)
            or (len(burst) == BURST_STEPS and _has_floor(burst))
            or any(_has_jumped(gaps[:-n][-BURST_STEPS:], gaps[-n:]) for n in _STEPS_AFTER_JUMP)
        )

    def _is_steady(self, gaps: list[float]) -> bool:
        if len(gaps) < _FEWEST_STEPS:
            return False
        low, median, high = spread(gaps)
        # Few steps also understate their own spread, as in Student's t.
        return low > 0 and self._stands_out(
            median, high - low, len(gaps) - self._rules.step_penalty
        )

    def _in_the_long_run(self, own: StepStats) -> bool:
        peers = [pace.long_wait for pace, _ in self._typical if pace.long_wait and pace is not own]
        if own.long_wait is None or not peers:
            return False
        gap = statistics.median(wait.median for wait in peers) - own.long_wait.median
        width = max(wait.high - wait.low for wait in (own.long_wait, *peers))
        return self._stands_out(gap, width * math.sqrt(2), self._rules.long_window_steps)

    def _stands_out(self, median: float, width: float, steps: float) -> bool:
        """A median's standard error is about 0.75 of the 20th to 80th percentile over root n."""
        return median * math.sqrt(steps) > self._errors * 0.75 * width


def _has_floor(gaps: list[float]) -> bool:
    """A busy host makes a late rank later still, which widens the spread only upwards."""
    return min(gaps) > _LEAST_OF_MEDIAN * statistics.median(gaps) > 0


def _has_jumped(before: list[float], after: list[float]) -> bool:
    """A rank that kept exact pace with its peers needs fewer steps to show that it has stopped."""
    if len(before) < _FEWEST_STEPS or not _has_floor(after):
        return False
    low, median, high = spread(before)
    return min(after) - median > _JUMP_OVER_NOISE * (high - low)
