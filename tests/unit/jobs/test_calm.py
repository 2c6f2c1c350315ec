"""A healthy job is left unread for a few samples, until a glance at its pages shows any change."""

import os

import pytest

from gpuvitals.jobs.verdicts.losses.costs import CostLog
from gpuvitals.probe.formats.layout import Header, StepTotals


@pytest.fixture
def ranks(bench):
    ranks = [bench.rank(rank=rank, world_size=2) for rank in range(2)]
    for _ in range(6):
        a_second(bench, ranks)
        training = bench.sample(after=0)
    assert training.jobs[0].view.verdict.state == "healthy"
    return ranks


def a_second(bench, ranks, **step):
    bench.clock.advance(1)
    for rank in ranks:
        rank.step(**{"ms": 500, "times": 2, **step})


def test_a_job_that_keeps_its_pace_is_read_in_every_fifth_sample(bench, ranks):
    calm = []
    for _ in range(10):
        a_second(bench, ranks)
        calm.append(bench.is_calm())
        if not calm[-1]:
            (job,) = bench.sample(after=0).jobs
    assert calm == [True, True, True, True, False] * 2
    assert [rank.state.steps for rank in job.ranks] == [33, 33]


def stop_beating(rank):
    rank.page.words[Header.HEARTBEAT_AT] -= 10**9


def stand_still(rank):
    rank.page.words[Header.PROGRESS_AT] -= 10**9


CHANGES = {
    "is killed": lambda rank: rank.die(),
    "raises": lambda rank: rank.page.exited(1, rank.clock.ns, "ValueError"),
    "is stopped": stop_beating,
    "is stuck": stand_still,
    "loses its page": lambda rank: os.truncate(rank.path, 0),
    "times more steps than a reading takes in": lambda rank: rank.step(ms=1, times=12),
    "makes more steps than are kept": lambda rank: rank.step(ms=1, times=90, timed=False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_rest_ends_at_once_when_any_rank(change, bench, ranks):
    a_second(bench, ranks)
    assert bench.is_calm()
    a_second(bench, ranks)
    size = os.path.getsize(ranks[1].path)
    CHANGES[change](ranks[1])
    assert not bench.is_calm()
    os.truncate(ranks[1].path, size)


def test_the_rest_ends_with_the_first_slow_second_however_many_were_quick(bench, ranks):
    for _ in range(3):
        a_second(bench, ranks)
        assert bench.is_calm()
    a_second(bench, ranks, ms=550)
    assert not bench.is_calm()


@pytest.mark.parametrize(
    "other", [{"job_id": "young"}, {"job_id": "spread", "world_size": 2}, {"job_id": ""}]
)
def test_no_job_rests_beside_one_that_is_not_known_to_be_healthy(other, bench, ranks):
    bench.rank(**other)
    a_second(bench, ranks)
    bench.sample(after=0)
    a_second(bench, ranks)
    assert not bench.is_calm()


@pytest.mark.parametrize(("size", "rests"), [(16, True), (17, False)])
def test_many_ranks_are_read_in_every_sample_so_that_no_scrape_waits_for_them(size, rests, bench):
    ranks = [bench.rank(rank=rank, world_size=size) for rank in range(size)]
    for _ in range(6):
        a_second(bench, ranks)
        bench.sample(after=0)
    a_second(bench, ranks)
    assert bench.is_calm() == rests


def test_a_straggler_is_read_in_every_sample(bench, ranks):
    for _ in range(70):
        a_second(bench, ranks[:1], all_reduce_ms=200)
        ranks[1].step(ms=500, times=2, all_reduce_ms=20)
        (job,) = bench.sample(after=0).jobs
    assert job.view.verdict.state == "straggler"
    a_second(bench, ranks)
    assert not bench.is_calm()


def test_the_unread_seconds_before_a_failure_are_not_booked_as_lost(bench, ranks):
    for _ in range(5):
        a_second(bench, ranks)
    ranks[1].finish(1, "ValueError")
    (job,) = bench.sample(after=0).jobs
    assert (job.view.verdict.state, job.view.lost_gpu_seconds) == ("failed", pytest.approx(1))


def test_steps_that_were_read_late_are_all_given_once_and_then_age_as_usual():
    log, totals = CostLog(2, 1.0), [StepTotals(n, 250_000_000) for n in range(1, 29)]
    assert len(log.update(100.0, totals[:24], [])) == 24
    assert [cost.number for cost in log.update(101.0, totals[24:], [])] == list(range(9, 29))
