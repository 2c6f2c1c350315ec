"""Splits the delay of one step among its causes and its ranks.

A rank's work is its step less its waiting for others, and its clean work is that less whatever held
its host up. The step could have been as short as the typical clean work allows, and it was as long
as the most work of any rank. Ranks that are late at once share the delay that they have in common.

For example, the typical clean work is 100 ms. Rank 1 works for 200 ms, 100 of them in its loader,
and rank 2 for 150 ms, 50 of them in the garbage collector. They share the first 50 ms of the delay,
and the second 50 are rank 1's alone: the loader has cost 75 ms, and the collector 25.

Only timed steps say how long each rank waited. Another step still has its length and the host's
parts, and the rest of it is taken to be like the timed step that is nearest in length.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from statistics import fmean, median_low
from typing import NamedTuple

from gpuvitals.jobs.verdicts.model import Cause
from gpuvitals.jobs.verdicts.state import UNTIMED, CostFlag, StepCost

# In the order of `StepCost.measured` and then `StepCost.hideable`.
HOST_CAUSES: tuple[Cause, ...] = ("dataloader", "compile", "allocator", "gc", "cpu")
_NEGLIGIBLE = 0.001  # Of a step.
_ALIKE = 0.1  # Two steps that differ by less are of the same kind.
_LATE = 0.05  # Of a step.
_USUAL_OF, _EXAMPLES, _LATE_EXAMPLES_FOR = 9, 24, 256  # Timed steps.

Shares = dict[int, float]  # Microseconds, by the index of a rank.


class Unevenness(NamedTuple):
    """What differences in clean work cost a step, in microseconds."""

    length: float  # Of the step, less the delay by hosts.
    excess: float = 0.0  # The most work, beyond the typical. That is lost if a rank is at fault.
    imbalance: float = 0.0  # The most work, beyond the mean. That is lost if work is dealt badly.
    stage: float = 0.0  # What the step would gain if all stages had the same work.
    heaviest: int = 0  # The index of a stage.
    communication: float = 0.0  # The rest of the step, after the most work.


class Delay(NamedTuple):
    duration: float
    timed: bool
    by_host: dict[Cause, Shares]
    uneven: Unevenness
    by_work: Shares  # Who had the excess. Only a timed step can say.


class DelayModel:
    def __init__(self, stages: list[list[int]]) -> None:
        self.stages = stages
        self._examples: deque[Unevenness] = deque(maxlen=_EXAMPLES)
        # A rare delay is seldom timed, so its examples are kept for longer, each with its number.
        self._late_examples: deque[tuple[int, Unevenness]] = deque(maxlen=_USUAL_OF)
        self._timed_steps = 0
        self._least_work: list[deque[int]] = [deque(maxlen=_USUAL_OF) for _ in stages]
        self._hidden: deque[Shares] = deque([{}], maxlen=2)  # On the last timed steps.

    def ideal_step(self) -> float | None:
        recent = list(self._examples)[-_USUAL_OF:]
        return median_low(step.length - step.excess for step in recent) if recent else None

    def delay(self, costs: Sequence[StepCost]) -> Delay:
        """`costs` has one step of every rank."""
        duration = sum([cost.duration for cost in costs]) / len(costs)
        is_alone_on_cpu = len(costs) == 1 and not costs[0].flags & CostFlag.ON_GPU
        if is_alone_on_cpu or all(cost.wait != UNTIMED for cost in costs):
            return self._timed(costs, duration)
        return self._untimed(costs, duration)

    def _timed(self, costs: Sequence[StepCost], duration: float) -> Delay:
        work = [cost.duration - max(cost.wait, 0) for cost in costs]
        clean, typical = self._clean_work(costs, work)
        level = max(typical)
        parts: dict[int, list[float]] = {}
        hidden: Shares = {}
        for stage, members in enumerate(self.stages):
            for index in members:
                cost = costs[index]
                # A light stage has time to spare, but not for the batch that all stages wait for.
                extra, hideable = work[index] - typical[stage], cost.gc + cost.cpu
                if extra <= 0:  # This is so for half the ranks, and nothing is to be explained.
                    hidden[index] = hideable
                    continue
                late = max(work[index] - level, min(cost.loader, extra))
                own = _explain(late, cost)
                hidden[index] = hideable - own[3] - own[4]
                if late > _NEGLIGIBLE * duration:
                    parts[index] = own
        self._hidden.append(hidden)
        *by_host, by_work = _share(parts)
        length = duration - sum(sum(shares.values()) for shares in by_host)
        excess, heaviest = sum(by_work.values()), typical.index(level)
        beyond_typical = fmean(clean[index] for index in self.stages[heaviest]) - level
        uneven = Unevenness(
            length,
            excess,
            max(excess - beyond_typical, 0) if len(costs) > 1 else 0,
            _stage_loss(typical, length - excess),
            heaviest,
            max(length - excess - level, 0),
        )
        self._remember(uneven)
        return Delay(duration, True, dict(zip(HOST_CAUSES, by_host, strict=True)), uneven, by_work)

    def _remember(self, example: Unevenness) -> None:
        self._timed_steps += 1
        self._examples.append(example)
        late = self._late_examples
        if example.excess >= _LATE * example.length:
            late.append((self._timed_steps, example))
        if late and late[0][0] < self._timed_steps - _LATE_EXAMPLES_FOR:
            late.popleft()

    def _clean_work(
        self, costs: Sequence[StepCost], work: list[int]
    ) -> tuple[list[float], list[float]]:
        """Each rank's clean work, and what is typical of each stage."""
        may_hide = all(flags & CostFlag.GPU_BUSY for flags in {cost.flags for cost in costs})
        clean: list[float] = [0.0] * len(costs)
        typical = []
        for members, history in zip(self.stages, self._least_work, strict=True):
            own = [
                max(work[index] - cost.loader - cost.compiling - cost.allocator, 0)
                for index, cost in zip(members, map(costs.__getitem__, members), strict=True)
            ]
            history.append(min(own))
            # A pause that a busy GPU hid did not lengthen the work, so it must not be taken off.
            floor = min(history[-1], median_low(history)) if may_hide else 0
            for index, rest in zip(members, own, strict=True):
                clean[index] = max(rest - costs[index].gc - costs[index].cpu, floor)
            typical.append(median_low(clean[index] for index in members))
        return clean, typical

    def _untimed(self, costs: Sequence[StepCost], duration: float) -> Delay:
        parts: dict[int, list[float]] = {}
        # With no timed step to go by, nothing says how much of a host's pauses its GPU hides.
        if self._examples or not costs[0].flags & CostFlag.ON_GPU:
            older, newer, least = self._hidden[0], self._hidden[-1], _NEGLIGIBLE * duration
            for index, cost in enumerate(costs):
                late: float = cost.loader + cost.compiling + cost.allocator
                if hideable := cost.gc + cost.cpu:
                    late += max(hideable - min(older.get(index, 0), newer.get(index, 0)), 0)
                if late > least and cost.duration > least:
                    parts[index] = _explain(min(late, cost.duration), cost)
        by_host = _share(parts)[:-1]
        length = duration - sum(sum(shares.values()) for shares in by_host)
        uneven = self._like_a_timed_step(length)
        return Delay(duration, False, dict(zip(HOST_CAUSES, by_host, strict=True)), uneven, {})

    def _like_a_timed_step(self, length: float) -> Unevenness:
        if not self._examples:
            return Unevenness(length)
        tolerance = _ALIKE * length
        example = self._examples[-1]
        if abs(example.length - length) > tolerance:
            late = (each for _, each in reversed(self._late_examples))
            newest_first = [*reversed(self._examples), *late]
            example = min(newest_first, key=lambda e: max(abs(e.length - length), tolerance))
        extra = length - example.length
        # A step that is much longer than any example has a cause that timing has not met yet.
        if extra > 0 and (example.excess < _LATE * example.length or extra > example.excess):
            extra = 0
        excess = max(example.excess + extra, 0)
        imbalance = example.imbalance * excess / example.excess if example.excess else 0
        return Unevenness(length, excess, imbalance, *example[3:])


