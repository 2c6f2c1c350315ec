"""The stand-in is only as good as its agreement with NVIDIA's own header."""

import ctypes
import re
import subprocess

import pytest

from gpuvitals.devices.health.throttle import REASON_BITS
from gpuvitals.devices.nvml.bindings import STRUCTURES
from gpuvitals.devices.readings import field_ids
from tests.support.standin import layout
from tests.support.tools import ROOT, require_tool, unavailable

OUR_HEADER = layout.SOURCES / "nvml_types.h"

FIELD_NAMES = {
    "ecc_corrected": "ECC_SBE_VOL_TOTAL",
    "ecc_uncorrected": "ECC_DBE_VOL_TOTAL",
    "ecc_corrected_lifetime": "ECC_SBE_AGG_TOTAL",
    "ecc_uncorrected_lifetime": "ECC_DBE_AGG_TOTAL",
    "retired_pages_corrected": "RETIRED_SBE",
    "retired_pages_uncorrected": "RETIRED_DBE",
    "retired_pages_pending": "RETIRED_PENDING",
    "nvlink_crc_flit_errors": "NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL",
    "nvlink_crc_data_errors": "NVLINK_CRC_DATA_ERROR_COUNT_TOTAL",
    "nvlink_replay_errors": "NVLINK_REPLAY_ERROR_COUNT_TOTAL",
    "nvlink_recovery_errors": "NVLINK_RECOVERY_ERROR_COUNT_TOTAL",
    "power_violation_ns": "PERF_POLICY_POWER",
    "thermal_violation_ns": "PERF_POLICY_THERMAL",
    "sync_boost_violation_ns": "PERF_POLICY_SYNC_BOOST",
    "board_limit_violation_ns": "PERF_POLICY_BOARD_LIMIT",
    "low_utilization_violation_ns": "PERF_POLICY_LOW_UTILIZATION",
    "reliability_violation_ns": "PERF_POLICY_RELIABILITY",
    "memory_temperature": "MEMORY_TEMP",
    "energy_mj": "TOTAL_ENERGY_CONSUMPTION",
    "nvlinks": "NVLINK_LINK_COUNT",
    "pcie_replays": "PCIE_REPLAY_COUNTER",
    "nvlink_tx_kib": "NVLINK_THROUGHPUT_DATA_TX",
    "nvlink_rx_kib": "NVLINK_THROUGHPUT_DATA_RX",
    "nvlink_raw_tx_kib": "NVLINK_THROUGHPUT_RAW_TX",
    "nvlink_raw_rx_kib": "NVLINK_THROUGHPUT_RAW_RX",
    "remapped_rows_corrected": "REMAPPED_COR",
    "remapped_rows_uncorrected": "REMAPPED_UNC",
    "row_remap_pending": "REMAPPED_PENDING",
    "row_remap_failed": "REMAPPED_FAILURE",
    "nvlink_link_replays": "NVLINK_ERROR_DL_REPLAY",
    "nvlink_link_recoveries": "NVLINK_ERROR_DL_RECOVERY",
    "nvlink_link_crc_errors": "NVLINK_ERROR_DL_CRC",
    "nvlink_receive_errors": "NVLINK_COUNT_RCV_ERRORS",
    "nvlink_recovery_events": "NVLINK_COUNT_LINK_RECOVERY_EVENTS",
    "nvlink_symbol_errors": "NVLINK_COUNT_SYMBOL_ERRORS",
    "recovery_action": "GET_GPU_RECOVERY_ACTION",
    "sw_thermal_ns": "CLOCKS_EVENT_REASON_SW_THERM_SLOWDOWN",
    "hw_thermal_ns": "CLOCKS_EVENT_REASON_HW_THERM_SLOWDOWN",
    "hw_power_brake_ns": "CLOCKS_EVENT_REASON_HW_POWER_BRAKE_SLOWDOWN",
}
GPM_NAMES = {
    "graphics": "GRAPHICS_UTIL",
    "sm": "SM_UTIL",
    "occupancy": "SM_OCCUPANCY",
    "tensor": "ANY_TENSOR_UTIL",
    "dram": "DRAM_BW_UTIL",
    "fp64": "FP64_UTIL",
    "fp32": "FP32_UTIL",
    "fp16": "FP16_UTIL",
    "pcie_tx": "PCIE_TX_PER_SEC",
    "pcie_rx": "PCIE_RX_PER_SEC",
    "nvlink_rx": "NVLINK_TOTAL_RX_PER_SEC",
    "nvlink_tx": "NVLINK_TOTAL_TX_PER_SEC",
}
REASON_NAMES = {
    "gpu_idle": "GpuIdle",
    "clocks_setting": "ApplicationsClocksSetting",
    "power_cap": "SwPowerCap",
    "hw_slowdown": "HwSlowdown",
    "sync_boost": "SyncBoost",
    "sw_thermal": "SwThermalSlowdown",
    "hw_thermal": "HwThermalSlowdown",
    "hw_power_brake": "HwPowerBrakeSlowdown",
    "display_clocks": "DisplayClockSetting",
}


