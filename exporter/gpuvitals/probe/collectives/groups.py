"""The job's process groups and their sequence numbers.

The backend counts its collectives itself, so the count is right even on steps that are not
intercepted. Groups are held weakly: the job must be able to destroy them.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections import deque
from typing import Any

from .. import torch_compat
from ..formats.layout import OPS, UNKNOWN, Header
from ..formats.layout import Group as Field
from ..page import Histogram, PageWriter

_ENQUEUED, _COMPLETED = int(Field.ENQUEUED), int(Field.COMPLETED)
_REMEMBERED_CALLS = 1024  # About as many as a host can be ahead of its GPU.


class Group:
    """One backend of a process group. It takes a place on the page when it is first used."""

    def __init__(
        self, groups: Groups, process_group: Any, backend: str, device: str | None
    ) -> None:
        self.process_group = weakref.ref(process_group)
        self.backend = backend
        self.size: int = process_group.size()
        self.name: str = process_group.group_name
        self.slot: int | None = None
        self.row = memoryview(bytearray(8 * len(Field))).cast("q")
        self.failed = False
        self.followed = True  # False while nothing would tell us of the next completion.
        self.unnumbered_in_progress = 0
        self.offset = 0  # From the backend's number to the page's.
        self.series: list[Histogram | None] = [None] * len(OPS)
        # The number, operation and size of those that were intercepted.
        self.recent: deque[tuple[int, int, int]] = deque(maxlen=_REMEMBERED_CALLS)
        self.last_end = 0  # Of its last timed collective, on the GPU's clock.
        self.in_graph = False  # Whether a CUDA graph holds some of its collectives.
        self.timed_by_torch = False
        self.intercepted = self.buckets = 0  # Calls so far, and those that were DDP's.
        self._groups = groups
        self._device = device  # Only where the process group has several backends.
        try:
            self.native_number()
            self.counts_itself = True
        except (AttributeError, RuntimeError):
            self.counts_itself = groups.all_count_themselves = False

    def native_number(self) -> int:
        counter = self.process_group()
        if counter is None:
            return 0
        if self._device is not None:
            counter = torch_compat.backend_for(counter, self._device)
        return torch_compat.sequence_number(counter)

    def refresh(self) -> int:
        """Brings ENQUEUED up to date and returns it. Any thread may call this."""
        if self.counts_itself and self._groups.captured is None:
            offset, counter = self.offset, self.process_group()
            is_plain = counter is not None and self._device is None
            native = torch_compat.sequence_number(counter) if is_plain else self.native_number()
            if native and not self.unnumbered_in_progress and offset == self.offset:
                if self.slot is None:
                    self._groups.place(self)
                if native + self.offset > self.row[_ENQUEUED]:
                    self.row[_ENQUEUED] = native + self.offset
        return self.row[_ENQUEUED]

    def replayed(self, collectives: int) -> None:
        """The backend does not count what a graph's replay issues."""
        self.offset += collectives
        self.row[_ENQUEUED] += collectives

    def enable_timing_by_torch(self) -> None:
        """For good: torch then records one more CUDA event for each of the group's collectives."""
        process_group = self.process_group()
        if process_group is not None and not self.timed_by_torch and self.backend == "nccl":
            self.timed_by_torch = True
            with contextlib.suppress(RuntimeError):  # Another backend of the group may refuse.
                torch_compat.enable_timing(process_group)

    def fail(self, number: int) -> None:
        """The Flight Recorder counts a failed collective as completed. We do not."""
        self.failed = True
        if number:
            self.row[_COMPLETED] = min(self.row[_COMPLETED], number - 1)

    def completed(self, number: int) -> bool:
        """Whether this is news."""
        if self.failed or not self.followed or number <= self.row[_COMPLETED]:
            return False
        self.row[_COMPLETED] = number
        return True


class Groups:
    def __init__(self, page: PageWriter) -> None:
        self.placed: dict[int, Group] = {}
        self.all_count_themselves = True
        # During a graph capture: the groups that were seen to send or receive in it.
        self.captured: dict[Group, int] | None = None
        self._page = page
        self.listed = torch_compat.process_group_lister()
        self._known: dict[int, tuple[Group, ...]] = {}  # One backend, or the CPU's and CUDA's.
        self._slots: dict[tuple[str, str, int], int] = {}
        self._lock = threading.RLock()  # Taken only when a group is new.

    def find(self, process_group: Any, on_gpu: bool) -> Group | None:
        groups = self._known.get(id(process_group))
        if groups is None or groups[0].process_group() is not process_group:
            groups = self._learn(process_group)
        return groups[-1 if on_gpu else 0] if groups else None

    def refresh(self) -> int:
        """Updates every group's ENQUEUED, and returns their sum.

        A destroyed group stays in the sum, unless it had found no room on the page.
        """
        total = 0
        for process_group in self.listed():
            groups = self._known.get(id(process_group))
            if groups is None or groups[0].process_group() is not process_group:
                groups = self._learn(process_group)
            for group in groups:
                enqueued = group.refresh()
                if group.slot == UNKNOWN:
                    total += enqueued
        for row in self._page.groups:
            total += row[_ENQUEUED]
        return total

    def capture_began(self) -> None:
        self.refresh()
        self.captured = {}

    def capture_ended(self) -> dict[Group, int]:
        """The collectives of each group that went into the graph. None of them has run yet."""
        self.refresh()  # Learns of any group that is new.
        captured = self.captured or {}
        for group in {group for groups in self._known.values() for group in groups}:
            native = group.native_number() if group.counts_itself else 0
            if native and (count := native + group.offset - group.row[_ENQUEUED]) > 0:
                group.offset -= count
                captured[group] = count
        for group in captured:
            group.in_graph = True
            if group.slot is None:
                self.place(group)
        self.captured = None
        return {group: count for group, count in captured.items() if group.slot != UNKNOWN}

    def place(self, group: Group) -> None:
        process_group = group.process_group()
        ranks = sorted(torch_compat.world().pg_group_ranks.get(process_group, ()))
        with self._lock:
            if group.slot is not None or not ranks:
                return
            # After destroy_process_group the names start again, and the new group counts on.
            key = (group.name, group.backend, hash(tuple(ranks)))
            slot = self._slots.get(key)
            if slot is None:
                label = getattr(process_group, "group_desc", "").replace("undefined", "")
                slot = self._page.add_group(group.name, ranks, group.backend, label)
            if slot != UNKNOWN:
                self._slots[key], self.placed[slot] = slot, group
                group.row = self._page.groups[slot]
                group.offset += group.row[_ENQUEUED]
            group.slot = slot

    def _learn(self, process_group: Any) -> tuple[Group, ...]:
        """Empty for a group that torch.distributed does not list, whose ranks are unknown."""
        world = torch_compat.world()
        config = world.pg_backend_config.get(process_group)
        if config is None or process_group not in world.pg_group_ranks:
            self._page.words[Header.DROPPED] += config is None
            return ()
        backends = dict(item.rpartition(":")[::2] for item in config.split(","))
        anywhere = next(iter(backends.values()))
        cpu, cuda = backends.get("cpu", anywhere), backends.get("cuda", anywhere)
        with self._lock:
            self._known = {k: p for k, p in self._known.items() if p[0].process_group() is not None}
            if cpu == cuda:
                groups: tuple[Group, ...] = (Group(self, process_group, cpu, None),)
            else:
                groups = (
                    Group(self, process_group, cpu, "cpu"),
                    Group(self, process_group, cuda, "cuda"),
                )
                groups[0].name += f":{cpu}"
            return self._known.setdefault(id(process_group), groups)
