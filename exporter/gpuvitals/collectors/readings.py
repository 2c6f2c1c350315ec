"""The metric families that follow from `devices.readings`."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

from prometheus_client.metrics_core import Metric

from gpuvitals.collectors.base import GPU_LABELS, Family, SnapshotCollector, gpu_labels
from gpuvitals.devices.model import Device
from gpuvitals.devices.readings import READINGS, Reading
from gpuvitals.sampling.snapshot import Snapshot


class ReadingFamilies:
    """The readings that name this collector. Those with one metric name share a family."""

    def __init__(self, collector: str) -> None:
        self._readings: dict[Family, list[Reading]] = {}
        families: dict[str, Family] = {}
        for reading in READINGS:
            if reading.collector == collector:
                labels = GPU_LABELS + tuple(name for name, _ in reading.labels)
                family = Family(reading.metric, reading.kind, reading.help, labels)
                family = families.setdefault(reading.metric, family)
                self._readings.setdefault(family, []).append(reading)
        self.declared = tuple(self._readings)

    def of(self, devices: Sequence[Device]) -> Iterator[Metric]:
        labelled = [(gpu_labels(device), device.readings) for device in devices]
        for family, readings in self._readings.items():
            columns = [(r.key, tuple(v for _, v in r.labels), r.metric_divisor) for r in readings]
            yield family.of(
                (gpu + extra, values[key] / divisor)
                for gpu, values in labelled
                for key, extra, divisor in columns
                if key in values
            )


class ReadingsCollector(SnapshotCollector):
    """A collector of declared readings and nothing else."""

    readings: ClassVar[ReadingFamilies]

    def families(self, snapshot: Snapshot) -> Iterator[Metric]:
        return self.readings.of(snapshot.devices)
