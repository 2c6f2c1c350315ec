"""Slow steps: the late rank is the one that waits least, and with none it is the network."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from operator import sub

from msgspec import Struct
from msgspec.structs import replace

from gpuvitals.jobs.verdicts.causes import WORDS, advice, cpu_limits
from gpuvitals.jobs.verdicts.losses.delay import HOST_CAUSES, usual_pauses
from gpuvitals.jobs.verdicts.model import Cause, Verdict
from gpuvitals.jobs.verdicts.rules import Rules
from gpuvitals.jobs.verdicts.significance import Reference
from gpuvitals.jobs.verdicts.state import GroupState, GroupStats, RankState, StepStats
from gpuvitals.jobs.verdicts.wording import also, duration, group_name, names, who

_SLOWER_CLOCK = 0.95
_FEW_PEERS = 15


# A large job has tens of thousands of these two, and structs are the quickest to make.
class Member(Struct, frozen=True, gc=False):
    rank: RankState
    pace: StepStats
    group: GroupState
    group_pace: GroupStats


class Lateness(Struct, frozen=True, gc=False):
    seconds: float
    member: Member
    members: list[Member]


Groups = Mapping[str, list[Member]]
Rule = Callable[[Lateness, list[Member]], str | None]


def paced_groups(ranks: Sequence[RankState]) -> Groups:
    """The groups in which at least two ranks can be compared."""
    groups: defaultdict[tuple[str, int], list[Member]] = defaultdict(list)
    for rank in ranks:
        if (pace := rank.pace) is None or rank.ended:
            continue
        paces = {group.name: group for group in pace.groups}
        for group in rank.groups:
            # Sends and receives are timed only as a part of the whole.
            own = GroupStats(group.name, pace.wait) if group.transfers else paces.get(group.name)
            if own is not None:
                groups[group.name, group.first_rank].append(Member(rank, pace, group, own))
    return {members[0].group.key: members for members in groups.values() if len(members) > 1}


def _medians_of_others(values: list[float]) -> list[float]:
    ordered = sorted(values)
    lower, upper = (len(values) - 2) // 2, (len(values) - 1) // 2
    a, b, c, d = ordered[lower], ordered[lower + 1], ordered[upper], ordered[upper + 1]
    return [((b if value <= a else a) + (d if value <= c else c)) / 2 for value in values]


def _compare(members: list[Member]) -> Iterator[tuple[Member, float, float]]:
    """Each member, how much less it waits in this group, and how much less in all its groups."""
    here = [member.group_pace.wait.median for member in members]
    overall = [member.pace.wait.median for member in members]
    less_here, less_overall = (map(sub, _medians_of_others(each), each) for each in (here, overall))
    return zip(members, less_here, less_overall, strict=True)


def lateness(groups: Groups, world_size: int, has_stages: bool) -> dict[int, Lateness]:
    """By rank, in the group where it is latest."""
    worst: dict[int, Lateness] = {}
    least_spared: dict[int, float] = {}
    among_twins: dict[int, Lateness] = {}
    for members in groups.values():
        for member, less, spared in _compare(members):
            # A rank held up in another group comes late to this one, but waits as long overall.
            seconds = less if less < spared else spared
            late = Lateness(seconds if seconds > 0 else 0.0, member, members)
            number, group = member.rank.rank, member.group
            if number not in worst or late.seconds > worst[number].seconds:
                worst[number] = late
            if has_stages:
                if not group.transfers and group.size < world_size:
                    among_twins[number] = late
                least_spared[number] = min(spared, least_spared.get(number, spared))
    if not has_stages:
        return worst
    stages = [late for late in worst.values() if late.member.rank.pipelined]
    common = statistics.median_low([_growth_ratio(late.member.pace) for late in stages] or [0.0])
    for late in stages:
        if late.seconds:
            number = late.member.rank.rank
            worst[number] = _beyond_its_design(late, common)
            # A gap to its twins is tested against those, since a gap to other stages always stands.
            gap = min(late.seconds, least_spared[number])
            if number in among_twins and gap > worst[number].seconds:
                worst[number] = replace(among_twins[number], seconds=gap)
    return worst


def _growth_ratio(pace: StepStats) -> float:
    """The share of the rank's work that it did not have earlier."""
    return pace.work_grown / max(pace.step_seconds - pace.wait.median, pace.work_grown, 1e-9)


