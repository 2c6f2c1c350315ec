"""The state file that tests write and the stand-in libraries map. Its C header is made here."""

import ctypes
import re
from pathlib import Path

SOURCES = Path(__file__).with_name("c")
MAX_GPUS = 16
MAX_PROCESSES = 512
MAX_MIG_DEVICES = 7
MAX_LINKS = 18
MAX_CONTEXTS = 128
XID_RING = 1024
UNSUPPORTED = -(2**63)

# Only the emulator has these calls, but they are scripted like the others.
EMULATED_CALLS = {"cuLaunchKernel", "cuGraphLaunch", "cuStreamQuery"}
CALLS = sorted(
    EMULATED_CALLS
    | {
        name
        for source in SOURCES.glob("*.c")
        for name in re.findall(r"^(?:API|GETTER)\((\w+),", source.read_text(), re.MULTILINE)
    }
)

# Values that NVML serves as fields, by field id. All are in NVML's own units.
FIELDS = {
    "ecc_corrected": 3,
    "ecc_uncorrected": 4,
    "ecc_corrected_lifetime": 5,
    "ecc_uncorrected_lifetime": 6,
    "retired_pages_corrected": 29,
    "retired_pages_uncorrected": 30,
    "retired_pages_pending": 31,
    "nvlink_crc_flit_errors": 38,
    "nvlink_crc_data_errors": 45,
    "nvlink_replay_errors": 52,
    "nvlink_recovery_errors": 59,
    "power_violation_ns": 74,
    "thermal_violation_ns": 75,
    "sync_boost_violation_ns": 76,
    "board_limit_violation_ns": 77,
    "low_utilization_violation_ns": 78,
    "reliability_violation_ns": 79,
    "memory_temperature": 82,
    "energy_mj": 83,
    "nvlinks": 91,
    "pcie_replays": 94,
    "nvlink_tx_kib": 138,
    "nvlink_rx_kib": 139,
    "nvlink_raw_tx_kib": 140,
    "nvlink_raw_rx_kib": 141,
    "remapped_rows_corrected": 142,
    "remapped_rows_uncorrected": 143,
    "row_remap_pending": 144,
    "row_remap_failed": 145,
    "nvlink_link_replays": 161,
    "nvlink_link_recoveries": 162,
    "nvlink_link_crc_errors": 163,
    "nvlink_receive_errors": 208,
    "nvlink_recovery_events": 215,
    "nvlink_symbol_errors": 221,
    "recovery_action": 230,
    "sw_thermal_ns": 269,
    "hw_thermal_ns": 270,
    "hw_power_brake_ns": 271,
}
FIELD_SLOTS = 300

# Values that only a function of their own serves.
_OTHERS = """
    utilization memory_utilization encoder_utilization decoder_utilization
    memory_total memory_reserved memory_used memory_free bar1_total bar1_used
    temperature temperature_margin fan_speed
    shutdown_temperature slowdown_temperature memory_max_temperature max_temperature
    power_mw power_limit_mw enforced_power_limit_mw performance_state clock_events
    graphics_clock_mhz sm_clock_mhz memory_clock_mhz video_clock_mhz
    max_graphics_clock_mhz max_sm_clock_mhz max_memory_clock_mhz max_video_clock_mhz
    pcie_generation pcie_max_generation pcie_width pcie_max_width pcie_tx_kbps pcie_rx_kbps
    nvlinks_down_mask nvlinks_asleep_mask nvlinks_unwired_mask
    fabric_state fabric_status fabric_health_mask fabric_health_summary
    sram_threshold_exceeded memory_unrepairable channel_repair_pending tpc_repair_pending
    unrepairable_has_version
    compute_mode persistence_mode mig_mode ecc_mode minor brand compute_major compute_minor
    gpm_supported events_supported vgpu_licensed mig_unprivileged memory_temperature_type
"""
VALUES = FIELDS | {name: FIELD_SLOTS + slot for slot, name in enumerate(_OTHERS.split())}

