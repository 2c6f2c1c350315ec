"""When a counter rose, and by how much. What it held at the first look has no date."""

from collections import deque

_BUCKET_SECONDS = 5.0
_KEPT_SECONDS = 3600.0
_QUIET_SECONDS = 60.0  # A rise after so long a quiet begins a new burst.


class Rises:
    def __init__(self) -> None:
        self.total = 0
        self.burst = 0  # The latest run of rises, however long ago it was.
        self.burst_began_at = self.last_at = -_KEPT_SECONDS * 2
        self._value: int | None = None
        self._buckets: deque[tuple[float, int]] = deque()

    @property
    def span(self) -> tuple[float, float]:
        """When the latest burst began and ended."""
        return self.burst_began_at, self.last_at

    def observe(self, value: int, now: float) -> int:
        """Returns the rise since the last value. A counter that was cleared has not risen."""
        rise = 0 if self._value is None else max(value - self._value, 0)
        self._value = value
        self.add(rise, now)
        return rise

    def add(self, rise: int, now: float) -> None:
        if not rise:
            return
        if now - self.last_at > _QUIET_SECONDS:
            self.burst, self.burst_began_at = 0, now
        self.total, self.burst, self.last_at = self.total + rise, self.burst + rise, now
        buckets = self._buckets
        if buckets and now - buckets[-1][0] < _BUCKET_SECONDS:
            buckets[-1] = buckets[-1][0], buckets[-1][1] + rise
        else:
            buckets.append((now, rise))
        while now - buckets[0][0] > _KEPT_SECONDS:
            buckets.popleft()

    def within(self, seconds: float, now: float) -> int:
        if now - self.last_at > seconds:
            return 0
        return sum(rise for at, rise in self._buckets if now - at <= seconds)
