"""Where a rank's step time goes."""

from __future__ import annotations

from gpuvitals.jobs.model import Breakdown
from gpuvitals.jobs.pages.metadata import STEP, SeriesKey
from gpuvitals.jobs.pages.reader import Contents
from gpuvitals.jobs.pages.totals import NOTHING
from gpuvitals.probe.formats.layout import Header

_STEP = SeriesKey(STEP)


class _LatestShare:
    """The growth of one counter over that of another, when the second last grew."""

    def __init__(self) -> None:
        self._part = self._whole = 0
        self._share = 0.0

    def update(self, part: int, whole: int) -> float:
        if whole > self._whole:
            self._share = min((part - self._part) / (whole - self._whole), 1.0)
            self._part, self._whole = part, whole
        return self._share


class StepAccount:
    """Splits step time into loader wait, collectives and the rest, as counters that never fall.

    Waiting counts only as far as it held the GPU up. Steps that were not timed get the shares of
    the latest ones that were.
    """

    def __init__(self) -> None:
        self._whole = self._host_loader = self._timed = self._timed_steps = 0
        self._in_graphs = False
        self._collective_share, self._hidden_share = _LatestShare(), _LatestShare()
        self._loader = self._collective = self._compute = 0.0

    def update(self, contents: Contents) -> Breakdown:
        header = contents.header
        failed = {part.name for part in contents.text.parts if part.status == "failed"}
        whole = contents.series.get(_STEP, NOTHING).nanoseconds
        host_loader, timed = header[Header.STEP_LOADER_WAIT], header[Header.TIMED_STEP_TIME]
        share = self._collective_share.update(header[Header.TIMED_COLLECTIVE_TIME], timed)
        # A timed step that adds no time had its collectives in a CUDA graph, out of sight.
        if header[Header.TIMED_STEPS] > self._timed_steps:
            self._in_graphs = timed == self._timed
        self._timed_steps, self._timed = header[Header.TIMED_STEPS], timed
        has_collectives = timed and not self._in_graphs and "collectives" not in failed
        hidden = self._hidden_share.update(
            header[Header.TIMED_HIDDEN_LOADER_WAIT], header[Header.TIMED_LOADER_WAIT]
        )
        elapsed, loader = whole - self._whole, (host_loader - self._host_loader) * (1 - hidden)
        self._whole, self._host_loader = whole, host_loader
        self._loader += loader
        if has_collectives:
            self._collective += max(min(share * elapsed, elapsed - loader), 0)
        self._compute = max(self._compute, whole - self._loader - self._collective)
        has_loader = (header[Header.BATCHES] or host_loader) and "dataloader" not in failed
        return Breakdown(
            self._loader / 1e9 if has_loader else None,
            self._collective / 1e9 if has_collectives else None,
            self._compute / 1e9,
        )
