from collections.abc import Iterable

from prometheus_client.metrics_core import Metric
from prometheus_client.process_collector import PROCESS_COLLECTOR

from gpuvitals.collectors.base import SnapshotCollector, counter, gauge
from gpuvitals.sampling.snapshot import Snapshot


class RuntimeCollector(SnapshotCollector):
    """The usual `process_` metrics of the exporter's main process."""

    name = "runtime"
    declared = (
        gauge("process_virtual_memory_bytes", "Virtual memory."),
        gauge("process_resident_memory_bytes", "Resident memory."),
        gauge("process_start_time_seconds", "When the process started."),
        counter("process_cpu_seconds_total", "User and system CPU time."),
        gauge("process_open_fds", "Open file descriptors."),
        gauge("process_max_fds", "The limit on open file descriptors."),
    )

    def families(self, snapshot: Snapshot) -> Iterable[Metric]:
        return PROCESS_COLLECTOR.collect()
