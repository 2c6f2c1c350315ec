"""A reading that is missing, impossible or oddly spelled costs only itself."""

import pytest

from tests.support.devices import device, wait_for
from tests.support.prometheus import promtool_complaints
from tests.support.standin import StandIn
from tests.support.standin.boards import MIB, Process
from tests.support.waiting import eventually

GIB = 2**30


def test_a_failed_reading_is_absent_and_never_its_old_value(standin, serve):
    standin.set(0, utilization=80)
    exporter = serve(standin)
    assert exporter.metrics().value("gpuvitals_utilization_ratio", gpu=0) == 0.8

    standin.fault("nvmlDeviceGetUtilizationRates", 0, error=999)
    failing = wait_for(exporter, 0, gpu_utilization_pct=None, nvml_status="Available")
    assert failing["absent"]["gpu_utilization_pct"] == "driver_error"
    metrics = exporter.metrics()
    assert metrics.value("gpuvitals_utilization_ratio", gpu=0) is None
    assert metrics.value("gpuvitals_power_watts", gpu=0) > 0
    why = {"gpu": 0, "reading": "gpu_utilization_pct", "reason": "driver_error"}
    assert metrics.value("gpuvitals_reading_unavailable_info", **why) == 1

    standin.set(0, utilization=30)
    standin.clear_faults()
    wait_for(exporter, 0, gpu_utilization_pct=30)


def test_impossible_values_are_dropped_and_counted(standin, serve):
    standin.set(0, utilization=4294967295, temperature=82505)
    standin.set(1, utilization=5000, temperature=4278190080, power_mw=4294967295)
    standin.set(2, utilization=100, temperature=200)
    metrics = serve(standin).metrics()

    for name in ("gpuvitals_utilization_ratio", "gpuvitals_temperature_celsius"):
        assert [sample.labels["gpu"] for sample in metrics.select(name)] == ["2", "3"]
    assert metrics.value("gpuvitals_power_watts", gpu=1) is None
    rejected = metrics.select("gpuvitals_rejected_readings_total", reading="temperature_celsius")
    assert [(sample.labels["gpu"], sample.value >= 1) for sample in rejected] == [
        ("0", True),
        ("1", True),
    ]


@pytest.mark.parametrize("size", [16, 32])
def test_a_process_list_with_another_record_size_is_refused(standin, serve, size):
    standin.set_processes(0, {101: GIB, 102: 2 * GIB, 103: 3 * GIB})
    standin.set_process_record_size(size)
    exporter = serve(standin)

    assert exporter.json()["gpu_utilization"] == []
    scrambled = device(exporter, 0)
    assert (scrambled["processes"], scrambled["absent"]["processes"]) == (None, "out_of_range")
    assert scrambled["power_watts"] > 0


@pytest.mark.slow
def test_an_old_driver_loses_only_what_it_lacks(tmp_path, serve):
    newer_calls = [
        "nvmlDeviceGetMemoryInfo_v2",
        "*RunningProcesses_v3",
        "*TemperatureV",
        "*Energy*",
    ]
    standin = StandIn(tmp_path / "driver", gpus=1, missing=newer_calls)
    standin.set(0, memory_used=GIB, temperature=61)
    standin.set_processes(0, {101: GIB})

    old = device(serve(standin), 0)

    assert old["nvml_reserved_bytes"] is None
    assert old["absent"]["nvml_reserved_bytes"] == "not_supported"
    assert old["nvml_used_bytes"] + old["nvml_free_bytes"] == old["nvml_total_bytes"]
    assert old["temperature_celsius"] == 61
    assert [process["pid"] for process in old["processes"]] == [101]


@pytest.mark.slow
def test_with_no_usable_process_call_device_readings_go_on(tmp_path, serve):
    standin = StandIn(tmp_path / "driver", gpus=1, missing=["*RunningProcesses_v[23]"])

    old = device(serve(standin, cuda="auto"), 0)

    assert (old["processes"], old["nvml_status"]) == (None, "Available")
    assert old["cuda_reason_code"] == "not_known_idle"


def test_a_board_that_shares_system_memory_reports_none(tmp_path, serve):
    metrics = serve(StandIn(tmp_path / "driver", gpus=1, board="gb10")).metrics()

    for part in ("used", "free", "reserved", "total"):
        assert metrics.value(f"gpuvitals_memory_{part}_bytes") is None
    assert metrics.value("gpuvitals_source_up", source="nvml") == 1
    assert metrics.value("gpuvitals_temperature_celsius") > 0


def test_names_stay_text(standin, serve):
    standin.set(0, name=b"\xf8\x95\xa0\x81\x8e")
    standin.set(1, name='a"} 1\n\\evil{\x1b[2J<b>')
    exporter = serve(standin)

    metrics = exporter.metrics()
    names = [sample.labels["name"] for sample in metrics.select("gpuvitals_gpu_info")]
    assert names[:2] == ["\ufffd" * 5, 'a"} 1\ufffd\\evil{\ufffd[2J<b>']
    assert [each["name"] for each in exporter.json()["devices"]] == names
    assert metrics.value("gpuvitals_power_watts", uuid=standin.gpus[0].uuid) > 0
    assert promtool_complaints(metrics.text) == ""


def test_gpus_with_one_uuid_keep_separate_series(standin, serve):
    standin.set(1, uuid=standin.gpus[0].uuid, temperature=77)
    metrics = serve(standin).metrics()

    twins = metrics.select("gpuvitals_temperature_celsius", uuid=standin.gpus[0].uuid)
    assert [(s.labels["gpu"], s.value == 77) for s in twins] == [("0", False), ("1", True)]
    series = [(sample.name, *sorted(sample.labels.items())) for sample in metrics.samples]
    assert len(series) == len(set(series))


def test_a_process_keeps_its_peak_for_as_long_as_it_lives(standin, serve):
    standin.set_processes(1, {4242: 2 * GIB, 77: None})
    exporter = serve(standin)

    def memory_after(processes):
        standin.set_processes(1, processes)
        eventually(
            lambda: (
                {p["pid"]: p["memory_bytes"] for p in device(exporter, 1)["processes"]} == processes
            )
        )
        return exporter.json()["gpu_utilization"]

    assert memory_after({4242: GIB, 77: None}) == [
        {"key": "4242:1", "current_bytes": GIB, "peak_bytes": 2 * GIB}
    ]
    assert exporter.metrics().value("gpuvitals_process_memory_peak_bytes", gpu=1) == 2 * GIB
    assert memory_after({}) == []
    assert memory_after({4242: MIB}) == [{"key": "4242:1", "current_bytes": MIB, "peak_bytes": MIB}]


def test_a_process_that_computes_and_draws_counts_once(standin, serve):
    both = [(9, Process(GIB)), (9, Process(GIB, kind="graphics")), (8, Process(MIB, kind="mps"))]
    standin.set_processes(0, both)

    memory = serve(standin).json()["gpu_utilization"]

    assert [(each["key"], each["current_bytes"]) for each in memory] == [("8:0", MIB), ("9:0", GIB)]


def test_past_the_cap_the_smallest_processes_lose_their_series(standin, serve):
    standin.set_processes(0, {pid: pid * MIB for pid in range(1, 131)})
    exporter = serve(standin)

    metrics = exporter.metrics()
    pids = {int(s.labels["pid"]) for s in metrics.select("gpuvitals_process_memory_bytes")}
    assert pids == set(range(3, 131))
    assert metrics.value("gpuvitals_processes_omitted", gpu=0) == 2
    assert len(exporter.json()["gpu_utilization"]) == 130
