"""`pytest -m gpu -s tests/hardware/test_probe.py`, with a CUDA build of torch and a C compiler.

The NCCL scenarios, in tests/integration/harm and nccl, run on the emulator as well.
"""

import statistics
import subprocess

import pytest

from tests.support.launching import PYTHON, run_scenarios

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

LAUNCHES = 200
CUDA_NOT_INITIALIZED = 3


@pytest.fixture(scope="module")
def gpus():
    program = "import torch; print(torch.cuda.device_count())"
    count = int(subprocess.check_output([PYTHON, "-c", program]))
    if not count:
        pytest.fail("this torch cannot use the GPU: install a CUDA build")
    return count


@pytest.fixture(scope="module")
def jobs(gpus, tmp_path_factory):
    names = ("canary", "cupti", "cpu_job", "memory", "gate")
    return run_scenarios("hardware", tmp_path_factory.mktemp("gpu"), *names)


@pytest.mark.parametrize("method", ["canary", "cupti"])
def test_launch_latency_is_near_the_profilers_and_the_profiler_still_works(jobs, method):
    job = jobs[method]
    kernels, theirs = job.result
    ours = statistics.median(job.page.seconds("cuda_launch", method=method))
    print(f"{method}: {ours * 1e6:.2f} µs; torch.profiler: {theirs * 1e6:.2f} µs")
    assert (kernels, job.warnings) == (LAUNCHES, [])
    # The profiler times the runtime's call around the driver's, and adds to it.
    assert theirs / 4 < ours < theirs * 1.5


def test_a_cpu_job_on_a_gpu_machine_never_initialises_cuda(jobs):
    assert jobs["cpu_job"].page.header["steps"] == 3
    assert jobs["cpu_job"].result == CUDA_NOT_INITIALIZED


def test_memory_agrees_with_torch(jobs):
    uuid, (free, total), allocated = jobs["memory"].result
    (device,) = jobs["memory"].page.devices
    assert (device["uuid"], device["cuda_total"], device["out_of_memory"]) == (uuid, total, 1)
    assert device["cuda_free"] == pytest.approx(free, rel=0.02)
    assert device["peak_allocated"] == allocated


def test_the_gate_that_cupti_must_pass_to_become_the_default(jobs):
    costs, kernels = jobs["gate"].result
    print({state: f"{seconds * 1e6:.2f} µs" for state, seconds in costs.items()})
    assert len(jobs["gate"].page.seconds("cuda_launch", method="cupti")) >= LAUNCHES
    assert kernels == LAUNCHES
    assert costs["idle"] < 1.02 * costs["unattached"]
    assert costs["unsubscribed"] < 1.02 * costs["unattached"]
    assert costs["active"] < 1.25 * costs["unattached"]
