"""The probe's CUDA work: once a second, between steps, on the training thread."""

from __future__ import annotations

import time
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from .. import LAUNCH_METHODS
from ..formats.layout import UNKNOWN, Device, Header
from ..parts import UnavailableError
from .canary import Canary
from .driver import Driver
from .interlocks import launch_method

if TYPE_CHECKING:
    from ..session import Session
    from .cupti import Cupti

READ_EVERY = 1_000_000_000


class CudaWatch:
    def __init__(self, session: Session) -> None:
        self._torch, self._cuda = session.torch, session.torch.cuda
        self._page, self._parts = session.page, session.parts
        self._interlocks = session.attachment.interlocks
        self._method = launch_method()
        self._loaded: Driver | None = None
        self._canary: Canary | None = None
        self._cupti: Cupti | None = None
        self._devices: dict[int, tuple[int, str, bool]] = {}  # Slot, UUID, is the whole board.
        self._work_done = session.work_done
        self._work_at_advance = -1
        self._next_read = 0
        self.due_at = 0
        for part in ("memory", "launch"):
            self._parts.off(part, "the job does not use CUDA")
        if self._method == "off":
            self._parts.off("launch", "switched off")
        elif self._method not in LAUNCH_METHODS:
            choices = ", ".join(LAUNCH_METHODS)
            error = UnavailableError(f"GPUVITALS_LAUNCH_METHOD must be one of {choices}")
            self._parts.fail("launch", error)

    def capturing(self) -> bool:
        return bool(self._interlocks.captures or self._cuda.is_current_stream_capturing())

    def ignoring_captures(self) -> AbstractContextManager[None]:
        return self._driver().ignoring_captures()

    def upkeep(self, now: int) -> None:
        if self._cupti is not None:
            self._advance_cupti(now)
        if now >= self._next_read:
            self._read(now)
        self.due_at = self._next_read if self._cupti is None else 0

    def _read(self, now: int) -> None:
        if not self._cuda.is_initialized():
            self._next_read = now + READ_EVERY
            return
        # Asking torch about the current stream would create a context if there were none.
        current = self._driver().current_context()
        if current is None or self.capturing():
            return
        self._next_read = now + READ_EVERY
        context, ordinal = current
        with self.ignoring_captures():
            self._parts.call("memory", self._read_memory, ordinal)
            self._parts.call("launch", self._measure_launches, context)

    def read_allocator(self) -> None:
        """Calls nothing that needs a context, so it works after any CUDA error."""
        if not self._cuda.is_initialized():
            return
        events = 0
        for ordinal in self._driver().devices_with_context():
            if ordinal not in self._devices:
                uuid, whole = self._driver().identify(ordinal)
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
        self._page.words[Header.OUT_OF_MEMORY] = max(events, self._page.words[Header.OUT_OF_MEMORY])

    def _driver(self) -> Driver:
        if self._loaded is None:
            self._loaded = Driver()
        return self._loaded

    def _read_memory(self, ordinal: int) -> None:
        self.read_allocator()
        self._parts.on("memory")
        if ordinal not in self._devices:
            return
        slot, uuid, whole = self._devices[ordinal]
        self._page.update_identity(gpu_uuid=uuid)
        if whole and slot != UNKNOWN:  # A MIG instance's free bytes are not its board's.
            row = self._page.devices[slot]
            row[Device.CUDA_FREE], row[Device.CUDA_TOTAL] = self._driver().memory()
            row[Device.CUDA_READ_AT_UNIX] = time.time_ns()

    def _measure_launches(self, context: int) -> None:
        if self._method == "cupti" and self._cupti is None:
            self._parts.call("cupti", self._start_cupti)
            if self._cupti is None:
                self._method = "canary"
        # The job's own trace should hold nothing of ours.
        if self._method == "canary" and not self._torch.autograd._profiler_enabled():
            self._canary = self._canary or Canary(self._driver(), self._page, context)
            self._canary.measure(context)
        if self._method != "off":
            self._parts.on("launch")

    def _start_cupti(self) -> None:
        from .cupti import Cupti  # Brings in the compiler's imports, which most jobs never need.

        if self._interlocks.profiler_used:
            self._give_way()
            return
        self._cupti = Cupti(self._page)
        self._interlocks.before_profiler = lambda: self._parts.call("cupti", self._give_way)
        self._parts.on("cupti")

    def _advance_cupti(self, now: int) -> None:
        # Nothing is launched between a step's end and the next fetch, so that is no window.
        work, before = self._work_done(), self._work_at_advance
        if self._cupti is not None and work != before and not self._interlocks.captures:
            self._work_at_advance = work
            self._parts.call("cupti", self._cupti.advance, now)
            if "cupti" in self._parts.failed:
                self._give_way()

    def _give_way(self) -> None:
        cupti, self._cupti, self._method = self._cupti, None, "canary"
        self._parts.off("cupti", "gave way to the job's own profiler")
        if cupti is not None:
            cupti.release()
