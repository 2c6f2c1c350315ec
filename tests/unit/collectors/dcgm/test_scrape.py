"""Whole exporters on the stand-in driver. The expected figures follow from DCGM's own scaling."""

import contextlib
import re
import subprocess
import sys

import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from tests.support.exporter import GPUVITALS, Exporter, isolated_env
from tests.support.host import Host
from tests.support.kubelet import Kubelet, pod
from tests.support.prometheus import Prometheus
from tests.support.standin import MIB, StandIn
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

DRIVER = {
    "sm_clock_mhz": 1980,
    "memory_clock_mhz": 2619,
    "memory_temperature": 54,
    "temperature": 60,
    "power_mw": 631_950,
    "energy_mj": 123_456_789_123,
    "pcie_replays": 9,
    "utilization": 87,
    "memory_utilization": 11,
    "encoder_utilization": 3,
    "decoder_utilization": 4,
    "memory_total": 81559 * MIB,
    "memory_reserved": 479 * MIB,
    "memory_used": 19818 * MIB + 4096,
    "remapped_rows_corrected": 2,
    "remapped_rows_uncorrected": 1,
    "ecc_corrected": 5,
    "ecc_uncorrected": 6,
    "ecc_corrected_lifetime": 7,
    "ecc_uncorrected_lifetime": 8,
    "retired_pages_corrected": 12,
    "retired_pages_uncorrected": 13,
    "retired_pages_pending": 1,
    "power_violation_ns": 7_015_662_857_000,
    "thermal_violation_ns": 2_000_000_000,
    "sync_boost_violation_ns": 3_000_000_000,
    "board_limit_violation_ns": 4_000_000_000,
    "low_utilization_violation_ns": 5_000_000_000,
    "reliability_violation_ns": 6_000_000_000,
    "nvlink_crc_flit_errors": 21,
    "nvlink_crc_data_errors": 22,
    "nvlink_link_replays": 2,
    "nvlink_link_recoveries": 3,
    "nvlink_link_crc_errors": 4,
    "hw_thermal_ns": 8_000_000_000,
    "recovery_action": 4,
    "clock_events": 0x24,
    "power_limit_mw": 700_000,
    "enforced_power_limit_mw": 650_000,
    "fan_speed": 40,
    "performance_state": 2,
}
GPM = {"graphics": 90, "tensor": 45, "dram": 30, "pcie_tx": 100, "pcie_rx": 200}
GPM |= {"sm": 80, "occupancy": 25, "fp64": 1, "fp32": 2, "fp16": 3}
GPM |= {"nvlink_tx": 1000, "nvlink_rx": 3000}

