import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from gpuvitals.devices import reasons
from gpuvitals.devices.health.model import Xid
from gpuvitals.devices.health.recent import RecentValues
from gpuvitals.devices.health.rules import XID_COUNTS_FOR, HealthJudge
from gpuvitals.devices.health.xid_catalogue import CATALOGUE
from gpuvitals.devices.model import Device
from tests.support.tools import ROOT

NOW = 1_800_000_000


def gpu(index=0, **readings):
    return Device(index, f"GPU-{index}", "H100", readings=readings)


def judged(device, xids=(), earlier=()):
    judge = HealthJudge()
    judge.learn([*earlier, device])
    health = judge.judge(device, xids, NOW)
    return health and (health.state, *(reason.code for reason in health.reasons))


@pytest.mark.parametrize(
    ("readings", "expected"),
    [
        ({"ecc_corrected_errors": 9, "remapped_rows_uncorrected": 1}, ("ok",)),
        ({"ecc_lifetime_uncorrected_errors": 3}, ("ok",)),
        ({"ecc_uncorrected_errors": 1}, ("degraded", "uncorrected_ecc")),
        ({"row_remap_pending": 1}, ("degraded", "row_remap_pending")),
        ({"retired_pages_pending": 1}, ("degraded", "page_retirement_pending")),
        ({"row_remap_failed": 1}, ("failed", "row_remap_failed")),
        ({"recovery_action": 4}, ("degraded", "reset_required")),
        ({"recovery_action": 5}, ("degraded", "reset_required")),
        ({"recovery_action": 6}, ("failed", "reset_required")),
        ({"recovery_action": 7}, ("failed", "reset_required")),
        ({"recovery_action": 99}, ("degraded", "reset_required")),
        (
            {"row_remap_pending": 1, "recovery_action": 2},
            ("failed", "reset_required", "row_remap_pending"),
        ),
        ({"clock_events_mask": 0x1 | 0x2 | 0x4}, ("ok",)),
        ({"clock_events_mask": 0x20}, ("degraded", "thermal_slowdown")),
        ({"clock_events_mask": 0x8 | 0x40}, ("degraded", "thermal_slowdown")),
        ({"clock_events_mask": 0x8 | 0x80}, ("degraded", "power_brake")),
        ({"sram_threshold_exceeded": 1}, ("failed", "sram_threshold_exceeded")),
        ({"memory_unrepairable": 1}, ("failed", "memory_unrepairable")),
        ({"channel_repair_pending": 1}, ("degraded", "repair_pending")),
        ({"tpc_repair_pending": 1}, ("degraded", "repair_pending")),
        ({"retired_pages_corrected": 40, "retired_pages_uncorrected": 22}, ("ok",)),
        (
            {"retired_pages_corrected": 40, "retired_pages_uncorrected": 23},
            ("failed", "memory_worn"),
        ),
        ({"remapped_rows_uncorrected": 512}, ("degraded", "memory_worn")),
        ({"fabric_healthy": 0}, ("degraded", "fabric_unhealthy")),
        ({"pcie_link_width": 8, "pcie_link_max_width": 16}, ("ok",)),
        ({"nvlink_links_up": 0, "nvlink_links_down": 12}, ("ok",)),
    ],
)
def test_what_readings_mean(readings, expected):
    assert judged(gpu(**readings)) == expected


def test_a_bare_hardware_slowdown_counts_only_if_it_lasts():
    def state(sampled_at, mask):
        device = replace(gpu(clock_events_mask=mask), sampled_at=sampled_at)
        return [reason.code for reason in judge.judge(device, (), NOW).reasons]

    judge = HealthJudge()
    assert [state(*sample) for sample in ((1, 8), (1, 8), (2, 0), (3, 8))] == [[]] * 4
    assert state(4, 8) == ["hardware_slowdown"]


def test_a_link_is_degraded_once_it_has_been_better():
    before = [gpu(pcie_link_width=16, nvlink_links_up=12)]
    assert judged(gpu(nvlink_links_up=11), earlier=before) == ("degraded", "nvlink_down")
    assert judged(gpu(pcie_link_width=8), earlier=before) == ("degraded", "pcie_narrow")
    assert judged(gpu(pcie_link_width=8, performance_state=8), earlier=before) == ("ok",)


def test_only_gpus_on_a_fabric_are_held_to_their_neighbours_links():
    assert judged(gpu(pcie_link_width=8), earlier=[gpu(1, pcie_link_width=16)]) == ("ok",)
    neighbour = gpu(1, fabric_state=3, nvlink_links_up=18)
    found = judged(gpu(fabric_state=3, nvlink_links_up=17), earlier=[neighbour])
    assert found == ("degraded", "nvlink_down")


