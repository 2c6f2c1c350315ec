"""Who waits for whom, from the sequence numbers of each process group.

A rank is absent from a group when others are in a collective that it has not entered. It blocks
the job only if it is not itself waiting somewhere else. For example, with groups {0, 1} and
{1, 2}: rank 0 waits for rank 1 in the first, and rank 1 for rank 2 in the second. Ranks 1 and 2 are
both absent, and only rank 2 is a blocker.

Sends and receives are never compared, since ranks make different numbers of them. They only show
that a rank is waiting.
"""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from gpuvitals.jobs.verdicts.state import GroupState, RankState

_COMMUNICATION_FILES = ("distributed/distributed_c10d.py", "distributed/_functional_collectives.py")
_WRAPPERS = 4  # Frames of the dispatcher may lie inside those files' own.
_ROOTED_OPS = ("broadcast", "reduce", "gather", "scatter")  # Some ranks finish these early.
_UNUSED_GROUPS = 16  # for each rank. Peers could otherwise ask for ranks times groups of work.


class Seat(NamedTuple):
    rank: RankState
    group: GroupState

    @property
    def pending(self) -> bool:
        """Whether it is inside a collective of the group."""
        group = self.group
        entered = group.enqueued if group.started is None else group.started
        return group.completed is None or entered > group.completed


class Absence(NamedTuple):
    """A rank has not entered a collective in which others are."""

    seat: Seat
    present: list[Seat]
    on_device: bool  # The host issued it, and the GPU never started it.


class Standstill:
    def __init__(self, ranks: Sequence[RankState]) -> None:
        self.groups: dict[str, list[Seat]] = {}
        self.absences: dict[int, Absence] = {}
        self.waiting: set[int] = {rank.rank for rank in ranks if _communicating(rank)}
        self.full: list[list[Seat]] = []  # groups whose visible members are all in one collective
        self.behind: dict[int, Absence] = {}  # Their GPU has not finished what their peers' have.
        for rank in ranks:
            for group in rank.groups:
                self.groups.setdefault(group.key, []).append(Seat(rank, group))
        by_number = {rank.rank: rank for rank in ranks}
        inside: set[int] = set()
        allowance = _UNUSED_GROUPS * len(ranks)
        for seats in self.groups.values():
            if allowance > 0 and (members := _members_if_unused(seats)):
                allowance -= min(len(members), len(ranks))
                seats.extend(_never_used(seats, members, by_number))
            inside.update(self._read(seats))
            self._compare_completed(seats)
        # The host of a stuck GPU blocks too, but not for another rank.
        self.waiting -= {n for n, absence in self.absences.items() if absence.on_device}
        self.waiting |= inside

    def _read(self, seats: list[Seat]) -> list[int]:
        """Notes the group's absent ranks, and returns those inside its collectives."""
        current = [group for rank, group in seats if not rank.silent]
        started = [group.started for group in current if group.started is not None]
        by_device = len(started) == len(seats) and min(started) < max(started)
        numbers = started if by_device else [seat.group.enqueued for seat in seats]
        lowest = min(numbers)
        present = [s for s, n in zip(seats, numbers, strict=True) if n > lowest and s.pending]
        if not present:
            present = [s for s in seats if s.pending and s.group.completed is not None]
            if len(present) == len(seats):
                self.full.append(seats)
            return [seat.rank.rank for seat in present]
        # Hosts that run ahead stop at different numbers, behind one collective that all issued.
        oldest = {seat.group.current.number for seat in seats}
        if not by_device and len(oldest) == 1 and all(seat.pending for seat in seats):
            self.full.append(seats)
        for seat, number in zip(seats, numbers, strict=True):
            if number == lowest:
                on_device = by_device and seat.group.enqueued > number
                self.absences.setdefault(seat.rank.rank, Absence(seat, present, on_device))
        return [seat.rank.rank for seat in present]

    def _compare_completed(self, seats: list[Seat]) -> None:
        """A GPU that fails leaves its host free to issue as much as its peers do."""
        numbers = [(seat, seat.group.completed or 0) for seat in seats if _completion_counts(seat)]
        if len(numbers) < 2:
            return
        # At least half of the group, so that a root which finishes early accuses nobody.
        usual = statistics.median_high(completed for _, completed in numbers)
        finished = [seat for seat, completed in numbers if completed >= usual]
        for seat, completed in numbers:
            if (
                completed < usual <= seat.group.enqueued
                and seat.group.current.op not in _ROOTED_OPS
            ):
                self.behind.setdefault(seat.rank.rank, Absence(seat, finished, True))

    def blockers(self) -> list[Absence]:
        """The absent ranks that are not themselves waiting for someone."""
        return [self.absences[n] for n in sorted(self.absences) if n not in self.waiting]


def skipped(absence: Absence) -> bool:
    """A rank that has come as far as its peers with fewer collectives has left one out."""
    rank, group = absence.seat
    return not absence.on_device and all(
        rank.steps > peer.steps or (rank.steps == peer.steps and _ended_step_lower(group, theirs))
        for peer, theirs in absence.present
    )


def _ended_step_lower(own: GroupState, theirs: GroupState) -> bool:
    return own.at_step_end is not None and own.at_step_end < (theirs.at_step_end or 0)


def _completion_counts(seat: Seat) -> bool:
    """Only on a GPU: gloo's recorder also counts a collective that failed."""
    rank, group = seat
    is_current = not (rank.ended or rank.silent or group.transfers)
    return is_current and bool(rank.gpu_uuid) and group.completed is not None


def _communicating(rank: RankState) -> bool:
    """Covers sends and receives, which have no sequence number."""
    in_torch = any(frame.file.endswith(_COMMUNICATION_FILES) for frame in rank.stack[:_WRAPPERS])
    on_its_gpu = not rank.silent and any(group.pending for group in rank.groups)
    return rank.phase == "collective" or in_torch or on_its_gpu


def _members_if_unused(seats: list[Seat]) -> range:
    """A rank learns of a group at its first collective there, so it may not list it."""
    group = seats[0].group
    if len(seats) >= group.size or not group.stride or group.completed:
        return range(0)
    return range(group.first_rank, group.first_rank + group.size * group.stride, group.stride)


def _never_used(seats: list[Seat], members: range, by_number: dict[int, RankState]) -> list[Seat]:
    group = seats[0].group
    unused = GroupState(group.name, group.size, 0, 0, first_rank=group.first_rank)
    seated = {seat.rank.rank for seat in seats}
    numbers = members if len(members) < len(by_number) else by_number
    return [
        Seat(by_number[number], unused)
        for number in numbers
        if number in members and number in by_number and number not in seated
    ]
