"""Real frameworks and hand-written loops: the steps are theirs, and the late rank is named."""

import json
import os
from pathlib import Path

import pytest

from gpuvitals.probe import probed_environment
from tests.support.exporter import Exporter
from tests.support.launching import JOB_ENV
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

TRAINERS = ("trainer", "trainer_on_zero", "on_lightning")
WITHOUT_LOADER = ("own_optimizer", "inference")
JOBS = ("zero2", "zero3", *TRAINERS, *WITHOUT_LOADER)
PATIENCE = 240


class Runs:
    """Each job as it was when rank 1 was named and when it had ended, and its own counts."""

    def __init__(self, folder, exporter):
        self.folder, self.exporter = folder, exporter
        self.late, self.ended = {}, {}

    def look(self):
        for job in self.exporter.json()["jobs"]:
            name, verdict = job["job_id"].rpartition("-")[0], job["verdict"]
            if not job["running"]:
                self.ended[name] = job
            elif verdict["state"] == "straggler" and job["ranks"][0]["steps"] > 12:
                self.late.setdefault(name, job)
                (self.folder / f"{name}.end").touch()
        assert set(self.ended) == set(JOBS)
        return True

    def truth(self, name, rank=0):
        return json.loads((self.folder / f"{name}.{rank}.json").read_text())


@pytest.fixture(scope="module")
def runs(python, start, tmp_path_factory):
    folder = tmp_path_factory.mktemp("frameworks")
    env = {**JOB_ENV, "MASTER_ADDR": "127.0.0.1", "DS_ACCELERATOR": "cpu", "HOME": str(folder)}
    env["PATH"] = f"{python.parent}:{os.environ['PATH']}"
    env = probed_environment(env, page_dir=f"{folder}/pages")
    with Exporter(env={"GPUVITALS_PAGE_DIR": folder / "pages"}) as exporter:
        start([python, Path(__file__).with_name("jobs.py"), folder], env, folder / "log")
        runs = Runs(folder, exporter)
        eventually(runs.look, PATIENCE, interval=0.5)
        yield runs


@pytest.mark.parametrize("name", JOBS)
def test_the_late_rank_is_named_and_the_steps_are_the_jobs_own(runs, name):
    assert runs.late[name]["verdict"]["ranks"] == [1]
    job = runs.ended[name]
    assert job["verdict"]["state"] == "finished"
    assert [rank["steps"] for rank in job["ranks"]] == [runs.truth(name)["steps"]] * 2


def test_no_part_of_the_probe_fails(runs):
    assert "gpuvitals:" not in (runs.folder / "log").read_text()


@pytest.mark.parametrize("name", ["zero2", "zero3", *TRAINERS])
def test_samples_and_tokens_are_counted_and_added_up_over_the_replicas(runs, name):
    job, truth = runs.ended[name], runs.truth(name)
    rank = job["ranks"][0]
    # A loader may be read one batch ahead.
    assert 0 <= rank["samples"] - truth["samples"] <= 4
    assert rank["tokens"] == (rank["samples"] * 8 if "tokens" in truth else None)
    seconds = sum(job["time_seconds"].values()) - job["time_seconds"]["startup"]
    assert job["samples_per_second"] == pytest.approx(2 * truth["samples"] / seconds, rel=0.15)


@pytest.mark.parametrize("name", TRAINERS)
def test_evaluation_checkpoints_and_the_parts_of_a_step_are_told_apart(runs, name):
    job = runs.ended[name]
    times, rank = job["time_seconds"], job["ranks"][1]
    assert 0.5 <= times["evaluation"] < times["training"]
    assert (0.5 if name == "on_lightning" else 0) < times["checkpoint"] < times["training"]
    assert job["goodput_ratio"] == pytest.approx(times["training"] / sum(times.values()), abs=1e-3)
    # Rank 1 sleeps before its backward pass, in which rank 0 then waits for it.
    assert rank["forward_seconds"] > rank["backward_seconds"] > 0
    assert rank["optimizer_seconds"] > 0


@pytest.mark.parametrize("name", WITHOUT_LOADER)
def test_with_no_loader_its_wait_and_the_samples_are_absent(runs, name):
    job = runs.late[name]
    assert (job["dataloader_wait"], job["breakdown"]["dataloader"]) == (None, None)
    assert (job["samples_per_second"], job["tokens_per_second"]) == (None, None)
    assert not [line for line in job["verdict"]["evidence"] if "loader" in line.lower()]
    series = runs.exporter.metrics().samples
    own = [sample for sample in series if sample.labels.get("job_id") == job["job_id"]]
    assert own
    assert not [s for s in own if "dataloader" in s.name or s.labels.get("phase") == "dataloader"]
