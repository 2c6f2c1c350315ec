"""Builds dcgm-exporter's metric families from a snapshot."""

import logging
from collections.abc import Iterator, Mapping

from prometheus_client.metrics_core import Metric
from prometheus_client.samples import Sample

from gpuvitals.collectors.dcgm import environment
from gpuvitals.collectors.dcgm.counters import CountersFile
from gpuvitals.collectors.dcgm.entities import Entity, entities
from gpuvitals.collectors.dcgm.events import EventHistory
from gpuvitals.collectors.dcgm.fields import Field, default_fields
from gpuvitals.sampling.snapshot import Snapshot

log = logging.getLogger(__name__)


class Families:
    def __init__(self, dialect: str, counters: str | None, environ: Mapping[str, str]) -> None:
        self._dialect = dialect
        self._options = environment.options(environ)
        self._file = CountersFile(counters) if counters else None
        self._defaults = default_fields(dialect)
        self._history = EventHistory(self._options)
        for warning in environment.not_honoured(environ):
            log.warning("%s", warning)

    def of(self, snapshot: Snapshot) -> Iterator[Metric]:
        listed = self._file.fields() if self._file else self._defaults
        fields = sorted(listed, key=lambda field: field.name)
        label_fields = [field for field in fields if field.kind == "label"]
        shown = list(entities(snapshot, self._dialect, self._options, label_fields))
        self._history.observe(snapshot)
        for field in fields:
            if field.kind != "label":
                # Samples bear the family's own name: a counter gains no `_total`.
                family = Metric(field.name, field.help, field.kind)
                family.samples = [one for entity in shown for one in self._samples(field, entity)]
                yield family

    def _samples(self, field: Field, entity: Entity) -> Iterator[Sample]:
        if field.number and (value := field.number(entity.readings)) is not None:
            for attributes in entity.attributes:
                yield Sample(field.name, entity.labels | attributes, value)
        if field.event:
            for extra, value in self._history.series(field.event, entity.device):
                for attributes in entity.attributes:
                    labels = entity.labels | dict(sorted((attributes | extra).items()))
                    yield Sample(field.name, labels, value)
