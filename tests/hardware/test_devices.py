"""The device readings on real hardware, against nvidia-smi and torch. GPU 0 must be idle."""

import json
import subprocess
import sys
from contextlib import contextmanager

import pytest

import gpuvitals
from tests.support.devices import next_snapshots
from tests.support.exporter import GPUVITALS, Exporter
from tests.support.prometheus import promtool_complaints
from tests.support.tools import ROOT
from tests.support.waiting import eventually

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

MIB = 2**20
# Our key: nvidia-smi's field, its unit in ours, and how far two readings a moment apart may differ.
COMPARED = {
    "nvml_total_bytes": ("memory.total", MIB, MIB),
    "nvml_reserved_bytes": ("memory.reserved", MIB, MIB),
    "nvml_used_bytes": ("memory.used", MIB, 16 * MIB),
    "nvml_free_bytes": ("memory.free", MIB, 16 * MIB),
    "gpu_utilization_pct": ("utilization.gpu", 1, 10),
    "memory_utilization_pct": ("utilization.memory", 1, 10),
    "temperature_celsius": ("temperature.gpu", 1, 3),
    "power_watts": ("power.draw", 1, 30),
    "power_limit_watts": ("enforced.power.limit", 1, 1),
    "sm_clock_hertz": ("clocks.sm", 1e6, 200e6),
    "memory_clock_hertz": ("clocks.mem", 1e6, 200e6),
}
JOB = """
import json, select, sys, torch
held = torch.empty(2**30, dtype=torch.uint8, device="cuda")
matrix = torch.randn(4096, 4096, device="cuda")
(matrix @ matrix).sum().item()
print(json.dumps([f"GPU-{torch.cuda.get_device_properties(0).uuid}", *torch.cuda.mem_get_info()]))
sys.stdout.flush()
while not select.select([0], [], [], 0 if sys.argv[1] == "busy" else 1)[0]:
    if sys.argv[1] == "busy":
        (matrix @ matrix).sum().item()
"""


def smi(query, *fields):
    command = ["nvidia-smi", f"--query-{query}={','.join(fields)}", "--format=csv,noheader,nounits"]
    lines = subprocess.check_output(command, text=True).splitlines()
    return [dict(zip(fields, line.split(", "), strict=True)) for line in lines]


@contextmanager
def job(mode):
    """Holds 1 GiB on CUDA device 0. Gives its UUID, and the free and total bytes that it saw."""
    command = [sys.executable, "-c", JOB, mode]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield json.loads(process.stdout.readline())


def device(exporter, uuid):
    (found,) = [each for each in exporter.json()["devices"] if each["uuid"] == uuid]
    return found


def agrees_with_nvidia_smi(exporter):
    fields = [field for field, _, _ in COMPARED.values()]
    for row in smi("gpu", "index", "uuid", "name", "pci.bus_id", *fields):
        ours = device(exporter, row["uuid"])
        assert (str(ours["index"]), ours["name"]) == (row["index"], row["name"])
        assert ours["pci_bus_id"] == row["pci.bus_id"]
        for key, (field, unit, tolerance) in COMPARED.items():
            if row[field].startswith("["):  # [N/A] or [Not Supported]
                assert ours[key] is None, key
            else:
                assert ours[key] == pytest.approx(float(row[field]) * unit, abs=tolerance), key
    return True


def test_an_idle_gpu_is_read_once_and_no_context_stays():
    with Exporter() as exporter:
        eventually(lambda: agrees_with_nvidia_smi(exporter))
        eventually(lambda: "pending" not in exporter.json()["devices"][0]["absent"].values())
        first, *_, last = (each["devices"][0] for each in next_snapshots(exporter, 5))
        skips = exporter.metrics().select("gpuvitals_source_unavailable_info", source="cuda")

    if {"scheduler", "recently_used"} & {skip.labels["reason"] for skip in skips}:
        pytest.skip("this node has a scheduler, so an idle GPU is not read at once")
    assert last["cuda_status"] == "Available", last["cuda_reason"]
    assert last["cuda_sampled_at_unix_ms"] == first["cuda_sampled_at_unix_ms"]
    assert 0 < last["nvml_free_bytes"] - last["cuda_free_bytes"] < 1024 * MIB
    assert last["processes"] == []
    assert last["energy_joules"] is None or last["energy_joules"] > first["energy_joules"]
    assert set(last["absent"].values()) <= {"not_supported", "no_permission"}


def test_promtool_has_nothing_to_say():
    with Exporter("--cuda.memory=off") as exporter:
        assert promtool_complaints(exporter.metrics().text) == ""


def test_a_busy_gpu_is_read_without_a_context():
    with job("busy") as (uuid, _, _), Exporter() as exporter:
        eventually(lambda: device(exporter, uuid)["gpu_utilization_pct"] in range(51, 101))
        eventually(lambda: agrees_with_nvidia_smi(exporter))
        busy = device(exporter, uuid)
        listed = [row for row in smi("compute-apps", "gpu_uuid", "pid") if row["gpu_uuid"] == uuid]

    assert (busy["cuda_reason_code"], busy["device_ordinal"]) == ("busy", 0)
    assert [str(process["pid"]) for process in busy["processes"]] == [row["pid"] for row in listed]
    assert len(listed) <= 1
    assert busy["nvml_used_bytes"] > 1024 * MIB


def test_hold_agrees_with_torch():
    with Exporter("--cuda.memory=hold") as exporter, job("still") as (uuid, free, total):
        close = pytest.approx(free, abs=16 * MIB)
        eventually(lambda: device(exporter, uuid)["cuda_free_bytes"] == close)
        assert device(exporter, uuid)["cuda_total_bytes"] == total


def test_sample_device_finds_the_gpu_that_torch_calls_0():
    with job("still") as (uuid, _, _):
        sample = gpuvitals.sample_device(0)

    assert (sample.uuid, sample.nvml_status) == (uuid, "Available")
    assert sample.nvml_used_bytes > 1024 * MIB


def test_a_capture_of_this_machine_replays(tmp_path):
    capture = tmp_path / "capture.json"
    capture.write_bytes(subprocess.check_output([*GPUVITALS, "capture"], cwd=ROOT))

    with Exporter(f"--replay={capture}", command="demo") as replay:
        totals = [each["nvml_total_bytes"] // MIB for each in replay.json()["devices"]]

    assert totals == [int(row["memory.total"]) for row in smi("gpu", "memory.total")]
    assert all(row["uuid"] not in capture.read_text() for row in smi("gpu", "uuid"))
