"""From an installed wheel to Prometheus: a DDP job on NCCL reads as what the emulator did."""

import json
import os
import statistics
import subprocess

import pytest

from tests.integration.install.installing import from_a_wheel
from tests.support.emulator import Emulator
from tests.support.exporter import isolated_env
from tests.support.launching import JOB_ENV, torchrun
from tests.support.prometheus import Prometheus
from tests.support.tools import ROOT, free_port
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

TOLERANCE = 0.05
# A launch is long beside the cost of calling it, and short beside the scheduler's time slice.
LAUNCH_SECONDS = 800e-6
LEAST_SAMPLES = 24


def comparisons(prometheus, rank, truth):
    """What Prometheus has and what is true, by name, once there are enough samples."""

    def scraped(name, **labels):
        selector = ",".join(f'{label}="{value}"' for label, value in labels.items())
        rows = prometheus.query(f"gpuvitals_{name}{{{selector}}}")
        assert len(rows) == 1, (name, labels, rows)
        return rows[0][1]

    all_reduce = {"rank": rank, "op": "all_reduce", "backend": "nccl"}
    assert scraped("rank_collective_seconds_count", **all_reduce) >= LEAST_SAMPLES
    assert scraped("rank_cuda_launch_seconds_count", rank=rank) >= LEAST_SAMPLES
    percentiles = statistics.quantiles(truth["all_reduce_seconds"], n=100, method="inclusive")
    return {
        "launch": (scraped("rank_cuda_launch_seconds", rank=rank, quantile=0.5), LAUNCH_SECONDS),
        "loader": (
            scraped("rank_dataloader_wait_seconds", rank=rank, quantile=0.5),
            statistics.median(truth["loader_seconds"]),
        ),
        "free bytes": (scraped("cuda_memory_free_bytes", gpu=rank), truth["free_bytes"]),
        **{
            f"all-reduce p{percent}": (
                scraped("rank_collective_seconds", quantile=percent / 100, **all_reduce),
                percentiles[percent - 1],
            )
            for percent in (50, 90, 99)
        },
    }


def test_prometheus_has_the_jobs_true_latencies_and_free_memory(source, tmp_path):
    settings = {"memory_mib": 4096, "launch_us": LAUNCH_SECONDS * 1e6, "nccl_mb_s": 100}
    emulator = Emulator(tmp_path / "gpus", gpus=2, **settings)
    address = f"127.0.0.1:{free_port()}"
    command = [from_a_wheel(source, tmp_path), "run", f"--web.listen-address={address}", "--"]
    command += [*torchrun(2, emulator.python), "-m", "tests.integration.install.ddp_job"]
    # The path has the tests but not `exporter`, so the only probe is the wheel's.
    env = os.environ | JOB_ENV | isolated_env(tmp_path) | emulator.job_env | {"PYTHONPATH": ROOT}

    def agrees(rank):
        if job.poll() is not None:
            pytest.fail(f"the job ended with status {job.returncode}")
        truth = json.loads((tmp_path / f"truth-{rank}.json").read_text())
        pairs = comparisons(prometheus, rank, truth)
        for name, (scraped, true) in pairs.items():
            assert scraped == pytest.approx(true, rel=TOLERANCE), name
        return pairs

    with (
        Prometheus(tmp_path / "prometheus", [address]) as prometheus,
        subprocess.Popen(command, cwd=tmp_path, env=env) as job,
    ):
        try:
            for rank in (0, 1):
                print(eventually(lambda rank=rank: agrees(rank), timeout=240, interval=1))
        finally:
            job.terminate()
