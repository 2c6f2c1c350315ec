"""pynvml, with our own binding for each call that it gets wrong or that its older releases lack.

Which release is installed is up to the user's other packages, and health must not depend on it:

- Up to 12.560 the fabric's structures are laid out wrongly, as are process records in 12.535.77.
- The calls about memory repair came only with 13.580 and 13.590.
- Every release asks for a list twice, first for its length, and each call takes the driver's lock.
- Its structures run Python code for each member that is set, and a batch of fields has hundreds.

The structures follow nvml.h. Any other name is pynvml's.
"""

import ctypes
import struct
from collections.abc import Callable, Sequence
from ctypes import c_int, c_ubyte, c_uint, c_ulonglong
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import pynvml

_INVALID_ARGUMENT, _INSUFFICIENT_SIZE, _FUNCTION_NOT_FOUND, _VERSION_MISMATCH = 2, 7, 13, 25
_TIMEOUT = 10
_NOT_AVAILABLE = 2**64 - 1
_USUAL_ROOM = 128
_ATTEMPTS = 3
_FIELD_REQUEST = struct.Struct("II32x")  # An nvmlFieldValue_t with only its id and its scope.


def _structure(name: str, /, **members: Any) -> Any:
    return type(name, (ctypes.Structure,), {"_fields_": list(members.items())})


_FABRIC = {"clusterUuid": c_ubyte * 16, "status": c_uint, "cliqueId": c_uint, "state": c_ubyte}
_FABRIC_V2 = {"version": c_uint, **_FABRIC, "healthMask": c_uint}
STRUCTURES = {
    each.__name__: each
    for each in (
        _structure("nvmlGpuFabricInfo_t", **_FABRIC),
        _structure("nvmlGpuFabricInfo_v2_t", **_FABRIC_V2),
        _structure("nvmlGpuFabricInfo_v3_t", **_FABRIC_V2, healthSummary=c_ubyte),
        _structure("nvmlTemperature_v1_t", version=c_uint, sensorType=c_uint, temperature=c_int),
        _structure(
            "nvmlMemory_v2_t",
            version=c_uint,
            **dict.fromkeys(("total", "reserved", "free", "used"), c_ulonglong),
        ),
        _structure("nvmlMarginTemperature_v1_t", version=c_uint, marginTemperature=c_int),
        _structure(
            "nvmlRepairStatus_v1_t",
            version=c_uint,
            bChannelRepairPending=c_uint,
            bTpcRepairPending=c_uint,
        ),
        _structure(
            "nvmlEccSramErrorStatus_v1_t",
            version=c_uint,
            _counts=c_ulonglong * 11,
            bThresholdExceeded=c_uint,
        ),
        _structure(
            "nvmlProcessInfo_v2_t",
            pid=c_uint,
            usedGpuMemory=c_ulonglong,
            gpuInstanceId=c_uint,
            computeInstanceId=c_uint,
        ),
        _structure(
            "nvmlProcessUtilizationSample_t",
            pid=c_uint,
            timeStamp=c_ulonglong,
            **dict.fromkeys(("smUtil", "memUtil", "encUtil", "decUtil"), c_uint),
        ),
    )
}


def _status(function: str, *args: object) -> int:
    entry = getattr(pynvml.nvmlLib, function, None)
    return entry(*args) if entry else _FUNCTION_NOT_FOUND


def _call(function: str, *args: object) -> None:
    if code := _status(function, *args):
        raise pynvml.NVMLError(code)


def _numbers(record: Any) -> SimpleNamespace:
    members = {name: getattr(record, name) for name, _ in record._fields_}
    return SimpleNamespace(**{name: each for name, each in members.items() if type(each) is int})


def _blank(structure: str, version: int) -> Any:
    record = STRUCTURES[structure]()
    if version:
        record.version = version << 24 | ctypes.sizeof(record)
    return record


def _fill(function: str, structure: str, version: int, handle: object) -> SimpleNamespace:
    record = _blank(structure, version)
    _call(function, handle, ctypes.byref(record))
    return _numbers(record)


class _NewestFabricInfo:
    """Asks for version 3, until the driver has refused it and taken version 2."""

    def __init__(self) -> None:
        self._version = 3

    def __call__(self, handle: object) -> SimpleNamespace:
        try:
            return self._read(handle, self._version)
        except pynvml.NVMLError as error:
            if self._version == 2 or error.value not in (_VERSION_MISMATCH, _INVALID_ARGUMENT):
                raise
        info, self._version = self._read(handle, 2), 2
        return info

    def _read(self, handle: object, version: int) -> SimpleNamespace:
        structure = f"nvmlGpuFabricInfo_v{version}_t"
        return _fill("nvmlDeviceGetGpuFabricInfoV", structure, version, handle)


def _temperature(handle: object, sensor: int) -> Any:
    record = _blank("nvmlTemperature_v1_t", 1)
    record.sensorType = sensor
    _call("nvmlDeviceGetTemperatureV", handle, ctypes.byref(record))
    return record.temperature


