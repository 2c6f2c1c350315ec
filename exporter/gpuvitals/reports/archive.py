"""Reads the reports of a folder as jobs. Where nodes share the folder, their reports are merged."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from gpuvitals.json_api.records import OMITTED
from gpuvitals.json_api.report_records import ListedJobJson, ReportJson
from gpuvitals.reports.folder import ReportFolder, name_prefix
from gpuvitals.reports.timeline import END_STATES

STALE_AFTER_MS = 90_000  # Three writes were missed.

_Part = TypeVar("_Part", ReportJson, ListedJobJson)


class Archive:
    """Its methods may block, and raise OSError. `skipped` names the files that were unusable."""

    def __init__(self, state_dir: str) -> None:
        self.folder = ReportFolder(state_dir)
        self.skipped: list[str] = []

    def jobs(
        self, newest: int | None = None, keep: Callable[[ListedJobJson], object] = bool
    ) -> list[ListedJobJson]:
        """With `newest`, only so many of the most recently written files are read."""
        names = self.folder.names()
        if newest is not None and len(names) > newest:
            names = [file.name for file in sorted(self.folder.files(names))[-newest:]]
        parts: dict[tuple[str, int | None], list[ListedJobJson]] = {}
        for _, part in self.folder.read_each(names, ListedJobJson, self.skipped):
            if keep(part):
                parts.setdefault((part.job_id, part.uid), []).append(part)
        now_ms = time.time() * 1e3
        return [_whole(each, now_ms) for each in parts.values()]

    def report(self, job_id: str, uid: int | None = None) -> ReportJson | None:
        """Of several users' jobs with this id, it is that of `uid`, or else the latest."""
        names = [name for name in self.folder.names() if name.startswith(name_prefix(job_id))]
        found = self.folder.read_each(names, ReportJson, self.skipped)
        parts = [part for _, part in found if part.job_id == job_id]
        if uid is None and parts:
            uid = max(parts, key=lambda part: part.started_at_unix_ms).uid
        parts = [part for part in parts if part.uid == uid]
        return merged(parts) if parts else None


def merged(parts: Sequence[ReportJson]) -> ReportJson:
    """One report from those of several nodes, each of which knows its own ranks best."""
    by_age = sorted(parts, key=lambda part: (not part.running, part.updated_at_unix_ms))
    latest = {(part.host, part.attempt): part for part in by_age}  # `run` keeps a copy of its own.
    parts = sorted(latest.values(), key=lambda part: -len(part.timeline))
    whole = _whole(parts, time.time() * 1e3)
    rows = {row.rank: row for row in whole.ranks}
    for part in parts:
        if part.attempt == whole.attempt:
            own = {row.rank: row for row in part.ranks if row.probe is not OMITTED}
            rows = {row.rank: row for row in part.ranks} | rows | own
    gpus = {gpu.uuid: gpu for part in parts for gpu in part.gpus}
    return replace(
        whole,
        ranks=[rows[rank] for rank in sorted(rows)],
        gpus=sorted(gpus.values(), key=lambda gpu: (gpu.host, gpu.index)),
    )


def _whole(parts: Sequence[_Part], now_ms: float) -> _Part:
    """The part with the best verdict, and the times of all. A stale one is not running."""
    if len(parts) == 1 and not parts[0].running:
        return parts[0]
    attempt = max(part.attempt for part in parts)
    latest = [part for part in parts if part.attempt == attempt]
    updated = max(part.updated_at_unix_ms or 0 for part in latest)
    recent = [p for p in latest if updated - (p.updated_at_unix_ms or 0) < STALE_AFTER_MS]
    ended = [part for part in latest if part.verdict.state in END_STATES]
    best = max(ended or recent, key=_insight)
    running = any(
        p.running and now_ms - (p.updated_at_unix_ms or 0) < STALE_AFTER_MS for p in parts
    )
    ends = [part.ended_at_unix_ms for part in recent if part.ended_at_unix_ms is not None]
    return replace(
        best,
        running=running,
        started_at_unix_ms=min(part.started_at_unix_ms or 0 for part in parts),
        ended_at_unix_ms=None if running else max(ends, default=None),
        updated_at_unix_ms=updated,
    )


def _insight(part: ReportJson | ListedJobJson) -> tuple[int, bool, bool]:
    unseen = sum(len(gap.ranks) for gap in part.missing)
    return -unseen, bool(part.verdict.ranks), part.gatherer
