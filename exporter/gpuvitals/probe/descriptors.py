"""Keeps the probe's files and sockets off descriptors 0, 1 and 2.

A job may run with a standard stream closed. The kernel would give that number to the next file
that we open, and whatever the job printed would land in it.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import threading

_STDERR = 2


class _StandardStreamGuard:
    """Inside `with`, placeholders occupy the closed standard descriptors.

    A placeholder is opened with O_PATH, so reading or writing it fails as if it were still
    closed, and no program that the job starts inherits it. Threads share the placeholders, which
    stay until the last thread has left.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._users = 0
        self._placeholders: list[int] = []
        os.register_at_fork(after_in_child=self._forked)

    def __enter__(self) -> None:
        with self._lock, contextlib.suppress(OSError):  # The caller's own open will report it.
            self._users += 1
            while (descriptor := os.open("/", os.O_PATH)) <= _STDERR:
                self._placeholders.append(descriptor)
            os.close(descriptor)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users = max(self._users - 1, 0)
            if not self._users:
                self._release()

    def _release(self) -> None:
        while self._placeholders:
            descriptor = self._placeholders.pop()
            with contextlib.suppress(OSError):
                # The job may have put a stream of its own there meanwhile, with dup2.
                if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_PATH:
                    os.close(descriptor)

    def _forked(self) -> None:
        """The threads that held the guard do not exist in the child."""
        self._lock, self._users = threading.RLock(), 0
        self._release()


above_standard_streams = _StandardStreamGuard()