# Classic name, its value, the name from 4.9, its value, and the type if it is not gauge.
DEFAULT = """
DEV_SM_CLOCK 1980 DEV_SM_CLOCK_HERTZ 1980e6
DEV_MEM_CLOCK 2619 DEV_MEMORY_CLOCK_HERTZ 2619e6
DEV_MEMORY_TEMP 54 DEV_MEMORY_TEMP_CELSIUS 54
DEV_GPU_TEMP 60 DEV_GPU_TEMP_CELSIUS 60
DEV_POWER_USAGE 631.95 DEV_BOARD_POWER_WATTS 631.95
DEV_TOTAL_ENERGY_CONSUMPTION 123456789123 DEV_GPU_ENERGY_JOULES_TOTAL 123456789.123 counter
DEV_PCIE_REPLAY_COUNTER 9 DEV_PCIE_REPLAY_TOTAL 9 counter
DEV_GPU_UTIL 87 DEV_GPU_UTIL_RATIO 0.87
DEV_MEM_COPY_UTIL 11 DEV_MEMORY_UTIL_RATIO 0.11
DEV_ENC_UTIL 3 DEV_ENC_UTIL_RATIO 0.03
DEV_DEC_UTIL 4 DEV_DEC_UTIL_RATIO 0.04
DEV_XID_ERRORS 0 DEV_XID_ERROR 0
DEV_FB_FREE 61261 DEV_FB_FREE_BYTES 64237858816
DEV_FB_USED 19818 DEV_FB_USED_BYTES 20780683264
DEV_FB_RESERVED 479 DEV_FB_RESERVED_BYTES 502267904
DEV_NVLINK_BANDWIDTH_TOTAL 4096 DEV_NVLINK_THROUGHPUT_BYTES_PER_SECOND 4194304000
DEV_VGPU_LICENSE_STATUS 0 DEV_VGPU_LICENSE_STATUS 0
DEV_UNCORRECTABLE_REMAPPED_ROWS 1 DEV_ROW_REMAP_UNCORRECTABLE_TOTAL 1 counter
DEV_CORRECTABLE_REMAPPED_ROWS 2 DEV_ROW_REMAP_CORRECTABLE_TOTAL 2 counter
DEV_ROW_REMAP_FAILURE 0 DEV_ROW_REMAP_FAILED 0
PROF_GR_ENGINE_ACTIVE 0.9 PROF_GR_ENGINE_UTIL_RATIO 0.9
PROF_PIPE_TENSOR_ACTIVE 0.45 PROF_TENSOR_UTIL_RATIO 0.45
PROF_DRAM_ACTIVE 0.3 PROF_DRAM_UTIL_RATIO 0.3
PROF_PCIE_TX_BYTES 104857600 PROF_PCIE_TX_BYTES 104857600
PROF_PCIE_RX_BYTES 209715200 PROF_PCIE_RX_BYTES 209715200
"""
OPTIONAL = """
DEV_FB_TOTAL 81559 DEV_FB_CAPACITY_BYTES 85520809984
DEV_ECC_SBE_VOL_TOTAL 5 DEV_ECC_SBE_VOL_TOTAL 5 counter
DEV_ECC_DBE_VOL_TOTAL 6 DEV_ECC_DBE_VOL_TOTAL 6 counter
DEV_ECC_SBE_AGG_TOTAL 7 DEV_ECC_SBE_AGG_TOTAL 7 counter
DEV_ECC_DBE_AGG_TOTAL 8 DEV_ECC_DBE_AGG_TOTAL 8 counter
DEV_RETIRED_SBE 12 DEV_PAGE_RETIRED_SBE_TOTAL 12 counter
DEV_RETIRED_DBE 13 DEV_PAGE_RETIRED_DBE_TOTAL 13 counter
DEV_RETIRED_PENDING 1 DEV_PAGE_RETIRED_PENDING 1
DEV_POWER_VIOLATION 7015662857000 DEV_GPU_POWER_THROTTLE_SECONDS_TOTAL 7015.662857 counter
DEV_THERMAL_VIOLATION 2e9 DEV_GPU_THERMAL_THROTTLE_SECONDS_TOTAL 2 counter
DEV_SYNC_BOOST_VIOLATION 3e9 DEV_GPU_SYNC_BOOST_THROTTLE_SECONDS_TOTAL 3 counter
DEV_BOARD_LIMIT_VIOLATION 4e9 DEV_GPU_LIMIT_THROTTLE_SECONDS_TOTAL 4 counter
DEV_LOW_UTIL_VIOLATION 5e9 DEV_GPU_LOW_UTIL_THROTTLE_SECONDS_TOTAL 5 counter
DEV_RELIABILITY_VIOLATION 6e9 DEV_GPU_RELIABILITY_THROTTLE_SECONDS_TOTAL 6 counter
DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL 21 DEV_NVLINK_CRC_FLIT_ERROR_TOTAL 21 counter
DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL 22 DEV_NVLINK_CRC_DATA_ERROR_TOTAL 22 counter
DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL 36 DEV_NVLINK_REPLAY_ERROR_TOTAL 36 counter
DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL 54 DEV_NVLINK_RECOVERY_ERROR_TOTAL 54 counter
DEV_NVLINK_ERROR_DL_CRC 72 DEV_NVLINK_CRC_ERROR_TOTAL 72 counter
DEV_NVLINK_ERROR_DL_REPLAY 36 DEV_NVLINK_REPLAY_TOTAL 36 counter
DEV_NVLINK_ERROR_DL_RECOVERY 54 DEV_NVLINK_RECOVERY_TOTAL 54 counter
DEV_NVLINK_THROUGHPUT_TOTAL 4096 DEV_CLOCKS_EVENT_REASON_HW_THERM_SLOWDOWN_NS 8e9
DEV_GET_GPU_RECOVERY_ACTION 4 DEV_GPU_RECOVERY_ACTION 4
DEV_COMPUTE_MODE 0 DEV_GPU_COMPUTE_MODE 0
DEV_CLOCK_THROTTLE_REASONS 36 DEV_CLOCKS_EVENT_REASONS 36
DEV_POWER_MGMT_LIMIT 700 DEV_BOARD_POWER_LIMIT_REQUESTED_WATTS 700
DEV_ENFORCED_POWER_LIMIT 650 DEV_BOARD_POWER_LIMIT_ENFORCED_WATTS 650
DEV_FAN_SPEED 40 DEV_FAN_SPEED_RATIO 0.4
DEV_PSTATE 2 DEV_GPU_PSTATE 2
DEV_PCIE_LINK_GEN 5 DEV_PCIE_LINK_GEN 5
DEV_PCIE_LINK_WIDTH 16 DEV_PCIE_LINK_WIDTH 16
DEV_FB_USED_PERCENT 0.244425307181 DEV_FB_USED_RATIO 0.244425307181
PROF_SM_ACTIVE 0.8 PROF_SM_UTIL_RATIO 0.8
PROF_SM_OCCUPANCY 0.25 PROF_SM_OCCUPANCY_RATIO 0.25
PROF_PIPE_FP64_ACTIVE 0.01 PROF_FP64_UTIL_RATIO 0.01
PROF_PIPE_FP32_ACTIVE 0.02 PROF_FP32_UTIL_RATIO 0.02
PROF_PIPE_FP16_ACTIVE 0.03 PROF_FP16_UTIL_RATIO 0.03
PROF_NVLINK_TX_BYTES 1048576000 PROF_NVLINK_RX_BYTES 3145728000
"""
TEXTS = ("NVML_VERSION", "DEV_BRAND", "DEV_SERIAL", "DEV_VBIOS_VERSION", "DEV_GPU_UUID")

