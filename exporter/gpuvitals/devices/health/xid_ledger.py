"""Counts each XID once, however many sources report it."""

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuvitals.devices.health.model import Xid
from gpuvitals.devices.health.xid_catalogue import UNKNOWN_CODE, severity_in
from gpuvitals.host.kernel_log import XidReport

MAX_GPUS = 64  # XIDs of further PCI addresses are counted under an empty one.
MAX_CODES_PER_GPU = 64  # Further codes are counted as UNKNOWN_CODE.
_REMEMBERED_BATCHES = 64


class _Batch(NamedTuple):
    """XIDs that were counted together, and how many of them each source has reported."""

    since: float
    until: float
    size: int
    reported: Counter[str]


@dataclass(slots=True)
class _Tally:
    count: int = 0
    last_seen_at: float = 0.0
    severity: str = ""
    batches: deque[_Batch] = field(default_factory=lambda: deque(maxlen=_REMEMBERED_BATCHES))

    def add(self, report: XidReport, times: int) -> bool:
        """Counts the XIDs that no other source reported for that time. Returns whether any were."""
        for batch in self.batches:
            if batch.since <= report.until and report.since <= batch.until:
                repeats = min(times, batch.size - batch.reported[report.source])
                batch.reported[report.source] += repeats
                times -= repeats
        if times:
            self.batches.append(
                _Batch(report.since, report.until, times, Counter({report.source: times}))
            )
            self.count += times
            self.last_seen_at = max(self.last_seen_at, report.seen_at)
        return times > 0


class XidLedger:
    def __init__(self) -> None:
        self.by_gpu: dict[str, tuple[Xid, ...]] = {}
        self._tallies: dict[str, dict[int, _Tally]] = {}

    def add(self, reports: list[XidReport]) -> list[XidReport]:
        """Returns the reports that no other source had made before."""
        counted = []
        changed: dict[str, None] = {}
        for report, times in Counter(each._replace(line=b"") for each in reports).items():
            gpu, tally = self._tally_of(report)
            if tally.add(report, times):
                counted.append(report)
                tally.severity, changed[gpu] = "", None
        # The line can come a sample after NVML's event, and is then not counted but still read.
        for report in reports:
            if severity := severity_in(report.line, report.code):
                gpu, tally = self._tally_of(report)
                tally.severity, changed[gpu] = severity, None
        for gpu in changed:
            self.by_gpu[gpu] = tuple(
                Xid(code, tally.count, tally.last_seen_at, tally.severity)
                for code, tally in sorted(self._tallies[gpu].items())
            )
        return counted

    def _tally_of(self, report: XidReport) -> tuple[str, _Tally]:
        known = report.gpu in self._tallies or len(self._tallies) < MAX_GPUS
        gpu = report.gpu if known else ""
        tallies = self._tallies.setdefault(gpu, {})
        known = report.code in tallies or len(tallies) < MAX_CODES_PER_GPU
        code = report.code if known else UNKNOWN_CODE
        return gpu, tallies.get(code) or tallies.setdefault(code, _Tally())
