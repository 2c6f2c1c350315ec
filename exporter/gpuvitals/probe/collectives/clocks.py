"""Marks moments on the host's clock, or on a GPU's.

A GPU's mark is a CUDA event that is recorded on the job's current stream. It makes no stream
wait, and it is polled later, never awaited.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator
from time import monotonic_ns
from typing import Any

from .. import torch_compat
from ..cuda.captures import CaptureGuard

HOST = -1  # In place of a stream's id.

MAX_UNREAD = 65536
# CUDA gives the time between two events as a 32-bit float, which loses microseconds beyond this.
_NEW_ORIGIN_AFTER = 1_000_000_000


class Mark:
    """A moment in nanoseconds. A GPU's has no time until the GPU has got there."""

    __slots__ = ("at", "event", "made_at", "stream")

    def __init__(self, made_at: int, stream: int = HOST, event: Any = None) -> None:
        self.made_at = made_at  # On the host's clock.
        self.at = made_at if event is None else 0
        self.stream = stream
        self.event = event  # None once `at` is known.


def has_time(mark: Mark | None) -> bool:
    """Whether there is nothing more to wait for."""
    return mark is None or mark.event is None


class HostClock:
    ordinal: int | None = None

    def mark(self) -> Mark | None:
        return Mark(monotonic_ns())

    def may_poll(self) -> bool:
        return True

    def polled(self) -> contextlib.AbstractContextManager[None]:
        """The host's marks have their time at once."""
        return contextlib.nullcontext()

    def current_stream(self) -> int:
        return HOST


class DeviceClock(HostClock):
    def __init__(self, torch: Any, cuda: CaptureGuard, ordinal: int) -> None:
        self.ordinal = self._ordinal = ordinal
        self._torch, self._cuda = torch, cuda
        self._streams: dict[int, Any] = {}
        self._unread: deque[Mark] = deque()
        self._spare_events: list[Any] = []
        self._origin: tuple[Any, int] | None = None  # An event, and the time that we gave it.

    def current_stream(self) -> int:
        return torch_compat.current_stream_id(self._ordinal)

    def mark(self) -> Mark | None:
        """None during a graph capture, which would take the event in, and past the limit."""
        if len(self._unread) >= MAX_UNREAD or self._cuda.capturing():
            return None
        stream = self.current_stream()
        if stream not in self._streams:  # Building torch's object costs more than recording.
            self._streams[stream] = self._torch.cuda.current_stream(self.ordinal)
        try:
            event = self._spare_events.pop()
        except IndexError:
            event = torch_compat.timing_event()
        event.record(self._streams[stream])
        mark = Mark(monotonic_ns(), stream, event)
        self._unread.append(mark)
        return mark

    def may_poll(self) -> bool:
        return not self._cuda.capturing()

    @contextlib.contextmanager
    def polled(self) -> Iterator[None]:
        """Gives marks their times, oldest first. The block may ask about CUDA events too."""
        with self._cuda.ignoring_captures():
            while self._unread and self._unread[0].event.query():
                self._read(self._unread.popleft())
            yield

    def _read(self, mark: Mark) -> None:
        event = mark.event
        if self._origin is None:
            self._origin = (event, 0)
        else:
            origin, origin_at = self._origin
            mark.at = origin_at + round(origin.elapsed_time(event) * 1e6)
            if mark.at - origin_at > _NEW_ORIGIN_AFTER:
                self._origin, event = (event, mark.at), origin
            self._spare_events.append(event)
        mark.event = None
