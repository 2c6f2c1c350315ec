"""Ten real jobs on one node, each wrong in its own way, and one exporter that watches them."""

import sys
from pathlib import Path

import pytest

from tests.support.exporter import Exporter
from tests.support.network import Network
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

JOBS, RANKS = 10, 26
PATIENCE = 150


@pytest.fixture(scope="module")
def exporter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fault_scenarios")
    pages = {"GPUVITALS_PAGE_DIR": folder / "pages"}
    env = {**pages, "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
    command = [sys.executable, Path(__file__).with_name("fault_scenarios.py"), folder / "go"]
    with Network(0) as network, network.outside.entered():
        network.start(network.outside, command, env, folder / "log")
        with Exporter("--job.hang-after=2s", env=pages) as exporter:
            eventually(
                lambda: sum(len(j["ranks"]) for j in exporter.json()["jobs"]) == RANKS, PATIENCE
            )
            (folder / "go").touch()
            yield exporter


def job_named(exporter, name):
    (job,) = [job for job in exporter.json()["jobs"] if job["job_id"].rpartition("-")[0] == name]
    return job


def settles_on(exporter, name, state, ranks, cause, words=""):
    def check():
        job = job_named(exporter, name)
        verdict = job["verdict"]
        assert (verdict["state"], verdict["ranks"], verdict["cause"]) == (state, ranks, cause)
        assert words in verdict["summary"]
        return job

    return eventually(check, PATIENCE, interval=0.25)


def test_concurrent_jobs_have_distinct_ids(exporter):
    eventually(lambda: len({job["job_id"] for job in exporter.json()["jobs"]}) == JOBS)


def test_the_rank_that_never_arrives_is_named_by_its_counts(exporter):
    job = settles_on(
        exporter, "absent", "hung", [1], "compute", "is stuck in absent (fault_scenarios.py:"
    )
    metrics = exporter.metrics()

    def numbers(stage):
        labels = {"job_id": job["job_id"], "stage": stage}
        return [s.value for s in metrics.select("gpuvitals_rank_collective_sequence", **labels)]

    assert numbers("enqueued") == [11, 10, 11]  # One barrier, and then the tenth all-reduce.
    assert numbers("completed") == [10, 10, 10]


def test_when_all_entered_different_calls_no_rank_is_blamed_and_the_age_grows(exporter):
    job = settles_on(exporter, "different_calls", "hung", [], "mismatch", "broadcast of 32 bytes")

    def age():
        labels = {"job_id": job["job_id"], "rank": 0}
        return exporter.metrics().value("gpuvitals_rank_progress_age_seconds", **labels)

    before = age()
    eventually(lambda: age() > before, interval=0.25)


def test_a_skipped_collective_is_told_from_a_stuck_rank(exporter):
    settles_on(exporter, "skipping", "hung", [1], "mismatch", "skipped a collective")


def test_a_rank_that_runs_out_of_batches_is_named_as_finished_not_stalled(exporter):
    settles_on(exporter, "uneven_batches", "failed", [0], "exited", "finished after 5 steps")


def test_uneven_batches_under_join_are_a_clean_finish(exporter):
    job = settles_on(exporter, "uneven_batches_joined", "finished", [], None)
    assert [rank["steps"] for rank in job["ranks"]] == [5, 6]
    assert exporter.metrics().select("gpuvitals_job_culprit_info", job_id=job["job_id"]) == []


def test_in_a_mesh_only_the_root_of_the_waiting_is_named(exporter):
    settles_on(exporter, "stuck_in_a_mesh", "hung", [3], "compute", "stuck_in_a_mesh")


def test_in_a_pipeline_the_stage_that_does_not_wait_is_named(exporter):
    settles_on(exporter, "stuck_in_a_pipeline", "hung", [1], "compute", "stuck_in_a_pipeline")


def test_the_rank_that_raised_is_named_and_not_those_that_followed(exporter):
    eventually(lambda: not job_named(exporter, "raising")["running"], PATIENCE)
    settles_on(exporter, "raising", "failed", [2], "exited", "raised ZeroDivisionError in raising")


def test_a_timeout_blames_the_absent_rank_and_not_the_one_that_raised(exporter):
    settles_on(exporter, "timing_out", "failed", [1], "compute", "ended during a hang")


def test_rank_0_hosts_the_store_on_a_port_that_the_job_does_not_use(exporter):
    def meeting_went_well():
        ranks = job_named(exporter, "meeting_on_a_spare_port")["ranks"]
        parts = [part for rank in ranks for part in rank["probe"]["parts"]]
        return [part["status"] for part in parts if part["part"] == "rendezvous"] == ["on", "on"]

    eventually(meeting_went_well, PATIENCE)
