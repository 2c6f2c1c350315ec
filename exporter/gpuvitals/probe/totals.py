"""Leaves the totals of every step in the page. They are cheap, so no burst can hide from them."""

from __future__ import annotations

from .cpu import CpuWatch
from .cuda.watch import CudaWatch
from .formats.layout import UNKNOWN, StepFlag
from .page import PageWriter
from .process import Process

_TIMED, _ON_GPU = int(StepFlag.TIMED), int(StepFlag.ON_GPU)


class TotalsWriter:
    """This runs on every step with cold caches, so it makes as few calls as it can."""

    def __init__(self, process: Process, page: PageWriter, cuda: CudaWatch) -> None:
        self.cpu = CpuWatch(process, page)
        self._process, self._page, self._cuda = process, page, cuda
        self._read_gc = process.signals.get("gc", int)
        self._before = (0, 0, 0, 0)

    def end_step(self, number: int, now: int, loader_wait: int, timed: bool) -> None:
        activities, cpu, cuda = self._process.activities, self.cpu, self._cuda
        if activities.current != "training":
            activities.total(activities.current)  # Brings its totals up to date.
        began, gc_before, compiling_before, paused_before = self._before
        gc, compiling, paused = self._read_gc(), activities.compiling, activities.paused
        self._before = (now, gc, compiling, paused)
        cpu_wait = None
        if now < cpu.contended_until:
            cpu_wait = self._process.parts.call("cpu", cpu.waited_in_step, number)
        if began:  # The first step has no start.
            self._page.add_totals(
                number,
                now - began,
                loader_wait,
                gc - gc_before,
                UNKNOWN if cpu_wait is None else cpu_wait,
                compiling - compiling_before,
                paused - paused_before,
                cuda.retries_since_last_step() if cuda.has_retried else 0,
                _TIMED * timed + _ON_GPU * (cuda.ordinal is not None),
            )
