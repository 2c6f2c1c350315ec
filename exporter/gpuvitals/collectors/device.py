from collections.abc import Iterator

from prometheus_client.metrics_core import Metric

from gpuvitals.collectors.base import GPU_LABELS, SnapshotCollector, counter, gauge, gpu_labels
from gpuvitals.collectors.readings import ReadingFamilies
from gpuvitals.devices.nvml.messages import NOT_SUPPORTED, PENDING, SWITCHED_OFF
from gpuvitals.sampling.snapshot import Snapshot

INFO = gauge(
    "gpuvitals_gpu_info",
    "Names a GPU, also while it is down.",
    (*GPU_LABELS, "name", "pci_bus_id", "driver_version"),
)
UNAVAILABLE = gauge(
    "gpuvitals_reading_unavailable_info",
    "A reading that a working GPU should have, and why it is absent.",
    (*GPU_LABELS, "reading", "reason"),
)
REJECTED = counter(
    "gpuvitals_rejected_readings_total",
    "Impossible values from the driver that were dropped.",
    (*GPU_LABELS, "reading"),
)
_EXPECTED = (NOT_SUPPORTED, PENDING, SWITCHED_OFF)
_READINGS = ReadingFamilies("device")


class DeviceCollector(SnapshotCollector):
    """Identity, memory, utilisation, temperature, power, energy and clocks, from NVML."""

    name = "device"
    declared = (INFO, *_READINGS.declared, UNAVAILABLE, REJECTED)

    def families(self, snapshot: Snapshot) -> Iterator[Metric]:
        devices, version = snapshot.devices, snapshot.driver.version
        yield INFO.of(((*gpu_labels(d), d.name, d.pci_bus_id, version), 1) for d in devices)
        yield from _READINGS.of(devices)
        yield UNAVAILABLE.of(
            ((*gpu_labels(device), key, reason), 1)
            for device in devices
            for key, reason in device.absent.items()
            if reason not in _EXPECTED
        )
        yield REJECTED.of(
            ((*gpu_labels(device), key), count)
            for device in devices
            for key, count in device.rejected.items()
        )
