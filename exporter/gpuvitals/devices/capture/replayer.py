"""The NVML worker, answered from a capture. The driver's library is never loaded."""

import ctypes
import itertools
import math
import os
import threading
from functools import partial
from types import SimpleNamespace
from typing import Any

import pynvml

from gpuvitals.devices.capture import naming
from gpuvitals.devices.capture.format import CRASH, Capture, Outcome, call_name, parse
from gpuvitals.devices.capture.memory_file import open_memory_file
from gpuvitals.devices.channel import ParentChannel
from gpuvitals.devices.nvml import calls, worker

# A call that the capture lacks, as one made by an older version may.
_NOT_RECORDED: Outcome = {"error": calls.UNSUPPORTED}
_EVENT_WAIT = "nvmlEventSetWait"
_NEW_OBJECTS = {
    "nvmlEventSetCreate": pynvml.c_nvmlEventSet_t,
    "nvmlGpmSampleAlloc": pynvml.c_nvmlGpmSample_t,
}


class _ReplayedBindings:
    """Takes the place of the bindings."""

    def __init__(self, capture: Capture) -> None:
        self._calls = capture.calls
        self._namer = naming.CallNamer()
        self._addresses = itertools.count(1)
        self._handles: dict[tuple[str, str], object] = {}

    def find(self, name: str) -> Any:
        return partial(self._call, name)

    def _call(self, function: str, *args: Any) -> Any:
        subject, call = self._namer.name(function, args)
        outcome = self._outcome(subject, call)
        if function == _EVENT_WAIT and "answer" in outcome:  # Or that event would never end.
            outcome = {"error": calls.TIMEOUT}
        if "error" in outcome:
            raise pynvml.NVMLError(outcome["error"])
        result = self._result(function, args, subject, call, outcome["answer"])
        self._namer.learn(function, args, subject, result)
        return result

    def _outcome(self, subject: str, call: str) -> Outcome:
        outcome = self._calls.get(subject, {}).get(call, _NOT_RECORDED)
        if outcome.get("fault") == CRASH:
            os.abort()
        if "fault" in outcome:
            threading.Event().wait()
        return outcome

    def _result(self, function: str, args: Any, subject: str, call: str, answer: Any) -> Any:
        if function in (naming.GPU_HANDLE, naming.MIG_HANDLE):
            return self._handles.setdefault((subject, call), self._pointer(pynvml.c_nvmlDevice_t))
        if function in _NEW_OBJECTS:
            return self._pointer(_NEW_OBJECTS[function])
        if function == naming.FIELD_VALUES:
            return self._fields(subject, args[1])
        if function == naming.GPM_METRICS:
            return self._fill_metrics(subject, args[0])
        return _with_attributes(answer)

    def _pointer(self, pointer_type: Any) -> object:
        """Makes a unique pointer, which is only ever compared and never dereferenced."""
        return ctypes.cast(next(self._addresses), pointer_type)

    def _fields(self, subject: str, requests: Any) -> Any:
        fields = (pynvml.c_nvmlFieldValue_t * len(requests))()
        for field, request in zip(fields, requests, strict=True):
            outcome = self._outcome(subject, naming.field_name(request))
            field.nvmlReturn = outcome.get("error", 0)
            if answer := outcome.get("answer"):
                field.valueType, field.value.ullVal = answer["valueType"], answer["ullVal"]
            elif not field.nvmlReturn:
                field.nvmlReturn = calls.UNSUPPORTED
        return fields

    def _fill_metrics(self, subject: str, request: Any) -> Any:
        for metric in request.metrics[: request.numMetrics]:
            outcome = self._outcome(subject, call_name("gpm", metric.metricId))
            metric.nvmlReturn, value = outcome.get("error", 0), outcome.get("answer")
            metric.value = math.nan if value is None else value
        return request


def _with_attributes(value: Any) -> Any:
    if isinstance(value, dict):
        return SimpleNamespace(**{name: _with_attributes(part) for name, part in value.items()})
    return [_with_attributes(item) for item in value] if isinstance(value, list) else value


def serve(channel: ParentChannel) -> None:
    with os.fdopen(open_memory_file(os.O_RDONLY), "rb") as file:
        vars(calls)["find"] = _ReplayedBindings(parse(file.read())).find
    worker.serve(channel)
