"""A sliding window over cumulative values."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

SLICES = 6

T = TypeVar("T")


def _as_it_is(value: T) -> Callable[[], T]:
    return lambda: value


class Window(Generic[T]):
    """Remembers a few earlier values, so that the present minus one of them is the window.

    The window moves in slices: it spans between five sixths of `seconds` and all of it. Only the
    oldest value is in use, so `pack` may make the others smaller. It returns what unpacks one.
    """

    def __init__(
        self,
        seconds: float,
        began_at: float,
        initial: T,
        pack: Callable[[T], Callable[[], T]] = _as_it_is,
    ) -> None:
        self._seconds, self._pack = seconds, pack
        self._start = began_at, initial
        self._later: deque[tuple[float, Callable[[], T]]] = deque()
        self._previous: tuple[float, T] | None = None

    def advance(self, now: float, value: T) -> T:
        """Takes the present value, and returns the one at the window's start."""
        later, cutoff = self._later, now - self._seconds
        while later and later[0][0] < cutoff:
            later.popleft()
        if self._start[0] < cutoff and later:
            at, unpack = later.popleft()
            self._start = at, unpack()
        elif self._start[0] < cutoff:
            # Samples may be further apart than the window. At the first, what came before may
            # be of any age, and so does not count.
            self._start = self._previous or (now, value)
        self._previous = now, value
        if now - (later[-1] if later else self._start)[0] >= self._seconds / SLICES:
            later.append((now, self._pack(value)))
        return self._start[1]
