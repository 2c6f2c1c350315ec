"""Lost time, by cause and rank. The truth is the same simulated job without its fault."""

import random
from itertools import groupby

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuvitals.jobs.verdicts.losses.delay import DelayModel
from gpuvitals.jobs.verdicts.losses.slices import Slicer
from gpuvitals.jobs.verdicts.model import Loss
from gpuvitals.jobs.verdicts.state import UNTIMED, CostFlag, RankState, StepCost
from tests.support import simulated_job
from tests.support.simulated_job import TRANSFER, WORK, Extra, SimulatedJob

STEP = WORK + TRANSFER


def said(verdict):
    return verdict.state, verdict.cause, verdict.ranks


def changes(verdicts):
    return [key for key, _ in groupby(map(said, verdicts))]


def drawn(step, rank=0):
    return random.Random(step * 1000 + rank).random()


HEALTHY = ("healthy", None, ())
FAULTS = {
    "a loader that delivers in bursts": (
        lambda step, rank: rank == 1 and step % 4 == 0 and Extra(loader=0.8),
        ("straggler", "dataloader", (1,)),
    ),
    "late on one step in five": (
        lambda step, rank: rank == 1 and step % 5 == 0 and Extra(work=0.9),
        ("straggler", "compute", (1,)),
    ),
    "late on one step in eight, which is the stride": (
        lambda step, rank: rank == 2 and step % 8 == 3 and Extra(work=0.9),
        ("straggler", "compute", (2,)),
    ),
    "late on every step": (
        lambda step, rank: rank == 3 and Extra(work=0.1),
        ("straggler", "compute", (3,)),
    ),
    "collections on any rank": (
        lambda step, rank: drawn(step, rank) < 0.08 and Extra(gc=0.5),
        ("slow", "gc", ()),
    ),
    "collections on one rank": (
        lambda step, rank: rank == 0 and step % 6 == 0 and Extra(gc=0.6),
        ("straggler", "gc", (0,)),
    ),
    "a long collection on all ranks, three times a minute": (
        lambda step, rank: step % 75 == 0 and Extra(gc=5),
        ("slow", "gc", ()),
    ),
    "all starved": (lambda step, rank: Extra(loader=0.8), ("slow", "dataloader", ())),
    "all starved in bursts": (
        lambda step, rank: step % 8 == 0 and Extra(loader=3),
        ("slow", "dataloader", ()),
    ),
    "one rank short of a CPU": (
        lambda step, rank: rank == 2 and Extra(cpu=0.15),
        ("straggler", "cpu", (2,)),
    ),
    "recompiling": (
        lambda step, rank: step % 10 == 0 and Extra(compiling=1.5),
        ("slow", "compile", ()),
    ),
    "allocator retries": (
        lambda step, rank: drawn(step, rank) < 0.15 and Extra(retrying=0.3),
        ("slow", "allocator", ()),
    ),
    "all slower by a third": (lambda step, rank: Extra(work=0.07), ("slow", "slowdown", ())),
    "all four times slower": (lambda step, rank: Extra(work=0.6), ("slow", "slowdown", ())),
}


