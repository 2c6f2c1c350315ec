"""Which pages make up which job."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from gpuvitals.jobs.pages.registry import FileId
from gpuvitals.jobs.pages.watched import Moment, WatchedPage
from gpuvitals.probe.formats.layout import Header

RENDEZVOUS_TIMEOUT = 5.0  # Seconds after which a rank that has met nobody is shown alone.


class Grouping(NamedTuple):
    jobs: dict[str, list[FileId]]  # By job id, in order of rank.
    conflicts: dict[FileId, str]  # Pages that claim a place which is not theirs, and why.


def group_into_jobs(pages: Mapping[FileId, WatchedPage], now: Moment) -> Grouping:
    """`pages` are in the order in which they were found, and the first claim to a job id holds."""
    claims: dict[str, list[FileId]] = {}
    for file, page in pages.items():
        if job_id := _job_id(page, now):
            claims.setdefault(job_id, []).append(file)
    conflicts: dict[FileId, str] = {}
    jobs = {job_id: _members(claims[job_id], pages, conflicts) for job_id in sorted(claims)}
    return Grouping(jobs, conflicts)


def _job_id(page: WatchedPage, now: Moment) -> str:
    text = page.contents.text
    age = now.age_of(page.contents.header[Header.STARTED_AT])
    if text.membership.job_id or (page.ended_at is None and age < RENDEZVOUS_TIMEOUT):
        return text.membership.job_id
    return f"process-{text.identity.pid}-{text.identity.start_ticks}"


def _members(
    files: list[FileId], pages: Mapping[FileId, WatchedPage], conflicts: dict[FileId, str]
) -> list[FileId]:
    """One page for each rank of the latest attempt."""
    running = [file for file in files if pages[file].ended_at is None]
    uid = pages[(running or files)[0]].uid
    for file in running:
        if pages[file].uid != uid:
            conflicts[file] = "its job belongs to another user"
    own = [file for file in files if pages[file].uid == uid]
    attempt = max(pages[file].contents.text.membership.attempt for file in own)
    by_rank: dict[int, FileId] = {}
    for file in sorted(own, key=lambda file: _precedence(pages[file])):
        text = pages[file].contents.text
        if text.membership.attempt == attempt:
            holder = by_rank.setdefault(text.identity.rank, file)
            if holder != file and pages[file].ended_at is None:
                conflicts[file] = f"another process is rank {text.identity.rank} of its job"
    return [by_rank[rank] for rank in sorted(by_rank)]


def _precedence(page: WatchedPage) -> float:
    """Running pages in the order found, then the most recently ended."""
    return -float("inf") if page.ended_at is None else -page.ended_at