def _beyond_its_design(late: Lateness, common_growth: float) -> Lateness:
    """Stages differ by design, so against other stages only a change counts."""
    pace = late.member.pace
    # What all stages have gained alike is a slowdown of the job, and no stage's fault.
    grown = pace.work_grown * max(1 - common_growth / max(_growth_ratio(pace), 1e-9), 0)
    # Extra work that fits into the stage's idle time does not lengthen the step, and is no loss.
    change = grown if pace.step_grown is None else min(grown, pace.step_grown)
    return replace(late, seconds=min(late.seconds, change))


def straggler(
    by_rank: Mapping[int, Lateness], rules: Rules, named: Collection[int]
) -> Verdict | None:
    references: dict[str, Reference] = {}

    def counts(late: Lateness) -> bool:
        rank, pace, group = late.member.rank, late.member.pace, late.member.group
        limit = max(rules.late_seconds, rules.late_share * pace.step_seconds)
        if rank.rank in named:
            return late.seconds >= rules.still_late * limit
        if late.seconds < limit:
            return False
        if group.key not in references:
            references[group.key] = Reference([member.pace for member in late.members], rules)
        return references[group.key].is_steadily_later(pace)

    least = rules.still_late * rules.late_seconds
    suspects = [late for late in by_rank.values() if late.seconds >= least]
    culprits = sorted(filter(counts, suspects), key=lambda late: -late.seconds)
    if not culprits:
        return None
    # Lesser delays are hidden behind the worst one, and cost the job nothing for now.
    worst = culprits[0]
    ranks = [late.member.rank for late in culprits if late.seconds >= worst.seconds / 2]
    peers = [member for member in worst.members if member is not worst.member]
    cause, reason = next((c, why) for c, rule in _LATE_RULES if (why := rule(worst, peers)))
    return Verdict(
        "straggler",
        f"{who(ranks[0])} is {duration(worst.seconds)} late each step: {reason}{also(ranks)}",
        tuple(rank.rank for rank in ranks),
        cause,
        (*_evidence(worst.member, peers), *(cpu_limits(ranks) if cause == "cpu" else ())),
        group_name(worst.member.group),
        lost_ratio=_share(worst.seconds, worst.member.pace),
        advice=advice(cause, ranks),
    )


def _share(seconds: float, pace: StepStats) -> float:
    return seconds / max(seconds, pace.step_seconds)


def _throttled(late: Lateness, peers: list[Member]) -> str | None:
    rank = late.member.rank
    throttled = _throttled_more(rank, [peer.rank for peer in peers])
    return f"its GPU is throttled ({rank.gpu_throttle})" if throttled else None


def _loading(late: Lateness, peers: list[Member]) -> str | None:
    peers_loader = statistics.median(peer.pace.loader_seconds for peer in peers)
    longer = late.member.pace.loader_seconds - peers_loader
    return "waiting for its DataLoader" if longer >= late.seconds / 2 else None


def _host_pause(cause: Cause) -> tuple[Cause, Rule]:
    """A rule for a part of every step's totals."""

    def rule(late: Lateness, peers: list[Member]) -> str | None:
        own = usual_pauses(late.member.rank.costs)
        theirs = [usual_pauses(peer.rank.costs) for peer in peers[:_FEW_PEERS]]
        longer = {c: max(own[c] - statistics.median(peer[c] for peer in theirs), 0) for c in own}
        explains = sum(longer.values()) >= late.seconds / 2 and longer[cause] == max(
            longer.values()
        )
        return WORDS[cause].late_because if explains else None

    return cause, rule


def _gpu_fault(late: Lateness, peers: list[Member]) -> str | None:
    return f"its GPU reports {fault}" if (fault := late.member.rank.gpu_fault) else None


# The first rule that gives a reason names the cause of the latest rank's lateness.
_LATE_RULES: tuple[tuple[Cause, Rule], ...] = (
    ("gpu", _throttled),  # A host that runs ahead can wait for its loader while a slow GPU works.
    ("dataloader", _loading),
    *map(_host_pause, HOST_CAUSES),
    ("gpu", _gpu_fault),
    ("compute", lambda *_: "it computes for longer than its peers"),
)


def _throttled_more(rank: RankState, peers: list[RankState]) -> bool:
    """Healthy GPUs under load all sit at their power cap, so a reason alone proves nothing."""
    if not rank.gpu_throttle:
        return False
    clocks = [peer.gpu_clock_ratio for peer in peers if peer.gpu_clock_ratio is not None]
    if clocks and rank.gpu_clock_ratio is not None:
        return rank.gpu_clock_ratio < _SLOWER_CLOCK * statistics.median(clocks)
    return 2 * sum(peer.gpu_throttle == rank.gpu_throttle for peer in peers) < len(peers)


