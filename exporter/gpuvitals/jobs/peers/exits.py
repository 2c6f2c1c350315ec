"""Notes the moment and the signal of a rank's death.

A launcher kills the surviving ranks within a tenth of a second of the first death, and none of
them leaves a trace on its page. Samples are too far apart to tell who went first.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import select
import signal
import threading
import time
from collections.abc import Collection
from typing import NamedTuple

from gpuvitals.util.procfs import process_stat
from gpuvitals.util.syscalls import pidfd_open


class RankExit(NamedTuple):
    at: float  # time.monotonic()
    how: str  # such as "SIGKILL"; empty if the parent collected the process first
    order: int  # epoll lists the processes in the order in which they ended, however late we ask.


class RankExitMonitor:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._poll: select.epoll | None = None
        self._watched: dict[int, int] = {}  # pid by descriptor
        self._exits: dict[int, RankExit | None] = {}
        self._order = itertools.count()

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

    def exit_of(self, pid: int) -> RankExit | None:
        return self._exits.get(pid)

    def close(self) -> None:
        self.watch((), ())

    def _add(self, pid: int) -> None:
        try:
            descriptor = pidfd_open(pid)
        except (OSError, OverflowError):  # The process is gone, or Linux is older than 5.3.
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
                # Poll again under the lock, since a descriptor may have been closed and reused.
                for descriptor, _ in poll.poll(0) if events else ():
                    pid = self._release(descriptor)
                    self._exits[pid] = RankExit(now, _how_it_ended(pid), next(self._order))
                if not self._watched:
                    self._poll = None
                    poll.close()
                    return


def _how_it_ended(pid: int) -> str:
    stat = process_stat(pid)
    if stat is None or not stat.exit_code:  # The kernel also shows 0 to a reader that may not know.
        return ""
    if not os.WIFSIGNALED(stat.exit_code):
        return f"exit status {os.WEXITSTATUS(stat.exit_code)}"
    with contextlib.suppress(ValueError):  # Most real-time signals have no name.
        return signal.Signals(os.WTERMSIG(stat.exit_code)).name
    return ""
