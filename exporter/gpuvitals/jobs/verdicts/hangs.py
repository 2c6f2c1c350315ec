"""A job that has stopped making progress: who holds it up, and how."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuvitals.jobs.verdicts.model import Cause, Verdict
from gpuvitals.jobs.verdicts.pauses import Others, excuse
from gpuvitals.jobs.verdicts.rules import Rules
from gpuvitals.jobs.verdicts.state import RankState
from gpuvitals.jobs.verdicts.waiting import Absence, Seat, Standstill, skipped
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

    def verdict_fields(self) -> tuple[tuple[int, ...], Cause, tuple[str, ...], str | None]:
        return tuple(rank.rank for rank in self.culprits), self.cause, self.evidence, self.group


def threshold(ranks: Sequence[RankState], rules: Rules) -> float:
    if rules.hang_after is not None:
        return rules.hang_after
    # The least, since a rank may wait for any time while another makes progress.
    longest = rules.hang_longest_pauses * min(rank.longest_pause_seconds for rank in ranks)
    if max(rank.steps for rank in ranks) <= rules.warm_up_steps:
        return max(rules.hang_seconds_starting, longest)
    step = max((rank.pace.step_seconds for rank in ranks if rank.pace), default=0.0)
    return max(rules.hang_seconds, rules.hang_steps * step, longest)


def hang(
    live: Sequence[RankState], rules: Rules, others: Others, was_hung: bool = False
) -> Verdict | None:
    limit = threshold(live, rules)
    # The watchdog's abort lets a host fetch another batch, which does not end the hang.
    idle = min(max(r.idle_seconds, r.blocked_seconds if was_hung else 0.0) for r in live)
    frozen = [r.idle_seconds for r in live if r.life == "stopped" and r.idle_seconds >= limit]
    if frozen:  # Also in a job whose other ranks carry on without it.
        idle = max(frozen)
    elif idle < limit or (idle < limit + rules.excuse_seconds and excuse(live, others)):
        return None
    found = blame(live, others.all_in_sight)
    stack = found.culprits[0].stack if found.culprits else live[0].stack
    summary = f"no progress for {duration(idle)}: {found.reason}"
    return Verdict("hung", summary, *found.verdict_fields(), stack=stack, lost_ratio=1.0)


def blame(ranks: Sequence[RankState], complete: bool) -> Blame:
    """`complete` says that no rank is out of sight."""
    standstill = Standstill(ranks)
    if stopped := [rank for rank in ranks if rank.life == "stopped"]:
        return _named(stopped, standstill)
    if blockers := standstill.blockers():
        return _named([absence.seat.rank for absence in blockers], standstill)
    if skippers := [a.seat.rank for _, a in sorted(standstill.absences.items()) if skipped(a)]:
        return _named(skippers, standstill)
    for seats in standstill.full:
        if mismatch := _mismatch(seats):
            return mismatch
    for suspects in (
        [rank for rank in ranks if rank.gpu_fault],
        [rank for rank in ranks if rank.silent],
        [rank for rank in ranks if rank.rank in standstill.behind],
        [rank for rank in ranks if rank.rank not in standstill.waiting],
        [rank for rank in ranks if rank.phase == "dataloader"],
    ):
        if suspects and (len(suspects) < len(ranks) or (complete and len(ranks) == 1)):
            return _named(suspects, standstill)
    return _nobody(ranks, standstill, complete)


def _named(culprits: list[RankState], standstill: Standstill) -> Blame:
    first = culprits[0]
    if (behind := standstill.behind.get(first.rank)) and not first.gpu_fault:
        return _behind(culprits, behind)
    absence = standstill.absences.get(first.rank)
    cause, reason = _why_stuck(first, absence)
    evidence = tuple(absence_evidence(absence)) if absence else ()
    group = group_name(absence.present[0].group) if absence else None
    return Blame(f"{who(first)} {reason}{also(culprits)}", cause, culprits, evidence, group)


def _behind(culprits: list[RankState], absence: Absence) -> Blame:
    rank, group = absence.seat
    peers = names(seat.rank for seat in absence.present)
    reason = f"{who(rank)} has a GPU that never finished {collective(group)}{also(culprits)}"
    return Blame(reason, "gpu", culprits, (f"{peers} finished it",), group_name(group))


def _why_stuck(rank: RankState, absence: Absence | None) -> tuple[Cause, str]:
    if rank.life == "stopped":
        return "stopped", "is stopped by a signal, a debugger or a frozen cgroup"
    if rank.gpu_fault:
        return "gpu", f"is stuck, and its GPU reports {rank.gpu_fault}"
    if absence and absence.on_device:
        return "gpu", "issued a collective that its GPU never started"
    if absence and skipped(absence):
        return "mismatch", f"has skipped a collective of group {group_name(absence.seat.group)}"
    if rank.phase == "dataloader":
        return "dataloader", f"is stuck waiting for its DataLoader{location(rank.stack)}"
    if rank.silent:
        return "compute", "is stuck in native code that holds the GIL"
    if absence and absence.seat.group.completed is not None and absence.seat.pending:
        return "unknown", f"is blocked{location(rank.stack)} with collectives still on its GPU"
    return "compute", f"is stuck{location(rank.stack) or ' outside any collective'}"


def absence_evidence(absence: Absence) -> Iterator[str]:
    def numbers(seat: Seat) -> str:
        group = seat.group
        counts = {"issued": group.enqueued, "started": group.started, "completed": group.completed}
        known = ", ".join(f"{name} {n}" for name, n in counts.items() if n is not None)
        return f"{known}; {seat.rank.steps} steps done"

    peer = absence.present[0]
    yield f"{names(seat.rank for seat in absence.present)} reached {collective(peer.group)}"
    yield f"rank {absence.seat.rank.rank} in that group: {numbers(absence.seat)}"
    yield f"rank {peer.rank.rank} in that group: {numbers(peer)}"


def _mismatch(seats: list[Seat]) -> Blame | None:
    """Every member is in the same collective by number, but they do not agree on what it is."""
    calls: dict[str, list[RankState]] = {}
    for rank, group in seats:
        _, op, size = group.current
        if not op or group.current.number != seats[0].group.current.number:
            return None
        call = f"{op} of {size} bytes" if op in _SAME_SIZE_OPS and size is not None else op
        calls.setdefault(call, []).append(rank)
    if len(calls) == 1:
        return None
    group = seats[0].group
    by_count = sorted(calls.items(), key=lambda item: len(item[1]))
    evidence = tuple(f"{names(ranks)} called {call}" for call, ranks in by_count[:8])
    fewest_steps = min(seat.rank.steps for seat in seats)
    fewest_issued = min(seat.group.enqueued for seat in seats)
    if ahead := [r for r, g in seats if r.steps > fewest_steps and g.enqueued == fewest_issued]:
        reason = f"{who(ahead[0])} has skipped a collective of group {group_name(group)}"
        steps = f"it has done {ahead[0].steps} steps, and others {fewest_steps}"
        return Blame(reason + also(ahead), "mismatch", ahead, (*evidence, steps), group_name(group))
    number = group.current.number
    reason = f"the ranks disagree on collective #{number} of group {group_name(group)}"
    return Blame(
        f"{reason} ({'; '.join(evidence[:2])})", "mismatch", (), evidence, group_name(group)
    )


def _nobody(ranks: Sequence[RankState], standstill: Standstill, complete: bool) -> Blame:
    circle = [absence for absence in standstill.absences.values() if not absence.seat.pending][:4]
    if len(circle) > 1 and not standstill.full and complete:
        evidence = tuple(line for absence in circle for line in list(absence_evidence(absence))[:2])
        reason = "ranks wait for each other in different groups: their order of collectives differs"
        return Blame(reason, "mismatch", (), evidence)
    if standstill.full:
        seats = standstill.full[0]
        group = seats[0].group
        members = "every rank" if len(seats) >= group.size else "every visible rank"
        reason = f"{members} issued {collective(group)}, and none finished it"
        return Blame(reason, "unknown", (), (), group_name(group))
    if all(rank.phase == "dataloader" for rank in ranks):
        return Blame(f"every rank waits for its DataLoader{location(ranks[0].stack)}", "dataloader")
    if standstill.waiting:
        return Blame("every visible rank waits for another", "unknown")
    return Blame(
        f"no rank waits for another; {who(ranks[0])} is{location(ranks[0].stack) or ' idle'}",
        "unknown",
    )
