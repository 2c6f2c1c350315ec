"""Says why nothing of a command reports, while there is still time to start it again."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
from collections.abc import Callable

from gpuvitals.probe import run_notice
from gpuvitals.probe.descriptors import above_standard_streams
from gpuvitals.probe.formats.layout import PAGE_SUFFIX

WARN_AFTER = 60.0
_NO_PROBE = (
    "none was seen to import torch, and the probe needs PyTorch"
    " and a Python that heeds PYTHONPATH (no -I, -E or -S)"
)
_NO_STEPS = "torch was imported, so if there is a loop, mark its steps with gpuvitals.step()"


class SilenceWatch:
    def __init__(self, folder: str, run_id: str, warn: Callable[[str], None]) -> None:
        self._folder, self._run_id, self._warn = folder, run_id, warn
        self._notices: set[bytes] = set()
        self._ended = threading.Event()
        self._socket: socket.socket | None = None
        # A sandbox may forbid the socket or the thread, and the command must run all the same.
        with contextlib.suppress(OSError, RuntimeError), above_standard_streams:
            self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
            self._socket.bind(run_notice.address(run_id))
        with contextlib.suppress(RuntimeError):
            threading.Thread(target=self._warn_early, name="silence", daemon=True).start()

    def end(self) -> list[str]:
        """The lines for a command that has ended with nothing reported."""
        self._ended.set()
        reason = self._reason()
        if self._socket is not None:
            self._socket.close()
        what = "no process reported a step, a batch or a collective on this node"
        return [f"{what}; {reason}"] if reason else []

    def _warn_early(self) -> None:
        if not self._ended.wait(WARN_AFTER) and not self._has_page() and (reason := self._reason()):
            silence = f"after {WARN_AFTER:g} s, no process reports on this node yet"
            self._warn(f"{silence}; {reason}. Or the job is still starting.")

    def _reason(self) -> str | None:
        with contextlib.suppress(OSError):  # The queue is empty.
            while self._socket is not None and len(self._notices) < 16:
                self._notices.add(self._socket.recv(16))
        if run_notice.NESTED in self._notices:
            return None
        return _NO_STEPS if run_notice.ATTACHED in self._notices else _NO_PROBE

    def _has_page(self) -> bool:
        from gpuvitals.jobs.pages.errors import PageError
        from gpuvitals.jobs.pages.reader import PageReader

        with contextlib.suppress(OSError):
            for name in filter(lambda name: name.endswith(PAGE_SUFFIX), os.listdir(self._folder)):
                path = os.path.join(self._folder, name)
                with contextlib.suppress(PageError), contextlib.closing(PageReader(path)) as page:
                    if page.read().text.identity.run_id == self._run_id:
                        return True
        return False
