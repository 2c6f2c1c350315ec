"""Names each NVML call in the same way when it is recorded and when it is replayed."""

import ctypes
from collections.abc import Sequence
from typing import Any

from gpuvitals.devices.capture.format import DRIVER, call_name, gpu_subject

GPU_HANDLE = "nvmlDeviceGetHandleByIndex"
MIG_HANDLE = "nvmlDeviceGetMigDeviceHandleByIndex"
FIELD_VALUES = "nvmlDeviceGetFieldValues"
GPM_METRICS = "nvmlGpmMetricsGet"
_ASKS_WITH_A_TIME = "nvmlDeviceGetProcessUtilization"


class CallNamer:
    """Follows handles, event sets and GPM samples back to the GPU that they belong to."""

    def __init__(self) -> None:
        self._subjects: dict[object, str] = {}

    def name(self, function: str, args: Sequence[Any]) -> tuple[str, str]:
        """Returns what the call is about, such as a GPU, and the call's name with its arguments."""
        if function == GPU_HANDLE:
            return gpu_subject(args[0]), call_name(function)
        first = args[0].sample2 if function == GPM_METRICS else args[0] if args else None
        subject = self._subjects.get(_identity(first), DRIVER) if is_pointer(first) else DRIVER
        numbers = [] if function == _ASKS_WITH_A_TIME else [a for a in args if isinstance(a, int)]
        return subject, call_name(function, *numbers)

    def learn(self, function: str, args: Sequence[Any], subject: str, result: object) -> None:
        """Call this after each call that succeeded."""
        if function == GPU_HANDLE:
            self._subjects[_identity(result)] = subject
        elif function == MIG_HANDLE:
            self._subjects[_identity(result)] = f"{subject}/slot{args[1]}"
        elif function in ("nvmlDeviceRegisterEvents", "nvmlGpmSampleGet"):
            self._subjects[_identity(args[-1])] = subject
        elif function == "nvmlGpmMigSampleGet":
            self._subjects[_identity(args[-1])] = f"{subject}/instance{args[1]}"
        elif function.endswith("Free"):
            self._subjects.pop(_identity(args[0]), None)


def is_pointer(value: object) -> bool:
    return isinstance(value, ctypes._Pointer)


def field_name(request: int | tuple[int, int]) -> str:
    return call_name("field", *(request if isinstance(request, tuple) else (request, 0)))


def _identity(pointer: Any) -> object:
    return type(pointer), ctypes.cast(pointer, ctypes.c_void_p).value
