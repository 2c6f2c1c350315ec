"""Groups the ranks that have the same stack, which turns thousands of stacks into a few."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from gpuvitals.jobs.verdicts.model import MAX_CULPRITS, MAX_STACK_GROUPS, StackGroup
from gpuvitals.jobs.verdicts.state import MAX_FRAMES, RankState, Stack


def group_stacks(ranks: Sequence[RankState], culprits: Collection[int]) -> tuple[StackGroup, ...]:
    """The culprits' groups come first, and then the others from the smallest to the largest.

    A rank that is alone in its place is the more telling. Past the limit the largest group still
    stays, since it shows where most ranks wait.
    """
    members: dict[Stack, list[int]] = {}
    last: tuple[Stack, list[int]] = (), []
    for rank in ranks:
        if rank.stack:
            if rank.stack is not last[0]:  # Neighbours often share one, and hashing it is slow.
                last = rank.stack, members.setdefault(rank.stack, [])
            last[1].append(rank.rank)
    named = set(culprits)
    groups = sorted(
        ((stack, sorted(numbers)) for stack, numbers in members.items()),
        key=lambda group: (named.isdisjoint(group[1]), len(group[1]), group[1][0]),
    )
    del groups[MAX_STACK_GROUPS - 1 : -1]
    return tuple(
        StackGroup(tuple(numbers[:MAX_CULPRITS]), len(numbers), stack[:MAX_FRAMES])
        for stack, numbers in groups
    )
