import psutil
import pytest

from tests.support.standin import Process
from tests.support.waiting import eventually

MIB = 2**20
SLOWEST_CHANGING = 10  # Samples.

SCRIPTED = [
    ("ecc_corrected", 11, "ecc_errors_total", {"kind": "corrected"}, 11),
    ("ecc_uncorrected", 12, "ecc_errors_total", {"kind": "uncorrected"}, 12),
    ("ecc_corrected_lifetime", 13, "ecc_lifetime_errors_total", {"kind": "corrected"}, 13),
    ("ecc_uncorrected_lifetime", 14, "ecc_lifetime_errors_total", {"kind": "uncorrected"}, 14),
    ("remapped_rows_corrected", 15, "remapped_rows_total", {"kind": "corrected"}, 15),
    ("remapped_rows_uncorrected", 16, "remapped_rows_total", {"kind": "uncorrected"}, 16),
    ("row_remap_pending", 1, "row_remap_pending", {}, 1),
    ("row_remap_failed", 0, "row_remap_failed", {}, 0),
    ("retired_pages_corrected", 17, "retired_pages_total", {"kind": "corrected"}, 17),
    ("retired_pages_uncorrected", 18, "retired_pages_total", {"kind": "uncorrected"}, 18),
    ("retired_pages_pending", 1, "retired_pages_pending", {}, 1),
    ("recovery_action", 4, "recovery_action", {}, 4),
    ("power_violation_ns", 1_500_000_000, "throttle_seconds_total", {"reason": "power_cap"}, 1.5),
    ("thermal_violation_ns", 2 * 10**9, "throttle_seconds_total", {"reason": "thermal"}, 2),
    ("sw_thermal_ns", 3 * 10**9, "throttle_seconds_total", {"reason": "sw_thermal"}, 3),
    ("hw_thermal_ns", 4 * 10**9, "throttle_seconds_total", {"reason": "hw_thermal"}, 4),
    ("hw_power_brake_ns", 5 * 10**9, "throttle_seconds_total", {"reason": "hw_power_brake"}, 5),
    ("clock_events", 0x44, "throttle_active", {"reason": "hw_thermal"}, 1),
    ("power_limit_mw", 650_000, "power_requested_limit_watts", {}, 650),
    ("fan_speed", 104, "fan_speed_ratio", {}, 1.04),
    ("temperature_margin", -2, "temperature_margin_celsius", {}, -2),
    ("encoder_utilization", 21, "encoder_utilization_ratio", {}, 0.21),
    ("decoder_utilization", 22, "decoder_utilization_ratio", {}, 0.22),
    ("nvlinks_down_mask", 0b101, "nvlink_links", {"state": "down"}, 2),
    ("nvlink_tx_kib", 2**40, "nvlink_bytes_total", {"direction": "tx"}, 2**50),
    ("nvlink_rx_kib", 1800, "nvlink_bytes_total", {"direction": "rx"}, 1800 * 1024),
    ("vgpu_licensed", 1, "vgpu_licensed", {}, 1),
]


def test_each_scripted_value_reaches_its_series_in_base_units(standin, stepped):
    standin.set(0, **{name: value for name, value, *_ in SCRIPTED})
    scrape = stepped(standin).metrics()
    found = {name: scrape.value(f"gpuvitals_{m}", **labels) for name, _, m, labels, _ in SCRIPTED}
    assert found == {name: expected for name, *_, expected in SCRIPTED}


def test_slow_readings_are_read_in_every_tenth_sample(standin, stepped):
    node = stepped(standin)
    standin.set(0, pcie_replays=151, temperature=70)
    assert node.sample().readings["temperature_celsius"] == 70
    assert node.sample(SLOWEST_CHANGING - 1).readings["pcie_replays"] == 151
    node.sample(29)
    assert standin.call_count("nvmlDeviceGetTemperature") == 40
    # A very slow machine adds readings, as they are also due after ten seconds.
    assert 4 <= standin.call_count("nvmlDeviceGetPcieReplayCounter") < 15
    assert standin.call_count("nvmlDeviceGetMaxPcieLinkWidth") == 1