def usual_pauses(costs: Sequence[StepCost]) -> dict[Cause, float]:
    """The seconds in a step for which each cause held one rank's host up.

    That is the mean, or what over a third of the steps reach if that is more. A pause on every
    second step can make the median step late by its whole length.
    """
    columns = zip(*(cost.measured + cost.hideable for cost in costs), strict=True)
    usual = [max(fmean(each), sorted(each)[(len(each) - 1) * 2 // 3]) / 1e6 for each in columns]
    return dict(zip(HOST_CAUSES, usual or [0.0] * len(HOST_CAUSES), strict=True))


def _explain(late: float, cost: StepCost) -> list[float]:
    """Splits a rank's lateness among HOST_CAUSES. What they leave, last in the list, is work."""
    loader, compiling, allocator, gc, cpu = cost[3:8]
    measured, hideable = loader + compiling + allocator, gc + cpu
    if late <= measured:
        scale = late and late / measured
        return [loader * scale, compiling * scale, allocator * scale, 0, 0, 0]
    late -= measured
    if late <= hideable:
        return [loader, compiling, allocator, gc * late / hideable, cpu * late / hideable, 0]
    return [loader, compiling, allocator, gc, cpu, late - hideable]


def _share(parts: dict[int, list[float]]) -> list[Shares]:
    """For each column of `parts`, the delay that each rank's part has caused."""
    result: list[Shares] = [{} for _ in range(len(HOST_CAUSES) + 1)]
    share = reached = 0.0
    still_late = len(parts)
    for late, index in sorted([(sum(own), index) for index, own in parts.items()]):
        share += (late - reached) / still_late  # Each moment is shared by all who are late in it.
        reached, still_late = late, still_late - 1
        for column, amount in enumerate(parts[index]):
            if amount:
                result[column][index] = amount * share / late
    return result


def _stage_loss(work: list[float], step: float) -> float:
    """A pipeline's step is the heaviest stage's work, and the others' on one micro-batch each.

    So the measured step says what share of a stage's work is one micro-batch. That share costs
    the same on any stage, and only the rest can be gained by moving work off the heaviest.
    """
    heaviest = max(work)
    others = sum(work) - heaviest
    if not others:
        return 0.0
    overlapped = 1 - min(max((step - heaviest) / others, 0), 1)
    return (heaviest - fmean(work)) * overlapped
