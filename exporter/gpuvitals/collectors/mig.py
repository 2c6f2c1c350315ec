from collections.abc import Iterator

from prometheus_client.metrics_core import Metric

from gpuvitals.collectors.base import GPU_LABELS, Family, SnapshotCollector, gauge, gpu_labels
from gpuvitals.collectors.process import largest_processes
from gpuvitals.devices.readings import MIG_READINGS
from gpuvitals.sampling.snapshot import Snapshot

_LABELS = (*GPU_LABELS, "gpu_instance")
INFO = gauge("gpuvitals_mig_info", "A GPU instance and its profile.", (*_LABELS, "profile"))
DEVICE = gauge(
    "gpuvitals_mig_device_info",
    "A compute instance, under the UUID by which jobs and containers are given it.",
    (*_LABELS, "mig_uuid"),
)
PROCESSES = gauge("gpuvitals_mig_processes", "Processes in the instance.", _LABELS)
PROCESS = gauge(
    "gpuvitals_mig_process_info",
    "The instance in which a process runs. Join it with the process families on pid.",
    (*_LABELS, "pid"),
)
_BY_READING = {
    reading: Family(
        reading.metric.replace("gpuvitals_", "gpuvitals_mig_"),
        reading.kind,
        f"Like {reading.metric}, for one GPU instance.",
        _LABELS,
    )
    for reading in MIG_READINGS
}


class MigCollector(SnapshotCollector):
    """Memory, processes and activity of each MIG instance. The board's own readings stay apart."""

    name = "mig"
    declared = (INFO, DEVICE, PROCESSES, PROCESS, *_BY_READING.values())

    def families(self, snapshot: Snapshot) -> Iterator[Metric]:
        rows = [
            ((*gpu_labels(device), str(instance.gpu_instance)), instance, device.processes)
            for device in snapshot.devices
            for instance in device.instances
        ]
        if not rows:
            return
        yield INFO.of(((*labels, instance.profile), 1) for labels, instance, _ in rows)
        yield DEVICE.of(((*labels, uuid), 1) for labels, each, _ in rows for uuid in each.uuids)
        yield PROCESSES.of(
            (labels, sum(process.gpu_instance == instance.gpu_instance for process in processes))
            for labels, instance, processes in rows
            if processes is not None
        )
        yield PROCESS.of(
            ((*gpu_labels(device), str(process.gpu_instance), str(process.pid)), 1)
            for device in snapshot.devices
            for process in largest_processes(device)
            if process.gpu_instance is not None
        )
        for reading, family in _BY_READING.items():
            yield family.of(
                (labels, instance.readings[reading.key] / reading.metric_divisor)
                for labels, instance, _ in rows
                if reading.key in instance.readings
            )
