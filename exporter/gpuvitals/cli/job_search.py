"""Where `why`, `jobs` and `report` find jobs: an exporter or Prometheus, and the state folder."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable
from concurrent.futures import TimeoutError as FutureTimeoutError
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

from msgspec import MsgspecError, convert

from gpuvitals.cli import values
from gpuvitals.cli.flags import add_flags, settings_from
from gpuvitals.cli.remote import Remote, add_remote_arguments
from gpuvitals.http.client import FetchError
from gpuvitals.http.prometheus import Prometheus
from gpuvitals.json_api.records import as_dict
from gpuvitals.json_api.report_records import REPORT_VERSION, ListedJobJson, ReportJson
from gpuvitals.reports.archive import Archive, merged
from gpuvitals.reports.matching import matching, newest_attempt
from gpuvitals.reports.timeline import END_STATES
from gpuvitals.ui.formatters import Json
from gpuvitals.ui.job_list import by_priority, naming
from gpuvitals.util.background import in_background
from gpuvitals.util.errors import UsageError
from gpuvitals.util.text import printable

T = TypeVar("T")
Get = Callable[..., Any]  # Takes a path, and the options of the HTTP client.

_JOB_HELP = "A job id or a part of one, an id as squeue prints it, or a job's name."
_JOB_TIMEOUT = 30.0  # The exporter gives the other nodes 20 s.
_FOLDER_TIMEOUT = 10.0
_MAX_BYTES = 256 << 20
_MAX_EXPORTERS = 64
_EVERY = 10_000
# A shared folder has a file for each node of a job, where an exporter sends whole jobs.
_LATEST_SENT, _LATEST_READ = 100, 2000
_MAX_TRIES = 3
_MAX_SKIPPED = 10
_NO_EXPORTER = ("refused", "unreachable", "timeout")
_GARBAGE = (MsgspecError, TypeError, LookupError, AttributeError, ValueError, OverflowError)


class NotFoundError(Exception):
    """There is nothing to show. The message says why."""


def add_search_arguments(parser: argparse.ArgumentParser) -> None:
    add_remote_arguments(parser)
    parser.add_argument(
        "--prometheus",
        metavar="URL",
        default=os.environ.get("GPUVITALS_PROMETHEUS") or None,
        help="Find jobs across the cluster through this Prometheus. Also GPUVITALS_PROMETHEUS.",
    )
    parser.add_argument(
        "--prometheus.range",
        dest="prometheus_range",
        metavar="DURATION",
        default="24h",
        help="How far back to look for ended jobs in Prometheus. Default: 24h.",
    )
    add_flags(parser, ["state-dir", "peers.allow"])


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    """For the commands that show one job."""
    parser.add_argument(
        "--all-ranks", action="store_true", help="List every rank, however large the job."
    )
    parser.add_argument(
        "job",
        nargs="?",
        metavar="JOB",
        help=f"{_JOB_HELP} Default: the running job in the worst state, or else the latest to end.",
    )


def answer(args: argparse.Namespace, show: Callable[[JobSearch, argparse.Namespace], None]) -> int:
    """Runs a command's body, and turns what can go wrong into one line and an exit status."""
    search = JobSearch(args)
    try:
        show(search, args)
        return 0
    except (FetchError, NotFoundError) as error:
        note(str(error))
    except _GARBAGE:
        note(f"the answer of {search.url} is not that of gpuvitals")
    return 1


def note(line: str) -> None:
    print(f"gpuvitals: {printable(line, 1000)}", file=sys.stderr)


