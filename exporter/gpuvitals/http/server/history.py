"""The last minutes of a few readings, so that the web UI's charts are full when it loads."""

from __future__ import annotations

import math
from array import array
from collections import deque
from typing import NamedTuple

from gpuvitals.json_api import SCHEMA_VERSION, HistoryJson
from gpuvitals.sampling.snapshot import Snapshot

CHARTED = ("gpu_utilization_pct", "nvml_used_bytes", "power_watts", "temperature_celsius")
SPAN_SECONDS = 300
MAX_POINTS = 300
# Just under a second, so that the jitter of one sample a second does not skip any.
_MIN_SPACING = 0.9


class _Point(NamedTuple):
    taken_at: float
    uuids: tuple[str, ...]
    values: array[float]  # CHARTED for each GPU in turn. NaN where there was no reading.


class History:
    """Written by the sampler's thread and read by the server's."""

    def __init__(self) -> None:
        self._points: deque[_Point] = deque(maxlen=MAX_POINTS)

    def record(self, snapshot: Snapshot) -> None:
        uuids = tuple(device.uuid for device in snapshot.devices)
        if self._points:
            last = self._points[-1]
            if snapshot.taken_at < last.taken_at:  # The clock was set back.
                self._points.clear()
            elif snapshot.taken_at - last.taken_at < _MIN_SPACING:
                return
            if uuids == last.uuids:
                uuids = last.uuids
        values = [gpu.readings.get(key, math.nan) for gpu in snapshot.devices for key in CHARTED]
        self._points.append(_Point(snapshot.taken_at, uuids, array("d", values)))

    def recent(self, now: float) -> HistoryJson:
        points = [point for point in self._points.copy() if now - point.taken_at <= SPAN_SECONDS]
        devices: dict[str, dict[str, list[float | None]]] = {}
        for column, point in enumerate(points):
            for row, uuid in enumerate(point.uuids):
                if not uuid:
                    continue
                if uuid not in devices:
                    devices[uuid] = {key: [None] * len(points) for key in CHARTED}
                for offset, key in enumerate(CHARTED, row * len(CHARTED)):
                    if not math.isnan(value := point.values[offset]):
                        devices[uuid][key][column] = round(value, 1)
        times = [round(point.taken_at * 1000) for point in points]
        return HistoryJson(SCHEMA_VERSION, round(now * 1000), times, devices)
