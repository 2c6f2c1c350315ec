"""A PCIe link is judged against what both of its ends can do, and by its errors."""

import pytest
from msgspec.structs import replace

from gpuvitals.devices.health.model import Health, HealthReason
from tests.support.sysfs import write


def lasting(rig):
    rig.sample()
    return rig.says(after=20)


def test_a_busy_gpu_that_stays_at_gen2_is_degraded_until_it_is_seen_at_full_speed(rig):
    rig.set(1, pcie_link_generation=2)
    assert rig.says() == ("ok",)  # The reading may be from before it got busy.
    assert rig.says(after=20) == ("degraded", ("pcie_slow", "GPU 1"))
    assert "runs at Gen2, where both ends can do Gen5" in rig.node.faults[0].detail
    assert [device.health.state for device in rig.assessed] == ["ok", "degraded", "ok", "ok"]

    rig.set(1, gpu_utilization_pct=0, performance_state=8, pcie_link_generation=1)
    assert lasting(rig)[0] == "degraded"
    rig.set(1, pcie_link_generation=5)
    assert rig.says() == ("ok",)


def test_a_gpu_that_came_up_at_x4_in_an_x16_slot_is_degraded(rig):
    rig.set(2, pcie_link_width=4, gpu_utilization_pct=0)
    assert lasting(rig) == ("degraded", ("pcie_narrow", "GPU 2"))
    assert rig.assessed[2].health.reasons[0].code == "pcie_narrow"
    assert rig.metrics().value("gpuvitals_pcie_link_expected_width", gpu=2) == 16


@pytest.mark.parametrize(
    ("readings", "slot"),
    [
        ({"gpu_utilization_pct": 0, "pcie_link_generation": 1}, {}),
        ({"performance_state": 8, "pcie_link_generation": 1, "pcie_link_width": 8}, {}),
        ({"pcie_link_width": 4}, {"max_link_width": 4}),
        ({"pcie_link_generation": 3}, {"max_link_speed": "8 GT/s"}),
        ({"pcie_link_generation": 4, "pcie_link_max_generation": 4}, {}),
        ({"pcie_link_width": 8}, {"vendor": "0x1b36", "max_link_width": 32}),
        ({"pcie_link_width": 8}, {"max_link_width": 255, "max_link_speed": "Unknown"}),
    ],
    ids=["idle", "asleep", "narrow slot", "old slot", "capped", "emulated slot", "unknown slot"],
)
def test_a_link_that_is_as_it_should_be_is_ok(rig, readings, slot):
    rig.set(0, **readings)
    write(rig.gpus[0].slot.folder, **slot)
    assert lasting(rig) == ("ok",)


def test_a_narrow_slot_clears_a_gpu_that_has_fewer_lanes_than_its_peers(rig):
    narrow = Health("degraded", (HealthReason("pcie_narrow", "degraded", "8 of 16 lanes."),))
    rig.devices[0] = replace(rig.devices[0], health=narrow)
    rig.set(0, pcie_link_width=8)
    assert lasting(rig) == ("degraded", ("pcie_narrow", "GPU 0"))
    rig.gpus[0].slot.link(width=8, of="max")
    assert (rig.says(), rig.assessed[0].health) == (("ok",), Health())


def test_a_narrow_link_above_a_switch_counts_against_the_gpu_behind_it(rig):
    switch = rig.gpus[1].slot.folder.parent
    write(switch, current_link_width=8)
    assert lasting(rig) == (
        "degraded",
        ("pcie_narrow", f"the PCIe bridge at 0000{switch.name.upper()}"),
    )
    assert [device.health.state for device in rig.assessed] == ["ok", "degraded", "ok", "ok"]


def test_an_adapters_slow_link_is_named_by_the_adapter(rig):
    rig.ports[3].adapter.link(generation=3)
    assert lasting(rig) == ("degraded", ("pcie_slow", "mlx5_3"))


@pytest.mark.parametrize(
    ("errors", "at_boot", "on_rising", "later"),
    [
        ({"correctable": 5}, "ok", "ok", "ok"),
        ({"correctable": 500}, "ok", "degraded", "ok"),
        ({"nonfatal": 1}, "ok", "degraded", "ok"),
        ({"fatal": 1}, "degraded", "failed", "degraded"),
    ],
)
def test_errors_count_by_severity_and_age(rig, errors, at_boot, on_rising, later):
    rig.sample()
    rig.gpus[0].slot.errors(**errors)
    metrics = rig.metrics()
    ((severity, count),) = errors.items()
    assert metrics.value("gpuvitals_pcie_errors_total", kind="bridge", severity=severity) == count
    assert (rig.node.state, rig.assessed[0].health.state) == (on_rising, on_rising)
    assert rig.sample(after=901).state == later
    rig.restart()
    assert rig.sample().state == at_boot


def test_a_storm_of_replays_degrades_a_gpu_where_the_kernel_counts_nothing(rig):
    rig.set(0, pcie_replays=150)
    assert rig.says() == ("ok",)
    rig.set(0, pcie_replays=950)
    assert rig.says() == ("degraded", ("pcie_errors", "GPU 0"))
    assert "800 replays" in rig.node.faults[0].detail
