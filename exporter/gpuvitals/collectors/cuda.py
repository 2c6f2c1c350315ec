from collections.abc import Iterator

from prometheus_client.metrics_core import Metric

from gpuvitals.collectors.base import GPU_LABELS, SnapshotCollector, gauge, gpu_labels
from gpuvitals.sampling.snapshot import Snapshot

FREE = gauge(
    "gpuvitals_cuda_memory_free_bytes",
    "Memory that CUDA could still allocate, from cuMemGetInfo.",
    GPU_LABELS,
)
TOTAL = gauge(
    "gpuvitals_cuda_memory_total_bytes",
    "Memory that CUDA can use at all, from cuMemGetInfo.",
    GPU_LABELS,
)
READ_AT = gauge(
    "gpuvitals_cuda_memory_timestamp_seconds",
    "When cuMemGetInfo was called. On an idle GPU that can be long ago.",
    GPU_LABELS,
)


class CudaCollector(SnapshotCollector):
    """Free and total memory as CUDA sees them. `--cuda.memory` says when they are read."""

    name = "cuda"
    declared = (FREE, TOTAL, READ_AT)

    def families(self, snapshot: Snapshot) -> Iterator[Metric]:
        read = [(gpu_labels(d), d.cuda_memory) for d in snapshot.devices if d.cuda_memory]
        yield FREE.of((labels, memory.free_bytes) for labels, memory in read)
        yield TOTAL.of((labels, memory.total_bytes) for labels, memory in read)
        yield READ_AT.of((labels, round(memory.read_at, 3)) for labels, memory in read)
