"""Counts each intercepted collective, and decides whether it is timed."""

from __future__ import annotations

import threading
from time import thread_time_ns
from typing import Any

from ..cuda.captures import CaptureGuard
from ..formats.layout import UNKNOWN, Header
from ..page import PageWriter
from ..process import Process
from ..torch_compat import backward_pass
from .buckets import Buckets, has_one_work_queue
from .call import Call, DeviceCall, HostCall
from .futures import Futures
from .groups import Groups
from .operators import Operator
from .sampling import Sampling
from .step_shapes import StepShapes
from .timeline import Awaits, Wait
from .timer import Timer

# A step may have this many collectives and batches, or twice as many as the step before. After
# that it is taken for a loop with no steps, such as a server's, and one call in 64 is timed.
USUAL_CALLS_IN_STEP = 4096
MAX_CALLS_IN_STEP = 65536
THINNED_STRIDE = 64

_STRIDE_WITH_ONE_WORK_QUEUE = 16  # Our events cost such a job its overlap, on the steps we time.
_OWN_COST, _STRIDE = int(Header.OWN_COST), int(Header.STRIDE)


class Collectives:
    def __init__(
        self, process: Process, page: PageWriter, guard: CaptureGuard, buckets: Buckets
    ) -> None:
        self.page = page
        self.groups = Groups(page)
        self.timer = Timer(process, page, guard, buckets)
        self.futures = Futures(process.parts, self.groups)
        self.shapes = StepShapes()
        self._process, self._dispatcher = process, process.dispatcher
        self._distributed = process.torch.distributed
        self._sampling = Sampling(_STRIDE_WITH_ONE_WORK_QUEUE if has_one_work_queue() else 1)
        self._calls_in_step, self._call_limit = 0, USUAL_CALLS_IN_STEP
        self.issued_at_step_end = 0
        if self._dispatcher.intercept():
            self.timer.open_step(1, has_start=False)

    def begin(self, operator: Operator, args: tuple[Any, ...]) -> Call | None:
        if threading.get_ident() != self._process.training_thread and backward_pass() is None:
            self._dispatcher.note_caller(operator.name)
        payload = args[operator.payload_at]
        tensors = payload if isinstance(payload, list) else (payload,)
        if not tensors or tensors[0].is_meta:  # The compiler is tracing, and nothing is sent.
            return None
        on_gpu = tensors[0].is_cuda
        process_group = self._distributed.ProcessGroup.unbox(args[operator.group_at])
        group = self.groups.find(process_group, on_gpu)
        if operator.numbered:
            self._dispatcher.used.add(operator.name)
        if group is not None and group.slot is None:
            self.groups.place(group)
        if group is None or group.slot is None or group.slot == UNKNOWN:
            self.timer.skip_call()
            return None
        series = group.series[operator.op_index]
        if series is None:
            series = self.page.collective_series(group.slot, operator.op)
            group.series[operator.op_index] = series
        details = (self.page, operator, group, series, operator.size(tensors, group.size))
        if self.groups.captured is not None:
            self.groups.captured.setdefault(group, 0)
        elif self._is_sampled() and (not on_gpu or self.timer.follows(tensors[0].get_device())):
            on_host = not on_gpu or group.backend == "gloo"
            call = HostCall(*details, on_cpu=not on_gpu) if on_host else DeviceCall(*details)
            self.timer.add_call(call, process_group)
            return call
        self.timer.skip_call()
        return Call(*details)

    def issued(self, call: Call, args: tuple[Any, ...], result: Any, spent: int) -> None:
        """`spent` is the CPU time that `begin` took."""
        began = thread_time_ns()
        call.count()
        if call.issue_mark is not None:
            boxed = result[-1] if isinstance(result, tuple) else result
            work = None if boxed is None else self._distributed.Work.unbox(boxed)
            self.timer.launched([call], work)
            if work is not None and not call.operator.is_synchronous(args):
                outputs = args[0] if isinstance(args[0], list) else [args[0]]
                self.timer.runs_in_background(call, outputs, work)
                if isinstance(call, HostCall):
                    self.futures.follow(call, work)
        spent += (
            thread_time_ns() - began + self._dispatcher.price_of(call.operator.name, args, result)
        )
        if call.timed:
            self.timer.charge(spent)
        else:
            self.page.words[_OWN_COST] += spent

    def open_wait(self, awaits: Awaits) -> Wait | None:
        """For the loader and for graphs, which count against the limit of a step's calls."""
        return self.timer.open_wait(awaits) if self._is_sampled() else None

    def _is_sampled(self) -> bool:
        self._calls_in_step += 1
        if self._calls_in_step <= self._call_limit:
            return self.timer.step is not None
        self.timer.step, self.timer.is_on = None, True
        return self._calls_in_step % THINNED_STRIDE == 0

    def working_alone(self) -> bool:
        """Whether this is one rank of several, with no collective since the last step."""
        distributed = self._distributed
        if not (distributed.is_available() and distributed.is_initialized()):
            return False
        moved = self.groups.refresh() != self.issued_at_step_end
        return distributed.get_world_size() > 1 and not moved

    def close_step(self) -> None:
        """Call before the page's `count_step`."""
        issued = self.groups.refresh()
        calls = issued - self.issued_at_step_end
        self._call_limit = USUAL_CALLS_IN_STEP
        if 2 * (calls + self._calls_in_step) > USUAL_CALLS_IN_STEP:
            limit = max(USUAL_CALLS_IN_STEP, 2 * calls, 2 * self._calls_in_step)
            self._call_limit = min(limit, MAX_CALLS_IN_STEP)
        self.issued_at_step_end, self._calls_in_step = issued, 0
        if self.timer.is_on:
            self.timer.close_step()

    def open_step(self, number: int, now: int) -> None:
        timer, dispatcher = self.timer, self._dispatcher
        timed = self._sampling.times(number, self.issued_at_step_end, now, timer.spent)
        self.page.words[_STRIDE] = self._sampling.stride
        if not (timed or dispatcher.used or timer.unfinished or timer.unread):
            return
        began = thread_time_ns()
        if timed and dispatcher.intercept(self._process.training_thread):
            timer.open_step(number)
        elif timed:
            self._process.parts.on("collectives", "another thread's calls kept a step untimed")
        elif self.groups.all_count_themselves:
            dispatcher.release(self._process.training_thread)
        timer.read()
        timer.spent += thread_time_ns() - began  # The session adds this to the page's own cost.

    def finish(self, timeout: float) -> None:
        self.futures.finish(timeout)
        self.timer.is_on = False
        self.timer.read_and_release()
