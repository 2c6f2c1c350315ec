"""What torch's allocator holds in each rank."""

from collections.abc import Iterable

from prometheus_client.metrics_core import Metric

from gpuvitals.collectors.base import GPU_LABELS, SnapshotCollector, gauge
from gpuvitals.collectors.rank import RANK_LABELS, SignalFamilies, label_value, labelled_ranks
from gpuvitals.sampling.snapshot import Snapshot

_LABELS = (*RANK_LABELS, *GPU_LABELS)

ALLOCATED = gauge("gpuvitals_rank_torch_memory_allocated_bytes", "GPU memory in tensors.", _LABELS)
RESERVED = gauge(
    "gpuvitals_rank_torch_memory_reserved_bytes",
    "GPU memory that torch's allocator holds, in tensors or in its cache.",
    _LABELS,
)
PEAK = gauge(
    "gpuvitals_rank_torch_memory_peak_bytes",
    "The most GPU memory that has been in tensors.",
    _LABELS,
)


class RankMemoryCollector(SnapshotCollector):
    """Torch's GPU memory and out-of-memory events in each probed rank."""

    name = "rank_memory"
    signals = SignalFamilies(name)
    declared = (ALLOCATED, RESERVED, PEAK, *signals.declared)

    def families(self, snapshot: Snapshot) -> Iterable[Metric]:
        ranks = labelled_ranks(snapshot.training)
        rows = [
            ((*labels, label_value(memory.gpu), memory.uuid), memory)
            for labels, rank in ranks
            for memory in rank.memory
        ]
        yield ALLOCATED.of((labels, memory.allocated_bytes) for labels, memory in rows)
        yield RESERVED.of((labels, memory.reserved_bytes) for labels, memory in rows)
        yield PEAK.of((labels, memory.peak_bytes) for labels, memory in rows)
        yield from self.signals.of(ranks)
