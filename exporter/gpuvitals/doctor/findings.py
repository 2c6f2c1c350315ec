"""What a check found, and how it is printed."""

import textwrap
from enum import Enum
from typing import NamedTuple

from gpuvitals.util.text import printable

_WIDTH = 100
_INDENT = " " * 6
_LONGEST_TEXT = 4000


class Level(Enum):
    OK = "ok"
    NOTE = "note"  # Does not apply here, or is a fact of the hardware.
    WARNING = "warn"  # A feature is missing, or a GPU is degraded.
    BROKEN = "FAIL"


class Finding(NamedTuple):
    level: Level
    subject: str
    text: str
    remedy: str = ""

    def __str__(self) -> str:
        paragraphs = [_wrapped(f"{self.subject}: {self.text}", self.level.value)]
        if self.remedy:
            paragraphs.append(_wrapped(f"Remedy: {self.remedy}", ""))
        return "\n".join(paragraphs)


def ok(subject: str, text: str) -> Finding:
    return Finding(Level.OK, subject, text)


def note(subject: str, text: str) -> Finding:
    return Finding(Level.NOTE, subject, text)


def warning(subject: str, text: str, remedy: str) -> Finding:
    return Finding(Level.WARNING, subject, text, remedy)


def broken(subject: str, text: str, remedy: str) -> Finding:
    return Finding(Level.BROKEN, subject, text, remedy)


def _wrapped(text: str, mark: str) -> str:
    return textwrap.fill(
        printable(text, _LONGEST_TEXT),
        _WIDTH,
        initial_indent=mark.ljust(len(_INDENT)),
        subsequent_indent=_INDENT,
        break_long_words=False,
        break_on_hyphens=False,
    )