def test_failing_health_calls_cost_only_their_own_readings(standin, stepped):
    node = stepped(standin)
    standin.fault("nvmlDeviceGetFieldValues", error=999)
    device = node.sample(SLOWEST_CHANGING)
    assert "ecc_corrected_errors" not in device.readings
    assert device.absent["ecc_corrected_errors"] == "driver_error"
    assert (device.readings["power_watts"], device.readings["pcie_replays"]) == (68.57, 150)
    standin.clear_faults()
    assert node.sample(SLOWEST_CHANGING).readings["ecc_corrected_errors"] == 0


def test_no_slow_reading_from_before_a_fault_is_shown_after_it(make_standin, stepped):
    standin = make_standin(gpus=2)
    node = stepped(standin)
    standin.fault(gpu=0, error=15)
    assert node.sample().readings == {}
    standin.set(0, pcie_replays=0)
    standin.clear_faults()
    assert node.sample().readings["pcie_replays"] == 0


def test_marks_for_no_value_are_dropped(standin, stepped):
    marks = {"ecc_corrected": -1, "remapped_rows_corrected": 2**32 - 1, "power_violation_ns": -1}
    standin.set(0, **marks, memory_temperature=0, performance_state=32, nvlink_tx_kib=-1)
    absent = stepped(standin).devices[0].absent
    assert {key for key, reason in absent.items() if reason == "out_of_range"} == {
        "ecc_corrected_errors",
        "remapped_rows_corrected",
        "throttle_power_cap_seconds",
        "memory_temperature_celsius",
        "performance_state",
        "nvlink_tx_bytes",
    }


def test_memory_temperature_survives_the_driver_naming_the_wrong_type(standin, stepped):
    standin.set(0, memory_temperature_type=3)
    assert stepped(standin).devices[0].readings["memory_temperature_celsius"] == 37


def test_counts_are_as_wide_as_the_header_says(standin, stepped):
    standin.set(0, ecc_corrected=9_600_000_000, ecc_uncorrected_lifetime=2**40)
    standin.set(0, nvlink_tx_kib=2**54, clock_events=1 << 40 | 0x20)
    node = stepped(standin)
    scrape = node.metrics()
    assert scrape.value("gpuvitals_ecc_errors_total", kind="corrected") == 9_600_000_000
    assert scrape.value("gpuvitals_ecc_lifetime_errors_total", kind="uncorrected") == 2**40
    assert scrape.value("gpuvitals_nvlink_bytes_total", direction="tx") == 2**64
    assert scrape.value("gpuvitals_throttle_active", reason="sw_thermal") == 1
    assert not node.devices[0].rejected


@pytest.mark.parametrize("has_version", [0, 1])
def test_unrepairable_memory_is_read_in_both_of_nvidias_layouts(has_version, standin, stepped):
    standin.set(0, memory_unrepairable=0, unrepairable_has_version=has_version)
    node = stepped(standin)
    assert node.devices[0].readings["memory_unrepairable"] == 0
    standin.set(0, memory_unrepairable=1)
    standin.emit_xid(0, 64)
    assert node.sample().readings["memory_unrepairable"] == 1, "an XID has it read at once"


def test_a_jetsons_uuid_is_spelled_as_cuda_spells_it(standin, stepped):
    standin.set(0, uuid=standin.gpus[0].uuid.removeprefix("GPU-"))
    assert stepped(standin).devices[0].uuid == standin.gpus[0].uuid


@pytest.mark.parametrize(
    ("version", "seconds"),
    [("570.148.08", None), ("575.51.03", 7), ("580.65.06", 7), ("580.82.07", 7)],
)
def test_throttle_times_are_read_under_each_drivers_own_ids(version, seconds, standin, stepped):
    standin.set_driver_version(version)
    standin.set(0, hw_thermal_ns=7 * 10**9)
    assert stepped(standin).devices[0].readings.get("throttle_hw_thermal_seconds") == seconds


def test_an_old_driver_loses_only_what_it_lacks(make_standin, stepped):
    lacking = ["nvmlGpm*", "*EventReasons", "*FabricInfoV", "*MarginTemperature"]
    readings = stepped(make_standin(missing=lacking)).settle().devices[0].readings
    assert (readings["clock_events_mask"], readings["fabric_healthy"]) == (1, 1)
    assert readings["pcie_tx_bytes_per_second"] == 502 * 1024
    assert not {"sm_active_pct", "temperature_margin_celsius"} & readings.keys()


