"""A report as lines for a terminal."""

from __future__ import annotations

from gpuvitals.ui.formatters import Json
from gpuvitals.ui.losses import headline, named_losses
from gpuvitals.ui.report import content
from gpuvitals.ui.tables import aligned, paragraphs
from gpuvitals.ui.why import MAX_ROWS, diagnosis, state_and_cause


def report_lines(report: Json, all_ranks: bool = False) -> list[str]:
    state = state_and_cause(report["verdict"])
    ranks = content.rank_table(report, None if all_ranks else MAX_ROWS)
    others = content.tables(report, with_losses=not named_losses(report))
    tables = (content.timeline_table(report), *others, ranks)
    return paragraphs(
        [
            [
                headline(report),
                f"{'SIMULATED ' * report['simulated']}job {report['job_id']}: {state}",
            ],
            *diagnosis(report),
            aligned(content.facts(report)),
            *map(table_lines, tables),
        ]
    )


def table_lines(table: content.Table) -> list[str]:
    headings = [heading.upper() for heading in table.headings]
    return [table.title, *(f"  {line}" for line in aligned([headings, *table.rows]))]
