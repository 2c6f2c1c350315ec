"""Writes metric families as prometheus_client does, byte for byte, in a fraction of the time.

The library sorts and escapes every label of every sample in every scrape. Here a family's text is
kept with gaps for its numbers, for as long as it has the same series. Samples carry no timestamps
or exemplars, and names are ASCII.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from prometheus_client.metrics_core import Metric
from prometheus_client.utils import floatToGoString

from gpuvitals.collectors.base import DeclaredMetric, Labels

TEXT = "text/plain; version=0.0.4; charset=utf-8"
OPENMETRICS = "application/openmetrics-text; version=1.0.0; charset=utf-8"


class _Template(NamedTuple):
    about: tuple[str, str]  # The type and the help.
    keys: Sequence[Any]
    headers: tuple[bytes, bytes]  # For the text format, and for OpenMetrics.
    lines: str  # With %s for each number.
    repeats: frozenset[int]  # The places of the series that are left out.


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
            about = family.type, family.documentation
            template = self._templates_before.pop(name, None)
            if template is None or template.keys != keys or template.about != about:
                template = _template(family, about, keys)
            self._templates[name] = template
            if template.repeats:
                self.duplicates += len(template.repeats)
                values = [each for at, each in enumerate(values) if at not in template.repeats]
            # Below a million, Go and Python format a float alike.
            numbers = [float(each) if -1e6 < each < 1e6 else _large(each) for each in values]
            lines = template.lines % tuple(numbers)
            parts += template.headers[openmetrics], lines.encode("utf-8", "replace")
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


def _template(family: Metric, about: tuple[str, str], keys: Sequence[Any]) -> _Template:
    # Scripts that read dcgm-exporter match on the order of its labels.
    in_own_order = family.name[:5].upper() == "DCGM_"
    series = map(family.declaration.series, keys) if isinstance(family, DeclaredMetric) else keys
    places: dict[str, int] = {}
    for place, (name, labels, values) in enumerate(series):
        joined = "".join(values)
        if "\\" in joined or "\n" in joined or '"' in joined or "%" in joined:
            values = [_escape(value, True).replace("%", "%%") for value in values]
        places.setdefault(_line_format(name, labels, in_own_order).format(*values), place)
    repeats = frozenset(range(len(keys))).difference(places.values())
    headers = _header(family, False), _header(family, True)
    return _Template(about, keys, headers, "".join(places), repeats)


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
