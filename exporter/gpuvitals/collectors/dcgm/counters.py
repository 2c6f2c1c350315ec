"""Reads dcgm-exporter's counters file (`FIELD, type, help`) as editors and spreadsheets save it."""

import csv
import json
import logging
import re
from collections.abc import Iterator
from typing import NamedTuple

from gpuvitals.collectors.dcgm import catalogue
from gpuvitals.collectors.dcgm.fields import FIELDS, Field
from gpuvitals.util.errors import UsageError
from gpuvitals.util.files import FileWatch
from gpuvitals.util.text import printable

log = logging.getLogger(__name__)

_MAX_BYTES = 256 * 1024
_MAX_ROWS = 1000
_MAX_NAME = 100
_MAX_LINE = 2000
_TYPES = {
    "gauge": "gauge",
    "counter": "counter",
    "label": "label",
    "untyped": "unknown",
    # Releases up to 4.8.2 accept these two, though every field is a single number.
    "histogram": "unknown",
    "summary": "unknown",
}
_DELIMITER = re.compile(r"[,;\t|]")
_PADDING = " \t\N{NO-BREAK SPACE}\N{ZERO WIDTH SPACE}\N{ZERO WIDTH NO-BREAK SPACE}"
_QUOTES = "\"'\N{LEFT DOUBLE QUOTATION MARK}\N{RIGHT DOUBLE QUOTATION MARK}"
_EMPTY_CELLS = _PADDING + ',;|"'
_ROW_START = re.compile(r"\W?dcgm_", re.IGNORECASE)
_HEADINGS = ("dcgm field", "field", "name", "metric", "sep=")


class Counters(NamedTuple):
    fields: list[Field]
    warnings: list[str]


class _Row(NamedTuple):
    line: int
    name: str
    kind: str
    help: str


class CountersFile:
    """The fields of a file that may change. A change that breaks it leaves the fields alone."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._watch = FileWatch(path)
        self._fields = self._load()

    def fields(self) -> list[Field]:
        if self._watch.changed():
            try:
                self._fields = self._load()
            except UsageError as error:
                log.warning("%s; the earlier fields stay", error)
        return self._fields

    def _load(self) -> list[Field]:
        try:
            with open(self._path, "rb") as file:
                counters = parse_counters(file.read(_MAX_BYTES + 1))
        except OSError as error:
            raise UsageError(f"counters file {self._path}: {error.strerror}") from error
        except UsageError as error:
            raise UsageError(f"counters file {self._path}: {error}") from error
        for warning in counters.warnings:
            log.warning("counters file %s: %s", self._path, warning)
        return counters.fields


def parse_counters(data: bytes) -> Counters:
    if len(data) > _MAX_BYTES:
        raise UsageError(f"it is over {_MAX_BYTES // 1024} KiB")
    rows = list(_rows(_decode(data)))
    if not 0 < len(rows) <= _MAX_ROWS:
        raise UsageError(f"it has {len(rows)} rows, where 1 to {_MAX_ROWS} are needed")
    is_1x = any(catalogue.field_of_1x_name(row.name) for row in rows)
    lacking = catalogue.unsupported_among([row.name for row in rows])
    fields: dict[str, Field] = {}
    warnings = []
    for row in rows:
        field = _field(row, is_1x, lacking)
        if field is None:
            problem = "is not supplied by gpuvitals"
        elif field.name in fields:
            problem = "is listed again"
        elif field.text and field.kind != "label":
            problem = "is text, which only the type label can show"
        elif field.event and field.kind == "label":
            problem = "cannot be a label"
        else:
            fields[field.name] = field
            continue
        warnings.append(f"line {row.line}: {row.name} {problem}, and is skipped")
    return Counters(list(fields.values()), warnings)


def _decode(data: bytes) -> str:
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        # Excel saves CSV as Windows-1252, which has no mark, and such files must keep loading.
        return data.decode("utf-16" if encoding == "utf-16" else "cp1252", "replace")


def _rows(text: str) -> Iterator[_Row]:
    """Splits off the field and the type. The rest of the line is the help, which csv unquotes.

    csv.reader cannot split these rows. Files in use mix delimiters and leave commas in unquoted
    help, and after one unclosed quote it would swallow the later rows without an error.
    """
    for number, line in _lines(text):
        name, kind, help_text = [*_DELIMITER.split(line, 2), "", ""][:3]
        name, kind = name.strip(_QUOTES + _PADDING), kind.strip(_QUOTES + _PADDING)
        if line.strip(_EMPTY_CELLS) and not name.startswith("#") and name.lower() not in _HEADINGS:
            yield _Row(number, printable(name, _MAX_NAME), kind.lower(), _help(help_text))


def _lines(text: str) -> list[tuple[int, str]]:
    """Numbers the lines. The later lines of a quoted help text join its first."""
    lines: list[tuple[int, str]] = []
    in_quotes = False
    for number, raw in enumerate(re.split(r"\r\n|\r|\n", text.rstrip("\x1a\0")), start=1):
        line = raw.strip(_PADDING)[:_MAX_LINE]
        if in_quotes and not _ROW_START.match(line):
            number, start = lines.pop()
            line = f"{start} {line}"[:_MAX_LINE]
        in_quotes = line.count('"') % 2 == 1
        lines.append((number, line))
    return lines


def _help(text: str) -> str:
    text = printable(" ".join(text.split()), _MAX_LINE).strip(_PADDING + ",;|")
    if text.startswith('"'):
        text = ",".join(next(csv.reader([text], skipinitialspace=True))).strip(" ,")
    return text


def _field(row: _Row, is_1x: bool, lacking: set[str]) -> Field | None:
    old_name = catalogue.field_of_1x_name(row.name)
    known = FIELDS.get(old_name or row.name.upper())
    if known is None and row.name.upper() not in lacking:
        hint = catalogue.suggestion(row.name) or "; rows are FIELD, type, help"
        raise UsageError(f"line {row.line}: unknown field {row.name!r}{hint}")
    if row.kind and row.kind not in _TYPES:
        kind = printable(row.kind, _MAX_NAME)
        raise UsageError(f"line {row.line}: unknown type {kind!r}; use gauge, counter or label")
    if known is None:
        return None
    # A 1.x file's profiling fields differ from the later ones only in their letter case.
    lower = old_name or (is_1x and row.name.islower())
    return known._replace(
        name=row.name.lower() if lower else known.name,
        kind=_TYPES.get(row.kind, known.kind),
        help=row.help or known.help,
    )
