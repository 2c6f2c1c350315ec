"""What one exporter tells another about a job: the body of /peer."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlencode

from gpuvitals.jobs.peers.checks import choice, count, optional, ratio, seconds, several, text
from gpuvitals.jobs.peers.model import MAX_GAPS, Gap, JobView
from gpuvitals.jobs.verdicts.model import CAUSES, STATES, Verdict
from gpuvitals.jobs.verdicts.pace import MAX_WAITS
from gpuvitals.jobs.verdicts.state import (
    LIVES,
    Frame,
    GroupPace,
    GroupState,
    Pace,
    RankState,
    Spread,
)
from gpuvitals.probe.formats.layout import MAX_GROUPS

PATH = "/peer"
VERSION = 1
MAX_BYTES = 2 << 20
MAX_RANKS = 512  # of one node
_MAX_FRAMES = 64
_MAX_CULPRITS = 1024
_MAX_EVIDENCE = 16
_MAX_GAPS = MAX_GAPS + 2  # With the other nodes, and the ranks that never joined.
_MAX_LINE = 1000


@dataclass(frozen=True, slots=True)
class Report:
    ranks: tuple[RankState, ...]
    verdict: Verdict
    age: float = 0.0  # of the peer's sample, when it answered
    lateness: Mapping[int, float] = field(default_factory=dict)  # of the ranks of who asked
    missing: tuple[Gap, ...] = ()


def request_path(job_id: str, asking_rank: int, detail: bool = False) -> str:
    query = {"job": job_id, "rank": asking_rank, **({"detail": 1} if detail else {})}
    return f"{PATH}?{urlencode(query)}"


def encode(job_id: str, view: JobView, age: float, asking: Collection[int]) -> dict[str, Any]:
    verdict = view.verdict
    return {
        "version": VERSION,
        "job_id": job_id,
        "attempt": view.attempt,
        "age": age,
        "ranks": [_rank_json(rank) for rank in view.local[:MAX_RANKS]],
        "verdict": replace(verdict, ranks=verdict.ranks[:_MAX_CULPRITS]).to_json(),
        "lateness": [[rank, view.lateness[rank]] for rank in asking if rank in view.lateness],
        "missing": [replace(gap, ranks=gap.ranks[:MAX_RANKS]).to_json() for gap in view.missing],
    }


class OtherAttemptError(Exception):
    """The peer is sound, but has the job before or after a restart."""


def decode(value: Any, job_id: str, attempt: int, ranks: Collection[int]) -> Report:
    """Raises ValueError for garbage. A peer speaks only for the `ranks` that it enrolled."""
    try:
        if value["version"] != VERSION:
            raise ValueError("it is of another version")
        if value["job_id"] != job_id:
            raise ValueError("it is about another job")
        if count(value["attempt"]) != attempt:
            raise OtherAttemptError
        own = set(ranks)
        states = {s.rank: s for s in several(_rank, value["ranks"], MAX_RANKS) if s.rank in own}
        lateness = dict(several(_numbered_seconds, value["lateness"], MAX_RANKS))
        verdict = _verdict(value["verdict"])
        missing = several(_gap, value["missing"], _MAX_GAPS)
        return Report(tuple(states.values()), verdict, seconds(value["age"]), lateness, missing)
    except (TypeError, LookupError) as error:
        raise ValueError("it is malformed") from error


def _numbered_seconds(value: Any) -> tuple[int, float]:
    return count(value[0]), seconds(value[1])


def _gap(value: Any) -> Gap:
    ranks, address = several(count, value["ranks"], MAX_RANKS), optional(text, value["address"])
    return Gap(ranks, address, text(value["reason"], _MAX_LINE), text(value["remedy"], _MAX_LINE))


def _verdict(value: Any) -> Verdict:
    frames = several(lambda f: [f["file"], f["line"], f["function"]], value["stack"], _MAX_FRAMES)
    return Verdict(
        state=choice(value["state"], STATES),
        summary=text(value["summary"], _MAX_LINE),
        ranks=several(count, value["ranks"], _MAX_CULPRITS),
        cause=optional(lambda cause: choice(cause, CAUSES), value["cause"]),
        evidence=several(lambda line: text(line, _MAX_LINE), value["evidence"], _MAX_EVIDENCE),
        group=optional(text, value["group"]),
        stack=tuple(map(_frame, frames)),
        lost_ratio=optional(ratio, value["lost_ratio"]),
    )


def _frame(value: Any) -> Frame:
    return Frame(text(value[0]), count(value[1]), text(value[2]))


def _spread(value: Any) -> Spread:
    return Spread(*several(seconds, value, 3))


def _optional_count(value: object) -> int | None:
    return optional(count, value)


def _optional_seconds(value: object) -> float | None:
    return optional(seconds, value)


# For each model, the check of every field that is sent.
_GROUP = {
    **dict.fromkeys(("name", "label", "last_op", "oldest_op"), text),
    **dict.fromkeys(("size", "enqueued", "first_rank", "stride", "transfers"), count),
    **dict.fromkeys(("completed", "started", "last_bytes"), _optional_count),
    **dict.fromkeys(("at_step_end", "oldest_bytes"), _optional_count),
    "pending": bool,
}
_GROUP_PACE = {"name": text, "wait": _spread, "usual_wait": _optional_seconds}
_PACE = {
    "steps": count,
    "step_seconds": seconds,
    "loader_seconds": seconds,
    "wait": _spread,
    "waits": lambda value: several(_numbered_seconds, value, MAX_WAITS),
    "long_wait": lambda value: optional(_spread, value),
    "work_grown": seconds,
    "step_grown": _optional_seconds,
    "in_graphs": bool,
    "groups": lambda value: several(_group_pace, value, MAX_GROUPS),
}
_RANK = {
    **dict.fromkeys(("rank", "steps", "batches"), count),
    **dict.fromkeys(("node", "gpu_uuid", "gpu_throttle", "gpu_fault", "phase", "error"), text),
    **dict.fromkeys(("pid", "gpu"), _optional_count),
    **dict.fromkeys(("idle_seconds", "heartbeat_seconds", "longest_pause_seconds"), seconds),
    **dict.fromkeys(("gpu_clock_ratio", "ended_seconds"), _optional_seconds),
    "blocked_seconds": seconds,
    "ended_precisely": bool,
    "life": lambda value: choice(value, LIVES),
    "stack": lambda value: several(_frame, value, _MAX_FRAMES),
    "groups": lambda value: several(_group, value, MAX_GROUPS),
    "pace": lambda value: optional(_pace, value),
}


def _checked(value: Any, checks: Mapping[str, Any]) -> dict[str, Any]:
    """A field that an older exporter does not send keeps its default."""
    return {name: check(value[name]) for name, check in checks.items() if name in value}


def _group(value: Any) -> GroupState:
    return GroupState(**_checked(value, _GROUP))


def _group_pace(value: Any) -> GroupPace:
    return GroupPace(**_checked(value, _GROUP_PACE))


def _pace(value: Any) -> Pace:
    return Pace(**_checked(value, _PACE))


def _rank(value: Any) -> RankState:
    return RankState(**_checked(value, _RANK))


def _fields(model: object, names: Collection[str]) -> dict[str, Any]:
    return {name: getattr(model, name) for name in names}


def _rank_json(rank: RankState) -> dict[str, Any]:
    value = _fields(rank, _RANK)
    value["stack"] = rank.stack[:_MAX_FRAMES]
    value["groups"] = [_fields(group, _GROUP) for group in rank.groups]
    if rank.pace:
        groups = [_fields(group, _GROUP_PACE) for group in rank.pace.groups]
        value["pace"] = _fields(rank.pace, _PACE) | {"groups": groups}
    return value
