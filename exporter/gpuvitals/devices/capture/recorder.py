"""The NVML worker, with a journal of every call that it makes."""

import ctypes
import json
import math
import os
import time
from functools import partial
from typing import Any

import pynvml

from gpuvitals.devices.capture import naming
from gpuvitals.devices.capture.format import TEXT_CALLS, Outcome, call_name
from gpuvitals.devices.capture.memory_file import open_memory_file
from gpuvitals.devices.channel import ParentChannel
from gpuvitals.devices.nvml import bindings, calls, worker
from gpuvitals.util.text import printable

_NARROW_TYPES = (1, 5, 6)  # Unsigned int, int and unsigned short.


class _RecordingBindings:
    """Wraps the bindings. A line goes out before each call too, which may never end."""

    def __init__(self, journal: int) -> None:
        self._journal = journal
        self._namer = naming.CallNamer()

    def find(self, name: str) -> Any:
        real = bindings.find(name)
        return real and partial(self._call, name, real)

    def _call(self, function: str, real: Any, *args: Any) -> Any:
        subject, call = self._namer.name(function, args)
        self._write(subject, call, {"began": time.monotonic()})
        try:
            result = real(*args)
        except pynvml.NVMLError as error:
            self._write(subject, call, {"error": error.value})
            raise
        except UnicodeDecodeError as error:
            self._write(subject, call, _answer(call, bytes(error.object)))
            raise
        self._namer.learn(function, args, subject, result)
        for name, outcome in _outcomes(function, call, args, result).items():
            self._write(subject, name, outcome)
        return result

    def _write(self, subject: str, call: str, outcome: Outcome) -> None:
        os.write(self._journal, json.dumps([subject, call, outcome]).encode() + b"\n")


def _outcomes(function: str, call: str, args: tuple[Any, ...], result: Any) -> dict[str, Outcome]:
    """A batch is taken apart, so that a later version can ask for its parts in other batches."""
    if function == naming.FIELD_VALUES:
        parts = {
            naming.field_name(request): _part(field, _field_value(field))
            for request, field in zip(args[1], result, strict=True)
        }
    elif function == naming.GPM_METRICS:
        metrics = args[0].metrics[: args[0].numMetrics]
        parts = {call_name("gpm", each.metricId): _part(each, each.value) for each in metrics}
    else:
        return {call: _answer(call, result)}
    return {**parts, call: {"answer": None}}


def _field_value(field: Any) -> dict[str, int]:
    # The upper half of a narrow value is whatever the driver's memory held.
    narrow = field.valueType in _NARROW_TYPES
    bits = field.value.uiVal if narrow else field.value.ullVal
    return {"valueType": field.valueType, "ullVal": bits}


def _part(entry: Any, value: object) -> Outcome:
    return {"error": entry.nvmlReturn} if entry.nvmlReturn else {"answer": _numbers(value)}


def _answer(call: str, value: Any) -> Outcome:
    return {"answer": printable(value) if call in TEXT_CALLS else _numbers(value)}


def _numbers(value: Any) -> Any:
    """The value as JSON, without any text, byte string or pointer in it."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, int):
        return int(value)
    if _is_opaque(value):
        return None
    if isinstance(value, list | tuple | ctypes.Array):
        return [_numbers(item) for item in value]
    if isinstance(value, dict):
        members = value
    elif isinstance(value, ctypes.Structure | ctypes.Union):
        members = {name: _member(value, name) for name, *_ in value._fields_}
    elif hasattr(value, "__dict__"):
        members = vars(value)
    else:
        return None
    return {name: _numbers(member) for name, member in members.items() if not _is_opaque(member)}


def _member(structure: object, name: str) -> object:
    try:
        return getattr(structure, name)
    except UnicodeDecodeError:  # pynvml decodes each text member as it is read.
        return b""


def _is_opaque(value: object) -> bool:
    is_bytes = isinstance(value, ctypes.Array) and ctypes.sizeof(value._type_) == 1
    return is_bytes or isinstance(value, str | bytes) or naming.is_pointer(value)


def serve(channel: ParentChannel) -> None:
    vars(calls)["find"] = _RecordingBindings(open_memory_file(os.O_WRONLY | os.O_APPEND)).find
    worker.serve(channel)
