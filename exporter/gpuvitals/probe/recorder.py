"""What an integration is given: the way to hook torch, and the way to record what it sees."""

from __future__ import annotations

import os
import threading
from typing import Any, Callable

from .arrival import Arrival
from .collectives.buckets import Buckets
from .process import Process
from .session import Session


class Recorder:
    """A launcher or a loader worker imports torch too, but does no work, and so gets no session.

    It then has no page, no thread and next to no cost.
    """

    def __init__(self, torch: Any) -> None:
        self.torch = torch
        self.process = Process(torch)
        self.buckets = Buckets()
        self.arrival = Arrival(self.process)
        self.session: Session | None = None
        self.guarded = self.process.parts.call
        self.wrap, self.uncompiled = self.process.patcher.wrap, self.process.patcher.uncompiled
        self.is_silent = False
        self._inherited: list[Session | Arrival] = []
        os.register_at_fork(after_in_child=self._forked)

    def active(self) -> Session | None:
        """The session, begun by joining a group or the first step, batch, collective or graph."""
        if self.session is None and not self.is_silent:
            self.is_silent = True
            self.session = self.guarded("page", self._begin)
        return self.session

    def report(self, slot: str, read: Callable[[], int]) -> None:
        """Has the probe's thread copy `read()` into the page's slot of that name at full beats."""
        self.process.signals[slot] = read

    def _begin(self) -> Session | None:
        in_loader_worker = self.torch.utils.data.get_worker_info() is not None
        return (
            None if in_loader_worker else Session(self.process, self.buckets, self.arrival.stop())
        )

    def _forked(self) -> None:
        """The child must not write its parent's page, nor take its parent's rank."""
        self.process.training_thread = threading.get_ident()
        self._inherited.append(self.arrival)  # Nothing of the parent's page may be closed here.
        self.arrival = Arrival(self.process)
        if self.session is not None:
            self.is_silent = self.session.world_size > 1
            self._inherited.append(self.session)  # Destroying its CUDA events here would fail.
            self.session = None
            self.process.parts.report_to(None)