@pytest.mark.parametrize("code", [11, 25, 44, 60, 96, 105, 106, 126, 135, 141, 142, 162, 174])
def test_harmless_xids_and_those_of_applications_leave_a_gpu_ok(code):
    assert judged(gpu(), [Xid(code, 1, NOW)]) == ("ok",)


def test_an_xid_counts_for_a_while_by_its_severity():
    assert judged(gpu(), [Xid(13, 500, NOW)]) == ("ok",)
    assert judged(gpu(), [Xid(94, 1, NOW), Xid(4321, 1, NOW)]) == ("degraded", "warning_xid")
    assert judged(gpu(), [Xid(119, 1, NOW - XID_COUNTS_FOR + 1)]) == ("failed", "critical_xid")
    assert judged(gpu(), [Xid(119, 1, NOW - XID_COUNTS_FOR - 1)]) == ("ok",)


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        (reasons.nvml_error(15), ("failed", "gpu_lost")),
        (reasons.MISSING, ("failed", "gpu_lost")),
        (reasons.nvml_error(16), ("failed", "reset_required")),
        (reasons.hung("nvmlDeviceGetPowerUsage"), ("failed", "unresponsive")),
        (reasons.ACCESS_LOST, None),
        (reasons.nvml_error(18), None),
        (reasons.PAUSED, None),
    ],
)
def test_a_gpu_is_not_blamed_for_our_own_lack_of_access(state, expected):
    assert judged(Device(0, "GPU-0", nvml=state)) == expected


SOUND = 0b0001_10101010
FABRIC = [
    ({"fabric_health_mask": SOUND, "fabric_health_summary": 1}, "ok", ""),
    ({"fabric_health_mask": SOUND ^ 0b11}, "degraded", "bandwidth is degraded"),
    ({"fabric_health_mask": SOUND ^ 0b11 << 2}, "degraded", "routes are being recovered"),
    ({"fabric_health_mask": SOUND ^ 0b11 << 4}, "failed", "a route is unhealthy"),
    ({"fabric_health_mask": SOUND ^ 0b11 << 6}, "degraded", "access timeout"),
    ({"fabric_health_mask": 0b0101_10101010}, "failed", "too few of its NVLinks"),
    ({"fabric_health_summary": 2}, "failed", "calls it unhealthy"),
    ({"fabric_health_summary": 3}, "degraded", "capacity is limited"),
    ({"fabric_state": 1}, "failed", "not begun"),
    ({"fabric_state": 2}, "degraded", "still joining"),
    ({"fabric_status": 999}, "failed", "could not join"),
    ({"fabric_state": 0}, "ok", ""),
]


def test_what_the_fabric_reports(make_standin, stepped):
    standin = make_standin(gpus=len(FABRIC))
    for index, (values, _, _) in enumerate(FABRIC):
        standin.set(index, **values)
    for device, (values, state, words) in zip(stepped(standin).devices, FABRIC, strict=True):
        detail = "".join(reason.detail for reason in device.health.reasons)
        assert (device.health.state, words in detail) == (state, True), values
        healthy = None if values.get("fabric_state") == 0 else state == "ok"
        assert device.readings.get("fabric_healthy") == healthy


def test_a_driver_without_the_summary_still_tells_the_mask(standin, stepped):
    standin.set_driver_version("570.148.08")
    standin.set(0, fabric_health_mask=SOUND ^ 0b11 << 4)
    assert stepped(standin).devices[0].health.state == "failed"


@given(st.lists(st.tuples(st.integers(0, 200), st.integers(0, 700)), min_size=1))
def test_recent_values_are_those_of_the_samples_in_the_window(steps):
    recent, now, samples = RecentValues(window=60), 0, []
    for quarters, watts in steps:
        now += quarters / 4
        samples.append((now, watts))
        summary = recent.add(now, {"power_watts": watts})
    inside = [watts for at, watts in samples if int(at) > int(now) - 60]
    expected = {"power_max_watts": max(inside), "power_mean_watts": sum(inside) / len(inside)}
    assert summary == pytest.approx(expected, abs=0.001)


def test_the_manual_lists_every_xid_under_its_severity():
    manual = (ROOT / "docs/health.md").read_text()
    rows = re.findall(r"^\| `(critical|warning|application)` \|.*\| ([\d, -]+) \|$", manual, re.M)
    listed = {
        code: severity
        for severity, spans in rows
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", spans)
        for code in range(int(first), int(last or first) + 1)
    }
    assert listed == {code: description.severity for code, description in CATALOGUE.items()}
