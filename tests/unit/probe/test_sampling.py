"""Which steps are timed. The jobs here are arithmetic; benchmarks.probe_overhead has real ones."""

import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuvitals.probe.collectives import sampling

MILLISECOND, MICROSECOND = 1_000_000, 1000
SEEN_SHARE = 0.7


def chosen(first, end, stride):
    return [step for step in range(first, end) if sampling.is_chosen(step, stride)]


def timed_steps(
    collectives, milliseconds, steps=1024, price_each=50, price_fixed=500, hidden=False
):
    """`collectives` and `milliseconds` are numbers, or functions of the step.

    A cost that is `hidden` behind the GPU's work does not lengthen the step. The probe sees only a
    part of any cost.
    """
    rule, timed = sampling.Sampling(), [1]
    issued = now = spent = 0
    for ended in range(1, steps):
        count = collectives(ended) if callable(collectives) else collectives
        length = milliseconds(ended) if callable(milliseconds) else milliseconds
        cost = (price_fixed + price_each * count) * MICROSECOND if timed[-1] == ended else 0
        now += round(length * MILLISECOND) + (0 if hidden else cost)
        issued, spent = issued + count, spent + round(cost * SEEN_SHARE)
        if rule.times(ended + 1, issued, now, spent):
            timed.append(ended + 1)
    return timed


@given(st.integers(0, 2000), st.integers(50, 5000), st.integers(10, 100), st.integers(0, 9))
def test_timing_costs_under_a_quarter_percent_even_if_steps_keep_changing(count, ms, price, seed):
    draw = random.Random(seed)
    lengths = [ms * draw.choice((1, 1.5)) for _ in range(200)]
    steps = 4096
    timed = timed_steps(count, lambda step: lengths[step // 24], steps, price)
    after_opening = sum(step > 64 for step in timed)
    # A run may be shorter than the period of its bursts.
    one_off = sampling.BURSTS * sampling.BURST_STEPS
    cost = (after_opening - one_off) * (500 + price * count) * MICROSECOND
    assert cost < 0.0025 * sum(lengths[step // 24] for step in range(steps)) * MILLISECOND


def test_the_stride_follows_what_timing_costs_this_rank():
    cheap, dear = (timed_steps(100, 1000, price_each=price) for price in (15, 120))
    assert [sum(512 <= step < 1024 for step in timed) for timed in (cheap, dear)] == [256, 32]
    assert set(dear) <= set(cheap)


def test_long_steps_and_short_runs_are_all_timed():
    assert len(timed_steps(10, 1000)) == 1024
    assert timed_steps(2, 50, 100) == [*range(1, 65), *chosen(65, 101, 32)]


@pytest.mark.parametrize("period", [2, 4, 5, 8, 10, 16, 100])
def test_no_periodic_fault_falls_between_the_timed_steps(period):
    timed = chosen(0, 1600 * period, 16)
    assert [step // 16 for step in timed] == list(range(100 * period))
    hits = Counter(step % period for step in timed)
    assert all(65 < hits[phase] < 135 for phase in range(period))


def test_a_rank_that_is_late_now_and_then_gets_bursts_and_leaves_some_for_later():
    timed = timed_steps(500, lambda step: 600 if step >= 700 else 250 + 400 * (step % 5 == 0), 750)
    assert sum(12 < step < 200 and step % 5 == 0 for step in timed) >= 8
    assert sum(700 <= step < 724 for step in timed) >= 12


def test_the_stride_follows_the_number_of_collectives_before_another_step_is_timed():
    timed = timed_steps(lambda step: 500 if step <= 80 else 1, 625, 96)
    assert timed == [*range(1, 13), *chosen(13, 85, 64), *range(85, 97)]


@pytest.mark.parametrize(("count", "lost"), [(1, 36), (1, 5000), (500, 100_000)])
def test_a_destroyed_group_that_takes_its_count_along_gets_no_more_steps_timed(count, lost):
    timed = timed_steps(lambda step: count - lost * (step == 202), 250)
    assert timed == timed_steps(count, 250)


@pytest.mark.parametrize("onset", [130, 131, 132, 133])
def test_a_change_of_pace_and_its_end_each_start_a_burst(onset):
    timed = timed_steps(500, lambda step: 300 if onset <= step < 400 else 250, 500)
    for change in (onset, 400):
        assert sum(change <= step < change + 24 for step in timed) >= 12
    assert set(range(onset + 2, onset + 14)) <= set(timed)
    assert sum(step > 40 for step in timed) < 2 * 12 + 6


@pytest.mark.parametrize(("milliseconds", "bursts"), [(120, False), (400, True)])
def test_two_slow_steps_start_a_burst_only_if_they_are_long(milliseconds, bursts):
    timed = timed_steps(500, lambda step: milliseconds * (1.3 if step in (131, 132) else 1), 160)
    assert (set(range(133, 145)) <= set(timed)) == bursts


@pytest.mark.parametrize("onset", range(60, 76))
def test_slow_steps_start_a_burst_at_once_as_the_opening_steps_end(onset):
    timed = timed_steps(2, lambda step: 380 if step >= onset else 190, 120, price_fixed=2000)
    assert sum(onset <= step < onset + 12 for step in timed) >= 9
    assert len(timed) < 100


@pytest.mark.parametrize("hidden", [False, True])
@pytest.mark.parametrize("onset", [22, 90])
def test_the_cost_of_timing_masks_no_change_and_starts_one_burst_at_most(hidden, onset):
    """The end of the opening steps is a change of pace, if timing them made them longer."""
    timed = timed_steps(
        500, lambda step: 300 if step >= onset else 250, 200, price_each=140, hidden=hidden
    )
    after_opening = [step for step in timed if step > 12]
    assert len(after_opening) == (12 if hidden else 24)
    assert all(onset <= step < onset + 32 for step in after_opening[-12:])


def test_a_passing_disturbance_leaves_a_burst_for_a_later_fault():
    timed = timed_steps(500, lambda step: 300 if 60 <= step < 120 or step >= 200 else 250, 300)
    assert sum(200 <= step < 224 for step in timed) >= 12


def test_neither_a_checkpoint_nor_uneven_steps_start_a_burst():
    draw = random.Random(0)

    def length(step):
        return 30_000 if step == 200 else 250 * draw.uniform(0.9, 1.1)

    assert set(timed_steps(500, length)) <= {*range(13), *chosen(13, 1025, 64)}


@given(st.integers(0, 50))
def test_ranks_that_pay_different_prices_burst_together_however_noisy_the_job(seed):
    draw = random.Random(seed)
    lengths = [draw.choice((280, 280, 350, 600)) * MILLISECOND for _ in range(120)]

    def timed(price):
        rule, steps, spent = sampling.Sampling(), {1}, 0
        for ended in range(1, 120):
            spent += price * MILLISECOND * (ended in steps)
            if rule.times(ended + 1, 500 * ended, sum(lengths[:ended]), spent):
                steps.add(ended + 1)
        return steps

    assert timed(60) ^ timed(110) <= set(chosen(1, 121, 128))
