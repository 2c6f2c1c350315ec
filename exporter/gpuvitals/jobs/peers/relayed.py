"""The members' ranks in a relay's report: its `relayed` list.

The first release never reads this list, so a field that has its default is left out, and a node's
signals are summarised. The gatherer decodes each entry straight into records, and asks a node
itself if its entry cannot be read.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any

from msgspec import UNSET, MsgspecError, Raw, convert, defstruct, json
from msgspec.structs import asdict, astuple, replace

from gpuvitals.jobs.efficiency.summary import summarise
from gpuvitals.jobs.peers.model import MemberReport
from gpuvitals.jobs.peers.report import MAX_BYTES as MAX_REPORT_BYTES
from gpuvitals.jobs.peers.report import Report, has_only_plain_text, printable_copy
from gpuvitals.jobs.verdicts.causes import is_held_by_quota
from gpuvitals.jobs.verdicts.state import GroupState, RankState, Stack

KEY = "relayed"
MAX_BYTES = 8 << 20
_MAX_ENTRIES = 256
_NOTABLE_CPU_WAIT = 0.01  # Of the time.
_STEPS_ARE_OLD_AFTER = 20.0  # Seconds.
_AFFINITY = "cpu_affinity_cpus"
_ENTRY = json.Decoder(MemberReport)
_FIELDS: list[tuple[str, Any, Any]] = [
    *((key, Any, UNSET) for key in ("version", "job_id", "attempt", *Report.__struct_fields__)),
    (KEY, list[Raw], UNSET),
]
_BODY = json.Decoder(defstruct("Body", _FIELDS))


class _Rank(RankState, frozen=True, omit_defaults=True):
    pass


class _Group(GroupState, frozen=True, omit_defaults=True):
    pass


def encode(members: Iterable[MemberReport], stands_still: bool = False) -> Iterator[Raw]:
    """Leaves out the members that do not fit beside the relay's own report.

    The job `stands_still` if it is hung or has failed.
    """
    room, before = MAX_BYTES - MAX_REPORT_BYTES, None
    for member in members:
        short = _summarised(_sharing_stacks(member, before))
        entry = json.encode(_compact(_without_old_steps(short) if stands_still else short))
        if len(entry) < room:
            room, before = room - len(entry) - 1, member
            yield Raw(entry)


def parse(body: bytes) -> dict[str, Any]:
    """Returns the JSON of a report, but with the entries of its list still as text."""
    return {key: item for key, item in asdict(_BODY.decode(body)).items() if item is not UNSET}


def decode(value: dict[str, Any]) -> Iterator[MemberReport]:
    """Yields the valid entries of a report that `parse` has read."""
    before = None
    for entry in value.get(KEY, ())[:_MAX_ENTRIES]:
        text = bytes(entry)
        with suppress(MsgspecError, ValueError, IndexError, RecursionError):
            if has_only_plain_text(text):
                member = _ENTRY.decode(text)
            else:
                member = convert(printable_copy(json.decode(text)), MemberReport)
            yield (before := _filled_in(member, before))


def _sharing_stacks(member: MemberReport, before: MemberReport | None) -> MemberReport:
    """In a hang most ranks have the same stack, which is larger than all the rest of a rank."""
    ranks, earlier = member.ranks or (), (before and before.ranks) or ()
    pairs = pairwise((*earlier[-1:], *ranks))
    same = frozenset(b.rank for a, b in pairs if b.stack and a.stack == b.stack)
    if not same:
        return member
    follows = before.first_rank if before and ranks[0].rank in same else None
    ranks = tuple(replace(rank, stack=()) if rank.rank in same else rank for rank in ranks)
    return replace(member, ranks=ranks, same_stack=same, follows=follows)


def _without_old_steps(member: MemberReport) -> MemberReport:
    """The gatherer has booked those long ago, and a hang needs only the length of a step."""

    def shortened(rank: RankState) -> RankState:
        if rank.idle_seconds < _STEPS_ARE_OLD_AFTER or rank.pace is None:
            return rank
        return replace(rank, costs=(), pace=replace(rank.pace, waits=(), groups=(), long_wait=None))

    return replace(member, ranks=member.ranks and tuple(map(shortened, member.ranks)))


def _summarised(member: MemberReport) -> MemberReport:
    """A verdict quotes a rank's own signals only if it lacks CPU, so the others share one set."""
    calm = [rank for rank in member.ranks or () if not _waits_for_cpu(rank)]
    cpus = calm[0].signals.get(_AFFINITY) if calm else None
    alike = [rank for rank in calm if rank.signals.get(_AFFINITY) == cpus]
    signals = summarise([rank.signals for rank in alike]) if alike else None
    if signals is None:
        return member
    if cpus is not None:  # A rank that is short of CPU in bursts is quoted between them too.
        signals = {**signals, _AFFINITY: cpus}
    numbers = frozenset(rank.rank for rank in alike)
    ranks = (replace(r, signals={}) if r.rank in numbers else r for r in member.ranks or ())
    return replace(member, ranks=tuple(ranks), summarised=numbers, signals=signals)


def _waits_for_cpu(rank: RankState) -> bool:
    waited, trained = (rank.signals.get(f"{key}_seconds", 0.0) for key in ("cpu_wait", "training"))
    lately = any(cost.cpu > _NOTABLE_CPU_WAIT * cost.duration for cost in rank.costs)
    return lately or is_held_by_quota(rank) or waited > _NOTABLE_CPU_WAIT * trained


def _filled_in(member: MemberReport, before: MemberReport | None) -> MemberReport:
    if not member.ranks:
        return member
    ranks: list[RankState] = []
    stack: Stack = ()
    if member.follows is not None:
        if not (before and before.ranks and before.first_rank == member.follows):
            raise ValueError("the entry that has its stack was dropped")
        stack = before.ranks[-1].stack
    group_at = member.groups.__getitem__
    for rank, places in zip(member.ranks, member.groups_of_ranks, strict=True):
        stack = stack if rank.rank in member.same_stack else rank.stack
        signals = member.signals if rank.rank in member.summarised else rank.signals
        ranks.append(replace(rank, stack=stack, signals=signals, groups=(*map(group_at, places),)))
    return MemberReport(member.first_rank, tuple(ranks), member.age, member.doubtful)


def _compact(member: MemberReport) -> MemberReport:
    if not member.ranks:
        return member
    places: dict[GroupState, int] = {}
    groups_of_ranks = tuple(
        tuple(places.setdefault(group, len(places)) for group in rank.groups)
        for rank in member.ranks
    )
    ranks = (
        replace(_Rank(*astuple(rank)), groups=(), pace=rank.pace and rank.pace.packed())
        for rank in member.ranks
    )
    groups = tuple(_Group(*astuple(group)) for group in places)
    return replace(member, ranks=tuple(ranks), groups=groups, groups_of_ranks=groups_of_ranks)
