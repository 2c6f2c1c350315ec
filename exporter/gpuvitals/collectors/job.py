"""Each job's name, and histograms of its ranks on this node, which PromQL can merge."""

from collections.abc import Iterable, Iterator

from prometheus_client.metrics_core import Metric

from gpuvitals.collectors.base import HistogramFamily, Labels, SnapshotCollector, gauge, histogram
from gpuvitals.jobs.model import Job, merged
from gpuvitals.jobs.pages.metadata import COLLECTIVE, LAUNCH, LOADER_WAIT, STEP
from gpuvitals.sampling.snapshot import Snapshot
from gpuvitals.workloads.model import WORKLOAD_LABELS

INFO = gauge(
    "gpuvitals_job_info",
    "The job as its scheduler knows it. Each of its nodes has this. Absent with no scheduler.",
    ("job_id", *WORKLOAD_LABELS),
)


def _histogram(kind: str, what: str, labels: Labels, bounds: tuple[float, ...]) -> HistogramFamily:
    help_text = f"{what}, over the job's ranks on this node."
    return histogram(f"gpuvitals_job_{kind}_seconds", help_text, ("job_id", *labels), bounds)


# A histogram has at most 15 bounds, which makes 16 buckets with +Inf.
_WAITS = (1e-4, 2.5e-4, 5e-4, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_STEPS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 2, 5, 10, 30, 60)
_LAUNCHES = (1e-6, 2e-6, 3e-6, 4e-6, 6e-6, 8e-6, 12e-6, 2e-5, 3e-5, 5e-5, 1e-4, 25e-5, 1e-3, 0.01)
_BY_KIND = {
    kind: _histogram(kind, what, labels, bounds)
    for kind, what, labels, bounds in (
        (STEP, "Step time", (), _STEPS),
        (LOADER_WAIT, "Time spent waiting for a DataLoader's next batch", (), _WAITS),
        (COLLECTIVE, "Duration of the collectives that were timed", ("op",), _WAITS),
        (LAUNCH, "Host time inside a kernel launch", ("method",), _LAUNCHES),
    )
}
HISTOGRAMS = tuple(_BY_KIND.values())


class JobCollector(SnapshotCollector):
    """Each job's name, and histograms of its steps, loader waits, collectives and launches."""

    name = "job"
    declared = (INFO, *HISTOGRAMS)

    def families(self, snapshot: Snapshot) -> Iterable[Metric]:
        jobs = snapshot.training.jobs
        yield INFO.of(((j.job_id, *j.workload.label_values()), 1) for j in jobs if j.workload)
        for kind, family in _BY_KIND.items():
            yield family.of(row for job in jobs for row in _rows(family, kind, job))


def _rows(
    family: HistogramFamily, kind: str, job: Job
) -> Iterator[tuple[Labels, list[int], float]]:
    by_label = merged(
        (key.op or key.method, totals)
        for rank in job.ranks
        for key, totals in rank.totals.items()
        if key.kind == kind and totals.count
    )
    for value, totals in by_label.items():
        counts = [*map(totals.sketch.count_up_to, family.bounds), totals.sketch.count]
        yield (job.job_id, value)[: len(family.labels)], counts, totals.seconds
