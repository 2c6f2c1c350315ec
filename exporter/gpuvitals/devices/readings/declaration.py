"""The types and constants with which a reading is declared."""

from typing import NamedTuple

# A reading can name one of these queries in place of a pynvml function. See `nvml.queries`.
FIELDS = "fields"
GPM = "gpm"
NVLINK_STATES = "nvlink_states"
NVLINK_RATES = "nvlink_rates"
NVLINK_COUNTERS = "nvlink_counters"
PCIE_METER = "pcie_meter"
FABRIC = "fabric"
LICENSE = "license"

PERCENT = (0, 100)
FLAG = (0, 1)
# All ones is NVML's mark for "not available", in the width that nvml.h gives the value.
COUNT = (0, 2**32 - 2)
COUNT_64 = (0, 2**64 - 2)


class NvmlCall(NamedTuple):
    """A pynvml function of a device handle. `part` picks a member or item of its answer."""

    function: str
    args: tuple[int, ...] = ()
    part: str | int | None = None


def field(field_id: int) -> NvmlCall:
    """Reads one of NVML's field values. Fields that are due together share one call."""
    return NvmlCall(FIELDS, part=field_id)


class Reading(NamedTuple):
    key: str  # Its name in `Device.readings` and in the JSON.
    calls: tuple[NvmlCall, ...]  # The first supported one is used. A derived reading has none.
    valid: tuple[float, float]  # A value outside this range is dropped and counted.
    metric: str
    help: str
    scale: float = 1  # From the driver's unit to the key's.
    metric_divisor: float = 1  # From the key's unit to the metric's base unit.
    labels: tuple[tuple[str, str], ...] = ()
    kind: str = "gauge"
    collector: str = "device"
    every: int = 1  # Read after this many samples, or this many seconds if that is sooner.
