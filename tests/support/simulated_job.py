"""A job made of arithmetic, fed to the real sampling rule and the real gatherer.

It can run an hour of steps in a second, and knows exactly what each would take without its faults.
"""

import random
from typing import NamedTuple

from gpuvitals.jobs.peers.model import LocalJob
from gpuvitals.jobs.peers.watch import JobWatch
from gpuvitals.jobs.verdicts.rules import DEFAULT_RULES
from gpuvitals.jobs.verdicts.state import GroupState, GroupStep, RankState, StepRecord
from gpuvitals.probe.collectives.sampling import BUDGET, Sampling
from gpuvitals.probe.formats.layout import StepFlag, StepTotals
from gpuvitals.settings import Settings

WORK, TRANSFER = 0.19, 0.01


class Extra(NamedTuple):
    """Seconds that one rank spends on one step, beside its usual work."""

    work: float = 0.0
    loader: float = 0.0
    gc: float = 0.0
    cpu: float = 0.0
    compiling: float = 0.0
    retrying: float = 0.0
    paused: float = 0.0
    hidden_loader: float = 0.0  # These two pass while the GPU is busy, and so cost nothing.
    hidden_gc: float = 0.0


class SimulatedJob:
    """With `micro_batches`, each rank is a stage of a pipeline."""

    def __init__(self, ranks=4, stride=8, on_gpu=False, micro_batches=0, jitter=0.01, seed=0):
        self.size, self.stride, self.on_gpu = ranks, stride, on_gpu
        self.micro_batches, self.jitter, self.random = micro_batches, jitter, random.Random(seed)
        self.transfer, self.fields = TRANSFER, {}
        self.step, self.now, self.spent = 0, 0.0, 0
        self.views, self.watch = [], None
        self._sampling, self._timed = Sampling(), False
        self._totals, self._records = self._empty(), self._empty()
        self._next_sample = 1.0

    def run(self, seconds, extra=lambda step, rank: Extra()):
        """Returns the verdict of each sample."""
        end, first = self.now + seconds, len(self.views)
        while self.now < end:
            self.step += 1
            self._take_step([extra(self.step, rank) or Extra() for rank in range(self.size)])
            if self.now >= self._next_sample:
                self._next_sample = int(self.now) + 1.0
                self.sample()
        return [view.verdict for view in self.views[first:]]

    def sample(self, **fields):
        transfers = 2 * self.micro_batches * self.step
        groups = (GroupState("0", self.size, self.step, self.step, spacing=1, transfers=transfers),)
        states = tuple(
            RankState(rank, steps=self.step, groups=groups, **self.fields, **fields)
            for rank in range(self.size)
        )
        strides = dict.fromkeys(range(self.size), self._sampling.stride)
        job = LocalJob(
            "job", self.size, states, self._records, strides=strides, totals=self._totals
        )
        self.watch = self.watch or JobWatch(job, Settings(), DEFAULT_RULES, None)
        self.views.append(self.watch.update(job, self.now))
        self._totals, self._records = self._empty(), self._empty()
        return self.views[-1]

    def _empty(self):
        return {rank: [] for rank in range(self.size)}

    def _take_step(self, extras):
        work = [WORK * self.random.gauss(1, self.jitter) + sum(extra[:7]) for extra in extras]
        duration = max(work) + self.transfer * (self.size > 1)
        if self.micro_batches:
            duration += (sum(work) - max(work)) / self.micro_batches
        flags = StepFlag.TIMED * self._timed + StepFlag.ON_GPU * self.on_gpu
        for rank, extra in enumerate(extras):
            loader, gc = extra.loader + extra.hidden_loader, extra.gc + extra.hidden_gc
            parts = (duration, loader, gc, extra.cpu, extra.compiling, extra.paused)
            nanoseconds = (round(seconds * 1e9) for seconds in parts)
            retries = int(extra.retrying > 0)
            self._totals[rank].append(StepTotals(self.step, *nanoseconds, retries, flags))
            if self._timed:
                wait = duration - work[rank]
                groups = {"0": GroupStep(wait, 1000)}
                self._records[rank].append(
                    StepRecord(self.step, duration, extra.loader, wait, groups)
                )
        self.now += duration
        self.spent += round(0.75 * self.stride * BUDGET * WORK * 1e9) * self._timed
        self._timed = self._sampling.times(
            self.step + 1, 100 * self.step, round(self.now * 1e9), self.spent
        )
