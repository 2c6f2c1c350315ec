"""A job as this node knows it: its own ranks going in, the job-wide view coming out."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpuvitals.jobs.verdicts.model import VERDICT_SCHEMA, Verdict
from gpuvitals.jobs.verdicts.state import RankState, StepRecord
from gpuvitals.probe.formats.roster import MAX_RANKS, Node

MAX_GAPS = 12  # nodes that are listed one by one
STAGES = ("enqueued", "started", "completed")


@dataclass(frozen=True, slots=True)
class LocalJob:
    """The ranks of one job's latest attempt whose pages this exporter reads."""

    job_id: str
    world_size: int
    ranks: tuple[RankState, ...]
    steps: Mapping[int, Sequence[StepRecord]] = field(default_factory=dict)  # oldest first
    attempt: int = 0
    rosters: tuple[bytes, ...] = ()  # each page's, untrusted
    rendezvous_error: str = ""
    hang_after: float | None = None  # the job's own choice, which overrides the exporter's
    strides: Mapping[int, int] = field(default_factory=dict)  # One step in so many is timed.


@dataclass(frozen=True, slots=True)
class Gap:
    """Ranks that the view lacks."""

    ranks: tuple[int, ...]
    address: str | None
    reason: str
    remedy: str

    def to_json(self) -> dict[str, Any]:
        return {
            "ranks": list(self.ranks),
            "address": self.address,
            "reason": self.reason,
            "remedy": self.remedy,
        }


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
    if unseen and rendezvous_error:
        remedy = "name a store that every node reaches, with `gpuvitals run --rendezvous URL`"
        found.append(Gap(tuple(sorted(unseen)), None, f"rendezvous: {rendezvous_error}", remedy))
    elif unseen:
        remedy = "start them with `gpuvitals run`, and with the same --rendezvous if any"
        found.append(
            Gap(tuple(sorted(unseen)), None, "they have not joined the rendezvous", remedy)
        )
    return tuple(found)


@dataclass(frozen=True, slots=True)
class JobView:
    verdict: Verdict
    gatherer: bool = True  # whether this exporter made the verdict, and so exports it
    attempt: int = 0
    local: tuple[RankState, ...] = ()
    remote: tuple[RankState, ...] = ()  # only the gatherer has them
    lateness: Mapping[int, float] = field(default_factory=dict)
    nodes: tuple[Node, ...] = ()
    missing: tuple[Gap, ...] = ()
    lost_gpu_seconds: float = 0.0  # by this node's ranks
    dropped: Mapping[str, int] = field(default_factory=dict)  # garbage, by source
    rendezvous_error: str = ""
    made_at: float = 0.0  # time.monotonic()
    loopback_network: str | None = None  # set if the job shares this exporter's loopback

    def job_json(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict.to_json(),
            "missing": [gap.to_json() for gap in self.missing],
        }

    def rank_json(self, rank: int) -> dict[str, Any]:
        state = next(state for state in self.local if state.rank == rank)
        lateness = self.lateness.get(rank)
        return {
            "lateness_seconds": lateness and round(lateness, 6),
            "progress_age_seconds": None if state.ended else round(state.idle_seconds, 3),
            "sequence": [
                {"group": group.name, **{stage: getattr(group, stage) for stage in STAGES}}
                for group in state.groups
            ],
        }


JOB_SCHEMA_PROPERTIES: dict[str, Any] = {
    "verdict": VERDICT_SCHEMA,
    "missing": {
        "type": "array",
        "items": {
            "type": "object",
            "properties": {
                "ranks": {"type": "array", "items": {"type": "integer"}},
                "address": {"type": ["string", "null"]},
                "reason": {"type": "string"},
                "remedy": {"type": "string"},
            },
        },
    },
}
RANK_SCHEMA_PROPERTIES: dict[str, Any] = {
    "lateness_seconds": {
        "type": ["number", "null"],
        "description": "How long the rank keeps its peers waiting each step.",
    },
    "progress_age_seconds": {
        "type": ["number", "null"],
        "description": "Since the last step, batch or collective. Null once the rank has ended.",
    },
    "sequence": {
        "type": "array",
        "description": "The number of the last collective at each stage, by process group.",
        "items": {
            "type": "object",
            "properties": {
                "group": {"type": "string"},
                **{stage: {"type": ["integer", "null"]} for stage in STAGES},
            },
        },
    },
}
