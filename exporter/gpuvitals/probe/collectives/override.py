"""Intercepts c10d's operators in torch's dispatcher, the one place that every caller passes."""

from __future__ import annotations

import sys
import threading
from time import thread_time_ns
from typing import TYPE_CHECKING, Any, Callable

from .operators import Operator, known_operators
from .price import DispatchPrice

if TYPE_CHECKING:
    from ..attachment import Attachment

_WAIT_TENSOR = "wait_tensor"  # How functional and compiled collectives are awaited.

# Where Python stands while C++ is on its way to one of our kernels.
_CALLERS = ("/torch/distributed/", "/torch/_ops.py", "/torch/autograd/", "/_dynamo/eval_frame.py")


class Override:
    """Operators that the job uses are released between timed steps. Idle ones cost nothing."""

    def __init__(self, attachment: Attachment) -> None:
        self.used: set[str] = set()
        self.price = DispatchPrice(attachment.torch)
        self._attachment = attachment
        self._torch = attachment.torch
        self._kernels: dict[str, Callable[..., Any]] = {}
        self._libraries: dict[str, Any] = {}

    def install(self) -> None:
        if self._kernels and _another_thread_communicates(None):
            return
        for operator in known_operators(self._torch):
            self._kernels[operator.name] = self._collective_kernel(operator)
        if hasattr(self._torch.ops._c10d_functional, _WAIT_TENSOR):
            self._kernels[_WAIT_TENSOR] = self._wait_kernel()
        while self._libraries:
            self._libraries.popitem()[1].reset()
        self._register_missing()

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
            while self.used:
                if library := self._libraries.pop(self.used.pop(), None):
                    library.reset()

    def release_all(self) -> None:
        self.used.update(self._libraries)
        self.release()

    def _register_missing(self) -> None:
        # What torch.library.Library calls, without its look at the stack and at source files.
        for name in self._kernels.keys() - self._libraries.keys():
            namespace = "_c10d_functional" if name == _WAIT_TENSOR else "c10d"
            library = self._torch._C._dispatch_library("IMPL", namespace, "", "gpuvitals", 0)
            library.impl(name, "BackendSelect", self._kernels[name], True)
            self._libraries[name] = library

    def _keys_below_ours(self) -> Any:
        core = self._torch._C
        return core._dispatch_keyset_full_after(core.DispatchKey.BackendSelect)

    def _collective_kernel(self, operator: Operator) -> Callable[..., Any]:
        attachment, below = self._attachment, self._keys_below_ours()
        redispatch = getattr(self._torch.ops.c10d, operator.name).default.redispatch
        guarded = attachment.parts.call

        def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            session = attachment.session or attachment.active()
            began = thread_time_ns()
            call = session and guarded("collectives", session.collectives.begin, operator, args)
            if not call:
                return redispatch(keyset & below, *args, **kwargs)
            spent = thread_time_ns() - began
            try:
                result = redispatch(keyset & below, *args, **kwargs)
            except BaseException:
                guarded("collectives", call.refused)
                raise
            guarded("collectives", call.tracker.issued, call, args, result, spent)
            return result

        return attachment.uncompiled(kernel)

    def _wait_kernel(self) -> Callable[..., Any]:
        attachment, below = self._attachment, self._keys_below_ours()
        wait = attachment.wait_hooks.around_tensor_wait(
            self._torch.ops._c10d_functional.wait_tensor.default.redispatch
        )

        def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            self.used.add(_WAIT_TENSOR)
            return wait(keyset & below, *args, **kwargs)

        return attachment.uncompiled(kernel)


def _another_thread_communicates(exempt: int | None) -> bool:
    """The dispatcher frees a kernel without waiting for the threads that are inside it."""
    frames = sys._current_frames()
    # Our own frame in a local would be a cycle, which keeps the job's alive.
    del frames[threading.get_ident()]
    suspects = {ident for ident, frame in frames.items() if _may_be_in_a_kernel(frame)} - {exempt}
    if suspects:
        suspects -= {t.ident for t in threading.enumerate() if t.name.startswith("gpuvitals")}
    return bool(suspects)


def _may_be_in_a_kernel(frame: Any) -> bool:
    if any(place in frame.f_code.co_filename for place in _CALLERS):
        return True
    while frame is not None and frame.f_code.co_filename != __file__:
        frame = frame.f_back
    return frame is not None
