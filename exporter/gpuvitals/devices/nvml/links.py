"""Answers about traffic and the fabric that take more than one plain call."""

import time
from _thread import start_new_thread

from gpuvitals.devices.health import fabric as fabric_health
from gpuvitals.devices.nvml.calls import (
    NO_VALUE_YET,
    TIMEOUT,
    UNSUPPORTED,
    CallError,
    DownError,
    Nvml,
)
from gpuvitals.devices.nvml.fields import ALL_LINKS, NVLINK_TRAFFIC_KIB, read_every_field

_DIRECTIONS = ("tx", "rx")
_KIB_PER_MIB = 1024
_LONGEST_MEASUREMENT = 2.0  # Seconds. A call that takes longer has hung.


def fabric(nvml: Nvml, handle: object) -> dict[str, int | CallError]:
    try:
        info = nvml.call("nvmlDeviceGetGpuFabricInfoV", handle)
    except CallError as error:
        if not error.lasting:
            raise
        info = nvml.call("nvmlDeviceGetGpuFabricInfo", handle)
    if not info.state:
        raise CallError(UNSUPPORTED)
    # In both, zero means that the driver or the board does not tell.
    mask, summary = getattr(info, "healthMask", 0), getattr(info, "healthSummary", 0)
    joined = info.state == fabric_health.COMPLETED and not info.status
    return {
        "state": info.state,
        "healthy": int(joined and not fabric_health.troubles(mask, summary)),
        "mask": mask or CallError(UNSUPPORTED),
        "summary": summary or CallError(UNSUPPORTED),
    }


class NvlinkRates:
    """Derives NVLink's MiB/s since the last call from the traffic counters."""

    def __init__(self, nvml: Nvml) -> None:
        self._nvml = nvml
        self._last: tuple[float, list[float]] | None = None

    def __call__(self, handle: object) -> dict[str, float]:
        last, self._last = self._last, None
        requests = [(field_id, ALL_LINKS) for field_id in NVLINK_TRAFFIC_KIB]
        totals, now = read_every_field(self._nvml, handle, requests), time.monotonic()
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
        self._is_measuring = False
        self._began = 0.0
        self._outcome: list[dict[str, float] | int] = []  # The thread fills it.
        self._shown: dict[str, float] | int = NO_VALUE_YET

    def __call__(self, handle: object) -> dict[str, float]:
        if not self._is_measuring:
            self._shown = self._outcome[0] if self._outcome else NO_VALUE_YET
            self._outcome, self._began = [], time.monotonic()
            self._start(handle)
        elif self._overdue():
            self._shown = TIMEOUT
        if isinstance(self._shown, int):
            raise CallError(self._shown)
        return self._shown

    def forget(self) -> None:
        self._outcome, self._shown = [], NO_VALUE_YET

    def _start(self, handle: object) -> None:
        """A `threading.Thread` would make the pass wait until it runs."""
        self._is_measuring = True
        try:
            start_new_thread(self._measure, (handle, self._outcome))
        except RuntimeError:
            self._is_measuring = False
            raise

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
        finally:
            self._is_measuring = False
