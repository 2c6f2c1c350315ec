"""How the probes are doing, and what became of their pages."""

from collections import Counter
from collections.abc import Iterable

from prometheus_client.metrics_core import Metric

from gpuvitals.collectors.base import SnapshotCollector, counter, gauge
from gpuvitals.collectors.rank import RANK_LABELS, SignalFamilies, labelled_ranks
from gpuvitals.sampling.snapshot import Snapshot

UP = gauge(
    "gpuvitals_rank_probe_up",
    "1 while a part of the probe measures, 0 once it has failed. Absent while it is off.",
    (*RANK_LABELS, "part"),
)
UNAVAILABLE = gauge(
    "gpuvitals_rank_probe_unavailable_info",
    "Why a part of the probe is off or has failed. Always 1.",
    (*RANK_LABELS, "part", "reason"),
)
PAGES = gauge("gpuvitals_probe_pages", "Pages of running and recently ended ranks.")
SKIPPED = counter(
    "gpuvitals_probe_pages_skipped_total",
    "Files in a page folder that were not used. Each counts once.",
    ("reason",),
)
MAX_TENANTS = 16
OMITTED = gauge(
    "gpuvitals_probe_pages_omitted",
    "Running ranks that are not shown, because the node's budget for jobs is used up. `tenant` is "
    f"a Kubernetes namespace or a uid; the {MAX_TENANTS} with the most are listed.",
    ("tenant",),
)


class ProbeCollector(SnapshotCollector):
    """The status and cost of each rank's probe, and pages that were skipped."""

    name = "probe"
    signals = SignalFamilies(name)
    declared = (UP, UNAVAILABLE, *signals.declared, PAGES, SKIPPED, OMITTED)

    def families(self, snapshot: Snapshot) -> Iterable[Metric]:
        training = snapshot.training
        ranks = labelled_ranks(training)
        parts = [((*labels, part.name), part) for labels, rank in ranks for part in rank.parts]
        yield UP.of((labels, int(p.status == "on")) for labels, p in parts if p.status != "off")
        yield UNAVAILABLE.of(((*labels, p.reason), 1) for labels, p in parts if p.status != "on")
        yield from self.signals.of(ranks)
        if "jobs" not in snapshot.failed_stages:
            yield PAGES.single(training.pages)
        omitted = Counter(training.pages_omitted).most_common(MAX_TENANTS)
        yield OMITTED.of(((tenant,), count) for tenant, count in omitted)
        yield SKIPPED.of(((reason,), count) for reason, count in training.pages_skipped.items())
