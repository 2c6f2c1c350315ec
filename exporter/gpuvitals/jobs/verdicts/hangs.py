"""A job that has stopped making progress: who holds it up, and why.

Two ordered lists of rules decide, and in each the first rule that applies wins. `_BLAME_RULES`
finds the culprits, or a fault of the whole job. `_STUCK_RULES` gives the cause for a culprit.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from gpuvitals.jobs.verdicts import skips
from gpuvitals.jobs.verdicts.blame import Blame
from gpuvitals.jobs.verdicts.model import Cause, Verdict
from gpuvitals.jobs.verdicts.pauses import (
    SURE_WORK,
    WORK,
    OtherRanks,
    current_work,
    long_operation,
    quiet_seconds,
)
from gpuvitals.jobs.verdicts.rendezvous import blame_the_rendezvous, not_joined
from gpuvitals.jobs.verdicts.rules import Rules
from gpuvitals.jobs.verdicts.state import RankState
from gpuvitals.jobs.verdicts.wait_graph import Absence, GroupMember, WaitGraph, skipped
from gpuvitals.jobs.verdicts.wording import (
    also,
    collective,
    duration,
    group_name,
    location,
    names,
    own_frame,
    who,
)

_SAME_SIZE_OPS = ("all_reduce", "broadcast", "reduce")

CHECK_THE_GPU = "Run `gpuvitals check` on that node, and restart the job without it if it fails."
_CONTINUE = "Continue the process with `kill -CONT`, or detach the debugger."
_SAME_CALLS = (
    "Make every rank call the same collectives in the same order and sizes; "
    "TORCH_DISTRIBUTED_DEBUG=DETAIL reports the first that differs."
)
_CHECK_THE_KERNEL = (
    "Rerun with CUDA_LAUNCH_BLOCKING=1 to find the kernel, and run `gpuvitals check` on that node."
)
_CHECK_THE_DATA = (
    "Check the storage that the dataset reads, and give the DataLoader a `timeout` so that it "
    "raises instead."
)
_CHECK_THE_NETWORK = (
    "Run `gpuvitals check` on the job's nodes, and rerun with NCCL_DEBUG=INFO to see which "
    "connection fails."
)
_NATIVE_STACK = "Run `py-spy dump --native` on that process to see the native code."
_LONGER_TIMEOUT = (
    "If that work is meant to take this long, raise the process group's timeout; if not, look for "
    "a loop that never ends."
)
_SEE_THE_STACK = (
    "See what that code waits for; if such a pause is normal, give the job a longer "
    "--job.hang-after."
)


def threshold(ranks: Sequence[RankState], rules: Rules) -> float:
    """Returns the seconds without progress or work after which the job is hung."""
    if rules.hang_after is not None:
        return rules.hang_after
    # The least pause counts, since a rank may wait for any time while another makes progress.
    longest = rules.hang_longest_pauses * min(rank.longest_pause_seconds for rank in ranks)
    # The recent steps are unknown to an exporter that has just started, but the page has them all.
    step = max(rank.pace.step_seconds if rank.pace else rank.usual_step_seconds for rank in ranks)
    if max(rank.steps for rank in ranks) > rules.warm_up_steps:
        return max(rules.hang_seconds, rules.hang_steps * step, longest)
    if any(rank.joined == "no" for rank in ranks) and not_joined(WaitGraph(ranks)):
        return rules.hang_seconds_absent
    return max(rules.hang_seconds_starting, longest, rules.hang_longest_pauses * step)


def hang(
    live: Sequence[RankState], rules: Rules, others: OtherRanks, was_hung: bool = False
) -> Verdict | None:
    limit = threshold(live, rules)
    # The watchdog's abort lets a host fetch another batch, which does not end the hang.
    idle = min(max(r.idle_seconds, r.blocked_seconds if was_hung else 0.0) for r in live)
    frozen = [r.idle_seconds for r in live if r.life == "stopped" and r.idle_seconds >= limit]
    if idle < limit and not frozen:
        return None
    graph = WaitGraph(live)
    if frozen:  # A stopped rank is a hang even if the others carry on without it.
        idle = max(frozen)
    elif _may_go_on(graph, others, idle, limit, rules):
        return None
    found = blame(graph, others.all_in_sight, others.unarrived)
    return found.verdict("hung", f"no progress for {duration(idle)}: ", live, 1.0)


def _may_go_on(
    graph: WaitGraph, others: OtherRanks, idle: float, limit: float, rules: Rules
) -> bool:
    quiet = quiet_seconds(graph, SURE_WORK, idle)
    if quiet < limit:
        return True
    is_excused = quiet_seconds(graph, WORK, idle) < limit or bool(long_operation(graph, others))
    return is_excused and quiet < limit + rules.known_pause_seconds


def blame(graph: WaitGraph, complete: bool, unarrived: Sequence[int] = ()) -> Blame:
    """Finds what holds the job up. `complete` says that no rank is out of sight."""
    if found := blame_the_rendezvous(graph, complete, unarrived):
        return found
    found = next(found for rule in _BLAME_RULES if (found := rule(graph, complete)))
    return _earlier_skip(found, graph) or found


def _earlier_skip(found: Blame, graph: WaitGraph) -> Blame | None:
    """Traces ranks that are out of step with each other to the step at which one skipped."""
    is_unexplained = found.cause == "unknown" and not found.culprits and bool(graph.all_inside)
    if not (found.cause == "mismatch" or (is_unexplained and _in_different_code(graph.ranks))):
        return None
    named = {rank.rank for rank in found.culprits}
    earlier = [skip for skip in skips.skips(graph.ranks) if skip.rank.rank in named or not named]
    if not earlier:
        return None
    first, culprits = earlier[0], [skip.rank for skip in earlier]
    reason = f"{who(first.rank)} {first.what}, and is out of step since{also(culprits)}"
    evidence = (first.evidence, *(found.evidence or (found.reason,)))
    return Blame(reason, "mismatch", skips.ADVICE, culprits, evidence, found.group)


def _in_different_code(ranks: Sequence[RankState]) -> bool:
    return len(set(map(own_frame, {rank.stack for rank in ranks if rank.stack}))) > 1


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
    return Blame(reason, "mismatch", _SAME_CALLS, (), evidence)


def _unfinished_collective(graph: WaitGraph, complete: bool) -> Blame | None:
    if not graph.all_inside:
        return None
    group = graph.all_inside[0][0].group
    everyone = "every rank" if len(graph.all_inside[0]) >= group.size else "every visible rank"
    reason = f"{everyone} issued {collective(group)}, and none finished it"
    return Blame(reason, "unknown", _CHECK_THE_NETWORK, group=group_name(group))


def _all_loading(graph: WaitGraph, complete: bool) -> Blame | None:
    reason = f"every rank waits for its DataLoader{location(graph.ranks[0].stack)}"
    loading = all(rank.phase == "dataloader" for rank in graph.ranks)
    return Blame(reason, "dataloader", _CHECK_THE_DATA) if loading else None


def _unexplained(graph: WaitGraph, complete: bool) -> Blame:
    first = graph.ranks[0]
    idle = f"no rank waits for another; {who(first)} is{location(first.stack) or ' idle'}"
    if graph.waiting:
        return Blame("every visible rank waits for another", "unknown", _CHECK_THE_NETWORK)
    return Blame(idle, "unknown", _SEE_THE_STACK)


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


def _working(rank: RankState, absence: Absence | None) -> str | None:
    work = current_work(rank)
    return f"still {work}{location(rank.stack)}" if work else None


def _elsewhere(rank: RankState, absence: Absence | None) -> str:
    return f"is stuck{location(rank.stack) or ' outside any collective'}"


def _waiting_for_its_gpu(rank: RankState, absence: Absence | None) -> str | None:
    if absence and absence.member.group.completed is not None and absence.member.pending:
        return f"is blocked{location(rank.stack)} with collectives still on its GPU"
    return None


# A rule is given the culprit, and the collective that it is absent from if there is one.
_STUCK_RULES: tuple[tuple[Cause, Callable[[RankState, Absence | None], str | None], str], ...] = (
    ("stopped", _stopped, _CONTINUE),
    ("gpu", _gpu_fault, CHECK_THE_GPU),
    ("gpu", _never_started, _CHECK_THE_KERNEL),
    ("mismatch", _skipped, _SAME_CALLS),
    ("dataloader", _loading, _CHECK_THE_DATA),
    ("compute", _holding_the_gil, _NATIVE_STACK),
    ("unknown", _waiting_for_its_gpu, _CHECK_THE_KERNEL),
    ("compute", _working, _LONGER_TIMEOUT),
    ("compute", _elsewhere, _SEE_THE_STACK),
)


def _name(culprits: list[RankState], graph: WaitGraph) -> Blame | None:
    """Blames the culprits, if there are any, for the cause of the first."""
    if not culprits:
        return None
    first = culprits[0]
    if (behind := graph.behind.get(first.rank)) and not first.gpu_fault:
        stuck, peers = behind.member.group, names(member.rank for member in behind.present)
        reason = f"{who(first)} has a GPU that never finished {collective(stuck)}{also(culprits)}"
        return Blame(
            reason, "gpu", CHECK_THE_GPU, culprits, (f"{peers} finished it",), group_name(stuck)
        )
    absence = graph.absences.get(first.rank)
    cause, reason, advice = next(
        (cause, why, advice)
        for cause, rule, advice in _STUCK_RULES
        if (why := rule(first, absence))
    )
    evidence = tuple(absence_evidence(absence)) if absence else ()
    group = group_name(absence.present[0].group) if absence else None
    return Blame(f"{who(first)} {reason}{also(culprits)}", cause, advice, culprits, evidence, group)


def absence_evidence(absence: Absence) -> Iterator[str]:
    def numbers(member: GroupMember) -> str:
        group = member.group
        counts = {"issued": group.enqueued, "started": group.started, "completed": group.completed}
        known = ", ".join(f"{name} {n}" for name, n in counts.items() if n is not None)
        # A Flight Recorder dump knows nothing of steps.
        return f"{known}; {member.rank.steps} steps done" if member.rank.steps else known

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
        return Blame(
            reason + also(ahead),
            "mismatch",
            _SAME_CALLS,
            ahead,
            (*evidence, steps),
            group_name(group),
        )
    number = group.current.number
    reason = f"the ranks disagree on collective #{number} of group {group_name(group)}"
    return Blame(
        f"{reason} ({'; '.join(evidence[:2])})",
        "mismatch",
        _SAME_CALLS,
        (),
        evidence,
        group_name(group),
    )
