"""How the probes are doing, and what became of their pages."""

from collections.abc import Iterable

from prometheus_client.metrics_core import Metric

from gpuvitals.collectors.base import Family, SnapshotCollector
from gpuvitals.collectors.rank import RANK_LABELS, labelled_ranks
from gpuvitals.sampling.snapshot import Snapshot

UP = Family(
    "gpuvitals_rank_probe_up",
    "gauge",
    "1 while a part of the probe measures, 0 once it has failed. Absent while it is off.",
    (*RANK_LABELS, "part"),
)
UNAVAILABLE = Family(
    "gpuvitals_rank_probe_unavailable_info",
    "gauge",
    "Why a part of the probe is off or has failed. Always 1.",
    (*RANK_LABELS, "part", "reason"),
)
OVERHEAD = Family(
    "gpuvitals_rank_probe_overhead_seconds_total",
    "counter",
    "The probe's estimate of the time that it has taken from the job.",
    RANK_LABELS,
)
STRIDE = Family(
    "gpuvitals_rank_probe_stride_steps",
    "gauge",
    "Collectives are watched on one step in this many. Above 1 with short steps or many of them.",
    RANK_LABELS,
)
DROPPED = Family(
    "gpuvitals_rank_probe_dropped_total",
    "counter",
    "Observations, process groups and series that a limit of the probe kept out.",
    RANK_LABELS,
)
PAGES = Family("gpuvitals_probe_pages", "gauge", "Pages of running and recently ended ranks.")
SKIPPED = Family(
    "gpuvitals_probe_pages_skipped_total",
    "counter",
    "Files in a page folder that were not used. Each counts once.",
    ("reason",),
)


class ProbeCollector(SnapshotCollector):
    """The status and cost of each rank's probe, and pages that were skipped."""

    name = "probe"
    declared = (UP, UNAVAILABLE, OVERHEAD, STRIDE, DROPPED, PAGES, SKIPPED)

    def families(self, snapshot: Snapshot) -> Iterable[Metric]:
        training = snapshot.training
        ranks = labelled_ranks(training)
        parts = [((*labels, part.name), part) for labels, rank in ranks for part in rank.parts]
        yield UP.of((labels, int(p.status == "on")) for labels, p in parts if p.status != "off")
        yield UNAVAILABLE.of(((*labels, p.reason), 1) for labels, p in parts if p.status != "on")
        yield OVERHEAD.of((labels, rank.overhead_seconds) for labels, rank in ranks)
        yield STRIDE.of((labels, rank.stride) for labels, rank in ranks)
        yield DROPPED.of((labels, rank.dropped) for labels, rank in ranks)
        if "jobs" not in snapshot.failed_stages:
            yield PAGES.single(training.pages)
        yield SKIPPED.of(((reason,), count) for reason, count in training.pages_skipped.items())
