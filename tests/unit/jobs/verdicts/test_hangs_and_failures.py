import os
import signal
import subprocess
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from gpuvitals.devices.health.model import Health, HealthReason, Xid
from gpuvitals.devices.model import Device
from gpuvitals.jobs.peers.exits import RankExitMonitor
from gpuvitals.jobs.peers.gpus import with_gpu_health
from gpuvitals.jobs.verdicts.judge import judge
from gpuvitals.jobs.verdicts.rules import Rules
from gpuvitals.jobs.verdicts.state import LIVES, Frame, RankState
from gpuvitals.jobs.verdicts.wait_graph import WaitGraph
from tests.support.rank_states import group, said, stalled, stepping
from tests.support.waiting import eventually

ALL = (0, 1, 2)
INSIDE, ABSENT = group(ALL, 10, 9, last_op="all_reduce"), group(ALL, 9, 9)
SAVING = (Frame("/env/site-packages/torch/serialization.py", 1, "save"),)


def test_a_host_that_a_full_launch_queue_blocks_with_the_gil_is_not_blamed_with_the_culprit():
    ranks = [
        stalled(0, group((0, 1), 156, 120), group((0, 2), 310, 240)),
        stalled(1, group((0, 1), 150, 119), heartbeat_seconds=60),
        stalled(2, group((0, 2), 240, 240)),
    ]
    assert said(judge(ranks, 3)) == ("hung", (2,), "compute")
    ranks[1] = stalled(1, group((0, 1), 120, 120), heartbeat_seconds=60)
    assert said(judge(ranks, 3)) == ("hung", (1, 2), "compute")


def rank_1_absent(idle=60.0, **fields):
    return [
        stalled(0, INSIDE, idle=idle),
        stalled(1, ABSENT, idle=idle, **fields),
        stalled(2, INSIDE, idle=idle),
    ]


@pytest.mark.parametrize(
    ("fields", "cause", "words"),
    [
        ({"life": "stopped"}, "stopped", "is stopped"),
        ({"phase": "dataloader"}, "dataloader", "waiting for its DataLoader"),
        ({"heartbeat_seconds": 60}, "compute", "holds the GIL"),
        ({"gpu_fault": "XID 79"}, "gpu", "its GPU reports XID 79"),
        ({"steps": 51}, "mismatch", "has skipped a collective"),
        (
            {
                "stack": (
                    Frame("/usr/lib/python3/queue.py", 9, "get"),
                    Frame("/a/train.py", 41, "f"),
                )
            },
            "compute",
            "no progress for 60 s: rank 1 is stuck in f (train.py:41)",
        ),
    ],
)
def test_the_rank_with_the_lowest_number_is_named_with_the_reason(fields, cause, words):
    judgement = judge(rank_1_absent(**fields), 3)
    assert said(judgement) == ("hung", (1,), cause)
    assert words in judgement.verdict.summary
    assert judgement.verdict.evidence[0] == "ranks 0, 2 reached all_reduce #10 of group 3x1"


def test_ranks_that_all_entered_with_different_sizes_are_not_blamed():
    ranks = [stalled(n, replace(INSIDE, last_bytes=size)) for n, size in enumerate((16, 32, 16))]
    judgement = judge(ranks, 3)
    assert said(judgement) == ("hung", (), "mismatch")
    assert "rank 1 called all_reduce of 32 bytes" in judgement.verdict.summary


def test_an_all_to_all_may_differ_in_size():
    ranks = [stalled(n, replace(INSIDE, last_op="all_to_all", last_bytes=n)) for n in ALL]
    assert said(judge(ranks, 3)) == ("hung", (), "unknown")


def test_a_rank_that_never_used_the_group_is_absent_from_its_first_collective():
    first = group(ALL, 1, 0)
    judgement = judge([stalled(0, first), stalled(1, first), stalled(2)], 3)
    assert said(judgement) == ("hung", (2,), "compute")
    assert "issued 0" in judgement.verdict.evidence[1]


def test_groups_that_claim_every_rank_cost_linear_work():
    def claims(n):
        return [replace(group((0, 1), 1, 0), name=f"{n}-{k}", size=2**62) for k in range(32)]

    graph = WaitGraph([stalled(n, *claims(n)) for n in range(64)])
    assert sum(map(len, graph.groups.values())) <= 64 * (32 + 16)


def test_groups_entered_in_opposite_orders_are_a_mismatch():
    def groups(*numbers):
        return [
            replace(group((0, 1), n, 5), name=name) for name, n in zip("ab", numbers, strict=True)
        ]

    assert said(judge([stalled(0, *groups(6, 5)), stalled(1, *groups(5, 6))], 2)) == (
        *("hung", (), "mismatch"),
    )


