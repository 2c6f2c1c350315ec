"""Notes the moment and the signal of a rank's death.

A launcher kills the surviving ranks within a tenth of a second of the first death, and none of
them leaves a trace on its page. Samples are too far apart to tell who went first.
"""

from __future__ import annotations

import os
import select
import signal
import threading
import time
from collections.abc import Collection
from typing import NamedTuple

from gpuvitals.util.syscalls import pidfd_open

_EXIT_CODE_FIELD = 49  # of /proc/<pid>/stat, counted from the state


class Exit(NamedTuple):
    at: float  # time.monotonic()
    how: str  # such as "SIGKILL"; empty if the parent collected the process first


class ExitWatch:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._poll: select.epoll | None = None
        self._watched: dict[int, int] = {}  # pid by descriptor
        self._exits: dict[int, Exit | None] = {}

    def watch(self, running: Collection[int], keep: Collection[int]) -> None:
        """Starts to watch the pids that are `running`, and forgets those not to `keep`."""
        with self._lock:
            for descriptor in [d for d, pid in self._watched.items() if pid not in keep]:
                self._release(descriptor)
            self._exits = {pid: found for pid, found in self._exits.items() if pid in keep}
            for pid in running:
                if pid not in self._exits:
                    self._exits[pid] = None
                    self._add(pid)

    def exit_of(self, pid: int) -> Exit | None:
        return self._exits.get(pid)

    def close(self) -> None:
        self.watch((), ())

    def _add(self, pid: int) -> None:
        try:
            descriptor = pidfd_open(pid)
        except (OSError, OverflowError):  # Gone already, or Linux before 5.3.
            return
        if self._poll is None:
            self._poll = select.epoll()
            threading.Thread(
                target=self._run, args=(self._poll,), name="exits", daemon=True
            ).start()
        self._watched[descriptor] = pid
        self._poll.register(descriptor, select.EPOLLIN)

    def _release(self, descriptor: int) -> int:
        if self._poll:
            self._poll.unregister(descriptor)
        os.close(descriptor)
        return self._watched.pop(descriptor)

    def _run(self, poll: select.epoll) -> None:
        while True:
            events = poll.poll(5.0)
            now = time.monotonic()
            with self._lock:
                # Asked again under the lock: a descriptor may have been closed and reused.
                for descriptor, _ in poll.poll(0) if events else ():
                    pid = self._release(descriptor)
                    self._exits[pid] = Exit(now, _how(pid))
                if not self._watched:
                    self._poll = None
                    poll.close()
                    return


def _how(pid: int) -> str:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            status = int(file.read().rpartition(b")")[2].split()[_EXIT_CODE_FIELD])
        if os.WIFSIGNALED(status):
            return signal.Signals(os.WTERMSIG(status)).name
    except (OSError, ValueError, IndexError):
        return ""
    # The kernel also shows 0 to a reader that may not know.
    return f"exit status {os.WEXITSTATUS(status)}" if status else ""
