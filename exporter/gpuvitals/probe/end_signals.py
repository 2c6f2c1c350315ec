"""Notes that the process was told to end, which is what tells a cancelled job from a crashed one.

A handler written in Python would keep a rank that is stuck in native code alive, and frameworks
would see it. So the probe installs none, and uses two things that Python does in C:

- Where SIGTERM would kill the process, `faulthandler` appends the stack to the page, and then lets
  the signal take its course. The exporter needs only that the page has grown, and when.
- Where the job has a handler of its own, Python writes the signal's number to its wakeup
  descriptor, which the probe's thread reads.
"""

from __future__ import annotations

import contextlib
import faulthandler
import fcntl
import os
import resource
import select
import signal
import threading
import time

from .descriptors import above_standard_streams
from .formats import layout
from .page import PageWriter

_ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_NO_FILE = 2**31 - 1
_HIGH_DESCRIPTOR = 1000


class EndSignals:
    def __init__(self) -> None:
        self._started = self._registered = False
        self._appends_to: PageWriter | None = None
        self._pipe: tuple[int, int] | None = None
        self._pipe_inode = 0
        os.register_at_fork(after_in_child=self._forked)

    def start(self) -> None:
        """Called once the process is known to be a rank. Signals are noted from the next `poll`."""
        if self._started:
            return
        self._started = True
        if _kills_by_default(signal.SIGTERM):
            self._registered = True
            _append_on_sigterm(_NO_FILE)
        if threading.current_thread() is threading.main_thread():  # Python allows no other.
            self._take_wakeup_descriptor()

    def poll(self, page: PageWriter) -> None:
        """Called at each full heartbeat, and once more as the process ends."""
        if self._registered:
            self._append_to(page if page.has_descriptor() else None)
            _deliver_pending_sigterm()
        self.note_received(page)

    def note_received(self, page: PageWriter) -> None:
        """Called at every heartbeat, since the order in which ranks were signalled matters."""
        if self._pipe is not None and (numbers := self._read(self._pipe[0])):
            page.set_signal(layout.END_SIGNAL_AT, time.monotonic_ns())
            page.set_signal(layout.END_SIGNAL, numbers[0])

    def _take_wakeup_descriptor(self) -> None:
        reader, writer = _high_pipe()
        self._pipe_inode = os.fstat(reader).st_ino
        if (theirs := signal.set_wakeup_fd(writer, warn_on_full_buffer=False)) == -1:
            self._pipe = reader, writer
        else:  # An event loop needs it.
            signal.set_wakeup_fd(theirs)
            os.close(reader)
            os.close(writer)

    def _read(self, reader: int) -> list[int]:
        poller = select.poll()
        poller.register(reader, select.POLLIN)
        if not poller.poll(0):
            return []
        with contextlib.suppress(OSError):  # The job may have closed it.
            if os.fstat(reader).st_ino == self._pipe_inode:
                return [number for number in os.read(reader, 65536) if number in _ENDING]
        return []

    def _append_to(self, page: PageWriter | None) -> None:
        """It never unregisters, which would undo any handler that the job has installed since."""
        if page is not self._appends_to:
            self._appends_to = page
            _append_on_sigterm(page.descriptor_at_end() if page else _NO_FILE)

    def _forked(self) -> None:
        """A signal to a child, such as a pool's worker, says nothing about its parent."""
        self._started = False
        self._append_to(None)
        pipe, self._pipe = self._pipe, None
        if pipe is not None and (current := signal.set_wakeup_fd(-1)) not in (pipe[1], -1):
            with contextlib.suppress(OSError, ValueError):
                signal.set_wakeup_fd(current)


def _append_on_sigterm(descriptor: int) -> None:
    faulthandler.register(signal.SIGTERM, descriptor, all_threads=False, chain=True)


def _kills_by_default(number: int) -> bool:
    """Asks the kernel, because `signal.getsignal` knows nothing of native libraries' handlers."""
    with above_standard_streams, open("/proc/self/status", "rb") as status:
        masks = [line.split()[1] for line in status if line.startswith((b"SigCgt", b"SigIgn"))]
    return not any(int(mask, 16) >> (number - 1) & 1 for mask in masks)


def _deliver_pending_sigterm() -> None:
    """Keeps SIGTERM fatal while the main thread waits in the kernel, as on a dead file server.

    Such a wait ends only for a signal that has no handler. A thread that changes its mask takes
    over the signals that are pending for the process.
    """
    signal.pthread_sigmask(
        signal.SIG_SETMASK, signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    )


def _high_pipe() -> tuple[int, int]:
    """A job that closes every descriptor will not soon be given these numbers for its files."""
    lowest = min(_HIGH_DESCRIPTOR, resource.getrlimit(resource.RLIMIT_NOFILE)[0] - 8)
    with above_standard_streams:
        ends = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    try:
        reader, writer = (fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, lowest) for end in ends)
    finally:
        for end in ends:
            os.close(end)
    return reader, writer
