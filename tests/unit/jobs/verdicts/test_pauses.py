"""What ordinary jobs do for minutes on end, and the hangs that look like it."""

import pytest

from gpuvitals.jobs.peers.model import LocalJob
from gpuvitals.jobs.peers.watch import JobWatch
from gpuvitals.jobs.verdicts.judge import judge
from gpuvitals.jobs.verdicts.rules import DEFAULT_RULES
from gpuvitals.jobs.verdicts.state import Frame, StepRecord
from tests.support.rank_states import group, said, stalled
from tests.support.simulated_cluster import SETTINGS, Wire

INSIDE, ABSENT = group((0, 1), 10, 9), group((0, 1), 9, 9)


def calling(function):
    return (Frame("/a/train.py", 7, function),)


SAVING = (Frame("/env/site-packages/torch/serialization.py", 1, "save"),)


def rank_0_away(idle, function="work", **fields):
    own = stalled(0, ABSENT, idle=idle, stack=calling(function), **fields)
    return judge([own, stalled(1, INSIDE, idle=idle)], 2).verdict


@pytest.mark.parametrize("function", ["generate", "evaluate", "save_checkpoint"])
def test_the_name_of_a_function_is_no_excuse(function):
    assert rank_0_away(30, function).state == "hung"


@pytest.mark.parametrize("kind", ["forward", "io"])
def test_work_that_surely_goes_on_is_never_a_hang(kind):
    verdict = rank_0_away(7200, "estimate_loss", work_ages={kind: 1})
    assert verdict.state == "healthy"
    assert verdict.summary.endswith(" in estimate_loss (train.py:7)")


@pytest.mark.parametrize("kind", ["cpu", "helpers"])
def test_a_busy_cpu_may_be_an_endless_loop_and_gets_ten_more_minutes(kind):
    assert rank_0_away(620, work_ages={kind: 1}).state == "healthy"
    verdict = rank_0_away(640, work_ages={kind: 1})
    assert (verdict.state, verdict.ranks) == ("hung", (0,))
    assert "rank 0 still " in verdict.summary


@pytest.mark.parametrize("kind", ["forward", "io", "cpu", "helpers"])
def test_the_threshold_counts_from_the_last_work(kind):
    assert rank_0_away(100, work_ages={kind: 29}).state == "unknown"
    assert "is stuck in work" in rank_0_away(100, work_ages={kind: 30}).summary


def test_work_is_no_excuse_on_a_failed_gpu():
    assert rank_0_away(30, work_ages={"forward": 1}, gpu_fault="XID 79").cause == "gpu"


@pytest.mark.parametrize("fields", [{"stack": SAVING}, {"work_ages": {"io": 1, "cpu": 1}}])
def test_a_rank_that_waits_in_a_collective_is_no_excuse_for_one_that_stays_away(fields):
    ranks = [stalled(0, INSIDE, **fields), stalled(1, ABSENT)]
    assert said(judge(ranks, 2)) == ("hung", (1,), "compute")


def test_a_checkpoint_that_all_ranks_gather_gets_more_time():
    assert said(judge([stalled(n, INSIDE, stack=SAVING) for n in range(2)], 2))[0] == "healthy"


def test_a_timeout_during_a_peers_work_says_that_it_still_worked():
    death = {"life": "crashed", "error": "DistBackendError", "ended_seconds": 1}
    working = stalled(0, ABSENT, idle=601, work_ages={"forward": 1})
    verdict = judge([working, stalled(1, INSIDE, idle=601, **death)], 2).verdict
    assert verdict.summary.endswith("rank 0 still runs forward passes")
    assert "raise the process group's timeout" in verdict.advice


def test_the_last_rank_may_upload_its_model_after_the_others_have_finished():
    def verdict(idle):
        done = stalled(1, ABSENT, life="finished", ended_seconds=idle)
        return judge([stalled(0, ABSENT, idle=idle, stack=calling("upload")), done], 2).verdict

    assert verdict(120).state == "healthy"
    assert verdict(120).summary.endswith("rank 0 goes on in upload (train.py:7)")
    assert verdict(640).state == "hung"


def test_waiting_for_ranks_that_were_never_in_sight_is_not_soon_a_hang():
    verdict = judge([stalled(1, INSIDE)], 2).verdict
    assert verdict.state == "unknown"
    assert "every rank in sight waits" in verdict.summary
    assert said(judge([stalled(1, INSIDE, idle=640)], 2))[0] == "hung"
    assert said(judge([stalled(1, INSIDE)], 2, vanished={0}))[0] == "hung"


def test_ranks_that_never_stepped_are_hung_only_if_one_waits():
    idle = [stalled(n, ABSENT, steps=0, idle=9999) for n in range(2)]
    assert said(judge(idle, 2))[0] == "starting"
    assert said(judge([idle[0], stalled(1, INSIDE, steps=0, idle=9999)], 2))[:2] == ("hung", (0,))


@pytest.mark.parametrize("size", [1, 2])
def test_a_loader_that_never_gives_its_first_batch_is_a_hang(size):
    ranks = [stalled(n, steps=0, idle=300, phase="dataloader") for n in range(size)]
    state, _, cause = said(judge(ranks, size))
    assert (state, cause) == ("hung", "dataloader")


def states_after(samples, timed=()):
    """Each sample has the idle seconds of rank 0, for which rank 1 waits, and of rank 1."""
    watch, states = None, []
    for now, (own, waiting) in enumerate(samples):
        ranks = (stalled(0, ABSENT, idle=own), stalled(1, INSIDE, idle=waiting))
        job = LocalJob("job", 2, ranks, {0: timed, 1: timed})
        watch = watch or JobWatch(job, SETTINGS, DEFAULT_RULES, Wire)
        states.append(watch.update(job, now).verdict.state)
    return states


def test_a_pause_that_the_job_came_out_of_raises_the_threshold_though_it_was_not_timed():
    states = states_after([(50, 50), (0, 0), (99, 99), (100, 100)])
    assert [state == "hung" for state in states] == [True, False, False, True]


def test_a_long_evaluation_with_progress_does_not_hide_a_later_hang():
    long_step = [StepRecord(50, 900.0, 0.0, 0.0)]
    assert states_after([(0.1, 900), (0, 0), (30, 30)], long_step)[-1] == "hung"


def test_a_timeout_names_the_absent_rank_though_its_peer_once_waited_even_longer():
    death = {"life": "crashed", "error": "DistBackendError", "ended_seconds": 1}
    timed_out = stalled(1, INSIDE, idle=601, longest_pause_seconds=500, **death)
    assert said(judge([stalled(0, ABSENT, idle=601), timed_out], 2)) == ("failed", (0,), "compute")
