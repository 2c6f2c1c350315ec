"""A job on one node, followed from sample to sample on a clock that the test moves."""

import contextlib

import pytest

from gpuvitals.devices.health.throttle import REASON_BITS
from gpuvitals.devices.model import Device
from gpuvitals.jobs.peers.coordinator import Coordinator
from gpuvitals.jobs.peers.model import LocalJob
from gpuvitals.jobs.verdicts.state import GroupStep, RankState, StepRecord
from gpuvitals.settings import Settings
from tests.support.rank_states import group, said

ALL = (0, 1, 2, 3)


class Job:
    """Four ranks that take 100 ms a step, and are sampled once a second."""

    def __init__(self):
        self.now, self.steps, self.stepped_at, self.devices = 0, 0, 0, ()
        self.coordinator = Coordinator(Settings(), lambda: self.now)

    def run(self, seconds, late_by=0.0):
        """Rank 3 keeps the others waiting for `late_by` seconds in each step."""
        step, views = 0.1 + late_by, []
        for _ in range(seconds):
            numbers = range(self.steps + 1, self.steps + 1 + round(1 / step))
            waits = {rank: 0.002 + late_by * (rank != 3) for rank in ALL}
            records = {
                rank: [StepRecord(n, step, 0.0, wait, {"4x1": GroupStep(wait, 1)}) for n in numbers]
                for rank, wait in waits.items()
            }
            self.steps, self.stepped_at = numbers[-1], self.now + 1
            views.append(self._sample(records, group(ALL, self.steps, self.steps)))
        return views

    def hang(self, seconds):
        return [self._sample({}, group(ALL, self.steps + 1, self.steps)) for _ in range(seconds)]

    def _sample(self, records, state):
        self.now += 1
        shared = {"steps": self.steps, "idle_seconds": self.now - self.stepped_at}
        ranks = tuple(RankState(n, gpu_uuid=f"GPU-{n}", groups=(state,), **shared) for n in ALL)
        return self.coordinator.update([LocalJob("job", 4, ranks, records)], self.devices)["job"]


@pytest.fixture
def job():
    job = Job()
    with contextlib.closing(job.coordinator):
        assert said(job.run(4)[-1]) == ("healthy", (), None)
        yield job


def test_a_straggler_is_named_within_ten_seconds_and_cleared(job):
    view = job.run(10, late_by=0.025)[-1]
    assert said(view) == ("straggler", (3,), "compute")
    assert view.lateness == pytest.approx({0: 0, 1: 0, 2: 0, 3: 0.025})
    assert said(job.run(8)[-1]) == ("healthy", (), None)


def gpu(index, reason, megahertz):
    readings = {
        "clock_events_mask": REASON_BITS[reason],
        "sm_clock_hertz": megahertz * 1e6,
        "max_sm_clock_hertz": 1980e6,
    }
    return Device(index, f"GPU-{index}", readings=readings)


@pytest.mark.parametrize(
    ("reason", "megahertz", "cause", "words"),
    [
        ("sw_thermal", 1200, "gpu", "its GPU is throttled (thermal slowdown)"),
        ("power_cap", 1750, "compute", "it computes for longer than its peers"),
    ],
)
def test_throttling_is_the_cause_only_if_peers_have_less(job, reason, megahertz, cause, words):
    job.devices = [gpu(n, "power_cap", 1755) for n in range(3)] + [gpu(3, reason, megahertz)]
    verdict = job.run(10, late_by=0.1)[-1].verdict
    assert (verdict.cause, verdict.summary) == (cause, f"rank 3 is 100 ms late each step: {words}")


def test_a_straggler_loses_its_lateness_on_every_gpu(job):
    first, *_, last = job.run(20, late_by=0.1)[9:]  # The step doubles.
    assert last.verdict.lost_ratio == pytest.approx(0.5)
    assert last.lost_gpu_seconds - first.lost_gpu_seconds == pytest.approx(4 * 10 / 2, rel=0.02)


def test_a_hang_loses_all_its_time_on_every_gpu_including_the_wait_for_the_threshold(job):
    views = job.hang(32)
    assert [view.verdict.state == "hung" for view in views] == [False] * 29 + [True] * 3
    assert said(views[-1]) == ("hung", (), "unknown")
    assert (views[28].lost_gpu_seconds, views[-1].lost_gpu_seconds) == (0, 4 * 32)
