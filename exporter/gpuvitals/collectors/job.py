"""Histograms of each job's ranks on this node, which PromQL can merge across nodes."""

from collections.abc import Iterable
from typing import NamedTuple

from prometheus_client.metrics_core import Metric
from prometheus_client.utils import floatToGoString

from gpuvitals.collectors.base import Family, SnapshotCollector
from gpuvitals.jobs.model import Job, merged
from gpuvitals.jobs.pages.notes import COLLECTIVE, LAUNCH, LOADER_WAIT, STEP
from gpuvitals.sampling.snapshot import Snapshot


class _Histogram(NamedTuple):
    kind: str
    family: Family
    bounds: tuple[float, ...]  # At most 15, which is 16 with +Inf.


def _histogram(kind: str, what: str, label: str | None, *bounds: float) -> _Histogram:
    labels = ("job_id", label) if label else ("job_id",)
    help_text = f"{what}, over the job's ranks on this node."
    return _Histogram(
        kind, Family(f"gpuvitals_job_{kind}_seconds", "histogram", help_text, labels), bounds
    )


_WAITS = (1e-4, 2.5e-4, 5e-4, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_STEPS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 2, 5, 10, 30, 60)
_LAUNCHES = (1e-6, 2e-6, 3e-6, 4e-6, 6e-6, 8e-6, 12e-6, 2e-5, 3e-5, 5e-5, 1e-4, 25e-5, 1e-3, 0.01)
HISTOGRAMS = (
    _histogram(STEP, "Step time", None, *_STEPS),
    _histogram(LOADER_WAIT, "Time spent waiting for a DataLoader's next batch", None, *_WAITS),
    _histogram(COLLECTIVE, "Duration of the collectives that were timed", "op", *_WAITS),
    _histogram(LAUNCH, "Host time inside a kernel launch", "method", *_LAUNCHES),
)


class JobCollector(SnapshotCollector):
    """Histograms of step time, loader wait, collectives and launch latency for each job."""

    name = "job"
    declared = tuple(histogram.family for histogram in HISTOGRAMS)

    def families(self, snapshot: Snapshot) -> Iterable[Metric]:
        for histogram in HISTOGRAMS:
            metric = histogram.family.empty()
            for job in snapshot.training.jobs:
                _add_job(metric, histogram, job)
            yield metric


def _add_job(metric: Metric, histogram: _Histogram, job: Job) -> None:
    name, names = histogram.family.name, histogram.family.labels
    by_label = merged(
        (key.op or key.method, totals)
        for rank in job.ranks
        for key, totals in rank.totals.items()
        if key.kind == histogram.kind and totals.count
    )
    for value, totals in by_label.items():
        labels = dict(zip(names, (job.job_id, value), strict=False))
        for bound in histogram.bounds:
            edge = {"le": floatToGoString(bound)}  # type: ignore[no-untyped-call]
            metric.add_sample(f"{name}_bucket", labels | edge, totals.sketch.count_up_to(bound))
        count = totals.sketch.count
        metric.add_sample(f"{name}_bucket", labels | {"le": "+Inf"}, count)
        metric.add_sample(f"{name}_count", labels, count)
        metric.add_sample(f"{name}_sum", labels, totals.seconds)
