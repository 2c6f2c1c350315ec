"""Training jobs and their ranks, as the snapshot holds them.

Whatever takes time to work out is a cached property, so it costs nothing until someone asks.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from gpuvitals.probe.formats.layout import bus_factor
from gpuvitals.workloads.model import Owner, Workload

if TYPE_CHECKING:
    from gpuvitals.devices.model import CudaMemory
    from gpuvitals.jobs.pages.metadata import Part, SeriesKey
    from gpuvitals.jobs.pages.totals import Totals
    from gpuvitals.jobs.peers.model import JobView
    from gpuvitals.jobs.verdicts.state import RankState

LATENCIES = ("step", "dataloader_wait", "collective", "all_reduce", "cuda_launch")


class Breakdown(NamedTuple):
    """Seconds of step time. A part that is not measured is None, and counts as compute."""

    dataloader: float | None = None
    collective: float | None = None
    compute: float = 0.0

    @classmethod
    def merge(cls, breakdowns: Iterable[Breakdown]) -> Breakdown:
        rows = list(breakdowns)
        return cls(
            _sum_of_known(row.dataloader for row in rows),
            _sum_of_known(row.collective for row in rows),
            sum(row.compute for row in rows),
        )

    def since(self, earlier: Breakdown) -> Breakdown:
        return Breakdown(
            self.dataloader and self.dataloader - (earlier.dataloader or 0),
            self.collective and self.collective - (earlier.collective or 0),
            self.compute - earlier.compute,
        )

    def shares(self) -> dict[str, float | None] | None:
        """Each part over the whole, or None with no steps."""
        whole = sum(part or 0 for part in self)
        if whole <= 0:
            return None
        return {name: part and part / whole for name, part in self._asdict().items()}


class TorchMemory(NamedTuple):
    """What torch's allocator holds on one GPU."""

    uuid: str
    gpu: int | None
    allocated_bytes: int | None
    reserved_bytes: int | None
    peak_bytes: int | None


@dataclass(frozen=True)
class Rank:
    """One probed process."""

    state: RankState
    local_rank: int | None
    owner: Owner
    started_at: float  # Unix time.
    run_id: str  # Of the `gpuvitals run` that started it, if any.
    totals: Mapping[SeriesKey, Totals]  # Since the start.
    totals_before_window: Mapping[SeriesKey, Totals]
    breakdown: Breakdown
    breakdown_before_window: Breakdown
    collectives: Mapping[str, int]  # By group: all of them, timed or not.
    memory: tuple[TorchMemory, ...]
    parts: tuple[Part, ...]
    overhead_ratio: float | None  # Of the time since the probe started.
    stride: int  # Collectives are watched on one step in this many.
    uid: int = 0  # The owner of its page.
    workload: Workload | None = None  # As the process's own variables have it.

    @cached_property
    def recent(self) -> Mapping[SeriesKey, Totals]:
        """Over the window."""
        return {key: self.recent_of(key) for key in self.totals}

    def recent_of(self, key: SeriesKey) -> Totals:
        """One of `recent`, which is not kept."""
        before = self.totals_before_window.get(key)
        return self.totals[key] if before is None else self.totals[key] - before

    @property
    def recent_breakdown(self) -> Breakdown:
        return self.breakdown.since(self.breakdown_before_window)

    @cached_property
    def latencies(self) -> Mapping[str, Totals]:
        """Over the window, by the names in LATENCIES. One that was never measured is missing."""
        return latencies(self.recent)

    def bus_bandwidth(self, key: SeriesKey) -> float | None:
        """Bytes per second over the window, as nccl-tests defines it."""
        totals, before = self.totals[key], self.totals_before_window.get(key)
        # Not from `recent`, since subtracting the sketches too would take far longer.
        moved = totals.timed_bytes - (before.timed_bytes if before else 0)
        nanoseconds = totals.nanoseconds - (before.nanoseconds if before else 0)
        size = next((group.size for group in self.state.groups if group.name == key.group), 1)
        if size < 2 or not (moved and nanoseconds):
            return None
        return moved * bus_factor(key.op, size) / (nanoseconds / 1e9)


@dataclass(frozen=True)
class Job:
    """A job's ranks on this node, and the view of it across all nodes."""

    job_id: str
    world_size: int
    ranks: tuple[Rank, ...]
    view: JobView
    ended_at: float | None = None  # Unix time at which its last rank here ended.

    @cached_property
    def latencies(self) -> Mapping[str, Totals]:
        """Those of this node's ranks, merged."""
        return merged(pair for rank in self.ranks for pair in rank.latencies.items())

    @cached_property
    def workload(self) -> Workload | None:
        """The node's word comes before the job's own, since a job can set any variable."""
        rank = self.ranks[0]
        owner = rank.owner
        said = rank.workload or Workload()
        if owner.namespace and said.kind and not said.id:
            said = said.in_namespace(owner.namespace)
        known = (owner.workload or Workload()).completed_by(said)
        if owner.slurm_job_id:
            known = known.completed_by(Workload("slurm", owner.slurm_job_id))
        return known.completed_by(Workload(user=owner.user)) if known.kind else None


class ReportStatus(NamedTuple):
    """How the keeping of reports goes."""

    works: bool | None  # None until the folder has been tried.
    errors: int
    dropped: Mapping[str, int]  # So far, by reason.


@dataclass(frozen=True)
class Training:
    jobs: tuple[Job, ...] = ()
    cuda_memory: Mapping[str, CudaMemory] = field(default_factory=dict)  # By UUID, from probes.
    pages: int = 0
    pages_skipped: Mapping[str, int] = field(default_factory=dict)  # So far, by reason.
    pages_omitted: Mapping[str, int] = field(default_factory=dict)  # For lack of room, by tenant.
    series: int = 0  # The most that the jobs can make.
    expired: tuple[Job, ...] = ()  # Past the retention as of this sample. Only reports see them.
    reports: ReportStatus | None = None  # None where no reports are kept.


def latency_names(key: SeriesKey) -> tuple[str, ...]:
    if key.method == "cupti_graph":  # One graph launch stands for many kernels.
        return ()
    return (key.kind, key.op) if key.op == "all_reduce" else (key.kind,)


def latencies(series: Mapping[SeriesKey, Totals]) -> dict[str, Totals]:
    return merged((name, totals) for key, totals in series.items() for name in latency_names(key))


def merged(pairs: Iterable[tuple[str, Totals]]) -> dict[str, Totals]:
    sums: dict[str, Totals] = {}
    for name, totals in pairs:
        sums[name] = sums[name] + totals if name in sums else totals
    return sums


def _sum_of_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None
