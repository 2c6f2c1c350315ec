"""Jobs that a scheduler or a person suspended or ended."""

import pytest
from msgspec.structs import replace

from gpuvitals.jobs.verdicts.judge import judge
from gpuvitals.jobs.verdicts.model import Verdict
from gpuvitals.jobs.verdicts.state import Frame, RankState
from tests.support.rank_states import group, said, stalled

ALL = (0, 1, 2, 3)
HEALTHY = Verdict("healthy", "no rank is late", lost_ratio=0.0)
CANCELLED = ("cancelled", (), None)
LOADING = (Frame("train.py", 41, "load"),)


def running(rank, **fields):
    """Ranks 0 and 1 are on one node, and 2 and 3 on another."""
    return RankState(rank, node="ab"[rank // 2], **{"steps": 50, **fields})


def ended(rank, ago, error="", life="killed", told=None, **fields):
    """`told` is how long ago the probe noted SIGTERM."""
    ages = dict.fromkeys(("ended_seconds", "idle_seconds", "heartbeat_seconds"), ago)
    signal = {"end_signal": "SIGTERM", "end_signal_seconds": told} if told else {}
    return running(rank, life=life, error=error, **{**ages, **signal, **fields})


def terminated(*ranks, ago=5.0):
    return [ended(rank, ago - 0.05, "SIGTERM", told=ago) for rank in ranks]


def raised(rank, ago, error="RuntimeError", **fields):
    return ended(rank, ago, error, "crashed", **fields)


ENDED_FROM_OUTSIDE = {
    "every rank dies of SIGTERM": terminated(*ALL),
    "only the exit status says so": [ended(n, 5 + n / 20, "SIGTERM") for n in ALL],
    "Ctrl-C": [raised(n, 5, "KeyboardInterrupt") for n in ALL],
    "ranks save and exit cleanly": [ended(n, 5, life="finished", told=25) for n in ALL],
    "ranks exit with an error": [raised(n, 5, "", told=6) for n in ALL],
    "ranks hold out until SIGKILL": [ended(n, 5, "SIGKILL", told=35) for n in ALL],
    "saving fails": [raised(0, 9, "OSError", told=10), *terminated(1, 2, 3, ago=10)],
    "one pod is evicted": [*terminated(2, 3), raised(0, 4.99), raised(1, 4.98)],
    "one pod of two on a node": [
        replace(rank, pod=f"train-{rank.rank}")
        for rank in (*terminated(1), *(raised(n, 4.9) for n in (0, 2, 3)))
    ],
    "its report is late": [*terminated(2, 3), raised(0, 5.05), raised(1, 5.04)],
    "its peers wait on NCCL": [*terminated(2, 3), running(0), running(1)],
    "and then abort": [*terminated(2, 3, ago=605), *(ended(n, 5, "SIGABRT") for n in (0, 1))],
    "SIGKILL on every node at once": [ended(n, 5 + n / 50, "SIGKILL") for n in ALL],
}
FAILED = {
    "an exception": ([raised(1, 5.3, "ValueError"), *terminated(0, 2, 3)], (1,)),
    "a segmentation fault": ([ended(2, 5.01, "SIGSEGV"), *terminated(0, 1, 3)], (2,)),
    "a death with no trace": ([ended(2, 5.1), *terminated(0, 1, 3)], None),
    "a signal on the way out": ([raised(1, 6, "ValueError", told=5), *terminated(0, 2, 3)], (1,)),
    "a signal long ago": (
        [raised(1, 6, "ValueError", told=4000), *(ended(n, 5, told=4000) for n in (0, 2, 3))],
        (1,),
    ),
    "a signal to one rank of a node": (
        [*terminated(1), *(raised(n, 4.9) for n in (0, 2, 3))],
        None,
    ),
    "a collective's error": ([raised(0, 6, "DistBackendError"), *terminated(1, 2, 3)], None),
    "an error on the same node": ([raised(0, 5.05), *terminated(1), running(2), running(3)], None),
    "SIGKILL on one node": (
        [ended(0, 5, "SIGKILL"), ended(1, 5, "SIGKILL"), running(2), running(3)],
        None,
    ),
    "no memory on any node": ([ended(n, 5, "SIGKILL", out_of_memory="host") for n in ALL], None),
    "no trace anywhere": ([ended(n, 5) for n in ALL], None),
}


@pytest.mark.parametrize("ranks", ENDED_FROM_OUTSIDE.values(), ids=ENDED_FROM_OUTSIDE)
@pytest.mark.parametrize("previous", [None, HEALTHY])
def test_a_job_that_was_signalled_before_anything_died_is_cancelled(ranks, previous):
    judgement = judge(ranks, 4, previous=previous)
    assert said(judgement) == CANCELLED
    assert judgement.verdict.ended_by.startswith("SIG")
    assert judge(ranks, 4, previous=judgement.verdict).verdict == judgement.verdict


@pytest.mark.parametrize(("ranks", "culprits"), FAILED.values(), ids=FAILED)
def test_a_death_that_came_first_is_a_failure_whoever_was_signalled_after(ranks, culprits):
    verdict = judge(ranks, 4, previous=HEALTHY).verdict
    assert (verdict.state, verdict.ended_by) == ("failed", "")
    assert culprits in (None, verdict.ranks)


def test_a_single_process_is_cancelled_by_sigterm_and_fails_by_sigkill():
    assert said(judge(terminated(0), 1)) == CANCELLED
    assert judge([ended(0, 5, "SIGKILL")], 1).verdict.state == "failed"


def test_a_rank_that_crashed_before_it_had_a_page_is_not_taken_for_a_cancel():
    ranks = [replace(rank, steps=0) for rank in terminated(0, 2, 3)]
    assert judge(ranks, 4).verdict.state == "failed"


def test_a_job_that_carries_on_after_a_signal_is_not_cancelled():
    told = {"end_signal": "SIGTERM", "end_signal_seconds": 3.0}
    ranks = [ended(0, 9, life="finished"), running(1, **told)]
    assert judge(ranks, 2).verdict.state not in ("cancelled", "failed")


def test_failed_does_not_show_while_the_news_of_a_cancel_is_on_its_way():
    def verdict(ago, error="RuntimeError"):
        ranks = [raised(0, ago, error), raised(1, ago, error), running(2), running(3)]
        return judge(ranks, 4, previous=HEALTHY).verdict

    assert verdict(1) == HEALTHY
    assert verdict(4).state == "failed"
    assert verdict(1, "ValueError").state == "failed"


def test_a_cancel_stands_when_the_evicted_node_has_left_and_yields_to_an_earlier_crash():
    first = judge([*terminated(0, 1), running(2), running(3)], 4, previous=HEALTHY).verdict
    verdict = first
    for _ in range(2):
        verdict = judge([raised(2, 4), raised(3, 4)], 4, previous=verdict).verdict
        assert verdict.summary == f"{first.summary} (partial view: ranks 0-1 missing)"
    late_news = [*terminated(0, 1), raised(2, 6, "ValueError")]
    assert said(judge(late_news, 4, previous=first))[:2] == ("failed", (2,))


def hang(**culprit):
    waiting = [stalled(n, group(ALL, 51, 50, pending=True)) for n in (0, 2, 3)]
    return [*waiting, stalled(1, group(ALL, 50, 50), stack=LOADING, **culprit)]


def then_terminated(ranks):
    signal = {"end_signal": "SIGTERM", "end_signal_seconds": 1.0}
    return [replace(rank, life="killed", ended_seconds=1.0, **signal) for rank in ranks]


@pytest.mark.parametrize(
    ("culprit", "cause"),
    [
        ({"phase": "dataloader"}, "dataloader"),
        ({"life": "stopped", "heartbeat_seconds": 60.0}, "stopped"),
    ],
)
def test_a_hung_job_that_is_cancelled_fails_with_the_hangs_diagnosis(culprit, cause):
    verdict = hung = judge(hang(**culprit), 4).verdict
    for _ in range(2):
        verdict = judge(then_terminated(hang(**culprit)), 4, previous=verdict).verdict
        assert (verdict.state, verdict.ranks, verdict.cause) == ("failed", (1,), cause)
        assert (verdict.location, verdict.advice) == (LOADING[0], hung.advice)
        assert verdict.summary == f"ended from outside by SIGTERM during a hang: {hung.summary}"


def test_an_exporter_that_came_after_the_end_finds_the_hang_and_claims_no_false_cause():
    assert said(judge(then_terminated(hang(phase="dataloader")), 4)) == (
        "failed",
        (1,),
        "dataloader",
    )
    silent = then_terminated(hang(heartbeat_seconds=60.0))
    assert said(judge(silent, 4)) == ("failed", (1,), "unknown")
    all_silent = [replace(rank, heartbeat_seconds=60.0) for rank in silent]
    assert said(judge(all_silent, 4)) == CANCELLED


@pytest.mark.parametrize(("idle", "state"), [(36.0, "cancelled"), (95.0, "failed")])
def test_a_hang_counts_only_if_it_came_before_the_signal(idle, state):
    ranks = [ended(n, 1, "SIGKILL", told=35, idle_seconds=idle) for n in ALL]
    assert judge(ranks, 4, previous=judge(hang(), 4).verdict).verdict.state == state


def test_a_straggling_job_that_is_cancelled_keeps_its_straggler():
    late = Verdict("straggler", "rank 1 is late", (1,), "dataloader", lost_ratio=0.4)
    verdict = judge(terminated(*ALL), 4, previous=late).verdict
    assert (verdict.state, verdict.ranks, verdict.cause) == ("cancelled", (1,), "dataloader")
    assert verdict.summary.endswith("until then, rank 1 is late")
    assert verdict.lost_ratio is None


def stopped(rank):
    return running(rank, life="stopped", idle_seconds=900.0, heartbeat_seconds=900.0)


def test_a_job_is_suspended_only_while_every_rank_is_stopped_or_just_resumed():
    verdict = judge([stopped(n) for n in ALL], 4).verdict
    assert (verdict.state, verdict.lost_ratio) == ("suspended", None)
    for since, state in ((1.0, "suspended"), (10.0, "hung")):
        resumed = [running(n, resumed_seconds=since, idle_seconds=since) for n in (0, 1)]
        assert judge([*resumed, stopped(2), stopped(3)], 4, previous=verdict).verdict.state == state


def test_a_suspended_job_that_is_killed_node_by_node_never_fails():
    verdict = judge([stopped(n) for n in ALL], 4).verdict
    half = [ended(0, 900), ended(1, 900), stopped(2), stopped(3)]
    for ranks in (half, half, [ended(n, 901) for n in ALL], [ended(n, 902) for n in ALL]):
        verdict = judge(ranks, 4, previous=verdict).verdict
        assert (verdict.state, verdict.ended_by) == ("cancelled", "SIGKILL")
