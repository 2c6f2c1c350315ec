"""XIDs, as NVML delivers them."""

import ctypes
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gpuvitals.devices.nvml.calls import TIMEOUT, CallError, DownError, Nvml
from gpuvitals.devices.nvml.identity import read_uuid
from gpuvitals.devices.nvml.messages import DRIVER_ERROR
from gpuvitals.devices.nvml.schedule import Cadence

_XID_EVENT = 0x8
_MAX_PER_SAMPLE = 1024  # The rest wait for the next sample.


Event = tuple[str, int]  # The UUID of the GPU that it happened on, and the XID's code.


class HandleNames:
    """The UUID behind each handle of this worker, since a GPU that is lost no longer tells it."""

    def __init__(self) -> None:
        self._uuids: dict[int | None, str] = {}

    def add(self, handle: Any, uuid: str) -> None:
        self._uuids[ctypes.cast(handle, ctypes.c_void_p).value] = uuid

    def find(self, nvml: Nvml, handle: Any) -> str:
        """Returns the UUID, or an empty text for a GPU that has never told it."""
        if known := self._uuids.get(ctypes.cast(handle, ctypes.c_void_p).value):
            return known
        try:
            return read_uuid(nvml, handle)
        except (CallError, DownError):
            return ""


class XidWatch:
    """An event set for one GPU, so that a lost GPU cannot spoil the others' events.

    A set can still be given another GPU's event, so each is charged to the GPU that it names.
    `report` gets the events, and the two monotonic times between which they happened.
    """

    def __init__(
        self, nvml: Nvml, names: HandleNames, report: Callable[[list[Event], float, float], None]
    ) -> None:
        self._nvml = nvml
        self._names = names
        self._own_handle: object = None
        self._report = report
        self._events: object | None = None
        self._since = 0.0
        self._retry = Cadence(every=10)
        self.problem: str | None = None

    def register(self, handle: object) -> None:
        """Does nothing while the set works."""
        if self._events is not None or not self._retry.due():
            return
        self._since, self._own_handle = time.monotonic(), handle
        try:
            self._events = self._nvml.call("nvmlEventSetCreate")
            self._nvml.call("nvmlDeviceRegisterEvents", handle, _XID_EVENT, self._events)
            self.problem = None
            self._retry.hurry()  # If this set breaks, the next is made at once.
        except CallError as error:
            self._fail(error)
        except DownError:
            self.close()
            raise

    def drain(self) -> None:
        """Needs no handle, so that it gets the XID with which a GPU went down."""
        if self._events is None:
            return
        began = time.monotonic()
        found: list[Event] = []
        try:
            while len(found) < _MAX_PER_SAMPLE:
                event = self._nvml.call("nvmlEventSetWait", self._events, 0)
                if event is None:
                    break
                uuid = self._names.find(self._nvml, event.device or self._own_handle)
                found.append((uuid, event.eventData))
        except CallError as error:
            if error.code != TIMEOUT:
                self._fail(error)
        except DownError:  # The readings will tell whether it is the GPU or just the set.
            self.close()
        if found:
            self._report(found, self._since, time.monotonic())
        if len(found) < _MAX_PER_SAMPLE:
            self._since = began

    def close(self) -> None:
        events, self._events = self._events, None
        self.problem = DRIVER_ERROR
        if events is not None:
            with suppress(CallError, DownError):
                self._nvml.call("nvmlEventSetFree", events)

    def _fail(self, error: CallError) -> None:
        self.close()
        self.problem = error.reason
