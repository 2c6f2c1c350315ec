"""The queries of ours that a reading can name in place of a pynvml function."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from gpuvitals.devices.nvml import links
from gpuvitals.devices.nvml.calls import UNSUPPORTED, CallError, Nvml
from gpuvitals.devices.nvml.fields import FieldBatch
from gpuvitals.devices.nvml.gpm import GpmMeter
from gpuvitals.devices.readings import Reading, declaration


class Queries:
    """Holds the queries for one set of readings on one GPU or MIG instance.

    A query takes the handle and the call's arguments. It returns a value, or a dict by part in
    which a failed part is a CallError. `shared` are the queries that outlive this set.
    """

    def __init__(
        self,
        nvml: Nvml,
        readings: Sequence[Reading],
        shared: Mapping[str, Callable[..., Any]],
        gpu_instance: int | None = None,
    ) -> None:
        self._gpm = GpmMeter(nvml, _parts(readings, declaration.GPM), gpu_instance)
        self.by_name: dict[str, Callable[..., Any]] = {
            declaration.GPM: self._gpm,
            declaration.FIELDS: FieldBatch(nvml, _parts(readings, declaration.FIELDS)),
            declaration.NVLINK_RATES: links.NvlinkRates(nvml),
            declaration.FABRIC: partial(links.fabric, nvml),
            declaration.LICENSE: partial(_licensed, nvml),
            **shared,
        }

    def close(self) -> None:
        self._gpm.close()


def _parts(readings: Sequence[Reading], query: str) -> list[int]:
    calls = [call for reading in readings for call in reading.calls if call.function == query]
    return [call.part for call in calls if isinstance(call.part, int)]


def _licensed(nvml: Nvml, handle: object) -> int:
    answer = nvml.call("nvmlDeviceGetGridLicensableFeatures", handle)
    if not answer.isGridLicenseSupported:
        raise CallError(UNSUPPORTED)
    features = answer.gridLicensableFeatures[: answer.licensableFeaturesCount]
    return int(any(feature.featureState for feature in features))
