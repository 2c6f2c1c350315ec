"""`gpuvitals report`: the account of one job, or of two side by side."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from gpuvitals.cli.job_search import (
    JobSearch,
    add_job_arguments,
    add_search_arguments,
    answer,
    note,
)
from gpuvitals.ui.report.comparison import comparison_json, comparison_lines
from gpuvitals.ui.report.text import report_lines
from gpuvitals.util.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_search_arguments(parser)
    parser.add_argument("--json", action="store_true", help="Print the report as JSON.")
    parser.add_argument("--html", metavar="FILE", help="Write it as one page that needs no other.")
    parser.add_argument(
        "--compare", metavar="JOB", help="An earlier job, to show how JOB differs from it."
    )
    add_job_arguments(parser)


def run(args: argparse.Namespace) -> int:
    return answer(args, _show)


def _show(search: JobSearch, args: argparse.Namespace) -> None:
    report = search.report(search.choose(args.job))
    baseline = None if args.compare is None else search.report(search.choose(args.compare))
    if baseline and baseline["job_id"] == report["job_id"]:
        raise UsageError(f"both jobs are {report['job_id']}; name the other by its whole id")
    search.note_absence()
    if args.html is not None:
        from gpuvitals.ui.report.html import report_page  # It imports Jinja.

        try:
            Path(args.html).write_text(report_page(report, baseline), encoding="utf-8")
        except OSError as error:
            raise UsageError(f"--html: cannot write {args.html!r}: {error.strerror}") from None
        note(f"wrote {args.html}")
    if args.json:
        print(json.dumps(comparison_json(report, baseline) if baseline else report, indent=2))
    elif args.html is None and baseline:
        print("\n".join(comparison_lines(report, baseline)))
    elif args.html is None:
        print("\n".join(report_lines(report, args.all_ranks)))
