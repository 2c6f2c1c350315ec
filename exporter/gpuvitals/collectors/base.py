"""Typed declarations of metrics, and the base class of the collectors that fill them.

A metric is declared once, for the scrape and the reference. In each scrape, its `of` method builds
one of `prometheus_client`'s metric families from rows of label values and measurements.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from prometheus_client.metrics_core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample
from prometheus_client.utils import floatToGoString

from gpuvitals.devices.model import Device
from gpuvitals.sampling.snapshot import Snapshot
from gpuvitals.settings import Settings

GPU_LABELS = ("gpu", "uuid")
Labels = tuple[str, ...]


def gpu_labels(device: Device) -> tuple[str, str]:
    return str(device.index), device.uuid


@dataclass(frozen=True)
class Declaration:
    name: str  # As users see it, so a counter's ends in `_total`.
    kind: str
    help: str
    labels: Labels = ()

    def empty(self) -> Metric:
        raise NotImplementedError


class Family(Declaration):
    """A gauge or a counter, which has one number for each series."""

    def empty(self) -> GaugeMetricFamily | CounterMetricFamily:
        family = CounterMetricFamily if self.kind == "counter" else GaugeMetricFamily
        return family(self.name, self.help, labels=self.labels)

    def of(self, rows: Iterable[tuple[Labels, float | None]]) -> Metric:
        """Takes label values and a value for each series. A value of None gets no series."""
        family, name, labels = self.empty(), self.name, self.labels
        family.samples = [  # This is faster than `add_metric`, and checks the number of labels.
            Sample(name, dict(zip(labels, values, strict=True)), value)
            for values, value in rows
            if value is not None
        ]
        return family

    def single(self, value: float | None, *label_values: str) -> Metric:
        return self.of([(label_values, value)])


class SummaryFamily(Declaration):
    def empty(self) -> SummaryMetricFamily:
        return SummaryMetricFamily(self.name, self.help, labels=self.labels)

    def of(self, rows: Iterable[tuple[Labels, Mapping[float, float], int, float]]) -> Metric:
        """Takes label values, values by quantile, the count and the sum for each series."""
        family, name = self.empty(), self.name
        for values, quantiles, count, total in rows:  # `add_metric` takes no quantiles.
            labels = dict(zip(self.labels, values, strict=True))
            for quantile, value in quantiles.items():
                family.samples.append(Sample(name, {**labels, "quantile": str(quantile)}, value))
            family.samples.append(Sample(f"{name}_count", labels, count))
            family.samples.append(Sample(f"{name}_sum", labels, total))
        return family


@dataclass(frozen=True)
class HistogramFamily(Declaration):
    bounds: tuple[float, ...] = ()  # The upper bounds of the buckets, without +Inf.

    def empty(self) -> HistogramMetricFamily:
        return HistogramMetricFamily(self.name, self.help, labels=self.labels)

    def of(self, rows: Iterable[tuple[Labels, Sequence[int], float]]) -> Metric:
        """Takes label values, the cumulative count at each bound and at +Inf, and the sum."""
        family, bounds = self.empty(), [*map(floatToGoString, self.bounds), "+Inf"]
        for values, counts, total in rows:
            family.add_metric(values, list(zip(bounds, counts, strict=True)), total)
        return family


def gauge(name: str, help: str, labels: Labels = ()) -> Family:
    return Family(name, "gauge", help, labels)


def counter(name: str, help: str, labels: Labels = ()) -> Family:
    return Family(name, "counter", help, labels)


def summary(name: str, help: str, labels: Labels = ()) -> SummaryFamily:
    return SummaryFamily(name, "summary", help, labels)


def histogram(name: str, help: str, labels: Labels, bounds: tuple[float, ...]) -> HistogramFamily:
    return HistogramFamily(name, "histogram", help, labels, bounds)


class SnapshotCollector(Collector):
    """Turns the latest snapshot into metric families. It never calls the driver.

    `latest` returns the snapshot. Without it, collectors share one background sampler, which
    starts at the first collection.
    """

    name: ClassVar[str]
    declared: ClassVar[Sequence[Declaration]]

    def __init__(
        self, latest: Callable[[], Snapshot] | None = None, settings: Settings | None = None
    ) -> None:
        self._latest = latest
        self.settings = settings or Settings()

    @classmethod
    def on_by_default(cls, settings: Settings) -> bool:
        return True

    def families(self, snapshot: Snapshot) -> Iterable[Metric]:
        raise NotImplementedError

    def collect(self) -> Iterable[Metric]:
        snapshot = self._latest() if self._latest else self._shared_snapshot()
        return [family for family in self.families(snapshot) if family.samples]

    def _shared_snapshot(self) -> Snapshot:
        from gpuvitals.sampling.assembly import shared_snapshot

        return shared_snapshot(self.settings)

    def describe(self) -> Iterable[Metric]:
        return [family.empty() for family in self.declared]