# Every query of grafana/dcgm-exporter-dashboard.json in its repository, at commits 0376001 and
# 4e663a5, with the values that each should show.
PANELS = {
    "classic": {
        "DCGM_FI_DEV_GPU_TEMP{%s}": [40, 60],
        "avg(DCGM_FI_DEV_GPU_TEMP{%s})": [50],
        "DCGM_FI_DEV_POWER_USAGE{%s}": [100, 631.95],
        "sum(DCGM_FI_DEV_POWER_USAGE{%s})": [731.95],
        "DCGM_FI_DEV_SM_CLOCK{%s} * 1000000": [1980e6, 1980e6],
        "DCGM_FI_DEV_GPU_UTIL{%s}": [87, 87],
        "DCGM_FI_DEV_FB_USED{%s}": [19818, 19818],
        "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE{%s}": [0.45, 0.45],
    },
    "4.9": {
        "DCGM_FI_DEV_GPU_TEMP_CELSIUS{%s}": [40, 60],
        "avg(DCGM_FI_DEV_GPU_TEMP_CELSIUS{%s})": [50],
        "DCGM_FI_DEV_BOARD_POWER_WATTS{%s}": [100, 631.95],
        "sum(DCGM_FI_DEV_BOARD_POWER_WATTS{%s})": [731.95],
        "DCGM_FI_DEV_SM_CLOCK_HERTZ{%s}": [1980e6, 1980e6],
        "DCGM_FI_DEV_GPU_UTIL_RATIO{%s}": [0.87, 0.87],
        "DCGM_FI_DEV_FB_USED_BYTES{%s}": [20780683264, 20780683264],
        "DCGM_FI_PROF_TENSOR_UTIL_RATIO{%s}": [0.45, 0.45],
    },
}


