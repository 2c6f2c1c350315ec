"""Alerts and panels over a real exporter whose GPUs fail, each in its own way.

The rule test files cover timing on written series. This proves that the exporter's labels and
values are the ones that the rules look for.
"""

import time

import pytest

from tests.integration.monitoring.shipped import ALERTS, DASHBOARDS, Viewer, panel_titled
from tests.support.exporter import Exporter
from tests.support.prometheus import Prometheus
from tests.support.standin import MIB, StandIn
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

HARDWARE_THERMAL, POWER_BRAKE = 0x40, 0x80
GPUS_BY_ALERT = {
    "GpuVitalsGpuLost": {"1"},
    "GpuVitalsGpuHung": {"2"},
    "GpuVitalsGpuTooHot": {"3"},
    "GpuVitalsThermalThrottling": {"3"},
    "GpuVitalsPowerBrake": {"4"},
    "GpuVitalsMemoryNearlyFull": {"4"},
    "GpuVitalsCriticalXid": {"5"},
    "GpuVitalsUncorrectedEccErrors": {"5"},
    "GpuVitalsRowRemapPending": {"5"},
    "GpuVitalsRowRemapFailed": {"6"},
    "GpuVitalsResetRequired": {"6"},
    "GpuVitalsPcieLinkDegraded": {"7"},
    "GpuVitalsNvlinkDown": {"7"},
    "GpuVitalsFabricUnhealthy": {"7"},
}
ABOUT_A_GPU = [name for name, alert in ALERTS.items() if "$labels.gpu" in str(alert)]


def break_gpus(driver):
    driver.fault("*", gpu=1, error=15)
    driver.fault("nvmlDeviceGetPowerUsage", gpu=2, hang=True)
    driver.set(3, temperature=88, temperature_margin=1, clock_events=HARDWARE_THERMAL)
    driver.set(4, clock_events=POWER_BRAKE, memory_used=80_900 * MIB)
    driver.emit_xid(5, 48)
    driver.set(5, ecc_uncorrected=1, row_remap_pending=1)
    driver.set(6, row_remap_failed=1, recovery_action=1)
    driver.set(7, pcie_width=4, nvlinks_down_mask=1, fabric_status=1)


def matched(prometheus):
    """The GPUs for which each alert's condition holds now."""
    found = {name: prometheus.query(ALERTS[name]["expr"]) for name in ABOUT_A_GPU}
    return {name: {labels["gpu"] for labels, _ in rows} for name, rows in found.items() if rows}


@pytest.fixture(scope="module")
def sick_node(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sick")
    driver = StandIn(folder / "driver", gpus=8)
    driver.set(0, temperature=82505)  # Impossible, and no reason for an alert.
    flags = "--sample.interval=100ms", "--sample.timeout=3s", "--cuda.memory=off"
    with (
        Exporter(*flags, env=driver.env) as exporter,
        Prometheus(folder / "prometheus", [exporter.address]) as prometheus,
    ):
        eventually(lambda: len(exporter.metrics().select("gpuvitals_nvlink_links")) == 16, 60)
        break_gpus(driver)
        yield prometheus


def test_each_fault_meets_the_condition_of_its_own_alert_and_no_other(sick_node):
    deadline = time.monotonic() + 90
    while (found := matched(sick_node)) != GPUS_BY_ALERT and time.monotonic() < deadline:
        time.sleep(1)
    assert found == GPUS_BY_ALERT


def test_the_dashboards_show_the_gpus_that_are_down(sick_node):
    def by_gpu(name, title):
        view = Viewer(sick_node, DASHBOARDS[name], time.time(), span=60, step=1, rate_interval=8)
        rows = view.run(panel_titled(name, title)["targets"][0])
        return {labels.get("gpu"): value for labels, (value,) in rows}

    eventually(lambda: by_gpu("fleet", "GPUs down") == {None: 2}, 90)
    eventually(lambda: by_gpu("fleet", "GPUs that need attention").keys() == {*"1234567"}, 90)
    eventually(lambda: by_gpu("node", "Missing readings") == {"1": 2, "2": 2}, 90)
    health = {"0": 0, "1": 2, "2": 2, "3": 1, "6": 2}
    eventually(lambda: by_gpu("node", "GPUs").items() >= health.items(), 90)


def test_a_lost_gpu_is_not_hidden_by_the_one_that_took_its_index(tmp_path):
    driver = StandIn(tmp_path / "driver", gpus=2)
    lost, other = (gpu.uuid for gpu in driver.gpus)
    with (
        Exporter("--sample.interval=100ms", "--cuda.memory=off", env=driver.env) as exporter,
        Prometheus(tmp_path / "prometheus", [exporter.address]) as prometheus,
    ):

        def shown(name, title, column=0):
            window = {"span": 60, "step": 1, "rate_interval": 8}
            view = Viewer(prometheus, DASHBOARDS[name], time.time(), **window)
            rows = view.run(panel_titled(name, title)["targets"][column])
            return {labels.get("uuid"): value for labels, (value,) in rows}

        eventually(lambda: len(exporter.metrics().select("gpuvitals_power_watts")) == 2, 60)
        driver.remove(0)
        eventually(lambda: len(prometheus.query('gpuvitals_gpu_info{gpu="0"}')) == 2, 90)
        eventually(lambda: shown("fleet", "GPUs down") == {None: 1}, 90)
        eventually(lambda: shown("fleet", "GPUs") == {None: 2}, 90)
        eventually(lambda: shown("node", "GPUs") == {lost: 2, other: 0}, 90)
        eventually(lambda: shown("node", "GPUs", column=2).keys() == {other}, 90)
