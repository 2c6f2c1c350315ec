"""XIDs, as NVML delivers them."""

import time
from collections.abc import Callable
from contextlib import suppress

from gpuvitals.devices.nvml.calls import TIMEOUT, CallError, DownError, Nvml
from gpuvitals.devices.nvml.messages import DRIVER_ERROR
from gpuvitals.devices.nvml.schedule import Cadence

_XID_EVENT = 0x8
_MAX_PER_SAMPLE = 1024  # The rest wait for the next sample.


class XidWatch:
    """An event set for one GPU, so that a lost GPU cannot spoil the others' events.

    `report` gets the codes, and the two monotonic times between which they happened.
    """

    def __init__(self, nvml: Nvml, report: Callable[[list[int], float, float], None]) -> None:
        self._nvml = nvml
        self._report = report
        self._events: object | None = None
        self._since = 0.0
        self._retry = Cadence(every=10)
        self.problem: str | None = None

    def register(self, handle: object) -> None:
        """Does nothing while the set works."""
        if self._events is not None or not self._retry.due():
            return
        self._since = time.monotonic()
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
        codes: list[int] = []
        try:
            while len(codes) < _MAX_PER_SAMPLE:
                codes.append(self._nvml.call("nvmlEventSetWait", self._events, 0).eventData)
        except CallError as error:
            if error.code != TIMEOUT:
                self._fail(error)
        except DownError:  # The readings will tell whether it is the GPU or just the set.
            self.close()
        if codes:
            self._report(codes, self._since, time.monotonic())
        if len(codes) < _MAX_PER_SAMPLE:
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
