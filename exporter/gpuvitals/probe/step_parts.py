"""Splits steps into forward pass, backward pass and optimizer.

The clock is marked where a part ends, so whatever precedes a backward pass counts as forward, and
whatever lies between that and the optimizer's end as optimizer. On a GPU the marks are CUDA
events, because the host runs ahead. At most two timed steps a second are marked, and the others
get their shares.
"""

from __future__ import annotations

import functools
from collections import deque
from typing import Callable

from .activities import PAUSES
from .collectives.clocks import HostClock, Mark, has_time
from .collectives.timer import Timer
from .cuda.watch import CudaWatch
from .formats.layout import UNKNOWN
from .process import Process
from .torch_compat import backward_pass

PARTS = ("forward", "backward", "optimizer")
UNDECIDED = "undecided"  # It belongs to the next part that ends.
OTHER = "other"

_MARK_EVERY = 500_000_000
_MAX_MARKS = 1024
_DEPENDS_ON = ("step_parts", "collectives", "totals")  # Parts of the probe.


class StepParts:
    def __init__(
        self, process: Process, timer: Timer, cuda: CudaWatch, training_time: Callable[[], int]
    ) -> None:
        self.marks: list[tuple[str, Mark]] | None = None  # Of the step under way, if it is marked.
        self._activities, self._timer, self._cuda = process.activities, timer, cuda
        self._training_time, self._failed = training_time, process.parts.failed
        self._clock: HostClock = timer.clock
        self.unread: list[tuple[str, Mark]] = []
        # The shares of marked steps, each with the training time up to which it applies.
        self._measured: deque[tuple[dict[str, float], int]] = deque(maxlen=_MAX_MARKS)
        self._shares: dict[str, float] | None = None  # The latest, which apply from there on.
        self._totals: dict[str, int] = {}
        self.mark_at = self._paused = self._shared_out = 0
        for part in PARTS:
            process.signals[part] = functools.partial(self._total, part)

    def ended(self, part: str) -> None:
        marks, self.marks = self.marks, None
        if marks is not None and len(marks) < _MAX_MARKS and self._clock is self._timer.clock:
            mark = self._clock.mark()
            if mark is not None:
                marks.append((part, mark))
                self.marks = marks

    def close_step(self) -> None:
        # An optimizer may end the step from inside the backward pass.
        self.ended(OTHER if backward_pass() is None else "backward")
        if self.marks is not None and self._paused == self._time_in_pauses():
            self.unread = self.marks
        self.marks = None

    def open_step(self, now: int) -> None:
        """Call after the timer's own `open_step`, which gives marks their times.

        It is needed only while marks are `unread`, and for a timed step from `mark_at` on.
        """
        if self.unread and self._clock is not self._timer.clock:
            self.unread = []
        elif self.unread and has_time(self.unread[-1][1]):
            marks, self.unread = self.unread, []
            measured = shares([(part, mark.at) for part, mark in marks])
            self._measured.append((measured, self._training_time()))
        if now >= self.mark_at and self._timer.step is not None:
            self.mark_at, self._clock = now + _MARK_EVERY, self._timer.clock
            # The host's clock says nothing about work on a GPU.
            if not self.unread and (self._clock.ordinal is not None or self._cuda.ordinal is None):
                self._paused = self._time_in_pauses()
                self.marks = []
                self.ended(OTHER)

    def _time_in_pauses(self) -> int:
        return sum(map(self._activities.total, PAUSES))

    def _total(self, part: str) -> int:
        """The probe's thread asks, so sharing the time out costs the steps nothing."""
        if not self._failed.isdisjoint(_DEPENDS_ON):
            return UNKNOWN
        while self._measured:
            self._shares, until = self._measured.popleft()
            self._share_out(self._shares, until)
        if self._shares is not None:
            self._share_out(self._shares, self._training_time())
        return self._totals.get(part, UNKNOWN)

    def _share_out(self, by_part: dict[str, float], until: int) -> None:
        elapsed = max(until - self._shared_out, 0)
        self._shared_out += elapsed
        for part, share in by_part.items():
            self._totals[part] = self._totals.get(part, 0) + int(share * elapsed)


def shares(marks: list[tuple[str, int]]) -> dict[str, float]:
    """Empty for a step with no backward pass in sight, such as the replay of a CUDA graph."""
    times: dict[str, int] = {}
    for (_, start), (part, end) in zip(marks, marks[1:]):
        times[part] = times.get(part, 0) + max(end - start, 0)
        if part in PARTS:
            times[part] += times.pop(UNDECIDED, 0)
    whole = sum(times.values())
    if "backward" not in times or not whole:
        return {}
    return {part: times[part] / whole for part in PARTS if part in times}
