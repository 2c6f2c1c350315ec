"""Time that was lost to one cause, and whether a few ranks are to blame for it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

_KEPT_RANKS = 256
_MOST_OF_THE_LOSS = 0.7
_OTHERS_SHARE = 0.15  # The mean of the other ranks, over the least of the culprits.
_CHANCE = 0.01
_DECISIVE_DELAYS = 16  # If so many show no culprit beyond chance, there is none.


@dataclass(slots=True)
class Tally:
    seconds: float = 0.0
    # The evidence, which only some steps may have given. Its keys are ranks, or stages.
    by_rank: Counter[int] = field(default_factory=Counter)
    blamed: float = 0.0  # The sum of `by_rank`, before it was cut to the largest.
    squares: float = 0.0  # Of each step's part of that sum,
    rank_squares: float = 0.0  # and of each rank's part of each step's.

    def blame(self, shares: Mapping[int, float]) -> None:
        """Takes the evidence of one step, in microseconds."""
        by_rank, total = self.by_rank, sum(shares.values())
        for rank, share in shares.items():
            by_rank[rank] = by_rank.get(rank, 0) + share  # type: ignore[assignment]
            self.rank_squares += share * share
        self.blamed += total
        self.squares += total * total

    def add(self, other: Tally) -> None:
        self.seconds += other.seconds
        if other.by_rank:
            self.by_rank.update(other.by_rank)
        self.blamed += other.blamed
        self.squares += other.squares
        self.rank_squares += other.rank_squares

    def trim(self) -> None:
        if len(self.by_rank) > _KEPT_RANKS:
            self.by_rank = Counter(dict(self.by_rank.most_common(_KEPT_RANKS)))

    @property
    def delays(self) -> float:
        """How many steps the evidence rests on. Small delays beside a large one count little."""
        return self.blamed**2 / self.squares if self.squares else 0.0

    def share_of(self, ranks: Iterable[int]) -> float:
        return min(sum(self.by_rank[rank] for rank in ranks) / (self.blamed or math.inf), 1.0)

    def culprits(
        self, among: int, named: Collection[int] = (), by_chance_too: bool = False
    ) -> tuple[int, ...] | None:
        """The worst first. Empty if the loss is spread, and None if it is too early to say.

        Ranks that are `named` already stay so on weaker evidence, which steadies a verdict.
        """
        if among == 1:
            return ()
        if not self.squares:
            return None
        worst = self.by_rank.most_common(among // 2)
        theirs = 0.0
        for count, (_, least) in enumerate(worst, 1):
            theirs += least
            is_named = all(rank in named for rank, _ in worst[:count])
            others = (self.blamed - theirs) / (among - count)
            is_most = theirs >= (0.5 if is_named else _MOST_OF_THE_LOSS) * self.blamed
            if is_most and others < _OTHERS_SHARE * (2 if is_named else 1) * least:
                if is_named or self._is_beyond_chance(theirs, count, among):
                    return tuple(rank for rank, _ in worst[:count])
                if self.delays >= _DECISIVE_DELAYS:
                    break
                if not by_chance_too:
                    return None
                # One delay has its culprits. Many, each with others, have none.
                if self._rank_delays >= count * self.delays / 2:
                    return tuple(rank for rank, _ in worst[:count])
                break
        return ()

    @property
    def _rank_delays(self) -> float:
        return self.blamed**2 / self.rank_squares

    def _is_beyond_chance(self, theirs: float, count: int, among: int) -> bool:
        """Whether delays that strike any rank alike would seldom favour any few so much.

        The chance is Chernoff's bound for one set of ranks, times the number of such sets. It must
        be small if ranks are struck one by one, and also if they are struck in groups of `count`,
        as those of one tensor-parallel group are.
        """
        share, fair = min(theirs / self.blamed, 1 - 1e-9), count / among
        surprise = share * math.log(share / fair) + (1 - share) * math.log((1 - share) / (1 - fair))
        singly = math.log(math.comb(among, count)) - self._rank_delays * surprise
        in_groups = math.log(among / count) - self.delays * surprise
        return max(singly, in_groups) < math.log(_CHANCE)


def summed(tallies: Iterable[Tally | None]) -> Tally:
    total = Tally()
    for tally in tallies:
        if tally is not None:
            total.add(tally)
    return total
