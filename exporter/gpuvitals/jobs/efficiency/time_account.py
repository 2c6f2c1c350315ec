"""Splits a job's wall time by activity, as counters that never fall."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import sub

from gpuvitals.jobs.efficiency.model import TimeSeconds
from gpuvitals.jobs.efficiency.summary import (
    ACTIVITIES,
    ACTIVITY_KEYS,
    distinct,
    most_seconds_through,
)
from gpuvitals.jobs.verdicts.state import RankState

_KEY_SET = frozenset(ACTIVITY_KEYS)
_MOST_SECONDS = 1e9
_WAIT_FOR_THE_DEAD = 5.0  # Survivors that stand still for so long are hung.


class TimeAccount:
    """Each rank measures its own activities, and the verdict says when the job stands still.

    While one rank saves a checkpoint the others wait, which they take for training. So the job's
    pauses are those of the rank that has had most, and training is what is left.

    A hang is known only some time after it began. Time since the last progress is therefore held
    back, until it turns out to be training or a hang.
    """

    def __init__(self) -> None:
        self._seconds = dict.fromkeys(TimeSeconds.__struct_fields__, 0.0)
        self._seen = dict(self._seconds)  # The ranks' own figures, as far as they are counted.
        self._is_known = False

    def carry_on(self, earlier: Mapping[str, float]) -> None:
        """Starts again from an earlier exporter's figures, since no page knows of past hangs."""
        for activity in self._seconds:
            seconds = earlier.get(activity, 0.0)
            self._seconds[activity] = seconds if 0 <= seconds <= _MOST_SECONDS else 0.0
        self._seen = dict(self._seconds)

    def update(self, ranks: Sequence[RankState], state: str) -> TimeSeconds | None:
        """None for a probe that does not measure activities."""
        signals = [each for each, _ in distinct(ranks)]
        if measured := [each for each in signals if each.keys() >= _KEY_SET]:
            self._is_known = True
            if len(measured) < len(signals):
                ranks = [rank for rank in ranks if rank.signals.keys() >= _KEY_SET]
            self._count(ranks, most_seconds_through(measured), state)
        return TimeSeconds(**self._seconds) if self._is_known else None

    def _count(self, ranks: Sequence[RankState], through: list[float], state: str) -> None:
        most = [min(seconds, _MOST_SECONDS) for seconds in through]
        live = [rank for rank in ranks if not rank.ended]
        wall, idle = most[-1], min((rank.idle_seconds for rank in live), default=0.0)
        if state == "failed" and idle > _WAIT_FOR_THE_DEAD:
            state = "hung"
        stands_still = state in ("hung", "suspended") and bool(live)
        if stands_still:  # The figures of a stopped rank are as old as its heartbeat.
            wall = min(wall + min(rank.heartbeat_seconds for rank in live), _MOST_SECONDS)
        measured = dict(zip(ACTIVITIES, map(sub, most, [0.0, *most]), strict=True))
        for activity in ACTIVITIES[:-1]:
            grown = max(measured[activity] - self._seen[activity], 0.0)
            self._seen[activity] += grown
            self._add(activity, wall - idle if stands_still else wall, grown)
        self._add("training", wall - idle)
        if stands_still:
            self._add(state, wall)

    def _add(self, activity: str, until: float, at_most: float = _MOST_SECONDS) -> None:
        """Gives the activity the wall time up to `until` that nothing has yet."""
        self._seconds[activity] += min(max(until - sum(self._seconds.values()), 0.0), at_most)
