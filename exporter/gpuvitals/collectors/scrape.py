"""Runs the collectors for a scrape. A collector that raises loses only its own families."""

import logging
import sys
import time
from collections.abc import Iterable, Sequence

from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector, CollectorRegistry

from gpuvitals import __version__
from gpuvitals.collectors import collector_classes
from gpuvitals.collectors.base import SnapshotCollector, gauge
from gpuvitals.collectors.encoder import Encoder
from gpuvitals.sampling.snapshot import Snapshot
from gpuvitals.settings import Settings

_log = logging.getLogger(__name__)

BUILD = gauge("gpuvitals_build_info", "The version that runs.", ("version", "python_version"))
SIMULATED = gauge("gpuvitals_simulated", "1 for `gpuvitals demo`, where nothing was measured.")
SUCCESS = gauge("gpuvitals_collector_success", "Whether the collector ran well.", ("collector",))
DURATION = gauge(
    "gpuvitals_collector_duration_seconds", "How long the collector took.", ("collector",)
)
DUPLICATES = gauge(
    "gpuvitals_duplicate_series",
    "Series left out of this scrape because an earlier one had the same labels.",
)
ALWAYS_DECLARED = (BUILD, SIMULATED, SUCCESS, DURATION, DUPLICATES)
# Health, owners and verdicts, with every critical alert, and nothing for each process or latency.
LEAN_COLLECTORS = (
    *("dcgm", "device", "health", "links", "node", "rdma"),
    *("recent", "report", "source", "verdict", "workload", "xid"),
)


class _IsolatedCollector(Collector):
    def __init__(self, collector: SnapshotCollector) -> None:
        self._collector = collector
        self.name = collector.name
        self.succeeded = True
        self.seconds = 0.0

    def describe(self) -> Iterable[Metric]:
        return self._collector.describe()

    def collect(self) -> Iterable[Metric]:
        began = time.perf_counter()
        try:
            families = self._collector.collect_lazily()
        except Exception:
            if self.succeeded:
                _log.exception("the %s collector failed", self.name)
            self.succeeded = False
            return ()
        finally:
            self.seconds = time.perf_counter() - began
        self.succeeded = True
        return families


def enabled_collectors(settings: Settings) -> list[type[SnapshotCollector]]:
    full = settings.collector_set == "full"
    return [
        collector
        for name, collector in collector_classes().items()
        if settings.collectors.get(
            name, (full or name in LEAN_COLLECTORS) and collector.on_by_default(settings)
        )
    ]


class Scraper:
    def __init__(self, settings: Settings, collectors: Sequence[type[SnapshotCollector]]) -> None:
        self._encoder = Encoder()
        self._registry = CollectorRegistry()
        self._snapshot: Snapshot
        self._isolated = [
            _IsolatedCollector(each(lambda: self._snapshot, settings)) for each in collectors
        ]
        for collector in self._isolated:
            self._registry.register(collector)

    def render(self, snapshot: Snapshot, openmetrics: bool) -> bytes:
        self._snapshot = snapshot  # All collectors see the same one.
        encoder = self._encoder
        encoder.begin()
        body = encoder.encode(self._registry.collect(), openmetrics)
        return body + encoder.encode(self._self_metrics(), openmetrics) + encoder.end(openmetrics)

    def _self_metrics(self) -> list[Metric]:
        return [
            BUILD.single(1, __version__, sys.version.split()[0]),
            SIMULATED.single(self._snapshot.simulated),
            SUCCESS.of(((each.name,), each.succeeded) for each in self._isolated),
            DURATION.of(((each.name,), round(each.seconds, 6)) for each in self._isolated),
            DUPLICATES.single(self._encoder.duplicates),
        ]
