"""Runs a stage beside the sampler, which waits for it only briefly."""

import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Generic, TypeVar

T = TypeVar("T")


class SideThread(Generic[T]):
    """Runs one call at a time, which must not raise. A result lasts `lifetime` from its start."""

    def __init__(self, name: str, lifetime: float) -> None:
        self._lifetime = lifetime
        self._calls: SimpleQueue[Callable[[], T] | None] = SimpleQueue()
        self._busy = threading.Lock()
        self._result: tuple[float, T | None] = (0.0, None)
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def latest(self, work: Callable[[], T], patience: float) -> T | None:
        """Starts `work` unless the last call still runs. Returns the newest result that lasts."""
        if self._thread.ident is None:
            self._thread.start()
        if self._busy.acquire(blocking=False):
            self._calls.put(work)
            self._wait(patience)
        expires, result = self._result
        return result if time.monotonic() <= expires else None

    @property
    def is_busy(self) -> bool:
        return self._busy.locked()

    def close(self, patience: float) -> bool:
        """Returns whether the last call has ended."""
        self._calls.put(None)
        return self._wait(patience)

    def _wait(self, seconds: float) -> bool:
        if has_ended := self._busy.acquire(timeout=seconds):
            self._busy.release()
        return has_ended

    def _run(self) -> None:
        while work := self._calls.get():
            expires = time.monotonic() + self._lifetime
            self._result = expires, work()
            self._busy.release()
