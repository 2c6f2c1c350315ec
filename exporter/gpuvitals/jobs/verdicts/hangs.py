"""A job that has stopped making progress: who holds it up, and why.

Two ordered lists of rules decide, and in each the first rule that applies wins. `_BLAME_RULES`
finds the culprits, or a fault of the whole job. `_STUCK_RULES` gives the cause for a culprit.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gpuvitals.jobs.verdicts.model import Cause, State, Verdict
from gpuvitals.jobs.verdicts.pauses import OtherRanks, known_pause
from gpuvitals.jobs.verdicts.rules import Rules
from gpuvitals.jobs.verdicts.state import RankState, Stack
from gpuvitals.jobs.verdicts.wait_graph import Absence, GroupMember, WaitGraph, skipped
from gpuvitals.jobs.verdicts.wording import (
    also,
    collective,
    duration,
    group_name,
    location,
    names,
    who,
)

_SAME_SIZE_OPS = ("all_reduce", "broadcast", "reduce")


class Blame(NamedTuple):
    reason: str
    cause: Cause
    culprits: Sequence[RankState] = ()
    evidence: tuple[str, ...] = ()
    group: str | None = None

    def verdict(self, state: State, lead: str, stack: Stack, lost_ratio: float | None) -> Verdict:
        """The verdict shows `stack` only if there is no culprit."""
        reason, cause, culprits, evidence, group = self
        numbers = tuple(rank.rank for rank in culprits)
        stack = culprits[0].stack if culprits else stack
        return Verdict(state, lead + reason, numbers, cause, evidence, group, stack, lost_ratio)


def threshold(ranks: Sequence[RankState], rules: Rules) -> float:
    """Returns the seconds without progress after which the job is hung."""
    if rules.hang_after is not None:
        return rules.hang_after
    # The least pause counts, since a rank may wait for any time while another makes progress.
    longest = rules.hang_longest_pauses * min(rank.longest_pause_seconds for rank in ranks)
    if max(rank.steps for rank in ranks) <= rules.warm_up_steps:
        return max(rules.hang_seconds_starting, longest)
    step = max((rank.pace.step_seconds for rank in ranks if rank.pace), default=0.0)
    return max(rules.hang_seconds, rules.hang_steps * step, longest)


def hang(
    live: Sequence[RankState], rules: Rules, others: OtherRanks, was_hung: bool = False
) -> Verdict | None:
    limit = threshold(live, rules)
    # The watchdog's abort lets a host fetch another batch, which does not end the hang.
    idle = min(max(r.idle_seconds, r.blocked_seconds if was_hung else 0.0) for r in live)
    frozen = [r.idle_seconds for r in live if r.life == "stopped" and r.idle_seconds >= limit]
    if frozen:  # A stopped rank is a hang even if the others carry on without it.
        idle = max(frozen)
    elif idle < limit or (idle < limit + rules.known_pause_seconds and known_pause(live, others)):
        return None
    found = blame(WaitGraph(live), others.all_in_sight)
    return found.verdict("hung", f"no progress for {duration(idle)}: ", live[0].stack, 1.0)


def blame(graph: WaitGraph, complete: bool) -> Blame:
    """Finds what holds the job up. `complete` says that no rank is out of sight."""
    return next(found for rule in _BLAME_RULES if (found := rule(graph, complete)))


def _holding_up(graph: WaitGraph, complete: bool) -> Blame | None:
    stopped = [rank for rank in graph.ranks if rank.life == "stopped"]
    return _name(stopped or [absence.member.rank for absence in graph.blockers()], graph)


def _skipping(graph: WaitGraph, complete: bool) -> Blame | None:
    return _name([a.member.rank for _, a in sorted(graph.absences.items()) if skipped(a)], graph)


def _disagreeing(graph: WaitGraph, complete: bool) -> Blame | None:
    return next(filter(None, map(_disagreement, graph.all_inside)), None)


def _unlike_the_rest(graph: WaitGraph, complete: bool) -> Blame | None:
    """A symptom names ranks only if some others lack it, or if the job has one rank."""
    ranks = graph.ranks
    for suspects in (
        [rank for rank in ranks if rank.gpu_fault],
        [rank for rank in ranks if rank.silent],
        [rank for rank in ranks if rank.rank in graph.behind],
        [rank for rank in ranks if rank.rank not in graph.waiting],
        [rank for rank in ranks if rank.phase == "dataloader"],
    ):
        if suspects and (len(suspects) < len(ranks) or (complete and len(ranks) == 1)):
            return _name(suspects, graph)
    return None


def _deadlock(graph: WaitGraph, complete: bool) -> Blame | None:
    cycle = [absence for absence in graph.absences.values() if not absence.member.pending][:4]
    if len(cycle) < 2 or graph.all_inside or not complete:
        return None
    evidence = tuple(line for absence in cycle for line in list(absence_evidence(absence))[:2])
    reason = "ranks wait for each other in different groups: their order of collectives differs"
    return Blame(reason, "mismatch", (), evidence)


def _unfinished_collective(graph: WaitGraph, complete: bool) -> Blame | None:
    if not graph.all_inside:
        return None
    group = graph.all_inside[0][0].group
    everyone = "every rank" if len(graph.all_inside[0]) >= group.size else "every visible rank"
    reason = f"{everyone} issued {collective(group)}, and none finished it"
    return Blame(reason, "unknown", group=group_name(group))


def _all_loading(graph: WaitGraph, complete: bool) -> Blame | None:
    reason = f"every rank waits for its DataLoader{location(graph.ranks[0].stack)}"
    loading = all(rank.phase == "dataloader" for rank in graph.ranks)
    return Blame(reason, "dataloader") if loading else None


def _unexplained(graph: WaitGraph, complete: bool) -> Blame:
    first = graph.ranks[0]
    idle = f"no rank waits for another; {who(first)} is{location(first.stack) or ' idle'}"
    return Blame("every visible rank waits for another" if graph.waiting else idle, "unknown")


_BLAME_RULES: tuple[Callable[[WaitGraph, bool], Blame | None], ...] = (
    _holding_up,
    _skipping,
    _disagreeing,
    _unlike_the_rest,
    _deadlock,
    _unfinished_collective,
    _all_loading,
    _unexplained,
)


def _stopped(rank: RankState, absence: Absence | None) -> str | None:
    reason = "is stopped by a signal, a debugger or a frozen cgroup"
    return reason if rank.life == "stopped" else None


def _gpu_fault(rank: RankState, absence: Absence | None) -> str | None:
    return f"is stuck, and its GPU reports {rank.gpu_fault}" if rank.gpu_fault else None


def _never_started(rank: RankState, absence: Absence | None) -> str | None:
    reason = "issued a collective that its GPU never started"
    return reason if absence and absence.on_device else None


def _skipped(rank: RankState, absence: Absence | None) -> str | None:
    if absence and skipped(absence):
        return f"has skipped a collective of group {group_name(absence.member.group)}"
    return None


def _loading(rank: RankState, absence: Absence | None) -> str | None:
    reason = f"is stuck waiting for its DataLoader{location(rank.stack)}"
    return reason if rank.phase == "dataloader" else None


def _holding_the_gil(rank: RankState, absence: Absence | None) -> str | None:
    return "is stuck in native code that holds the GIL" if rank.silent else None


def _waiting_for_its_gpu(rank: RankState, absence: Absence | None) -> str | None:
    if absence and absence.member.group.completed is not None and absence.member.pending:
        return f"is blocked{location(rank.stack)} with collectives still on its GPU"
    return None


# A rule is given the culprit, and the collective that it is absent from if there is one.
_STUCK_RULES: tuple[tuple[Cause, Callable[[RankState, Absence | None], str | None]], ...] = (
    ("stopped", _stopped),
    ("gpu", _gpu_fault),
    ("gpu", _never_started),
    ("mismatch", _skipped),
    ("dataloader", _loading),
    ("compute", _holding_the_gil),
    ("unknown", _waiting_for_its_gpu),
    ("compute", lambda rank, _: f"is stuck{location(rank.stack) or ' outside any collective'}"),
)


def _name(culprits: list[RankState], graph: WaitGraph) -> Blame | None:
    """Blames the culprits, if there are any, for the cause of the first."""
    if not culprits:
        return None
    first = culprits[0]
    if (behind := graph.behind.get(first.rank)) and not first.gpu_fault:
        stuck, peers = behind.member.group, names(member.rank for member in behind.present)
        reason = f"{who(first)} has a GPU that never finished {collective(stuck)}{also(culprits)}"
        return Blame(reason, "gpu", culprits, (f"{peers} finished it",), group_name(stuck))
    absence = graph.absences.get(first.rank)
    cause, reason = next((c, why) for c, rule in _STUCK_RULES if (why := rule(first, absence)))
    evidence = tuple(absence_evidence(absence)) if absence else ()
    group = group_name(absence.present[0].group) if absence else None
    return Blame(f"{who(first)} {reason}{also(culprits)}", cause, culprits, evidence, group)


def absence_evidence(absence: Absence) -> Iterator[str]:
    def numbers(member: GroupMember) -> str:
        group = member.group
        counts = {"issued": group.enqueued, "started": group.started, "completed": group.completed}
        known = ", ".join(f"{name} {n}" for name, n in counts.items() if n is not None)
        return f"{known}; {member.rank.steps} steps done"

    peer = absence.present[0]
    yield f"{names(member.rank for member in absence.present)} reached {collective(peer.group)}"
    yield f"rank {absence.member.rank.rank} in that group: {numbers(absence.member)}"
    yield f"rank {peer.rank.rank} in that group: {numbers(peer)}"


def _disagreement(members: list[GroupMember]) -> Blame | None:
    """Every member is in the same collective by number, but they differ on what it is."""
    calls: dict[str, list[RankState]] = {}
    for rank, group in members:
        _, op, size = group.current
        if not op or group.current.number != members[0].group.current.number:
            return None
        call = f"{op} of {size} bytes" if op in _SAME_SIZE_OPS and size is not None else op
        calls.setdefault(call, []).append(rank)
    if len(calls) == 1:
        return None
    group = members[0].group
    by_count = sorted(calls.items(), key=lambda item: len(item[1]))
    evidence = tuple(f"{names(ranks)} called {call}" for call, ranks in by_count[:8])
    fewest_steps = min(member.rank.steps for member in members)
    fewest_issued = min(member.group.enqueued for member in members)
    if ahead := [r for r, g in members if r.steps > fewest_steps and g.enqueued == fewest_issued]:
        reason = f"{who(ahead[0])} has skipped a collective of group {group_name(group)}"
        steps = f"it has done {ahead[0].steps} steps, and others {fewest_steps}"
        return Blame(reason + also(ahead), "mismatch", ahead, (*evidence, steps), group_name(group))
    number = group.current.number
    reason = f"the ranks disagree on collective #{number} of group {group_name(group)}"
    return Blame(
        f"{reason} ({'; '.join(evidence[:2])})", "mismatch", (), evidence, group_name(group)
    )