GPM_METRICS = {
    "graphics": 1,
    "sm": 2,
    "occupancy": 3,
    "tensor": 5,
    "dram": 10,
    "fp64": 11,
    "fp32": 12,
    "fp16": 13,
    "pcie_tx": 20,
    "pcie_rx": 21,
    "nvlink_rx": 60,
    "nvlink_tx": 61,
}
GPM_SLOTS = 64

Int = ctypes.c_int64
Text = ctypes.c_char * 96
_STRUCTS = []


def _struct(type_name, /, **members):
    _STRUCTS.append(type(type_name, (ctypes.Structure,), {"_fields_": list(members.items())}))
    return _STRUCTS[-1]


Fault = _struct("Fault", error=Int, hang=Int, crash=Int, delay_us=Int)
Process = _struct(
    "Process", pid=Int, memory=Int, list=Int, gpu_instance=Int, compute_instance=Int, sm=Int
)
MigDevice = _struct(
    "MigDevice",
    uuid=Text,
    name=Text,
    gpu_instance=Int,
    compute_instance=Int,
    slices=Int,
    compute_slices=Int,
    memory_total=Int,
    memory_used=Int,
    gpm=ctypes.c_double * GPM_SLOTS,
)
Gpu = _struct(
    "Gpu",
    uuid=Text,
    name=Text,
    pci_bus_id=Text,
    serial=Text,
    vbios=Text,
    removed=Int,
    values=Int * (max(VALUES.values()) + 1),
    link_counts=(Int * FIELD_SLOTS) * MAX_LINKS,
    gpm=ctypes.c_double * GPM_SLOTS,
    process_count=Int,
    processes=Process * MAX_PROCESSES,
    mig_generation=Int,
    mig_count=Int,
    mig=MigDevice * MAX_MIG_DEVICES,
)
Xid = _struct("Xid", gpu=Int, code=Int, gpu_instance=Int, receivers=Int)
Context = _struct("Context", pid=Int, gpu=Int, allocated=Int)
State = _struct(
    "State",
    driver_version=Text,
    cuda_version=Int,
    process_record_size=Int,
    context_bytes=Int,
    gpu_count=Int,
    cuda_order=Int * MAX_GPUS,
    gpus=Gpu * MAX_GPUS,
    xid_count=Int,
    xids=Xid * XID_RING,
    # Row 0 is for calls that name no GPU.
    faults=(Fault * len(CALLS)) * (MAX_GPUS + 1),
    # The libraries write only below this gap. On a read-only mount their writes are private, and
    # must not detach a memory page that holds scripted state.
    gap=ctypes.c_char * 65536,
    counts=(Int * len(CALLS)) * (MAX_GPUS + 1),
    contexts=Context * MAX_CONTEXTS,
)


def _declaration(name, kind):
    while issubclass(kind, ctypes.Array):
        name, kind = f"{name}[{kind._length_}]", kind._type_
    scalars = {Int: "long long", ctypes.c_char: "char", ctypes.c_double: "double"}
    return f"{scalars.get(kind, kind.__name__)} {name};"


def header():
    limits = ("MAX_GPUS", "MAX_PROCESSES", "MAX_MIG_DEVICES", "MAX_CONTEXTS", "XID_RING")
    limits += ("MAX_LINKS", "FIELD_SLOTS", "GPM_SLOTS")
    lines = [f"#define {name} {globals()[name]}" for name in limits]
    lines += [f"#define V_{name} {slot}" for name, slot in VALUES.items()]
    lines += [f"#define CALL_{name} {slot}" for slot, name in enumerate(CALLS)]
    for struct in _STRUCTS:
        members = " ".join(_declaration(*member) for member in struct._fields_)
        lines.append(f"typedef struct {{ {members} }} {struct.__name__};")
    return "\n".join(["#pragma once", *lines, ""])