@pytest.mark.parametrize(
    ("stride", "on_gpu"), [pytest.param(1, False, marks=pytest.mark.slow), (8, True)]
)
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_measured_held_and_cleared(name, stride, on_gpu):
    fault, expected = FAULTS[name]
    job = SimulatedJob(stride=stride, on_gpu=on_gpu)
    assert said(job.run(20)[-1]) == HEALTHY
    began, first = job.now, job.step
    verdicts = job.run(150, fault)
    lost = job.now - began - (job.step - first) * STEP
    assert changes(verdicts[len(verdicts) // 2 :]) == [expected]
    assert {v.state for v in verdicts} <= {"healthy", "unknown", "slow", expected[0]}
    assert len(changes(verdicts)) == len(set(changes(verdicts)))
    assert verdicts[-1].lost_ratio == pytest.approx(lost / (job.now - began), abs=0.06)
    assert verdicts[-1].advice
    largest = job.views[-1].losses[0]
    assert (largest.cause, largest.ranks) == expected[1:]
    assert largest.ratio == pytest.approx(lost / job.now, abs=0.05)
    assert changes(job.run(70))[-2:] == [expected, HEALTHY]


@pytest.mark.parametrize("ranks", [2, 4, 16])
@pytest.mark.parametrize("stride", [1, 8])
def test_ranks_that_take_turns_lose_what_an_even_deal_would_save(ranks, stride):
    job = SimulatedJob(ranks, stride)
    verdicts = job.run(200, lambda step, rank: Extra(work=1.2 * drawn(step, rank) ** 3))
    assert changes(verdicts[40:]) == [("slow", "imbalance", ())]
    assert "straggler" not in {verdict.state for verdict in verdicts}
    even = job.step * (STEP + 1.2 / 4)
    assert job.views[-1].losses[0].ratio == pytest.approx(1 - even / job.now, abs=0.06)


def test_groups_of_ranks_are_named_together_unless_they_take_turns():
    def one_group(step, rank):
        return 8 <= rank < 16 and step % 3 == 0 and Extra(work=0.6)

    assert said(SimulatedJob(64, 1).run(40, one_group)[-1])[:2] == ("straggler", "compute")
    turns = SimulatedJob(16, 1).run(60, lambda step, rank: Extra(work=drawn(step, rank // 8) ** 3))
    assert "straggler" not in {verdict.state for verdict in turns}


def test_among_many_ranks_a_few_unlucky_ones_are_not_named():
    job = SimulatedJob(128, 1)
    verdicts = job.run(40, lambda step, rank: Extra(work=1.0 * (drawn(step, rank) < 0.01)))
    assert said(verdicts[-1]) == ("slow", "imbalance", ())
    assert job.views[-1].losses[0].cause == "imbalance"


def test_two_faults_at_once_are_both_counted():
    def both(step, rank):
        return Extra(loader=0.8 * (rank == 1 and step % 4 == 0), gc=0.4 * (step % 8 == 2))

    job = SimulatedJob()
    verdict = job.run(90, both)[-1]
    assert said(verdict) == ("straggler", "dataloader", (1,))
    assert verdict.lost_ratio == pytest.approx(0.25 / 0.45, abs=0.05)
    assert any("goes to Python's garbage collector" in line for line in verdict.evidence)
    assert [
        (loss.cause, loss.ranks, round(loss.ratio, 1)) for loss in job.views[-1].losses[:2]
    ] == [
        ("dataloader", (1,), 0.4),
        ("gc", (), 0.1),
    ]


def test_a_rank_with_two_kinds_of_pause_gets_the_larger_and_is_counted_once():
    def both(step, rank):
        return rank == 1 and Extra(loader=0.4 * (step % 3 == 0), gc=0.15 * (step % 3 > 0))

    verdicts = SimulatedJob(stride=1).run(60, both)
    assert {verdict.cause for verdict in verdicts} <= {None, "dataloader", "gc"}
    assert verdicts[-1].lost_ratio == pytest.approx(0.233 / 0.433, abs=0.05)


def test_bursts_are_told_by_their_total_even_if_every_step_is_a_little_late():
    def bursts(step, rank):
        return rank == 1 and Extra(loader=0.03 + 0.8 * (step % 5 == 0))

    for verdict in SimulatedJob(stride=1).run(60, bursts)[20:]:
        assert verdict.summary.startswith("rank 1 costs the job ")


@pytest.mark.parametrize("onset", range(200, 208))
@pytest.mark.parametrize("late", [0.06, 0.3, 0.8])
def test_a_straggler_with_long_steps_is_named_within_ten_of_them(onset, late, monkeypatch):
    monkeypatch.setattr(simulated_job, "WORK", 0.49 - late if late < 0.2 else 0.3)
    job = SimulatedJob(stride=32)
    while job.step < onset:
        job.run(0.001)
    began, step = job.now, simulated_job.WORK + TRANSFER + late
    while job.views[-1].verdict.state != "straggler":
        job.run(0.001, lambda step, rank: Extra(work=late * (rank == 2)))
    assert said(job.views[-1].verdict) == ("straggler", "compute", (2,))
    # This job is sampled as a step ends, and a real one up to a step later.
    assert job.now - began <= max(5, 10 * step) - step


def test_a_rank_that_only_the_totals_name_has_its_mean_delay_as_its_lateness():
    job = SimulatedJob(stride=1)
    job.run(60, lambda step, rank: rank == 1 and Extra(loader=0.5 * (step % 5 == 0)))
    view = job.views[-1]
    assert said(view.verdict) == ("straggler", "dataloader", (1,))
    assert view.lateness == pytest.approx({0: 0, 1: 0.1, 2: 0, 3: 0}, abs=0.012)


def test_a_rank_that_is_late_in_most_steps_costs_its_total_and_not_its_median():
    job = SimulatedJob(stride=1)
    job.run(20)
    verdicts = job.run(60, lambda step, rank: Extra(work=0.2 * (rank == 1 and step % 3 > 0)))
    assert {said(verdict) for verdict in verdicts[-20:]} == {("straggler", "compute", (1,))}
    assert [v.lost_ratio for v in verdicts[-20:]] == pytest.approx([0.4] * 20, abs=0.04)


def test_a_young_job_that_loses_much_is_not_called_healthy_before_the_pattern_shows():
    verdicts = SimulatedJob(stride=1).run(60, lambda step, rank: step % 20 == 5 and Extra(gc=3))
    assert "healthy" not in {verdict.state for verdict in verdicts[8:]}
    assert said(verdicts[-1]) == ("slow", "gc", ())


def test_ranks_that_are_late_at_once_share_the_delay():
    usual = StepCost(9, 210_000, 110_000, 0, 0, 0, 0, 0, 0)
    loading = usual._replace(wait=10_000, loader=100_000)
    collecting = usual._replace(wait=60_000, gc=50_000)
    delay = DelayModel([[0, 1, 2]]).delay([usual, loading, collecting])
    assert (delay.by_host["dataloader"], delay.by_host["gc"]) == ({1: 75_000}, {2: 25_000})


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_single_process_can_be_starved(on_gpu):
    verdicts = SimulatedJob(1, on_gpu=on_gpu).run(30, lambda step, rank: Extra(loader=0.76))
    assert changes(verdicts) == [("starting", None, ()), ("slow", "dataloader", ())]
    assert verdicts[-1].lost_ratio == pytest.approx(0.8, abs=0.02)


@pytest.mark.parametrize("ranks", [1, 2, 8])
@pytest.mark.parametrize(
    "hidden",
    [
        lambda step, rank: Extra(hidden_loader=0.15),
        lambda step, rank: Extra(hidden_gc=0.1),
        lambda step, rank: Extra(hidden_gc=0.1 * (rank == 0)),
        lambda step, rank: Extra(hidden_loader=0.18 * (drawn(step, rank) < 0.4)),
        lambda step, rank: Extra(hidden_gc=0.18 * (drawn(step, rank) < 0.4)),
    ],
)
def test_what_a_busy_gpu_hides_is_no_loss(ranks, hidden):
    job = SimulatedJob(ranks, on_gpu=True)
    assert changes(job.run(60, hidden)[5:]) == [HEALTHY]
    assert sum(loss.ratio for loss in job.views[-1].losses) < 0.03


def test_a_pause_counts_in_full_where_the_peers_hosts_feel_it_only_in_the_next_slice():
    def cost(number, seconds, wait=UNTIMED, loader=0):
        return StepCost(number, round(seconds * 1e6), wait, loader, 0, 0, 0, 0, CostFlag.ON_GPU)

    usual = [cost(number, 0.2, wait=0) for number in range(1, 5)]
    later = [cost(number, 0.2) for number in range(7, 10)]
    late = (*usual, cost(5, 1.0, loader=800_000), cost(6, 0.2), *later)
    peer = (*usual, cost(5, 0.2), cost(6, 1.0), *later)
    ranks = [RankState(rank, costs=peer if rank else late) for rank in range(4)]
    slices = list(Slicer(warm_up_steps=0).update(ranks, 0.0))
    assert len(slices) == 2
    assert sum(part.lost_to("dataloader") for part in slices) == pytest.approx(0.8)


def test_a_steady_pause_counts_where_the_gpu_is_seen_to_idle():
    job = SimulatedJob(on_gpu=True)
    job.fields = {
        "gpu_busy_ratio": 0.5,
        "signals": {"cpu_quota_cpus": 0.5, "cpu_throttled_seconds": 9, "cpu_wait_seconds": 9},
    }
    verdict = job.run(30, lambda step, rank: Extra(cpu=0.2))[-1]
    assert said(verdict) == ("slow", "cpu", ())
    assert "ranks 0-3: a cgroup's quota of 0.5 CPUs has withheld 9.0 s so far" in verdict.evidence
    assert "CPU limit" in verdict.advice


def test_checkpoints_are_no_fault_marked_or_not():
    def pauses(step, rank):
        return rank == 0 and Extra(paused=5.0 * (step % 40 == 0), work=20.0 * (step == 301))

    job = SimulatedJob(stride=1)
    assert changes(job.run(200, pauses)[5:]) == [HEALTHY]
    assert sum(loss.seconds for loss in job.views[-1].losses) == pytest.approx(20, abs=2)


@pytest.mark.slow
@settings(max_examples=6)
@given(st.sampled_from([1, 2, 4, 32]), st.sampled_from([1, 4, 32]), st.integers(0, 999))
def test_steps_of_any_length_that_all_ranks_share_are_healthy(ranks, stride, seed):
    job = SimulatedJob(ranks, stride, on_gpu=bool(seed % 2), jitter=0.02, seed=seed)
    verdicts = job.run(150, lambda step, rank: Extra(work=drawn(step + seed) ** 2))
    assert {verdict.state for verdict in verdicts} <= {"starting", "healthy", "unknown"}


def test_a_slowdown_says_since_when_and_what_grew_and_its_baseline_ages():
    job = SimulatedJob(2, stride=1)
    job.run(60, lambda step, rank: Extra(work=2))
    onset = job.step + 1
    verdict = job.run(120, lambda step, rank: Extra(work=5))[-1]
    assert onset <= int(verdict.summary.rpartition(" ")[2]) <= onset + 2
    assert "own work has grown by 3.0 s, and communication by" in verdict.evidence[1]
    later = job.run(3700, lambda step, rank: Extra(work=5))
    assert changes(later) == [("slow", "slowdown", ()), HEALTHY]


def test_a_slow_network_is_booked_as_that_and_not_as_a_slowdown():
    job = SimulatedJob()
    job.run(30)
    job.transfer = 0.2
    assert changes(job.run(60)) == [HEALTHY, ("straggler", "network", ())]
    assert [loss.cause for loss in job.views[-1].losses if loss.ratio > 0.02] == ["network"]


def heavy_last_stage(step, rank, factor=1.0):
    return Extra(work=(WORK + 0.15 * (rank == 3)) * factor - WORK)


def test_a_heavy_stage_loses_what_even_stages_would_save():
    uneven, even = (SimulatedJob(micro_batches=16) for _ in range(2))
    verdict = uneven.run(60, heavy_last_stage)[-1]
    even.run(60, lambda step, rank: Extra(work=0.15 / 4))
    assert said(verdict) == ("slow", "stage", (3,))
    assert verdict.lost_ratio == pytest.approx(1 - uneven.step / even.step, abs=0.02)
    assert said(even.views[-1].verdict) == HEALTHY


def test_stages_that_all_slow_alike_are_nobodys_fault():
    job = SimulatedJob(micro_batches=16)
    job.run(30, heavy_last_stage)
    verdicts = job.run(90, lambda step, rank: heavy_last_stage(step, rank, 2.0))
    assert {verdict.state for verdict in verdicts} == {"slow"}
    assert said(verdicts[-1]) == ("slow", "slowdown", ())


def test_a_stage_that_becomes_slow_is_a_straggler_and_not_a_heavy_stage():
    job = SimulatedJob(micro_batches=16)
    job.run(30)
    assert changes(job.run(60, heavy_last_stage)) == [HEALTHY, ("straggler", "compute", (3,))]
    assert job.views[-1].losses[0].cause == "compute"


@pytest.mark.parametrize("work", [0.0, 0.3, 2.0])
@pytest.mark.parametrize("stride", [1, 32])
def test_a_steady_straggler_is_named_within_five_seconds_or_ten_steps(stride, work):
    job = SimulatedJob(stride=stride)
    job.run(max(20, 30 * work), lambda step, rank: Extra(work=work))
    began, first = job.now, job.step
    late = 0.4 * (WORK + work)
    while job.views[-1].verdict.state != "straggler" and job.step < first + 99:
        job.run(0.01, lambda step, rank: Extra(work=work + late * (rank == 1)))
    assert job.now - began <= 5 or job.step - first <= 10


def test_losses_never_fall_and_carry_on_from_an_earlier_account():
    job = SimulatedJob()
    job.run(2)
    job.watch.carry_on_losses([Loss("gc", (2,), 100.0, 0.5)])
    job.run(60, lambda step, rank: Extra(work=drawn(step, rank) * (step % 100 < 50), gc=0.01))
    seen = {}
    for view in job.views:
        now = {loss.cause: loss.seconds for loss in view.losses}
        assert all(now[cause] >= seconds for cause, seconds in seen.items())
        seen = now
    assert (view.losses[0].cause, view.losses[0].ranks) == ("gc", (2,))
    assert view.losses[0].ratio == pytest.approx(101 / 260, abs=0.01)


def test_no_verdict_rests_on_old_steps():
    job = SimulatedJob()
    assert job.run(30, lambda step, rank: Extra(loader=0.8))[-1].state == "slow"
    job.now += 200
    assert job.sample().verdict.state != "slow"
