"""Shows the screens: live on a terminal, or once as plain text."""

from __future__ import annotations

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text

from gpuvitals.http.client import FetchError
from gpuvitals.ui.formatters import Json
from gpuvitals.ui.terminal import gpus, jobs, plain, screens
from gpuvitals.ui.terminal.canvas import Canvas
from gpuvitals.ui.terminal.keyboard import Keyboard
from gpuvitals.ui.terminal.source import Latest, Source

_PLAIN_WIDTH = 200
_IDLE_REDRAW_SECONDS = 1.5  # Just over the poll, which normally causes the redraw.


class Display:
    """What the keys have chosen, and the lines that follow from it."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._trends: gpus.Trends = {}
        self._trends_at: float | None = None
        self._showing_details = False
        self._scroll = 0
        self._job_id: str | None = None  # None follows the most urgent job.
        self._job_ids: list[str] = []

    def press(self, key: str) -> None:
        rows = max(1, self._console.height - 3)
        self._scroll += {"up": -1, "down": 1, "page up": -rows, "page down": rows}.get(key, 0)
        if key == "d":
            self._showing_details, self._scroll = not self._showing_details, 0
        elif key == "tab" and self._job_ids:
            self._job_id = self._job_ids[(self._job_position() + 1) % len(self._job_ids)]

    def lines(self, latest: Latest) -> list[Text]:
        """Exactly one for each line of the terminal, none wider than it."""
        width, height = self._console.size
        canvas, room = Canvas(self._console, width), max(0, height - 2)
        with _expecting_a_snapshot(latest):
            body = self._body(canvas, latest, room)[:room]
            top = screens.masthead(canvas, latest)
        if latest.stale:
            body = [Text(line.plain, "dim") for line in body]
        body += [Text()] * (room - len(body))
        lines = [*top, *body, self._footer(canvas, latest)]
        return [canvas.cut(line, width) for line in lines[:height]]

    def _body(self, canvas: Canvas, latest: Latest, room: int) -> list[Text]:
        snapshot = latest.snapshot
        if latest.changed_at != self._trends_at:
            self._trends = gpus.record_trends(self._trends, snapshot)
            self._trends_at = latest.changed_at
        ordered = jobs.by_urgency(snapshot["jobs"])
        self._job_ids = [job["job_id"] for job in ordered]
        if not self._showing_details:
            job: Json | None = ordered[self._job_position()] if ordered else None
            return screens.overview(canvas, snapshot, self._trends, job, room)
        lines = screens.details(canvas, snapshot, self._trends)
        self._scroll = max(0, min(self._scroll, len(lines) - room))
        return lines[self._scroll :]

    def _job_position(self) -> int:
        return self._job_ids.index(self._job_id) if self._job_id in self._job_ids else 0

    def _footer(self, canvas: Canvas, latest: Latest) -> Text:
        keys = {"q": "quit", "d": "overview" if self._showing_details else "details"}
        if self._showing_details:
            keys[canvas.glyphs("↑↓", "j/k")] = "scroll"
        elif len(self._job_ids) > 1:
            keys["Tab"] = f"job {self._job_position() + 1} of {len(self._job_ids)}"
        left = Text("  ").join(
            Text.assemble((key, "bold"), (f" {action}", "dim")) for key, action in keys.items()
        )
        origin = canvas.cut(Text(latest.origin, "dim"), canvas.width - left.cell_len - 2)
        return canvas.between(left, origin)


def watch(source: Source, console: Console) -> None:
    """Until q. The terminal is put back however this ends."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    display = Display(console)
    with Keyboard() as keyboard:
        source.follow(keyboard.wake)
        while _show_until_leaving(display, source, console, keyboard) == "suspend":
            keyboard.suspend()


def _show_until_leaving(
    display: Display, source: Source, console: Console, keyboard: Keyboard
) -> str:
    with console.screen() as terminal:
        while True:
            frame = Text("\n", no_wrap=True, overflow="crop").join(display.lines(source.latest))
            terminal.update(frame)
            for key in keyboard.wait(_IDLE_REDRAW_SECONDS):
                if key in ("q", "suspend"):
                    return key
                display.press(key)


def plain_text(latest: Latest) -> str:
    canvas = Canvas(Console(), _PLAIN_WIDTH, plain=True)
    with _expecting_a_snapshot(latest):
        lines = [*screens.masthead(canvas, latest), *plain.report(canvas, latest.snapshot)]
    return "\n".join(line.plain.rstrip() for line in lines)


@contextmanager
def _expecting_a_snapshot(latest: Latest) -> Iterator[None]:
    """The answer comes over the network, so any key may be missing or of the wrong type."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        problem = f"the snapshot of {latest.origin} is not as expected ({error!r})"
        raise FetchError("garbage", problem) from error
