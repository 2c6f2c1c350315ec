"""NVML's field values, which pynvml leaves unchecked and undecoded."""

import struct
from collections.abc import Sequence

from gpuvitals.devices.nvml.calls import UNSUPPORTED, CallError, Nvml
from gpuvitals.devices.readings import field_ids

ALL_LINKS = 0xFFFFFFFF
NVLINK_TRAFFIC_KIB = (field_ids.NVLINK_THROUGHPUT_DATA_TX, field_ids.NVLINK_THROUGHPUT_DATA_RX)

# Earlier drivers give other quantities under these ids, and report success.
_RENUMBERED = range(251, 274)
_RENUMBERED_SINCE = (580, 82)

# The end of nvmlFieldValue_t: type, return code and value. Going through pynvml's attribute hook
# costs several times as much.
_RECORD = struct.Struct("24xII8s")
_BY_TYPE = dict(enumerate(map(struct.Struct, "dILQqiH")))
_UNSIGNED = 1


def read_fields(
    nvml: Nvml, handle: object, requests: Sequence[tuple[int, int]]
) -> list[float | CallError]:
    """Returns a value or error for each (field id, scope). Raises CallError if the call fails."""
    records = _RECORD.iter_unpack(bytes(nvml.call("nvmlDeviceGetFieldValues", handle, requests)))
    values: list[float | CallError] = []
    for (field_id, _), (value_type, code, value) in zip(requests, records, strict=True):
        # Some drivers name the wrong type for the memory temperature.
        layout = _BY_TYPE.get(_UNSIGNED if field_id == field_ids.MEMORY_TEMP else value_type)
        if code or layout is None:
            values.append(CallError(code or UNSUPPORTED))
        else:
            values.append(layout.unpack_from(value)[0])
    return values


class FieldBatch:
    """Reads a fixed set of fields in one NVML call, and returns them by id."""

    def __init__(self, nvml: Nvml, ids: Sequence[int]) -> None:
        self._nvml = nvml
        self._ids = ids
        self._requests: list[tuple[int, int]] | None = None

    def __call__(self, handle: object) -> dict[int, float | CallError]:
        if self._requests is None:
            self._requests = self._safe_requests()
        values = read_fields(self._nvml, handle, self._requests)
        answer: dict[int, float | CallError] = dict.fromkeys(self._ids, CallError(UNSUPPORTED))
        answer.update(zip((field_id for field_id, _ in self._requests), values, strict=True))
        return answer

    def _safe_requests(self) -> list[tuple[int, int]]:
        version = self._nvml.optional("nvmlSystemGetDriverVersion") or ""
        numbers = tuple(int(part) for part in version.split(".") if part.isdecimal())
        return [
            (field_id, ALL_LINKS if field_id in NVLINK_TRAFFIC_KIB else 0)
            for field_id in self._ids
            if field_id not in _RENUMBERED or numbers >= _RENUMBERED_SINCE
        ]
