"""The three modes of --cuda.memory, through the real cuda.bindings."""

import os

import psutil
import pytest

from tests.support.devices import device, next_snapshots, wait_for
from tests.support.standin import StandIn
from tests.support.standin.boards import MIB, Mig
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

EXCLUSIVE_PROCESS, PROHIBITED = 3, 2


def gpus_with_a_context(standin):
    return [event.gpu for event in standin.events() if event.kind in ("context", "context_refused")]


def test_auto_reads_an_idle_gpu_once_and_touches_no_other(tmp_path, serve):
    standin = StandIn(tmp_path / "driver", gpus=8, cuda_order=[7, 6, 5, 4, 3, 2, 1, 0])
    standin.set_processes(1, {4242: None})
    standin.set(2, memory_used=300 * MIB)  # A process that our pid namespace cannot see.
    standin.set(3, compute_mode=EXCLUSIVE_PROCESS)
    standin.set(4, compute_mode=PROHIBITED)
    standin.set_mig(5, [Mig(1)])
    standin.set(6, utilization=40)
    exporter = serve(standin, cuda="auto")

    first, *_, last = next_snapshots(exporter, 30)

    codes = [each["cuda_reason_code"] for each in last["devices"]]
    assert codes == [None, "busy", "busy", "compute_mode", "compute_mode", "mig", "busy", None]
    assert all("hold" in each["cuda_reason"] for each in last["devices"][1:7])
    assert [last["devices"][gpu]["device_ordinal"] for gpu in (0, 1, 7)] == [7, 6, 0]
    idle = last["devices"][0]
    assert idle["cuda_sampled_at_unix_ms"] == first["devices"][0]["cuda_sampled_at_unix_ms"]
    assert abs(idle["nvml_free_bytes"] - standin.CONTEXT_BYTES - idle["cuda_free_bytes"]) <= 2 * MIB
    assert gpus_with_a_context(standin) == [0, 7]
    assert standin.open_contexts() == []
    up = exporter.metrics().select("gpuvitals_source_up", source="cuda")
    assert [(sample.labels["gpu"], sample.value) for sample in up] == [("0", 1), ("7", 1)]


def test_auto_drops_the_value_when_a_job_starts(standin, serve):
    exporter = serve(standin, cuda="auto")
    assert device(exporter, 0)["cuda_status"] == "Available"

    standin.set_processes(0, {4242: MIB})
    wait_for(exporter, 0, cuda_reason_code="busy", cuda_free_bytes=None)
    standin.set_processes(0, {})
    wait_for(exporter, 0, cuda_reason_code="too_soon", cuda_free_bytes=None)

    assert gpus_with_a_context(standin).count(0) == 1


def test_auto_gives_way_to_a_job_that_starts_while_cuda_loads(tmp_path, serve):
    standin = StandIn(tmp_path / "driver", gpus=1)
    standin.set_processes(0, {4242: MIB})
    exporter = serve(standin, "--sample.timeout=10m", cuda="auto")
    standin.fault("cuInit", hang=True)
    standin.set_processes(0, {})
    eventually(standin.hung_calls)

    standin.set_processes(0, {4243: MIB})
    wait_for(exporter, 0, cuda_reason_code="busy")
    standin.clear_faults()

    next_snapshots(exporter, 5)
    assert gpus_with_a_context(standin) == []


@pytest.mark.parametrize("mode", ["auto", "hold"])
@pytest.mark.parametrize(
    ("fault", "reason"),
    [({"error": 2}, "driver_error"), ({"hang": "forever"}, "hung"), ({"crash": True}, "crashed")],
)
def test_a_cuda_fault_costs_one_gpu_its_cuda_reading(standin, serve, mode, fault, reason):
    standin.fault("cuMemGetInfo", 1, **fault)
    exporter = serve(standin, cuda=mode)

    wait_for(exporter, 1, cuda_reason_code=reason, nvml_status="Available", cuda_free_bytes=None)
    for gpu in (0, 2, 3):
        wait_for(exporter, gpu, cuda_status="Available")
    assert exporter.metrics().value("gpuvitals_source_up", gpu=1, source="cuda") == 0
    if mode == "auto":
        eventually(lambda: standin.open_contexts() == [])
    else:
        standin.clear_faults()
        wait_for(exporter, 1, cuda_status="Available")


