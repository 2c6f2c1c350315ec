"""Launch latency from the job's real launches, through CUPTI's callbacks.

The callbacks are on for one step at a time. CUPTI is never finalised: that has crashed jobs.
"""

from __future__ import annotations

import ctypes
import threading
from ctypes import byref, c_int64, c_uint64, c_void_p

from ..descriptors import above_standard_streams
from ..formats.layout import Header
from ..page import PageWriter
from ..parts import UnavailableError
from .compiler import load_launch_timer

_DRIVER_API = 1
# cuLaunchKernel, cuLaunchKernelEx and cuGraphLaunch, each with its per-thread-stream twin.
CALLBACK_IDS = (307, 442, 652, 653, 514, 515)
_MULTIPLE_SUBSCRIBERS = 39
_CAPACITY = 16384
CLOSED_FOR = 49  # Times as long as the last window was open.
_LEAST_PAUSE = 1_000_000_000
_LONGEST_PAUSE = 30_000_000_000  # Keeps a window of quantiles from going empty.


class Cupti:
    def __init__(self, page: PageWriter) -> None:
        self._page = page
        self._library = ctypes.CDLL(_loaded_library())
        self._subscriber = c_void_p()
        self._opened_at: int | None = None
        self._next_window = 0
        self._timer: ctypes.CDLL | Exception | None = None
        self._durations = (c_int64 * _CAPACITY)()
        threading.Thread(target=self._load_timer, name="gpuvitals-compile", daemon=True).start()

    def _load_timer(self) -> None:
        try:
            with above_standard_streams:
                timer = load_launch_timer()
            timer.gpuvitals_drain.restype = c_uint64
            self._timer = timer
        except Exception as error:
            self._timer = error

    def advance(self, now: int) -> None:
        """Opens or closes a window. Call between steps."""
        timer = self._timer
        if isinstance(timer, Exception):
            raise timer
        if timer is None:
            return
        if self._opened_at is not None:
            pause = (now - self._opened_at) * CLOSED_FOR
            self._next_window = now + min(max(pause, _LEAST_PAUSE), _LONGEST_PAUSE)
            self._opened_at = None
            self._enable(False)
            self._drain(timer)
        elif now >= self._next_window:
            if not self._subscriber:
                self._subscribe(timer)
            self._opened_at = now
            self._enable(True)

    def release(self) -> None:
        if self._subscriber:
            subscriber, self._subscriber = self._subscriber, c_void_p()
            self._library.cuptiUnsubscribe(subscriber)

    def _subscribe(self, timer: ctypes.CDLL) -> None:
        subscriber = c_void_p()
        status = self._library.cuptiSubscribe(byref(subscriber), timer.gpuvitals_on_launch, None)
        if status == _MULTIPLE_SUBSCRIBERS:
            raise UnavailableError("another profiler is using CUPTI")
        _check("cuptiSubscribe", status)
        self._subscriber = subscriber

    def _enable(self, enable: bool) -> None:
        for callback in CALLBACK_IDS:
            status = self._library.cuptiEnableCallback(
                int(enable), self._subscriber, _DRIVER_API, callback
            )
            _check("cuptiEnableCallback", status)

    def _drain(self, timer: ctypes.CDLL) -> None:
        count = timer.gpuvitals_drain(self._durations, c_uint64(_CAPACITY))
        self._page.words[Header.DROPPED] += max(count - _CAPACITY, 0)
        durations = self._durations[: min(count, _CAPACITY)]
        kernels = [duration for duration in durations if duration > 0]
        graphs = [-duration for duration in durations if duration < 0]
        for method, values in (("cupti", kernels), ("cupti_graph", graphs)):
            if values:
                record = self._page.series("cuda_launch", method=method).record
                for value in values:
                    record(value)


def _loaded_library() -> str:
    """The copy that torch has loaded. Two copies in one process would fight over the driver."""
    with above_standard_streams, open("/proc/self/maps", errors="surrogateescape") as maps:
        for line in maps:
            if line.rpartition("/")[2].startswith("libcupti"):
                return line[line.index("/") :].rstrip("\n")
    raise UnavailableError("this torch has not loaded CUPTI")


def _check(name: str, status: int) -> None:
    if status:
        raise UnavailableError(f"{name} returned CUPTI error {status}")
