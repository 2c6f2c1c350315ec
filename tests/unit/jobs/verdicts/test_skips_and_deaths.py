"""The step at which a rank skipped, how a rank died, and the stacks of a hang."""

import time

import pytest
from msgspec.structs import replace

from gpuvitals.devices.health.model import Health, Xid
from gpuvitals.devices.model import Device
from gpuvitals.jobs.peers import report
from gpuvitals.jobs.peers.gpus import with_gpu_health
from gpuvitals.jobs.peers.model import JobView
from gpuvitals.jobs.verdicts.judge import judge
from gpuvitals.jobs.verdicts.model import MAX_CULPRITS, MAX_STACK_GROUPS
from gpuvitals.jobs.verdicts.state import Frame, StepShape
from gpuvitals.json_api.records import as_dict, encode
from gpuvitals.probe.formats.layout import MAX_STEP_SHAPES
from tests.support.rank_states import group, said, stalled

PAIR = (0, 1)
USUAL = StepShape(batches=1, forward=1, collectives=3, steps=48, last_step=50)


def out_of_step(own, peers=(), ops=("all_reduce", "barrier")):
    """Rank 1 has the steps `own` as well as the usual ones, and is in another call than rank 0."""
    return [
        stalled(n, group(PAIR, 10, 9, last_op=ops[n]), step_shapes=(USUAL, *shapes))
        for n, shapes in enumerate((peers, own))
    ]


@pytest.mark.parametrize(
    ("counts", "words"),
    [
        ((2, 2, 3), "skipped a backward pass in step 17"),
        ((2, 1, 3), "skipped a backward pass in step 17"),
        ((1, 2, 3), "skipped a backward pass in step 17"),
        ((1, 1, 2), "skipped a collective or a backward pass in step 17"),
    ],
)
def test_a_mismatch_is_traced_to_the_step_with_too_few_collectives(counts, words):
    judgement = judge(out_of_step([StepShape(*counts, 1, 17)]), 2)
    assert said(judgement) == ("hung", (1,), "mismatch")
    assert words in judgement.verdict.summary


@pytest.mark.parametrize(
    ("own", "peers"),
    [
        ([StepShape(2, 2, 3, 1, 17)], [StepShape(2, 2, 3, 1, 17)]),
        ([StepShape(40, 1, 3, 1, 17)], []),
        ([StepShape(2, 2, 6, 1, 17)], []),
        ([StepShape(2, 2, 3, 1, 51)], []),
    ],
    ids=["all skipped", "an evaluation", "a longer step", "its peer has not come as far"],
)
def test_other_odd_steps_accuse_nobody(own, peers):
    assert said(judge(out_of_step(own, peers), 2)) == ("hung", (), "mismatch")


def test_an_old_skip_explains_an_unfinished_collective_only_if_the_ranks_are_in_other_code():
    ranks = out_of_step([StepShape(2, 2, 3, 1, 17)], ops=("", ""))
    alike = [replace(rank, stack=(Frame("train.py", 1, "f"),)) for rank in ranks]
    assert said(judge(alike, 2)) == ("hung", (), "unknown")
    unlike = [replace(rank, stack=(Frame("train.py", rank.rank, "f"),)) for rank in ranks]
    assert said(judge(unlike, 2)) == ("hung", (1,), "mismatch")


def died(rank, ago, error, life="crashed", **fields):
    fields = {"life": life, "ended_seconds": ago, "error": error, **fields}
    return stalled(rank, group(PAIR, 10, 9), idle=ago + 0.1, **fields)


@pytest.mark.parametrize(
    ("fields", "cause", "words"),
    [
        ({"dead_worker": "was killed by SIGBUS"}, "exited", "/dev/shm"),
        ({"out_of_memory": "gpu"}, "oom", "smaller batch"),
        ({"out_of_memory": "host", "dead_worker": "was killed by SIGKILL"}, "oom", "more memory"),
    ],
)
def test_a_runtime_error_with_a_reason_of_its_own_is_no_lost_collective(fields, cause, words):
    judgement = judge([died(0, 5.1, "RuntimeError"), died(1, 5, "RuntimeError", **fields)], 2)
    assert said(judgement) == ("failed", (1,), cause)
    assert words in judgement.verdict.advice


def test_ranks_that_all_run_out_of_memory_have_that_cause_and_no_culprit():
    ranks = [died(n, 5, "OutOfMemoryError", out_of_memory="gpu") for n in PAIR]
    assert said(judge(ranks, 2)) == ("failed", (), "oom")


def test_sigkill_alone_is_not_taken_for_a_lack_of_memory():
    verdict = judge([died(0, 5, "SIGKILL", "killed")], 1).verdict
    assert verdict.cause == "exited"
    assert "memory" not in " ".join([verdict.summary, *verdict.evidence])


@pytest.mark.parametrize(
    ("code", "age", "is_evidence"),
    [
        (94, 101, True),
        (145, 101, True),
        (149, 101, True),
        (45, 101, False),
        (94, 20, False),
        (94, 200, False),
    ],
)
def test_an_xid_from_when_the_first_rank_died_is_evidence(code, age, is_evidence):
    device = Device(0, "GPU-0", health=Health("degraded"), xids=(Xid(code, 1, time.time() - age),))
    first = with_gpu_health(died(1, 100, "AcceleratorError"), device)
    verdict = judge([died(0, 99, "DistBackendError"), first], 2).verdict
    assert verdict.ranks == (1,)
    assert (
        any(f"GPU of rank 1 logged XID {code}" in line for line in verdict.evidence) == is_evidence
    )


def test_the_stacks_of_a_large_hang_are_bounded_and_reach_a_peer_whole():
    everyone = tuple(range(2000))

    def state(n):
        stack = (Frame("/a/train.py", n if n < 40 or n == 1999 else 0, "train"),) * 24
        issued = group(everyone, 9 + (n != 1999), 9)
        shapes = (USUAL,) * (MAX_STEP_SHAPES - 1)
        return stalled(n, issued, stack=stack, step_shapes=shapes)

    verdict = judge([state(n) for n in everyone], len(everyone)).verdict
    assert len(verdict.stacks) == MAX_STACK_GROUPS
    assert verdict.stacks[0].ranks == (1999,)
    assert (len(verdict.stacks[-1].ranks), verdict.stacks[-1].count) == (MAX_CULPRITS, 1960)
    sent = as_dict(report.encode("job", JobView(verdict, local=(state(0),)), 0.0, ()))
    assert len(encode(sent)) < report.MAX_BYTES / 10
    received = report.decode(sent, "job", 0, (0,))
    assert (received.verdict, received.ranks) == (verdict, (state(0),))
