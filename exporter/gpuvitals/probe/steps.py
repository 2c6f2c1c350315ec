"""Decides where a step ends, and times the training thread's waits for its loader."""

from __future__ import annotations

import sys
import threading
from time import monotonic_ns
from typing import TYPE_CHECKING, Any

from .collectives.timeline import Awaits
from .formats.layout import Header, Phase

if TYPE_CHECKING:
    from .collectives.timeline import Wait
    from .session import Session

_COMPUTE, _LOADER, _OPTIMIZER = int(Phase.COMPUTE), int(Phase.LOADER), int(Phase.OPTIMIZER)
_PHASE = int(Header.PHASE)
_MAX_FOLLOWERS = 65536  # A job may have one optimizer for each parameter.
# A step that is taken inside a backward pass ends with that pass, after DDP's own last callback
# and after the mark that we put behind that one.
_ROUNDS_OF_CALLBACKS = 3


class Steps:
    def __init__(self, session: Session) -> None:
        self.thread = threading.main_thread().ident  # Then whichever steps the optimizer.
        self._session = session
        self._page = session.page
        self._leader: int | None = None
        self._followers: set[int] = set()
        self._depth = 0
        self._in_loader = False
        self._phase_before_loader = _COMPUTE
        self._batch_in_hand = False
        self._loader_wait: Wait | None = None

    def optimizer_started(self) -> None:
        # A step that raised has left the depth too high; only the stack can tell.
        self._depth = self._depth + 1 if self._depth and _optimizer_steps_on_stack() > 1 else 1
        if self._session.backward.number() is None:  # Otherwise this may be autograd's thread.
            self.thread = threading.get_ident()
        self._page.set_phase(_OPTIMIZER, monotonic_ns())

    def optimizer_finished(self, optimizer: int) -> None:
        self._depth = max(self._depth - 1, 0)
        if self._depth:
            return
        self._page.set_phase(_COMPUTE, monotonic_ns())
        if self._session.attachment.interlocks.captures:  # It will step when the graph is replayed.
            self._session.graphs.optimizers_in_capture.append(optimizer)
        else:
            self.optimizer_stepped(optimizer)

    def optimizer_stepped(self, optimizer: int) -> None:
        if self._leads(optimizer):
            in_backward = self._session.backward.number() is not None
            self._end_step(_ROUNDS_OF_CALLBACKS if in_backward else 0)

    def _end_step(self, rounds: int) -> None:
        if rounds:
            self._session.backward.at_end("steps", self._end_step, rounds - 1)
        else:
            self._session.end_step(monotonic_ns())

    def _leads(self, optimizer: int) -> bool:
        """The first optimizer to step marks the steps, until another steps twice without it."""
        followers = self._followers
        if self._leader in (None, optimizer) or optimizer in followers:
            self._leader = optimizer
            followers.clear()
            return True
        if len(followers) < _MAX_FOLLOWERS:
            followers.add(optimizer)
        return False

    def loader_entered(self) -> bool:
        """False for a wait that is not the job's: inside another, or on a prefetching thread."""
        if threading.get_ident() != self.thread:
            self._session.parts.on("dataloader", "a loader read by another thread is not timed")
            return False
        if self._in_loader:
            return False
        if self._batch_in_hand:
            self._batch_in_hand = False
            self._batch_used()
        self._phase_before_loader = self._page.words[_PHASE] or _COMPUTE
        self._page.set_phase(_LOADER, monotonic_ns())
        collectives = self._session.collectives
        if collectives.timer.step is not None:
            guarded = self._session.parts.call
            self._loader_wait = guarded("collectives", collectives.open_wait, Awaits.LOADER)
        self._in_loader = True  # Last, since an interrupt before here skips `loader_left`.
        return True

    def loader_left(self, began: int, batches: int) -> None:
        now = monotonic_ns()
        self._in_loader = False
        self._batch_in_hand = batches > 0
        wait, self._loader_wait = self._loader_wait, None
        if wait is not None:
            self._session.parts.call(
                "collectives", self._session.collectives.timer.close_wait, wait
            )
        self._page.loader_waited(now - began, now, batches)
        self._page.set_phase(self._phase_before_loader, now)

    def _batch_used(self) -> None:
        session = self._session
        trains = self._leader is not None or session.attachment.has_optimizer
        # A pass that one rank makes alone would put its step numbers out of line with the rest.
        if trains or session.parts.call("collectives", session.collectives.working_alone):
            session.upkeep(monotonic_ns())
        else:
            session.parts.call("steps", session.end_step, monotonic_ns())


def _optimizer_steps_on_stack() -> int:
    frame: Any = sys._getframe()
    count = 0
    while frame is not None:
        code = frame.f_code
        count += "wrapper" in code.co_name and code.co_filename.endswith("optim/optimizer.py")
        frame = frame.f_back
    return count
