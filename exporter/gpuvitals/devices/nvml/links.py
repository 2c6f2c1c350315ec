"""Answers about PCIe, NVLink and the fabric that take more than one plain call."""

import ctypes
import threading
import time
from typing import Any

import pynvml

from gpuvitals.devices.nvml.calls import (
    NO_VALUE_YET,
    TIMEOUT,
    UNSUPPORTED,
    CallError,
    DownError,
    Nvml,
)
from gpuvitals.devices.nvml.fields import ALL_LINKS, NVLINK_TRAFFIC_KIB, read_fields
from gpuvitals.devices.readings import field_ids

_MAX_LINKS = 64
_DIRECTIONS = ("tx", "rx")
_KIB_PER_MIB = 1024
_LONGEST_MEASUREMENT = 2.0  # Seconds. A call that takes longer has hung.

_FABRIC_COMPLETED = 3
_FABRIC_TROUBLE_SHIFTS = (0, 4)  # In the health mask: lowered bandwidth, and unsound routes.
_FABRIC_TROUBLE = 1
_FABRIC_SETUP_SHIFT = 8  # Four bits: 0 not known, 1 correct, and above that a mistake.


def _values(nvml: Nvml, handle: object, requests: list[tuple[int, int]]) -> list[float]:
    values = []
    for value in read_fields(nvml, handle, requests):
        if isinstance(value, CallError):
            raise value
        values.append(value)
    return values


def _links(nvml: Nvml, handle: object) -> range:
    (count,) = _values(nvml, handle, [(field_ids.NVLINK_LINK_COUNT, 0)])
    if not 0 < count <= _MAX_LINKS:
        raise CallError(UNSUPPORTED)
    return range(int(count))


def _answered(results: list[float | CallError]) -> list[float]:
    """Drops the links that are not wired. Any other failure raises, as a total would be low."""
    for result in results:
        if isinstance(result, CallError) and not result.lasting:
            raise result
    answers = [result for result in results if not isinstance(result, CallError)]
    if not answers:
        raise CallError(UNSUPPORTED)
    return answers


def nvlink_states(nvml: Nvml, handle: object) -> dict[str, int]:
    results: list[float | CallError] = []
    for link in _links(nvml, handle):
        try:
            results.append(nvml.call("nvmlDeviceGetNvLinkState", handle, link))
        except CallError as error:
            results.append(CallError(error.code))
    states = _answered(results)
    return {"up": len(states) - states.count(0), "down": states.count(0)}


def nvlink_counter(nvml: Nvml, handle: object, field_id: int) -> float:
    """Sums a per-link field over all NVLinks."""
    requests = [(field_id, link) for link in _links(nvml, handle)]
    return sum(_answered(read_fields(nvml, handle, requests)))


def fabric(nvml: Nvml, handle: object) -> dict[str, int]:
    try:
        info = _fabric_info(nvml, handle, "nvmlDeviceGetGpuFabricInfoV", "c_nvmlGpuFabricInfoV_t")
    except CallError as error:
        if not error.lasting:
            raise
        info = _fabric_info(nvml, handle, "nvmlDeviceGetGpuFabricInfo", "c_nvmlGpuFabricInfo_t")
    if not info.state:
        raise CallError(UNSUPPORTED)
    mask = getattr(info, "healthMask", 0)
    troubled = any(mask >> shift & 3 == _FABRIC_TROUBLE for shift in _FABRIC_TROUBLE_SHIFTS)
    troubled |= mask >> _FABRIC_SETUP_SHIFT & 15 > 1
    joined = info.state == _FABRIC_COMPLETED and not info.status
    return {"state": info.state, "healthy": int(joined and not troubled)}


def _fabric_info(nvml: Nvml, handle: object, function: str, struct: str) -> Any:
    if not hasattr(pynvml, struct):
        raise CallError(UNSUPPORTED)
    info = getattr(pynvml, struct)()
    nvml.call(function, handle, ctypes.pointer(info))
    return info


class NvlinkRates:
    """Derives NVLink's MiB/s since the last call from the traffic counters."""

    def __init__(self, nvml: Nvml) -> None:
        self._nvml = nvml
        self._last: tuple[float, list[float]] | None = None

    def __call__(self, handle: object) -> dict[str, float]:
        last, self._last = self._last, None
        requests = [(field_id, ALL_LINKS) for field_id in NVLINK_TRAFFIC_KIB]
        totals, now = _values(self._nvml, handle, requests), time.monotonic()
        self._last = now, totals
        if last is None or any(new < old for new, old in zip(totals, last[1], strict=True)):
            raise CallError(NO_VALUE_YET)
        return {
            direction: (new - old) / _KIB_PER_MIB / (now - last[0])
            for direction, new, old in zip(_DIRECTIONS, totals, last[1], strict=True)
        }


class PcieMeter:
    """Measures PCIe's MiB/s on its own thread, since NVML blocks for 20 ms in each direction.

    Each call here takes the result of the measurement that the one before it started.
    """

    def __init__(self, nvml: Nvml) -> None:
        self._nvml = nvml
        self._thread: threading.Thread | None = None
        self._began = 0.0
        self._outcome: list[dict[str, float] | int] = []  # The thread fills it.
        self._shown: dict[str, float] | int = NO_VALUE_YET

    def __call__(self, handle: object) -> dict[str, float]:
        if self._thread is None or not self._thread.is_alive():
            self._shown = self._outcome[0] if self._outcome else NO_VALUE_YET
            self._outcome, self._began = [], time.monotonic()
            self._thread = threading.Thread(
                target=self._measure, args=(handle, self._outcome), daemon=True
            )
            self._thread.start()
        elif self._overdue():
            self._shown = TIMEOUT
        if isinstance(self._shown, int):
            raise CallError(self._shown)
        return self._shown

    def forget(self) -> None:
        self._outcome, self._shown = [], NO_VALUE_YET

    def _overdue(self) -> bool:
        return time.monotonic() - self._began > _LONGEST_MEASUREMENT

    def _measure(self, handle: object, outcome: list[dict[str, float] | int]) -> None:
        try:
            rates = {
                direction: self._nvml.call("nvmlDeviceGetPcieThroughput", handle, counter)
                / _KIB_PER_MIB
                for counter, direction in enumerate(_DIRECTIONS)
            }
        except (CallError, DownError) as error:
            outcome.append(error.code)
        else:
            outcome.append(TIMEOUT if self._overdue() else rates)
