"""The MIG instances of one GPU. They are listed anew each time, as they can change at any time."""

import re
from collections.abc import Sequence
from typing import Any

from gpuvitals.devices.nvml.calls import NO_PERMISSION, NOT_FOUND, CallError, Nvml
from gpuvitals.devices.nvml.messages import InstanceReport
from gpuvitals.devices.nvml.scalars import ScalarReader
from gpuvitals.devices.nvml.schedule import Cadence, SlowReadings
from gpuvitals.devices.readings import MIG_READINGS, Reading
from gpuvitals.util.text import printable

_MAX_SLOTS = 64
# In "NVIDIA H200 MIG 1c.3g.71gb" the 1c is the compute instance's share of the 3g.71gb.
_PROFILE = re.compile(r"MIG (?:\d+c\.)?(\S+)")


class _Instance:
    def __init__(
        self, nvml: Nvml, number: int, handle: object, readings: Sequence[Reading]
    ) -> None:
        found = _PROFILE.search(nvml.optional("nvmlDeviceGetName", handle) or "")
        self.profile = printable(found[1]) if found else ""
        self.memory = ScalarReader(nvml, [each for each in readings if each.every == 1])
        slow = [each for each in readings if each.every > 1]
        self.activity = SlowReadings(nvml, slow, gpu_instance=number)


class MigMode:
    """Reads the mode in every sample while it is or may be on, and otherwise now and then."""

    def __init__(self, nvml: Nvml, reading: Reading) -> None:
        self._reader = ScalarReader(nvml, [reading])
        self._cadence = Cadence(reading.every)
        self._last: tuple[dict[str, float], dict[str, str]] = {}, {}

    def add_to(self, handle: object, values: dict[str, float], absent: dict[str, str]) -> None:
        # Switching MIG on takes the board's utilisation away, which is read in every sample.
        surely_off = "gpu_utilization_pct" in values and self._last[0].get("mig_enabled") == 0
        if self._cadence.due() or not surely_off:
            self._last = self._reader.read(handle)
        values.update(self._last[0])
        absent.update(self._last[1])


class MigReader:
    def __init__(self, nvml: Nvml, readings: Sequence[Reading]) -> None:
        self._nvml = nvml
        keys = {reading.key for reading in MIG_READINGS}
        self._readings = [reading for reading in readings if reading.key in keys]
        self._instances: dict[tuple[int, tuple[str, ...]], _Instance] = {}
        self.handles: list[object] = []  # Of every compute instance, from the last `read`.
        self.some_refused = False  # Whether that left out instances for lack of permission.

    def read(self, board: object) -> list[InstanceReport]:
        """Raises CallError, as when the GPU is repartitioned under it."""
        self.handles = []
        groups: dict[int, dict[str, object]] = {}
        handles = self._list(board)
        for handle in handles:
            number = self._nvml.call("nvmlDeviceGetGpuInstanceId", handle)
            uuid = printable(self._nvml.call("nvmlDeviceGetUUID", handle))
            groups.setdefault(number, {})[uuid] = handle
        present = {(number, tuple(group)): group for number, group in sorted(groups.items())}
        for key in self._instances.keys() - present.keys():
            self._instances.pop(key).activity.close()
        self.handles = handles
        return [self._report(board, key, group[key[1][0]]) for key, group in present.items()]

    def close(self) -> None:
        while self._instances:
            self._instances.popitem()[1].activity.close()

    def _list(self, board: object) -> list[Any]:
        handles = []
        self.some_refused = False
        slots = self._nvml.call("nvmlDeviceGetMaxMigDeviceCount", board)
        for slot in range(min(slots, _MAX_SLOTS)):
            try:
                handles.append(self._nvml.call("nvmlDeviceGetMigDeviceHandleByIndex", board, slot))
            except CallError as error:
                # A container may be allowed some of the instances and not the others.
                if error.code != NOT_FOUND and not error.lasting:
                    raise
                self.some_refused |= error.code == NO_PERMISSION
        return handles

    def _report(
        self, board: object, key: tuple[int, tuple[str, ...]], handle: object
    ) -> InstanceReport:
        if key not in self._instances:
            self._instances[key] = _Instance(self._nvml, key[0], handle, self._readings)
        instance = self._instances[key]
        values, _ = instance.memory.read(handle)
        instance.activity.read(board)
        values.update(instance.activity.values)
        return InstanceReport(
            gpu_instance=key[0], profile=instance.profile, uuids=key[1], readings=values
        )
