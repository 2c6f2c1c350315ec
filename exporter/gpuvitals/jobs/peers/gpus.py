"""What the driver says about a rank's GPU, as far as it can explain a verdict."""

from __future__ import annotations

import time

from msgspec.structs import replace

from gpuvitals.devices.health.throttle import slowing_reasons
from gpuvitals.devices.model import Device
from gpuvitals.jobs.verdicts.state import MAX_XIDS, RankState

_THROTTLES = {
    "power_cap": "power cap",
    "hw_slowdown": "hardware slowdown",
    "sw_thermal": "thermal slowdown",
    "hw_thermal": "thermal slowdown",
    "hw_power_brake": "power brake",
}
_FAULTS = {
    "gpu_lost": "that it is lost",
    "unresponsive": "nothing: the driver does not answer",
    "reset_required": "that it needs a reset",
    "uncorrected_ecc": "an uncorrected memory error",
}
_XID_LEAD_SECONDS = 30.0  # An XID explains a stop that follows it within this time.
_XID_LAG_SECONDS = 5.0  # The driver may report one this long after it has ended a process.
_CLEANUP_XID = 45  # It follows any process that is cut short, and so explains nothing.


def with_gpu_health(rank: RankState, device: Device | None) -> RankState:
    if device is None:
        return rank
    readings = device.readings
    clock, maximum = readings.get("sm_clock_hertz"), readings.get("max_sm_clock_hertz")
    busy = readings.get("gpu_utilization_pct")
    tensor = readings.get("tensor_active_pct")
    throttles = dict.fromkeys(_THROTTLES.get(name, name) for name in slowing_reasons(readings))
    since = time.time() - rank.idle_seconds - _XID_LEAD_SECONDS
    return replace(
        rank,
        gpu_throttle=", ".join(throttles),
        gpu_clock_ratio=clock / maximum if clock is not None and maximum else None,
        gpu_busy_ratio=None if busy is None else busy / 100,
        gpu_tensor_ratio=None if tensor is None else tensor / 100,
        gpu_fault=_fault(device, since),
        gpu_xids=_xids(device, since, time.time() - (rank.ended_seconds or 0.0) + _XID_LAG_SECONDS),
    )


def _xids(device: Device, since: float, until: float) -> tuple[str, ...]:
    """An XID that leaves the GPU usable can still end a process, so any of them is evidence."""
    recent = [x for x in device.xids if since <= x.last_seen_at <= until and x.code != _CLEANUP_XID]
    if not recent:
        return ()
    from gpuvitals.devices.health.xid_catalogue import describe

    recent.sort(key=lambda xid: xid.last_seen_at)
    return tuple(
        f"XID {xid.code}: {describe(xid.code, xid.severity).meaning}" for xid in recent[:MAX_XIDS]
    )


def _fault(device: Device, since: float) -> str:
    if device.health is None or device.health.state != "failed":
        return ""
    if recent := [xid for xid in device.xids if xid.last_seen_at >= since]:
        from gpuvitals.devices.health.xid_catalogue import describe

        for xid in recent:
            if describe(xid.code, xid.severity).severity == "critical":
                return f"XID {xid.code}"
    codes = (reason.code for reason in device.health.reasons)
    return next((_FAULTS[code] for code in codes if code in _FAULTS), "")
