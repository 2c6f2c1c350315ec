"""Say which rank of a training job is slow or stuck, and why."""

from __future__ import annotations

import argparse
import json
import sys

from gpuvitals.cli.job_search import JobSearch, add_job_arguments, add_search_arguments, answer
from gpuvitals.ui.job_list import naming
from gpuvitals.ui.why import explain
from gpuvitals.util.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_search_arguments(parser)
    parser.add_argument("--json", action="store_true", help="Print the job as JSON.")
    parser.add_argument(
        "--flight-recorder",
        metavar="DIR",
        help="Judge a hang from torch's Flight Recorder dumps in this folder, with no exporter.",
    )
    add_job_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.flight_recorder is None:
        return answer(args, _show)
    if args.job is not None:
        raise UsageError("--flight-recorder takes no JOB, since the folder holds one job's dumps")
    from gpuvitals.cli import flight_recorder

    return flight_recorder.show(args.flight_recorder, args.json, args.all_ranks)


def _show(search: JobSearch, args: argparse.Namespace) -> None:
    chosen = search.choose(args.job)
    job = search.current(chosen)
    print(json.dumps(job, indent=2) if args.json else "\n".join(explain(job, args.all_ranks)))
    search.note_absence()
    others = [other for other in search.live() if other.job_id != chosen.job_id]
    if args.job is None and others:
        print(f"\nalso {search.place}: {naming(others)}", file=sys.stderr)
