"""Bounds the folder by age, number and size, so that one user's jobs cannot push out another's.

Once the folder is over a bound, the user who holds the most loses their oldest report, again and
again, until a tenth of the bound is free. A user below an equal share thus never loses one.
"""

from __future__ import annotations

import os
from collections import Counter, deque
from typing import NamedTuple

from gpuvitals.json_api.report_records import ListedJobJson
from gpuvitals.reports.folder import TEMPORARY_SUFFIX, File, ReportFolder

_RECOUNT_EVERY = 3600.0  # Other exporters may write to the folder too.
_ABANDONED_AFTER = 3600.0
_FILL_TO = 0.9


class Limits(NamedTuple):
    reports: int = 10_000
    bytes: int = 256 << 20
    seconds: float = 30 * 86400.0


class Budget:
    def __init__(self, folder: ReportFolder, limits: Limits) -> None:
        self._folder, self._limits = folder, limits
        self._reports = self._bytes = 0
        self._recount_at = 0.0
        self.dropped = {"age": 0, "budget": 0}

    def note_write(self, size: int, previous_size: int | None) -> None:
        self._reports += previous_size is None
        self._bytes += size - (previous_size or 0)
        if self._share(self._reports, self._bytes) > 1:
            self._recount_at = 0.0

    def is_due(self, now: float) -> bool:
        return now >= self._recount_at

    def enforce(self, now: float) -> None:
        """`now` is Unix time. Raises OSError if the folder cannot be listed."""
        self._recount_at = now + _RECOUNT_EVERY
        for file in self._folder.files(self._folder.names(TEMPORARY_SUFFIX)):
            if now - file.written_at > _ABANDONED_AFTER:  # Its writer was killed.
                self._delete(file)
        files = self._folder.files(self._folder.names())
        cutoff = now - self._limits.seconds
        self.dropped["age"] += sum(self._delete(f) for f in files if f.written_at < cutoff)
        files = [file for file in files if file.written_at >= cutoff]
        self._reports, self._bytes = len(files), sum(file.size for file in files)
        if self._share(self._reports, self._bytes) > 1:
            self._make_room(files)

    def _make_room(self, files: list[File]) -> None:
        readable = self._folder.read_each([file.name for file in files], ListedJobJson, [])
        # In Kubernetes most jobs run as root, and the namespace says whose they are.
        user_of = {name: job.owner.namespace or job.uid for name, job in readable}
        held: dict[object, deque[File]] = {}
        sizes: Counter[object] = Counter()
        for file in sorted(files):
            held.setdefault(user_of.get(file.name), deque()).append(file)
            sizes[user_of.get(file.name)] += file.size
        while self._share(self._reports, self._bytes) > _FILL_TO:
            by_number = self._share(self._reports, 0) > _FILL_TO
            user = max(held, key=lambda user: len(held[user]) if by_number else sizes[user])
            file = held[user].popleft()
            sizes[user] -= file.size
            self._reports -= 1
            self._bytes -= file.size
            self.dropped["budget"] += self._delete(file)

    def _share(self, reports: int, size: int) -> float:
        return max(reports / self._limits.reports, size / self._limits.bytes)

    def _delete(self, file: File) -> bool:
        try:
            os.unlink(self._folder.path_of(file.name))
        except OSError:  # Another exporter was quicker, or it is another user's to delete.
            return False
        return True
