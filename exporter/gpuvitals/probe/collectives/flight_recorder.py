"""Reads the Flight Recorder's status: how far each group's collectives have really got.

It is the only source on steps that are not intercepted, and on NCCL while the training thread
is blocked. The status touches no CUDA function. NCCL's full dump does, so it is never taken.
"""

from __future__ import annotations

import os

from .. import torch_compat
from ..formats.layout import UNKNOWN, Header
from ..formats.layout import Group as Field
from ..page import PageWriter
from ..parts import Parts
from .groups import Group, Groups

_MAX_SEARCHES = 3  # For each gloo group; a full dump holds the GIL for about 10 ms.
_BUFFER_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")  # Newest first.
_DEFAULT_ENTRIES = "2000"


def switch_on() -> None:
    """Gives an older torch's NCCL the recorder that later ones have by default."""
    chosen = any(name in os.environ for name in _BUFFER_VARIABLES)
    if torch_compat.version() < (2, 7) and not chosen:
        os.environ[_BUFFER_VARIABLES[1]] = _DEFAULT_ENTRIES


class FlightRecorderReader:
    def __init__(self, page: PageWriter, groups: Groups, parts: Parts) -> None:
        self._page, self._groups, self._parts = page, groups, parts
        self._keys: dict[Group, str | None] = {}
        self._searches: dict[Group, int] = {}
        self._last_completed: dict[int, int] = {}
        self._moved = False

    def poll(self, now: int) -> None:
        placed = [g for g in list(self._groups.placed.values()) if g.process_group() is not None]
        if not self._groups.placed:
            self._parts.off("progress", "no process group is in use")
        if not placed:
            return
        self._keys = {group: self._keys.get(group) for group in placed}
        self._searches = {group: self._searches.get(group, 0) for group in placed}
        found: list[Group] = []
        self._moved = False
        for backend in {group.backend for group in placed}:
            found += self._read([group for group in placed if group.backend == backend], now)
        for group in placed:
            # Our own timing sees every completion only on gloo, and only if every step is timed.
            own = group.backend == "gloo" and self._page.words[Header.STRIDE] == 1
            group.followed = (own or group in found) and not group.in_graph
            if not group.followed:
                group.row[Field.STARTED] = group.row[Field.COMPLETED] = UNKNOWN
            _describe_oldest(group)
        self._note_blocked(any(group.row[Field.PENDING] == 1 for group in found), now)
        if found:
            self._parts.on("progress")
        else:
            variable = _BUFFER_VARIABLES[torch_compat.version() < (2, 8)]
            self._parts.off("progress", f"the Flight Recorder has no status ({variable})")

    def _note_blocked(self, pending: bool, now: int) -> None:
        """A host can move on while its communication does not, as after the watchdog's abort."""
        words = self._page.words
        if not pending:
            words[Header.BLOCKED_SINCE] = 0
        elif self._moved or not words[Header.BLOCKED_SINCE]:
            words[Header.BLOCKED_SINCE] = now

    def _read(self, groups: list[Group], now: int) -> list[Group]:
        """Returns the groups that have a status."""
        enqueued = {group: group.row[Field.ENQUEUED] for group in groups}
        statuses = torch_compat.flight_recorder(groups[0].backend).get("pg_status")
        if not statuses:
            return []
        self._find_keys([group for group in groups if self._keys[group] is None])
        found = [group for group in groups if self._keys[group] in statuses]
        for group in found:
            group.followed = not group.in_graph
            self._apply(group, statuses[self._keys[group]], enqueued[group], now)
        return found

    def _find_keys(self, groups: list[Group]) -> None:
        """The status is keyed by a number that NCCL reveals, and gloo only in its entries."""
        by_name = None
        for group in groups:
            process_group = group.process_group()
            if group.backend == "nccl" and process_group is not None:
                self._keys[group] = torch_compat.nccl_recorder_key(process_group)
            elif group.row[Field.ENQUEUED] and self._searches[group] < _MAX_SEARCHES:
                self._searches[group] += 1
                if by_name is None:
                    entries = torch_compat.flight_recorder("gloo", entries=True).get("entries", ())
                    by_name = {entry["process_group"][0]: str(entry["pg_id"]) for entry in entries}
                self._keys[group] = by_name.get(group.name.partition(":")[0])

    def _apply(self, group: Group, status: dict[str, int], enqueued: int, now: int) -> None:
        started, completed = status["last_started_collective"], status["last_completed_collective"]
        moved = self._last_completed.setdefault(group.slot or 0, completed) != completed
        self._last_completed[group.slot or 0] = completed
        self._moved |= moved
        all_done = completed == status["last_enqueued_collective"]
        group.row[Field.PENDING] = not all_done
        if group.row[Field.TRANSFERS] or group.in_graph:
            if all_done:  # Its numbers include transfers, so only "all done" is sure.
                group.completed(enqueued)
        else:
            if started >= 0:
                group.row[Field.STARTED] = started + group.offset
            moved = group.completed(max(completed, 0) + group.offset) and moved
        if moved and not group.failed:
            self._page.words[Header.PROGRESS_AT] = max(now, self._page.words[Header.PROGRESS_AT])


def _describe_oldest(group: Group) -> None:
    """That is the collective which a watchdog's timeout names, if we have seen it."""
    row = group.row
    number = row[Field.COMPLETED] + 1
    if 0 < number <= row[Field.ENQUEUED] and number != row[Field.OLDEST_NUMBER]:
        for seen, op, size in list(group.recent):
            if seen == number:
                row[Field.OLDEST_OP], row[Field.OLDEST_BYTES] = op, size
                row[Field.OLDEST_NUMBER] = number
