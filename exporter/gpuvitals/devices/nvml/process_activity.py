"""How much of the GPU's time each process uses."""

import time
from collections.abc import Collection

from gpuvitals.devices.nvml.calls import NOT_FOUND, CallError, Nvml
from gpuvitals.devices.nvml.schedule import Cadence

_EVERY = 5  # Samples, or seconds if that is sooner.
_NO_SAMPLES = (0, NOT_FOUND)  # In older captures, an empty list is an error with the code 0.


class ProcessActivity:
    def __init__(self, nvml: Nvml) -> None:
        self._nvml = nvml
        self._cadence = Cadence(_EVERY)
        self._percent: dict[int, float] = {}
        self._read_at = 0.0

    def read(self, handle: object, pids: Collection[int]) -> dict[int, float]:
        """Returns SM use in percent by pid, over the last few samples."""
        if not pids:
            self._percent = {}
            self._cadence.hurry()
        elif self._cadence.due():
            self._percent = self._measure(handle, pids)
        return self._percent

    def _measure(self, handle: object, pids: Collection[int]) -> dict[int, float]:
        now = time.time()
        # The driver adds a sample about once a second, so a shorter span could find none.
        since, self._read_at = min(max(self._read_at, now - _EVERY), now - 2), now
        try:
            samples = self._nvml.call("nvmlDeviceGetProcessUtilization", handle, int(since * 1e6))
        except CallError as error:
            return dict.fromkeys(pids, 0) if error.code in _NO_SAMPLES else {}
        by_pid: dict[int, list[int]] = {}
        for sample in samples:
            by_pid.setdefault(sample.pid, []).append(sample.smUtil)
        # Only active processes are listed, so the others were idle. But some drivers give these
        # pids in another namespace than the process list's, and then we cannot tell who was.
        percent: dict[int, float] = dict.fromkeys(pids, 0) if by_pid.keys() <= set(pids) else {}
        for pid in by_pid.keys() & set(pids):
            percent.pop(pid, None)
            if max(by_pid[pid]) <= 100:
                percent[pid] = sum(by_pid[pid]) / len(by_pid[pid])
        return percent
