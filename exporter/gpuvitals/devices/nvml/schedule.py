"""Reads what changes slowly less often."""

import marshal
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gpuvitals.devices.nvml.calls import Nvml
from gpuvitals.devices.nvml.messages import DRIVER_ERROR, PENDING
from gpuvitals.devices.nvml.queries import Queries
from gpuvitals.devices.nvml.scalars import ScalarReader
from gpuvitals.devices.readings import Reading


class Cadence:
    """Is due at once, and then after `every` samples, or that many seconds if that is sooner."""

    def __init__(self, every: int) -> None:
        self._every = every
        self._samples_left = 0
        self._deadline = 0.0

    def due(self) -> bool:
        """Counts a sample, so call it exactly once for each."""
        self._samples_left -= 1
        now = time.monotonic()
        if self._samples_left > 0 and now < self._deadline:
            return False
        self._samples_left, self._deadline = self._every, now + self._every
        return True

    def hurry(self, within: int = 1) -> None:
        self._samples_left = min(self._samples_left, within)


class _Tier:
    def __init__(self, nvml: Nvml, readings: Sequence[Reading], queries: Queries) -> None:
        self.every = readings[0].every
        self.cadence = Cadence(self.every)
        self.reader = ScalarReader(nvml, readings, queries.by_name)
        self.queries = queries
        self.values: dict[str, float] = {}
        self.absent: dict[str, str] = {}
        self.marshalled = b""

    def read(self, handle: object) -> None:
        self.values, self.absent = answer = self.reader.read(handle)
        self.marshalled = marshal.dumps(answer)
        if PENDING in self.absent.values():
            self.cadence.hurry()
        elif DRIVER_ERROR in self.absent.values():
            self.cadence.hurry(within=10)


class SlowReadings:
    """Keeps each value until it is next due. Start a new one when the GPU has been down."""

    def __init__(
        self,
        nvml: Nvml,
        readings: Sequence[Reading],
        shared: Mapping[str, Callable[..., Any]] | None = None,
        gpu_instance: int | None = None,
    ) -> None:
        self._tiers = []
        for every in sorted({reading.every for reading in readings}):
            group = [reading for reading in readings if reading.every == every]
            self._tiers.append(_Tier(nvml, group, Queries(nvml, group, shared or {}, gpu_instance)))

    def read(self, handle: object) -> list[bytes]:
        """Reads what is due. Returns each tier's values and reasons, marshalled."""
        for tier in self._tiers:
            if tier.cadence.due():
                tier.read(handle)
        return [tier.marshalled for tier in self._tiers]

    @property
    def values(self) -> dict[str, float]:
        return {key: value for tier in self._tiers for key, value in tier.values.items()}

    def hurry(self, up_to: int) -> None:
        """Makes the readings due that are otherwise read every `up_to` samples or more often."""
        for tier in self._tiers:
            if tier.every <= up_to:
                tier.cadence.hurry()

    def close(self) -> None:
        for tier in self._tiers:
            tier.queries.close()
