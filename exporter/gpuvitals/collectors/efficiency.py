"""What each job gets done with its time."""

from collections.abc import Iterable

from prometheus_client.metrics_core import Metric

from gpuvitals.collectors.base import SnapshotCollector
from gpuvitals.collectors.rank import SignalFamilies, labelled_ranks
from gpuvitals.sampling.snapshot import Snapshot


class EfficiencyCollector(SnapshotCollector):
    """Time by activity, goodput, the parts of a step, and throughput of each job and rank."""

    name = "efficiency"
    signals = SignalFamilies(name)
    declared = signals.declared

    def families(self, snapshot: Snapshot) -> Iterable[Metric]:
        yield from self.signals.of(labelled_ranks(snapshot.training))
