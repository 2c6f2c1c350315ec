"""Builds dcgm-exporter's metric families from a snapshot."""

import logging
from collections.abc import Iterator, Mapping, Sequence

from prometheus_client.metrics_core import Metric
from prometheus_client.samples import Sample

from gpuvitals.collectors.dcgm import environment
from gpuvitals.collectors.dcgm.counters import CountersFile
from gpuvitals.collectors.dcgm.entities import Entity, entities
from gpuvitals.collectors.dcgm.events import EventHistory
from gpuvitals.collectors.dcgm.fields import Field, default_fields
from gpuvitals.devices.nvml.messages import NOT_SUPPORTED, SWITCHED_OFF
from gpuvitals.devices.readings.activity import GPM_READINGS
from gpuvitals.sampling.snapshot import Snapshot

log = logging.getLogger(__name__)

_NO_PROFILING = {
    NOT_SUPPORTED: "NVML has profiling readings only from Hopper on",
    SWITCHED_OFF: "--no-gpm.activity is set",
}
_SECONDS_FOR_INSTANCES = 60.0
_EVERY_GPM_READING = {reading.key: 0.0 for reading in GPM_READINGS}


def _needs_gpm(field: Field) -> bool:
    return field.number is not None and field.number(_EVERY_GPM_READING) is not None


class Families:
    def __init__(self, dialect: str, counters: str | None, environ: Mapping[str, str]) -> None:
        self._dialect = dialect
        self._options = environment.options(environ)
        self._file = CountersFile(counters) if counters else None
        self._defaults = default_fields(dialect)
        self._history = EventHistory(self._options)
        self._lacked_since: dict[str, float] = {}
        self._warned_of: set[tuple[str, ...]] = set()
        for warning in environment.not_honoured(environ):
            log.warning("%s", warning)

    def of(self, snapshot: Snapshot) -> Iterator[Metric]:
        listed = self._file.fields() if self._file else self._defaults
        fields = sorted(listed, key=lambda field: field.name)
        label_fields = [field for field in fields if field.kind == "label"]
        shown = list(entities(snapshot, self._dialect, self._options, label_fields))
        self._history.observe(snapshot)
        self._warn_of_no_profiling(fields, snapshot)
        for field in fields:
            if field.kind != "label":
                # Samples bear the family's own name: a counter gains no `_total`.
                family = Metric(field.name, field.help, field.kind)
                family.samples = [
                    one for entity in shown for one in self._samples(field, snapshot, entity)
                ]
                yield family

    def _warn_of_no_profiling(self, fields: Sequence[Field], snapshot: Snapshot) -> None:
        """DCGM has these fields on GPUs where NVML has not, so their panels would just be empty."""
        for device in snapshot.devices:
            why = _NO_PROFILING.get(device.absent.get("sm_active_pct", ""))
            if not why or any("sm_active_pct" in each.readings for each in device.instances):
                self._lacked_since.pop(device.uuid, None)
                continue
            # A MIG instance's first values take two samples, and it does not say that they are due.
            since = self._lacked_since.setdefault(device.uuid, snapshot.taken_at)
            if device.instances and snapshot.taken_at - since < _SECONDS_FOR_INSTANCES:
                continue
            names = [field.name for field in fields if _needs_gpm(field)]
            if names and (key := (device.name, *names)) not in self._warned_of:
                self._warned_of.add(key)
                log.warning("no %s on the %s: %s", ", ".join(names), device.name, why)

    def _samples(self, field: Field, snapshot: Snapshot, entity: Entity) -> Iterator[Sample]:
        if (value := field.number_for(snapshot, entity.device, entity.readings)) is not None:
            for attributes in entity.attributes:
                yield Sample(field.name, entity.labels | attributes, value)
        if field.event:
            for extra, value in self._history.series(field.event, entity.device):
                for attributes in entity.attributes:
                    labels = entity.labels | dict(sorted((attributes | extra).items()))
                    yield Sample(field.name, labels, value)
