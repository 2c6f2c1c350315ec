"""What an uncaught exception says about why the process ended.

Its message may hold the job's data. So only numbers and fixed words are taken from it, and only
from messages that torch itself wrote.
"""

from __future__ import annotations

import re
import signal
from collections.abc import Iterator
from typing import Any

_WORKER = re.compile(
    r"DataLoader worker \(pid(?:\(s\))? (?P<pid>\d{1,9})[\d, ]*\) "
    r"(?:is killed by signal: (?P<signal>[^.]+)"
    r"|exited unexpectedly(?: with exit code (?P<code>\d{1,3}))?)"
)
_NO_GPU_MEMORY = re.compile(r"CUDA (error: )?out of memory|CUDA error: CUBLAS_STATUS_ALLOC_FAILED")
_NO_HOST_MEMORY = re.compile(r"\[enforce fail at alloc_cpu\.cpp:\d+\].*DefaultCPUAllocator")
_MAX_CAUSES = 8


def describe(error: BaseException | None) -> dict[str, Any]:
    """Returns keys for the page's identity."""
    found: dict[str, Any] = {}
    for each in _with_causes(error):
        # str() would run the job's own code.
        is_torchs = isinstance(each, RuntimeError) and each.args and type(each.args[0]) is str
        message = each.args[0][:512] if is_torchs else ""
        if type(each).__name__ == "OutOfMemoryError" or _NO_GPU_MEMORY.match(message):
            found.setdefault("out_of_memory", "gpu")
        elif isinstance(each, MemoryError) or _NO_HOST_MEMORY.match(message):
            found.setdefault("out_of_memory", "host")
        elif worker := _WORKER.match(message):  # Its cause, which comes later, says more.
            number = _signal_number(worker["signal"] or "")
            code = worker["code"] and int(worker["code"])
            found["dead_worker"] = {"pid": int(worker["pid"]), "signal": number, "code": code}
    return found


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    """One that was merely being handled is left out, since the job may have dealt with it."""
    for _ in range(_MAX_CAUSES):
        if error is None:
            return
        yield error
        error = error.__cause__


def _signal_number(description: str) -> int | None:
    return next((int(n) for n in signal.Signals if signal.strsignal(n) == description), None)
