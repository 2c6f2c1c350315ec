"""Counts each intercepted collective, and decides whether it is timed."""

from __future__ import annotations

import time
from time import thread_time_ns
from typing import TYPE_CHECKING, Any

from ..formats.layout import UNKNOWN, Header
from .buckets import has_one_work_queue
from .call import Call, DeviceCall, HostCall
from .groups import Groups
from .recorder import Recorder
from .sampling import Sampling
from .timer import Timer

if TYPE_CHECKING:
    from ..session import Session
    from .operators import Operator
    from .timeline import Awaits, Wait

# A step may have this many collectives and batches, or twice as many as the step before. After
# that it is taken for a loop with no steps, such as a server's, and one call in 64 is timed.
USUAL_CALLS_IN_STEP = 4096
MAX_CALLS_IN_STEP = 65536
THINNED_STRIDE = 64

_STRIDE_WITH_ONE_WORK_QUEUE = 16  # Our events cost such a job its overlap, on the steps we time.
_OWN_COST, _STRIDE = int(Header.OWN_COST), int(Header.STRIDE)


class Collectives:
    def __init__(self, session: Session) -> None:
        self.page, self.parts = session.page, session.parts
        self.groups = Groups(session.torch, self.page)
        self.poll_progress = Recorder(session.torch, self.page, self.groups, self.parts).poll
        self.timer = Timer(session)
        self.awaiting_callback: dict[Call, Any] = {}  # With its future.
        self._steps = session.steps
        self._distributed = session.torch.distributed
        self._override = session.attachment.override
        self._sampling = Sampling(_STRIDE_WITH_ONE_WORK_QUEUE if has_one_work_queue() else 1)
        self._dispatch_price = self._override.price
        self._kept_from_shutdown: list[Any] = []
        self._futureless: set[tuple[str, str]] = set()
        self._calls_in_step, self._call_limit = 0, USUAL_CALLS_IN_STEP
        self._issued_at_step_end = 0
        if self._override.intercept():
            self.timer.open_step(1, has_start=False)

    def begin(self, operator: Operator, args: tuple[Any, ...]) -> Call | None:
        payload = args[operator.payload_at]
        tensors = payload if isinstance(payload, list) else (payload,)
        if not tensors or tensors[0].is_meta:  # The compiler is tracing, and nothing is sent.
            return None
        on_gpu = tensors[0].is_cuda
        process_group = self._distributed.ProcessGroup.unbox(args[operator.group_at])
        group = self.groups.find(process_group, on_gpu)
        if operator.numbered:
            self._override.used.add(operator.name)
        if group is not None and group.slot is None:
            self.groups.place(group)
        if group is None or group.slot is None or group.slot == UNKNOWN:
            self.timer.skip_call()
            return None
        series = group.series[operator.op_index]
        if series is None:
            series = self.page.collective_series(group.slot, operator.op)
            group.series[operator.op_index] = series
        details = (self, operator, group, series, operator.size(tensors, group.size))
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
                    self._follow_on_host(call, work)
        spent += (
            thread_time_ns() - began + self._dispatch_price.of(call.operator.name, args, result)
        )
        if call.timed:
            self.timer.charge(spent)
        else:
            self.page.words[_OWN_COST] += spent

    def _follow_on_host(self, call: HostCall, work: Any) -> None:
        key = (call.operator.name, call.group.backend)
        if not call.on_cpu:
            call.leave_untimed()
        elif key not in self._futureless:
            try:
                future = work.get_future()
            except RuntimeError:
                self._futureless.add(key)
            else:
                call.follow(future)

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
        moved = self.groups.refresh() != self._issued_at_step_end
        return distributed.get_world_size() > 1 and not moved

    def close_step(self) -> bool:
        """Call before the page's `end_step`. Returns True, to tell it from a failure."""
        issued = self.groups.refresh()
        calls = max(issued - self._issued_at_step_end, self._calls_in_step)
        self._call_limit = min(max(USUAL_CALLS_IN_STEP, 2 * calls), MAX_CALLS_IN_STEP)
        self._issued_at_step_end, self._calls_in_step = issued, 0
        self.timer.close_step()
        return True

    def open_step(self, number: int, now: int) -> None:
        timer, override = self.timer, self._override
        timed = self._sampling.times(number, self._issued_at_step_end, now, timer.spent)
        self.page.words[_STRIDE] = self._sampling.stride
        if not (timed or override.used or timer.has_unread()):
            return
        began = thread_time_ns()
        if timed and override.intercept(self._steps.thread):
            timer.open_step(number)
        elif not timed and self.groups.all_count_themselves:
            override.release(self._steps.thread)
        timer.read()
        timer.spent += thread_time_ns() - began  # The session adds this to the page's own cost.

    def finish(self, patience: float) -> None:
        # A future wakes its waiters before it runs callbacks, and a gloo thread that enters
        # Python during shutdown aborts the process.
        deadline = time.monotonic() + patience
        while self.awaiting_callback and time.monotonic() < deadline:
            time.sleep(0.001)
        self.timer.is_on = False
        self.timer.read_and_release()

    def before_shutdown(self, failed: bool) -> None:
        """gloo's destructor finishes what is in flight, but by then a callback would abort.

        So a clean exit does that waiting here, and a failed one keeps the destructor from running.
        """
        futures = list(self.awaiting_callback.values())
        if futures and failed:
            self._kept_from_shutdown = self.groups.listed()
        while futures and not failed:
            futures = [future for future in futures if not future.done()]
            time.sleep(0.05)  # Also after the last, for its callback.
