"""The time for which Python's garbage collector has paused the process.

The collector swallows what its callbacks raise, and a signal's handler runs in the first Python
code after the signal. A callback written in Python would therefore lose any Ctrl-C or notice of
preemption that arrived during a pause. This one is put together from functions written in C.
"""

from __future__ import annotations

import gc
import itertools
import operator
import os
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from time import monotonic_ns
from typing import Any

from .base import Integration


class GarbageCollectorIntegration(Integration):
    part = "gc"

    def install(self, module: Any) -> None:
        self._total, self._inherited = self.recorder.process.gc_time, [0]
        started_at = deque([monotonic_ns()], 1)
        clock = iter(monotonic_ns, None)
        pauses = map(operator.sub, clock, _firsts(started_at))

        class Phases:
            """Reading an attribute takes one step of its iterator."""

            start = property(partial(next, map(started_at.append, clock)))
            stop = property(partial(next, map(self._total.append, itertools.accumulate(pauses))))

        gc.callbacks.append(partial(getattr, Phases()))  # It is called with "start" or "stop".
        os.register_at_fork(after_in_child=self._forked)
        own = map(operator.sub, _firsts(self._total), _firsts(self._inherited))
        self.recorder.report("gc", own.__next__)

    def _forked(self) -> None:
        self._inherited[0] = self._total[0]


def _firsts(cell: Sequence[int]) -> Iterator[int]:
    """Yields whatever is first in it at that moment, without end."""
    return map(operator.itemgetter(0), itertools.repeat(cell))
