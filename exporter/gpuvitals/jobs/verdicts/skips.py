"""Finds the rank that left out a backward pass or a collective, many steps before the job hangs.

Collectives pair up by their order alone. So after a skip the job runs on, with one rank a batch
ahead, until that rank comes to other code: the end of the epoch, or an evaluation. By then the
sequence numbers are equal and name nobody. Each rank therefore counts its steps by their shape:

                batches   collectives   steps   the last
    rank 0         1           3         500       500
    rank 1         1           3         499       500
                   2           3           1       217

A shape tells of a skip if it has fewer collectives for its batches or forward passes than the
usual one, and a peer with the same usual shape has had fewer such steps.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gpuvitals.jobs.verdicts.state import RankState, StepShape

ADVICE = "Make every rank skip a bad batch together, or run its backward pass on a loss of zero."
_NAMES = ("batches", "forward passes", "collectives")
_MOST_EXTRA = 3  # Times the usual batches or passes. A step with more had an evaluation in it.


class Skip(NamedTuple):
    rank: RankState
    odd: StepShape
    usual: StepShape

    @property
    def what(self) -> str:
        if self.odd.collectives < self.usual.collectives:
            return f"skipped a collective or a backward pass in step {self.odd.last_step}"
        return f"skipped a backward pass in step {self.odd.last_step}"

    @property
    def evidence(self) -> str:
        counts = (
            f"{odd} {name} instead of {usual}"
            for name, odd, usual in zip(_NAMES, _counts(self.odd), _counts(self.usual), strict=True)
            if odd != usual
        )
        return f"step {self.odd.last_step} of rank {self.rank.rank} had {', '.join(counts)}"


def skips(ranks: Sequence[RankState]) -> list[Skip]:
    """Returns the latest skip of each rank that has one."""
    alike: dict[tuple[int, ...], list[RankState]] = {}
    for rank in ranks:
        if rank.step_shapes:
            alike.setdefault(_counts(_usual(rank)), []).append(rank)
    found = [skip for peers in alike.values() for skip in _among(peers)]
    return sorted(found, key=lambda skip: skip.rank.rank)


def _among(peers: list[RankState]) -> list[Skip]:
    tables = [{_counts(shape): shape.steps for shape in peer.step_shapes} for peer in peers]
    fewest = {key: min(table.get(key, 0) for table in tables) for key in tables[0]}
    reached = min(peer.steps for peer in peers)
    found = []
    for rank in peers:
        usual = _usual(rank)
        odd = [
            shape
            for shape in rank.step_shapes
            # A peer that has not come as far may yet have the same step.
            if shape.steps - (shape.last_step > reached) > fewest.get(_counts(shape), 0)
            and _lacks_collectives(shape, usual)
        ]
        if odd:
            found.append(Skip(rank, max(odd, key=lambda shape: shape.last_step), usual))
    return found if len(found) < len(peers) else []


def _lacks_collectives(shape: StepShape, usual: StepShape) -> bool:
    work = [(shape.batches, usual.batches), (shape.forward, usual.forward)]
    return bool(usual.collectives) and (
        all(own <= (1 + _MOST_EXTRA) * normal for own, normal in work)
        and any(
            shape.collectives * normal < usual.collectives * own for own, normal in (*work, (1, 1))
        )
    )


def _usual(rank: RankState) -> StepShape:
    return max(rank.step_shapes, key=lambda shape: shape.steps)


def _counts(shape: StepShape) -> tuple[int, ...]:
    return shape.batches, shape.forward, shape.collectives
