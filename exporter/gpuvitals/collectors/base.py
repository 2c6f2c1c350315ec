"""Typed declarations of metrics, and the base class of the collectors that fill them.

A metric is declared once, for the scrape and the reference. In each scrape, its `of` method builds
a `prometheus_client` metric family from rows of label values and measurements.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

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

    def series(self, key: Any) -> tuple[str, Labels, Labels]:
        """The sample name, label names and label values for a key of a `DeclaredMetric`."""
        return self.name, self.labels, key

    def _check(self, label_values: Iterable[Labels]) -> None:
        if {*map(len, label_values)} - {len(self.labels)}:
            raise ValueError(f"{self.name} takes the labels {self.labels}")


class DeclaredMetric(Metric):
    """A family that holds a key and a value for each series, and makes its samples on demand.

    A sample costs a dictionary of labels, which our encoder has no need of.
    """

    def __init__(self, declaration: Declaration, keys: Sequence[Any], values: Sequence[float]):
        name, kind = declaration.name, declaration.kind
        self.name = name.removesuffix("_total") if kind == "counter" else name
        self.documentation, self.type, self.unit = declaration.help, kind, ""
        self.declaration, self.keys, self.values = declaration, keys, values

    @cached_property
    def samples(self) -> list[Sample]:  # type: ignore[override]
        series = map(self.declaration.series, self.keys)
        return [
            Sample(name, dict(zip(labels, label_values, strict=True)), value)
            for (name, labels, label_values), value in zip(series, self.values, strict=True)
        ]

    def as_library_class(self) -> Metric:
        family = self.declaration.empty()
        family.samples = self.samples
        return family


def _has_series(family: Metric) -> bool:
    return bool(family.keys if isinstance(family, DeclaredMetric) else family.samples)


class Family(Declaration):
    """A gauge or a counter, which has one number for each series."""

    def empty(self) -> GaugeMetricFamily | CounterMetricFamily:
        family = CounterMetricFamily if self.kind == "counter" else GaugeMetricFamily
        return family(self.name, self.help, labels=self.labels)

    def of(self, rows: Iterable[tuple[Labels, float | None]]) -> Metric:
        """Takes label values and a value for each series. A value of None gets no series."""
        keys, values = [], []
        for key, value in rows:
            if value is not None:
                keys.append(key)
                values.append(value)
        if keys:
            self._check(keys)
        return DeclaredMetric(self, keys, values)

    def single(self, value: float | None, *label_values: str) -> Metric:
        return self.of([(label_values, value)])


class SummaryFamily(Declaration):
    """The key of a series is its label values, with its quantile or the suffix of its name."""

    def empty(self) -> SummaryMetricFamily:
        return SummaryMetricFamily(self.name, self.help, labels=self.labels)

    def of(self, rows: Iterable[tuple[Labels, Mapping[float, float], int, float]]) -> Metric:
        """Takes label values, values by quantile, the count and the sum for each series."""
        keys: list[tuple[Labels, float | str]] = []
        values: list[float] = []
        for labels, quantiles, count, total in rows:
            keys += [(labels, quantile) for quantile in quantiles]
            keys += (labels, "_count"), (labels, "_sum")
            values += (*quantiles.values(), count, total)
        self._check(labels for labels, _ in keys)
        return DeclaredMetric(self, keys, values)

    def series(self, key: tuple[Labels, float | str]) -> tuple[str, Labels, Labels]:
        label_values, part = key
        if isinstance(part, str):
            return self.name + part, self.labels, label_values
        return self.name, (*self.labels, "quantile"), (*label_values, str(part))


@dataclass(frozen=True)
class HistogramFamily(Declaration):
    """The key of a series is its label values, with its bound or the suffix of its name."""

    bounds: tuple[float, ...] = ()  # The upper bounds of the buckets, without +Inf.

    def empty(self) -> HistogramMetricFamily:
        return HistogramMetricFamily(self.name, self.help, labels=self.labels)

    def of(self, rows: Iterable[tuple[Labels, Sequence[int], float]]) -> Metric:
        """Takes label values, the cumulative count at each bound and at +Inf, and the sum."""
        parts = (*self.bounds, math.inf, "_count", "_sum")
        keys: list[tuple[Labels, object]] = []
        values: list[float] = []
        for labels, counts, total in rows:
            self._check([labels])
            for part, value in zip(parts, (*counts, counts[-1], total), strict=True):
                keys.append((labels, part))
                values.append(value)
        return DeclaredMetric(self, keys, values)

    def series(self, key: tuple[Labels, float | str]) -> tuple[str, Labels, Labels]:
        label_values, part = key
        if isinstance(part, str):
            return self.name + part, self.labels, label_values
        bound = floatToGoString(part)  # type: ignore[no-untyped-call]
        return f"{self.name}_bucket", (*self.labels, "le"), (*label_values, bound)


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
        return [
            family.as_library_class() if isinstance(family, DeclaredMetric) else family
            for family in self.collect_lazily()
        ]

    def collect_lazily(self) -> list[Metric]:
        """The same families, whose samples are not made until something reads them."""
        snapshot = self._latest() if self._latest else self._shared_snapshot()
        return [family for family in self.families(snapshot) if _has_series(family)]

    def _shared_snapshot(self) -> Snapshot:
        from gpuvitals.sampling.assembly import shared_snapshot

        return shared_snapshot(self.settings)

    def describe(self) -> Iterable[Metric]:
        return [family.empty() for family in self.declared]
