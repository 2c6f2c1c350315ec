"""Hooks the calls by which a job waits for its collectives.

Each hook marks the clock before and after the job's own wait, and adds none of its own. Outside
timed steps it only passes the call on.
"""

from __future__ import annotations

import functools
from typing import Any, Callable

from .. import torch_compat
from ..collectives.timeline import Awaits, Wait
from ..collectives.timer import Timer
from ..patching import Function
from .base import Integration

Opener = Callable[[Timer, "tuple[Any, ...]"], "Wait | None"]


class WaitsIntegration(Integration):
    part = "collectives"
    runs_in_compiled_code = True

    def install(self, module: Any) -> None:
        if not module.distributed.is_available():
            return
        for attribute, opener in (
            ((module.distributed.Work, "wait"), _open_for_work),
            (torch_compat.broadcast_buffers(), _open_for_inner),
            # Stream.wait_stream and Stream.wait_event, which FSDP uses, both end in Event.wait.
            # An event of torch's generic class cannot be hooked, hence the second hook.
            ((module.cuda.Event, "wait"), _open_for_event),
            ((module.cuda.Stream, "wait_event"), _open_for_stream),
        ):
            self.recorder.wrap(*attribute, functools.partial(self._around, opener))
        self.recorder.wrap(*torch_compat.start_coalescing(), self._starting_batch)
        self.recorder.wrap(*torch_compat.end_coalescing(), self._ending_batch)
        if operator := torch_compat.operator(torch_compat.WAIT_TENSOR):
            kernels = {torch_compat.WAIT_TENSOR: self._tensor_kernel(operator.redispatch)}
            self.recorder.process.dispatcher.install(kernels)

    def _tensor_kernel(self, redispatch: Function) -> Function:
        wait, used = (
            self._around(_open_for_tensor, redispatch),
            self.recorder.process.dispatcher.used,
        )
        below = torch_compat.keys_below_our_kernels()

        def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            used.add(torch_compat.WAIT_TENSOR)
            return wait(keyset & below, *args, **kwargs)

        return self.recorder.uncompiled(kernel)

    def _around(self, opener: Opener, original: Function) -> Function:
        recorder, guarded = self.recorder, self.recorder.guarded

        def wait(*args: Any, **kwargs: Any) -> Any:
            timer = recorder.session and recorder.session.collectives.timer
            opened = timer and timer.is_on and guarded("collectives", opener, timer, args)
            if not (timer and opened):
                return original(*args, **kwargs)
            succeeded = False
            try:
                result = original(*args, **kwargs)
                succeeded = True
                return result
            finally:
                guarded("collectives", timer.close_wait, opened, succeeded)

        return wait

    def _starting_batch(self, original: Function) -> Function:
        guarded = self.recorder.guarded

        def start_coalescing(group: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(group, *args, **kwargs)
            if session := self.recorder.active():
                guarded("collectives", session.collectives.timer.start_batch, group)
            return result

        return start_coalescing

    def _ending_batch(self, original: Function) -> Function:
        guarded = self.recorder.guarded

        def end_coalescing(group: Any, *args: Any, **kwargs: Any) -> Any:
            session = self.recorder.session
            calls = session and guarded("collectives", session.collectives.timer.end_batch, group)
            work = original(group, *args, **kwargs)
            if session and calls:
                guarded("collectives", session.collectives.timer.launched, calls, work)
            return work

        return end_coalescing


def _open_for_work(timer: Timer, args: tuple[Any, ...]) -> Wait | None:
    return timer.open_wait_for(torch_compat.work_address(args[0]))


def _open_for_tensor(timer: Timer, args: tuple[Any, ...]) -> Wait | None:
    tensor = args[1]
    return None if tensor.is_meta or tensor.is_sparse else timer.open_wait_for(tensor.data_ptr())


def _open_for_inner(timer: Timer, args: tuple[Any, ...]) -> Wait | None:
    return timer.open_wait_for_next_calls()


def _open_for_event(timer: Timer, args: tuple[Any, ...]) -> Wait | None:
    return _open_for_stream(timer, args[1:])


def _open_for_stream(timer: Timer, args: tuple[Any, ...]) -> Wait | None:
    step, clock = timer.step, timer.clock
    if step is None or step.start is None or not step.calls or clock.ordinal is None:
        return None
    if step.waits and step.waits[-1].end is None:  # The other hook has it already.
        return None
    waiting = args[0].stream_id if args and args[0] is not None else clock.current_stream()
    is_main = waiting == step.start.stream == clock.current_stream()
    return timer.open_wait(Awaits.ANYTHING) if is_main else None
