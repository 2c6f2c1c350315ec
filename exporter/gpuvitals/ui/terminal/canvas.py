"""Lines of styled text for one width. Text is never parsed as markup."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from rich.console import Console
from rich.text import Text

COLOURS = {"ok": "green", "warning": "yellow", "critical": "red", "unknown": "default"}

Cell = str | Text | Callable[[int], Text]  # The last is a drawing, given its width.
_MIN_DRAWING = 6


class Column(NamedTuple):
    title: str | Text
    align: Literal["left", "right"] = "right"
    optional: int = 0  # When space is short, the column with the highest number goes first.
    at_least: int | None = None  # Longer text may be cut to this.
    at_most: int = 0  # Set for a drawing, which takes spare width up to this.


@dataclass(frozen=True)
class Canvas:
    """With `plain`, as for a pipe, nothing is drawn, cut, wrapped or left out."""

    console: Console
    width: int
    plain: bool = False

    def glyphs(self, unicode: str, ascii: str) -> str:
        return ascii if self.plain or not self.console.encoding.startswith("utf") else unicode

    def wrap(self, text: str | Text, limit: int | None = None) -> list[Text]:
        text = Text(text) if isinstance(text, str) else text
        if self.plain:
            return [text]
        # The rows of an indented line, or of an item in a list, begin under its first word.
        indent = min(len(text.plain) - len(text.plain.lstrip(" -")), self.width // 2)
        first, *rest = text[indent:].wrap(self.console, self.width - indent)
        lines = [text[:indent] + first, *(Text(" " * indent) + row for row in rest)]
        for line in lines:
            line.rstrip()
        if limit and len(lines) > limit:
            lines[limit - 1 :] = [self.cut(lines[limit - 1] + " " + lines[limit], self.width)]
        return lines

    def cut(self, text: Text, width: int) -> Text:
        if self.plain or text.cell_len <= width:
            return text
        text = text.copy()
        text.truncate(max(0, width - 1), overflow="crop")
        return text + self.glyphs("…", "~")

    def between(self, left: Text, right: Text, fill: str = " ") -> Text:
        """`right` at the right edge. It is `left` that gives way."""
        left = self.cut(left, self.width - right.cell_len - 1)
        gap = 2 if self.plain else self.width - left.cell_len - right.cell_len
        return Text.assemble(left, ((" " if self.plain else fill) * gap, "dim"), right)

    def table(self, columns: Sequence[Column], rows: Sequence[Sequence[Cell]]) -> list[Text]:
        """The heading, then a line for each row."""
        widths = self._widths(columns, rows)
        heading = self._line(columns, widths, [column.title for column in columns])
        heading.stylize_before("bold")
        return [heading, *(self._line(columns, widths, row) for row in rows)]

    def _widths(self, columns: Sequence[Column], rows: Sequence[Sequence[Cell]]) -> dict[int, int]:
        wanted, widths = {}, {}
        for at, column in enumerate(columns):
            if column.at_most and not self.plain:
                wanted[at], widths[at] = column.at_most, column.at_least or _MIN_DRAWING
            elif not column.at_most:
                cells = [column.title, *(row[at] for row in rows)]
                wanted[at] = max(_text(cell, 0).cell_len for cell in cells)
                widths[at] = min(wanted[at], column.at_least or wanted[at])
        if self.plain:
            return wanted

        def spare() -> int:
            return self.width - sum(widths.values()) - len(self._gap) * (len(widths) - 1)

        for at in sorted(widths, key=lambda at: -columns[at].optional):
            if columns[at].optional and spare() < 0:
                del widths[at]
        while spare() > 0 and (short := [at for at in widths if widths[at] < wanted[at]]):
            widths[min(short, key=lambda at: bool(columns[at].at_most))] += 1
        return widths

    @property
    def _gap(self) -> str:
        return "  " if self.plain or self.width >= 110 else " "

    def _line(self, columns: Sequence[Column], widths: dict[int, int], row: Sequence[Cell]) -> Text:
        cells = []
        for at, width in widths.items():
            cell = self.cut(_text(row[at], width), width).copy()
            cell.align(columns[at].align, width)
            cells.append(cell)
        return Text(self._gap).join(cells)


def _text(cell: Cell, width: int) -> Text:
    if isinstance(cell, str):
        return Text(cell)
    return cell if isinstance(cell, Text) else cell(width)


def most_pressing(lines: list[Text], pressing: Sequence[bool], room: int, noun: str) -> list[Text]:
    """A table in `room` lines: the pressing rows first, in their order, and a count of the rest."""
    heading, *rows = lines
    if len(lines) <= room:
        return lines
    kept = sorted(sorted(range(len(rows)), key=lambda at: not pressing[at])[: max(0, room - 2)])
    rest = Text(f"and {len(rows) - len(kept)} more {noun}: press d", "dim")
    return [heading, *(rows[at] for at in kept), rest]
