"""The probe's CUDA work: every two seconds, between steps, on the training thread."""

from __future__ import annotations

import os
import time
from typing import TYPE_CHECKING

from .. import torch_compat
from ..formats.layout import UNKNOWN, Device, Header
from ..page import PageWriter
from ..parts import UnavailableError
from ..process import Process
from . import LAUNCH_METHODS
from .canary import Canary
from .captures import CaptureGuard

if TYPE_CHECKING:
    from .cupti import Cupti

READ_EVERY = 2_000_000_000
# After the allocator has retried, its statistics are read at the end of so many steps, to tell
# which of them pay for it.
_STEPS_AFTER_RETRY = 256


def launch_method() -> str:
    method = os.environ.get("GPUVITALS_LAUNCH_METHOD") or "auto"
    return "canary" if method == "auto" else method


def _next_read(now: int) -> int:
    """By the wall clock, so that all ranks pay in one step and not each in its own."""
    wall = now + time.time_ns() - time.monotonic_ns()
    return now + READ_EVERY - wall % (READ_EVERY or 1)


class CudaWatch:
    def __init__(self, process: Process, page: PageWriter, guard: CaptureGuard) -> None:
        self._process, self._cuda = process, process.torch.cuda
        self._page, self._parts, self._guard = page, process.parts, guard
        self._method = launch_method()
        self._canary: Canary | None = None
        self._cupti: Cupti | None = None
        self._devices: dict[int, tuple[int, str, bool]] = {}  # Slot, UUID, is the whole board.
        self._work_at_advance = -1
        self._next_read = 0
        self._retries = self._retries_at_step_end = self._steps_to_read = 0
        self.has_retried = False
        self.due_at = 0
        self.ordinal: int | None = None  # The training thread's GPU.
        for part in ("memory", "launch"):
            self._parts.off(part, "the job does not use CUDA")
        if self._method == "off":
            self._parts.off("launch", "switched off")
        elif self._method not in LAUNCH_METHODS:
            choices = ", ".join(LAUNCH_METHODS)
            error = UnavailableError(f"GPUVITALS_LAUNCH_METHOD must be one of {choices}")
            self._parts.fail("launch", error)

    def before_profiler(self) -> None:
        if self._cupti is not None:
            self._give_way()

    def upkeep(self, now: int) -> None:
        if self._cupti is not None:
            self._advance_cupti(now)
        if now >= self._next_read:
            self._read(now)
        self.due_at = self._next_read if self._cupti is None else 0

    def retries_since_last_step(self) -> int:
        if self._steps_to_read:
            self._steps_to_read -= 1
            self._parts.call("memory", self.read_allocator)
        retries = self._retries - self._retries_at_step_end
        self._retries_at_step_end = self._retries
        was_reading = self._steps_to_read > 0
        if retries > 0:
            self._steps_to_read = _STEPS_AFTER_RETRY
        # The first ones may belong to any step since the last reading.
        return max(retries, 0) if was_reading or not retries else UNKNOWN

    def _read(self, now: int) -> None:
        if not self._cuda.is_initialized():
            self._next_read = now + READ_EVERY // 2
            return
        # Asking torch about the current stream would create a context if there were none.
        current = self._guard.driver.current_context()
        if current is None or self._guard.capturing():
            return
        self._next_read = _next_read(now)
        context, self.ordinal = current
        with self._guard.ignoring_captures():
            self._parts.call("memory", self._read_memory, self.ordinal)
            self._parts.call("launch", self._measure_launches, context)

    def read_allocator(self) -> None:
        """Calls nothing that needs a context, so it works after any CUDA error."""
        if not self._cuda.is_initialized():
            return
        events = retries = 0
        for ordinal in self._guard.driver.devices_with_context():
            if ordinal not in self._devices:
                uuid, whole = self._guard.driver.identify(ordinal)
                self._devices[ordinal] = (self._page.add_device(uuid, ordinal), uuid, whole)
            slot = self._devices[ordinal][0]
            stats = self._cuda.memory_stats_as_nested_dict(ordinal)
            if stats and slot != UNKNOWN:
                row = self._page.devices[slot]
                row[Device.ALLOCATED] = stats["allocated_bytes"]["all"]["current"]
                row[Device.RESERVED] = stats["reserved_bytes"]["all"]["current"]
                row[Device.PEAK_ALLOCATED] = stats["allocated_bytes"]["all"]["peak"]
                row[Device.OUT_OF_MEMORY] = stats["num_ooms"]
                events += stats["num_ooms"]
                retries += stats["num_alloc_retries"]
        self._retries, self.has_retried = retries, retries > 0
        self._page.set_signal("allocator_retries", retries)
        self._page.words[Header.OUT_OF_MEMORY] = max(events, self._page.words[Header.OUT_OF_MEMORY])

    def _read_memory(self, ordinal: int) -> None:
        self.read_allocator()
        self._parts.on("memory")
        if ordinal not in self._devices:
            return
        slot, uuid, whole = self._devices[ordinal]
        self._page.update_identity(gpu_uuid=uuid)
        if whole and slot != UNKNOWN:  # A MIG instance's free bytes are not its board's.
            row = self._page.devices[slot]
            row[Device.CUDA_FREE], row[Device.CUDA_TOTAL] = self._guard.driver.memory()
            row[Device.CUDA_READ_AT_UNIX] = time.time_ns()

    def _measure_launches(self, context: int) -> None:
        if self._method == "cupti" and self._cupti is None:
            self._parts.call("cupti", self._start_cupti)
            if self._cupti is None:
                self._method = "canary"
        # The job's own trace should hold nothing of ours.
        if self._method == "canary" and not torch_compat.is_profiling():
            self._canary = self._canary or Canary(self._guard.driver, self._page, context)
            self._canary.measure(context)
        if self._method != "off":
            self._parts.on("launch")

    def _start_cupti(self) -> None:
        from .cupti import Cupti  # Brings in the compiler's imports, which most jobs never need.

        if self._process.profiler_used:
            self._give_way()
            return
        self._cupti = Cupti(self._page)
        self._parts.on("cupti")

    def _advance_cupti(self, now: int) -> None:
        # Nothing is launched between a step's end and the next fetch, so that is no window.
        work, before = self._page.work_done(), self._work_at_advance
        if self._cupti is not None and work != before and not self._process.captures:
            self._work_at_advance = work
            self._parts.call("cupti", self._cupti.advance, now)
            if "cupti" in self._parts.failed:
                self._give_way()

    def _give_way(self) -> None:
        cupti, self._cupti, self._method = self._cupti, None, "canary"
        self._parts.off("cupti", "gave way to the job's own profiler")
        if cupti is not None:
            cupti.release()
