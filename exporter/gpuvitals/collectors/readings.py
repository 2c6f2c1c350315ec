"""Turns each row of `devices.readings` into a metric family of the collector that it names."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

from prometheus_client.metrics_core import Metric

from gpuvitals.collectors.base import (
    GPU_LABELS,
    DeclaredMetric,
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

_Present = list[
    tuple[tuple[str, str], set[str]]
]  # Each GPU's labels, and the readings that it has.
# A family, the label values of its series, and for each series a GPU's place, a key and a divisor.
_Series = tuple[Family, list[Labels], list[tuple[int, str, float]]]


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
        self._keys = {key for columns in self._columns.values() for key, _, _ in columns}
        self._layout: tuple[_Present, list[_Series]] = ([], [])

    def of(self, devices: Sequence[Device]) -> Iterator[Metric]:
        present = [(gpu_labels(d), self._keys.intersection(d.readings)) for d in devices]
        laid_out_for, layout = self._layout
        if present != laid_out_for:
            layout = list(self._lay_out(present))
            self._layout = present, layout
        readings = [device.readings for device in devices]
        for family, labels, sources in layout:
            values = [readings[gpu][key] / divisor for gpu, key, divisor in sources]
            yield DeclaredMetric(family, labels, values)

    def _lay_out(self, present: _Present) -> Iterator[_Series]:
        for family, columns in self._columns.items():
            sources = {
                (gpu, key, divisor): labels + extra
                for gpu, (labels, keys) in enumerate(present)
                for key, extra, divisor in columns
                if key in keys
            }
            if sources:
                yield family, list(sources.values()), list(sources)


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
