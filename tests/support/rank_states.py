"""Rank states, written briefly."""

from gpuvitals.jobs.verdicts.state import GroupState, GroupStats, RankState, Spread, StepStats


def steady(seconds, swing=0.001):
    return Spread(max(seconds - swing, 0), seconds, seconds + swing)


def stepping(rank, waits, step=0.2, loader=0.0, swing=0.001, work_grown=0.0, sends=0, **fields):
    """`waits` has the seconds per step spent in each group, which is a tuple of its ranks."""
    groups = [group(members, 100, 100) for members in waits]
    paces = [
        GroupStats(g.name, steady(wait, swing), wait)
        for g, wait in zip(groups, waits.values(), strict=True)
    ]
    if sends:
        groups.append(GroupState("pipeline", 1, 0, first_rank=rank, transfers=100))
    wait = steady(sum(waits.values()) + sends, swing)
    by_step = tuple((n, wait[(n + rank) % 3]) for n in range(24))
    pace = StepStats(30, step, loader, wait, by_step, tuple(paces), work_grown)
    return RankState(rank, steps=100, groups=tuple(groups), pace=pace, **fields)


def group(members, enqueued, completed, **fields):
    spacing = members[1] - members[0]
    name = f"{len(members)}x{spacing}"  # Siblings share a name, as they can in torch.
    return GroupState(
        name, len(members), enqueued, completed, first_rank=members[0], spacing=spacing, **fields
    )


def stalled(rank, *groups, idle=60.0, steps=50, **fields):
    return RankState(rank, steps=steps, idle_seconds=idle, groups=groups, **fields)


def said(judgement):
    verdict = judgement.verdict
    return verdict.state, verdict.ranks, verdict.cause