@pytest.mark.parametrize(
    ("board", "scripted", "expected"),
    [
        (
            "a100",
            {"crc_flit_errors": 1, "crc_data_errors": 2, "replay_errors": 3, "recovery_errors": 4},
            {"crc_flit": 1, "crc_data": 2, "replay": 3, "recovery": 4},
        ),
        (
            "h100",
            {"link_crc_errors": 1, "link_replays": 2, "link_recoveries": 3},
            {"crc": 18, "replay": 36, "recovery": 54},
        ),
        (
            "gb200",
            {"symbol_errors": 2, "recovery_events": 1},
            {"symbol": 36, "recovery": 18, "receive": 0},
        ),
    ],
)
def test_each_generations_nvlink_errors_cover_all_links(
    board, scripted, expected, make_standin, stepped
):
    standin = make_standin(board)
    standin.set(0, **{f"nvlink_{name}": value for name, value in scripted.items()})
    errors = stepped(standin).metrics().select("gpuvitals_nvlink_errors_total")
    assert {sample.labels["kind"]: sample.value for sample in errors} == expected


def test_nvlink_throughput_comes_from_the_counters_without_gpm(make_standin, stepped):
    standin = make_standin("a100")
    node = stepped(standin).settle()
    standin.set(0, nvlink_tx_kib=3_000_000, nvlink_rx_kib=1_000_000)
    eventually(lambda: node.sample().readings["nvlink_tx_bytes_per_second"], interval=0)
    readings = node.devices[0].readings
    ratio = readings["nvlink_tx_bytes_per_second"] / readings["nvlink_rx_bytes_per_second"]
    assert ratio == pytest.approx(3)

    standin.set(0, nvlink_tx_kib=0)  # The counters start again after a reset.
    key = "nvlink_tx_bytes_per_second"
    absences = [node.sample().absent.get(key) for _ in range(6)]
    assert list(filter(None, absences)) == ["pending"]
    assert node.devices[0].readings[key] == 0
    assert not node.devices[0].rejected


@pytest.mark.slow
def test_a_stuck_pcie_measurement_holds_up_nothing_and_is_not_repeated(make_standin, stepped):
    standin = make_standin("a100")
    node = stepped(standin).settle()
    assert node.devices[0].readings["pcie_rx_bytes_per_second"] == 578 * 1024
    standin.fault("nvmlDeviceGetPcieThroughput", hang=True)
    eventually(lambda: node.sample().absent.get("pcie_rx_bytes_per_second") == "timeout")
    standin.set(0, temperature=61)
    assert node.sample(20).readings["temperature_celsius"] == 61
    assert len(standin.hung_calls()) == 1

    standin.clear_faults()
    eventually(lambda: "pcie_rx_bytes_per_second" in node.sample().readings)


@pytest.mark.slow
def test_a_crash_while_measuring_pcie_is_laid_at_that_gpu(make_standin, serve):
    standin = make_standin("a100", gpus=2)
    standin.fault("nvmlDeviceGetPcieThroughput", gpu=1, crash=True)
    exporter = serve(standin)
    eventually(lambda: exporter.metrics().value("gpuvitals_source_up", gpu=1, source="nvml") == 0)
    name = "gpuvitals_pcie_throughput_bytes_per_second"
    eventually(lambda: exporter.metrics().value(name, gpu=0, direction="tx"))


