"""A job that was ended from outside: cancelled, out of time, requeued, evicted or preempted.

Slurm sends SIGTERM to each task of such a job, and the kubelet to each pod that it ends. A launcher
passes that on, but it also sends SIGTERM to the survivors of a crash. What tells the two apart is
the order: a job was ended from outside if it was signalled before anything died.

    rank 0    SIGTERM 5.00 s ago         rank 0    ValueError 5.3 s ago
    rank 1    SIGTERM 4.99 s ago         rank 1    SIGTERM 5.0 s ago
    rank 2    RuntimeError 4.98 s ago    rank 2    SIGTERM 5.0 s ago
    cancelled; rank 2 lost its peers     failed

What a rank does once it is signalled makes no difference. It may save a checkpoint and exit with
any status, or carry on until SIGKILL follows.
"""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from gpuvitals.jobs.verdicts.hangs import blame, threshold
from gpuvitals.jobs.verdicts.model import MAX_EVIDENCE, Verdict
from gpuvitals.jobs.verdicts.rules import Rules
from gpuvitals.jobs.verdicts.state import RankState
from gpuvitals.jobs.verdicts.wait_graph import WaitGraph
from gpuvitals.jobs.verdicts.wording import PARTIAL_VIEW, duration, names, who

_SIGNAL_OF_ERROR = {
    **{name: name for name in ("SIGTERM", "SIGINT", "SIGHUP")},
    "KeyboardInterrupt": "SIGINT",
}
_LOST_PEER_ERRORS = ("RuntimeError", "DistBackendError", "DistNetworkError", "DistError")
_LONGEST_GRACE_SECONDS = 600.0  # A rank that lived on for longer had got over the signal.
_TOGETHER_SECONDS = 0.35  # This is a little more than a heartbeat.
_SKEW_SECONDS = 0.15  # What happens on another node seems later by the delay of its report.


def outside_end(
    ranks: Sequence[RankState], world_size: int, rules: Rules, previous: Verdict | None
) -> Verdict | None:
    """Returns `cancelled`, or `failed` for a job that was hung when it was ended."""
    if not any(rank.ended for rank in ranks):
        return None
    before = previous and replace(previous, summary=previous.summary.partition(PARTIAL_VIEW)[0])
    lost_ratio = None if all(rank.ended for rank in ranks) else 1.0
    told = _signalled_first(ranks, world_size) or _killed_as_a_whole(ranks, before)
    # The nodes that were ended take their exporters, and so the evidence, with them.
    still_stands = len(ranks) < world_size and not any(map(_failed_by_itself, ranks))
    if before and before.ended_by and (told or still_stands):
        return replace(before, lost_ratio=lost_ratio)
    if not told:
        return before if before and _may_be_an_outside_end(ranks, rules, before) else None
    name = _signal(told[0]) or "SIGKILL"
    if before is None or before.state == "starting":  # This exporter did not see the job run.
        before = _hang_at_the_end(ranks, world_size, rules, _signal_age(told[0]))
    elif before.state == "hung" and _stalled_since(ranks, rules, _signal_age(told[0])):
        before = None
    verdict = _verdict(ranks, told, name, before)
    return replace(verdict, ended_by=name, lost_ratio=lost_ratio)


def _verdict(
    ranks: Sequence[RankState], told: Sequence[RankState], name: str, before: Verdict | None
) -> Verdict:
    if before and before.state == "hung":
        summary = f"ended from outside by {name} during a hang: {before.summary}"
        return replace(before, state="failed", summary=summary)
    summary = f"ended from outside by {name} after {max(rank.steps for rank in ranks)} steps"
    first = f"{name} came before any rank had failed, first to {who(told[0])}"
    evidence = (first,) if _signal(told[0]) else (f"{names(told)} were killed at once",)
    if before and before.state in ("straggler", "slow"):
        return replace(
            before,
            state="cancelled",
            summary=f"{summary}; until then, {before.summary}",
            evidence=(*evidence, *before.evidence)[:MAX_EVIDENCE],
        )
    return Verdict("cancelled", summary, evidence=evidence)


def _age(rank: RankState) -> float:
    return rank.ended_seconds or 0.0


def _noted_in_time(rank: RankState) -> bool:
    """Whether a signal was noted that can be why the rank ended, or is about to."""
    if rank.end_signal_seconds is None or (rank.end_signal == "SIGKILL" and rank.out_of_memory):
        return False
    earlier_by = rank.end_signal_seconds - _age(rank)
    # Only a rank that noted its own end has a moment that a later signal can be compared with.
    noted_its_end = rank.life in ("crashed", "finished")
    return (earlier_by > -0.001 or not noted_its_end) and earlier_by < _LONGEST_GRACE_SECONDS


def _signal(rank: RankState) -> str:
    """The signal that told the rank to end, from its probe or else from how it died."""
    return rank.end_signal if _noted_in_time(rank) else _SIGNAL_OF_ERROR.get(rank.error, "")


def _signal_age(rank: RankState) -> float:
    return (rank.end_signal_seconds or 0.0) if _noted_in_time(rank) else _age(rank)


