from collections.abc import Iterator

from prometheus_client.metrics_core import Metric

from gpuvitals.collectors.base import GPU_LABELS, SnapshotCollector, gauge, gpu_labels
from gpuvitals.devices.model import Device, Process
from gpuvitals.sampling.snapshot import Snapshot
from gpuvitals.workloads.model import NOBODY, OWNER_LABELS

MAX_PROCESSES_PER_GPU = 128

_LABELS = (*GPU_LABELS, "pid", *OWNER_LABELS)
MEMORY = gauge("gpuvitals_process_memory_bytes", "GPU memory that a process holds.", _LABELS)
PEAK = gauge(
    "gpuvitals_process_memory_peak_bytes",
    "The most GPU memory that the process held in any sample.",
    _LABELS,
)
SM_UTILIZATION = gauge(
    "gpuvitals_process_sm_utilization_ratio",
    "Share of the time in which the process ran kernels. Not measured under MIG.",
    _LABELS,
)
COUNT = gauge("gpuvitals_processes", "Processes on the GPU.", GPU_LABELS)
OMITTED = gauge(
    "gpuvitals_processes_omitted",
    f"Processes with no series: a GPU keeps the {MAX_PROCESSES_PER_GPU} with the most memory.",
    GPU_LABELS,
)


class ProcessCollector(SnapshotCollector):
    """Each process on each GPU, with its owner."""

    name = "process"
    declared = (MEMORY, PEAK, SM_UTILIZATION, COUNT, OMITTED)

    def families(self, snapshot: Snapshot) -> Iterator[Metric]:
        owners = snapshot.ownership.of_process
        rows = [
            ((*gpu_labels(device), str(p.pid), *owners.get(p.pid, NOBODY).label_values()), p)
            for device in snapshot.devices
            for p in largest_processes(device)
        ]
        yield MEMORY.of((labels, process.memory_bytes) for labels, process in rows)
        yield PEAK.of((labels, process.peak_bytes) for labels, process in rows)
        yield SM_UTILIZATION.of(
            (labels, process.sm_utilization_pct / 100)
            for labels, process in rows
            if process.sm_utilization_pct is not None
        )
        counts = [
            (gpu_labels(d), len(d.processes)) for d in snapshot.devices if d.processes is not None
        ]
        yield COUNT.of(counts)
        yield OMITTED.of((labels, max(n - MAX_PROCESSES_PER_GPU, 0)) for labels, n in counts)


def largest_processes(device: Device) -> list[Process]:
    by_size = sorted(device.processes or (), key=lambda p: (-(p.memory_bytes or 0), p.pid))
    return by_size[:MAX_PROCESSES_PER_GPU]
