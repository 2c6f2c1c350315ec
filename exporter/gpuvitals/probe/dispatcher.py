"""Puts the probe's kernels into torch's dispatcher for timed steps, and takes them out after."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from time import thread_time_ns
from typing import Any

from . import stacks, torch_compat
from .patching import Function

# Where Python stands while C++ is on its way to one of our kernels.
_CALLERS = ("/torch/distributed/", "/torch/_ops.py", "/torch/autograd/", "/_dynamo/eval_frame.py")
_INTEGRATIONS = os.path.join(os.path.dirname(__file__), "integrations", "")
_PRICE_TRIALS = 3


class Dispatcher:
    """Operators that the job uses are released between timed steps. Idle ones cost nothing."""

    def __init__(self) -> None:
        self.used: set[str] = set()
        self._callers: dict[str, set[int]] = {}  # By operator, the threads that have called it.
        self._kernels: dict[str, Function] = {}
        self._libraries: dict[str, Any] = {}
        self._prices: dict[str, int] = {}
        self._twins: list[Any] = []

    def install(self, kernels: Mapping[str, Function]) -> None:
        """By operator. They replace any earlier ones, if that is safe now."""
        replaced = self._libraries.keys() & kernels.keys() - self._shared(threading.get_ident())
        if replaced and _another_thread_communicates(None):
            return
        self._kernels.update(kernels)
        for name in replaced:
            self._libraries.pop(name).reset()
        self._register_missing()

    def note_caller(self, name: str) -> None:
        """Call inside a kernel, unless a backward pass called it."""
        self._callers.setdefault(name, set()).add(threading.get_ident())

    def _shared(self, training_thread: int | None) -> set[str]:
        """Kernels that another thread may be entering, with no Python frame that would show it."""
        return {name for name, ids in list(self._callers.items()) if ids - {training_thread}}

    def intercept(self, training_thread: int | None = None) -> bool:
        """Puts released kernels back if that is safe now, and says whether all are in.

        Call between steps, when the `training_thread` is known to be outside any kernel.
        """
        if len(self._libraries) < len(self._kernels):
            if _another_thread_communicates(training_thread):
                return False
            self._register_missing()
        return True

    def release(self, training_thread: int | None = None) -> None:
        if self.used and not _another_thread_communicates(training_thread):
            shared = self._shared(training_thread)
            while self.used:
                name = self.used.pop()
                if name not in shared and (library := self._libraries.pop(name, None)):
                    library.reset()

    def release_all(self) -> None:
        self.used.update(self._libraries)
        self.release(threading.get_ident())

    def price_of(self, name: str, args: tuple[Any, ...], result: Any) -> int:
        """Nanoseconds that an interception costs outside our kernel, where no clock of ours is.

        The dispatcher converts every argument to Python on the way in, and back on the way down.
        An operator with the same signature and no effect has just those two conversions, so it
        is timed once, at the first call of the real one.
        """
        if name not in self._prices:
            self._prices[name] = 0  # For any other thread that comes meanwhile.
            results, times = [result], []
            library, twin = torch_compat.define_twin(name, lambda *_, **__: results[0])
            self._twins.append(library)
            try:
                for _ in range(_PRICE_TRIALS):
                    began = thread_time_ns()
                    twin(*args)
                    times.append(thread_time_ns() - began)
            finally:
                results.clear()  # It holds the job's tensors.
            self._prices[name] = sorted(times)[_PRICE_TRIALS // 2]
        return self._prices[name]

    def _register_missing(self) -> None:
        for name in self._kernels.keys() - self._libraries.keys():
            self._libraries[name] = torch_compat.register_kernel(name, self._kernels[name])


def _another_thread_communicates(exempt: int | None) -> bool:
    """The dispatcher frees a kernel without waiting for the threads that are inside it."""
    frames = stacks.all_threads()
    # Our own frame in a local would be a cycle, which keeps the job's alive.
    del frames[threading.get_ident()]
    suspects = {ident for ident, frame in frames.items() if _may_be_in_a_kernel(frame)} - {exempt}
    if suspects:
        suspects -= {t.ident for t in threading.enumerate() if t.name.startswith("gpuvitals")}
    return bool(suspects)


def _may_be_in_a_kernel(frame: Any) -> bool:
    """A thread that is blocked in a wait has our hook innermost, and so does not count."""
    if any(place in frame.f_code.co_filename for place in _CALLERS):
        return True
    while frame is not None:
        if frame.f_code.co_name == "kernel" and frame.f_code.co_filename.startswith(_INTEGRATIONS):
            return True
        frame = frame.f_back
    return False
