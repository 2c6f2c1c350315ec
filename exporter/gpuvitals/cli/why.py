"""Say which rank of a training job is slow or stuck, and why."""

from __future__ import annotations

import argparse
import json
import sys
from urllib.parse import quote

from gpuvitals.cli.remote import Remote, add_remote_arguments
from gpuvitals.http.client import FetchError
from gpuvitals.ui.formatters import Json, urgency
from gpuvitals.ui.why import explain
from gpuvitals.util.errors import UsageError
from gpuvitals.util.text import printable

_TIMEOUT = 30.0  # The exporter gives the other nodes 20 s.
_MAX_BYTES = 256 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_remote_arguments(parser)
    parser.add_argument("--json", action="store_true", help="Print the job as JSON.")
    parser.add_argument(
        "--all-ranks", action="store_true", help="List every rank, however large the job."
    )
    parser.add_argument(
        "job",
        nargs="?",
        metavar="JOB",
        help="A job id, or a part of one such as the Slurm id. "
        "Default: the running job in the worst state, or else the latest to end.",
    )


def run(args: argparse.Namespace) -> int:
    remote = Remote(args)
    try:
        return _show(remote, args)
    except FetchError as error:
        hint = ": start one with `gpuvitals run`, or give --url" * (error.kind == "refused")
        return _fail(f"{error}{hint}")
    except (TypeError, LookupError, AttributeError, ValueError, OverflowError):
        return _fail(f"the answer of {remote.url} is not that of gpuvitals")


def _show(remote: Remote, args: argparse.Namespace) -> int:
    jobs = remote.get("/json")["jobs"]
    if not jobs:
        return _fail(f"{remote.url} sees no job: start one with `gpuvitals run -- COMMAND`")
    job_id = _choose(jobs, args.job)
    job = remote.client.get(
        remote.url,
        f"/jobs/{quote(job_id, safe='')}",
        given_by_user=remote.given_by_user,
        timeout=_TIMEOUT,
        max_bytes=_MAX_BYTES,
    )
    print(json.dumps(job, indent=2) if args.json else "\n".join(explain(job, args.all_ranks)))
    if args.job is None and len(jobs) > 1:
        others = [other for other in jobs if other["job_id"] != job_id]
        print(f"\nalso on this node: {_listing(others)}", file=sys.stderr)
    return 0


def _choose(jobs: list[Json], wanted: str | None) -> str:
    if wanted is None:
        return str(min(jobs, key=_priority)["job_id"])
    matches = [job for job in jobs if job["job_id"] == wanted] or [
        job for job in jobs if wanted in job["job_id"]
    ]
    if len(matches) != 1:
        problem = "several jobs match" if matches else "no job matches"
        raise UsageError(f"{problem} {printable(wanted)!r}; try: {_listing(matches or jobs)}")
    return str(matches[0]["job_id"])


def _priority(job: Json) -> tuple[bool, float, float]:
    if not job["running"]:
        return True, -job["ended_at_unix_ms"], 0
    return False, urgency(job), -job["started_at_unix_ms"]


def _listing(jobs: list[Json]) -> str:
    return printable(
        ", ".join(f"{job['job_id']} ({job['verdict']['state']})" for job in jobs), 1000
    )


def _fail(message: str) -> int:
    print(f"gpuvitals: {message}", file=sys.stderr)
    return 1
