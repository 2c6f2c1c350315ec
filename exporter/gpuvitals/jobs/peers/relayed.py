"""The members' ranks in a relay's report: its `relayed` list.

The first release never reads this list, so a field that has its default is left out. The gatherer
decodes each entry straight into records, and asks a node itself if its entry cannot be read.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any

from msgspec import UNSET, MsgspecError, Raw, convert, defstruct, json
from msgspec.structs import asdict, astuple, replace

from gpuvitals.jobs.peers.model import MemberReport
from gpuvitals.jobs.peers.report import MAX_BYTES as MAX_REPORT_BYTES
from gpuvitals.jobs.peers.report import Report, has_only_plain_text, printable_copy
from gpuvitals.jobs.verdicts.state import GroupState, RankState

KEY = "relayed"
MAX_BYTES = 8 << 20
_MAX_ENTRIES = 256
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


def encode(members: Iterable[MemberReport]) -> Iterator[Raw]:
    """Leaves out the members that do not fit beside the relay's own report."""
    room = MAX_BYTES - MAX_REPORT_BYTES
    for member in members:
        entry = json.encode(_without_defaults(_sharing_stacks(member)))
        if len(entry) < room:
            room -= len(entry) + 1
            yield Raw(entry)


def parse(body: bytes) -> dict[str, Any]:
    """Returns the JSON of a report, but with the entries of its list still as text."""
    return {key: item for key, item in asdict(_BODY.decode(body)).items() if item is not UNSET}


def decode(value: dict[str, Any]) -> Iterator[MemberReport]:
    """Yields the valid entries of a report that `parse` has read."""
    for entry in value.get(KEY, ())[:_MAX_ENTRIES]:
        text = bytes(entry)
        with suppress(MsgspecError, ValueError, RecursionError):
            if has_only_plain_text(text):
                yield _with_stacks(_ENTRY.decode(text))
            else:
                yield _with_stacks(convert(printable_copy(json.decode(text)), MemberReport))


def _sharing_stacks(member: MemberReport) -> MemberReport:
    """In a hang most ranks have the same stack, which is larger than all the rest of a rank."""
    ranks = member.ranks or ()
    same = frozenset(b.rank for a, b in pairwise(ranks) if b.stack and a.stack == b.stack)
    if not same:
        return member
    ranks = tuple(replace(rank, stack=()) if rank.rank in same else rank for rank in ranks)
    return replace(member, ranks=ranks, same_stack=same)


def _with_stacks(member: MemberReport) -> MemberReport:
    if not member.same_stack:
        return member
    ranks: list[RankState] = []
    for rank in member.ranks or ():
        is_same = ranks and rank.rank in member.same_stack
        ranks.append(replace(rank, stack=ranks[-1].stack) if is_same else rank)
    return replace(member, ranks=tuple(ranks), same_stack=frozenset())


def _without_defaults(member: MemberReport) -> MemberReport:
    if not member.ranks:
        return member
    ranks = (
        replace(_Rank(*astuple(rank)), groups=tuple(_Group(*astuple(g)) for g in rank.groups))
        for rank in member.ranks
    )
    return replace(member, ranks=tuple(ranks))