def expected(table, column):
    rows = [[*line.split(), "gauge"] for line in table.strip().splitlines()]
    return {
        f"DCGM_FI_{row[column]}": (row[4], pytest.approx(float(row[column + 1]), rel=1e-11))
        for row in rows
    }


def scraped(exporter, **headers):
    """The type and GPU 0's value of each family. prometheus_client's parser would rename them."""
    text = exporter.get("/metrics", headers).decode()
    kinds = dict(re.findall(r"(?m)^# TYPE (DCGM_\w+) (\w+)$", text))
    samples = re.findall(r'(?m)^(DCGM_\w+)\{.*\bgpu="0",.*\} (\S+)$', text)
    assert sorted(kinds) == sorted(name for name, _ in samples)
    return {name: (kinds[name], float(value)) for name, value in samples}


def assert_scrape_becomes(exporter, wanted):
    def check():
        assert scraped(exporter) == wanted
        return True

    eventually(check)


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """One exporter for each dialect, and one that is set up by dcgm-exporter's variables."""
    folder = tmp_path_factory.mktemp("dcgm")
    driver, host = StandIn(folder / "driver", gpus=2), Host(folder)
    for gpu in range(2):
        driver.set(gpu, **DRIVER)
        driver.set_gpm(gpu, **GPM)
    driver.set(1, temperature=40, power_mw=100_000)
    (folder / "jobs").mkdir()
    (folder / "jobs/0").write_text("4242\n")
    optional = expected(OPTIONAL, 0) | expected(OPTIONAL, 2)
    rows = [f"{name}, {kind}, Mine." for name, (kind, _) in optional.items()]
    rows += [f"DCGM_FI_{name}, label," for name in TEXTS]
    (folder / "counters.csv").write_text("\n".join([*rows, "DCGM_FI_DEV_COMPUTE_PIDS, gauge,"]))

    with contextlib.ExitStack() as stack:
        kubelet = stack.enter_context(Kubelet())
        kubelet.answer(pod("train", driver.gpus[0].uuid), pod("a", f"{driver.gpus[1].uuid}::0"))
        variables = {
            "DCGM_EXPORTER_COLLECTORS": folder / "counters.csv",
            "DCGM_HPC_JOB_MAPPING_DIR": folder / "jobs",
            "DCGM_EXPORTER_INTERVAL": "500",
        }
        common = driver.env | {"NODE_NAME": "n1", "GPUVITALS_PATH_POD_RESOURCES": None}
        common["DCGM_POD_RESOURCES_KUBELET_SOCKET"] = kubelet.socket
        exporters = {}
        for name in ("classic", "4.8.3", "4.9", "variables"):
            dialect, env = (
                ("classic", common | variables) if name == "variables" else (name, common)
            )
            flags = [f"--dcgm.compat={dialect}", "--cuda.memory=off", *host.flags()]
            exporters[name] = stack.enter_context(Exporter(*flags, env=env))
        yield exporters


@pytest.mark.parametrize("dialect", ["classic", "4.8.3", "4.9"])
def test_a_dialect_has_exactly_its_default_names_types_and_values(node, dialect):
    wanted = expected(DEFAULT, 2 if dialect == "4.9" else 0)
    if dialect == "classic":
        wanted["DCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL"] = ("counter", 4096)
    if dialect == "4.9":
        wanted["DCGM_FI_DEV_FB_CAPACITY_BYTES"] = ("gauge", 81559 * MIB)
    assert_scrape_becomes(node[dialect], wanted)


