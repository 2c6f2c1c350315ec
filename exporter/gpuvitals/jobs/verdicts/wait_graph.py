"""The wait graph: who waits for whom, from the sequence numbers of each process group.

The members of a group issue its collectives in the same order, so their numbers can be compared.
If some are inside a collective, the members with the lowest number are absent from it, and the
others wait for them. An absent rank may itself be waiting in another group. The blockers are the
ends of those chains: the ranks that are absent somewhere and wait nowhere. The numbers of started
collectives are compared where every member reports them and they differ. Otherwise those of issued
collectives are.

For example, with (issued, completed) for each member:

    group A    rank 0 (10, 9)    rank 1 (9, 9)                      0 waits for 1
    group B                      rank 1 (5, 4)    rank 2 (4, 4)     1 waits for 2

Ranks 1 and 2 are both absent, but rank 1 waits in B, so only rank 2 is a blocker. If rank 2 also
waited for rank 0 in a third group, there would be no blocker: the job would be deadlocked.

Sends and receives are never compared, since ranks make different numbers of them. They only show
that a rank is waiting.
"""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from gpuvitals.jobs.verdicts.state import GroupState, RankState

_COMMUNICATION_FILES = ("distributed/distributed_c10d.py", "distributed/_functional_collectives.py")
_WRAPPERS = 4  # Frames of the dispatcher may lie inside those files' own.
_ROOTED_OPS = ("broadcast", "reduce", "gather", "scatter")  # Some ranks finish these early.
_UNUSED_GROUPS = 16  # At most so many are filled in for each rank, which keeps the work linear.


class GroupMember(NamedTuple):
    rank: RankState
    group: GroupState

    @property
    def pending(self) -> bool:
        """Whether the rank is inside a collective of the group."""
        group = self.group
        entered = group.enqueued if group.started is None else group.started
        return group.completed is None or entered > group.completed


# This runs no Python, which matters in a job of thousands of ranks.
_member: Callable[[tuple[RankState, GroupState]], GroupMember] = partial(tuple.__new__, GroupMember)


class Absence(NamedTuple):
    """A rank has not entered a collective in which others are."""

    member: GroupMember
    present: list[GroupMember]
    on_device: bool  # The host issued it, and the GPU never started it.


class WaitGraph:
    def __init__(self, ranks: Sequence[RankState]) -> None:
        self.ranks = ranks
        self.groups: defaultdict[tuple[str, int], list[GroupMember]] = defaultdict(list)
        self.absences: dict[int, Absence] = {}
        self.waiting: set[int] = {rank.rank for rank in ranks if _communicating(rank)}
        self.all_inside: list[list[GroupMember]] = []  # These groups wait for no rank in sight.
        self.behind: dict[int, Absence] = {}  # These ranks' GPUs have finished less than others.
        for rank in ranks:
            for group in rank.groups:
                self.groups[group.name, group.first_rank].append(_member((rank, group)))
        by_number = {rank.rank: rank for rank in ranks}
        inside: set[int] = set()
        allowance = _UNUSED_GROUPS * len(ranks)
        for members in self.groups.values():
            if allowance > 0 and (expected := _ranks_if_unused(members)):
                allowance -= min(len(expected), len(ranks))
                members.extend(_never_used(members, expected, by_number))
            inside.update(self._find_absent(members))
            self._compare_completed(members)
        # The host of a stuck GPU blocks too, but not for another rank.
        self.waiting -= {n for n, absence in self.absences.items() if absence.on_device}
        self.waiting |= inside

    def _find_absent(self, members: list[GroupMember]) -> list[int]:
        """Notes the group's absent ranks, and returns those inside its collectives."""
        started = [group.started for _, group in members if group.started is not None]
        by_device = len(started) == len(members) and min(started) < max(started)
        by_device = by_device and not any(rank.silent for rank, _ in members)
        numbers = started if by_device else [member.group.enqueued for member in members]
        lowest = min(numbers)
        present = [m for m, n in zip(members, numbers, strict=True) if n > lowest and m.pending]
        if not present:
            present = [m for m in members if m.pending and m.group.completed is not None]
            if len(present) == len(members):
                self.all_inside.append(members)
            return [member.rank.rank for member in present]
        # Hosts that run ahead stop at different numbers, behind one collective that all issued.
        oldest = {member.group.current.number for member in members}
        if not by_device and len(oldest) == 1 and all(member.pending for member in members):
            self.all_inside.append(members)
        for member, number in zip(members, numbers, strict=True):
            if number == lowest:
                on_device = by_device and member.group.enqueued > number
                self.absences.setdefault(member.rank.rank, Absence(member, present, on_device))
        return [member.rank.rank for member in present]

    def _compare_completed(self, members: list[GroupMember]) -> None:
        """A GPU that fails leaves its host free to issue as much as its peers do."""
        if len({group.completed for _, group in members}) < 2:  # The usual case, and a quick one.
            return
        numbers = [(m, m.group.completed or 0) for m in members if _completion_counts(m)]
        if len(numbers) < 2:
            return
        # Half of the group must have finished, so that a root which finishes early accuses nobody.
        usual = statistics.median_high(completed for _, completed in numbers)
        finished = [member for member, completed in numbers if completed >= usual]
        for member, completed in numbers:
            group = member.group
            if completed < usual <= group.enqueued and group.current.op not in _ROOTED_OPS:
                self.behind.setdefault(member.rank.rank, Absence(member, finished, True))

    def blockers(self) -> list[Absence]:
        """Returns the absent ranks that are not themselves waiting for someone."""
        found = [self.absences[n] for n in sorted(self.absences) if n not in self.waiting]
        return [absence for absence in found if not _may_be_held_up(absence)] or found


