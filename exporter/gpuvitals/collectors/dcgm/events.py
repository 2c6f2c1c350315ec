"""The fields that count XIDs and clock events. They learn from the snapshots that are scraped."""

from collections import Counter, deque
from collections.abc import Iterable

from gpuvitals.collectors.dcgm.entities import Labels
from gpuvitals.collectors.dcgm.environment import Options
from gpuvitals.collectors.dcgm.health import health_series
from gpuvitals.devices.health.throttle import active_reasons
from gpuvitals.devices.health.xid_catalogue import describe
from gpuvitals.devices.model import Device
from gpuvitals.sampling.snapshot import Snapshot

_MAX_REMEMBERED = 4096  # Events for each GPU and window. The oldest are dropped first.

Series = list[tuple[Labels, float]]


class _Window:
    def __init__(self, milliseconds: int) -> None:
        self._milliseconds = milliseconds
        self._seen: deque[tuple[float, str, int]] = deque(maxlen=_MAX_REMEMBERED)

    def add(self, when: float, what: str, times: int = 1) -> None:
        self._seen.append((when, what, times))

    def series(self, now: float, label: str) -> Series:
        counts: Counter[str] = Counter()
        for when, what, times in self._seen:
            if (now - when) * 1000 <= self._milliseconds:
                counts[what] += times
        size = {"window_size_in_ms": str(self._milliseconds)}
        rows: Series = [(size | {label: what}, count) for what, count in counts.items()]
        return rows or [(size, 0)]


class _GpuHistory:
    def __init__(self, options: Options) -> None:
        self.xids = _Window(options.xid_window_ms)
        self.clock_events = _Window(options.clock_window_ms)
        self.clock_events_begun: Counter[str] = Counter()
        self._xid_counts: dict[int, int] = {}
        self._active: set[str] = set()

    def observe(self, device: Device, now: float) -> None:
        for xid in device.xids:
            if (new := xid.count - self._xid_counts.get(xid.code, 0)) > 0:
                self.xids.add(xid.last_seen_at, str(xid.code), new)
            self._xid_counts[xid.code] = xid.count
        if "clock_events_mask" in device.readings:
            active = set(active_reasons(device.readings))
            for name in sorted(active):
                self.clock_events.add(now, name)
                self.clock_events_begun[name] += name not in self._active
            self._active = active


class EventHistory:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._gpus: dict[str, _GpuHistory] = {}
        self._now: float | None = None

    def observe(self, snapshot: Snapshot) -> None:
        if snapshot.taken_at != self._now:  # One snapshot may be rendered in two formats.
            self._now = snapshot.taken_at
            for device in snapshot.devices:
                if device.uuid not in self._gpus:
                    self._gpus[device.uuid] = _GpuHistory(self._options)
                self._gpus[device.uuid].observe(device, snapshot.taken_at)

    def series(self, event: str, device: Device) -> Iterable[tuple[Labels, float]]:
        """Returns the extra labels and the value of each series of a field's `event`."""
        if event == "health":
            return health_series(device)
        gpu, now = self._gpus[device.uuid], self._now or 0.0
        if event == "xid_total":
            return [({"xid": str(xid.code)}, xid.count) for xid in device.xids]
        if event == "clock_total":
            return [({"clock_event": name}, n) for name, n in gpu.clock_events_begun.items()]
        if event == "clock_count":
            readable = "clock_events_mask" in device.readings
            return gpu.clock_events.series(now, "clock_event") if readable else ()
        if not (device.xids or (device.xid_sources and device.nvml.available)):
            return ()  # A zero would say that a GPU that nothing watches is fine.
        return gpu.xids.series(now, "xid") if event == "xid_count" else [_last_xid(device)]


def _last_xid(device: Device) -> tuple[Labels, float]:
    if not device.xids:
        return {"err_code": "0", "err_msg": "No Error"}, 0
    xid = max(device.xids, key=lambda xid: xid.last_seen_at)
    meaning = describe(xid.code, xid.severity).meaning
    return {"err_code": str(xid.code), "err_msg": meaning}, xid.code
