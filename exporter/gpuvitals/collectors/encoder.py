"""Writes metric families as prometheus_client does, byte for byte, in a fraction of the time.

The library sorts and escapes every label of every sample in every scrape. Here a family's text is
kept with gaps for its numbers, for as long as it has the same series. Samples carry no timestamps
or exemplars, and names are ASCII.
"""

from array import array
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from prometheus_client.metrics_core import Metric
from prometheus_client.utils import floatToGoString

from gpuvitals.collectors.base import DeclaredMetric, Labels

TEXT = "text/plain; version=0.0.4; charset=utf-8"
OPENMETRICS = "application/openmetrics-text; version=1.0.0; charset=utf-8"


_MAX_SERIES_TO_KEEP = 256  # A larger family's last text would take much memory.


class _Template:
    """The text of one family, with gaps for its numbers."""

    def __init__(self, family: Metric, keys: Sequence[Any]) -> None:
        self._for = family.type, family.documentation, keys
        self.headers = _header(family, False), _header(family, True)
        places = _lines(family, keys)
        self._lines = "".join(places)
        self.repeats = frozenset(range(len(keys))).difference(places.values())
        self._last = b"", b""  # The bits of the values, and the text that they gave.

    def fits(self, family: Metric, keys: Sequence[Any]) -> bool:
        return self._for == (family.type, family.documentation, keys)

    def filled(self, values: Sequence[float]) -> bytes:
        if self.repeats:
            values = [each for at, each in enumerate(values) if at not in self.repeats]
        floats = array("d", values)
        if (bits := floats.tobytes()) == self._last[0]:
            return self._last[1]
        # Below a million, Go and Python format a float alike.
        numbers = [each if -1e6 < each < 1e6 else _large(each) for each in floats]
        text = (self._lines % tuple(numbers)).encode("utf-8", "replace")
        if len(numbers) <= _MAX_SERIES_TO_KEEP:
            self._last = bits, text
        return text


class Encoder:
    def __init__(self) -> None:
        self._templates: dict[str, _Template] = {}
        self._templates_before: dict[str, _Template] = {}
        self.duplicates = 0  # The series left out since `begin`.

    def begin(self) -> None:
        """Starts a scrape, and forgets the families that the last one did not have."""
        self._templates_before, self._templates = self._templates, {}
        self.duplicates = 0

    def encode(self, families: Iterable[Metric], openmetrics: bool) -> bytes:
        """A series or a family that this scrape already has is left out, and counted."""
        parts: list[bytes] = []
        for family in families:
            keys, values = _columns(family)
            name = f"{family.name}_total" if _ends_in_total(family) else family.name
            if name in self._templates:
                self.duplicates += len(keys)
                continue
            template = self._templates_before.pop(name, None)
            if template is None or not template.fits(family, keys):
                template = _Template(family, keys)
            self._templates[name] = template
            self.duplicates += len(template.repeats)
            parts += template.headers[openmetrics], template.filled(values)
        return b"".join(parts)

    def end(self, openmetrics: bool) -> bytes:
        self._templates_before = {}
        return b"# EOF\n" if openmetrics else b""


# Most large numbers are sizes and limits, which come again in every scrape.
_large = lru_cache(maxsize=512)(floatToGoString)


def _columns(family: Metric) -> tuple[Sequence[Any], Sequence[float]]:
    """What tells each series from the others, and each one's value."""
    if isinstance(family, DeclaredMetric):
        return family.keys, family.values
    keys = [(s.name, tuple(s.labels), tuple(s.labels.values())) for s in family.samples]
    return keys, [sample.value for sample in family.samples]


def _lines(family: Metric, keys: Sequence[Any]) -> dict[str, int]:
    """Each distinct line, with %s for its number, and the place of its first series."""
    # Scripts that read dcgm-exporter match on the order of its labels.
    in_own_order = family.name[:5].upper() == "DCGM_"
    series = map(family.declaration.series, keys) if isinstance(family, DeclaredMetric) else keys
    places: dict[str, int] = {}
    for place, (name, labels, values) in enumerate(series):
        joined = "".join(values)
        if "\\" in joined or "\n" in joined or '"' in joined or "%" in joined:
            values = [_escape(value, True).replace("%", "%%") for value in values]
        places.setdefault(_line_format(name, labels, in_own_order).format(*values), place)
    return places


@lru_cache(maxsize=16)
def _line_format(name: str, labels: Labels, in_own_order: bool) -> str:
    order = labels if in_own_order else sorted(labels)
    pairs = ",".join(f'{label}="{{{labels.index(label)}}}"' for label in order)
    return f"{name}{{{{{pairs}}}}} %s\n" if labels else f"{name} %s\n"


def _ends_in_total(family: Metric) -> bool:
    """Whether its series do. dcgm-exporter's counters do not."""
    if family.type != "counter":
        return False
    if isinstance(family, DeclaredMetric):
        return family.declaration.name != family.name
    return not family.samples or family.samples[0].name != family.name


def _header(family: Metric, openmetrics: bool) -> bytes:
    name, kind = family.name, family.type
    if kind == "counter" and not _ends_in_total(family):
        # OpenMetrics demands that ending of a counter.
        kind = "unknown" if openmetrics else kind
    elif kind == "counter" and not openmetrics:
        name += "_total"
    elif kind == "unknown" and not openmetrics:
        kind = "untyped"
    text = f"# HELP {name} {_escape(family.documentation, openmetrics)}\n# TYPE {name} {kind}\n"
    return text.encode("utf-8", "replace")


def _escape(text: str, quotes: bool) -> str:
    text = text.replace("\\", r"\\").replace("\n", r"\n")
    return text.replace('"', r"\"") if quotes else text
