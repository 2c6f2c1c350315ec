"""Works out how long one timed step was held up by communication.

A collective costs the step only while the job waits for it. So the probe marks the clock before
and after each of the job's own waits. On a GPU those marks are on the stream that waits, and the
time between them is exactly how long that stream stood still.

For example, DDP reduces four buckets of 8 ms beside the backward pass, and waits for all of them
at its end. Three have finished by then, so the step's collective time is 8 ms and not 32.
"""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum

from ..formats.layout import TimedStep
from .call import Call
from .clocks import Mark

Interval = tuple[int, int]

_ALWAYS = 1 << 62


class Awaits(Enum):
    COLLECTIVES = 1  # Known ones, or one that was issued in an earlier step.
    # Another stream or the end of a backward pass. That counts while a collective is in flight.
    ANYTHING = 2
    LOADER = 3
    GRAPH = 4


class Wait:
    __slots__ = ("awaits", "calls", "end", "start")

    def __init__(self, awaits: Awaits, start: Mark, calls: list[Call]) -> None:
        self.awaits, self.start, self.calls = awaits, start, calls
        self.end: Mark | None = None


class Timeline:
    """One timed step. It may be finished on the GPU long after the host has left it."""

    def __init__(self, number: int, start: Mark | None) -> None:
        self.number, self.start = number, start
        self.end: Mark | None = None
        self.whole = start is not None  # False once anything in the step has gone unseen.
        self.calls: list[Call] = []
        self.waits: list[Wait] = []
        self.graph_groups: set[int | None] = set()
        self.host_loader_wait = 0

    def summary(self) -> TimedStep | None:
        """Call once the end has its time. None if the step's waiting is not known."""
        if not self.whole or self.start is None or self.end is None:
            return None
        stalls: dict[Awaits, list[Interval]] = {awaits: [] for awaits in Awaits}
        by_group: dict[int | None, list[Interval]] = {}
        settled: set[Call] = set()
        for wait in self.waits:
            # A wait on a side stream holds the step up only if the main stream waits for that one.
            if wait.end and not wait.end.event and wait.start.stream == self.start.stream:
                stalls[wait.awaits].append((wait.start.at, wait.end.at))
                if wait.awaits is Awaits.COLLECTIVES:
                    settled.update(wait.calls)
                    for call in wait.calls:
                        by_group.setdefault(call.step_slot, []).append(stalls[wait.awaits][-1])
        unsettled = [call for call in self.calls if call not in settled]
        if not self._may_be_awaited(unsettled):
            return None
        in_flight = _in_flight(unsettled)
        for slot, intervals in in_flight.items():
            by_group.setdefault(slot, []).extend(overlap(intervals, stalls[Awaits.ANYTHING]))
        for slot in self.graph_groups:
            by_group.setdefault(slot, []).extend(stalls[Awaits.GRAPH])
        everything = stalls[Awaits.COLLECTIVES] + stalls[Awaits.GRAPH]
        everything += [interval for intervals in by_group.values() for interval in intervals]
        return TimedStep(
            self.number,
            self.end.at - self.start.at,
            min(covered(stalls[Awaits.LOADER]), self.host_loader_wait),
            covered(everything),
            self._groups(by_group),
            covered(stalls[Awaits.GRAPH]),
        )

    def _may_be_awaited(self, calls: list[Call]) -> bool:
        """Whether a wait that we saw can stand for these. If not, their waiting went unseen."""
        # A job that waits here for the last step's collectives will wait for these in the next.
        if any(wait.awaits is Awaits.COLLECTIVES and not wait.calls for wait in self.waits):
            return True
        ends = [w.end.made_at for w in self.waits if w.awaits is Awaits.ANYTHING and w.end]
        issues = [c.issue_mark.made_at for c in calls if c.issue_mark and c.operator.op != "send"]
        return not issues or max(issues) <= max(ends, default=0)

    def _groups(self, waits: dict[int | None, list[Interval]]) -> dict[int, tuple[int, int]]:
        sizes: dict[int | None, int] = {}
        for call in self.calls:
            sizes[call.step_slot] = sizes.get(call.step_slot, 0) + call.size
        return {
            slot: (covered(intervals), sizes.get(slot, 0))
            for slot, intervals in waits.items()
            if slot is not None
        }


def _in_flight(calls: Iterable[Call]) -> dict[int | None, list[Interval]]:
    """By group, the times at which one of these calls may have been running."""
    by_group: dict[int | None, list[Interval]] = {}
    for call in calls:
        start = -_ALWAYS if call.issue_mark is None else call.issue_mark.at
        end = _ALWAYS if call.ended_by is None or call.ended_by.event else call.ended_by.at
        by_group.setdefault(call.step_slot, []).append((start, end))
    return by_group


def merged(intervals: Iterable[Interval]) -> list[Interval]:
    result: list[Interval] = []
    for start, end in sorted(intervals):
        if result and start <= result[-1][1]:
            result[-1] = (result[-1][0], max(end, result[-1][1]))
        elif end > start:
            result.append((start, end))
    return result


def covered(intervals: Iterable[Interval]) -> int:
    return sum(end - start for start, end in merged(intervals))


def overlap(first: Iterable[Interval], second: Iterable[Interval]) -> list[Interval]:
    """The times that both sets of intervals cover."""
    ours, theirs, result = merged(first), merged(second), []
    while ours and theirs:
        start, end = max(ours[-1][0], theirs[-1][0]), min(ours[-1][1], theirs[-1][1])
        if end > start:
            result.append((start, end))
        (ours if ours[-1][0] == start else theirs).pop()
    return result
