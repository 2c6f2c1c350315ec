"""NVML's field values, which pynvml leaves unchecked and undecoded."""

import struct
from collections.abc import Sequence

from gpuvitals.devices.nvml.calls import UNSUPPORTED, CallError, Nvml
from gpuvitals.devices.readings import field_ids

ALL_LINKS = 0xFFFFFFFF
NVLINK_TRAFFIC_KIB = (field_ids.NVLINK_THROUGHPUT_DATA_TX, field_ids.NVLINK_THROUGHPUT_DATA_RX)

# Drivers 575 to 580.65 keep these three times under lower ids, and give other quantities under
# the present ones with a code of success. Still earlier drivers do not count them.
_FORMER_IDS = {
    field_ids.CLOCKS_EVENT_REASON_SW_THERM_SLOWDOWN: 251,
    field_ids.CLOCKS_EVENT_REASON_HW_THERM_SLOWDOWN: 252,
    field_ids.CLOCKS_EVENT_REASON_HW_POWER_BRAKE_SLOWDOWN: 253,
}
_COUNTED_SINCE, _RENUMBERED_SINCE = (575,), (580, 82)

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
        self._requests: dict[int, tuple[int, int]] | None = None

    def __call__(self, handle: object) -> dict[int, float | CallError]:
        if self._requests is None:
            self._requests = self._requests_for_this_driver()
        values = read_fields(self._nvml, handle, list(self._requests.values()))
        answer: dict[int, float | CallError] = dict.fromkeys(self._ids, CallError(UNSUPPORTED))
        answer.update(zip(self._requests, values, strict=True))
        return answer

    def _requests_for_this_driver(self) -> dict[int, tuple[int, int]]:
        version = self._nvml.optional("nvmlSystemGetDriverVersion") or ""
        numbers = tuple(int(part) for part in version.split(".") if part.isdecimal())
        former = _FORMER_IDS if numbers < _RENUMBERED_SINCE else {}
        return {
            each: (former.get(each, each), ALL_LINKS if each in NVLINK_TRAFFIC_KIB else 0)
            for each in self._ids
            if each not in former or numbers >= _COUNTED_SINCE
        }


def read_every_field(
    nvml: Nvml, handle: object, requests: Sequence[tuple[int, int]]
) -> list[float]:
    """Works like `read_fields`, but raises the first error."""
    values = []
    for value in read_fields(nvml, handle, requests):
        if isinstance(value, CallError):
            raise value
        values.append(value)
    return values
