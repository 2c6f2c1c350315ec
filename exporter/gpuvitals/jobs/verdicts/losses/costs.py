"""Joins a rank's totals with its timed steps, into the few numbers that the gatherer needs."""

from __future__ import annotations

import statistics
from collections import deque
from collections.abc import Sequence

from gpuvitals.jobs.verdicts.state import (
    MAX_COSTS,
    UNTIMED,
    CostFlag,
    StepCost,
    StepRecord,
)
from gpuvitals.probe.collectives.sampling import is_chosen
from gpuvitals.probe.formats.layout import StepFlag, StepTotals

# Nodes are sampled at different moments, so each keeps enough steps for all to have some in common.
_KEPT_SAMPLES = 4
_FEWEST_KEPT = 4
_COSTS_IN_JOB = 4096  # The ranks of a larger job each keep fewer steps.
_MAX_THINNING = 64
# A step that was timed waits so long for its times, in case the GPU is far behind the host.
_HOLD_SECONDS, _HOLD_STEPS, _MAX_HELD = 10.0, 3, 2048
_IDLE_GPU = 0.8  # A GPU that is less busy than this is waiting for its host.
_PAUSED_SHARE = 0.01
_USUAL_OF = 9  # Steps.
# Plain integers, since every step of every rank needs them.
_TIMED, _STEP_ON_GPU = int(StepFlag.TIMED), int(StepFlag.ON_GPU)
_PAUSED, _ON_GPU = int(CostFlag.PAUSED), int(CostFlag.ON_GPU)
_ON_BUSY_GPU = CostFlag.ON_GPU | CostFlag.GPU_BUSY


class CostLog:
    def __init__(self, world_size: int, sample_interval: float) -> None:
        self._limit = min(max(_COSTS_IN_JOB // max(world_size, 1), _FEWEST_KEPT), MAX_COSTS)
        self._sample_seconds = max(sample_interval, 1.0)
        self._keep_seconds = _KEPT_SAMPLES * self._sample_seconds
        self._held: deque[tuple[float, StepTotals]] = deque(maxlen=_MAX_HELD)
        self._records: dict[int, StepRecord] = {}
        self._kept: deque[tuple[float, StepCost]] = deque(maxlen=self._limit)
        self._newest_total = self._newest_record = 0
        self._hidden_loader: deque[int] = deque([0], maxlen=3)
        self._usually_hidden = 0
        self._without_retries: dict[bool, deque[int]] = {
            timed: deque(maxlen=_USUAL_OF) for timed in (False, True)
        }

    def update(
        self,
        now: float,
        totals: Sequence[StepTotals] | None,
        records: Sequence[StepRecord],
        gpu_busy_ratio: float | None = None,
    ) -> tuple[StepCost, ...]:
        """Both lists may repeat earlier steps. An older probe has no `totals`."""
        records = [record for record in records if record.number > self._newest_record]
        if totals is None:
            totals = [_totals_of(record) for record in records]
            self._newest_total = totals[-1].number if totals else self._newest_total
        else:
            totals = self._thinned([step for step in totals if step.number > self._newest_total])
        self._records.update((record.number, record) for record in records)
        self._newest_record = records[-1].number if records else self._newest_record
        self._held.extend((now, step) for step in totals)
        is_busy = gpu_busy_ratio is None or gpu_busy_ratio > _IDLE_GPU
        new = []
        while self._held and self._is_complete(*self._held[0], now):
            step = self._held.popleft()[1]
            new.append(self._cost(step, self._records.get(step.number), is_busy))
        self._keep(new, now)
        # A record that is left over was read a moment before its step's totals were written.
        self._records = {r.number: r for r in records[-2:] if r.number > self._newest_total}
        return tuple(cost for _, cost in self._kept)

    def _keep(self, new: list[StepCost], now: float) -> None:
        """Each step is dated by the sample that would have found it, had none been left out."""
        kept, sample = self._kept, round(self._sample_seconds * 1e6)
        age = sum([cost.duration for cost in new])
        for cost in new:
            age -= cost.duration
            kept.append((now - age // sample * self._sample_seconds, cost))
        oldest = now - self._keep_seconds
        while len(kept) > max(_FEWEST_KEPT, len(new)) and kept[0][0] < oldest:
            kept.popleft()

    def _thinned(self, steps: list[StepTotals]) -> list[StepTotals]:
        """Of very many steps, some stand for the rest. Every rank picks the same ones."""
        if not steps:
            return steps
        self._newest_total = steps[-1].number
        mean = sum(step.duration for step in steps) / len(steps) / 1e9
        stride = 1
        while stride < _MAX_THINNING and mean * stride * self._limit < self._keep_seconds:
            stride *= 2
        return steps if stride == 1 else [s for s in steps if is_chosen(s.number, stride)]

    def _is_complete(self, since: float, step: StepTotals, now: float) -> bool:
        if not step.flags & _TIMED or step.number <= self._newest_record:
            return True
        return now - since > _HOLD_SECONDS and self._newest_total - step.number >= _HOLD_STEPS

    def _cost(self, step: StepTotals, record: StepRecord | None, is_busy: bool) -> StepCost:
        parts = [each // 1000 if each > 0 else 0 for each in step[1:7]]
        duration, loader, gc, cpu, compiling, paused = parts
        flags = _PAUSED if paused > _PAUSED_SHARE * duration else 0
        if step.flags & _STEP_ON_GPU:
            flags |= _ON_BUSY_GPU if is_busy else _ON_GPU
        if record is None:
            wait = UNTIMED
            loader = max(loader - self._usually_hidden, 0)
        else:
            exposed = _microseconds(record.loader_seconds)
            self._hidden_loader.append(max(loader - exposed, 0))
            self._usually_hidden = statistics.median_low(self._hidden_loader)
            duration, loader = _microseconds(record.seconds), exposed
            wait = min(_microseconds(record.collective_seconds), duration)
        rest = duration - max(wait, 0) - loader - gc - compiling
        allocator = self._cost_of_retries(step.retries, rest, record is not None)
        return StepCost(step.number, duration, wait, loader, compiling, allocator, gc, cpu, flags)

    def _cost_of_retries(self, retries: int, rest: int, timed: bool) -> int:
        """A retry cannot be timed, so it is given what its step takes beyond those with none."""
        usual = self._without_retries[timed]
        if retries == 0:
            usual.append(rest)
        if retries <= 0 or not usual:
            return 0
        # Many of those steps were long too, because another rank retried in them.
        return max(rest - sorted(usual)[len(usual) // 4], 0)


def _totals_of(record: StepRecord) -> StepTotals:
    duration, loader = round(record.seconds * 1e9), round(record.loader_seconds * 1e9)
    return StepTotals(record.number, duration, loader, flags=StepFlag.TIMED)


def _microseconds(seconds: float) -> int:
    return round(seconds * 1e6)
