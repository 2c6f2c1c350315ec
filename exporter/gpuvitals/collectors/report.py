"""Whether the lasting reports of jobs can be written, and how many were dropped."""

from collections.abc import Iterable

from prometheus_client.metrics_core import Metric

from gpuvitals.collectors.base import SnapshotCollector, counter, gauge
from gpuvitals.sampling.snapshot import Snapshot

UP = gauge(
    "gpuvitals_reports_up",
    "1 if the last report was written, 0 if the folder is full, read-only or hung. "
    "Absent until it has been tried.",
)
ERRORS = counter("gpuvitals_report_errors_total", "Times that the folder of reports gave an error.")
DROPPED = counter(
    "gpuvitals_reports_dropped_total",
    "Reports that this exporter deleted: for their age, or to stay within the budget.",
    ("reason",),
)


class ReportCollector(SnapshotCollector):
    """Whether the reports of jobs are being kept."""

    name = "report"
    declared = (UP, ERRORS, DROPPED)

    def families(self, snapshot: Snapshot) -> Iterable[Metric]:
        if status := snapshot.training.reports:
            yield UP.single(None if status.works is None else int(status.works))
            yield ERRORS.single(status.errors)
            yield DROPPED.of(((reason,), count) for reason, count in status.dropped.items())
