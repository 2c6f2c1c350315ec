"""How a job's losses are put into words."""

import pytest

from gpuvitals.ui import losses
from gpuvitals.ui.why import diagnosis

PLACE = {"file": "/src/data.py", "line": 88, "function": "decode_image"}


def verdict(state, cause=None, ranks=(), **more):
    fields = {"summary": state, "evidence": [], "stack": [], **more}
    return {"state": state, "cause": cause, "ranks": list(ranks), **fields}


def job(now, *lost, seconds=100, earlier=()):
    periods = [
        {"verdict": each, "attempt": 0, "from_unix_ms": 0, "until_unix_ms": 1000}
        for each in (*earlier, now)
    ]
    return {
        "running": now["state"] != "finished",
        "verdict": now,
        "timeline": periods,
        "missing": [],
        "losses": [
            {"cause": cause, "ranks": ranks, "ratio": ratio, "seconds": ratio * seconds}
            for cause, ranks, ratio in lost
        ],
    }


def test_a_finished_job_leads_with_its_loss_and_keeps_the_place_of_an_earlier_verdict():
    late = verdict("straggler", "dataloader", [5], location=PLACE, advice="Cache the images.")
    finished = job(
        verdict("finished"),
        *(("dataloader", [5], 0.31), ("gc", [], 0.04), ("cpu", [], 0.02), ("imbalance", [], 0.01)),
        earlier=[late, verdict("healthy")],
    )
    assert losses.headline(finished) == "finished, but lost 38% of its training time (38 s)"
    assert losses.loss_lines(finished) == [
        "  31% waiting for the loader of rank 5, in decode_image (data.py:88)",
        "      Cache the images.",
        "   4% to Python's garbage collector",
        "   3% to smaller causes",
    ]
    assert losses.first_advice(finished) == "Cache the images."


@pytest.mark.parametrize(("ratio", "seconds"), [(0.04, 1000), (0.5, 1)])
def test_a_job_that_lost_little_is_not_said_to_have_a_fault(ratio, seconds):
    finished = job(verdict("finished"), ("gc", [], ratio), seconds=seconds)
    assert (losses.headline(finished), losses.loss_lines(finished)) == ("finished", [])


@pytest.mark.parametrize("now", [("hung", "dataloader", [5]), ("straggler", "dataloader", [2])])
def test_the_place_of_another_fault_is_shown_but_not_pinned_on_a_loss(now):
    running = job(verdict(*now, location=PLACE), ("dataloader", [5], 0.3))
    assert losses.loss_sentence(running) == "Lost so far: 30% waiting for the loader of rank 5."
    assert ["Where: /src/data.py:88 in decode_image"] in diagnosis(running)


def test_a_cause_that_only_a_newer_exporter_knows_keeps_its_name():
    running = job(verdict("healthy"), ("storage", [1, 2], 0.2))
    assert losses.loss_lines(running)[1:] == ["  20% to storage on ranks 1-2"]
