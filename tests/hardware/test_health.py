"""Health readings of the real GPUs here, against `nvidia-smi`."""

import re
import subprocess

import pytest

from gpuvitals.host.gpu_start import seconds_since_start
from gpuvitals.util.procfs import INITIAL_PID_NAMESPACE, own_pid_namespace
from tests.support.exporter import Exporter

pytestmark = pytest.mark.gpu

# nvidia-smi's name, our key, our units in one of its, and how far two readings may lie apart.
COMPARED = [
    ("ecc.errors.uncorrected.volatile.total", "ecc_uncorrected_errors", 1, 0),
    ("ecc.errors.uncorrected.aggregate.total", "ecc_lifetime_uncorrected_errors", 1, 0),
    ("pcie.link.width.max", "pcie_link_max_width", 1, 0),
    ("pcie.link.gen.max", "pcie_link_max_generation", 1, 0),
    ("power.limit", "power_requested_limit_watts", 1, 0.01),
    ("clocks.max.sm", "max_sm_clock_hertz", 1e6, 0),
    ("clocks.max.memory", "max_memory_clock_hertz", 1e6, 0),
    ("temperature.memory", "memory_temperature_celsius", 1, 15),
    ("fan.speed", "fan_speed_pct", 1, 30),
]


@pytest.fixture(scope="module")
def devices():
    with Exporter("--cuda.memory=off") as exporter:
        return exporter.json()["devices"]


@pytest.mark.parametrize(("name", "key", "unit", "tolerance"), COMPARED)
def test_a_reading_is_nvidia_smis_or_absent_from_both(devices, name, key, unit, tolerance):
    assert devices
    for device in devices:
        query = ["-i", device["uuid"], f"--query-gpu={name}", "--format=csv,noheader,nounits"]
        text = subprocess.check_output(["nvidia-smi", *query], text=True).strip()
        if text[0].isdigit():
            assert device[key] == pytest.approx(float(text) * unit, abs=tolerance)
        else:
            assert device[key] is None


def test_no_call_fails_or_gives_an_impossible_value(devices):
    reasons = {reason for device in devices for reason in device["absent"].values()}
    assert not reasons & {"driver_error", "out_of_range", "timeout"}


def test_the_links_that_are_up_are_nvidia_smis(devices):
    for device in devices:
        query = ["nvidia-smi", "nvlink", "--status", "-i", device["uuid"]]
        text = subprocess.run(query, capture_output=True, text=True).stdout
        up = [int(link) for link in re.findall(r"Link (\d+): (?:[\d.]+ GB/s|Sleep)", text)]
        assert [link["link"] for link in device["nvlinks"] if link["up"]] == up


def test_the_kernel_tells_when_each_gpu_was_started(devices):
    if own_pid_namespace("/proc") != INITIAL_PID_NAMESPACE:
        pytest.skip("kernel threads are hidden from this pid namespace")
    with Exporter("--cuda.memory=off"):  # Without persistence mode, a GPU runs only while open.
        ages = [seconds_since_start(device["pci_bus_id"], "/sys", "/proc") for device in devices]
    assert all(age is not None and age >= 0 for age in ages)