def test_hold_follows_a_busy_gpu_and_leaves_an_exclusive_one(standin, serve):
    standin.set_processes(0, {4242: MIB})
    standin.set(3, compute_mode=EXCLUSIVE_PROCESS)
    exporter = serve(standin, cuda="hold")
    before = device(exporter, 0)["cuda_free_bytes"]

    standin.set(0, memory_used=1024 * MIB)
    wait_for(exporter, 0, cuda_free_bytes=before - 1024 * MIB)
    assert sorted(gpus_with_a_context(standin)) == [0, 1, 2]

    standin.set(2, compute_mode=EXCLUSIVE_PROCESS)
    eventually(lambda: sorted(gpu for _, gpu in standin.open_contexts()) == [0, 1])


def test_cuda_cannot_find_an_mps_daemon(standin, serve, tmp_path):
    serve(standin, cuda="hold", env={"CUDA_MPS_PIPE_DIRECTORY": tmp_path})

    pid, _ = eventually(standin.open_contexts)[0]

    assert not os.path.exists(psutil.Process(pid).environ()["CUDA_MPS_PIPE_DIRECTORY"])


def test_hold_leaves_a_mig_instance_alone_while_nvml_is_down(standin, serve):
    standin.set(0, name="NVIDIA H100 80GB HBM3 MIG 1g.10gb")
    standin.fault("nvmlInit", error=18)
    exporter = serve(standin, cuda="hold")

    wait_for(exporter, 0, cuda_reason_code="mig")
    wait_for(exporter, 3, cuda_status="Available")
    assert 0 not in gpus_with_a_context(standin)


def test_off_never_loads_cuda(standin, serve):
    exporter = serve(standin, cuda="off")

    assert {each["cuda_status"] for each in exporter.json()["devices"]} == {"FeatureDisabled"}
    assert exporter.metrics().select("gpuvitals_source_up", source="cuda") == []
    assert standin.call_count("cu*") == 0


def test_nvml_works_without_cuda(standin, serve):
    standin.fault("cuInit", error=803)
    exporter = serve(standin, cuda="auto")

    without = wait_for(exporter, 0, nvml_status="Available", cuda_fault=True, device_ordinal=None)
    assert "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH" in without["cuda_reason"]

    standin.clear_faults()
    wait_for(exporter, 0, cuda_status="Available", device_ordinal=0)


@pytest.mark.parametrize(("mode", "status"), [("hold", "Available"), ("auto", "Unavailable")])
def test_cuda_works_without_nvml(tmp_path, serve, mode, status):
    standin = StandIn(tmp_path / "driver", gpus=2, cuda_order=[1, 0])
    standin.fault("nvmlInit", error=18)
    exporter = serve(standin, cuda=mode)

    first = wait_for(exporter, 0, cuda_status=status, nvml_reason_code="version_mismatch")
    assert (first["uuid"], first["pci_bus_id"], first["name"]) == standin.gpus[0]
    assert first["device_ordinal"] == 1
    assert bool(gpus_with_a_context(standin)) == (mode == "hold")


@pytest.mark.parametrize(("visible", "ordinals"), [("3,1", [None, 1, None, 0]), ("", [None] * 4)])
def test_a_gpu_hidden_from_cuda_is_a_skip(standin, serve, visible, ordinals):
    devices = serve(standin, cuda="auto", env={"CUDA_VISIBLE_DEVICES": visible}).json()["devices"]

    assert [each["device_ordinal"] for each in devices] == ordinals
    assert (devices[0]["cuda_reason_code"], devices[0]["cuda_fault"]) == ("not_visible", False)
