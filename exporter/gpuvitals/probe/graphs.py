"""Follows the replays of CUDA graphs.

A replay runs no Python and passes no dispatcher. What it does is known only from its capture:
which optimizers stepped, and how many collectives each group issued.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from ctypes import c_void_p
from time import monotonic_ns
from typing import Any, NamedTuple

from .collectives.groups import Group
from .collectives.timeline import Awaits, Wait
from .collectives.tracker import Collectives
from .cuda.captures import CaptureGuard
from .cuda.driver import NOT_READY
from .formats.layout import Header
from .process import Process
from .steps import Steps

_EVENT_EVERY = 8  # Replays.
_MAX_EVENTS = 512
_POLL_SECONDS = 0.5
_PROGRESS_AT = int(Header.PROGRESS_AT)


class Captured(NamedTuple):
    optimizers: list[int]
    collectives: dict[Group, int]


class Graphs:
    def __init__(
        self, process: Process, collectives: Collectives, steps: Steps, guard: CaptureGuard
    ) -> None:
        self._process, self._collectives, self._steps = process, collectives, steps
        self._guard, self._words = guard, collectives.page.words
        self._contents: weakref.WeakKeyDictionary[Any, Captured] = weakref.WeakKeyDictionary()
        self._backlog: Backlog | None = None
        self._replays = 0

    def capture_ended(self, graph: Any) -> None:
        optimizers, self._steps.optimizers_in_capture = self._steps.optimizers_in_capture, []
        self._contents[graph] = Captured(optimizers, self._collectives.groups.capture_ended())
        if self._contents[graph].collectives:
            self._process.parts.on("collectives", "those in CUDA graphs are counted, but not timed")

    def replay_began(self, graph: Any) -> Wait | None:
        captured, collectives = self._contents.get(graph), self._collectives
        if captured is None or not captured.collectives:
            return None
        for group, count in captured.collectives.items():
            group.replayed(count)
        if collectives.timer.step is None:
            return None
        collectives.timer.step.graph_groups.update(group.slot for group in captured.collectives)
        return collectives.open_wait(Awaits.GRAPH)

    def replay_ended(self, graph: Any, wait: Wait | None) -> None:
        if wait is not None:
            self._collectives.timer.close_wait(wait)
        self._words[_PROGRESS_AT] = monotonic_ns()
        self._replays += 1
        if self._replays % _EVENT_EVERY == 0:
            self._backlog = self._backlog or Backlog(self._process, self._words, self._guard)
            self._backlog.add_event()
        captured = self._contents.get(graph)
        for optimizer in captured.optimizers if captured else ():
            self._process.parts.call("steps", self._steps.optimizer_stepped, optimizer)

    def stop(self) -> None:
        if self._backlog is not None:
            self._backlog.stop()


class Backlog:
    """Sees the GPU work through replays while the host, minutes ahead of it, is blocked.

    Only a CUDA event can show that. The thread asks about one as NCCL's watchdog does, and only
    while the job looks stalled. It does not hold the GIL meanwhile, so a stuck driver stops
    nothing else.
    """

    def __init__(self, process: Process, words: memoryview, guard: CaptureGuard) -> None:
        self._process, self._words, self._guard, self._driver = process, words, guard, guard.driver
        self._current = self._driver.current_context()
        self._events: deque[Any] = deque()
        self._unreached: deque[int] = deque(maxlen=_MAX_EVENTS)  # Their handles.
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="gpuvitals-graphs", daemon=True)
        self._thread.start()

    def add_event(self) -> None:
        cuda = self._process.torch.cuda
        if self._current is None or cuda.current_device() != self._current[1]:
            return
        if not self._guard.capturing():
            event = self._events.popleft() if len(self._events) == _MAX_EVENTS else cuda.Event()
            event.record()
            self._events.append(event)
            self._unreached.append(event.cuda_event)

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join(1.0)

    def _run(self) -> None:
        words, library = self._words, self._driver.library
        if self._current is None or not hasattr(library, "cuEventQuery"):
            return
        while not self._stopping.wait(_POLL_SECONDS):
            if self._unreached and monotonic_ns() - words[_PROGRESS_AT] > _POLL_SECONDS * 1e9:
                self._process.parts.call("graphs", self._poll, self._current[0])

    def _poll(self, context: int) -> None:
        driver, words = self._driver, self._words
        driver.call("cuCtxSetCurrent", c_void_p(context))
        reached = 0
        with driver.ignoring_captures():
            while self._unreached and not self._stopping.is_set():
                status = driver.library.cuEventQuery(c_void_p(self._unreached[0]))
                if status == NOT_READY:
                    break
                self._unreached.popleft()
                reached += not status  # The job gets any error from its own next call.
        if reached:
            words[_PROGRESS_AT] = monotonic_ns()
