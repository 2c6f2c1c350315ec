"""The place in the code that a real exporter names, in real jobs on gloo and emulated NCCL."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.emulator import Emulator
from tests.support.exporter import Exporter
from tests.support.launching import JOB_ENV, PYTHON
from tests.support.tools import ROOT
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("slow_places.py")
PATIENCE = 90


@contextlib.contextmanager
def launched(python, backend, folder, env):
    paths = os.pathsep.join([str(ROOT), str(ROOT / "exporter")])
    env = {**os.environ, **JOB_ENV, **env, "PYTHONPATH": paths}
    options = {"env": env, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen([python, SCRIPT, backend, folder], **options) as launcher:
        try:
            yield launcher
        finally:
            os.killpg(launcher.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def verdict_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slow_places")
    emulator, pages = Emulator(folder / "gpus"), {"GPUVITALS_PAGE_DIR": str(folder / "pages")}
    with (
        launched(PYTHON, "gloo", folder, pages) as gloo,
        launched(emulator.python, "nccl", folder, {**emulator.job_env, **pages}) as nccl,
        Exporter(env={**emulator.env, **pages}) as exporter,
    ):
        pids = {"gloo": gloo, "nccl": nccl}
        pids = {backend: json.loads(job.stdout.readline()) for backend, job in pids.items()}

        def verdict_of(backend, name):
            jobs = {rank["pid"]: job for job in exporter.json()["jobs"] for rank in job["ranks"]}
            assert pids[backend][name] in jobs
            return jobs[pids[backend][name]]["verdict"]

        yield verdict_of


def slow_line_of(function):
    """The script marks it with the function's name."""
    lines = SCRIPT.read_text().splitlines()
    (number,) = [n for n, line in enumerate(lines, 1) if line.endswith(f"  # {function}")]
    return {"file": str(SCRIPT), "line": number, "function": function}


@pytest.mark.parametrize(
    ("backend", "name", "said", "function"),
    [
        ("gloo", "slow_line", ("straggler", [1], "compute"), "augment_on_cpu"),
        ("nccl", "slow_line", ("straggler", [1], "compute"), "augment_on_cpu"),
        ("gloo", "no_loader", ("straggler", [1], "compute"), "get_batch"),
        ("nccl", "no_loader", ("straggler", [1], "compute"), "get_batch"),
        ("gloo", "slow_loader", ("straggler", [1], "dataloader"), "decode_image"),
        ("nccl", "slow_workers", ("straggler", [1], "dataloader"), "decode_image"),
        ("gloo", "one_step_in_five", ("straggler", [1], "compute"), "upload_metrics"),
        ("gloo", "all_starved", ("slow", [], "dataloader"), "decode_image"),
        ("gloo", "all_slower", ("slow", [], "slowdown"), "augment_on_cpu"),
    ],
)
def test_the_slow_function_is_named_with_its_file_and_line(
    verdict_of, backend, name, said, function
):
    def check():
        verdict = verdict_of(backend, name)
        assert (verdict["state"], verdict["ranks"], verdict["cause"]) == said
        assert verdict["location"] == slow_line_of(function)
        assert f" in {function} (slow_places.py:" in verdict["evidence"][-1]
        return True

    eventually(check, PATIENCE, interval=0.25)


def test_a_host_that_waits_for_a_slow_gpu_is_said_to_and_no_line_is_named(verdict_of):
    def check():
        verdict = verdict_of("nccl", "slow_gpu")
        assert (verdict["state"], verdict["ranks"], verdict["location"]) == ("straggler", [1], None)
        assert "rank 1's host waits for its GPU" in verdict["evidence"][-1]
        return True

    eventually(check, PATIENCE, interval=0.25)
