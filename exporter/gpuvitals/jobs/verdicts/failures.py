"""A job that has lost ranks, and the search for the first rank to fail.

One death brings down the rest: their collectives raise or abort, and the launcher sends SIGTERM to
those that remain. The moments of death alone do not give the order, because a dying process closes
its sockets long before it is gone. So the search sets aside the victims, whose collective failed,
and the ranks that outlived the earliest death by more than a teardown. Among the rest it prefers
the earliest that was not asked to end and left a reason, such as an exception or a signal. Only
where there is no such reason do the moments decide. Ranks that ended alike are named together.

For example:

    rank 0    5.0 s ago    DistBackendError in a collective    a victim, though it ended first
    rank 1    4.9 s ago    SIGTERM                             asked to end by the launcher
    rank 2    3.0 s ago    SIGKILL                             the culprit, which was slow to die

If the earliest to die had long been waiting in a collective, it timed out. The job was hung before
it failed, and the rules for a hang name the culprit.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from gpuvitals.jobs.verdicts import deaths, skips
from gpuvitals.jobs.verdicts.blame import Blame
from gpuvitals.jobs.verdicts.hangs import absence_evidence, blame
from gpuvitals.jobs.verdicts.model import Verdict
from gpuvitals.jobs.verdicts.stalls import Stall, graph_of, stall_seconds
from gpuvitals.jobs.verdicts.state import RankState
from gpuvitals.jobs.verdicts.wait_graph import WaitGraph, skipped
from gpuvitals.jobs.verdicts.wording import also, names, rank_list, who

_COMMUNICATION_ERRORS = ("RuntimeError", "DistBackendError", "DistNetworkError", "DistError")
_ASKED_TO_END = ("SIGTERM", "SIGINT", "SIGHUP", "KeyboardInterrupt")
_TOGETHER_SECONDS = 0.35  # This is a little more than a heartbeat.
_PRECISELY_TOGETHER_SECONDS = 0.02
_TEARDOWN_SECONDS = 10.0  # A dying process may close its sockets this long before it is gone.


def failure(
    ranks: Sequence[RankState],
    world_size: int,
    vanished: Collection[int],
    stall: Stall = (),
    unarrived: Sequence[int] = (),
) -> Verdict | None:
    """`vanished` are the ranks of nodes that answered before and no longer do."""
    if not any(rank.ended for rank in ranks):
        return None
    graph = WaitGraph(ranks)
    dead = [rank for rank in ranks if rank.life in ("crashed", "killed")]
    left_early = _left_early(graph)
    if not dead and not left_early:
        return None
    lost_ratio = None if all(rank.ended for rank in ranks) else 1.0
    victims = [rank for rank in dead if _is_victim(rank, graph, bool(left_early))]
    in_stall = graph_of(stall) if stall else graph
    if not left_early and (timed_out := _timed_out(dead, in_stall, bool(stall))):
        found = blame(in_stall, len(ranks) >= world_size, unarrived)
        lead = f"{who(timed_out)} ended during a hang: "
        return found.verdict("failed", lead, in_stall.ranks, lost_ratio)
    culprits = _first_to_fail(dead, left_early, victims)
    cancelled = len(culprits) == len(ranks) and any(r.error in _ASKED_TO_END for r in culprits)
    if culprits and (world_size == 1 or (len(culprits) < world_size and not cancelled)):
        found = _name_culprits(culprits, dead, graph)
    elif not culprits and victims and vanished:
        summary = f"the node of {rank_list(vanished)} vanished, and {names(victims)} lost touch"
        advice = "See whether that node rebooted or lost its network, and restart without it."
        found = Blame(summary, "exited", advice, unseen=tuple(sorted(vanished)))
    else:
        found = _without_culprit(dead or left_early, victims, graph)
    # torch reports a dead worker at whatever line the rank happens to run, which would mislead.
    shown = [replace(r, stack=()) if r.dead_worker else r for r in ranks]
    by_number = {rank.rank: rank for rank in shown}
    found = found._replace(culprits=[by_number[rank.rank] for rank in found.culprits])
    return found.verdict("failed", "", sorted(shown, key=_age, reverse=True), lost_ratio)


def _age(rank: RankState) -> float:
    return rank.ended_seconds or 0.0


def _left_early(graph: WaitGraph) -> list[RankState]:
    """Returns the ranks that finished, leaving peers in a collective that can never complete."""
    if "finished" not in {rank.life for rank in graph.ranks}:
        return []
    left: dict[int, RankState] = {}
    for members in graph.groups.values():
        if not any(rank.life == "finished" for rank, _ in members):
            continue
        # On a step that is not timed, gloo counts the collective that failed as completed.
        needing = [
            member.group.enqueued
            for member in members
            if member.rank.life != "finished"
            and (member.pending or member.rank.error in _COMMUNICATION_ERRORS)
        ]
        needed = max(needing, default=0)
        left |= {r.rank: r for r, own in members if r.life == "finished" and own.enqueued < needed}
    return [left[number] for number in sorted(left)]


def _is_victim(rank: RankState, graph: WaitGraph, was_left: bool) -> bool:
    """Whether the rank ended because a collective failed. NCCL's watchdog aborts; gloo raises."""
    if _has_own_reason(rank):
        return False
    failed = rank.error in _COMMUNICATION_ERRORS or rank.error == "SIGABRT"
    return rank.error.startswith("Dist") or (failed and (was_left or rank.rank in graph.waiting))


