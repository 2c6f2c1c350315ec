"""Turns each row of `devices.readings` into a metric family of the collector that it names."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

from prometheus_client.metrics_core import Metric

from gpuvitals.collectors.base import (
    GPU_LABELS,
    Family,
    Labels,
    SnapshotCollector,
    counter,
    gauge,
    gpu_labels,
)
from gpuvitals.devices.model import Device
from gpuvitals.devices.readings import READINGS
from gpuvitals.sampling.snapshot import Snapshot

LINK_UP = gauge(
    "gpuvitals_nvlink_link_up",
    "Whether this NVLink is up. One that has no cable or bridge is down, and that is no fault.",
    (*GPU_LABELS, "link"),
)
LINK_ERRORS = counter(
    "gpuvitals_nvlink_link_errors_total",
    "Errors on this NVLink. To save series, a count appears only once it is above 0.",
    (*GPU_LABELS, "link", "kind"),
)


class ReadingFamilies:
    """Declares one collector's readings. Readings with the same metric name share a family."""

    def __init__(self, collector: str) -> None:
        # For each family, the key, label values and divisor of each of its readings.
        self._columns: dict[Family, list[tuple[str, Labels, float]]] = {}
        families: dict[str, Family] = {}
        for reading in (each for each in READINGS if each.collector == collector):
            labels = dict(reading.labels)
            family = Family(reading.metric, reading.kind, reading.help, (*GPU_LABELS, *labels))
            columns = self._columns.setdefault(families.setdefault(reading.metric, family), [])
            columns.append((reading.key, tuple(labels.values()), reading.metric_divisor))
        self.declared = tuple(self._columns)

    def of(self, devices: Sequence[Device]) -> Iterator[Metric]:
        labelled = [(gpu_labels(device), device.readings) for device in devices]
        for family, columns in self._columns.items():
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


class ActivityCollector(ReadingsCollector):
    """SM, tensor core, DRAM and video engine activity."""

    name = "activity"
    readings = ReadingFamilies(name)
    declared = readings.declared


class LinksCollector(ReadingsCollector):
    """PCIe, NVLink and the NVSwitch fabric: state, traffic and errors."""

    name = "links"
    readings = ReadingFamilies(name)
    declared = (*readings.declared, LINK_UP, LINK_ERRORS)

    def families(self, snapshot: Snapshot) -> Iterator[Metric]:
        yield from super().families(snapshot)
        links = [
            ((*gpu, str(link.link)), link)
            for gpu, device in ((gpu_labels(each), each) for each in snapshot.devices)
            for link in device.nvlinks
        ]
        yield LINK_UP.of((labels, int(link.up)) for labels, link in links)
        yield LINK_ERRORS.of(
            ((*labels, kind), count)
            for labels, link in links
            for kind, count in link.errors.items()
            if count
        )


class RecentCollector(ReadingsCollector):
    """The highest and mean utilisation, power and memory of the recent past."""

    name = "recent"
    readings = ReadingFamilies(name)
    declared = readings.declared
