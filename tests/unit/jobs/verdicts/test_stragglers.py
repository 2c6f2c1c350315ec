import random
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from gpuvitals.jobs.verdicts.judge import judge
from gpuvitals.jobs.verdicts.pace import StepStatsTracker
from gpuvitals.jobs.verdicts.rules import Rules
from gpuvitals.jobs.verdicts.state import GroupStep, RankState, StepCost, StepRecord
from tests.support.rank_states import group, said, steady, stepping

ALL = (0, 1, 2, 3)
HEALTHY = ("healthy", (), None)


def data_parallel(*waits, **options):
    everyone = tuple(range(len(waits)))
    return [stepping(rank, {everyone: wait}, **options) for rank, wait in enumerate(waits)]


def test_the_rank_that_waits_least_is_named_in_one_line():
    ranks = data_parallel(0.05, 0.05, 0.05, 0.05)
    ranks[1] = stepping(1, {ALL: 0.002}, loader=0.048, node="node-b", gpu=1)
    verdict = judge(ranks, 4).verdict
    assert verdict.summary == (
        "rank 1 (node-b, GPU 1) is 48 ms late each step: waiting for its DataLoader"
    )
    assert verdict.lost_ratio == pytest.approx(0.24)
    assert "waiting for the DataLoader: 48 ms against 0.0 ms" in verdict.evidence


@given(st.lists(st.floats(0, 0.2), min_size=2, max_size=9))
def test_lateness_is_the_median_wait_of_the_others_minus_a_ranks_own(waits):
    lateness = judge(data_parallel(*waits), len(waits)).lateness
    for rank, own in enumerate(waits):
        others = statistics.median(waits[:rank] + waits[rank + 1 :])
        assert lateness[rank] == pytest.approx(max(others - own, 0))


@pytest.mark.parametrize(("every", "cause"), [(1, "allocator"), (2, "allocator"), (6, "compute")])
def test_a_pause_explains_the_median_steps_lateness_if_it_is_in_half_of_the_steps(every, cause):
    def costs(pause):
        pauses = (pause * (n % every == 1 % every) for n in range(13))
        return tuple(StepCost(n, 200_000, 0, 0, 0, each, 0, 0, 0) for n, each in enumerate(pauses))

    ranks = [replace(rank, costs=costs(0)) for rank in data_parallel(0.05, 0.002, 0.05, 0.05)]
    ranks[1] = replace(ranks[1], costs=costs(48_000))
    assert said(judge(ranks, 4)) == ("straggler", (1,), cause)


def test_a_whole_slow_node_is_named():
    assert said(judge(data_parallel(0.06, 0.06, 0.002, 0.001), 4)) == (
        *("straggler", (3, 2), "compute"),
    )


def test_a_rank_that_is_late_only_on_some_steps_is_not_named():
    assert said(judge(data_parallel(0.05, 0.05, 0.01, 0.05, swing=0.03), 4)) == HEALTHY


def test_a_loader_that_is_slow_everywhere_names_nobody():
    assert said(judge(data_parallel(0.002, 0.002, loader=0.15), 2)) == HEALTHY


def test_a_named_rank_stays_named_just_below_the_threshold():
    named = judge(data_parallel(0.03, 0.0), 2).verdict
    borderline = data_parallel(0.018, 0.0)
    assert said(judge(borderline, 2)) == HEALTHY
    assert said(judge(borderline, 2, previous=named)) == ("straggler", (1,), "compute")


def test_a_rank_held_up_by_its_tensor_parallel_peer_is_not_blamed():
    ranks = [
        stepping(0, {(0, 1): 0.05, (0, 2): 0.002}),
        stepping(1, {(0, 1): 0.002, (1, 3): 0.002}),
        stepping(2, {(2, 3): 0.002, (0, 2): 0.05}),
        stepping(3, {(2, 3): 0.002, (1, 3): 0.05}),
    ]
    judgement = judge(ranks, 4)
    assert said(judgement) == ("straggler", (1,), "compute")
    assert judgement.lateness[0] == pytest.approx(0)


def pipeline(first_stage_waits, work_grown=(0, 0, 0, 0)):
    """Two stages, twice over. The first is heavier by design, and so waits less for the loss."""
    twins = [(0, 1), (0, 1), (2, 3), (2, 3)]
    waits = [*((wait, 0.002) for wait in first_stage_waits), (0.002, 0.08), (0.002, 0.08)]
    return [
        stepping(n, {twins[n]: twin, ALL: loss}, sends=0.016, work_grown=work_grown[n])
        for n, (twin, loss) in enumerate(waits)
    ]


def test_a_pipeline_stage_that_is_heavier_by_design_is_no_straggler():
    assert said(judge(pipeline([0.002, 0.002]), 4)) == HEALTHY


