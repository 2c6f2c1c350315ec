"""What every collector shares: declared families, and a snapshot to fill them from."""

from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar, NamedTuple

from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from gpuvitals.devices.model import Device
from gpuvitals.sampling.snapshot import Snapshot
from gpuvitals.settings import Settings

GPU_LABELS = ("gpu", "uuid")


def gpu_labels(device: Device) -> tuple[str, str]:
    return str(device.index), device.uuid


class Family(NamedTuple):
    """A metric family as users see it: a counter's name ends in `_total`."""

    name: str
    kind: str  # gauge, counter, summary or histogram
    help: str
    labels: tuple[str, ...] = ()

    def empty(self) -> Metric:
        """The family with no samples, for summaries and histograms to `add_sample` to."""
        name = self.name.removesuffix("_total") if self.kind == "counter" else self.name
        return Metric(name, self.help, self.kind)

    def of(self, rows: Iterable[tuple[Sequence[str], float | None]]) -> Metric:
        """The family with a sample for each (label values, value). None stays absent."""
        metric = self.empty()
        name, labels = self.name, self.labels
        metric.samples = [
            Sample(name, dict(zip(labels, values, strict=True)), value)
            for values, value in rows
            if value is not None
        ]
        return metric

    def single(self, value: float | None, *label_values: str) -> Metric:
        return self.of([(label_values, value)])

    def per_gpu(self, devices: Iterable[Device], value: Callable[[Device], float | None]) -> Metric:
        return self.of((gpu_labels(device), value(device)) for device in devices)


class SnapshotCollector(Collector):
    """Turns the latest snapshot into metric families. It never calls the driver.

    `latest` returns the snapshot. Without it, collectors share one background sampler, which
    starts at the first collection.
    """

    name: ClassVar[str]
    declared: ClassVar[Sequence[Family]]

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
