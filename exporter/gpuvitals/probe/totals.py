"""Leaves the totals of every step in the page. They are cheap, so no burst can hide from them.

Most of what a step's bookkeeping costs is cold caches. So a short step only notes its figures, and
the probe's thread writes those of several steps at its next heartbeat.
"""

from __future__ import annotations

import threading
from collections import deque

from .collectives.tracker import Collectives
from .cpu import CpuWatch
from .cuda.watch import CudaWatch
from .formats.layout import UNKNOWN, Header, StepFlag
from .page import PageWriter
from .process import Process

MAX_UNWRITTEN = 64  # Beyond so many, the training thread writes them itself.
_LONG_STEP = 200_000_000  # It would have the heartbeat to itself, so waiting would save nothing.
_TIMED, _ON_GPU = int(StepFlag.TIMED), int(StepFlag.ON_GPU)
_BATCHES = int(Header.BATCHES)


class TotalsWriter:
    def __init__(
        self, process: Process, page: PageWriter, collectives: Collectives, cuda: CudaWatch
    ) -> None:
        self.cpu = CpuWatch(process, page)
        self.loader_waits: deque[int] = deque()  # One for each batch that is not yet written.
        self.training_time = 0  # Of the steps that are written, without their pauses.
        self._process, self._page, self._cuda = process, page, cuda
        self._collectives = collectives
        self._unwritten: deque[tuple[int, ...]] = deque()
        self._ended_at = 0
        self._before = (0, 0, 0, 0)
        self._writing = threading.RLock()  # A signal's handler may end the job in mid-write.

    def end_step(self, number: int, now: int, loader_wait: int, timed: bool) -> None:
        """This runs on every step, so it makes as few calls as it can."""
        process, cuda = self._process, self._cuda
        activities = process.activities
        if activities.current != "training":
            activities.total(activities.current)  # Brings its totals up to date.
        cpu_wait = None
        if now < self.cpu.contended_until:
            cpu_wait = process.parts.call("cpu", self.cpu.waited_in_step, number)
        self._unwritten.append(
            (
                number,
                now,
                loader_wait,
                process.gc_time[0],
                UNKNOWN if cpu_wait is None else cpu_wait,
                activities.compiling,
                activities.paused,
                cuda.retries_since_last_step() if cuda.has_retried and self._ended_at else 0,
                _TIMED * timed + _ON_GPU * (cuda.ordinal is not None),
                self._page.words[_BATCHES],
                process.ddp_forward_passes,
                self._collectives.issued_at_step_end,
            )
        )
        length, self._ended_at = now - self._ended_at, now
        # The exporter needs a timed step's totals by the time that it has the step's times.
        if timed or length >= _LONG_STEP or len(self._unwritten) > MAX_UNWRITTEN:
            self.write()

    def write(self) -> None:
        """Any thread may call this. None waits for another, which a handler may have stopped."""
        if not self._writing.acquire(blocking=False):
            return
        try:
            while self.loader_waits:
                self._page.loader_wait.record(self.loader_waits.popleft())
            while self._unwritten:
                self._write_step(self._unwritten.popleft())
        finally:
            self._writing.release()

    def _write_step(self, noted: tuple[int, ...]) -> None:
        number, now, loader_wait, gc, cpu_wait, compiling, paused, retries, flags, *shape = noted
        self._collectives.shapes.step_ended(number, *shape)
        began, gc_before, compiling_before, paused_before = self._before
        self._before = (now, gc, compiling, paused)
        if not began:  # The first step has no start.
            return
        length = now - began
        compiling, paused = compiling - compiling_before, paused - paused_before
        self._page.record_step(length, loader_wait)
        self._page.add_totals(
            number, length, loader_wait, gc - gc_before, cpu_wait, compiling, paused, retries, flags
        )
        self.training_time += max(length - compiling - paused, 0)
