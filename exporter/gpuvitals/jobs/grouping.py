"""Which pages make up which job."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from gpuvitals.jobs.pages.registry import FileId
from gpuvitals.jobs.pages.watched import Moment, WatchedPage
from gpuvitals.probe.formats.layout import UNKNOWN, Header

RENDEZVOUS_TIMEOUT = 5.0  # Seconds after which a rank that has met nobody is shown alone.
# A joining rank that finds no store has a guessed job id, which changes when rank 0 comes. So it is
# shown only after this many seconds.
STORE_TIMEOUT = 30.0


Claim = tuple[str, int]  # The job id that pages give, and their owner's uid.


class Grouping(NamedTuple):
    jobs: dict[str, list[FileId]]  # By job id, in order of rank.
    conflicts: dict[FileId, str]  # Pages that claim a place which is not theirs, and why.
    names: dict[Claim, str]  # The id under which each claim is shown.


def group_into_jobs(
    pages: Mapping[FileId, WatchedPage],
    now: Moment,
    hang_after: float | None,
    earlier_names: Mapping[Claim, str],
) -> Grouping:
    """`pages` are in the order in which they were found. Two users' pages are never one job."""
    claims: dict[Claim, list[FileId]] = {}
    for file, page in pages.items():
        if job_id := _job_id(page, now):
            claims.setdefault((job_id, page.uid), []).append(file)
    claims = {
        claim: files
        for claim, files in claims.items()
        if any(_shows_a_job(pages[file], now, hang_after) for file in files)
    }
    names = _names(claims, pages, earlier_names)
    conflicts: dict[FileId, str] = {}
    jobs = {}
    for claim in sorted(claims, key=names.__getitem__):
        if names[claim] != claim[0]:
            why = f"another user has its job id, so it is shown as {names[claim]}"
            conflicts.update(dict.fromkeys(claims[claim], why))
        jobs[names[claim]] = _members(_without_bystanders(claims[claim], pages), pages, conflicts)
    return Grouping(jobs, conflicts, names)


def _names(
    claims: Mapping[Claim, list[FileId]],
    pages: Mapping[FileId, WatchedPage],
    earlier: Mapping[Claim, str],
) -> dict[Claim, str]:
    """A job keeps its name. Of new ones with one id, that with the oldest process gets the id."""
    names = {claim: earlier[claim] for claim in claims if claim in earlier}
    taken = set(names.values())

    def started(claim: Claim) -> float:
        return min(pages[file].start_ticks or math.inf for file in claims[claim])

    for claim in sorted((claim for claim in claims if claim not in names), key=started):
        name, uid = claim
        while name in taken:
            name += f"@{uid}"
        names[claim] = name
        taken.add(name)
    return names


def _job_id(page: WatchedPage, now: Moment) -> str:
    text = page.contents.text
    if _is_early(page):
        return "" if _is_candidate(page) and page.life == "finished" else text.membership.job_id
    age = now.age_of(max(page.contents.header[Header.STARTED_AT], text.identity.session_at))
    if text.membership.job_id or (page.ended_at is None and age < RENDEZVOUS_TIMEOUT):
        return text.membership.job_id
    return f"process-{text.identity.pid}-{text.identity.start_ticks}"


def _is_early(page: WatchedPage) -> bool:
    """Whether the process has neither joined a group nor done any work."""
    return page.contents.text.identity.session_at == UNKNOWN


def _is_candidate(page: WatchedPage) -> bool:
    """Whether it has only imported torch, and so may be no rank at all."""
    return _is_early(page) and page.contents.text.identity.joined == "no"


def _shows_a_job(page: WatchedPage, now: Moment, hang_after: float | None) -> bool:
    """A candidate alone is a job only where the store says that other ranks wait for it."""
    text = page.contents.text
    if not _is_early(page) or text.membership.roster:
        return True
    patience = min(STORE_TIMEOUT, text.identity.hang_after or hang_after or STORE_TIMEOUT)
    has_waited = now.age_of(page.contents.header[Header.PROGRESS_AT]) >= patience
    return not _is_candidate(page) and (has_waited or page.ended_at is not None)


def _without_bystanders(files: list[FileId], pages: Mapping[FileId, WatchedPage]) -> list[FileId]:
    """A candidate stands for its rank only if no real one does, and no older candidate."""

    def place(file: FileId) -> tuple[int, int]:
        text = pages[file].contents.text
        return text.membership.attempt, text.identity.rank

    kept = [file for file in files if not _is_candidate(pages[file])]
    taken = set(map(place, kept))
    candidates = [file for file in files if _is_candidate(pages[file])]
    for file in sorted(
        candidates,
        key=lambda file: (
            pages[file].ended_at is not None,
            pages[file].contents.text.identity.start_ticks,
        ),
    ):
        if place(file) not in taken:
            taken.add(place(file))
            kept.append(file)
    return kept


def _members(
    files: list[FileId], pages: Mapping[FileId, WatchedPage], conflicts: dict[FileId, str]
) -> list[FileId]:
    """One page for each rank of the latest attempt."""
    attempt = max(pages[file].contents.text.membership.attempt for file in files)
    by_rank: dict[int, FileId] = {}
    for file in sorted(files, key=lambda file: _precedence(pages[file])):
        text = pages[file].contents.text
        if text.membership.attempt == attempt:
            holder = by_rank.setdefault(text.identity.rank, file)
            if holder != file and pages[file].ended_at is None:
                conflicts[file] = f"another process is rank {text.identity.rank} of its job"
    return [by_rank[rank] for rank in sorted(by_rank)]


def _precedence(page: WatchedPage) -> float:
    """Running pages in the order found, then the most recently ended."""
    return -float("inf") if page.ended_at is None else -page.ended_at