def test_a_pipeline_rank_that_is_later_than_its_twin_is_named():
    assert said(judge(pipeline([0.05, 0.002]), 4)) == ("straggler", (1,), "compute")


def test_a_pipeline_stage_that_has_slowed_down_is_named():
    ranks = pipeline([0.002, 0.002], work_grown=(0.08, 0.08, 0, 0))
    assert said(judge(ranks, 4)) == ("straggler", (0, 1), "compute")


def test_a_stage_that_has_slowed_only_into_its_idle_time_is_not_named():
    ranks = pipeline([0.002, 0.002], work_grown=(0.08, 0.08, 0, 0))
    ranks = [replace(rank, pace=replace(rank.pace, step_grown=0.0)) for rank in ranks]
    assert said(judge(ranks, 4)) == HEALTHY


def test_a_pipeline_whose_stages_have_all_slowed_alike_names_nobody():
    assert said(judge(pipeline([0.002, 0.002], work_grown=(0.08,) * 4), 4)) == HEALTHY


def test_a_partial_view_is_never_called_healthy_but_can_name_a_straggler():
    verdict = judge(data_parallel(0.002, 0.002, 0.002, 0.002)[:2], 4).verdict
    assert verdict.state == "unknown"
    assert verdict.summary.endswith("(partial view: ranks 2-3 missing)")
    assert said(judge(data_parallel(0.05, 0.002, 0.05, 0.05)[:3], 4))[:2] == ("straggler", (1,))


def slowed(rank):
    (pace,) = rank.pace.groups
    return replace(rank, pace=replace(rank.pace, groups=(replace(pace, usual_wait=0.002),)))


def test_long_waits_are_not_the_network_when_the_rest_of_the_step_slowed_too():
    ranks = [slowed(rank) for rank in data_parallel(0.08, 0.08, work_grown=0.06)]
    assert said(judge(ranks, 2)) == HEALTHY


def test_long_waits_are_not_the_network_while_a_member_is_out_of_sight():
    ranks = [slowed(rank) for rank in data_parallel(0.08, 0.08, 0.08, 0.08)]
    assert said(judge(ranks, 4)) == ("straggler", (), "network")
    assert said(judge(ranks[:3], 4)) == ("unknown", (), None)


def test_ranks_that_take_turns_at_being_late_are_not_the_network():
    everyone = tuple(range(8))
    trackers = [StepStatsTracker(Rules()) for _ in everyone]
    for number in range(1, 80):
        delay = 0.1 * (number > 30)
        ranks = []
        for rank, tracker in enumerate(trackers):
            wait = 0.002 + delay * (rank != number % 8)
            record = StepRecord(number, 0.2 + delay, 0.0, wait, {"8x1": GroupStep(wait, 1)})
            pace = tracker.update(number * 0.3, [record])
            ranks.append(RankState(rank, steps=number, groups=(group(everyone, 0, 0),), pace=pace))
        assert judge(ranks, 8).verdict.cause is None


def test_with_few_steps_a_job_is_starting_and_with_none_timed_it_is_unknown():
    assert said(judge([RankState(0, steps=5), RankState(1, steps=5)], 2))[0] == "starting"
    assert said(judge([RankState(0, steps=50), RankState(1, steps=50)], 2))[0] == "unknown"


class Steps:
    def __init__(self):
        self.tracker, self.number, self.now = StepStatsTracker(Rules()), 0, 0.0

    def run(self, count, seconds=0.25, wait=0.01, payload=1000):
        for _ in range(count):
            self.number += 1
            self.now += seconds
            record = StepRecord(self.number, seconds, 0.0, wait, {"0": GroupStep(wait, payload)})
            pace = self.tracker.update(self.now, [record])
        return pace


def uneven_job(late_by, steps=900):
    """The verdicts on four ranks whose batches vary by 30%, of which rank 2 is late."""
    draw, trackers = random.Random(1), [StepStatsTracker(Rules()) for _ in ALL]
    verdict = None
    for number in range(1, steps):
        work = [0.25 * (draw.uniform(0.7, 1.3) + late_by * (rank == 2)) for rank in ALL]
        ranks = []
        for rank, tracker in enumerate(trackers):
            wait = max(work) - work[rank]
            record = StepRecord(number, max(work), 0.0, wait, {"4x1": GroupStep(wait, 1)})
            pace = tracker.update(number * 0.3, [record])
            ranks.append(RankState(rank, steps=number, groups=(group(ALL, 0, 0),), pace=pace))
        verdict = judge(ranks, 4, previous=verdict).verdict
        yield verdict


def test_uneven_batches_name_nobody():
    assert {verdict.state for verdict in uneven_job(late_by=0)} == {"starting", "healthy"}


