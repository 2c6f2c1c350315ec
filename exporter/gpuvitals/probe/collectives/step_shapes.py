"""Counts the steps by what they consisted of, so that a skipped backward pass can be traced."""

from __future__ import annotations

from ..formats.layout import MAX_STEP_SHAPES


class StepShapes:
    def __init__(self) -> None:
        self._totals = (0, 0, 0)
        self._shapes: dict[tuple[int, int, int], tuple[int, int]] = {}

    def step_ended(self, number: int, batches: int, forward: int, collectives: int) -> None:
        """The last three are totals since the start."""
        before, self._totals = self._totals, (batches, forward, collectives)
        issued = collectives - before[2]  # The total can fall, as `Groups.refresh` says.
        shape = (batches - before[0], forward - before[1], issued if issued > 0 else 0)
        known = self._shapes.get(shape)
        if number > 1 and (known or len(self._shapes) < MAX_STEP_SHAPES):  # The first has no start.
            self._shapes[shape] = (known[0] + 1 if known else 1, number)

    def rows(self) -> list[list[int]]:
        """Each row is a shape, how many steps had it, and the last of them. Any thread may ask."""
        return [[*shape, *seen] for shape, seen in self._shapes.copy().items()]
