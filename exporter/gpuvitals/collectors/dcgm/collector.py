"""dcgm-exporter's names and labels, for the dashboards and alerts that were made for it."""

import os
from collections.abc import Callable, Iterable

from prometheus_client.metrics_core import Metric

from gpuvitals.collectors.base import SnapshotCollector
from gpuvitals.sampling.snapshot import Snapshot
from gpuvitals.settings import Settings


class DcgmCollector(SnapshotCollector):
    """The `DCGM_` families of dcgm-exporter. On with `--dcgm.compat`."""

    name = "dcgm"
    declared = ()  # They depend on the dialect and the counters file.

    def __init__(
        self, latest: Callable[[], Snapshot] | None = None, settings: Settings | None = None
    ) -> None:
        from gpuvitals.collectors.dcgm.families import Families

        super().__init__(latest, settings)
        dialect = "classic" if self.settings.dcgm_compat == "off" else self.settings.dcgm_compat
        self._families = Families(dialect, self.settings.dcgm_counters, os.environ)

    @classmethod
    def on_by_default(cls, settings: Settings) -> bool:
        return settings.dcgm_compat != "off"

    def families(self, snapshot: Snapshot) -> Iterable[Metric]:
        return self._families.of(snapshot)
