"""A report as one HTML file, with no script and nothing to fetch."""

from __future__ import annotations

from typing import NamedTuple

import jinja2

from gpuvitals import __version__
from gpuvitals.jobs.verdicts.wording import rank_list
from gpuvitals.reports.timeline import END_STATES
from gpuvitals.ui.formatters import LEVELS, Json, frame, sentence
from gpuvitals.ui.losses import headline
from gpuvitals.ui.report import comparison, content
from gpuvitals.ui.times import moment, span
from gpuvitals.util.text import printable

_TICKS = 4


class Period(NamedTuple):
    start: str
    length: str
    state: str
    summary: str
    verdict: Json
    left: float  # Both are percentages of the chart's width.
    width: float


def report_page(report: Json, baseline: Json | None = None) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gpuvitals.ui.report", "."),
        autoescape=True,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        frame=frame, ranks=rank_list, sentence=sentence, level=lambda s: LEVELS.get(s, "unknown")
    )
    timeline, fault = content.timeline_table(report), content.last_fault(report)
    start = report["started_at_unix_ms"]
    whole = max([content.wall_seconds(report) * 1e3, 1, *_offsets(report)])
    return environment.get_template("page.html").render(
        report=report,
        version=__version__,
        headline=headline(report),
        fault=fault,
        fault_line=fault and content.last_fault_line(fault),
        facts=content.facts(report),
        timeline_title=timeline.title,
        periods=[
            _period(row, period, start, whole)
            for row, period in zip(timeline.rows, report["timeline"], strict=True)
        ],
        ticks=[
            moment(start, "%H:%M:%S"),
            *(f"+{span(whole / 1e3 * n / _TICKS)}" for n in range(1, _TICKS + 1)),
        ],
        tables=[*content.tables(report), content.rank_table(report)],
        conclusion=baseline and comparison.conclusion(report, baseline),
        comparison=baseline and comparison.comparison_table(report, baseline),
    )


def _shown(value: object) -> object:
    """Escaping leaves control and direction codes in. What a macro made is already clean."""
    return printable(value, 2000) if type(value) is str else value


def _offsets(report: Json) -> list[int]:
    return [period["until_unix_ms"] - report["started_at_unix_ms"] for period in report["timeline"]]


def _period(row: tuple[str, ...], period: Json, start_ms: int, whole_ms: float) -> Period:
    left = max(period["from_unix_ms"] - start_ms, 0) / whole_ms * 100
    is_end = period["verdict"]["state"] in END_STATES
    width = 0.0 if is_end else content.seconds_of(period) * 1e3 / whole_ms * 100
    start, length, state, summary = row
    return Period(start, length, state, summary, period["verdict"], round(left, 3), round(width, 3))
