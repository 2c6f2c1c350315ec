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
_LOOK_EVERY, _LIMITS_EVERY = 700_000_000, 5_000_000_000
_CONTENDED, _CONTENDED_FOR = 0.03, 60_000_000_000  # A share of the time, and nanoseconds.
_NO_STATISTICS = "the kernel does not say how long a thread waits for a CPU"


class Quota(NamedTuple):
    millicores: int
    throttled: int  # Nanoseconds so far, summed over the CPUs.


class CpuWatch:
    def __init__(self, process: Process, page: PageWriter) -> None:
        self._process, self._page = process, page
        # By thread. They stay open, since by then the number might be one of the job's own files.
        self._descriptors: dict[int | None, int | None] = {}
        self._descriptor: int | None = None
        self._at_look = self._at_step_end = (0, 0)  # The time or the step, and the kernel's total.
        self._waited = self._limits_due_at = 0
        self.contended_until = 0

    def look(self, now: int) -> None:
        """For the probe's own thread. A system call costs a step too much to be made in vain.

        So steps are measured one by one only for a while after the thread was seen to wait.
        """
        if now < self._at_look[0] + _LOOK_EVERY:
            return
        thread = self._process.training_thread
        if thread not in self._descriptors and len(self._descriptors) < _MAX_THREADS:
            self._descriptors[thread] = self._open_statistics()
        descriptor = self._descriptors.get(thread)
        is_same, self._descriptor = descriptor == self._descriptor, descriptor
        (then, before), total = self._at_look, self._total()
        self._at_look = (now, total)
        if is_same and total != UNKNOWN:
            self._waited += total - before
            self._page.set_signal("cpu_wait", self._waited)
            if total - before > _CONTENDED * (now - then):
                self.contended_until = now + _CONTENDED_FOR
        else:
            self._at_step_end = (0, 0)

    def waited_in_step(self, number: int) -> int:
        """For how long the training thread was ready to run and had no CPU.

        That covers other processes on its cores as well as a cgroup's quota.
        """
        (last, before), total = self._at_step_end, self._total()
        self._at_step_end = (number, total)
        return total - before if last and last == number - 1 and total >= before >= 0 else UNKNOWN

    def _total(self) -> int:
        descriptor = self._descriptor
        try:
            return UNKNOWN if descriptor is None else int(os.pread(descriptor, 96, 0).split()[1])
        except ProcessLookupError:  # The thread has ended.
            return UNKNOWN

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
