"""The simulated GPUs in the minutes before the demo started, so that its charts begin full."""

import time
from collections.abc import Iterator
from contextlib import closing

from gpuvitals.demo.node import SimulatedNode
from gpuvitals.devices.model import AVAILABLE, Driver
from gpuvitals.sampling.snapshot import Snapshot
from gpuvitals.settings import Settings

_SECONDS = 300
_SPACING = 2  # The charts draw a gap only after more than 3 s.


def simulated_past(settings: Settings) -> Iterator[Snapshot]:
    now = time.time()
    # It has a node of its own, because going back in time would lower the demo's counters.
    with closing(SimulatedNode(settings)) as node:
        for age in range(-_SECONDS, 0, _SPACING):
            yield Snapshot(now + age, True, Driver(AVAILABLE), tuple(node.devices_at(age)))
