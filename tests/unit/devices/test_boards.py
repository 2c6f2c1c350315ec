"""Each recorded board, scraped. The figures are as `nvidia-smi` printed them; None is its N/A."""

import pytest

from tests.support.prometheus import promtool_complaints
from tests.support.waiting import eventually

MIB, MHZ, PERCENT, MICROSECONDS = 2**20, 1e6, 0.01, 1e-6
_ = None

# fmt: off
BOARDS = ("h100", "h100-loaded", "h100-mig", "h200-mig", "a100", "gb200", "l40s", "rtx4080",
          "rtx4080-loaded")
RECORDED = [
    ("memory_total_bytes", {}, MIB,
     (81559, 81559, 81559, 143771, 40960, 189471, 46068, 16376, 16376)),
    ("memory_reserved_bytes", {}, MIB, (480, 479, 479, 614, 518, 742, 609, 434, 434)),
    ("memory_used_bytes", {}, MIB, (0, 19818, 11125, 16959, 0, 0, 0, 596, 1474)),
    ("memory_free_bytes", {}, MIB,
     (81080, 61263, 69956, 126199, 40443, 188730, 45460, 15348, 14470)),
    ("utilization_ratio", {}, PERCENT, (0, 100, _, _, 0, 0, 0, 0, 7)),
    ("memory_controller_utilization_ratio", {}, PERCENT, (0, 11, _, _, 0, 0, 0, 23, 2)),
    ("encoder_utilization_ratio", {}, PERCENT, (0, 0, _, _, 0, 0, 0, 0, 72)),
    ("decoder_utilization_ratio", {}, PERCENT, (0, 0, _, _, 0, 0, 0, 0, 0)),
    ("temperature_celsius", {}, 1, (29, 59, 53, 36, 33, 27, 29, 43, 46)),
    ("memory_temperature_celsius", {}, 1, (37, 54, 59, 39, 34, 27, _, _, _)),
    ("temperature_margin_celsius", {}, 1, (58, 26, 24, 46, _, 60, 59, _, _)),
    ("slowdown_temperature_celsius", {}, 1, (_, _, _, _, 89, _, _, 96, 96)),
    ("shutdown_temperature_celsius", {}, 1, (_, _, _, _, 92, _, _, 101, 101)),
    ("max_operating_temperature_celsius", {}, 1, (_, _, _, _, 85, _, _, 90, 90)),
    ("sram_threshold_exceeded", {}, 1, (0, 0, 0, 0, 0, 0, 0, _, _)),
    ("memory_unrepairable", {}, 1, (_, 0, 0, 0, _, 0, _, _, _)),
    ("fabric_health_status", {}, 1, (_, _, _, _, _, 1, _, _, _)),
    ("fan_speed_ratio", {}, PERCENT, (_, _, _, _, _, _, _, 0, 0)),
    ("performance_state", {}, 1, (0, 0, 0, 0, 0, 0, 0, 8, 2)),
    ("power_watts", {}, 1, (68.57, 631.95, 433.78, 295.01, 49.68, 165.93, 65.64, 26.2, 84.24)),
    ("power_limit_watts", {}, 1, (700, 700, 700, 700, 400, 1200, 350, 320, 320)),
    ("power_requested_limit_watts", {}, 1, (700, 700, 700, 700, 400, 1200, 350, 320, 320)),
    ("clock_hertz", {"clock": "sm"}, MHZ, (345, 1980, 1980, 1980, 210, 120, 2040, 210, 2805)),
    ("clock_hertz", {"clock": "memory"}, MHZ,
     (2619, 2619, 2619, 3201, 1215, 3996, 9001, 405, 11251)),
    ("clock_hertz", {"clock": "video"}, MHZ, (765, 1545, 1545, 1545, 585, 600, 1725, 1185, 2145)),
    ("clock_max_hertz", {"clock": "sm"}, MHZ,
     (1980, 1980, 1980, 1980, 1410, 2062, 2520, 3165, 3165)),
    ("throttle_active", {"reason": "gpu_idle"}, 1, (1, 0, 0, 0, 1, 1, 1, 1, 0)),
    ("throttle_seconds_total", {"reason": "hw_thermal"}, MICROSECONDS, (0, 0, 0, 0, _, 0, 0, 0, 0)),
    ("ecc_errors_total", {"kind": "uncorrected"}, 1, (0, 0, 0, 0, 0, 0, 0, _, _)),
    ("ecc_lifetime_errors_total", {"kind": "corrected"}, 1, (0, 0, 0, 0, 0, 0, 0, _, _)),
    ("remapped_rows_total", {"kind": "corrected"}, 1, (0, 0, _, _, 0, 0, 0, _, _)),
    ("row_remap_failed", {}, 1, (0, 0, _, _, 0, 0, 0, _, _)),
    ("retired_pages_pending", {}, 1, (_, _, _, _, _, _, _, _, _)),
    ("recovery_action", {}, 1, (0, 0, 0, 0, 0, 0, 0, 0, 0)),
    ("pcie_link_generation", {}, 1, (5, 5, 5, 5, 4, 5, 4, 1, 4)),
    ("pcie_link_max_generation", {}, 1, (5, 5, 5, 5, 4, 5, 4, 4, 4)),
    ("pcie_link_width", {}, 1, (16, 16, 16, 16, 16, 16, 8, 16, 16)),
    ("pcie_replays_total", {}, 1, (150, 9, 9, 0, 0, 0, 0, 0, 0)),
    ("fabric_healthy", {}, 1, (1, 1, 1, 1, _, 1, _, _, _)),
    ("mig_enabled", {}, 1, (0, 0, 1, 1, 0, 0, _, _, _)),
    ("processes", {}, 1, (0, 3, 3, 3, 0, 0, 0, 0, 3)),
    ("health_state", {"state": "ok"}, 1, (1, 1, 1, 1, 1, 1, 1, 1, 1)),
]
# What only some of the recordings show.
RECORDED_FOR_ONE = {
    "h100": [("throttle_seconds_total", {"reason": "power_cap"}, 7015662857 * MICROSECONDS)],
    "h100-loaded": [
        ("nvlink_links", {"state": "up"}, 18),
        ("process_memory_bytes", {"pid": 11345}, 15690 * MIB),
        ("process_sm_utilization_ratio", {"pid": 11345}, 0.99),
    ],
    "h100-mig": [
        ("nvlink_links", {"state": "up"}, _),
        ("mig_info", {"gpu_instance": 2, "profile": "3g.40gb"}, 1),
        ("mig_memory_used_bytes", {"gpu_instance": 2}, 11091 * MIB),
        ("mig_memory_total_bytes", {"gpu_instance": 10}, 9984 * MIB),
        ("mig_processes", {"gpu_instance": 2}, 3),
        ("process_sm_utilization_ratio", {"pid": 21198}, _),
    ],
    "h200-mig": [
        ("mig_info", {"gpu_instance": 2, "profile": "3g.71gb"}, 1),
        ("mig_memory_used_bytes", {"gpu_instance": 2}, 16925 * MIB),
        ("mig_memory_total_bytes", {"gpu_instance": 3}, 33280 * MIB),
    ],
    "gb200": [("throttle_seconds_total", {"reason": "power_cap"}, 2354613 * MICROSECONDS)],
    "rtx4080": [("nvlink_links", {"state": "up"}, _)],
}
# fmt: on


def at_rest(exporter):
    """A scrape from after the rates got their second sample."""
    eventually(lambda: "pending" not in exporter.json()["devices"][0]["absent"].values())
    return exporter.metrics()


@pytest.mark.slow
@pytest.mark.parametrize("board", BOARDS)
def test_a_scrape_matches_the_recording(board, make_standin, serve):
    scrape = at_rest(serve(make_standin(board)))
    column = BOARDS.index(board)
    expected = [
        (name, labels, None if row[column] is None else row[column] * unit)
        for name, labels, unit, row in RECORDED
    ] + RECORDED_FOR_ONE.get(board, [])

    found = {
        (name, str(labels)): scrape.value(f"gpuvitals_{name}", **labels)
        for name, labels, _ in expected
    }
    assert found == pytest.approx({(name, str(labels)): value for name, labels, value in expected})
    assert not scrape.select("gpuvitals_rejected_readings_total")
    assert not scrape.select("gpuvitals_reading_unavailable_info")
    assert promtool_complaints(scrape.text) == ""