def test_gpm_gives_activity_and_traffic_from_the_second_sample_on(standin, stepped):
    standin.set_gpm(0, graphics=91, sm=82, occupancy=33, tensor=54, dram=45, fp64=1, fp32=2)
    standin.set_gpm(0, fp16=float("nan"), pcie_tx=10, pcie_rx=20, nvlink_tx=30, nvlink_rx=40)
    node = stepped(standin)
    assert node.devices[0].absent["sm_active_pct"] == "pending"
    assert not node.metrics().select("gpuvitals_sm_active_ratio")

    scrape = node.settle().metrics()
    names = "graphics_active sm_active sm_occupancy tensor_active dram_active fp64_active"
    shares = [scrape.value(f"gpuvitals_{name}_ratio") for name in names.split()]
    assert shares == [0.91, 0.82, 0.33, 0.54, 0.45, 0.01]
    assert scrape.value("gpuvitals_fp16_active_ratio") is None
    traffic = [
        scrape.value(f"gpuvitals_{link}_throughput_bytes_per_second", direction=direction) / MIB
        for link in ("pcie", "nvlink")
        for direction in ("tx", "rx")
    ]
    assert traffic == [10, 20, 30, 40]
    assert standin.call_count("nvmlDeviceGetPcieThroughput") == 0
    assert standin.call_count("nvmlGpmSampleAlloc") == 2


def test_activity_is_absent_and_not_zero_while_gpm_fails(standin, stepped):
    standin.set_gpm(0, sm=80)
    node = stepped(standin).settle()
    standin.fault("nvmlGpmSampleGet", error=999)
    eventually(lambda: node.sample().absent.get("sm_active_pct") == "driver_error", interval=0.01)
    standin.set_gpm(0, sm=30)
    standin.clear_faults()
    eventually(lambda: "sm_active_pct" in node.sample().readings, interval=0.01)
    assert node.devices[0].readings["sm_active_pct"] == 30


def test_gpm_gives_way_when_the_driver_says_it_is_in_use(standin, stepped):
    standin.fault("nvmlGpmSampleGet", error=19)
    node = stepped(standin).settle()
    calls = standin.call_count("nvmlGpm*")
    node.sample(10)
    assert standin.call_count("nvmlGpm*") == calls
    why = {"reading": "sm_active_pct", "reason": "in_use"}
    assert node.metrics().value("gpuvitals_reading_unavailable_info", **why) == 1
    assert node.devices[0].health.state == "ok"

    standin.clear_faults()
    eventually(lambda: "sm_active_pct" in node.sample(10).readings, interval=0.01)


def test_gpm_can_be_switched_off(standin, stepped):
    device = stepped(standin, gpm=False).settle().devices[0]
    assert standin.call_count("nvmlGpm*") == 0
    assert device.absent["sm_active_pct"] == "switched_off"
    assert device.readings["pcie_tx_bytes_per_second"] == 502 * 1024


@pytest.mark.slow
def test_the_exporter_loads_no_profiling_library(standin, serve):
    exporter = serve(standin, "--cuda.memory=auto")
    eventually(lambda: exporter.metrics().select("gpuvitals_sm_active_ratio"))
    (worker,) = map(psutil.Process, standin.open_sessions())
    loaded = {mapping.path.rpartition("/")[2] for mapping in worker.memory_maps()}
    assert {name for name in loaded if name.startswith(("libnv", "libcu", "libdcgm"))} == {
        "libnvidia-ml.so.1"
    }


def test_processes_without_samples_were_idle(standin, stepped):
    standin.set_processes(0, {10: Process(MIB, sm=60), 11: MIB, 12: Process(MIB, sm=5000)})
    node = stepped(standin)
    assert [each.sm_utilization_pct for each in node.devices[0].processes] == [60, 0, None]
    standin.set_processes(0, {10: MIB})
    assert node.sample(5).processes[0].sm_utilization_pct == 0
    standin.fault("nvmlDeviceGetProcessUtilization", error=999)
    assert node.sample(5).processes[0].sm_utilization_pct is None


def test_a_burst_between_two_scrapes_shows_in_the_recent_values(standin, stepped):
    node = stepped(standin, recent_window=3600)
    standin.set(0, utilization=100, power_mw=668_570, memory_used=400 * MIB)
    node.sample()
    standin.set(0, utilization=0, power_mw=68_570, memory_used=0)
    node.sample(2)
    scrape = node.metrics()
    names = ("utilization_{}_ratio", "power_{}_watts", "memory_used_{}_bytes")
    assert [scrape.value("gpuvitals_" + n.format("max")) for n in names] == [1, 668.57, 400 * MIB]
    means = [scrape.value("gpuvitals_" + name.format("mean")) for name in names]
    assert means == [0.25, 218.57, 100 * MIB]