def test_a_rank_that_uneven_batches_hide_is_named_from_the_long_window():
    verdicts = list(uneven_job(late_by=0.25))
    assert {verdict.ranks for verdict in verdicts} == {(), (2,)}
    assert statistics.mean(verdict.ranks == (2,) for verdict in verdicts[300:]) > 0.9


def test_warm_up_steps_stay_out_of_the_pace():
    steps = Steps()
    assert steps.run(3, seconds=20, wait=19) is None
    assert steps.run(7) is None
    assert steps.run(1).wait.high == 0.01


def test_one_long_step_neither_moves_the_pace_nor_empties_the_window():
    steps = Steps()
    steps.run(40)
    pace = steps.run(1, seconds=30, wait=29)
    assert pace.wait.high == 0.01
    assert pace.steps >= 12


def test_the_usual_wait_is_kept_until_the_payload_changes():
    steps = Steps()
    steps.run(40)
    assert steps.run(40, wait=0.1).groups[0].usual_wait == 0.01
    assert steps.run(40, wait=0.2, payload=4000).groups[0].usual_wait > 0.1


def test_the_pace_expires_when_steps_stop():
    steps = Steps()
    steps.run(40)
    assert steps.tracker.update(steps.now + 30, []) is not None
    assert steps.tracker.update(steps.now + 61, []) is None


@pytest.mark.parametrize(("work_grown", "cause"), [(0.001, "network"), (0.05, None)])
def test_a_pipeline_whose_step_grows_with_no_more_work_has_a_slow_network(work_grown, cause):
    def stage(rank):
        state = stepping(rank, {}, step=0.5, sends=0.3, work_grown=work_grown)
        return replace(state, pace=replace(state.pace, step_grown=0.1))

    assert said(judge([stage(0), stage(1)], 2))[1:] == ((), cause)


def after_burst(rank, waits):
    state = stepping(rank, {(0, 1): statistics.median(waits)}, step=0.5)
    return replace(state, pace=replace(state.pace, steps=8, waits=tuple(enumerate(waits))))


def test_two_disturbed_steps_in_a_burst_do_not_hide_a_straggler():
    early = [0.14] * 5 + [0.7, 0.4] + [0.14] * 5
    assert said(judge([after_burst(0, early), after_burst(1, [0.025] * 12)], 2))[1] == (1,)


def test_a_burst_that_is_late_on_every_step_names_the_rank_however_many_are_later_still():
    gaps = (0.127, 0.132, 0.134, 0.126, 0.237, 0.201, 0.282, 0.141, 0.127, 0.227, 0.126, 0.134)
    early = [0.025 + gap for gap in gaps]
    assert said(judge([after_burst(0, early), after_burst(1, [0.025] * 12)], 2))[1] == (1,)


def uneven_pipeline(seed, steps, slower_from):
    """The ranks named after each step. Stage 1 is heavier by design, and batches vary by 20%."""
    draw, sending = random.Random(seed), group((0, 1), 0, 0, transfers=100)
    trackers = [StepStatsTracker(Rules()) for _ in range(2)]
    for number in range(1, steps):
        works = [0.26 * draw.uniform(0.8, 1.2), 0.5 * draw.uniform(0.8, 1.2)]
        works[1] += 0.3 * (number >= slower_from)
        step, ranks = works[1] + 0.1, []
        for rank, tracker in enumerate(trackers):
            record = StepRecord(number, step, 0.0, step - works[rank], {})
            pace = tracker.update(0.6 * number, [record])
            ranks.append(RankState(rank, steps=number, groups=(sending,), pace=pace))
        yield judge(ranks, 2).verdict.ranks


@pytest.mark.parametrize("seed", range(3))
def test_uneven_batches_never_pass_for_a_stage_that_has_slowed(seed):
    named = list(uneven_pipeline(seed, steps=1020, slower_from=1000))
    assert not any(named[:999])
    assert named[-1] == (1,)


def test_a_rank_of_a_heavy_stage_is_not_named_for_an_unlucky_run_of_batches():
    def member(rank, wait):
        state = stepping(rank, {(0, 1, 2, 3) if rank < 4 else (4, 5, 6, 7): 0.0})
        waits = tuple(
            (n, wait + (0.05 if (n + rank) % 2 else -0.05) * (rank > 3)) for n in range(8)
        )
        pipeline = group((rank % 4, rank % 4 + 4), 0, 0, transfers=100)
        pace = replace(state.pace, steps=8, step_seconds=1.0, wait=steady(wait), waits=waits)
        return replace(state, groups=(*state.groups, pipeline), pace=replace(pace, step_grown=0.0))

    ranks = [member(rank, 0.9 if rank < 4 else 0.19 if rank == 5 else 0.3) for rank in range(8)]
    assert said(judge(ranks, 8)) == HEALTHY