def _evidence(member: Member, peers: list[Member]) -> Iterator[str]:
    def rest(pace: StepStats) -> float:
        return max(pace.step_seconds - pace.wait.median - pace.loader_seconds, 0.0)

    yield (
        f"medians of the last {member.pace.steps} timed steps of "
        f"{duration(member.pace.step_seconds)}, rank {member.rank.rank} against "
        f"{names(peer.rank for peer in peers)} in group {group_name(member.group)}:"
    )
    waiting = "replaying CUDA graphs and waiting" if member.pace.in_graphs else "waiting"
    parts: dict[str, Callable[[Member], float]] = {
        f"{waiting} in the group's collectives": lambda m: m.group_pace.wait.median
    }
    if any(m.rank.batches or m.pace.loader_seconds for m in (member, *peers)):
        parts["waiting for the DataLoader"] = lambda m: m.pace.loader_seconds
    parts["the rest of the step"] = lambda m: rest(m.pace)
    for title, part in parts.items():
        theirs = statistics.median(map(part, peers))
        yield f"{title}: {duration(part(member))} against {duration(theirs)}"
    if member.rank.gpu_throttle and member.rank.gpu_clock_ratio is not None:
        yield f"its SM clock is at {member.rank.gpu_clock_ratio:.0%} of the maximum"


def _least_wait_by_step(members: list[Member]) -> float:
    """Short where ranks take turns at being late, though each then waits long on most steps."""
    least: dict[int, float] = {}
    for member in members:
        for number, wait in member.pace.wait_by_step():
            least[number] = min(wait, least.get(number, wait))
    return statistics.median(least.values() or [0.0])


def slow_network(groups: Groups, rules: Rules, named: bool) -> Verdict | None:
    """Even the rank that waits least, and so only transfers, takes longer than it used to."""
    slowed = []
    for members in groups.values():
        usuals = [m.group_pace.usual_wait for m in members if m.group_pace.usual_wait is not None]
        if len(usuals) < members[0].group.size:
            continue  # A rank out of sight might be the late one.
        if any(member.pace.in_graphs for member in members):
            continue  # One slow GPU lengthens a graph's replay on every rank alike.
        least = min(members, key=lambda member: member.group_pace.wait.low)
        now, usual = least.group_pace.wait.low, min(usuals)
        limit = max(rules.late_seconds, rules.network_share * least.pace.step_seconds)
        limit = max(limit, (rules.network_factor - 1) * usual)
        # On overloaded hosts everything slows down, and the collectives are only a part of it.
        grown = statistics.median(member.pace.work_grown for member in members)
        limit = max(limit, grown / rules.network_work_grown)
        limit *= rules.still_late if named else 1
        if now - usual >= limit and _least_wait_by_step(members) - usual >= limit:
            slowed.append((now - usual, usual, least, members))
    if not slowed:
        return None
    excess, usual, least, members = max(slowed, key=lambda entry: entry[0])
    return Verdict(
        "straggler",
        f"collectives in group {group_name(least.group)} take {duration(excess)} longer each "
        "step and no rank is late: look at the network",
        cause="network",
        evidence=(
            f"{names(member.rank for member in members)} all spend {duration(usual + excess)} or "
            f"more of a {duration(least.pace.step_seconds)} step in them",
            f"earlier in this run the same payload took {duration(usual)}",
        ),
        group=group_name(least.group),
        lost_ratio=_share(excess, least.pace),
        advice=WORDS["network"].advice,
    )


def slow_transfers(
    ranks: Sequence[RankState], world_size: int, rules: Rules, named: bool
) -> Verdict | None:
    """A pipeline waits much by design. Its step has grown, though no rank's own work has."""
    paces = [rank.pace for rank in ranks if rank.pace and not rank.pace.in_graphs]
    if len(paces) < world_size or not all(rank.pipelined for rank in ranks):
        return None
    pace = min(paces, key=lambda pace: pace.step_grown or 0.0)
    grown, most_work = pace.step_grown or 0.0, max(pace.work_grown for pace in paces)
    limit = max(rules.late_seconds, rules.network_share * pace.step_seconds)
    limit = max(limit, most_work / rules.network_work_grown)
    if grown < limit * (rules.still_late if named else 1):
        return None
    return Verdict(
        "straggler",
        f"communication takes {duration(grown)} longer each step and no stage is slower: look at "
        "the network",
        cause="network",
        evidence=(f"no rank's own work has grown by more than {duration(most_work)} a step",),
        lost_ratio=_share(grown, pace),
        advice=WORDS["network"].advice,
    )
