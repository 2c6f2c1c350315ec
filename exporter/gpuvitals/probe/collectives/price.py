"""Measures the part of an interception that no clock inside our kernel can see.

The dispatcher converts every argument to Python on the way in, and back on the way down. A private
operator with the same signature and no effect has just those two conversions, so timing a call of
it gives their price on this CPU.
"""

from __future__ import annotations

from time import thread_time_ns
from typing import Any

_NAMESPACE = "gpuvitals"
_TRIALS = 3


class DispatchPrice:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._library: Any = None
        self._prices: dict[str, int] = {}
        self._result: Any = None

    def of(self, name: str, args: tuple[Any, ...], result: Any) -> int:
        """Nanoseconds for the c10d operator `name`, measured at its first call."""
        if name not in self._prices:
            self._prices[name] = 0  # For any other thread that comes meanwhile.
            self._prices[name] = self._measure(name, args, result)
        return self._prices[name]

    def _measure(self, name: str, args: tuple[Any, ...], result: Any) -> int:
        core = self._torch._C
        if self._library is None:
            self._library = core._dispatch_library("FRAGMENT", _NAMESPACE, "", "gpuvitals", 0)
        signature = str(getattr(self._torch.ops.c10d, name).default._schema).partition("(")[2]
        self._library.define(f"{name}({signature}", "")
        self._library.impl(name, "BackendSelect", self._kernel, True)
        redispatch = getattr(getattr(self._torch.ops, _NAMESPACE), name).default.redispatch
        keys = core.DispatchKeySet(core.DispatchKey.BackendSelect)
        times = []
        self._result = result
        try:
            for _ in range(_TRIALS):
                began = thread_time_ns()
                redispatch(keys, *args)
                times.append(thread_time_ns() - began)
        finally:
            self._result = None
        return sorted(times)[_TRIALS // 2]

    def _kernel(self, *args: Any, **kwargs: Any) -> Any:
        return self._result
