"""Holds the verdicts on jobs that lose time against the same jobs without their faults."""

import statistics
from itertools import groupby
from typing import NamedTuple

from benchmarks.accuracy.losses.scenarios import KINDS, SECOND_CAUSES, LossScenario
from benchmarks.accuracy.score import prompt_limit

LARGE_LOSS, SMALL_LOSS, TOLERANCE = 0.2, 0.05, 0.05
_FAULT_STATES = ("straggler", "slow", "hung", "failed")
_LAST_SAMPLES = 5


class LossRecording(NamedTuple):
    scenario: LossScenario
    onset: float
    step_seconds: float  # The mean under the fault,
    paired_step_seconds: float  # and in the run without it.
    samples: list
    load: float

    @property
    def true_loss(self):
        return 1 - self.paired_step_seconds / self.step_seconds

    @property
    def loss(self):
        last = self.samples[-_LAST_SAMPLES:]
        return statistics.median(sample.verdict.lost_ratio or 0 for sample in last)

    @property
    def named(self):
        """The faults that were named, in order. One that is cleared and named again is two."""
        said = ((s.verdict.state, s.verdict.cause, s.verdict.ranks) for s in self.samples)
        return [key for key, _ in groupby(said) if key[0] in _FAULT_STATES]

    @property
    def is_right(self):
        plan, last = self.scenario, self.samples[-1]
        listed = [loss.cause for loss in last.losses[:2]]
        has_second = plan.kind not in SECOND_CAUSES or SECOND_CAUSES[plan.kind] in listed
        said = (last.verdict.state, last.verdict.cause, last.verdict.ranks)
        return said == plan.expected and has_second

    @property
    def delay(self):
        """From the onset to the first right verdict."""
        right = (
            sample.at - self.onset
            for sample in self.samples
            if (sample.verdict.state, sample.verdict.cause, sample.verdict.ranks)
            == self.scenario.expected
        )
        return next(right, None)

    @property
    def function(self):
        location = self.samples[-1].verdict.location
        return location and location.function


def report(recordings, every_run=False):
    large = [run for run in recordings if run.true_loss >= LARGE_LOSS]
    small = [run for run in recordings if run.true_loss < SMALL_LOSS]
    placed = [run for run in large if KINDS[run.scenario.kind].function]
    steady = [run for run in large if run.scenario.kind == "steady_on_host"]
    targets = (
        ("the right cause and ranks", large, 0.95, lambda run: run.is_right),
        ("the loss within 5 points", large, 1, lambda r: abs(r.loss - r.true_loss) <= TOLERANCE),
        (
            "the right function",
            placed,
            0.9,
            lambda r: r.function == KINDS[r.scenario.kind].function,
        ),
        ("a steady straggler within 5 s or 10 steps", steady, 1, _is_prompt),
        ("no verdict that goes and returns", large, 1, lambda r: len({*r.named}) == len(r.named)),
        ("no fault named where under 5% is lost", small, 1, lambda run: not run.named),
    )
    failed = set()
    for title, runs, share, is_met in targets:
        failed.update(run.scenario.seed for run in runs if not is_met(run))
        met = sum(map(is_met, runs))
        word = "met" if runs and met >= share * len(runs) else "MISSED"
        yield f"{word}: {title} in {met} of {len(runs)} runs"
    errors = [abs(run.loss - run.true_loss) for run in large]
    delays = [run.delay for run in large if run.delay is not None]
    if delays:
        yield f"error in the loss: median {statistics.median(errors):.1%}, worst {max(errors):.1%}"
        yield f"named after: median {statistics.median(delays):.1f} s, longest {max(delays):.1f} s"
    yield f"not scored, since they lose 5 to 20%: {len(recordings) - len(large) - len(small)} runs"
    yield f"load average: median {statistics.median(run.load for run in recordings):.1f}"
    yield from (_describe(r) for r in recordings if every_run or r.scenario.seed in failed)


def _is_prompt(run):
    return run.delay is not None and run.delay <= prompt_limit(run.step_seconds)


def _describe(run):
    plan, delay = run.scenario, "never" if run.delay is None else f"{run.delay:.1f} s"
    losses = ", ".join(f"{x.cause} {x.ratio:.0%}" for x in run.samples[-1].losses[:3])
    return (
        f"seed {plan.seed} ({plan.layout}, {plan.kind}, rank {plan.rank}): loses "
        f"{run.true_loss:.0%}, said {run.loss:.0%} after {delay} in {run.function}; "
        f"{run.named}; {losses}"
    )
