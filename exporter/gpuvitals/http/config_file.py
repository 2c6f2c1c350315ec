"""Strict reading of the YAML settings files: every mistake is named with its line."""

from __future__ import annotations

import difflib
import json
import os
import stat
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from gpuvitals.util.booleans import parse_boolean
from gpuvitals.util.errors import UsageError
from gpuvitals.util.files import FileWatch
from gpuvitals.util.text import printable

MAX_CONFIG_BYTES = 256 * 1024
MAX_REFERENCED_BYTES = 4 * 1024 * 1024

_NULLS = {"", "~", "null", "Null", "NULL"}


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
        """Returns the setting, after checking that each entry's name is `known`."""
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
        try:
            return parse_boolean(self.text()) if self.text() else default
        except ValueError:
            raise self.error(f"must be true or false, not {self.text()[:60]!r}") from None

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
        """The files that the `*_file` entries name, in it and in its sections."""
        if isinstance(self.value, dict):
            return [file for entry in self.value.values() for file in entry.referenced_files()]
        return [self.path()] if self and self.name.endswith("_file") else []


def read_settings(path: str | os.PathLike[str], watch: FileWatch | None = None) -> Setting:
    file = Path(path)
    try:
        text = _read_text(file, MAX_CONFIG_BYTES)
    except ValueError as problem:
        raise UsageError(printable(f"{file} {problem}")) from None
    try:
        documents = [_setting(file, "", node, node) for node in yaml.compose_all(text, _Loader)]
    except RecursionError:
        raise UsageError(printable(f"{file} is nested too deeply")) from None
    except yaml.MarkedYAMLError as error:
        # str(error) would quote the line, which may hold a password.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = " (it holds a no-break space)" if "\N{NO-BREAK SPACE}" in text else ""
        raise Setting(file, "", line, None).error(f"is not YAML: {error.problem}{hint}") from None
    except (yaml.YAMLError, ValueError, OverflowError):
        raise UsageError(printable(f"{file} holds a character that YAML forbids")) from None
    empty = Setting(file, "", 1, None)
    root, *others = [each for each in documents if each] or documents[-1:] or [empty]
    if others:
        raise others[0].error("holds a second YAML document")
    if watch:
        watch.follow(root.referenced_files())
    return root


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
        # Windows tools save passwords and certificates with a byte-order mark, or as UTF-16.
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise ValueError("is not UTF-8 text") from None


def _join(parent: str, key: str) -> str:
    return f"{parent}.{key[:60]}" if parent else key[:60]


class _Loader(yaml.BaseLoader):
    def compose_node(self, parent: Any, index: Any) -> Any:
        """Refuses aliases, with which a small file can expand without end."""
        event = self.peek_event()  # type: ignore[no-untyped-call]
        if self.check_event(yaml.AliasEvent):
            problem = "an alias is not allowed, so write the value out or quote it"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
        event.anchor = None  # Nothing can refer to an anchor, so a repeated one does no harm.
        return super().compose_node(parent, index)


def _setting(file: Path, name: str, start: yaml.Node, node: yaml.Node) -> Setting:
    """Works from nodes, because yaml.load drops line numbers and lets a repeated key win."""
    line = start.start_mark.line + 1
    if isinstance(node, yaml.ScalarNode):
        is_null = not node.style and node.value in _NULLS
        return Setting(file, name, line, None if is_null else node.value)
    if isinstance(node, yaml.SequenceNode):
        return Setting(file, name, line, [_setting(file, name, item, item) for item in node.value])
    entries: dict[str, Setting] = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise Setting(file, name, line, None).error("has a name that is not plain text")
        entry = _setting(file, _join(name, key.value), key, value)
        if key.value in entries:
            raise entry.error(f"is already set on line {entries[key.value].line}")
        entries[key.value] = entry
    return Setting(file, name, line, entries)
