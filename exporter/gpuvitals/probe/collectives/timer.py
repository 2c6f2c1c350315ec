"""Ties each timed collective to the job's own wait for it, and puts both on the step's timeline.

Nothing here keeps a Work or a tensor. A call is found again by the address of its Work, or of its
output where the job waits through the tensor.
"""

from __future__ import annotations

import threading
from collections import deque
from time import monotonic_ns, thread_time_ns
from typing import Any

from ..cuda.captures import CaptureGuard
from ..formats.layout import Header
from ..page import PageWriter
from ..process import Process
from ..torch_compat import backward_pass, work_address
from .buckets import Buckets
from .call import Call, DeviceCall
from .clocks import DeviceClock, HostClock, Mark, has_time
from .timeline import Awaits, Timeline, Wait

_READ_EVERY = 100_000_000  # Within a step, so that a loop with no steps is reported too.
_MAX_UNFINISHED_STEPS = 2048
_MAX_AWAITABLE = 65536
_CALLS_TO_MOVE = 3  # A barrier before the rank has chosen its GPU looks like a collective on GPU 0.
_UNSEEN_WAIT = "a step in which the job waits for a collective out of our sight is not reported"
_OWN_COST = int(Header.OWN_COST)


class Timer:
    def __init__(
        self, process: Process, page: PageWriter, guard: CaptureGuard, buckets: Buckets
    ) -> None:
        self.clock = HostClock()  # A GPU's, from the first collective on one.
        self.step: Timeline | None = None
        self.is_on = False  # Whether the hooks on waits have anything to do.
        self.spent = 0  # CPU time, which is what a longer stride saves.
        self.unread: deque[DeviceCall] = deque()  # Awaited, but the GPU has not got that far.
        self._process, self._page, self._guard = process, page, guard
        self._buckets = buckets
        self.unfinished: deque[Timeline] = deque(maxlen=_MAX_UNFINISHED_STEPS)
        self._awaitable: dict[int, list[Call]] = {}
        self._batches: dict[int, list[DeviceCall]] = {}  # By process group, while it coalesces.
        self._enclosing: tuple[int, Wait] | None = None  # With its thread.
        self._backward: tuple[int, list[Call]] | None = None  # With the pass's number.
        self._next_read = self._calls_elsewhere = 0
        self._reading = threading.Lock()

    def open_step(self, number: int, has_start: bool = True) -> None:
        self.step = Timeline(number, self.clock.mark() if has_start else None)
        self.is_on = True

    def close_step(self) -> None:
        step, self.step = self.step, None
        self.is_on, self._enclosing, self._backward = False, None, None
        self._awaitable.clear()
        self._batches.clear()
        if step is not None and step.whole:
            step.end, step.host_loader_wait = self.clock.mark(), self._page.step_loader_wait
            self.unfinished.append(step)

    def follows(self, ordinal: int) -> bool:
        """Whether the clock is that of this GPU. It moves to where the collectives are."""
        if self.clock.ordinal == ordinal:
            self._calls_elsewhere = 0
            return True
        if self.step is not None:
            self.step.whole = False
        self._calls_elsewhere += 1
        if self.clock.ordinal is None or self._calls_elsewhere >= _CALLS_TO_MOVE:
            self.read_and_release()
            self.unread.clear()
            self.unfinished.clear()
            self.skip_call()
            self.clock = DeviceClock(self._process.torch, self._guard, ordinal)
        return self.clock.ordinal == ordinal

    def skip_call(self) -> None:
        """The Work of an untimed call may get the address of one that is gone."""
        self._awaitable.clear()

    def add_call(self, call: Call, process_group: Any) -> None:
        batch = self._batches.get(id(process_group))
        if batch is not None and isinstance(call, DeviceCall):
            batch.append(call)  # Nothing reaches the GPU before the batch ends.
        else:
            call.issue_mark = self._mark()
        if self.step is not None and self._in_the_step():
            self.step.calls.append(call)

    def launched(self, calls: list[Call], work: Any) -> None:
        issue = calls[0].issue_mark
        if issue is None:
            return
        if work is None:  # It ran on the current stream or thread, which waited for it.
            self._end_wait(self._add_wait(Wait(Awaits.COLLECTIVES, issue, calls)), True)
        else:
            if len(self._awaitable) >= _MAX_AWAITABLE:
                self._awaitable.clear()
            self._awaitable[work_address(work)] = calls
        if issue.made_at >= self._next_read:
            self.read()

    def runs_in_background(self, call: Call, outputs: list[Any], work: Any) -> None:
        """Prepares for the ways of waiting that do not go through the call's Work."""
        tensors = [output for output in outputs if not isinstance(output, list)]
        for tensor in tensors:
            if not tensor.is_sparse:
                self._awaitable[tensor.data_ptr()] = [call]
        if self._enclosing is not None and self._enclosing[0] == threading.get_ident():
            self._enclosing[1].calls.append(call)
            if isinstance(call, DeviceCall):
                call.bytes_timed = 0  # That wait has copies in it too.
        elif self.step is not None and (backward := backward_pass()) is not None:
            self._add_to_backward(backward, call)
            if isinstance(call, DeviceCall) and tensors:
                self._buckets.issued(call, tensors[0], work)

    def start_batch(self, process_group: Any) -> None:
        if self.is_on:
            self._batches[id(process_group)] = []

    def end_batch(self, process_group: Any) -> list[Call]:
        """The calls that are about to be launched as one. It is timed once for each operation."""
        calls = self._batches.pop(id(process_group), [])
        if not calls:
            self.skip_call()
            return []
        mark = self._mark()
        firsts: dict[int, DeviceCall] = {}
        for call in calls:
            call.issue_mark, call.bytes_timed = mark, 0
            first = firsts.setdefault(call.operator.op_index, call)
            first.bytes_timed = (first.bytes_timed or 0) + call.size
        return list(calls)

    def open_wait(self, awaits: Awaits, calls: list[Call] | None = None) -> Wait | None:
        began = thread_time_ns()
        mark = self._mark() if calls or (self.step is not None and self._in_the_step()) else None
        wait = None if mark is None else self._add_wait(Wait(awaits, mark, calls or []))
        for call in wait.calls if wait else ():
            call.wait_began()
        self.charge(thread_time_ns() - began)
        return wait

    def open_wait_for(self, address: int) -> Wait | None:
        return self.open_wait(Awaits.COLLECTIVES, self._awaitable.pop(address, None))

    def open_wait_for_next_calls(self) -> Wait | None:
        """For a function that issues collectives and waits for them, out of our sight."""
        wait = self.open_wait(Awaits.COLLECTIVES)
        self._enclosing = (threading.get_ident(), wait) if wait else None
        return wait

    def close_wait(self, wait: Wait, succeeded: bool = True) -> None:
        began = thread_time_ns()
        if self._enclosing is not None and self._enclosing[1] is wait:
            self._enclosing = None
        self._end_wait(wait, succeeded)
        self.charge(thread_time_ns() - began)

    def charge(self, nanoseconds: int) -> None:
        self._page.words[_OWN_COST] += nanoseconds
        self.spent += nanoseconds

    def read(self) -> None:
        """Records the calls and steps that the GPU has finished."""
        self._next_read = monotonic_ns() + _READ_EVERY
        if not self.clock.may_poll() or not self._reading.acquire(blocking=False):
            return
        try:
            with self.clock.polled():
                while self.unread and has_time(self.unread[0].ended_by):
                    call = self.unread.popleft()
                    self._buckets.record(call)
                    call.record()
            while self.unfinished and has_time(self.unfinished[0].end):
                step = self.unfinished.popleft()
                if summary := step.summary():
                    self._page.add_timed_step(summary, step.host_loader_wait - summary.loader_wait)
                elif step.end is not None:
                    self._process.parts.on("collectives", _UNSEEN_WAIT)
        finally:
            self._reading.release()

    def read_and_release(self) -> None:
        """For the end of a process group or of the job."""
        self.read()
        self._buckets.release()

    def _add_wait(self, wait: Wait) -> Wait:
        if self.step is not None and self._in_the_step():
            self.step.waits.append(wait)
        return wait

    def _end_wait(self, wait: Wait, succeeded: bool) -> None:
        wait.end = self._mark()
        for call in wait.calls:
            call.wait_ended(wait.start, wait.end, succeeded)
            if isinstance(call, DeviceCall) and call.awaited_from is wait.start:
                self.unread.append(call)

    def _add_to_backward(self, number: int, call: Call) -> None:
        """DDP waits for its buckets in one of the callbacks that end a backward pass."""
        if self._backward is None or self._backward[0] != number:
            self._backward = (number, [])
            self._process.at_end_of_backward("collectives", self._backward_ends, self._backward[1])
        self._backward[1].append(call)

    def _backward_ends(self, calls: list[Call]) -> None:
        self._backward = None
        if wait := self.open_wait(Awaits.ANYTHING):
            self._process.at_end_of_backward("collectives", self._backward_ended, wait, calls)

    def _backward_ended(self, wait: Wait, calls: list[Call]) -> None:
        self.close_wait(wait)
        for call in calls:
            if isinstance(call, DeviceCall) and self._buckets.holds(call):
                call.ended_by = wait.end
                self.unread.append(call)

    def _mark(self) -> Mark | None:
        mark = self.clock.mark()
        if mark is None and self.step is not None:
            self.step.whole = False
        return mark

    def _in_the_step(self) -> bool:
        """A collective of another thread, such as a checkpoint writer's, holds no step up."""
        is_training_thread = threading.get_ident() == self._process.training_thread
        return is_training_thread or backward_pass() is not None
