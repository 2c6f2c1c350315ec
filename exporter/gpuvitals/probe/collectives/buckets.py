"""Times the all-reduce of each of DDP's gradient buckets on NCCL.

DDP waits for its buckets in C++, between copies of its own, so no mark of ours can show when
one ended. torch can time them itself, and the result is read from the collective's Work.

A Work keeps its tensors alive. That costs nothing here, because DDP keeps its buckets for as long
as its reducer lives, and we let go of every Work when a reducer dies. No other Work is kept.
"""

from __future__ import annotations

import os
import sys
import weakref
from typing import Any, NamedTuple

from .. import torch_compat
from ..stacks import of_frame
from .call import DeviceCall
from .clocks import Mark

# DDP replaces its buckets after the first or second backward pass. A tensor that is reduced for
# the third time is therefore one that it keeps, and not a temporary of a communication hook.
_SIGHTINGS = 3
_MAX_TENSORS = 4096
# Every collective of the group pays for torch's timing, on every step. The others are timed by our
# own marks, so it is left off if they are more than this, and more than the buckets.
_MAX_OTHER_COLLECTIVES = 64


class _Sighting(NamedTuple):
    tensor: weakref.ref[Any]
    times: int
    buckets: int  # How many of the group's intercepted collectives had been buckets by then,
    others: int  # and how many had not.


def has_one_work_queue() -> bool:
    """Megatron sets this. An event that takes time then holds up the kernels of all streams."""
    return os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "").strip() == "1"


class Buckets:
    def __init__(self) -> None:
        self._reducers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._sightings: dict[int, _Sighting] = {}
        self._works: dict[DeviceCall, Any] = {}

    def add_reducer(self, reducer: Any) -> None:
        self._reducers.add(reducer)
        weakref.finalize(reducer, self.release).atexit = False

    def release(self) -> None:
        self._works.clear()

    def issued(self, call: DeviceCall, tensor: Any, work: Any) -> None:
        """Call for each asynchronous collective of a backward pass."""
        if not (self._reducers and _is_called_by_autograd() and _may_enable_timing()):
            return
        group, last = call.group, self._sightings.get(id(tensor))
        group.buckets += 1
        seen = _Sighting(weakref.ref(tensor), 1, group.buckets, group.intercepted - group.buckets)
        if last is not None and last.tensor() is tensor:
            seen = seen._replace(times=last.times + 1)
            others, buckets = seen.others - last.others, seen.buckets - last.buckets
            if seen.times >= _SIGHTINGS and group.timed_by_torch:
                self._works[call] = work
            elif others <= max(_MAX_OTHER_COLLECTIVES, buckets):
                group.enable_timing_by_torch()
        if len(self._sightings) >= _MAX_TENSORS:
            self._sightings.clear()
        self._sightings[id(tensor)] = seen

    def holds(self, call: DeviceCall) -> bool:
        return call in self._works

    def record(self, call: DeviceCall) -> None:
        """Call once the backward pass that issued it has ended on the GPU."""
        work = self._works.pop(call, None)
        if work is None or call.issue_mark is None:
            return
        try:
            nanoseconds = torch_compat.duration_of(work)
        except RuntimeError:  # It failed, or it was issued before timing was on.
            return
        call.ended_by = Mark(call.start_time(call.issue_mark) + nanoseconds)
        call.record_until(call.ended_by.at)


def _is_called_by_autograd() -> bool:
    """No Python code lies between the engine and the reducer, as it does with a hook."""
    frames = of_frame(sys._getframe())
    return not frames or "torch/autograd/" in frames[0][0]


def _may_enable_timing() -> bool:
    refused = os.environ.get("TORCH_NCCL_ENABLE_TIMING", "").lower() in ("0", "n", "no", "false")
    return not refused and not has_one_work_queue()
