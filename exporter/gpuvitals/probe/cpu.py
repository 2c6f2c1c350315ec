"""What the kernel says about the training thread's access to a CPU."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import NamedTuple

from .descriptors import above_standard_streams
from .formats.layout import UNKNOWN
from .page import PageWriter
from .process import Process

_MAX_THREADS = 8
_LIMITS_EVERY = 5_000_000_000
_NO_STATISTICS = "the kernel does not say how long a thread waits for a CPU"


class Quota(NamedTuple):
    millicores: int
    throttled: int  # Nanoseconds so far, summed over the CPUs.


class CpuWatch:
    def __init__(self, process: Process, page: PageWriter) -> None:
        self._process, self._page = process, page
        # By thread. They stay open, since by then the number might be one of the job's own files.
        self._descriptors: dict[int | None, int | None] = {}
        self._last: tuple[int | None, int] = (None, 0)  # The descriptor, and what it said.
        self._waited = 0
        self._limits_due_at = 0

    def waited_since_last_step(self) -> int:
        """For how long the training thread was ready to run and had no CPU.

        That covers other processes on its cores as well as a cgroup's quota.
        """
        thread = self._process.training_thread
        if thread not in self._descriptors and len(self._descriptors) < _MAX_THREADS:
            self._descriptors[thread] = self._open_statistics()
        descriptor = self._descriptors.get(thread)
        if descriptor is None:
            return UNKNOWN
        total = int(os.pread(descriptor, 96, 0).split()[1])
        (source, before), self._last = self._last, (descriptor, total)
        if source != descriptor:
            return UNKNOWN
        self._waited += total - before
        self._page.set_signal("cpu_wait", self._waited)
        return total - before

    def write_limits(self, now: int) -> None:
        """For the probe's own thread. The limits explain a wait, and they seldom change."""
        if now < self._limits_due_at:
            return
        self._limits_due_at = now + _LIMITS_EVERY
        with contextlib.suppress(ProcessLookupError):  # The thread has just ended.
            self._page.set_signal("cpu_affinity", len(os.sched_getaffinity(self._native_id())))
        quota = min(quotas(), default=Quota(UNKNOWN, UNKNOWN))
        self._page.set_signal("cpu_quota", quota.millicores)
        self._page.set_signal("cpu_throttled", quota.throttled)

    def _native_id(self) -> int:
        wanted = self._process.training_thread
        found = (thread.native_id for thread in threading.enumerate() if thread.ident == wanted)
        return next(found, None) or os.getpid()

    def _open_statistics(self) -> int | None:
        try:
            with above_standard_streams:
                descriptor = os.open(f"/proc/self/task/{self._native_id()}/schedstat", os.O_RDONLY)
        except OSError:
            self._process.parts.off("cpu", _NO_STATISTICS)
            return None
        self._process.parts.on("cpu")
        return descriptor


def quotas(membership: str = "/proc/self/cgroup", root: str = "/sys/fs/cgroup") -> Iterator[Quota]:
    """The CPU quota of this process's cgroup and of each one above it, where there is one."""
    for line in _read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # A container may see its own cgroup as the root, while the path is still the host's.
        names = [name for name in path.split("/") if name]
        for depth in range(len(names) + 1):
            if quota := _quota(os.path.join(root, "cpu" if controllers else "", *names[:depth])):
                yield quota


def _quota(folder: str) -> Quota | None:
    limit = _read(f"{folder}/cpu.max").split()  # The other two files are those of cgroup v1.
    limit = limit or [_read(f"{folder}/cpu.cfs_{name}_us").strip() for name in ("quota", "period")]
    if not limit[0].isdigit():
        return None
    counts = {k: int(v) for k, v in map(str.split, _read(f"{folder}/cpu.stat").splitlines())}
    throttled = counts.get("throttled_time", UNKNOWN)
    if "throttled_usec" in counts:
        throttled = 1000 * counts["throttled_usec"]
    return Quota(1000 * int(limit[0]) // int(limit[1]), throttled)


def _read(path: str) -> str:
    try:
        with above_standard_streams, open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""
