from collections.abc import Iterable

from prometheus_client.metrics_core import Metric
from prometheus_client.process_collector import PROCESS_COLLECTOR

from gpuvitals.collectors.base import Family, SnapshotCollector
from gpuvitals.sampling.snapshot import Snapshot


class RuntimeCollector(SnapshotCollector):
    """The usual `process_` metrics of the exporter's main process."""

    name = "runtime"
    declared = (
        Family("process_virtual_memory_bytes", "gauge", "Virtual memory."),
        Family("process_resident_memory_bytes", "gauge", "Resident memory."),
        Family("process_start_time_seconds", "gauge", "When the process started."),
        Family("process_cpu_seconds_total", "counter", "User and system CPU time."),
        Family("process_open_fds", "gauge", "Open file descriptors."),
        Family("process_max_fds", "gauge", "The limit on open file descriptors."),
    )

    def families(self, snapshot: Snapshot) -> Iterable[Metric]:
        return PROCESS_COLLECTOR.collect()
