"""Pauses in which a job makes no progress and is not hung.

Whether a rank works is told from what it does, never from what its functions are called. Forward
passes and the training thread's own I/O are sure signs. CPU time is a weaker one, since a loop that
waits for something burns it too, so it only delays the verdict.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from gpuvitals.jobs.verdicts.rendezvous import not_joined
from gpuvitals.jobs.verdicts.state import RankState
from gpuvitals.jobs.verdicts.wait_graph import WaitGraph
from gpuvitals.jobs.verdicts.wording import location, names, who

WORK = {
    "forward": "runs forward passes",
    "io": "reads or writes data",
    "cpu": "keeps a CPU busy",
    "helpers": "waits for busy threads or processes",
}
SURE_WORK = ("forward", "io")
_RECENT_SECONDS = 15.0

_CHECKPOINT_FILES = ("torch/serialization.py", "torch/distributed/checkpoint/", "safetensors/")
# Other files of _dynamo and _inductor are on the stack whenever compiled code runs.
_COMPILER_FILES = (
    "_dynamo/convert_frame.py",
    "_inductor/compile_fx.py",
    "_inductor/async_compile.py",
    "triton/compiler/",
    "torch/utils/cpp_extension.py",
)


class OtherRanks(NamedTuple):
    """How many of a job's ranks are not both alive and in sight, by the reason."""

    finished: int
    vanished: int
    never_seen: int
    unarrived: tuple[int, ...] = ()  # Those of the last that have not come to the job's store.

    @property
    def all_in_sight(self) -> bool:
        return not (self.vanished or self.never_seen)


def quiet_seconds(graph: WaitGraph, kinds: Collection[str], idle: float) -> float:
    """Returns the part of a pause of `idle` seconds since any rank did work of those kinds."""
    ages = (rank.work_ages.get(kind, idle) for rank in _free_to_work(graph) for kind in kinds)
    return min([idle, *ages])


def current_work(rank: RankState) -> str | None:
    """Says what the rank has just been seen to do in its pause, if anything."""
    recent = (rank.ended_seconds or 0.0) + min(_RECENT_SECONDS, rank.idle_seconds / 2)
    return next((WORK[kind] for kind in WORK if rank.work_ages.get(kind, recent) < recent), None)


def known_pause(live: Sequence[RankState], others: OtherRanks) -> str | None:
    """Says why the job makes no progress for now, if a reason is known."""
    graph = WaitGraph(live)
    if reason := long_operation(graph, others):
        return reason
    if absent := not_joined(graph):
        return f"waiting for {names(absent)} to join: {who(absent[0])} is{_where(absent[0])}"
    for rank in _free_to_work(graph):
        if work := current_work(rank):
            return f"{who(rank)} {work}{location(rank.stack)}"
    if joining := [rank for rank in live if rank.joined == "joining"]:
        return f"{who(joining[0])} waits for the others to join the process group"
    return None


def long_operation(graph: WaitGraph, others: OtherRanks) -> str | None:
    """Says what the job is in that is known to take long, even with no sign of work."""
    live = graph.ranks
    if all(map(_compile_or_checkpoint, live)):
        return f"{who(live[0])} {_compile_or_checkpoint(live[0])}"
    # A rank that waits in a checkpoint's collective does not explain why another stays away.
    working = [rank for rank in live if rank.rank not in graph.waiting]
    for rank in working:
        if activity := _compile_or_checkpoint(rank):
            return f"{who(rank)} {activity}"
    if any(rank.gpu_fault or rank.joined == "joining" for rank in live):
        return None
    if others.finished and not graph.waiting:
        return f"other ranks have finished, and {who(live[0])} goes on{location(live[0].stack)}"
    never_came = others.unarrived and not any(rank.steps for rank in live)
    if others.never_seen and not (others.vanished or working or never_came):
        return "every rank in sight waits, perhaps for a busy one that is out of sight"
    return None


def _free_to_work(graph: WaitGraph) -> list[RankState]:
    """A host that waits for another rank or for a failed GPU may spin, which is no work."""
    return [
        rank
        for rank in graph.ranks
        if rank.life == "running" and not rank.gpu_fault and rank.rank not in graph.waiting
    ]


def _where(rank: RankState) -> str:
    return location(rank.stack) or " starting"


def _compile_or_checkpoint(rank: RankState) -> str | None:
    for frame in rank.stack if rank.life == "running" else ():
        if any(part in frame.file for part in _COMPILER_FILES):
            return "is compiling"
        if any(part in frame.file for part in _CHECKPOINT_FILES):
            return "is saving or loading a checkpoint"
    return None
