"""The highest and mean values of the recent past, so that a burst between scrapes is seen."""

from collections import deque
from collections.abc import Mapping

# From a reading to the keys of its highest and its mean value.
WATCHED = {
    "gpu_utilization_pct": ("utilization_max_pct", "utilization_mean_pct"),
    "power_watts": ("power_max_watts", "power_mean_watts"),
    "nvml_used_bytes": ("memory_used_max_bytes", "memory_used_mean_bytes"),
}
_BUCKETS = 60


class _Series:
    """Samples fall into buckets, so that the cost does not grow with the sample rate."""

    def __init__(self, window: float) -> None:
        self._width = window / _BUCKETS
        self._numbers: deque[int] = deque()
        self._highs: deque[float] = deque()
        self._sums: deque[float] = deque()
        self._counts: deque[int] = deque()

    def add(self, at: float, value: float) -> tuple[float, float]:
        number = int(at / self._width)
        while self._numbers and self._numbers[0] <= number - _BUCKETS:
            for column in (self._numbers, self._highs, self._sums, self._counts):
                column.popleft()
        if self._numbers and self._numbers[-1] >= number:
            self._highs[-1] = max(self._highs[-1], value)
            self._sums[-1] += value
            self._counts[-1] += 1
        else:
            self._numbers.append(number)
            self._highs.append(value)
            self._sums.append(value)
            self._counts.append(1)
        return max(self._highs), round(sum(self._sums) / sum(self._counts), 3)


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