@pytest.mark.parametrize(
    ("step", "longest", "steps", "limit"),
    [(0.2, 0.2, 100, 30), (20, 20, 100, 200), (0.2, 90, 100, 180), (0.2, 0.2, 2, 300)],
    ids=["floor", "ten steps", "twice the longest", "starting"],
)
def test_the_threshold_follows_the_job(step, longest, steps, limit):
    def state(idle):
        rank = stepping(0, {}, step=step, longest_pause_seconds=longest, idle_seconds=idle)
        return judge([replace(rank, steps=steps)], 1).verdict.state

    assert state(limit - 0.1) != "hung"
    assert state(limit) == "hung"


def test_a_chosen_threshold_replaces_it():
    assert said(judge(rank_1_absent(idle=3), 3, Rules(hang_after=2)))[0] == "hung"


def test_peers_may_wait_for_a_rank_that_evaluates():
    ranks = [
        stalled(0, ABSENT, idle=0.1),
        stalled(1, INSIDE, idle=900),
        stalled(2, INSIDE, idle=900),
    ]
    assert said(judge(ranks, 3))[0] != "hung"


@pytest.mark.parametrize(
    "stack", [SAVING, (Frame("/env/torch/_dynamo/convert_frame.py", 1, "_compile"),)]
)
def test_saving_and_compiling_get_ten_more_minutes(stack):
    assert said(judge(rank_1_absent(idle=620, stack=stack), 3))[0] == "healthy"
    assert said(judge(rank_1_absent(idle=640, stack=stack), 3)) == ("hung", (1,), "compute")


def test_running_compiled_code_or_being_stopped_while_saving_is_no_excuse():
    compiled = (Frame("/env/torch/_dynamo/eval_frame.py", 1, "compile_wrapper"),)
    assert said(judge(rank_1_absent(stack=compiled), 3))[0] == "hung"
    assert said(judge(rank_1_absent(stack=SAVING, life="stopped"), 3))[0] == "hung"


def ended(rank, life, ago, error="", where=ABSENT, **fields):
    return stalled(rank, where, idle=ago + 0.1, life=life, ended_seconds=ago, error=error, **fields)


def killed(rank, ago, error=""):
    return ended(rank, "killed", ago, error, ended_precisely=True)


def victim(rank, ago):
    return ended(rank, "crashed", ago, "RuntimeError", INSIDE)


@pytest.mark.parametrize(
    ("ranks", "culprits", "cause"),
    [
        ([victim(0, 5), killed(1, 3, "SIGKILL"), victim(2, 5)], (1,), "exited"),
        ([killed(0, 5, "SIGTERM"), killed(1, 5, "SIGSEGV"), killed(2, 5)], (1,), "exited"),
        ([killed(0, 4.95), killed(1, 5), killed(2, 4.94)], (1,), "exited"),
        ([victim(0, 4.9), killed(1, 5, "SIGTERM"), killed(2, 4.8, "SIGTERM")], (1,), "exited"),
        (
            [killed(0, 5.1), ended(1, "crashed", 5, "ValueError"), killed(2, 5)],
            (1,),
            "exited",
        ),
        ([victim(n, 5) for n in ALL], (), "unknown"),
    ],
    ids=[
        "slow to die",
        "by its signal",
        "by the moment",
        "terminated alone",
        "by its exception",
        "only victims",
    ],
)
def test_the_rank_that_ended_first_of_its_own_accord_is_named(ranks, culprits, cause):
    assert said(judge(ranks, 3)) == ("failed", culprits, cause)


@pytest.mark.parametrize(
    "first", [killed(1, 4.99, "SIGKILL"), killed(1, 5.01), ended(1, "crashed", 5.1, "ValueError")]
)
def test_a_plain_runtime_error_beside_another_death_is_its_effect(first):
    others = [ended(rank, "crashed", 5, "RuntimeError") for rank in (0, 2)]
    assert said(judge([first, *others], 3)) == ("failed", (1,), "exited")


def test_a_lone_process_that_is_not_training_is_not_hung():
    assert said(judge([stalled(0, steps=0, idle=9999)], 1))[0] == "starting"
    loop = (Frame("/lib/selectors.py", 1, "select"), Frame("/lib/asyncio/base_events.py", 1, "_"))
    assert said(judge([stalled(0, stack=loop)], 1))[0] == "unknown"
    assert said(judge([stalled(0, stack=loop[:1])], 1))[0] == "hung"


