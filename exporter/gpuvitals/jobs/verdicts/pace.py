"""Summarises a rank's recent steps, so that a peer is sent a few numbers and not every step."""

from __future__ import annotations

import math
from array import array
from collections import deque
from collections.abc import Sequence

from gpuvitals.jobs.verdicts.rules import Rules
from gpuvitals.jobs.verdicts.state import (
    MAX_WAITS,
    GroupStats,
    RankState,
    Spread,
    StepRecord,
    StepStats,
)

_STEPS_PER_SECOND = 20  # Of faster steps, the newest in each sample stand for the rest.
_MAX_WINDOW = 256
_STALE_SECONDS = 60.0
_STALE_STEPS = 10
_STALE_STRIDES = 3
_SAME_PAYLOAD = 1.25
# A median's standard error is this many typical changes from one step to the next, over root n.
_ERROR_IN_CHANGES = 1.3
_LUCK = 3  # The least of many medians lies about so many standard errors too low.


def spread(values: list[float]) -> Spread:
    values.sort()
    last = len(values) - 1
    edge = (last + 1) // 5
    median = (values[last // 2] + values[(last + 1) // 2]) / 2
    return Spread(values[edge], median, values[last - edge])


class RecentLeast:
    """The least value of the last so many seconds, or of at least half of them."""

    def __init__(self, seconds: float) -> None:
        self._half, self._since = seconds / 2, 0.0
        self._older = self._newer = math.inf

    def growth(self, now: float, value: float) -> float:
        """Takes a value in, and returns by how much it exceeds the least."""
        if now - self._since > self._half:
            self._older, self._newer, self._since = self._newer, math.inf, now
        self._newer = min(self._newer, value)
        return value - min(self._older, self._newer)


class StepStatsTracker:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._window: deque[tuple[float, StepRecord]] = deque(maxlen=_MAX_WINDOW)
        self._usual_waits: dict[str, tuple[float, float]] = {}  # by group: payload, seconds
        self._least_work = RecentLeast(rules.baseline_seconds)
        self._least_step = RecentLeast(rules.baseline_seconds)
        self._waits: deque[tuple[int, float]] = deque(maxlen=MAX_WAITS)
        # An array takes a quarter of the memory that a deque of floats does.
        self._long_waits, self._step_changes = array("d"), array("d")
        self._last_number = 0
        self._clock = 0.0
        self._recorded_at = 0.0
        self._sampled_at: float | None = None
        self._pace: StepStats | None = None
        self._pause = self._longest_pause = 0.0

    def longest_pause(self, rank: RankState) -> float:
        """Called at each sample. Not the longest step, which may be untimed or full of progress."""
        if rank.idle_seconds < self._pause:
            self._longest_pause = max(self._longest_pause, self._pause)
        self._pause = rank.idle_seconds if rank.steps >= self._rules.warm_up_steps else 0.0
        return self._longest_pause

    def update(
        self, now: float, records: Sequence[StepRecord], stride: int = 1
    ) -> StepStats | None:
        """`records` may repeat earlier ones. One step in `stride` is timed."""
        elapsed = self._rules.window_seconds if self._sampled_at is None else now - self._sampled_at
        self._sampled_at = now
        max_gap = _STALE_STEPS + _STALE_STRIDES * stride  # In steps.
        if new := [record for record in records if record.number > self._last_number]:
            if self._pace is None and new[0].number - self._last_number > max_gap:
                self._window.clear()  # The job has gone on unseen, so those are of the past.
            self._last_number, self._recorded_at = new[-1].number, now
            self._add(elapsed, new)
            self._pace = self._summarise()
        elif self._pace and now - self._recorded_at > max(
            _STALE_SECONDS, max_gap * self._pace.step_seconds
        ):
            self._pace = None
        return self._pace

    def _add(self, elapsed: float, new: list[StepRecord]) -> None:
        """The window's clock runs only during ordinary steps, so a pause does not empty it."""
        rules, window = self._rules, self._window
        kept = new[-max(1, round(elapsed * _STEPS_PER_SECOND)) :]
        numbers = new[-1].number - (window[-1][1].number if window else new[0].number - 1)
        usual = self._pace.step_seconds if self._pace else float("inf")
        for record in kept:
            self._clock += min(record.seconds, 4 * usual) * numbers / len(kept)
            if record.number > rules.warm_up_steps:
                if window:
                    self._step_changes.append(abs(record.seconds - window[-1][1].seconds))
                window.append((self._clock, record))
                self._waits.append((record.number, round(record.collective_seconds, 5)))
                self._long_waits.append(record.collective_seconds)
        longest = int(rules.long_window_steps)
        del self._long_waits[:-longest], self._step_changes[:-longest]
        oldest = self._clock - rules.window_seconds
        while len(window) > rules.window_steps and window[0][0] < oldest:
            window.popleft()

    def _summarise(self) -> StepStats | None:
        records = [record for _, record in self._window]
        if len(records) < self._rules.window_steps:
            return None
        step = spread([record.seconds for record in records]).median
        wait = spread([record.collective_seconds for record in records])
        work = spread([r.seconds - r.collective_seconds for r in records]).median
        step_grown = self._least_step.growth(self._clock, step)
        is_long = len(self._long_waits) == int(self._rules.long_window_steps)
        names = sorted({name for record in records for name in record.groups})
        return StepStats(
            steps=len(records),
            step_seconds=step,
            loader_seconds=spread([record.loader_seconds for record in records]).median,
            wait=wait,
            waits=tuple(self._waits),
            groups=tuple(self._group_pace(name, records) for name in names),
            work_grown=self._least_work.growth(self._clock, work),
            long_wait=spread(self._long_waits.tolist()) if is_long else None,
            step_grown=self._beyond_chance(step_grown, len(records)),
            in_graphs=any(record.in_graphs for record in records),
        )

    def _beyond_chance(self, growth: float, steps: int) -> float:
        """The usual step is the luckiest median so far, so uneven steps always seem to grow."""
        change = spread(self._step_changes.tolist() or [0.0]).median
        error = _ERROR_IN_CHANGES * change / math.sqrt(steps)
        return growth if growth > (self._rules.standard_errors + _LUCK) * error else 0.0

    def _group_pace(self, name: str, records: list[StepRecord]) -> GroupStats:
        steps = [record.groups.get(name) for record in records]
        wait = spread([step.seconds if step else 0.0 for step in steps])
        payload = spread([step.bytes if step else 0 for step in steps]).median
        known_payload, usual = self._usual_waits.get(name, (payload, wait.median))
        if payload > known_payload * _SAME_PAYLOAD or known_payload > payload * _SAME_PAYLOAD:
            known_payload, usual = payload, wait.median
        self._usual_waits[name] = (known_payload, min(usual, wait.median))
        return GroupStats(name, wait, min(usual, wait.median))
