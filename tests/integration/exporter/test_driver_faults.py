"""The driver as a whole fails: the exporter stays up, says why, and recovers by itself."""

import os
import signal
import subprocess
import time
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest

from gpuvitals.devices import child
from gpuvitals.devices.node import LocalNode
from gpuvitals.settings import Settings
from tests.support.devices import wait_for
from tests.support.standin import StandIn
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("fault", "reason", "remedy"),
    [
        ({"error": 9}, "driver_not_loaded", "modprobe"),
        ({"error": 18}, "version_mismatch", "reboot"),
        ({"hang": "forever"}, "hung", "nvmlInit"),
        ({"crash": True}, "crashed", "nvmlInit"),
    ],
)
def test_a_driver_that_does_not_start_is_named_and_retried(standin, serve, fault, reason, remedy):
    standin.fault("nvmlInit", **fault)
    exporter = serve(standin)

    snapshot, metrics = exporter.json(), exporter.metrics()
    assert snapshot["devices"] == []
    assert remedy in snapshot["driver"]["reason"]
    assert metrics.value("gpuvitals_driver_up") == 0
    assert metrics.value("gpuvitals_driver_unavailable_info", reason=reason) == 1
    assert exporter.get("/health") == b"ok\n"

    standin.clear_faults()
    wait_for(exporter, 3, nvml_status="Available")
    assert exporter.metrics().value("gpuvitals_driver_up") == 1


def test_a_driver_that_takes_longer_than_the_timeout_to_start_comes_up(standin, serve):
    standin.fault("nvmlInit", delay=1.2)
    standin.fault("cuInit", delay=1.2)
    exporter = serve(standin, "--sample.timeout=800ms", cuda="auto")

    wait_for(exporter, 0, nvml_status="Available", cuda_status="Available")


def test_a_slow_start_does_not_delay_the_news_of_a_later_hang(standin, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", standin.env["LD_LIBRARY_PATH"])
    standin.fault("nvmlInit", delay=1.5)
    with closing(LocalNode(Settings(sample_interval=0.05, sample_timeout=1))) as node:
        eventually(lambda: node.sample()[0].state.available)
        standin.fault("nvmlInit", hang=True)
        os.kill(standin.open_sessions()[0], signal.SIGKILL)

        eventually(lambda: node.sample()[0].state.reason == "hung" and standin.hung_calls())
        assert len(standin.events("hang")) == 1


def test_no_reading_from_before_a_hang_is_shown_after_it(standin, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", standin.env["LD_LIBRARY_PATH"])
    with closing(LocalNode(Settings(sample_interval=1, sample_timeout=0.3))) as node:

        def first_gpu():
            return next(iter(node.sample()[1]), None)

        eventually(lambda: (gpu := first_gpu()) and "ecc_corrected_errors" in gpu.readings)
        standin.fault("nvmlDeviceGetComputeRunningProcesses_v3", gpu=0, hang=True)
        eventually(lambda: first_gpu().nvml.reason == "hung")
        standin.set(0, ecc_corrected=7)
        standin.clear_faults()

        readings = eventually(lambda: first_gpu().readings)
        assert readings["ecc_corrected_errors"] == 7


def test_at_a_long_interval_the_next_sample_tries_again(standin, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", standin.env["LD_LIBRARY_PATH"])
    standin.fault("nvmlInit", error=9)
    with closing(LocalNode(Settings(sample_interval=3600, sample_timeout=60))) as node:
        next_sample = time.monotonic() + 3600
        assert node.sample()[0].state.reason == "driver_not_loaded"
        standin.clear_faults()
        monkeypatch.setattr(child, "time", SimpleNamespace(monotonic=lambda: next_sample))

        assert node.sample()[0].restarts == 1


def test_with_no_driver_it_points_to_demo_and_notices_an_installation(tmp_path, serve):
    standin = StandIn(tmp_path / "driver", gpus=1, libraries=())
    exporter = serve(standin, cuda="auto")
    if exporter.json()["devices"]:
        pytest.skip("this machine has a real driver")

    assert "gpuvitals demo" in exporter.json()["driver"]["reason"]
    assert exporter.log().count("gpuvitals demo") == 1

    standin.install()
    wait_for(exporter, 0, nvml_status="Available", cuda_status="Available")


def test_lost_access_differs_from_having_no_gpus(standin, serve):
    exporter = serve(standin)

    standin.fault("*", error=999)

    down = wait_for(exporter, 0, nvml_reason_code="access_lost", uuid=standin.gpus[0].uuid)
    assert "re-create the container" in down["nvml_reason"]
    metrics = exporter.metrics()
    assert [s.value for s in metrics.select("gpuvitals_source_up", source="nvml")] == [0] * 4
    assert metrics.value("gpuvitals_driver_up") == 0


def test_a_driver_with_no_gpus_is_up(tmp_path, serve):
    exporter = serve(StandIn(tmp_path / "driver", gpus=0))

    assert exporter.json()["devices"] == []
    assert exporter.metrics().value("gpuvitals_driver_up") == 1


def test_scrapes_are_answered_before_the_first_sample_ends(standin, serve):
    standin.fault("nvmlInit", hang=True)
    exporter = serve(standin, "--sample.timeout=10m", ready=False)
    eventually(standin.hung_calls)

    assert exporter.get("/health") == b"ok\n"
    with pytest.raises(OSError, match="503"):
        exporter.get("/ready")
    metrics = exporter.metrics()
    assert metrics.value("gpuvitals_driver_unavailable_info", reason="pending") == 1
    assert metrics.value("gpuvitals_last_sample_timestamp_seconds") is None

    standin.clear_faults()
    eventually(lambda: exporter.get("/ready"))


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("call", ["nvmlDeviceGetCount", "nvmlDeviceGetPowerUsage", "cuMemGetInfo"])
def test_it_ends_and_leaves_nothing_with_a_call_stuck(standin, serve, call, how):
    exporter = serve(standin, "--sample.timeout=10m", cuda="hold")
    standin.fault(call, hang="forever")
    eventually(standin.hung_calls)
    children = psutil.Process(exporter.process.pid).children()

    exporter.process.send_signal(how)

    assert exporter.process.wait(30) == (-how if how == signal.SIGKILL else 0)
    assert "Traceback" not in exporter.log()
    assert children
    eventually(lambda: not standin.open_sessions() and not standin.open_contexts())


def test_workers_that_cannot_be_killed_do_not_pile_up(standin, monkeypatch):
    survivors = []
    monkeypatch.setenv("LD_LIBRARY_PATH", standin.env["LD_LIBRARY_PATH"])
    monkeypatch.setattr(subprocess.Popen, "kill", lambda process: survivors.append(process))
    standin.fault("nvmlInit", hang="forever")
    node = LocalNode(Settings(sample_interval=0.01, sample_timeout=0.05))
    try:
        eventually(lambda: node.sample() and len(survivors) == 2)
        for _ in range(60):  # Several times the longest pause between retries.
            driver, _ = node.sample()
            time.sleep(0.01)
        assert (driver.state.reason, driver.restarts, len(survivors)) == ("hung", 1, 2)

        standin.clear_faults()
        survivors[0].send_signal(signal.SIGKILL)
        eventually(lambda: node.sample()[0].state.available)
    finally:
        node.close()
        for process in survivors:
            process.send_signal(signal.SIGKILL)
            process.wait()
