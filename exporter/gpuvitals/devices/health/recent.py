"""The highest and mean values of the recent past, so that a burst between scrapes is seen."""

import math
from collections import deque
from collections.abc import Mapping

from msgspec import Struct

# From a reading to the keys of its highest and its mean value.
WATCHED = {
    "gpu_utilization_pct": ("utilization_max_pct", "utilization_mean_pct"),
    "power_watts": ("power_max_watts", "power_mean_watts"),
    "nvml_used_bytes": ("memory_used_max_bytes", "memory_used_mean_bytes"),
}
_BUCKETS = 60


class _Bucket(Struct, gc=False):
    number: int
    high: float
    sum: float = 0
    count: int = 0


class _Series:
    """Samples fall into buckets, so that the cost does not grow with the sample rate."""

    def __init__(self, window: float) -> None:
        self._width = window / _BUCKETS
        self._buckets: deque[_Bucket] = deque()
        self._high, self._sum, self._count = -math.inf, 0.0, 0  # Over all of them.

    def add(self, at: float, value: float) -> tuple[float, float]:
        buckets, number = self._buckets, int(at / self._width)
        if not buckets or buckets[-1].number < number:
            buckets.append(_Bucket(number, value))
        newest = buckets[-1]
        newest.sum += value
        newest.count += 1
        self._sum += value
        self._count += 1
        if value > newest.high:
            newest.high = value
        while buckets[0].number <= number - _BUCKETS:
            oldest = buckets.popleft()
            self._sum -= oldest.sum
            self._count -= oldest.count
            if oldest.high == self._high > value:
                self._high = max(bucket.high for bucket in buckets)
        if value > self._high:
            self._high = value
        # Adding 0 turns the negative zero that rounding errors can leave into a plain one.
        return self._high, round(self._sum / self._count, 3) + 0


class RecentValues:
    """Tracks the recent highest and mean values of one GPU."""

    def __init__(self, window: float) -> None:
        self._series = {key: _Series(window) for key in WATCHED}

    def add(self, at: float, readings: Mapping[str, float]) -> dict[str, float]:
        """Takes a sample at a monotonic time. A reading that it lacks gets no summary."""
        summary: dict[str, float] = {}
        for key, (highest, mean) in WATCHED.items():
            if key in readings:
                summary[highest], summary[mean] = self._series[key].add(at, readings[key])
        return summary
