"""Which ranks do the same work. Outside a pipeline, they all do."""

from __future__ import annotations

from collections.abc import Sequence

from gpuvitals.jobs.verdicts.state import RankState, any_pipelined


def stages_of(ranks: Sequence[RankState]) -> list[list[int]]:
    """Each stage's members, as indexes into `ranks`, which is the whole job."""
    if not any_pipelined(ranks):
        return [list(range(len(ranks)))]
    stages: dict[int, list[int]] = {}
    for index, rank in enumerate(ranks):
        stages.setdefault(_stage(rank, len(ranks)) if rank.pipelined else 0, []).append(index)
    return [stages[stage] for stage in sorted(stages)]


def _stage(rank: RankState, world_size: int) -> int:
    pipeline = max(rank.groups, key=lambda group: group.transfers)
    if pipeline.size < world_size and pipeline.spacing:
        return (rank.rank - pipeline.first_rank) // pipeline.spacing
    # It sends through the whole job's group, so its twins are those with which it reduces.
    twins = [g for g in rank.groups if not g.transfers and g.enqueued and g.size < world_size]
    return min((group.first_rank for group in twins), default=rank.rank)
