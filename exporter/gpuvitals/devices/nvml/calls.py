"""The one place where the bindings are called."""

from functools import cache
from typing import Any

import pynvml

from gpuvitals.devices.channel import CurrentCallSlot
from gpuvitals.devices.nvml.bindings import find
from gpuvitals.devices.nvml.messages import DRIVER_ERROR, NOT_SUPPORTED, PENDING

UNSUPPORTED = 3
NO_PERMISSION = 4
NOT_FOUND = 6
INSUFFICIENT_SIZE = 7
TIMEOUT = 10
NO_VALUE_YET = -1  # Not one of NVML's codes.
_FUNCTION_NOT_FOUND = 13
_LASTING_REASONS = {
    # Also: an invalid argument, a struct version that it does not know, and a deprecated call.
    **dict.fromkeys((UNSUPPORTED, _FUNCTION_NOT_FOUND, 2, 25, 26), NOT_SUPPORTED),
    NO_PERMISSION: "no_permission",
    19: "in_use",
}
_REASONS = {**_LASTING_REASONS, NO_VALUE_YET: PENDING, TIMEOUT: "timeout"}
# Uninitialised, driver unloaded, lost, reset required, blocked, and version mismatch.
_FATAL = frozenset({1, 9, 15, 16, 17, 18})
# pynvml decodes the answers of these calls as UTF-8, but some drivers return other bytes.
_TEXT_CALLS = {
    *("nvmlDeviceGetName", "nvmlDeviceGetSerial", "nvmlDeviceGetUUID", "nvmlDeviceGetVbiosVersion"),
    *("nvmlSystemGetDriverVersion", "nvmlSystemGetNVMLVersion"),
}


class CallError(Exception):
    """One call failed. Others may still work."""

    def __init__(self, code: int) -> None:
        self.code = code

    @property
    def lasting(self) -> bool:
        """Whether asking again at once would be pointless."""
        return self.code in _LASTING_REASONS

    @property
    def reason(self) -> str:
        return _REASONS.get(self.code, DRIVER_ERROR)


class DownError(Exception):
    """The GPU, or the whole driver, answers nothing any more."""

    def __init__(self, code: int) -> None:
        self.code = code


class Nvml:
    """Calls pynvml for one thread, and keeps the current call's name in that thread's slot."""

    def __init__(self, call_slot: CurrentCallSlot) -> None:
        self._call_slot = call_slot
        self._find = cache(find)

    def call(self, name: str, *args: object) -> Any:
        function = self._find(name)
        if function is None:  # Bindings older than the call.
            raise CallError(_FUNCTION_NOT_FOUND)
        self._call_slot.enter(name)
        try:
            return function(*args)
        except pynvml.NVMLError as error:
            raise (DownError if error.value in _FATAL else CallError)(error.value) from None
        except UnicodeDecodeError as error:
            if name not in _TEXT_CALLS:
                raise
            return error.object.decode(errors="replace")
        finally:
            self._call_slot.leave()

    def optional(self, name: str, *args: object) -> Any:
        """Works like `call`, but returns None in place of raising CallError."""
        try:
            return self.call(name, *args)
        except CallError:
            return None
