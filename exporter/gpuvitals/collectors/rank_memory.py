"""What torch's allocator holds in each rank."""

from collections.abc import Iterable

from prometheus_client.metrics_core import Metric

from gpuvitals.collectors.base import GPU_LABELS, Family, SnapshotCollector
from gpuvitals.collectors.rank import RANK_LABELS, label_value, labelled_ranks
from gpuvitals.sampling.snapshot import Snapshot

_LABELS = (*RANK_LABELS, *GPU_LABELS)

ALLOCATED = Family(
    "gpuvitals_rank_torch_memory_allocated_bytes", "gauge", "GPU memory in tensors.", _LABELS
)
RESERVED = Family(
    "gpuvitals_rank_torch_memory_reserved_bytes",
    "gauge",
    "GPU memory that torch's allocator holds, in tensors or in its cache.",
    _LABELS,
)
PEAK = Family(
    "gpuvitals_rank_torch_memory_peak_bytes",
    "gauge",
    "The most GPU memory that has been in tensors.",
    _LABELS,
)
OUT_OF_MEMORY = Family(
    "gpuvitals_rank_out_of_memory_total",
    "counter",
    "Allocations that torch refused for lack of GPU memory, including any that the job caught.",
    RANK_LABELS,
)


class RankMemoryCollector(SnapshotCollector):
    """Torch's GPU memory and out-of-memory events in each probed rank."""

    name = "rank_memory"
    declared = (ALLOCATED, RESERVED, PEAK, OUT_OF_MEMORY)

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
        yield OUT_OF_MEMORY.of((labels, rank.out_of_memory_events) for labels, rank in ranks)