def _died_untold(rank: RankState) -> bool:
    return rank.life in ("crashed", "killed") and not _signal(rank)


def _lost_its_peers(rank: RankState) -> bool:
    return rank.error in _LOST_PEER_ERRORS and not (rank.dead_worker or rank.out_of_memory)


def _failed_by_itself(rank: RankState) -> bool:
    """False for the ends that can follow a peer's: an error, NCCL's abort, a launcher's SIGKILL."""
    has_reason = rank.life == "crashed" or rank.error not in ("", "SIGKILL", "SIGABRT")
    has_reason = has_reason or bool(rank.out_of_memory)
    return _died_untold(rank) and has_reason and not _lost_its_peers(rank)


def _signalled_first(ranks: Sequence[RankState], world_size: int) -> list[RankState]:
    """Returns the ranks that were told to end before any had died, the earliest first."""
    told = sorted(filter(_signal, ranks), key=_signal_age, reverse=True)
    deaths = [rank for rank in ranks if _died_untold(rank)]
    if not told or not (deaths or any(rank.ended for rank in told)):
        return []
    # A rank that crashes before it has a page leaves no trace, only its launcher's SIGTERM.
    if len(ranks) < world_size and not any(rank.steps for rank in ranks):
        return []
    oldest = {(_lost_its_peers(r), r.node): r for r in sorted(deaths, key=_age)}.values()
    first = [rank for rank in told if all(_came_before(rank, death) for death in oldest)]
    # A scheduler ends all the ranks of a node or a pod. A signal to just one of them breaks a job.
    if len(first) == 1 and sum((r.node, r.pod) == (first[0].node, first[0].pod) for r in ranks) > 1:
        return []
    return first


def _came_before(told: RankState, death: RankState) -> bool:
    """A lost peer is noticed at once. Any other death may be why a launcher sent the signal."""
    earlier_by = _signal_age(told) - _age(death)
    if _lost_its_peers(death):
        return earlier_by > (0.0 if death.node == told.node else -_SKEW_SECONDS)
    return earlier_by > _TOGETHER_SECONDS


def _killed_as_a_whole(ranks: Sequence[RankState], before: Verdict | None) -> list[RankState]:
    """Returns the ranks if SIGKILL came with no warning, and cannot have been the kernel's.

    Slurm ends a suspended job so. And nodes do not run out of memory at the same moment.
    """
    killed = [rank for rank in ranks if rank.life == "killed" and rank.error in ("", "SIGKILL")]
    if any(rank.out_of_memory for rank in killed):
        return []
    if before and (before.state == "suspended" or before.ended_by == "SIGKILL"):
        still_stopped = sum(rank.life == "stopped" for rank in ranks)
        return killed if len(killed) + still_stopped == len(ranks) else []
    if len(killed) < len(ranks):
        return []
    ages = [_age(rank) for rank in killed]
    nodes = {rank.node for rank in killed if rank.error == "SIGKILL"}
    return killed if len(nodes) > 1 and max(ages) - min(ages) < _TOGETHER_SECONDS else []


def _may_be_an_outside_end(ranks: Sequence[RankState], rules: Rules, before: Verdict) -> bool:
    """Whether to keep the last verdict for a moment, until every rank has been read again.

    The alert on a failure fires at the first scrape, so `failed` must not show on the way.
    """
    dead = [rank for rank in ranks if rank.life in ("crashed", "killed")]
    if not dead or before.state == "failed" or all(rank.ended for rank in ranks):
        return False
    return max(map(_age, dead)) < rules.settle_seconds and not any(map(_failed_by_itself, dead))


def _stalled_since(ranks: Sequence[RankState], rules: Rules, ago: float) -> bool:
    """Whether the signal came before the hang, as when ranks wait for their SIGKILL."""
    idle_then = max(rank.idle_seconds for rank in ranks) - ago
    return ago > rules.settle_seconds and idle_then < threshold(ranks, rules)


def _hang_at_the_end(
    ranks: Sequence[RankState], world_size: int, rules: Rules, ago: float
) -> Verdict | None:
    """Judges the ranks as they were `ago` seconds before, from what their pages still say."""
    then = [
        replace(
            rank,
            life="running",
            ended_seconds=None,
            idle_seconds=max(rank.idle_seconds - ago, 0.0),
            heartbeat_seconds=max(rank.heartbeat_seconds - ago, 0.0),
        )
        for rank in ranks
        if rank.life != "finished"
    ]
    idle = min((rank.idle_seconds for rank in then), default=0.0)
    if not then or all(rank.silent for rank in then) or idle < threshold(then, rules):
        return None
    graph = WaitGraph(then)
    if not graph.waiting:  # It may have been a pause that the job was entitled to.
        return None
    found = blame(graph, len(ranks) >= world_size)
    if found.culprits and found.culprits[0].silent:  # Its page cannot tell these two apart.
        reason = f"{who(found.culprits[0])} was stopped, or stuck in native code"
        found = found._replace(reason=reason, cause="unknown", advice="")
    return found.verdict("hung", f"no progress for {duration(idle)}: ", then, 1.0)