def _may_be_held_up(absence: Absence) -> bool:
    """A full launch queue can block a host with the GIL, so that it cannot say that it waits.

    It has then issued fewer collectives than its peers, but also the ones that they are in.
    """
    rank, group = absence.member
    is_needed = any(peer.group.current.number > group.enqueued for peer in absence.present)
    return rank.silent and not (is_needed or absence.on_device)


def skipped(absence: Absence) -> bool:
    """A rank that has come as far as its peers with fewer collectives has left one out."""
    rank, group = absence.member
    return not absence.on_device and all(
        rank.steps > peer.steps or (rank.steps == peer.steps and _ended_step_lower(group, theirs))
        for peer, theirs in absence.present
    )


def _ended_step_lower(own: GroupState, theirs: GroupState) -> bool:
    return own.at_step_end is not None and own.at_step_end < (theirs.at_step_end or 0)


def _completion_counts(member: GroupMember) -> bool:
    """Completions are compared only on GPUs, because gloo also counts a collective that failed."""
    rank, group = member
    is_current = not (rank.ended or rank.silent or group.transfers)
    return is_current and bool(rank.gpu_uuid) and group.completed is not None


def _communicating(rank: RankState) -> bool:
    """Whether the rank is in any communication, including a send or receive with no number."""
    if rank.phase == "collective" or rank.joined == "joining":
        return True
    for group in rank.groups:
        if group.pending and not rank.silent:
            return True
    return any(frame.file.endswith(_COMMUNICATION_FILES) for frame in rank.stack[:_WRAPPERS])


def _ranks_if_unused(members: list[GroupMember]) -> range:
    """A rank learns of a group at its first collective there, so it may not list it."""
    group = members[0].group
    if len(members) >= group.size or not group.spacing or group.completed:
        return range(0)
    return range(group.first_rank, group.first_rank + group.size * group.spacing, group.spacing)


def _never_used(
    members: list[GroupMember], expected: range, by_number: dict[int, RankState]
) -> list[GroupMember]:
    group = members[0].group
    unused = GroupState(group.name, group.size, 0, 0, first_rank=group.first_rank)
    listed = {member.rank.rank for member in members}
    numbers = expected if len(expected) < len(by_number) else by_number
    return [
        GroupMember(by_number[number], unused)
        for number in numbers
        if number in expected and number in by_number and number not in listed
    ]
