"""Real training jobs under torchrun, with the probe from its bootstrap folder."""

import pytest

from gpuvitals.probe.formats.layout import Exit
from tests.support.launching import run_scenarios

pytestmark = pytest.mark.slow

STEPS = 6
COMPARED = ("ddp", "ddp_with_a_hook", "fsdp2", "accumulation", "compiled", "explicit")
GRADIENT_BYTES = 4 * (8 * 16 + 16 + 16 + 1)


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    return run_scenarios("training", tmp_path_factory.mktemp("probed"), ranks=2, bootstrap=True)


@pytest.fixture(scope="module")
def unprobed(tmp_path_factory):
    return run_scenarios("training", tmp_path_factory.mktemp("unprobed"), *COMPARED, ranks=2)


@pytest.mark.parametrize("name", COMPARED)
def test_results_and_errors_are_bit_identical_without_the_probe(jobs, unprobed, name):
    assert not unprobed[name].pages
    assert jobs[name].results == unprobed[name].results


def test_compilation_gives_the_same_graphs_and_no_new_break(jobs, unprobed):
    probed, plain = (
        job["compiled"].logs[0].split("graphs and breaks:")[1].split() for job in (jobs, unprobed)
    )
    assert int(probed[0]) == int(plain[0]) > 0
    assert int(probed[1]) <= int(plain[1])


@pytest.mark.parametrize("name", [*COMPARED, "accelerate_job", "lightning_job"])
def test_each_rank_has_one_page_with_no_failed_part_and_a_clean_exit(jobs, name):
    job = jobs[name]
    assert job.results
    assert job.warnings == []
    assert [page.identity["pid"] for page in job.pages] == job.pids
    for rank, page in enumerate(job.pages):
        assert (page.identity["rank"], page.identity["local_rank"]) == (rank, rank)
        assert page.identity["world_size"] == 2
        assert page.header["exit"] == Exit.CLEAN


@pytest.mark.parametrize("name", ["ddp", "ddp_with_a_hook", "accelerate_job", "lightning_job"])
def test_gradient_traffic_is_timed_in_every_step(jobs, name):
    for page in jobs[name].pages:
        assert (page.header["steps"], page.header["batches"]) == (STEPS, STEPS)
        series = page.series("collective", op="all_reduce")
        assert series["count"] == series["calls"] >= STEPS
        # In any one step, the collective may have ended before this rank came to wait for it.
        assert any(page.step(number)["collective_time"] > 0 for number in range(2, STEPS))
        assert page.step(STEPS - 1)["groups"][0]["bytes"] >= GRADIENT_BYTES


def test_fsdp2_shows_its_gathers_and_scatters(jobs):
    for page in jobs["fsdp2"].pages:
        assert page.series("collective", op="all_gather")["count"] >= STEPS
        assert page.series("collective", op="reduce_scatter")["count"] == STEPS
        assert page.step(STEPS)["collective_time"] > 0


def test_accumulation_has_two_batches_and_one_all_reduce_in_a_step(jobs):
    for page in jobs["accumulation"].pages:
        assert (page.header["steps"], page.header["batches"]) == (STEPS, 2 * STEPS)
        assert page.series("collective", op="all_reduce")["count"] == STEPS


def test_compiled_code_is_seen_when_it_runs_and_not_when_it_is_traced(jobs):
    for page in jobs["compiled"].pages:
        assert (page.header["steps"], page.header["batches"]) == (STEPS, STEPS)
        assert page.series("collective", op="all_reduce")["calls"] == 2 * STEPS


@pytest.mark.parametrize(
    ("op", "count", "size"),
    [
        ("all_reduce", 3, 16),
        ("broadcast", 2, 16),
        ("all_gather", 4, 32),
        ("reduce_scatter", 2, 32),
        ("all_to_all", 2, 32),
        ("gather", 2, 32),
        ("scatter", 2, 32),
        ("reduce", 2, 16),
        ("barrier", 4, 0),
    ],
)
def test_explicit_and_functional_calls_are_timed_with_their_bytes(jobs, op, count, size):
    for page in jobs["explicit"].pages:
        series = page.series("collective", op=op)
        assert (series["count"], series["timed_bytes"]) == (count, count * size)


def test_sends_and_receives_are_timed_but_not_numbered(jobs):
    sender, receiver = jobs["explicit"].pages
    assert sender.series("collective", op="send")["count"] == 4
    assert receiver.series("collective", op="recv")["count"] == 4
    for page in (sender, receiver):
        (group,) = page.groups
        assert (group["name"], group["backend"], group["ranks"]) == ("0", "gloo", [[0, 2, 1]])
        assert (group["enqueued"], group["completed"]) == (22, 22)
