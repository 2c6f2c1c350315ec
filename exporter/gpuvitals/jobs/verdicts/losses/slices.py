"""Lines the ranks' steps up, and adds their delays into slices of about a second."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from gpuvitals.jobs.verdicts.losses.delay import HOST_CAUSES, Delay, DelayModel
from gpuvitals.jobs.verdicts.losses.stages import stages_of
from gpuvitals.jobs.verdicts.losses.tally import Tally
from gpuvitals.jobs.verdicts.model import Cause
from gpuvitals.jobs.verdicts.state import CostFlag, RankState, StepCost

SLICE_SECONDS = 1.0
_NOISE = 0.002
_MAX_GAP = 1024  # A step stands for those before it that were left out, unless they are more.


@dataclass(slots=True)
class Slice:
    """`compute` holds the excess of work. If no rank is at fault, only `imbalance` is lost."""

    seconds: float = 0.0
    steps: int = 0
    timed_steps: int = 0
    last_step: int = 0
    ended_at: float = 0.0
    imbalance: float = 0.0
    communication: float = 0.0
    lost: defaultdict[Cause, Tally] = field(default_factory=lambda: defaultdict(Tally))

    def lost_to(self, cause: Cause) -> float:
        return self.lost[cause].seconds if cause in self.lost else 0.0

    @property
    def plain_step(self) -> float:
        """The mean step, less every loss that has a cause of its own."""
        return (self.seconds - sum(tally.seconds for tally in self.lost.values())) / self.steps


class Slicer:
    def __init__(self, warm_up_steps: int) -> None:
        self._model = DelayModel([])
        self._last_step = 0
        self._skip_through = warm_up_steps
        self._open = Slice()
        # A host's pause on an untimed step may have been hidden. So it is only a claim, which is
        # granted as far as those steps were in fact longer than they need be.
        self._claims: defaultdict[Cause, float] = defaultdict(float)
        self._last_claims: dict[Cause, float] = {}  # Those of the newest step.
        self._overrun = 0.0

    @property
    def stages(self) -> list[list[int]]:
        return self._model.stages

    def skip_through(self, step: int) -> None:
        self._skip_through = max(self._skip_through, step)

    def update(self, ranks: Sequence[RankState], now: float) -> Iterator[Slice]:
        """`ranks` is the whole job, in order."""
        for costs in self._new_steps(ranks):
            number = costs[0].number
            gap, self._last_step = number - self._last_step, number
            if any(flags & CostFlag.PAUSED for flags in {cost.flags for cost in costs}):
                self.skip_through(number + 1)  # Other ranks may wait for it in their next step.
            if number > self._skip_through:
                gap = min(gap, number - self._skip_through)
                self._add(costs, gap if self._open.last_step and gap <= _MAX_GAP else 1)
                if self._open.seconds >= SLICE_SECONDS:
                    yield self._close(now)
        if self._open.steps and all(rank.ended for rank in ranks):
            yield self._close(now)

    def _new_steps(self, ranks: Sequence[RankState]) -> Iterator[list[StepCost]]:
        if not all(rank.costs and rank.costs[-1].number > self._last_step for rank in ranks):
            return
        if (stages := stages_of(ranks)) != self._model.stages:
            self._model = DelayModel(stages)
        by_number: dict[int, list[StepCost]] = {}
        for place, rank in enumerate(ranks):
            for cost in reversed(rank.costs):
                if cost.number <= self._last_step:
                    break
                if len(found := by_number.setdefault(cost.number, [])) == place:
                    found.append(cost)
        yield from (costs for _, costs in sorted(by_number.items()) if len(costs) == len(ranks))

    def _add(self, costs: list[StepCost], weight: int) -> None:
        current, scale = self._open, weight / 1e6
        delay = self._model.delay(costs)
        uneven = delay.uneven
        current.seconds += delay.duration * scale
        current.steps += weight
        current.timed_steps += delay.timed
        current.last_step = costs[0].number
        current.imbalance += uneven.imbalance * scale
        current.communication += uneven.communication * scale
        self._add_host_delays(delay, scale, bool(costs[0].flags & CostFlag.ON_GPU))
        if uneven.excess:
            current.lost["compute"].seconds += uneven.excess * scale
            current.lost["compute"].blame(delay.by_work)
        if uneven.stage:
            current.lost["stage"].seconds += uneven.stage * scale
            current.lost["stage"].blame({uneven.heaviest: uneven.stage} if delay.timed else {})

    def _add_host_delays(self, delay: Delay, scale: float, on_gpu: bool) -> None:
        ideal, self._last_claims = None, {}
        if not delay.timed and (on_gpu or len(self.stages) > 1):
            ideal = self._model.ideal_step()
        if ideal is not None:
            self._overrun += (delay.duration - delay.uneven.excess - ideal) * scale
        for cause in HOST_CAUSES:
            if shares := delay.by_host[cause]:
                seconds = sum(shares.values()) * scale
                self._open.lost[cause].blame(shares)
                if ideal is None:
                    self._open.lost[cause].seconds += seconds
                else:
                    self._claims[cause] += seconds
                    self._last_claims[cause] = seconds

    def _close(self, now: float) -> Slice:
        done, self._open = self._open, Slice(last_step=self._open.last_step)
        done.ended_at = now
        claimed = sum(self._claims.values())
        granted = min(max(self._overrun, 0), claimed)
        for cause, seconds in self._claims.items():
            done.lost[cause].seconds += seconds * granted / claimed
        # One rank's late step is its peers' long next step, so what is left of the last step's
        # claims is carried over, and so is a little of the overrun.
        self._claims.clear()
        if last := sum(self._last_claims.values()):
            left = min((claimed - granted) / last, 1.0)
            self._claims.update({c: s * left for c, s in self._last_claims.items() if left})
        self._overrun = min(max(self._overrun - granted, -done.seconds / 4), done.seconds / 4)
        for tally in done.lost.values():
            tally.trim()
            if tally.blamed / 1e6 < _NOISE * done.seconds:  # It would only take up memory.
                tally.by_rank.clear()
        return done