def _memory(handle: object, version: int = 0) -> Any:
    if not version:
        return pynvml.nvmlDeviceGetMemoryInfo(handle)
    record = STRUCTURES["nvmlMemory_v2_t"](version)
    _call("nvmlDeviceGetMemoryInfo_v2", handle, ctypes.byref(record))
    return record


def _next_event(events: object, milliseconds: int) -> Any:
    """None if there is none. That is the usual answer, and an exception for it is slow."""
    event = pynvml.c_nvmlEventData_t()
    code = _status("nvmlEventSetWait_v2", events, ctypes.byref(event), milliseconds)
    if code not in (0, _TIMEOUT):
        raise pynvml.NVMLError(code)
    return None if code else event


def _margin_temperature(handle: object) -> Any:
    margin = _fill("nvmlDeviceGetMarginTemperature", "nvmlMarginTemperature_v1_t", 1, handle)
    return margin.marginTemperature


def _unrepairable_memory(handle: object) -> int:
    """nvml.h has the flag alone in this structure, while pynvml and DCGM put a version before it.

    We pass the longer form. A driver that means the shorter one overwrites the version.
    """
    version = 1 << 24 | 8
    words = (c_uint * 2)(version, 0)
    _call("nvmlDeviceGetUnrepairableMemoryFlag_v1", handle, words)
    return int(words[1] if words[0] == version else words[0])


@lru_cache(maxsize=8)
def _array_of(structure: str, length: int) -> Any:
    return STRUCTURES[structure] * length


def _listing(structure: str, ask: Callable[[Any, Any], None]) -> Any:
    """Calls `ask(records, count)`, and again with more room if the list is longer than usual."""
    room = _USUAL_ROOM
    for _ in range(_ATTEMPTS):
        # Some drivers of the 535 series write longer records, which must not overrun the buffer.
        records, count = _array_of(structure, 2 * room)(), c_uint(room)
        try:
            ask(records, ctypes.byref(count))
        except pynvml.NVMLError as error:
            if error.value != _INSUFFICIENT_SIZE:
                raise
            room = 2 * max(room, min(count.value, 2**16))
        else:
            return records[: min(count.value, room)]
    raise pynvml.NVMLError(_INSUFFICIENT_SIZE)


def _processes(function: str, handle: object) -> list[SimpleNamespace]:
    found = _listing("nvmlProcessInfo_v2_t", lambda out, count: _call(function, handle, count, out))
    return [
        SimpleNamespace(
            pid=each.pid,
            usedGpuMemory=None if each.usedGpuMemory == _NOT_AVAILABLE else each.usedGpuMemory,
            gpuInstanceId=each.gpuInstanceId,
            computeInstanceId=each.computeInstanceId,
        )
        for each in found
    ]


def _process_utilization(handle: object, since_us: int) -> Any:
    def ask(out: Any, count: Any) -> None:
        _call("nvmlDeviceGetProcessUtilization", handle, out, count, c_ulonglong(since_us))

    return _listing("nvmlProcessUtilizationSample_t", ask)


@lru_cache(maxsize=64)
def _blank_fields(requests: tuple[tuple[int, int], ...]) -> bytes:
    return b"".join(_FIELD_REQUEST.pack(*request) for request in requests)


def _field_values(handle: object, requests: Sequence[tuple[int, int]]) -> Any:
    array = pynvml.c_nvmlFieldValue_t * len(requests)
    fields = array.from_buffer_copy(_blank_fields(tuple(requests)))
    _call("nvmlDeviceGetFieldValues", handle, len(requests), fields)
    return fields


_OURS: dict[str, Callable[..., Any]] = {
    "nvmlDeviceGetFieldValues": _field_values,
    "nvmlDeviceGetGpuFabricInfoV": _NewestFabricInfo(),
    "nvmlEventSetWait": _next_event,
    "nvmlDeviceGetMemoryInfo": _memory,
    "nvmlDeviceGetTemperatureV": _temperature,
    "nvmlDeviceGetMarginTemperature": _margin_temperature,
    "nvmlDeviceGetUnrepairableMemoryFlag_v1": _unrepairable_memory,
    "nvmlDeviceGetProcessUtilization": _process_utilization,
    **{
        function: partial(_fill, function, structure, version)
        for function, structure, version in (
            ("nvmlDeviceGetGpuFabricInfo", "nvmlGpuFabricInfo_t", 0),
            ("nvmlDeviceGetRepairStatus", "nvmlRepairStatus_v1_t", 1),
            ("nvmlDeviceGetSramEccErrorStatus", "nvmlEccSramErrorStatus_v1_t", 1),
        )
    },
    **{
        function: partial(_processes, function)
        for kind in ("Compute", "Graphics", "MPSCompute")
        for function in (f"nvmlDeviceGet{kind}RunningProcesses_v{n}" for n in (2, 3))
    },
}


def find(name: str) -> Callable[..., Any] | None:
    """Returns the function of that name, or None if the installed pynvml is older than it."""
    return _OURS.get(name) or getattr(pynvml, name, None)
