"""A real job under `gpuvitals run`, whose embedded exporter reads the same emulated GPUs."""

import json
import os
import subprocess

import pytest

from tests.support.emulator import Emulator
from tests.support.exporter import GPUVITALS, Metrics, fetch, isolated_env
from tests.support.launching import JOB_ENV, torchrun
from tests.support.standin import MIB, StandIn
from tests.support.tools import free_port
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

HARDWARE_THERMAL, APPLICATION_ERROR = 0x8 | 0x40, 13
JOB = """
import os, torch, torch.distributed as dist

rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
weights = torch.empty((100 + 200 * rank) << 20, dtype=torch.uint8, device="cuda")
optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.1)
while True:
    throttled = rank == 1 and os.path.exists("throttled")
    torch.cuda._sleep(200_000_000 if throttled else 100_000_000)
    dist.all_reduce(weights[:1000])
    optimizer.step()
    torch.cuda.synchronize()
"""


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    """Rank 0 gets GPU 3 and rank 1 gets GPU 0, so that no index matches by chance."""
    emulator = Emulator(tmp_path_factory.mktemp("gpus"), cuda_order=[1, 0, 3, 2], memory_mib=4096)
    for gpu, percent in enumerate((30, 100, 100, 50)):
        emulator.driver.set_gpm(gpu, tensor=percent)
    return emulator


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("job")


@pytest.fixture(scope="module")
def url(emulator, folder):
    address = f"127.0.0.1:{free_port()}"
    (folder / "job.py").write_text(JOB)
    env = os.environ | JOB_ENV | isolated_env(folder) | emulator.job_env
    command = [*GPUVITALS, "run", f"--web.listen-address={address}", "--"]
    command += [*torchrun(2, emulator.python), "job.py"]
    with subprocess.Popen(command, cwd=folder, env=env | {"CUDA_VISIBLE_DEVICES": "2,1"}) as run:
        yield f"http://{address}"
        run.terminate()


def ranks_with_their_gpus(url):
    snapshot = json.loads(fetch(f"{url}/json"))
    devices = {device["uuid"]: device for device in snapshot["devices"]}
    ranks = snapshot["jobs"][0]["ranks"]
    return [(ranks[rank], devices[ranks[rank]["uuid"]]) for rank in (0, 1)]


def test_each_rank_is_tied_to_the_gpu_on_which_nvml_sees_its_memory(emulator, url):
    def tied():
        pairs = ranks_with_their_gpus(url)
        for (rank, device), gpu, mib in zip(pairs, (3, 0), (100, 300), strict=True):
            assert (rank["gpu"], rank["uuid"]) == (gpu, emulator.driver.gpus[gpu].uuid)
            used = mib * MIB + StandIn.CONTEXT_BYTES
            assert (
                Metrics(fetch(f"{url}/metrics").decode()).value(
                    "gpuvitals_memory_used_bytes", gpu=gpu
                )
                == used
            )
            assert [(p["pid"], p["memory_bytes"]) for p in device["processes"]] == [
                (rank["pid"], used)
            ]
        return True

    eventually(tied, timeout=120, interval=0.5)


def test_a_gpus_throttling_and_xid_show_on_its_rank_and_explain_its_lateness(emulator, folder, url):
    eventually(lambda: ranks_with_their_gpus(url), timeout=120)
    emulator.driver.set(0, clock_events=HARDWARE_THERMAL, sm_clock_mhz=100)
    emulator.driver.emit_xid(0, APPLICATION_ERROR)
    (folder / "throttled").touch()  # The emulated GPU does not slow down by itself.

    def shown():
        metrics = Metrics(fetch(f"{url}/metrics").decode())
        uuids = [rank["uuid"] for rank, _ in ranks_with_their_gpus(url)]
        masks = [metrics.value("gpuvitals_throttle_mask", uuid=uuid) for uuid in uuids]
        xids = [metrics.value("gpuvitals_xid_errors_total", uuid=uuid) for uuid in uuids]
        assert [mask == HARDWARE_THERMAL for mask in masks] == [False, True]
        assert xids == [None, 1]
        verdict = json.loads(fetch(f"{url}/json"))["jobs"][0]["verdict"]
        assert (verdict["cause"], verdict["ranks"]) == ("gpu", [1]), verdict
        return True

    eventually(shown, timeout=120, interval=0.5)


def test_a_jobs_tensor_core_use_is_that_of_its_own_gpus_and_its_time_is_counted(url):
    def shown():
        metrics = Metrics(fetch(f"{url}/metrics").decode())
        assert metrics.value("gpuvitals_job_tensor_active_ratio") == pytest.approx(0.4)
        series = metrics.select("gpuvitals_job_time_seconds_total")
        seconds = {sample.labels["activity"]: sample.value for sample in series}
        assert len(seconds) == 7
        assert {name for name in seconds if seconds[name]} == {"startup", "training"}
        goodput = seconds["training"] / sum(seconds.values())
        assert metrics.value("gpuvitals_job_goodput_ratio") == pytest.approx(goodput)
        return True

    eventually(shown, timeout=120, interval=0.5)
