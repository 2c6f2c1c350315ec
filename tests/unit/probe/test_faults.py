"""Whatever goes wrong in the probe costs one part and one warning, and never the job."""

import pytest

from gpuvitals.probe.formats.layout import UNKNOWN
from tests.support.launching import run_scenarios

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    return run_scenarios("faults", tmp_path_factory.mktemp("faults"))


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("bug_in_count_step", "steps"),
        ("bug_in_record_step", "totals"),
        ("bug_in_loader_entered", "dataloader"),
        ("bug_in_loader_left", "dataloader"),
        ("bug_in_begin", "collectives"),
        ("bug_in_open_step", "collectives"),
        ("bug_in_issued", "collectives"),
        ("bug_in_open_wait", "collectives"),
        ("bug_in_close_wait", "collectives"),
        ("bug_in_end", "collectives"),
        ("bug_in_poll", "progress"),
        ("bug_in_join_rendezvous", "rendezvous"),
        ("no_optimizer_hooks", "steps"),
        ("no_redispatch", "collectives"),
    ],
)
def test_a_bug_or_a_missing_internal_switches_off_one_part(jobs, name, part):
    job = jobs[name]
    assert job.result == jobs["unprobed"].result
    assert list(job.page.failed_parts()) == [part]
    (warning,) = job.warnings
    assert job.page.failed_parts()[part] in warning
    assert job.page.header["batches" if part == "steps" else "steps"] == 5


def test_a_failed_part_leaves_the_dispatcher(jobs):
    assert jobs["failed_kernels_leave"].result is False


def test_steps_do_not_claim_zero_collective_time_once_that_part_has_failed(jobs):
    assert jobs["no_redispatch"].page.header["timed_step_time"] == 0


@pytest.mark.parametrize("name", ["no_sequence_numbers", "no_flight_recorder"])
def test_collectives_are_still_numbered_without_torchs_own_counters(jobs, name):
    job = jobs[name]
    assert (job.result, job.warnings) == (jobs["unprobed"].result, [])
    assert (job.page.groups[0]["enqueued"], job.page.groups[0]["completed"]) == (5, 5)


def test_completions_that_nothing_reports_are_unknown_and_not_stale(jobs):
    page = jobs["no_flight_recorder_and_untimed_steps"].page
    assert (page.groups[0]["enqueued"], page.groups[0]["completed"]) == (5, UNKNOWN)
    assert "Flight Recorder" in page.parts["progress"]["reason"]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("folder_is_a_file", "File exists"),
        ("folder_is_read_only", "cannot write in /proc/self/fdinfo"),
        ("folder_is_full", "No space left"),
        ("folder_never_answers", "does not answer"),
        ("bug_in_write_header", "a bug"),
    ],
)
def test_with_no_page_the_job_runs_after_one_warning(jobs, name, reason):
    job = jobs[name]
    assert (job.result, job.pages) == (jobs["unprobed"].result, [])
    (warning,) = job.warnings
    assert reason in warning


@pytest.mark.parametrize("name", ["folder_vanishes", "store_never_answers"])
def test_the_job_does_not_notice_what_becomes_of_its_telemetry(jobs, name):
    assert (jobs[name].result, jobs[name].warnings) == (jobs["unprobed"].result, [])
