"""The most that one page can cost the exporter, in series and in memory."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from gpuvitals.jobs.pages.metadata import COLLECTIVE
from gpuvitals.jobs.window import SLICES

if TYPE_CHECKING:
    from gpuvitals.jobs.pages.reader import Contents
    from gpuvitals.jobs.verdicts.profiles import Batch, Site

# A test holds these figures above what the collectors make of a page.
_RANK_SERIES = 12
_TIMING_SERIES = 5  # Three quantiles, a count and a sum.
_COLLECTIVE_SERIES = 3  # Calls, bytes and bandwidth.
_GROUP_SERIES = _DEVICE_SERIES = 4
_JOB_SERIES = 80
_HISTOGRAM_SERIES = 18

# Measured with full windows of steps, step totals and losses.
_RANK_BYTES = 160 << 10
_GROUP_BYTES = 40 << 10
_FRAME_BYTES = 120
_SKETCH_COPIES = SLICES + 2  # The window's marks, the present totals, and their difference.
_KEPT_BATCHES = 120
_RECOUNT_EVERY = 8  # Batches.


class Cost(NamedTuple):
    pages: int = 0
    series: int = 0
    bytes: int = 0


def rank_cost(contents: Contents, stack_bytes: int) -> Cost:
    series = _RANK_SERIES + len(contents.slots) + 2 * len(contents.text.parts)
    series += _GROUP_SERIES * len(contents.groups) + _DEVICE_SERIES * len(contents.devices)
    sketch_bits = 0
    for key, totals in contents.series.items():
        series += _TIMING_SERIES + _COLLECTIVE_SERIES * (key.kind == COLLECTIVE)
        sketch_bits += totals.sketch.lanes.bit_length()
    size = _RANK_BYTES + _GROUP_BYTES * len(contents.groups) + stack_bytes
    return Cost(1, series, size + _SKETCH_COPIES * sketch_bits // 8)


def job_series(contents: Contents) -> dict[tuple[str, ...], int]:
    """The series that all of a job's ranks share, under keys that are equal for those ranks."""
    text = contents.text
    job = text.membership.job_id or f"{text.identity.pid}-{text.identity.start_ticks}"
    histograms = ((job, key.kind, key.op or key.method) for key in contents.series)
    return {(job,): _JOB_SERIES, **dict.fromkeys(histograms, _HISTOGRAM_SERIES)}


class StackMeter:
    """Follows the size of the stack samples that a rank's profile holds on to."""

    def __init__(self) -> None:
        self.bytes = 0
        self._kept: dict[bool, deque[Batch]] = {}
        self._counted: dict[int, Site] = {}  # By id.
        self._uncounted = 0
        self._has_grown = False

    def add(self, batches: Iterable[Batch]) -> None:
        for batch in batches:
            self._kept.setdefault(batch.of_worker, deque(maxlen=_KEPT_BATCHES)).append(batch)
            self._uncounted += 1
            self._has_grown |= any(id(site) not in self._counted for site in batch.sites)
        if self._uncounted >= (_RECOUNT_EVERY if self._has_grown else _KEPT_BATCHES):
            kept = (batch for batches in self._kept.values() for batch in batches)
            self._counted = {id(site): site for batch in kept for site in batch.sites}
            self.bytes = _FRAME_BYTES * sum(len(site.frames) for site in self._counted.values())
            self._uncounted, self._has_grown = 0, False
