"""Steps, loaders, forks and exits, in real torch."""

import statistics

import pytest

from gpuvitals.probe.formats import profile
from gpuvitals.probe.formats.layout import Exit, Phase
from tests.support.launching import run_scenarios

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    return run_scenarios("single", tmp_path_factory.mktemp("single"))


def counts(job):
    assert job.results
    assert job.warnings == []
    return job.page.header["steps"], job.page.header["batches"]


def test_a_loader_that_sleeps_30_ms_reads_so_once_for_each_batch(jobs):
    job = jobs["slow_loader"]
    waits = job.page.seconds("dataloader_wait")
    assert len(waits) == 40
    assert min(waits) == pytest.approx(0.030, rel=0.05)
    assert statistics.median(waits) == pytest.approx(statistics.median(job.result), rel=0.05)


def test_a_step_holds_its_wait_and_its_compute_and_the_first_has_no_length(jobs):
    page = jobs["slow_loader"].page
    assert 1 not in page.timed_steps
    assert len(page.seconds("step")) == 39
    step = page.step(20)
    assert step["duration"] - 10_000_000 >= step["loader_wait"] >= 30_000_000
    assert step["collective_time"] == 0
    assert 0 < page.header["own_cost"] < page.series("step")["sum"]


def test_without_cuda_launch_latency_is_absent_with_a_reason(jobs):
    page = jobs["slow_loader"].page
    assert page.series("cuda_launch") is None
    assert page.parts["launch"] == {"status": "off", "reason": "the job does not use CUDA"}


@pytest.mark.parametrize(
    ("name", "steps", "batches"),
    [
        ("forked_workers", 5, 4),
        ("spawned_workers", 4, 4),
        ("loader_in_a_loader", 4, 4),
        ("prefetching_thread", 2, 0),
        ("no_optimizer", 5, 5),
        ("three_optimizers", 5, 0),
        ("optimizer_replaced", 7, 0),
        ("nested_and_failing_steps", 3, 0),
    ],
)
def test_steps_and_batches_are_counted_once_and_only_by_the_training_thread(
    jobs, name, steps, batches
):
    assert counts(jobs[name]) == (steps, batches)


@pytest.mark.parametrize(("name", "workers"), [("sampled_workers", 2), ("spawned_workers", 1)])
def test_each_workers_stack_is_sampled_into_its_ranks_page(jobs, name, workers):
    notes = [jobs[name].page.note(slot) for slot in profile.WORKER_SLOTS]
    assert ["__getitem__" in note["names"] for note in notes if note] == [True] * workers


def test_sampling_changes_no_random_number_and_copies_no_variable(jobs):
    job = jobs["sampled_workers"]
    bare, probed = job.result
    assert probed == bare
    assert b"private-" not in job.page.data


def test_a_forked_child_does_not_report_or_exit_as_its_parent(jobs):
    assert jobs["child_of_a_rank"].result == [0, Exit.NONE]
    assert counts(jobs["child_of_a_rank"]) == (2, 0)


def test_recording_can_be_reentered_from_signals_and_the_garbage_collector(jobs):
    job = jobs["reentered"]
    assert counts(job) == (201, 0)
    assert job.result > 0
    assert job.page.series("cuda_launch")["count"] > 200


def test_a_loop_with_no_steps_has_its_timing_thinned(jobs):
    series = jobs["endless_step"].page.series("collective")
    assert (series["calls"], series["count"]) == (4096 + 640, 4096 + 10)


def test_the_training_thread_writes_to_no_file(jobs):
    before, after = jobs["system_calls"].result
    assert before == after


def test_an_exception_leaves_its_type_and_place_but_not_its_message(jobs):
    page = jobs["raises"].page
    assert (page.header["exit"], page.header["phase"]) == (Exit.ERROR, Phase.EXITED)
    assert page.identity["exception"] == "KeyError"
    assert page.stack[0][2] == "raises"
    assert b"a secret" not in page.data


@pytest.mark.parametrize(
    ("name", "how", "code"),
    [
        ("exits_with_3", Exit.ERROR, 3),
        ("catches_its_exit", Exit.CLEAN, 0),
        ("killed", Exit.NONE, 0),
    ],
)
def test_the_page_says_how_the_process_ended(jobs, name, how, code):
    header = jobs[name].page.header
    assert (header["exit"], header["exit_code"], header["steps"]) == (how, code, 2)


def test_a_disabled_probe_writes_nothing(jobs):
    assert jobs["disabled"].results
    assert jobs["disabled"].pages == []


def test_issuing_a_collective_is_progress_also_where_it_is_not_intercepted(jobs):
    assert jobs["collective_out_of_sight"].result is None


def test_a_collective_is_still_progress_after_a_group_is_destroyed(jobs):
    assert jobs["collective_out_of_sight_after_a_group_is_destroyed"].result is True


def test_a_step_counts_its_own_collectives_while_groups_come_and_go(jobs):
    rows = jobs["steps_around_groups_that_come_and_go"].page.identity["shapes"]["rows"]
    assert {collectives: steps for _, _, collectives, steps, _ in rows} == {3: 7, 0: 2}


def test_the_probe_does_not_keep_process_groups_from_being_destroyed_at_exit(jobs):
    assert jobs["holders_of_the_groups"].result == 0


def test_a_collective_that_nobody_waits_for_ends_before_the_interpreter_does(jobs):
    assert jobs["leaves_without_waiting"].result == 2


def test_what_a_signal_handler_raises_inside_the_probe_reaches_the_job(jobs):
    job = jobs["interrupted_inside_the_probe"]
    assert job.result == ["TimeoutError", "ZeroDivisionError", "KeyboardInterrupt"]
    assert counts(job) == (6, 9)


def test_what_the_probe_has_wrapped_can_still_be_copied_and_pickled(jobs):
    assert jobs["pickled"].result is True
    assert counts(jobs["pickled"]) == (3, 3)


def test_the_traceback_is_printed_before_the_probe_winds_up(jobs):
    assert jobs["uncaught"].result == [Exit.NONE, Exit.ERROR]


def test_the_collectors_pauses_add_up_in_a_named_slot(jobs):
    before, at_most = jobs["collects_garbage"].result
    assert 0.2e9 <= jobs["collects_garbage"].page.signals["gc"] - before <= at_most


def test_a_signal_that_arrives_during_a_collection_still_reaches_the_job(jobs):
    assert jobs["interrupted_during_a_collection"].result == "interrupted"


def test_an_optimizer_still_compiles_into_a_full_graph(jobs):
    assert jobs["optimizer_in_a_full_graph"].result == 0.5


def test_a_kernel_that_another_thread_uses_is_never_freed(jobs):
    assert jobs["collectives_from_another_thread"].result == [True, False]
