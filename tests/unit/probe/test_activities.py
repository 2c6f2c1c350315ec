"""Activities, the parts of a step, throughput and the job's own marks, in real torch."""

import os
import subprocess
import sys

import pytest

from gpuvitals.probe import probed_environment
from gpuvitals.probe.formats.layout import UNKNOWN, Phase
from tests.support.launching import PYTHON, run_scenarios
from tests.support.page_decoder import read_pages

pytestmark = pytest.mark.slow

PAUSE = 0.2


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    return run_scenarios("activities", tmp_path_factory.mktemp("activities"))


def page_of(job):
    assert job.results
    assert job.warnings == []
    return job.page


@pytest.mark.parametrize(
    ("case", "activity"),
    [
        ("eval", "evaluation"),
        ("train(False)", "evaluation"),
        ("restored by hand", "evaluation"),
        ("marked evaluation", "evaluation"),
        ("evaluation before the first step", None),
        ("teacher", None),
        ("frozen layer", None),
        ("torch.save", "checkpoint"),
        ("distributed checkpoint", "checkpoint"),
        ("marked checkpoint", "checkpoint"),
        ("checkpoint in an evaluation", "checkpoint"),
        ("saved to memory", None),
        ("saved on a thread", None),
        ("compilation", "compile"),
        ("compiled call", None),
        ("recompilation", "compile"),
        ("after a reset", "compile"),
    ],
)
def test_time_goes_to_one_activity(jobs, case, activity):
    gained = dict(jobs["pauses"].result[case])
    wall = gained.pop("wall")
    assert jobs["pauses"].warnings == []
    if activity is None:
        assert set(gained.values()) == {0}
    else:
        assert PAUSE <= gained[activity] <= sum(gained.values()) <= wall


def test_start_up_counts_from_the_beginning_of_the_import_and_nothing_is_counted_twice(tmp_path):
    program = """if True:
        import time
        time.sleep(0.5)
        began = time.monotonic_ns()
        import gpuvitals, torch
        gpuvitals.step()
        print(began, time.monotonic_ns())
    """
    env = probed_environment(os.environ, page_dir=str(tmp_path))
    job = subprocess.run([PYTHON, "-c", program], env=env, capture_output=True, check=True)
    began, stepped = map(int, job.stdout.split())
    (page,) = read_pages(tmp_path)
    assert 0.9 * (stepped - began) < page.signals["startup"] < stepped - began
    exited = page.header["exited_at"]
    assert page.signals["training"] == pytest.approx(exited - stepped, abs=0.5e9)


def test_a_change_of_mode_still_compiles_into_a_full_graph(jobs):
    assert jobs["in_a_full_graph"].result == [3, 2]


def test_a_model_whose_forward_passes_are_the_steps_is_still_compiled(jobs):
    assert jobs["inference_that_is_compiled_later"].result == [3, ["sin", "cos"]]
    assert jobs["inference_that_is_compiled_later"].warnings == []


def test_such_a_models_class_can_still_be_pickled_by_value(jobs):
    assert jobs["inference_whose_class_is_pickled"].result == 7


def test_the_marks_do_nothing_on_a_torch_that_is_too_old_to_watch(jobs):
    assert jobs["marks_on_an_older_torch"].result == "ran"


@pytest.mark.parametrize("name", ["parts", "parts_in_a_closure"])
def test_a_step_is_split_into_forward_backward_and_optimizer(jobs, name):
    signals, took = page_of(jobs[name]).signals, jobs[name].result
    for part in ("forward", "backward", "optimizer"):
        assert signals[part] / 1e9 == pytest.approx(took[part], rel=0.05, abs=0.07)
    assert sum(signals[part] for part in took.keys() - {"loader"}) < signals["training"] - 0.24e9


def test_the_parts_cover_every_step_to_the_last_but_no_pause(jobs):
    page = page_of(jobs["parts_of_unmarked_steps"])
    in_parts = sum(page.signals[part] for part in ("forward", "backward", "optimizer"))
    trained = page.series("step")["sum"] - page.signals["checkpoint"]
    assert 0.9 * trained < in_parts <= trained


def test_each_marked_step_counts_with_its_own_shares(jobs):
    signals = page_of(jobs["parts_that_change_between_heartbeats"]).signals
    assert min(signals["forward"], signals["optimizer"]) > 0.8 * PAUSE * 1e9


def test_a_rank_that_moves_again_does_not_stay_blocked_until_a_full_beat_is_due(jobs):
    assert jobs["moving_again_after_a_stall"].result == 0


def test_a_pass_inside_a_backward_pass_does_not_end_the_forward_pass_again(jobs):
    assert page_of(jobs["parts_with_a_pass_inside_a_pass"]).signals["backward"] > 1.8 * PAUSE * 1e9


@pytest.mark.parametrize("part", ["step_parts", "collectives", "totals"])
def test_the_parts_are_absent_once_what_measures_them_has_failed(jobs, part):
    job = jobs[f"parts_without_{part}"]
    assert (job.codes, list(job.page.failed_parts())) == ([0], [part])
    assert {job.page.signals[name] for name in ("forward", "backward", "optimizer")} == {UNKNOWN}


@pytest.mark.parametrize(
    ("name", "steps", "samples", "tokens"),
    [
        ("batches", 3, 10, 50),
        ("batches_with_the_sequence_first", 2, 8, UNKNOWN),
        ("batches_made_by_the_dataset", 2, UNKNOWN, UNKNOWN),
        ("marked_steps", 5, 35, 500),
        ("marked_loop_without_torchs_parts", 5, UNKNOWN, UNKNOWN),
        ("backward_passes_alone", 5, UNKNOWN, UNKNOWN),
        ("trial_pass_before_the_optimizer", 3, UNKNOWN, UNKNOWN),
    ],
)
def test_steps_samples_and_tokens_are_counted_where_known(jobs, name, steps, samples, tokens):
    page = page_of(jobs[name])
    counts = page.header["steps"], page.signals["samples"], page.signals["tokens"]
    assert counts == (steps, samples, tokens)
    assert b"a secret" not in page.data


def test_a_marked_loader_is_timed_like_a_dataloader(jobs):
    waits = jobs["marked_loop_without_torchs_parts"].page.seconds("dataloader_wait")
    assert len(waits) == 5
    assert min(waits) >= 0.0099


def test_without_an_optimizer_the_rank_stops_starting_and_says_what_a_step_is(jobs):
    job = jobs["backward_passes_alone"]
    assert job.result == Phase.COMPUTE
    assert "a step is a backward pass" in job.page.parts["steps"]["reason"]


def test_a_wrong_mark_gets_one_warning_and_the_job_goes_on(jobs):
    job = jobs["wrong_marks"]
    assert job.codes == [0]
    assert [line.split()[1] for line in job.warnings] == ["phase()", "step()", "step()"]
    assert (job.page.header["steps"], job.page.signals["tokens"]) == (2, UNKNOWN)


def test_in_a_process_that_is_not_watched_the_marks_do_nothing_and_import_nothing(tmp_path):
    program = """if True:
        import sys
        before = set(sys.modules)
        import gpuvitals
        with gpuvitals.phase("anything"):
            gpuvitals.step(tokens=1)
        print(*sorted(set(sys.modules) - before - {"__future__"}))
    """
    env = {**os.environ, "GPUVITALS_PAGE_DIR": str(tmp_path)}
    job = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert job.stdout.split() == ["gpuvitals", "gpuvitals.probe", "gpuvitals.probe.marks"]
    assert (job.stderr, os.listdir(tmp_path)) == ("", [])