@pytest.mark.parametrize(
    ("dialect", "host", "driver"),
    [
        ("classic", "Hostname", "DCGM_FI_DRIVER_VERSION"),
        ("4.8.3", "hostname", "DCGM_FI_DRIVER_VERSION"),
        ("4.9", "hostname", "DCGM_FI_SYSTEM_DRIVER_VERSION"),
    ],
)
def test_a_dialect_has_exactly_its_labels(node, dialect, host, driver):
    name = "DCGM_FI_DEV_VGPU_LICENSE_STATUS"
    (sample,) = eventually(lambda: node[dialect].metrics().select(name, gpu=0, pod="train"))
    assert sample.labels.pop("UUID").startswith("GPU-")
    assert sample.labels == {
        "gpu": "0",
        "pci_bus_id": "00000000:53:00.0",
        "device": "nvidia0",
        "modelName": "NVIDIA H100 80GB HBM3",
        host: "n1",
        driver: "580.105.08",
        "container": "main",
        "namespace": "ml",
        "pod": "train",
    }


def test_its_variables_bring_in_a_counters_file_and_hpc_jobs(node):
    exporter = node["variables"]
    assert_scrape_becomes(exporter, expected(OPTIONAL, 0) | expected(OPTIONAL, 2))
    (sample,) = eventually(lambda: exporter.metrics().select("DCGM_FI_DEV_PSTATE", hpc_job=4242))
    assert all(sample.labels[f"DCGM_FI_{name}"] for name in TEXTS)
    assert "# HELP DCGM_FI_DEV_PSTATE Mine.\n" in exporter.metrics().text
    assert "DCGM_FI_DEV_COMPUTE_PIDS is not supplied" in exporter.log()


def test_openmetrics_keeps_the_names_too(node):
    accept = {"Accept": "application/openmetrics-text; version=1.0.0"}
    for dialect, name in (("classic", "PCIE_REPLAY_COUNTER"), ("4.9", "PCIE_REPLAY_TOTAL")):

        def replays(dialect=dialect):
            families = text_string_to_metric_families(
                node[dialect].get("/metrics", accept).decode()
            )
            return {s.name for f in families for s in f.samples if "PCIE_REPLAY" in s.name}

        assert eventually(replays) == {f"DCGM_FI_DEV_{name}"}


def test_its_dashboards_queries_give_the_right_values_on_prometheus(node, tmp_path):
    def check(dialect):
        instance = node[dialect].address
        source = next(iter(PANELS[dialect])) % f'instance="{instance}"'
        gpus = prometheus.api("label/gpu/values", **{"match[]": source})
        assert gpus == ["0", "1"]
        selector = f'instance=~"{instance}", gpu=~"{"|".join(gpus)}"'
        for query, values in PANELS[dialect].items():
            found = sorted(value for _, value in prometheus.query(query % selector))
            assert found == pytest.approx(values), query
        return True

    with Prometheus(tmp_path, [node[dialect].address for dialect in PANELS]) as prometheus:
        assert eventually(lambda: all(map(check, PANELS)))
        assert [value for _, value in prometheus.query("DCGM_FI_DEV_PCIE_REPLAY_COUNTER")] == [9, 9]


def test_a_broken_counters_file_stops_the_start_with_one_line(tmp_path):
    (tmp_path / "c.csv").write_text("# mine\nDCGM_FI_DEV_GPU_TMEP, gauge, x\n")
    flags = ["--dcgm.compat=classic", "--dcgm.counters=c.csv", "--web.listen-address=127.0.0.1:0"]
    env = StandIn(tmp_path / "driver", gpus=1).env | isolated_env(tmp_path)
    result = subprocess.run(
        [*GPUVITALS, "serve", *flags], cwd=tmp_path, env=env, capture_output=True, timeout=60
    )
    assert result.returncode == 2
    (line,) = result.stderr.decode().splitlines()
    assert "c.csv: line 2: unknown field 'DCGM_FI_DEV_GPU_TMEP'" in line


def test_it_is_not_loaded_unless_switched_on():
    script = "import sys, gpuvitals.collectors; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()

    of_dcgm = [name for name in loaded if name.startswith("gpuvitals.collectors.dcgm.")]
    assert of_dcgm == ["gpuvitals.collectors.dcgm.collector"]  # Its flag needs the class.
