"""A job as this node knows it: its own ranks going in, the job-wide view coming out."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from gpuvitals.jobs.efficiency.model import Efficiency
from gpuvitals.jobs.peers.sections import Section
from gpuvitals.jobs.verdicts.model import Loss, Verdict
from gpuvitals.jobs.verdicts.profiles import Batch
from gpuvitals.jobs.verdicts.state import Count, GroupState, RankState, Seconds, Signals, StepRecord
from gpuvitals.probe.formats.layout import MAX_GROUPS, StepTotals
from gpuvitals.probe.formats.roster import MAX_RANKS, Node

MAX_GAPS = 12  # So many missing nodes are listed one by one.
MAX_NODE_RANKS = 512


@dataclass(frozen=True, slots=True)
class LocalJob:
    """The ranks of one job's latest attempt whose pages this exporter reads."""

    job_id: str
    world_size: int
    ranks: tuple[RankState, ...]
    steps: Mapping[int, Sequence[StepRecord]] = field(default_factory=dict)  # oldest first
    attempt: int = 0
    rosters: tuple[bytes, ...] = ()  # Each page has one, and none is trusted.
    rendezvous_error: str = ""
    hang_after: float | None = None  # the job's own choice, which overrides the exporter's
    strides: Mapping[int, int] = field(default_factory=dict)  # One step in so many is timed.
    totals: Mapping[int, Sequence[StepTotals] | None] = field(default_factory=dict)  # new ones
    batches: Mapping[int, Sequence[Batch]] = field(default_factory=dict)  # new stack samples


class Gap(Struct, frozen=True):
    """Ranks that the view lacks."""

    ranks: Annotated[tuple[Count, ...], Meta(max_length=MAX_NODE_RANKS)]
    address: str | None = None
    reason: str = ""
    remedy: str = ""


class MemberReport(Struct, frozen=True):
    """What a relay last heard from one node of its section."""

    first_rank: Count
    ranks: Annotated[tuple[RankState, ...], Meta(max_length=MAX_NODE_RANKS)] | None = None
    age: Seconds = 0.0  # of the node's sample
    doubtful: bool = False  # Then the gatherer asks the node itself.
    # On the wire, these ranks leave out their stack, which is that of the rank before.
    same_stack: Annotated[frozenset[Count], Meta(max_length=MAX_NODE_RANKS)] = frozenset()
    follows: Count | None = None  # The `first_rank` of the entry that has the rank before ours.
    # On the wire, these ranks leave out their signals, for which `signals` stands.
    summarised: Annotated[frozenset[Count], Meta(max_length=MAX_NODE_RANKS)] = frozenset()
    signals: Signals = {}
    # On the wire, ranks that are equally far in a group share its state, by its place here.
    groups: tuple[GroupState, ...] = ()
    groups_of_ranks: tuple[Annotated[tuple[Count, ...], Meta(max_length=MAX_GROUPS)], ...] = ()


class Problem(NamedTuple):
    """Why a node's ranks are out of sight."""

    kind: str
    reason: str
    remedy: str


_NO_PAGE = Problem(
    "absent",
    "its exporter has no page for them",
    "check that the exporter sees their pages, and that no two nodes advertise one address",
)


def gaps(
    world_size: int,
    seen: Collection[int],
    nodes: Sequence[Node],
    problems: Mapping[Node, Problem | None],
    rendezvous_error: str = "",
) -> tuple[Gap, ...]:
    """Says which ranks are out of sight and why, node by node."""
    if len(seen) >= world_size:
        return ()
    unseen = set(range(min(world_size, MAX_RANKS))).difference(seen)
    found = []
    for node in nodes:
        if ranks := tuple(rank for rank in node.ranks if rank in unseen):
            _, reason, remedy = problems.get(node) or _NO_PAGE
            found.append(Gap(ranks, node.address, reason, remedy))
            unseen.difference_update(ranks)
    if len(found) > MAX_GAPS:
        rest = found[MAX_GAPS:]
        ranks = tuple(sorted(rank for gap in rest for rank in gap.ranks))
        found[MAX_GAPS:] = [Gap(ranks, None, f"{len(rest)} more nodes", rest[0].remedy)]
    if unseen:
        reason = "they have not joined the rendezvous"
        remedy = "start them with `gpuvitals run`, and with the same --rendezvous if any"
        if rendezvous_error:
            reason = f"rendezvous: {rendezvous_error}"
            remedy = "name a store that every node reaches, with `gpuvitals run --rendezvous URL`"
        found.append(Gap(tuple(sorted(unseen)), None, reason, remedy))
    return tuple(found)


@dataclass(frozen=True, slots=True)
class JobView:
    verdict: Verdict
    gatherer: bool = True  # whether this exporter made the verdict, and so exports it
    attempt: int = 0
    local: tuple[RankState, ...] = ()
    remote: tuple[RankState, ...] = ()  # only the gatherer has them
    lateness: Mapping[int, float] = field(default_factory=dict)
    losses: tuple[Loss, ...] = ()  # since the start, largest first
    efficiency: Efficiency = field(default_factory=Efficiency)
    nodes: tuple[Node, ...] = ()
    sections: tuple[Section, ...] = ()
    member_reports: Callable[[], Sequence[MemberReport]] | None = None  # only a relay has them
    relays_verdict: bool = False  # whether this relay's members can do without the gatherer
    missing: tuple[Gap, ...] = ()
    lost_gpu_seconds: float = 0.0  # by this node's ranks
    dropped: Mapping[str, int] = field(default_factory=dict)  # invalid input, by source
    rendezvous_error: str = ""
    made_at: float = 0.0  # time.monotonic()
    loopback_network: str | None = None  # set if the job shares this exporter's loopback