def _has_own_reason(rank: RankState) -> bool:
    """torch reports some of these as a plain RuntimeError, as it does a failed collective."""
    return bool(rank.dead_worker or rank.out_of_memory)


def _timed_out(dead: list[RankState], graph: WaitGraph, saw_stall: bool) -> RankState | None:
    """Returns the first to die if it had long been waiting, which makes its death a symptom."""
    limit = stall_seconds(graph.ranks)
    # Without a precise moment, a rank that fell silent seems to have ended when it did.
    silent = {rank.rank for rank in graph.ranks if rank.silent and not rank.ended}
    for rank in _earliest([r for r in dead if r.ended_precisely or r.rank not in silent]):
        if _has_own_reason(rank):
            continue
        was_idle = saw_stall or rank.idle_seconds - _age(rank) > limit
        # The abort that ends a wait on NCCL lets the host move on, but completes nothing.
        was_blocked = rank.blocked_seconds - _age(rank) > limit
        if was_blocked or (was_idle and rank.rank in graph.waiting):
            return rank
    return None


def _first_to_fail(
    dead: list[RankState], left_early: list[RankState], victims: list[RankState]
) -> list[RankState]:
    """Returns the ranks that ended of their own accord, before any other did."""
    set_aside = {rank.rank for rank in victims}
    suspects = [rank for rank in dead if rank.rank not in set_aside] + left_early
    earliest = max(map(_age, suspects + victims))
    suspects = [rank for rank in suspects if earliest - _age(rank) < _TEARDOWN_SECONDS]
    # A launcher ends the survivors with SIGTERM, so that names a rank only if nothing else does.
    unasked = [rank for rank in suspects if rank.error not in _ASKED_TO_END]
    close = _earliest(unasked, _TOGETHER_SECONDS)
    if sure := [rank for rank in close if rank.error and _has_own_reason(rank)]:
        return [rank for rank in sure if _ending(rank) == _ending(sure[0])]
    if with_reason := [rank for rank in close if rank.error or rank.life != "killed"]:
        # DDP reports a lost peer as a plain RuntimeError, from wherever it happens to wait.
        vague = with_reason[0].error in _COMMUNICATION_ERRORS
        others = [rank for rank in close if rank.error not in _COMMUNICATION_ERRORS]
        sooner = [r for r in others if r.error or _age(r) >= _age(with_reason[0])]
        lead = sooner[0] if vague and sooner else with_reason[0]
        return [rank for rank in close if _ending(rank) == _ending(lead)]
    first = _earliest(suspects)
    if all(rank.error not in _ASKED_TO_END for rank in first):
        return first
    if victims:  # SIGTERM then names a rank only if it came before the victims ended.
        return first if earliest - _age(first[0]) < _PRECISELY_TOGETHER_SECONDS else []
    return _earliest(suspects, _TEARDOWN_SECONDS)  # Cancelled ranks take their own time to end.


def _ending(rank: RankState) -> tuple[object, ...]:
    return rank.life, rank.error, rank.stack[:1] if rank.life == "crashed" else ()


def _earliest(ranks: list[RankState], tolerance: float | None = None) -> list[RankState]:
    """Returns the ranks that may have ended first, given how well their moments are known."""
    if tolerance is None:
        precise = all(rank.ended_precisely for rank in ranks)
        tolerance = _PRECISELY_TOGETHER_SECONDS if precise else _TOGETHER_SECONDS
    ordered = sorted(ranks, key=_age, reverse=True)
    return [rank for rank in ordered if _age(ordered[0]) - _age(rank) <= tolerance]


def _name_culprits(culprits: list[RankState], dead: list[RankState], graph: WaitGraph) -> Blame:
    first = culprits[0]
    absence = graph.absences.get(first.rank)
    cause, reason, advice = deaths.explain(first)
    evidence = list(deaths.evidence(first))
    if cause == "exited" and first.life == "finished":
        if skip := next((s for s in skips.skips(graph.ranks) if s.rank is first), None):
            cause, reason, advice = "mismatch", f"{skip.what}, and {reason}", skips.ADVICE
            evidence.append(skip.evidence)
        elif absence and skipped(absence):
            cause, reason, advice = "mismatch", f"skipped a collective and {reason}", skips.ADVICE
    if absence:
        evidence.extend(absence_evidence(absence))
    named = {rank.rank for rank in culprits}
    if followers := [rank for rank in dead if rank.rank not in named]:
        evidence.append(f"{names(followers)} went down with it")
    summary = f"{who(first)} {reason}{also(culprits)}"
    return Blame(summary, cause, advice, culprits, tuple(evidence))


def _without_culprit(ended: list[RankState], victims: list[RankState], graph: WaitGraph) -> Blame:
    first = max(ended, key=_age)
    cause, reason, advice = deaths.explain(first)
    evidence = list(deaths.evidence(first))
    lead = f"{names(ended)} ended together"
    if victims:
        joining = first.joined == "joining"
        cause = "rendezvous" if joining else "unknown"
        lead = "joining the process group failed" if joining else "a collective failed"
        evidence.extend(f"{who(s.rank)} {s.what}" for s in skips.skips(graph.ranks)[:4])
    return Blame(f"{lead}: {who(first)} {reason}", cause, advice, evidence=tuple(evidence))