class JobSearch:
    def __init__(self, args: argparse.Namespace) -> None:
        settings = settings_from(args)
        self._remote = Remote(args, settings.peers_allow)
        self._archive = Archive(settings.state_dir)
        self._folder_was_given = getattr(args, "state-dir") is not None
        self._prometheus = None
        if args.prometheus and not self._remote.given_by_user:
            self._prometheus = Prometheus(args.prometheus, self._remote.client)
        try:
            self._range = values.duration("1s", "52w")(args.prometheus_range)
        except ValueError as error:
            raise UsageError(f"--prometheus.range: {error}") from None
        self.url = self._prometheus.url if self._prometheus else self._remote.url
        self.place = "in the cluster" if self._prometheus else "on this node"
        self._exporters: dict[str, list[str]] = {}  # By job id, as Prometheus names them.
        self._absence: FetchError | None = None  # Why the exporter gave no answer.
        self._live: list[ListedJobJson] | None = None
        self._said: set[str] = set()

    def live(self) -> list[ListedJobJson]:
        """The jobs that the exporter has now, or all that Prometheus knows."""
        if self._live is None:
            self._live = []
            if self._prometheus:
                for job, exporters in self._prometheus.jobs(self._range):
                    self._exporters[job.job_id] = exporters
                    self._live.append(job)
            elif snapshot := self._ask_exporter("/json"):
                more = {"simulated": snapshot.get("simulated", False)}
                for job in snapshot["jobs"]:
                    owner = job["ranks"][0]["owner"]
                    self._live.append(convert(job | more | {"owner": owner}, ListedJobJson))
        return self._live

    def jobs(self, wanted: str | None = None, every: bool = False) -> list[ListedJobJson]:
        """The live jobs and the latest reports. All are searched for one that is wanted."""
        limit, newest = (_EVERY, None) if every or wanted else (_LATEST_SENT, _LATEST_READ)
        live = self.live()
        reported: list[ListedJobJson] = []
        if not (self._prometheus or self._absence):
            query = urlencode({"limit": limit, **({"job": wanted} if wanted else {})})
            try:
                listing = self._remote.get(f"/reports?{query}")
            except FetchError as error:
                if error.status != 404:  # An older exporter keeps none.
                    self._say_once([f"the exporter's reports are left out: {error}"])
            else:
                reported = convert(listing["jobs"], list[ListedJobJson])
                self._say_once(listing["skipped"])
        # This machine's folder says nothing about what another machine has been running.
        if wanted or self._folder_was_given or self._absence or not self._remote.given_by_user:
            reported += self._from_folder(lambda: self._archive.jobs(newest)) or ()
        found: dict[str, ListedJobJson] = {}
        for job in (*reported, *live):
            if job.job_id not in found or _knows_more(job, found[job.job_id]):
                found[job.job_id] = job
        return list(found.values())

    def choose(self, wanted: str | None) -> ListedJobJson:
        """With nothing wanted, the running job in the worst state, or else the latest to end."""
        if wanted == "":
            raise UsageError("JOB is empty")
        is_enough = wanted is None and any(job.running for job in self.live())
        jobs = self.live() if is_enough else self.jobs(wanted) or self.jobs()
        if not jobs:
            raise NotFoundError(self.why_empty())
        if wanted is None:
            return by_priority(jobs)[0]
        matches = matching(jobs, wanted)
        if (job := newest_attempt(matches, wanted)) is None:
            problem = "several jobs match" if matches else "no job matches"
            raise UsageError(f"{problem} {printable(wanted)!r}; try: {naming(matches or jobs)}")
        if len(matches) > 1:
            note(f"this is the newest; also: {naming([m for m in matches if m is not job])}")
        return job

    def why_empty(self) -> str:
        if self._absence:
            hint = "start one with `gpuvitals run`, or give --url"
            return f"{self._absence}, and {self._archive.folder.path} has no report: {hint}"
        return f"{self.url} sees no job: start one with `gpuvitals run -- COMMAND`"

    def current(self, job: ListedJobJson) -> Json:
        """The job as its exporter has it now, or else its report."""
        live, failure = None, None
        if self._prometheus and not job.running:  # Its nodes may be gone, and slow to say so.
            with suppress(NotFoundError):
                return self.report(job)
        if any(each.job_id == job.job_id for each in self.live()):
            for get in self._getters(job)[:_MAX_TRIES]:
                try:
                    live = get(f"/jobs/{quote(job.job_id, safe='')}", timeout=_JOB_TIMEOUT)
                    break
                except FetchError as error:
                    failure = failure or error
        if live and live["running"]:
            return dict(live)
        try:
            report = self.report(job)
        except NotFoundError:
            if live:
                return dict(live)
            if failure and failure.status != 404:
                raise failure from None
            raise
        if live is None:
            return report
        # An exporter that started after the job's end knows less than the report does.
        has_ended = report["verdict"]["state"] in END_STATES
        return dict(live) | {key: report[key] for key in ("timeline", "verdict")[: 1 + has_ended]}

    def report(self, job: ListedJobJson) -> Json:
        """The reports of every node that can be had, as one."""
        path = f"/reports/{quote(job.job_id, safe='')}"
        asked = [in_background(partial(get, path)) for get in self._getters(job)]
        own = self._from_folder(lambda: self._archive.report(job.job_id, job.uid))
        parts, failure = [own] if own else [], ""
        for future in asked:
            try:
                sent = future.result()
            except FetchError as error:
                failure = failure or (f" ({error})" if error.status != 404 else "")
                continue
            if sent["report_version"] > REPORT_VERSION:
                note(f"skipping a report of {job.job_id}: it needs a newer gpuvitals")
            else:
                parts.append(convert(sent, ReportJson))
        if not parts:
            where = f"{self._archive.folder.path} or with an exporter{failure}"
            raise NotFoundError(f"no report of {job.job_id} ({job.verdict.state}) in {where}")
        return as_dict(merged([part for part in parts if part.uid == parts[0].uid]))

    def _getters(self, job: ListedJobJson) -> list[Get]:
        client = self._remote.client
        options: dict[str, Any]
        if self._prometheus:
            # Jobs can name scrape targets, so these are trusted no more than peers.
            options = {"allow_loopback": self._prometheus.is_local, "max_bytes": _MAX_BYTES}
            addresses = self._exporters.get(job.job_id, [])[:_MAX_EXPORTERS]
            return [partial(client.get_from_peer, address, **options) for address in addresses]
        options = {"given_by_user": self._remote.given_by_user, "max_bytes": _MAX_BYTES}
        return [] if self._absence else [partial(client.get, self._remote.url, **options)]

    def _ask_exporter(self, path: str) -> Any:
        try:
            return self._remote.get(path)
        except FetchError as error:
            if self._remote.given_by_user and error.kind not in _NO_EXPORTER:
                raise
            self._absence = error
            return None

    def note_absence(self) -> None:
        """Says that an exporter which should have answered did not."""
        if self._absence and (self._remote.given_by_user or self._absence.kind != "refused"):
            note(f"{self._absence}, so this comes from {self._archive.folder.path}")

    def _from_folder(self, read: Callable[[], T]) -> T | None:
        path = self._archive.folder.path
        try:
            return in_background(read).result(_FOLDER_TIMEOUT)
        except FutureTimeoutError:
            self._say_once([f"{path} did not answer within {_FOLDER_TIMEOUT:g} s"])
        except OSError as error:
            self._say_once([f"cannot read {path}: {error.strerror}"])
        finally:
            self._say_once(self._archive.skipped)
        return None

    def _say_once(self, lines: list[str]) -> None:
        new = [line for line in lines if line not in self._said]
        self._said.update(new)
        for line in new[:_MAX_SKIPPED]:
            note(line)
        if len(new) > _MAX_SKIPPED:
            note(f"skipping {len(new) - _MAX_SKIPPED} more reports")


def _knows_more(job: ListedJobJson, other: ListedJobJson) -> bool:
    """What runs now beats any report, and a report of the end beats what is left in the metrics."""

    def rank(job: ListedJobJson) -> tuple[bool, bool, int]:
        is_live = job.updated_at_unix_ms is None
        return job.running and is_live, job.verdict.state in END_STATES, job.updated_at_unix_ms or 0

    return rank(job) > rank(other)
