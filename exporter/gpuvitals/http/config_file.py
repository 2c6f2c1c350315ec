"""Strict reading of the YAML settings files: every mistake is named with its line."""

from __future__ import annotations

import difflib
import os
import stat
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import yaml

from gpuvitals.util.errors import UsageError
from gpuvitals.util.text import printable

MAX_CONFIG_BYTES = 256 * 1024
MAX_REFERENCED_BYTES = 4 * 1024 * 1024
MAX_DEPTH = 6
MAX_VALUES = 5000

_NULLS = {"", "~", "null", "Null", "NULL"}
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class Setting:
    """One value of a file. Scalars stay text, so that a password of 012345 keeps its zero."""

    file: Path
    name: str
    line: int
    value: str | list[Setting] | dict[str, Setting] | None

    def error(self, problem: str) -> UsageError:
        subject = f"{self.name} {problem}" if self.name else f"the file {problem}"
        return UsageError(printable(f"{self.file}, line {self.line}: {subject}", 1000))

    def __bool__(self) -> bool:
        return bool(self.value)

    def __getitem__(self, key: str) -> Setting:
        """The entry called `key`, or an unset one."""
        unset = Setting(self.file, _join(self.name, key), self.line, None)
        return self.entries().get(key, unset)

    def entries(self) -> dict[str, Setting]:
        if self.value is not None and not isinstance(self.value, dict):
            raise self.error("must hold 'name: value' lines")
        return self.value or {}

    def only(self, known: Collection[str]) -> Setting:
        """Itself, once no entry has a name outside `known`."""
        for key, entry in self.entries().items():
            if key not in known:
                close = difflib.get_close_matches(key.lower(), known, n=1)
                hint = f"did you mean {close[0]}?" if close else f"known: {', '.join(known)}"
                raise entry.error(f"is not a setting ({hint})")
        return self

    def items(self) -> list[Setting]:
        if self.value is not None and not isinstance(self.value, list):
            raise self.error("must be a list")
        return self.value or []

    def text(self) -> str:
        if self.value is not None and not isinstance(self.value, str):
            raise self.error("must be a single value")
        return self.value or ""

    def choice(self, choices: Collection[str], default: str = "") -> str:
        text = self.text() or default
        if text not in choices:
            raise self.error(f"must be one of {', '.join(choices)}, not {text[:60]!r}")
        return text

    def flag(self, default: bool = False) -> bool:
        if not self.text():
            return default
        if self.text().lower() not in _BOOLEANS:
            raise self.error(f"must be true or false, not {self.text()[:60]!r}")
        return _BOOLEANS[self.text().lower()]

    def path(self) -> Path:
        """As in Prometheus, a relative path starts at the folder of the settings file."""
        return self.file.parent / self.text()

    def inline_or_file(self, key: str) -> str:
        """The text given as `key`, or else the contents of the file given as `key_file`."""
        inline, reference = self[key], self[f"{key}_file"]
        if inline and reference:
            raise reference.error(f"and {key} are both set: keep one")
        if not reference:
            return inline.text()
        try:
            contents = _read_text(reference.path(), MAX_REFERENCED_BYTES)
        except ValueError as problem:
            raise reference.error(f"names {reference.path()}, which {problem}") from None
        if not contents.strip():
            raise reference.error(f"names {reference.path()}, which is empty")
        return contents

    def referenced_files(self) -> list[Path]:
        """The files that its `*_file` entries name."""
        entries = self.entries().items()
        return [entry.path() for key, entry in entries if key.endswith("_file") and entry]


def read_settings(path: str | os.PathLike[str]) -> Setting:
    file = Path(path)
    try:
        text = _read_text(file, MAX_CONFIG_BYTES)
    except ValueError as problem:
        raise UsageError(printable(f"{file} {problem}")) from None
    try:
        return _TreeBuilder(file, yaml.parse(text, Loader=yaml.BaseLoader)).document()
    except yaml.MarkedYAMLError as error:
        # Not str(error): that quotes the line, which may hold a password.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = " (it holds a no-break space)" if "\N{NO-BREAK SPACE}" in text else ""
        raise Setting(file, "", line, None).error(f"is not YAML: {error.problem}{hint}") from None
    except (yaml.YAMLError, ValueError, OverflowError):
        raise UsageError(printable(f"{file} holds a character that YAML forbids")) from None


def fingerprint(paths: Collection[Path]) -> tuple[object, ...]:
    """A value that changes when one of the files is written, replaced or linked anew."""
    return tuple(_identity(path) for path in paths)


def _identity(path: Path) -> object:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _read_text(path: Path, limit: int) -> str:
    """Raises ValueError with the end of a sentence that starts with the file's name."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise ValueError("is not a regular file")
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}") from None
    if len(data) > limit:
        raise ValueError(f"is larger than {limit // 1024} KiB")
    try:
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError("is not UTF-8 text") from None


def _join(parent: str, key: str) -> str:
    return f"{parent}.{key[:60]}" if parent else key[:60]


class _TreeBuilder:
    """Builds from parser events, as yaml.load lets a repeated key win and has no depth limit."""

    def __init__(self, file: Path, events: Iterator[yaml.Event]) -> None:
        self._file = file
        self._events = events
        self._values = 0

    def document(self) -> Setting:
        root = Setting(self._file, "", 1, None)
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                document = self._value(event, "", _line(event), depth=0)
                if root and document:
                    raise document.error("holds a second YAML document")
                root = root or document
        return root

    def _value(self, event: yaml.Event, name: str, line: int, depth: int) -> Setting:
        here = Setting(self._file, name, line, None)
        self._values += 1
        if depth > MAX_DEPTH or self._values > MAX_VALUES:
            raise here.error("is nested too deeply or holds too many values")
        if isinstance(event, yaml.ScalarEvent):
            is_null = not event.style and event.value in _NULLS
            return Setting(self._file, name, line, None if is_null else event.value)
        if isinstance(event, yaml.SequenceStartEvent):
            items = [self._value(item, name, _line(item), depth + 1) for item in self._children()]
            return Setting(self._file, name, line, items)
        if isinstance(event, yaml.MappingStartEvent):
            return Setting(self._file, name, line, self._entries(here, depth))
        raise here.error("is a YAML alias: write the value out, or quote it")

    def _entries(self, parent: Setting, depth: int) -> dict[str, Setting]:
        entries: dict[str, Setting] = {}
        for key in self._children():
            if not isinstance(key, yaml.ScalarEvent):
                raise parent.error("has a name that is not plain text")
            name = _join(parent.name, key.value)
            entry = self._value(next(self._events), name, _line(key), depth + 1)
            if key.value in entries:
                raise entry.error(f"is already set on line {entries[key.value].line}")
            entries[key.value] = entry
        return entries

    def _children(self) -> Iterator[yaml.Event]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event


def _line(event: yaml.Event) -> int:
    return event.start_mark.line + 1 if event.start_mark else 1
