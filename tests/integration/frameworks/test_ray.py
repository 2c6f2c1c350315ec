"""Ray Train kills its workers when they are done, and catches their exceptions."""

import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support.exporter import GPUVITALS, Exporter
from tests.support.launching import JOB_ENV
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def test_a_run_that_succeeds_has_finished_and_one_that_raises_names_its_rank(
    python, start, tmp_path
):
    interfaces = psutil.net_if_stats()
    assert [name for name in interfaces if interfaces[name].isup] == ["lo"]
    pages = {"GPUVITALS_PAGE_DIR": tmp_path / "pages"}
    env = {**JOB_ENV, **pages, "HOME": tmp_path, "RAY_USAGE_STATS_ENABLED": 0}
    env["RAY_worker_register_timeout_seconds"] = 600  # A busy machine starts them slowly.
    env["RAY_worker_niceness"] = 0  # By default they give way to every other process.
    # Ray's sockets are in this folder, and their paths must be short.
    with tempfile.TemporaryDirectory(dir="/tmp") as sockets, Exporter(env=pages) as exporter:
        job = [python, Path(__file__).with_name("ray_job.py"), tmp_path, sockets]
        assert start([*GPUVITALS, "run", "--no-serve", *job], env, tmp_path / "log").wait() == 0

        def ended_jobs():
            jobs = exporter.json()["jobs"]
            assert [job["running"] for job in jobs] == [False, False]
            return sorted(jobs, key=lambda job: job["started_at_unix_ms"])

        good, bad = eventually(ended_jobs)
    assert good["verdict"]["state"] == "finished"
    assert [(rank["steps"], rank["batches"]) for rank in good["ranks"]] == [(12, 12)] * 2
    assert (bad["verdict"]["state"], bad["verdict"]["ranks"]) == ("failed", [1])
    assert "raised ValueError in train (ray_job.py:" in bad["verdict"]["summary"]
