"""`gpuvitals jobs`: running and ended jobs, worst first."""

from __future__ import annotations

import argparse

from msgspec import json

from gpuvitals.cli.job_search import JobSearch, add_search_arguments, answer, note
from gpuvitals.ui.job_list import by_priority, job_table, worst_first

LATEST_ENDED = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_search_arguments(parser)
    parser.add_argument("--json", action="store_true", help="Print the list as JSON.")
    parser.add_argument(
        "--all",
        action="store_true",
        help=f"List every ended job, and not only the latest {LATEST_ENDED}.",
    )


def run(args: argparse.Namespace) -> int:
    return answer(args, _show)


def _show(search: JobSearch, args: argparse.Namespace) -> None:
    found = search.jobs(every=args.all)
    running = sum(job.running for job in found)
    jobs = worst_first(found if args.all else by_priority(found)[: running + LATEST_ENDED])
    if args.json:
        print(json.encode(jobs).decode())
    elif jobs:
        print("\n".join(job_table(jobs)))
    if jobs:
        search.note_absence()
    else:
        note(search.why_empty())
    if len(jobs) < len(found):
        note("older jobs are not listed: see --all")
