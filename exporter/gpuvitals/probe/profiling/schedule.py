"""Says when to sample, and gathers the samples into batches."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Iterator
from time import monotonic, sleep
from typing import NamedTuple, TypeVar

from ..formats.profile import Site
from ..parts import UnavailableError

SAMPLES_PER_SECOND = 4.0
BATCH_SECONDS = 2.0
_FIRST_BATCH_SECONDS = 0.25  # They then double, because a loader's workers may not live long.

Sample = TypeVar("Sample")


class Batch(NamedTuple):
    samples: int
    counts: dict[Site, int]


def batches(
    sample: Callable[[bool], Sample],
    site_of: Callable[[Sample], Site | None],
    rate: float = SAMPLES_PER_SECOND,
) -> Iterator[Batch]:
    """Sleeps between samples. `sample` is told whether the GIL was free when it fell due.

    The gaps are random, so that no fault with a period can fall between the samples. A sample
    that had to wait for the GIL stands for all that fell due meanwhile. Native code that holds
    the GIL would otherwise seem to take little time.
    """
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        raise UnavailableError("without the GIL, another thread's stack cannot be read safely")
    chance = random.Random()  # The module's own generator is the job's, and may be seeded.

    def gap() -> float:
        return chance.uniform(0.25, 1.75) / rate

    now = monotonic()
    due, seconds = now + gap(), _FIRST_BATCH_SECONDS
    while True:
        ends_at, samples = now + seconds, []
        while now < ends_at:
            sleep(max(due - monotonic(), 0))
            now = monotonic()
            taken = sample(now - due < sys.getswitchinterval())
            # A process that was suspended has not spent that time where it stood.
            due, weight = max(due, now - BATCH_SECONDS) + gap(), 1
            while due <= now:
                due, weight = due + gap(), weight + 1
            samples.append((taken, weight))
        # Most of the cost is that of cold caches, so doing these together halves theirs.
        counts: dict[Site, int] = {}
        for taken, weight in samples:
            if site := site_of(taken):
                counts[site] = counts.get(site, 0) + weight
        yield Batch(sum(weight for _, weight in samples), counts)
        seconds = min(2 * seconds, BATCH_SECONDS)
