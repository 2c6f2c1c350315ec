"""Keeps calls that may block (LDAP, NFS, a stuck process's memory) off the sampler thread."""

import logging
import threading
import time
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from gpuvitals.workloads.model import REMEDIES, UP, SourceError, SourceState

log = logging.getLogger(__name__)

Key = TypeVar("Key", bound=Hashable)
Item = TypeVar("Item")

_LOOKUP_TIMEOUT = 0.05
_LOOKUP_LIFETIME = 300.0
_MAX_LOOKUPS = 1024
_MAX_RUNNING = 4
_FIRST_POLL_TIMEOUT = 1.0
# An answer outlives a kubelet restart, so that labels do not come and go.
GRACE = 30.0


class Lookups(Generic[Key]):
    """Caches a function's text answers. Each call runs in a thread and gets a moment to end."""

    def __init__(self, find: Callable[[Key], str]) -> None:
        self._find = find
        self._answers: dict[Key, tuple[float, str]] = {}
        self._running: set[Key] = set()

    def get(self, key: Key) -> str | None:
        """Returns None until the first answer is in."""
        expires, _ = self._answers.get(key, (0.0, ""))
        idle = key not in self._running and len(self._running) < _MAX_RUNNING
        if idle and time.monotonic() >= expires:
            if len(self._answers) >= _MAX_LOOKUPS:
                self._answers.clear()
            self._running.add(key)
            thread = threading.Thread(target=self._run, args=(key,), name="lookup", daemon=True)
            thread.start()
            thread.join(_LOOKUP_TIMEOUT)
        answer = self._answers.get(key)
        return answer[1] if answer else None

    def _run(self, key: Key) -> None:
        try:
            self._answers[key] = (time.monotonic() + _LOOKUP_LIFETIME, self._find(key))
        finally:
            self._running.discard(key)


class Poller(Generic[Item]):
    """Asks one source for its list at intervals, in a thread that starts on first use."""

    def __init__(self, name: str, fetch: Callable[[], list[Item]], period: float) -> None:
        self._name = name
        self._fetch = fetch
        self._period = period
        self._state = SourceState(up=False, reason="pending")
        self._answer: tuple[float, list[Item]] = (0.0, [])
        self._polled = threading.Event()
        self._closed = threading.Event()
        self.started = False

    def latest(self) -> tuple[SourceState, list[Item]]:
        if not self.started:
            self.started = True
            threading.Thread(target=self._run, name=self._name, daemon=True).start()
            self._polled.wait(_FIRST_POLL_TIMEOUT)  # The first sample should have its owners.
        state, (expires, items) = self._state, self._answer
        if time.monotonic() < expires:
            return state, items
        return (SourceState(up=False, reason="timeout") if state.up else state), []

    def close(self) -> None:
        self._closed.set()

    def _run(self) -> None:
        while not self._closed.is_set():
            self._poll()
            self._polled.set()
            self._closed.wait(self._period)

    def _poll(self) -> None:
        try:
            items = self._fetch()
        except Exception as error:  # The thread must outlive a bug, too.
            reason = error.reason if isinstance(error, SourceError) else "internal_error"
            if reason != self._state.reason:
                log.warning("no owners from %s: %s. %s", self._name, error, REMEDIES[reason])
            self._state = SourceState(up=False, reason=reason)
            return
        if not self._state.up:
            log.info("reading owners from %s", self._name)
        self._answer = (time.monotonic() + self._period + GRACE, items)
        self._state = UP


def source_error(error: OSError) -> SourceError:
    reasons: dict[type[OSError], str] = {
        FileNotFoundError: "missing",
        NotADirectoryError: "missing",
        PermissionError: "permission_denied",
        TimeoutError: "timeout",
    }
    return SourceError(reasons.get(type(error), "unreachable"), error)
