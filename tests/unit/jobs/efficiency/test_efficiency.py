"""A job's time by activity and its rates, from the running totals of its ranks."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import convert, to_builtins
from msgspec.structs import astuple, replace

from gpuvitals.jobs.efficiency.meter import EfficiencyMeter
from gpuvitals.jobs.efficiency.model import Efficiency, StepParts, TimeSeconds
from gpuvitals.jobs.verdicts.judge import judge
from gpuvitals.jobs.verdicts.state import RankState
from tests.support.rank_states import group

MEASURED = ("startup", "training", "evaluation", "checkpoint", "compile")


def rank(number=0, signals=None, steps=100, idle=0.0, fields=None, **seconds):
    times = {
        f"{name}_seconds": value for name, value in (dict.fromkeys(MEASURED, 0) | seconds).items()
    }
    signals = times | {"first_step_seconds": 0} | (signals or {})
    return RankState(number, steps=steps, idle_seconds=idle, signals=signals, **(fields or {}))


class Job:
    def __init__(self, world_size=1):
        self.meter, self.world_size, self.now = EfficiencyMeter(60), world_size, 1000.0

    def sample(self, *ranks, state="healthy", after=1.0):
        self.now += after
        return self.meter.update(ranks, self.world_size, state, self.now)


def test_a_pause_of_one_rank_is_the_jobs_and_is_counted_once():
    saving = rank(0, startup=10, training=60, evaluation=20, checkpoint=10)
    waiting_in_evaluation_mode = rank(1, startup=9, training=60, evaluation=30)
    found = Job(2).sample(saving, waiting_in_evaluation_mode)
    assert found.time_seconds == TimeSeconds(startup=10, training=60, evaluation=20, checkpoint=10)
    assert found.goodput_ratio == 0.6


def test_a_hang_counts_from_its_beginning_and_never_as_training():
    job = Job()
    job.sample(rank(training=100))
    assert job.sample(rank(training=129, idle=29), state="unknown").time_seconds.training == 100
    assert job.sample(rank(training=140, idle=40), state="hung").time_seconds.hung == 40
    assert job.sample(rank(training=150)).time_seconds == TimeSeconds(training=110, hung=40)


def test_a_long_step_that_ends_was_training():
    job = Job()
    job.sample(rank(training=129, idle=29))
    assert job.sample(rank(training=130)).time_seconds == TimeSeconds(training=130)


def test_a_suspension_is_not_charged_to_the_checkpoint_that_it_interrupted():
    job = Job()
    job.sample(rank(training=100))
    job.sample(rank(training=100, checkpoint=2, idle=2))
    stopped = rank(training=100, checkpoint=2, idle=502, fields={"heartbeat_seconds": 500})
    job.sample(stopped, state="suspended")
    resumed = job.sample(rank(training=100, checkpoint=503))
    assert resumed.time_seconds == TimeSeconds(training=100, checkpoint=3, suspended=500)


def test_survivors_that_wait_for_a_dead_rank_do_not_train():
    dead = rank(1, training=100, fields={"life": "killed"})
    found = Job(2).sample(rank(training=700, idle=600), dead, state="failed")
    assert found.time_seconds == TimeSeconds(training=100, hung=600)


def test_a_new_exporter_carries_on_and_shows_no_counter_that_would_fall():
    job = Job()
    assert job.sample(rank(startup=10, training=500, evaluation=20)).provisional
    job.meter.account.carry_on({"startup": 10, "training": 150, "evaluation": 5, "hung": 300})
    found = job.sample(rank(startup=10, training=505, evaluation=20), after=5)
    assert found.time_seconds == TimeSeconds(startup=10, training=205, evaluation=20, hung=300)
    assert not found.provisional
    assert not Job().sample(rank(startup=5)).provisional


def test_an_older_probe_has_no_times_and_a_job_with_no_steps_no_goodput():
    assert Job().sample(RankState(0, steps=5)) == Efficiency()
    found = Job().sample(rank(startup=20, steps=0))
    assert (found.time_seconds, found.goodput_ratio) == (TimeSeconds(startup=20), None)


_NUMBERS = st.sampled_from([0, 1e-9, 1, 30, 1e9, 9e18]) | st.floats(0, 1000)
_KEYS = (*(f"{n}_seconds" for n in (*MEASURED, "forward")), "samples", "data_parallel_size")
_RANKS = st.builds(rank, signals=st.dictionaries(st.sampled_from(_KEYS), _NUMBERS), idle=_NUMBERS)
_STATES = st.sampled_from(["healthy", "hung", "suspended", "failed"])


@given(st.lists(st.tuples(st.lists(_RANKS, min_size=1, max_size=2), _STATES), max_size=6))
def test_whatever_pages_claim_no_time_falls_and_peers_accept_the_figures(samples):
    job, before = Job(), TimeSeconds()
    for ranks, state in samples:
        found = job.sample(*ranks, state=state)
        assert all(map(float.__ge__, astuple(found.time_seconds), astuple(before)))
        assert convert(to_builtins(found), Efficiency) == found
        before = found.time_seconds


def ranks_at(second, replicas, count=4):
    signals = {"samples": 10 + 10 * second} | ({"data_parallel_size": replicas} if replicas else {})
    signals |= {"first_step_seconds": 25, "startup_seconds": 5, "compile_seconds": 20}
    return [rank(n, signals, steps=1 + second, training=second) for n in range(count)]


@pytest.mark.parametrize(
    ("replicas", "in_sight", "expected"), [(4, 4, 40), (2, 4, 20), (None, 4, None), (4, 3, None)]
)
def test_samples_are_added_up_over_replicas_and_only_if_that_is_known(replicas, in_sight, expected):
    found = Job(4).sample(*ranks_at(10, replicas, in_sight))
    assert (found.samples_per_second, found.tokens_per_second) == (expected, None)


def test_rates_and_parts_follow_the_window_and_then_cover_the_whole_job():
    job = Job()
    for second in range(201):
        early = min(second, 100)
        totals = {"tokens": 10 * second + 20 * early, "forward_seconds": second / 4}
        state = rank(signals=totals | {"backward_seconds": 0.75 * early}, training=second)
        found = job.sample(state)
    assert (found.tokens_per_second, found.step_parts) == (10, StepParts(1, 0))
    ended = job.sample(replace(state, life="finished"), state="finished")
    assert (ended.tokens_per_second, ended.step_parts) == (20, StepParts(0.4, 0.6))


def test_tensor_core_use_is_the_mean_over_gpus_and_time_and_needs_every_gpu():
    def on(*ratios):
        uuids = ("GPU-a", "GPU-a", "GPU-b")
        gpus = [{"gpu_uuid": u, "gpu_tensor_ratio": r} for u, r in zip(uuids, ratios, strict=True)]
        return [rank(number, fields=fields) for number, fields in enumerate(gpus)]

    job = Job(3)
    assert job.sample(*on(0.2, 0.2, 0.6)).tensor_active_ratio == pytest.approx(0.4)
    job.sample(*on(0.2, 0.2, 0.6))
    assert job.sample(*on(0, 0, 0)).tensor_active_ratio == pytest.approx(0.2)
    assert job.sample(*on(0.2, 0.2, None)).tensor_active_ratio is None


@pytest.mark.parametrize(
    ("seconds", "collectives", "idle", "state"),
    [
        (90, 500, 0.1, "unknown"),
        (20, 500, 0.1, "starting"),
        (90, 20, 0.1, "starting"),
        (90, 500, 40, "starting"),
    ],
)
@pytest.mark.parametrize("waiting", [0, 1])
def test_a_job_that_works_on_with_no_steps_says_so(seconds, collectives, idle, state, waiting):
    fields = {"groups": (group((0, 1), collectives, collectives - waiting),)}
    ranks = [rank(n, steps=0, idle=idle, startup=seconds, fields=fields) for n in range(2)]
    verdict = judge(ranks, 2).verdict
    assert verdict.state == state
    assert ("gpuvitals.step()" in verdict.advice) == (state == "unknown")