def test_a_cancelled_job_blames_nobody_though_a_signal_or_a_node_is_unknown():
    slowly = [killed(0, 6, "SIGTERM"), killed(1, 5), killed(2, 3, "SIGTERM")]
    assert said(judge(slowly, 3)) == ("failed", (), "exited")
    assert said(judge(slowly, 6)) == ("failed", (), "exited")


def test_a_loader_that_is_stuck_on_every_rank_is_the_cause_with_no_culprit():
    ranks = [stalled(n, ABSENT, phase="dataloader") for n in ALL]
    assert said(judge(ranks, 3)) == ("hung", (), "dataloader")


def test_a_node_that_vanished_is_named_by_its_victims_only_if_it_was_seen():
    ranks = [victim(1, 5), victim(2, 5)]
    assert said(judge(ranks, 3, vanished={0})) == ("failed", (0,), "exited")
    assert said(judge(ranks, 3)) == ("failed", (), "unknown")


def test_ranks_that_finish_at_different_times_are_no_failure():
    ranks = [ended(0, "finished", 5), stalled(1, ABSENT, idle=1), ended(2, "finished", 1)]
    assert said(judge(ranks, 3))[0] not in ("failed", "hung", "finished")
    ranks[1] = ended(1, "finished", 0)
    assert said(judge(ranks, 3)) == ("finished", (), None)


@pytest.mark.parametrize(("xid_age", "fault"), [(65, "XID 79"), (3600, "that it is lost")])
def test_only_an_xid_from_about_when_the_rank_stopped_is_quoted(xid_age, fault):
    health = Health("failed", (HealthReason("gpu_lost", "failed", ""),))
    device = Device(0, "GPU-0", health=health, xids=(Xid(79, 1, time.time() - xid_age),))
    assert with_gpu_health(stalled(0), device).gpu_fault == fault


def test_the_signal_that_killed_a_process_is_noted():
    watch = RankExitMonitor()
    with subprocess.Popen(["sleep", "600"]) as process:
        watch.watch([process.pid], [process.pid])
        assert watch.exit_of(process.pid) is None
        os.kill(process.pid, signal.SIGKILL)
        assert eventually(lambda: watch.exit_of(process.pid)).how == "SIGKILL"
    watch.close()
    assert watch.exit_of(process.pid) is None


NUMBERS = st.none() | st.integers(0, 3)
GROUPS = st.builds(
    group,
    st.sampled_from([(0, 1), (0, 2), (2, 3), (0, 1, 2, 3)]),
    st.integers(0, 3),
    NUMBERS,
    started=NUMBERS,
    last_op=st.sampled_from(["", "barrier", "all_reduce"]),
)
RANKS = st.builds(
    RankState,
    rank=st.integers(0, 3),
    life=st.sampled_from([*LIVES, "running", "running"]),
    steps=st.integers(10, 12),
    idle_seconds=st.sampled_from([1.0, 99.0, 99.0]),
    ended_seconds=st.none() | st.floats(0, 20),
    error=st.sampled_from(["", "SIGTERM", "RuntimeError"]),
    groups=st.lists(GROUPS, max_size=3).map(tuple),
)


@given(st.lists(RANKS, max_size=4, unique_by=lambda rank: rank.rank))
def test_any_states_give_a_verdict_that_does_not_depend_on_their_order(ranks):
    verdict = judge(ranks, 4).verdict
    assert verdict == judge(ranks[::-1], 4).verdict
    assert set(verdict.ranks) <= {rank.rank for rank in ranks}


def on_gpu(rank, *groups, **fields):
    return stalled(rank, *groups, gpu_uuid=f"GPU-{rank}", **fields)


def test_gpus_that_never_finish_what_their_peers_have_are_named_though_a_host_kept_up():
    """Ranks 0 and 2 have failed GPUs. Only rank 0's host has issued less than the others."""
    four = (0, 1, 2, 3)
    numbers = [(6871, 6869), (6872, 6871), (6872, 6869), (6872, 6871)]
    ranks = [on_gpu(n, group(four, *numbers[n], pending=True)) for n in four]
    judgement = judge(ranks, 4)
    assert said(judgement) == ("hung", (0, 2), "gpu")
    assert "never finished collective #6870" in judgement.verdict.summary


def test_a_root_that_finishes_early_accuses_nobody():
    def ranks(members):
        groups = [group(members, 11, 9 + (n == 0), pending=True) for n in members]
        return [on_gpu(n, replace(groups[n], oldest_op="broadcast" * (n > 0))) for n in members]

    assert said(judge(ranks((0, 1)), 2))[1] == said(judge(ranks((0, 1, 2)), 3))[1] == ()


