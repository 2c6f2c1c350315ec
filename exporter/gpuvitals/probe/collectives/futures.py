"""Ends a gloo collective when its future completes, which may be long before the job waits.

This is for tensors on the CPU only. A callback on a future of CUDA tensors makes one of torch's
pooled streams wait, and keeps the allocator from reusing their memory.
"""

from __future__ import annotations

import time
from functools import partial
from typing import Any

from ..parts import Parts
from .call import HostCall
from .groups import Groups


class Futures:
    def __init__(self, parts: Parts, groups: Groups) -> None:
        self._parts, self._groups = parts, groups
        self._awaiting_callback: dict[HostCall, Any] = {}
        self._futureless: set[tuple[str, str]] = set()
        self._kept_from_shutdown: list[Any] = []

    def follow(self, call: HostCall, work: Any) -> None:
        kind = (call.operator.name, call.group.backend)
        if not call.on_cpu:
            call.runs_unwatched()
        elif kind not in self._futureless:
            try:
                future = self._awaiting_callback[call] = work.get_future()
            except RuntimeError:
                self._futureless.add(kind)
            else:
                call.ends_with_wait = False
                future.add_done_callback(partial(self._done, call))

    def _done(self, call: HostCall, future: Any) -> None:
        try:
            future.value()
            succeeded = True
        except Exception:  # The job gets this error from its own wait.
            succeeded = False
        self._parts.call("collectives", call.end, succeeded)
        self._awaiting_callback.pop(call, None)

    def finish(self, timeout: float) -> None:
        # A future wakes its waiters before it runs callbacks, and a gloo thread that enters
        # Python during shutdown aborts the process.
        deadline = time.monotonic() + timeout
        while self._awaiting_callback and time.monotonic() < deadline:
            time.sleep(0.001)

    def before_shutdown(self, failed: bool) -> None:
        """gloo's destructor finishes what is in flight, but by then a callback would abort.

        So a clean exit does that waiting here, and a failed one keeps the destructor from running.
        """
        futures = list(self._awaiting_callback.values())
        if futures and failed:
            self._kept_from_shutdown = self._groups.listed()
        while futures and not failed:
            futures = [future for future in futures if not future.done()]
            time.sleep(0.05)  # Also after the last, for its callback.
