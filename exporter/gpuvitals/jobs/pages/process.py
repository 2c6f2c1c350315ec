"""Asks the kernel which process writes a page and whether it lives, since a page can lie."""

from __future__ import annotations

import contextlib
import fcntl
import os
import struct

from gpuvitals.jobs.pages.metadata import Identity
from gpuvitals.util.files import link_target, listing
from gpuvitals.util.procfs import process_file, process_stat

_FLOCK = struct.Struct("hhqqi4x")
# Asking for a read lock finds only write locks, which a user who can just read cannot take.
_LOCK_QUERY = _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, 0, 0, 0)


class Writer:
    """The process behind a page. `pid` is None where the kernel does not tell it."""

    def __init__(self, descriptor: int, uid: int, claim: Identity, procfs: str) -> None:
        self._descriptor, self._uid, self._claim, self._procfs = descriptor, uid, claim, procfs
        holder = _lock_holder(descriptor)
        self._locked = holder is not None
        self.pid: int | None = None
        if holder and holder > 0 and link_target(f"{procfs}/self") == str(os.getpid()):
            self.pid = holder
        elif self._is_claimant(claim.pid):
            self.pid = claim.pid
        elif self._locked:  # The lock's pid is in our namespace, and procfs is another's.
            self.pid = next(filter(self._is_claimant, process_ids(procfs)), None)
        self._started = process_stat(self.pid, self._procfs)
        self.start_ticks = self._started.start_ticks if self._started else None

    def is_alive(self, heart_beats: bool) -> bool:
        """The lock ends with the process, so a reused pid cannot pass for it."""
        if self._locked:
            if _lock_holder(self._descriptor) is not None:
                return True
            # A process also loses the lock when it opens and closes its own page.
            if not heart_beats:
                return False
        now = process_stat(self.pid, self._procfs)
        if now is None or self._started is None:
            return False
        return now.start_ticks == self._started.start_ticks and not now.has_ended

    def is_stopped(self) -> bool:
        """Whether a signal, a debugger or a frozen cgroup has stopped the process."""
        now = process_stat(self.pid, self._procfs)
        if now is None or now.state == "R":
            return False
        waiting_in = process_file(self.pid, "wchan", self._procfs)
        if now.state in "Tt" or b"freezer" in waiting_in or b"refrigerator" in waiting_in:
            return True
        return now.state == "D" and self._no_thread_can_be_woken()

    def _no_thread_can_be_woken(self) -> bool:
        """Since Linux 6.1, cgroup v1 freezes a thread where it sleeps, and only its state changes.

        Slow storage gives that state too, but not to the threads that sleep on a timer or a lock.
        """
        tasks = f"{self._procfs}/{self.pid}/task"
        threads = process_ids(tasks)
        stats = (process_stat(thread, tasks) for thread in threads)
        return len(threads) > 1 and all(stat is not None and stat.state == "D" for stat in stats)

    def _is_claimant(self, pid: int) -> bool:
        """Whether the process is as the page says, and belongs to the page's owner."""
        found = process_stat(pid, self._procfs)
        if found is None or found.start_ticks != self._claim.start_ticks:
            return False
        status = process_file(pid, "status", self._procfs)
        fields = dict(line.partition(b":")[::2] for line in status.splitlines())
        own_pid = fields.get(b"NSpid", b"%d" % pid).split()[-1:]
        if own_pid != [b"%d" % self._claim.pid]:
            return False
        return b"%d" % self._uid in fields.get(b"Uid", b"").split()


def process_ids(procfs: str) -> list[int]:
    return [int(name) for name in listing(procfs) if name.isdecimal()]


def pid_namespace(procfs: str) -> int | None:
    try:
        return os.stat(f"{procfs}/self/ns/pid").st_ino
    except OSError:
        return None


def _lock_holder(descriptor: int) -> int | None:
    """The pid, 0 if it is outside our namespace, or None if nobody holds the lock."""
    for command in (fcntl.F_OFD_GETLK, fcntl.F_GETLK):  # Only the first sees this process's own.
        with contextlib.suppress(OSError):
            kind, *_, pid = _FLOCK.unpack(fcntl.fcntl(descriptor, command, _LOCK_QUERY))
            return None if kind == fcntl.F_UNLCK else int(pid)
    return None