def test_numbers_of_sends_and_receives_are_not_compared():
    stages = [group(ALL, 5, 5 - n, transfers=100 * (n + 1), pending=True) for n in ALL]
    assert said(judge([on_gpu(n, stages[n]) for n in ALL], 3))[1] == ()
    stages[1] = replace(stages[1], pending=False, completed=5)
    assert said(judge([on_gpu(n, stages[n]) for n in ALL], 3)) == ("hung", (1,), "compute")


def test_a_host_that_the_watchdogs_abort_lets_go_has_not_ended_the_hang():
    waiting = replace(INSIDE, pending=True)
    before = judge([on_gpu(0, waiting, blocked_seconds=60), on_gpu(1, ABSENT)], 2).verdict
    released = on_gpu(0, waiting, idle=0.5, steps=51, blocked_seconds=600)
    ranks = [released, on_gpu(1, ABSENT, idle=600)]
    assert said(judge(ranks, 2, previous=before)) == ("hung", (1,), "compute")
    ranks = [replace(rank, life="killed", ended_seconds=0.2 + rank.rank / 10) for rank in ranks]
    assert said(judge(ranks, 2)) == ("failed", (1,), "compute")


def test_the_numbers_of_a_rank_that_holds_the_gil_are_too_old_to_blame_its_gpu():
    stale = on_gpu(1, group((0, 1), 9, 7, started=7, pending=True), heartbeat_seconds=60)
    peer = on_gpu(0, group((0, 1), 12, 9, started=10, pending=True))
    assert said(judge([peer, stale], 2)) == ("hung", (1,), "compute")


def judged_in_turn(*samples):
    judgement = judge(samples[0], len(samples[0]))
    for ranks in samples[1:]:
        judgement = judge(ranks, len(ranks), stall=judgement.stall)
    return said(judgement)


def timed_out_on_gloo(rank):
    """Its recorder has counted the failed collective as completed, which looks like progress."""
    return ended(rank, "crashed", 0.1, "RuntimeError", group(ALL, 10, 10))


def test_a_timeout_is_judged_by_the_stall_before_it():
    after = [timed_out_on_gloo(0), stalled(1, ABSENT, idle=13), timed_out_on_gloo(2)]
    assert judged_in_turn(rank_1_absent(idle=12), after) == ("failed", (1,), "compute")


def test_a_stopped_rank_keeps_its_cause_once_it_has_been_killed():
    stall = rank_1_absent(idle=12, life="stopped", heartbeat_seconds=12)
    after = [timed_out_on_gloo(0), ended(1, "killed", 14), timed_out_on_gloo(2)]
    assert judged_in_turn(stall, after) == ("failed", (1,), "stopped")


def test_a_stuck_gpu_stays_the_cause_when_its_own_watchdog_is_the_first_to_abort():
    peer, stuck = (group((0, 1), 12, 9, started=n, pending=True) for n in (10, 9))
    aborted = replace(killed(1, 0.1, "SIGABRT"), groups=(stuck,), blocked_seconds=13)
    assert said(judge([stalled(0, peer, idle=13), aborted], 2)) == ("failed", (1,), "gpu")


def test_a_stall_that_has_ended_or_whose_cause_crashes_explains_no_death():
    crashed = ended(1, "crashed", 0.1, "OSError")
    at_once = [stalled(0, INSIDE, idle=13), crashed, stalled(2, INSIDE, idle=13)]
    assert judged_in_turn(rank_1_absent(idle=12), at_once) == ("failed", (1,), "exited")
    later = [killed(0, 0.1, "SIGKILL"), *rank_1_absent(idle=0.2)[1:]]
    samples = (rank_1_absent(idle=12), rank_1_absent(idle=0.1), later)
    assert judged_in_turn(*samples) == ("failed", (0,), "exited")


def test_a_stall_that_ended_between_two_samples_explains_no_death():
    others = rank_1_absent(idle=3, steps=60)[1:]
    later = [ended(0, "crashed", 2.5, "ValueError", steps=60), *others]
    assert judged_in_turn(rank_1_absent(idle=3), later) == ("failed", (0,), "exited")


def test_a_rank_that_is_seen_between_its_timeout_and_its_exit_is_not_blamed():
    stage = group((0, 1, 2), 1, 1, transfers=9)
    stall = [stalled(n, stage, idle=17, phase="collective" if n else "compute") for n in range(3)]
    raising = [replace(rank, idle_seconds=18) for rank in stall]
    raising[2] = replace(raising[2], phase="compute")
    ended = [replace(rank, idle_seconds=19, life="killed", ended_seconds=0.1) for rank in raising]
    ended[2] = replace(ended[2], life="crashed", ended_seconds=0.9, ended_precisely=True)
    assert judged_in_turn(stall, raising, ended)[:2] == ("failed", (0,))