@pytest.fixture(scope="module")
def nvidia_header():
    found = sorted(ROOT.glob(".tools/nvml/targets/*/include/nvml.h"))
    return found[0] if found else unavailable("nvml.h is missing (see scripts/install-tools)")


def evaluate(header, expressions, folder):
    """The values of C expressions, by expression."""
    prints = "".join(f'printf("%lld\\n", (long long)({each}));' for each in expressions)
    source = (
        f'#include <stddef.h>\n#include <stdio.h>\n#include "{header}"\nint main() {{{prints}}}'
    )
    program = folder / "evaluate"
    subprocess.run(
        [require_tool("cc"), "-xc", "-", "-o", program], input=source, text=True, check=True
    )
    return dict(zip(expressions, map(int, subprocess.check_output(program).split()), strict=True))


def test_every_struct_has_the_size_and_offsets_of_nvidias(nvidia_header, tmp_path):
    structs = re.findall(r"\{([^}]*)\} (\w+);", OUR_HEADER.read_text())
    expressions = []
    for body, name in structs:
        if "[]" not in body:  # The array at the end of a GPM request grows with each release.
            expressions.append(f"sizeof({name})")
        for member, array in re.findall(r"(\w+)(\[\d*\])?[,;]", body):
            expressions.append(f"offsetof({name}, {member})")
            if array != "[]":
                expressions.append(f"sizeof((({name} *)0)->{member})")
    assert len(structs) >= 20
    ours = evaluate(OUR_HEADER, expressions, tmp_path)
    assert ours == evaluate(nvidia_header, expressions, tmp_path)


def test_the_exporters_own_structures_are_nvidias(nvidia_header, tmp_path):
    ours = {f"sizeof({name})": ctypes.sizeof(each) for name, each in STRUCTURES.items()}
    for name, structure in STRUCTURES.items():
        for member in (member for member, _ in structure._fields_ if member[0] != "_"):
            ours[f"offsetof({name}, {member})"] = getattr(structure, member).offset
            ours[f"sizeof((({name} *)0)->{member})"] = getattr(structure, member).size
    assert ours == evaluate(nvidia_header, list(ours), tmp_path)


def test_the_exporters_field_ids_are_nvidias(nvidia_header, tmp_path):
    ours = {f"NVML_FI_DEV_{name}": id_ for name, id_ in vars(field_ids).items() if name.isupper()}
    assert ours
    assert ours == evaluate(nvidia_header, list(ours), tmp_path)


def test_field_ids_gpm_ids_and_throttle_bits_are_nvidias(nvidia_header, tmp_path):
    ours = (
        {f"NVML_FI_DEV_{FIELD_NAMES[name]}": value for name, value in layout.FIELDS.items()}
        | {f"NVML_GPM_METRIC_{GPM_NAMES[k]}": value for k, value in layout.GPM_METRICS.items()}
        | {f"nvmlClocksThrottleReason{REASON_NAMES[k]}": bit for k, bit in REASON_BITS.items()}
    )
    assert ours == evaluate(nvidia_header, list(ours), tmp_path)


def test_every_exported_nvml_function_is_in_nvidias_header(nvidia_header):
    declared = set(re.findall(r"(nvml\w+) ?\(", nvidia_header.read_text()))
    assert {name for name in layout.CALLS if name.startswith("nvml")} <= declared
