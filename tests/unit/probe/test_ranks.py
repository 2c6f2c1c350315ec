"""What the pages of two real ranks say about each other."""

import pytest

from gpuvitals.probe.collectives.sampling import is_chosen
from gpuvitals.probe.formats import layout
from gpuvitals.probe.formats.layout import Exit, Phase
from tests.support.launching import run_scenarios

pytestmark = pytest.mark.slow

MANY = 40


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    return run_scenarios("ranks", tmp_path_factory.mktemp("ranks"), ranks=2, bootstrap=True)


def test_a_blocked_rank_shows_its_collective_and_the_absent_one_its_stack(jobs):
    waiting, absent = jobs["absent_rank"].results[1]
    assert waiting["enqueued"] == absent["enqueued"] + 1 == waiting["completed"] + 1
    assert (layout.OPS[waiting["last_op"]], waiting["last_bytes"]) == ("all_reduce", 20)
    assert waiting["last_number"] == waiting["enqueued"]
    assert waiting["heartbeat_at"] > waiting["progress_at"]
    assert absent["phase"] != Phase.COLLECTIVE
    file, line, _ = next(frame for frame in absent["stack"] if frame[2] == "absent_rank")
    assert (file.rpartition("/")[2], line > 0) == ("ranks.py", True)


def test_many_collectives_are_all_counted_while_the_dispatcher_is_left_alone(jobs):
    job = jobs["many_collectives"]
    assert [intercepted for intercepted, _ in job.results] == [False, False]
    for page in job.pages:
        assert page.header["stride"] == 1024
        assert page.groups[0]["enqueued"] == 2 + 15 * MANY
        assert page.groups[0]["at_step_end"] == 2 + 15 * MANY
        assert list(page.timed_steps) == list(range(2, 13))
        assert page.series("collective", op="all_reduce")["calls"] == 12 * MANY


def test_a_hang_in_an_untimed_step_still_shows_who_is_behind(jobs):
    waiting, absent = jobs["many_collectives"].results[1][1]
    assert waiting["enqueued"] == absent["enqueued"] + 1 == waiting["completed"] + 1


def test_all_ranks_time_the_same_steps_and_other_threads_are_unharmed(jobs):
    job = jobs["stride_cycles"]
    assert job.results
    for page in job.pages:
        timed = [number for number in page.timed_steps if number <= 20]
        assert timed == [*range(2, 13), *(n for n in range(13, 21) if is_chosen(n, 2))]
        assert [group["enqueued"] for group in page.groups] == [30 * MANY, 200]


def test_overlapping_collectives_count_once_in_the_step(jobs):
    job = jobs["late_rank"]
    page = job.pages[0]
    unions = [page.step(number)["collective_time"] for number in range(2, 9)]
    assert all(0 < union <= job.results[0][n] for n, union in enumerate(unions, 1))
    assert page.series("collective")["sum"] > 1.5 * sum(unions)


def test_a_collective_that_fails_is_neither_completed_nor_timed(jobs):
    survivor, dead = jobs["peer_dies"].pages
    assert (survivor.groups[0]["enqueued"], survivor.groups[0]["completed"]) == (2, 1)
    assert survivor.series("collective")["count"] == 1
    assert (survivor.header["exit"], dead.header["exit"]) == (Exit.ERROR, Exit.NONE)


def test_a_destroyed_group_is_freed_and_its_successor_counts_on(jobs):
    assert jobs["group_made_twice"].results == [True, True]
    for page in jobs["group_made_twice"].pages:
        assert [(group["enqueued"], group["completed"]) for group in page.groups] == [(6, 6)]


def test_groups_past_the_limit_are_dropped_and_counted(jobs):
    assert jobs["too_many_groups"].warnings == []
    for page in jobs["too_many_groups"].pages:
        assert (len(page.groups), page.header["dropped"]) == (layout.MAX_GROUPS, 4)


def test_the_process_group_corrects_the_rank_of_an_early_page(jobs):
    assert [page.identity["rank"] for page in jobs["batch_before_group"].pages] == [0, 1]


def test_batches_are_steps_in_inference_but_not_in_a_pass_of_one_rank(jobs):
    pages = jobs["inference"].pages
    assert [(page.header["steps"], page.header["batches"]) for page in pages] == [(5, 8), (5, 5)]
