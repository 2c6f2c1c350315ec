"""A copy of the released probe, as `install-probe` left it in an image, under this exporter."""

import os
import subprocess

import pytest

from tests.support.exporter import Exporter
from tests.support.launching import JOB_ENV, torchrun
from tests.support.released import released_source
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

JOB = """
import itertools, time, torch, torch.distributed as dist

dist.init_process_group("gloo")
optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.1)
for batch in torch.utils.data.DataLoader(torch.ones(10_000, 1)):
    time.sleep(0.2 + 0.2 * dist.get_rank())
    dist.all_reduce(batch)
    optimizer.step()
"""


def test_its_job_gets_its_verdict_and_signals_that_it_lacks_are_absent(tmp_path):
    bootstrap = released_source(tmp_path) / "gpuvitals" / "probe" / "bootstrap"
    (tmp_path / "job.py").write_text(JOB)
    pages = {"GPUVITALS_PAGE_DIR": str(tmp_path / "pages")}
    env = os.environ | JOB_ENV | pages | {"PYTHONPATH": str(bootstrap)}

    def judged():
        job = exporter.json()["jobs"][0]
        assert (job["verdict"]["state"], job["verdict"]["ranks"]) == ("straggler", [1])
        return job

    with (
        Exporter(env=pages) as exporter,
        subprocess.Popen([*torchrun(2), "job.py"], cwd=tmp_path, env=env) as launcher,
    ):
        try:
            rank = eventually(judged, 120, interval=0.25)["ranks"][0]
            metrics = exporter.metrics()
        finally:
            launcher.terminate()
    assert rank["all_reduce"]["samples"] > 0
    assert rank["probe_overhead_seconds"] > 0
    assert rank["gc_seconds"] is None
    assert metrics.select("gpuvitals_rank_gc_seconds_total") == []
