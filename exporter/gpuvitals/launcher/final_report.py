"""Leaves the user a finished report of each job that `run` started, whoever watched the job.

The exporter of `run` has written it already. A standalone exporter keeps its own folder, so its
report is copied. With no exporter at all, the report is made from what the pages hold at the end.
"""

from __future__ import annotations

import time
from concurrent.futures import wait
from contextlib import suppress
from urllib.parse import quote

from msgspec import MsgspecError, convert

from gpuvitals.jobs.model import Job
from gpuvitals.json_api.records import as_dict
from gpuvitals.json_api.report_records import REPORT_VERSION, ReportJson
from gpuvitals.launcher.closing import local_exporter
from gpuvitals.launcher.embedded import is_free
from gpuvitals.reports.budget import Budget, Limits
from gpuvitals.reports.folder import ReportFolder, UnusableReportError
from gpuvitals.reports.history import JobHistory, bounded
from gpuvitals.reports.recorder import longest_gap, report_name
from gpuvitals.reports.timeline import END_STATES
from gpuvitals.settings import Settings
from gpuvitals.ui.summary import KeptReport
from gpuvitals.util.background import in_background

FOLDER_TIMEOUT = 3.0
_EXPORTER_TIMEOUT = 2.0


def keep_reports(jobs: list[Job], settings: Settings) -> dict[str, KeptReport]:
    """Returns in bounded time, whatever the folder does."""
    folder = ReportFolder(settings.state_dir)
    theirs = _from_the_exporter(jobs, settings)
    kept = {
        job.job_id: KeptReport(
            as_dict(_finished(job, theirs.get(job.job_id), settings)),
            problem=f"{folder.path} did not answer",
        )
        for job in jobs
    }

    def write_all() -> None:
        has_written = False
        for job in jobs:
            name, known = report_name(job), kept[job.job_id]
            try:
                own = None
                with suppress(FileNotFoundError, UnusableReportError):
                    own = folder.read(name, ReportJson)
                earlier = max(
                    filter(None, (own, theirs.get(job.job_id))), key=_progress, default=None
                )
                report = _finished(job, earlier, settings)
                if report is not own:
                    folder.write(name, bounded(report))
                    has_written = True
                kept[job.job_id] = KeptReport(as_dict(report), folder.path_of(name))
            except OSError as error:
                kept[job.job_id] = known._replace(problem=f"{folder.path}: {error.strerror}")
        if has_written:
            Budget(folder, Limits()).enforce(time.time())

    wait([in_background(write_all)], FOLDER_TIMEOUT)
    return dict(kept)


def _progress(report: ReportJson) -> tuple[int, bool, int]:
    return report.attempt, not report.running, report.updated_at_unix_ms


def _finished(job: Job, earlier: ReportJson | None, settings: Settings) -> ReportJson:
    history = JobHistory(job, earlier, longest_gap(settings))
    history.note(job, (), time.time())
    return history.report()


def _from_the_exporter(jobs: list[Job], settings: Settings) -> dict[str, ReportJson]:
    """Gives the exporter a moment to see each job's end, since it knows what came before."""
    found: dict[str, ReportJson] = {}
    with suppress(OSError):
        if is_free(settings.listen_addresses[0]):
            return found
    from gpuvitals.http.client import Client, FetchError

    client = Client(settings.client_config_file, settings.peers_allow)
    deadline = time.monotonic() + _EXPORTER_TIMEOUT
    for job in reversed(jobs):
        path = f"/reports/{quote(job.job_id, safe='')}"
        with suppress(FetchError, MsgspecError):  # It is an older one, or has no such report.
            while (left := deadline - time.monotonic()) > 0:
                address = local_exporter(settings)
                sent = client.get_from_peer(address, path, allow_loopback=True, timeout=left)
                report = convert(sent, ReportJson)
                if (report.report_version, report.uid) != (REPORT_VERSION, job.ranks[0].uid):
                    break
                found[job.job_id] = report
                has_ended = not report.running and report.verdict.state in END_STATES
                if has_ended or job.ended_at is None:
                    break
                time.sleep(0.1)
    return found
