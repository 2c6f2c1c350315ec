"""Leaves the totals of every step in the page. They are cheap, so no burst can hide from them."""

from __future__ import annotations

from .cpu import CpuWatch
from .cuda.watch import CudaWatch
from .formats.layout import UNKNOWN, StepFlag
from .page import PageWriter
from .process import Process

_TIMED, _ON_GPU = int(StepFlag.TIMED), int(StepFlag.ON_GPU)
_RUNNING_TOTALS = ("gc", "compile", "evaluation", "checkpoint")  # By the name of the signal.


class TotalsWriter:
    def __init__(self, process: Process, page: PageWriter, cuda: CudaWatch) -> None:
        self.cpu = CpuWatch(process, page)
        self._process, self._page, self._cuda = process, page, cuda
        self._ended_at: int | None = None
        self._before = [0] * len(_RUNNING_TOTALS)

    def end_step(self, number: int, now: int, loader_wait: int, timed: bool) -> None:
        signals, call = self._process.signals, self._process.parts.call
        totals = [signals[name]() if name in signals else 0 for name in _RUNNING_TOTALS]
        gc, compiling, evaluation, checkpoint = map(int.__sub__, totals, self._before)
        began, self._ended_at, self._before = self._ended_at, now, totals
        cpu_wait = call("cpu", self.cpu.waited_since_last_step)
        retries = self._cuda.retries_since_last_step()
        if began is not None:  # The first step has no start.
            self._page.add_totals(
                number,
                now - began,
                loader_wait,
                gc,
                UNKNOWN if cpu_wait is None else cpu_wait,
                compiling,
                evaluation + checkpoint,
                retries,
                _TIMED * timed + _ON_GPU * (self._cuda.ordinal is not None),
            )
