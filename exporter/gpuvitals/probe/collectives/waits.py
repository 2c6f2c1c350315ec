"""Hooks the calls by which a job waits for its collectives.

Each hook marks the clock before and after the job's own wait, and adds none of its own. Outside
timed steps it only passes the call on.
"""

from __future__ import annotations

import ctypes
import functools
from typing import TYPE_CHECKING, Any, Callable

from .timeline import Awaits

if TYPE_CHECKING:
    from ..attachment import Attachment
    from .timeline import Wait
    from .timer import Timer

Function = Callable[..., Any]
Opener = Callable[["Timer", "tuple[Any, ...]"], "Wait | None"]


def work_address(work: Any) -> int:
    """Tells a Work from all others without keeping it, which would keep its tensors alive.

    Each trip from C++ gives it a new Python object. That starts with the address of the C++ one.
    """
    return ctypes.c_size_t.from_address(id(work) + object.__basicsize__).value


class WaitHooks:
    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment

    def install(self) -> None:
        torch, wrap = self._attachment.torch, self._attachment.wrap
        distributed = torch.distributed
        wrap(distributed.Work, "wait", functools.partial(self._around, _open_for_work))
        # DDP broadcasts its buffers with this, which waits in C++.
        wrap(distributed, "_broadcast_coalesced", functools.partial(self._around, _open_for_inner))
        # Stream.wait_stream and Stream.wait_event, which FSDP uses, both end in Event.wait. An
        # event of torch's generic class cannot be hooked, hence the second hook.
        wrap(torch.cuda.Event, "wait", functools.partial(self._around, _open_for_event))
        wrap(torch.cuda.Stream, "wait_event", functools.partial(self._around, _open_for_stream))
        wrap(distributed.ProcessGroup, "_start_coalescing", self._starting_batch)
        wrap(distributed.ProcessGroup, "_end_coalescing", self._ending_batch)

    def around_tensor_wait(self, redispatch: Function) -> Function:
        return self._around(_open_for_tensor, redispatch)

    def _timing(self) -> Timer | None:
        session = self._attachment.session
        return session.collectives.timer if session and session.collectives.timer.is_on else None

    def _around(self, opener: Opener, original: Function) -> Function:
        guarded, timing = self._attachment.parts.call, self._timing

        def wait(*args: Any, **kwargs: Any) -> Any:
            timer = timing()
            opened = timer and guarded("collectives", opener, timer, args)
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
        guarded = self._attachment.parts.call

        def start_coalescing(group: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(group, *args, **kwargs)
            if session := self._attachment.active():
                guarded("collectives", session.collectives.timer.start_batch, group)
            return result

        return start_coalescing

    def _ending_batch(self, original: Function) -> Function:
        guarded = self._attachment.parts.call

        def end_coalescing(group: Any, *args: Any, **kwargs: Any) -> Any:
            session = self._attachment.session
            calls = session and guarded("collectives", session.collectives.timer.end_batch, group)
            work = original(group, *args, **kwargs)
            if session and calls:
                guarded("collectives", session.collectives.timer.launched, calls, work)
            return work

        return end_coalescing


def _open_for_work(timer: Timer, args: tuple[Any, ...]) -> Wait | None:
    return timer.open_wait_for(work_address(args[0]))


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
