"""Rows of text in columns."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gpuvitals.util.text import printable


def aligned(rows: Iterable[Sequence[str]]) -> list[str]:
    """Every column but the last is cut short, so that one long name cannot stretch all rows."""
    cells = [
        [*(printable(cell, 80) for cell in row[:-1]), printable(row[-1], 1000)] for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def paragraphs(sections: Iterable[Sequence[str]]) -> list[str]:
    """The sections that have any lines, with an empty line between them."""
    lines = [line for section in sections if section for line in ("", *section)]
    return [printable(line, 2000) for line in lines[1:]]
