"""Compares verdicts with what was injected."""

import statistics
from typing import NamedTuple

from benchmarks.accuracy.scenarios import EXPECTED, Scenario
from gpuvitals.jobs.peers.coordinator import Coordinator
from gpuvitals.jobs.peers.model import LocalJob
from gpuvitals.jobs.verdicts.model import Loss, Verdict
from gpuvitals.settings import Settings

FAULT_STATES = ("straggler", "hung", "failed")
STRAGGLER_LIMIT = 30.0  # A straggler that is not named within so many seconds is missed.


class Sample(NamedTuple):
    at: float
    job: LocalJob
    verdict: Verdict
    lateness: dict[int, float]
    losses: tuple[Loss, ...]


class Recording(NamedTuple):
    scenario: Scenario
    onset: float | None
    true_lateness: float | None  # Ledger.true_lateness says how it is measured.
    ended: bool  # by itself
    samples: list[Sample]
    load: float


class Outcome(NamedTuple):
    scenario: Scenario
    right: bool
    delay: float | None  # until the first right verdict; for a hang, from its threshold or timeout
    false: list[str]  # the different verdicts that named a fault which was not there
    lateness: float | None  # the median that was reported while the rank was named
    true_lateness: float | None
    last: Verdict | None
    step_seconds: float | None = None  # while the rank was named

    @property
    def lateness_error(self):
        if self.lateness is None or not self.true_lateness:
            return None
        return self.lateness / self.true_lateness - 1


def replay(recording, rules):
    """The recording, with the verdicts that other thresholds would have given."""
    now = 0.0
    coordinator = Coordinator(Settings(procfs="/nonexistent"), lambda: now, rules)
    samples = []
    for now, job, *_ in recording.samples:
        view = coordinator.update([job], ())[job.job_id]
        samples.append(Sample(now, job, view.verdict, dict(view.lateness), view.losses))
    return recording._replace(samples=samples)


def outcome(recording):
    """A run is right if it gave each verdict that was due, and never one that was false."""
    plan, onset, true_lateness, ended, samples, _ = recording
    due = _due_states(plan)
    named, false = [], {}
    is_uneven = max(plan.unevenness, plan.stage_unevenness) >= 0.2  # Such a job does lose time.
    for sample in samples:
        verdict = sample.verdict
        if onset and sample.at >= onset and verdict.state in due and _blames_rightly(plan, verdict):
            named.append(sample)
        elif verdict.state in FAULT_STATES or (verdict.state == "slow" and not is_uneven):
            false.setdefault((verdict.state, verdict.cause, verdict.ranks), verdict.summary)
    last = samples[-1].verdict if samples else None
    right = not false and {sample.verdict.state for sample in named} == due
    if plan.state == "healthy":
        right = right and last is not None and last.state == "finished"
    elif "failed" in due:
        right = right and ended and last.state == "failed"
    delay = lateness = step = None
    if named:
        delay = named[0].at - onset
        if plan.state == "hung":
            delay -= plan.timeout if plan.fails_first else plan.hang_threshold
        elif plan.state == "straggler":
            right = right and delay <= STRAGGLER_LIMIT
            if named[0].verdict.ranks:
                lateness = statistics.median(sample.lateness[plan.rank] for sample in named)
                step = _step_seconds(plan, [sample for sample in samples if sample.at >= onset])
    return Outcome(plan, right, delay, list(false.values()), lateness, true_lateness, last, step)


def prompt_limit(step_seconds):
    """A steady straggler is to be named within 5 s or 10 steps, whichever is longer."""
    return max(5, 10 * step_seconds)


def _step_seconds(plan, samples):
    steps = (step for sample in samples for step in sample.job.totals[plan.rank] or ())
    return statistics.median(step.duration for step in steps) / 1e9


def _due_states(plan):
    if plan.times_out:
        return {"failed"} if plan.fails_first else {"hung", "failed"}
    return {plan.state} - {"healthy"}


def _blames_rightly(plan, verdict):
    ranks = () if plan.kind == "slow_network" else (plan.rank,)
    return (verdict.cause, verdict.ranks) == (EXPECTED[plan.kind][1], ranks)
